"""The contenders that run in a CUDA graph through torch (Humming, cuBLAS, cuDNN and FLA), and the card's limits."""

import copy
import functools
import json
import sys
from collections.abc import Callable, Sequence

import fla_delta
import humming_experts
import torch
import triton
import triton.language as tl
from cells import HEAD_DIM, KV_HEADS, Q_HEADS, Cell
from method import Program, copies, walks
from torch.nn.attention import SDPBackend, sdpa_kernel

torch.set_grad_enabled(False)


def _capture(calls: Sequence[Callable[[], object]]) -> Program:
    calls[0]()  # compiles, and picks an algorithm
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    # The graph holds bare addresses, so `calls` must live as long as it does.
    return Program(lambda: (graph.replay(), calls), lambda _: torch.cuda.synchronize(), len(calls))


def _walk(cell: Cell, layers: Sequence[Callable[[torch.Tensor], object]]) -> Program:
    xs = torch.randn(walks(cell), cell.rows, cell.k, dtype=getattr(torch, cell.dtype), device="cuda")
    return _capture([functools.partial(layer, x) for x in xs for layer in layers])


def cublas(cell: Cell) -> Program:
    dense = torch.randn(copies(2 * cell.n * cell.k), cell.n, cell.k, dtype=getattr(torch, cell.dtype), device="cuda")
    return _walk(cell, [functools.partial(torch.nn.functional.linear, weight=one) for one in dense])


@functools.cache
def _humming_layer(n: int, k: int) -> torch.nn.Module:
    from humming.layer import HummingLayer

    config = {"quant_method": "modelopt", "quant_algo": "nvfp4"}
    layer = HummingLayer(shape_n=n, shape_k=k, weight_config=config, torch_dtype=torch.bfloat16).cuda()
    layer.weight.random_(0, 256)
    layer.weight_scale.view(torch.uint8).random_(0x50, 0x7E)
    layer.weight_scale_2.fill_(1e-5)
    layer.transform()
    return layer


@functools.lru_cache(maxsize=1)
def _humming_layers(n: int, k: int) -> list[torch.nn.Module]:
    return [copy.deepcopy(_humming_layer(n, k)) for _ in range(copies(n * k * 9 / 16))]


@functools.cache
def _humming_tunings(n: int, k: int) -> list[tuple[int, int, dict[str, object]]]:
    """Humming's own table for a shape: (more rows than, at most, the kernel's settings)."""
    from humming.tune import get_heuristics_config

    fields = json.loads(_humming_layer(n, k).humming_config.to_str())
    fields.pop("sublayer_name", None)
    return get_heuristics_config(fields)


def _humming_tuning(cell: Cell) -> str:
    """What Humming would choose. Left to itself, it would first compile the kernels of every other row count."""
    return json.dumps(next(own for low, high, own in _humming_tunings(cell.n, cell.k) if low < cell.rows <= high))


def humming(cell: Cell) -> Program:
    if cell.suite == "experts":
        return _walk(cell, humming_experts.layers(cell))
    layers, tuning = _humming_layers(cell.n, cell.k), _humming_tuning(cell)
    return _walk(cell, [functools.partial(layer, tuning_config=tuning) for layer in layers])


humming_mma = humming  # once `humming_builds` has switched it


def _treat_hopper_as_ampere() -> None:
    """Gives Humming its mma.sync kernels and its sm_80 tuning. It caches its choices, so there is no way back."""
    from humming import tune
    from humming.config import MmaType

    tune.heuristics_map[90] = tune.heuristics_map[80]
    for name in [name for name in sys.modules if name.partition(".")[0] == "humming"]:
        if "get_default_mma_type" in vars(sys.modules[name]):
            sys.modules[name].get_default_mma_type = lambda _: MmaType.MMA


def humming_builds(chosen: Sequence[Cell], mma: bool) -> list[Callable[[], object]]:
    """Functions that each compile one of the kernels that these cells take, and can run at once."""
    from humming.kernel.humming import HummingKernel

    if mma:
        _treat_hopper_as_ampere()
    kernels = set()
    for cell in chosen:
        if cell.suite == "experts":
            kernels.update(humming_experts.kernels(cell))
        else:
            kernels.add((_humming_layer(cell.n, cell.k).humming_config.to_str(), None, _humming_tuning(cell)))

    def build(kernel: tuple[str, str | None, str]) -> None:
        torch.cuda.set_device(0)  # a new thread has no CUDA context
        HummingKernel.prepare_kernels(*kernel)

    return [functools.partial(build, kernel) for kernel in kernels]


def cudnn(cell: Cell) -> Program:
    """Attention over dense K and V. Decode can be put to cuDNN in two ways, and gets the faster."""

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(*shape, HEAD_DIM, dtype=getattr(torch, cell.dtype), device="cuda")

    count = copies(2 * 2 * cell.n * KV_HEADS * cell.k * HEAD_DIM)  # K and V, in 16 bits
    caches = [(normal(cell.n, KV_HEADS, cell.k), normal(cell.n, KV_HEADS, cell.k)) for _ in range(count)]

    def program(heads: int, rows: int, **options: bool) -> Program:
        attend = functools.partial(torch.nn.functional.scaled_dot_product_attention, **options)
        queries = [normal(cell.n, heads, rows) for _ in range(walks(cell))]
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return _capture([functools.partial(attend, q, k, v) for q in queries for k, v in caches])

    grouped = program(Q_HEADS, cell.rows, is_causal=cell.rows > 1, enable_gqa=True)
    if cell.rows > 1:
        return grouped
    heads_as_rows = program(KV_HEADS, Q_HEADS // KV_HEADS)  # the queries of one KV head see the same keys
    return min(grouped, heads_as_rows, key=Program.microseconds)


def fla_recurrent(cell: Cell) -> Program:
    """It has two layouts of the state, and gets the faster."""
    programs = [_capture(fla_delta.recurrent_calls(cell, values_first)) for values_first in (False, True)]
    return min(programs, key=Program.microseconds)


def fla_chunked(cell: Cell) -> Program:
    return _capture(fla_delta.chunked_calls(cell))


@triton.jit
def _xor_blocks(data, results, SIZE: tl.constexpr):  # noqa: ANN001, ANN202
    first = tl.program_id(0).to(tl.int64) * SIZE
    tl.store(results + tl.program_id(0), tl.xor_sum(tl.load(data + first + tl.arange(0, SIZE)), 0))


def limits() -> dict[str, float]:
    """Bytes read, and bf16 operations done, per microsecond."""
    data = torch.empty(1 << 30, dtype=torch.int32, device="cuda").random_()
    results = data.new_empty(len(data) // 8192)
    read = _capture([lambda: _xor_blocks[(len(results),)](data, results, 8192, num_warps=8)] * 2)
    square = torch.randn(8192, 8192, dtype=torch.bfloat16, device="cuda")
    product = _capture([lambda: square @ square])
    return {"bytes": data.nbytes / read.microseconds(), "flops": 2 * 8192**3 / product.microseconds()}
