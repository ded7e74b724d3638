"""Humming's MLP of experts, as vLLM runs it: two indexed GEMMs, with one small kernel after each.

Its rows are sorted by expert beforehand, outside the timing.
"""

import copy
import functools
import json
from collections.abc import Callable

import numpy as np
import torch
import triton
import triton.language as tl
from cells import Cell
from routing import Routing, routings, sorted_blocks

COMPUTE = {"gemm_type": "indexed", "use_batch_invariant": False, "use_f16_accum": False}
FEATURES = 1024  # that a CTA of the small kernels takes


@triton.jit
def _swiglu(gate_up, out, WIDTH: tl.constexpr, FEATURES: tl.constexpr):  # noqa: ANN001, ANN202
    """`gate_up` is [rows, 2, WIDTH], and `out` is [rows, WIDTH]."""
    row, features = tl.program_id(0).to(tl.int64), tl.program_id(1) * FEATURES + tl.arange(0, FEATURES)
    exists, gates = features < WIDTH, gate_up + row * (2 * WIDTH) + features
    gate, up = tl.load(gates, mask=exists).to(tl.float32), tl.load(gates + WIDTH, mask=exists).to(tl.float32)
    tl.store(out + row * WIDTH + features, up * gate * tl.sigmoid(gate), mask=exists)


@triton.jit
def _mix(rows, gates, out, TOP_K: tl.constexpr, HIDDEN: tl.constexpr, FEATURES: tl.constexpr):  # noqa: ANN001, ANN202
    """`rows` is [tokens, TOP_K, HIDDEN], `gates` is [tokens, TOP_K], and `out` is [tokens, HIDDEN]."""
    token, features = tl.program_id(0).to(tl.int64), tl.program_id(1) * FEATURES + tl.arange(0, FEATURES)
    exists, mixed = features < HIDDEN, tl.zeros((FEATURES,), tl.float32)
    for choice in tl.static_range(TOP_K):
        values = tl.load(rows + (token * TOP_K + choice) * HIDDEN + features, mask=exists)
        mixed += values.to(tl.float32) * tl.load(gates + token * TOP_K + choice)
    tl.store(out + token * HIDDEN + features, mixed, mask=exists)


@functools.cache
def _stack(experts: int, n: int, k: int) -> torch.nn.Module:
    from humming.layer import HummingLayer

    layer = HummingLayer(
        shape_n=n,
        shape_k=k,
        num_experts=experts,
        pad_n_to_multiple=256,
        pad_k_to_multiple=128,
        weight_config={"quant_method": "modelopt", "quant_algo": "nvfp4"},
        torch_dtype=torch.bfloat16,
    ).cuda()
    layer.weight.random_(0, 256)
    layer.weight_scale.view(torch.uint8).random_(0x50, 0x7E)
    layer.weight_scale_2.fill_(2e-3 / k**0.5)  # so that outputs are about as large as inputs
    layer.transform()
    return layer


def _stacks(cell: Cell) -> list[tuple[torch.nn.Module, dict[str, object]]]:
    """Gate and up, and then down, each with the settings of the kernel that Humming chooses for it."""
    from humming.tune import get_heuristics_config

    mlp = cell.mlp
    stacks = _stack(mlp.experts, 2 * mlp.width, mlp.hidden), _stack(mlp.experts, mlp.hidden, mlp.width)
    return [(w, get_heuristics_config(w.humming_config, shape_m=cell.rows * mlp.top_k, **COMPUTE)) for w in stacks]


def kernels(cell: Cell) -> list[tuple[str, str, str]]:
    """The arguments of `HummingKernel.prepare_kernels` for each product."""
    return [(w.humming_config.to_str(), json.dumps(COMPUTE), json.dumps(tuning)) for w, tuning in _stacks(cell)]


def _product(stack: torch.nn.Module, tuning: dict, ids: np.ndarray, top_k: int) -> Callable[..., torch.Tensor]:
    """On a new copy of `stack`. `top_k` is how many rows of the result share one of the activations."""
    indices, owners, used = sorted_blocks(ids, stack.num_experts, block=tuning["block_shape"][0])
    return functools.partial(
        copy.deepcopy(stack),
        sorted_ids=torch.from_numpy(indices).cuda(),
        expert_ids=torch.from_numpy(owners).cuda(),
        num_tokens_padded=torch.tensor([used], dtype=torch.int32).cuda(),
        top_k=top_k,
        valid_shape_m=ids.size,
        compute_config=json.dumps(COMPUTE),
        tuning_config=json.dumps(tuning),
    )


def _layer(cell: Cell, routing: Routing) -> Callable[[torch.Tensor], torch.Tensor]:
    _, top_k, hidden, width = cell.mlp
    first, second = _stacks(cell)
    gate_up, down = _product(*first, routing.ids, top_k), _product(*second, routing.ids, 1)
    gates = torch.from_numpy(routing.gates).cuda()

    def layer(x: torch.Tensor) -> torch.Tensor:
        inner, out = x.new_empty(len(x) * top_k, width), torch.empty_like(x)
        _swiglu[len(inner), triton.cdiv(width, FEATURES)](gate_up(x), inner, width, FEATURES)
        _mix[len(out), triton.cdiv(hidden, FEATURES)](down(inner), gates, out, top_k, hidden, FEATURES)
        return out

    return layer


def layers(cell: Cell) -> list[Callable[[torch.Tensor], torch.Tensor]]:
    """The copies of the layer, each with its routing."""
    return [_layer(cell, routing) for routing in routings(cell)]
