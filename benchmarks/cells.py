"""What is measured: the suites of (format, shape, rows), and who competes in each."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from jax_nvfp4._formats.ggml import TYPES

SHAPES = {  # N, K
    "8b.qkv": (6144, 4096),
    "8b.o": (4096, 4096),
    "8b.gate_up": (24576, 4096),
    "8b.down": (4096, 12288),
    "70b.gate_up": (57344, 8192),
    "70b.down": (8192, 28672),
    "head": (248320, 2048),
    "small": (2048, 2816),
}
ODD_SHAPES = [
    (1024, 1024),
    (1027, 14352),
    (2816, 2112),
    (3584, 18944),
    (5120, 13824),
    (11008, 1040),
    (18945, 3584),
    (50257, 1600),
]
GGUF_SHAPES = {
    "Q4_K": [(4096, 2816), (8192, 2816), (2816, 8192), (24576, 4096)],
    "Q6_K": [(4096, 12288), (262144, 2816)],
    "Q5_0": [(2816, 2112)],
    "Q8_0": [(2816, 2112), (24576, 4096)],
}
OTHER_FORMATS = {  # their row counts; Q4_K is here as a yardstick on the same shapes
    **dict.fromkeys(("Q4_K", "Q2_K", "Q3_K", "fp8_block"), (1, 8, 16)),
    **dict.fromkeys(("Q5_K", "Q5_1", "Q4_0", "Q4_1", "IQ4_XS", "IQ4_NL", "MXFP4", "fp8"), (1, 16)),
}
OTHER_SHAPES = list(dict.fromkeys(shape for shapes in GGUF_SHAPES.values() for shape in shapes))
ROWS = (1, 8, 16, 32, 64)
PREFILL_ROWS = (256, 2048)
STEPS = (8, 16, 32, 48, 64, 80, 96, 128, 160, 192, 256)  # rows that fill a tile, so that one more needs another tiling
MOST_ROWS = 8192  # up to which switches between kernels are timed
GEMV_SHAPES = [(7168, 16384, 1), (4096, 7168, 8), (7168, 2048, 4)]  # M, K, L
Q_HEADS, KV_HEADS, HEAD_DIM, PAGE_SIZE = 32, 8, 128, 16
LONG_HEADS = {  # the Q heads, the KV heads and their size
    "qwen3.5-35b": (16, 2, 256),
    "gemma4-26b local": (16, 8, 256),
    "gemma4-26b global": (16, 2, 512),
}
DELTA_HEADS = (16, 32)  # of keys and of values, as in Qwen3.5-35B-A3B
SUITES = (
    *("nvfp4", "odd", "gguf", "other", "16-bit", "prefill", "switches"),
    *("experts", "gemv", "qkv", "attention", "delta", "quantize"),
)
PORTABLE = "portable"  # the suite of Hopper with a build for 90; the others are of a card's own kernels


class Mlp(NamedTuple):
    """A layer's mixture of experts."""

    experts: int
    top_k: int
    hidden: int
    width: int


MLPS = {
    "qwen3-30b": Mlp(128, 8, 2048, 768),
    "qwen3.5-35b": Mlp(256, 8, 2048, 512),
    "gemma4-26b": Mlp(128, 8, 2816, 704),
    "gpt-oss-20b": Mlp(32, 4, 2880, 2880),
}
MLP_TOKENS = (1, 8, 64, 2048)
NAMES = {shape: name for name, shape in SHAPES.items()} | {(mlp.width, mlp.hidden): name for name, mlp in MLPS.items()}


@dataclasses.dataclass(frozen=True)
class Cell:
    """In "gemv", `rows` is L and `format` the scales' layout. In "attention", it is `n` sequences of `k` positions
    with `rows` queries each, `format` is the cache's, and `layer` names any `LONG_HEADS`. In "delta", it is `n`
    sequences of `rows` tokens, with heads of `k`. In "quantize", `format` is the method. In "experts", `n` is an
    expert's width, `k` the hidden size and `rows` the tokens."""

    suite: str
    format: str
    n: int
    k: int
    rows: int
    dtype: str = "bfloat16"
    peers: tuple[str, ...] = ()
    layer: str = ""

    @property
    def shape(self) -> str:
        """Its name, if it has one."""
        return NAMES.get((self.n, self.k), f"{self.n}x{self.k}")

    @property
    def mlp(self) -> Mlp:
        return MLPS[self.shape]

    @property
    def heads(self) -> tuple[int, int, int]:
        return LONG_HEADS[self.layer] if self.layer else (Q_HEADS, KV_HEADS, HEAD_DIM)

    def fields(self) -> dict[str, object]:
        """What names it among the results."""
        return {key: value for key, value in dataclasses.asdict(self).items() if key != "peers" and value != ""}

    def __str__(self) -> str:
        return f"{self.suite}: {self.format} {self.n} x {self.k}, {self.rows} rows of {self.dtype} {self.layer}".strip()


def cells(kernel_for: Callable[[int, int, int], str], mlp_tokens: Sequence[int] = MLP_TOKENS) -> Iterator[Cell]:
    """`kernel_for(rows, n, k)` names the kernel that NVFP4 takes."""
    for n, k in SHAPES.values():
        yield from (Cell("nvfp4", "nvfp4", n, k, rows, peers=("humming", "cublas", "jax")) for rows in ROWS)
    for n, k in ODD_SHAPES:
        yield from (Cell("odd", "nvfp4", n, k, rows) for rows in (1, 8))
    for format, shapes in GGUF_SHAPES.items():
        for n, k in shapes:
            yield from (Cell("gguf", format, n, k, rows) for rows in (1, 4, 8, 16, 64))
            yield from (Cell("gguf", format, n, k, rows, "float32") for rows in (1, 8))
    yield from (Cell("gguf", "nvfp4", n, k, 64) for n, k in GGUF_SHAPES["Q4_K"])
    for format, counts in OTHER_FORMATS.items():
        block = TYPES[format].inputs if format in TYPES else 1
        yield from (Cell("other", format, n, k, rows) for n, k in OTHER_SHAPES if k % block == 0 for rows in counts)
    for format in ("bf16", "f16"):
        for n, k in SHAPES.values():
            yield from (Cell("16-bit", format, n, k, rows, peers=("cublas",)) for rows in ROWS)
    for n, k in SHAPES.values():
        yield from (Cell("prefill", "nvfp4", n, k, rows, peers=("humming", "cublas")) for rows in PREFILL_ROWS)
        yield from (Cell("prefill", format, n, k, 2048) for format in ("Q4_K", "Q6_K"))
    for n, k in SHAPES.values():
        kernels = {rows: kernel_for(rows, n, k) for rows in range(1, MOST_ROWS + 1)}
        switches = {rows for rows in range(1, MOST_ROWS) if kernels[rows] != kernels[rows + 1]}
        for rows in sorted(switches | set(STEPS)):
            yield from (Cell("switches", "nvfp4", n, k, rows + more) for more in (0, 1))
    for mlp in MLPS.values():
        yield from (Cell("experts", "nvfp4", mlp.width, mlp.hidden, rows, peers=("humming",)) for rows in mlp_tokens)
    for layout in ("plain", "swizzled"):
        yield from (Cell("gemv", layout, *shape, peers=("jax",) * (layout == "plain")) for shape in GEMV_SHAPES)
    for rows in (*ROWS, 512, 4096):
        yield Cell("qkv", "f16", *SHAPES["8b.qkv"], rows, "float16", ("cublas", "jax") if rows > 64 else ("cublas",))
    yield from (Cell("qkv", "nvfp4", *SHAPES["8b.qkv"], rows, peers=("matmul",)) for rows in ROWS)
    for shape in ((64, 1024, 1), (1, 32768, 1), (1, 1024, 1), (1, 4096, 4096)):
        yield Cell("attention", "fp8", *shape, peers=("cudnn",))
    for layer in LONG_HEADS:
        for shape in ((64, 4096, 1), (1, 1024, 1)):
            yield from (Cell("attention", format, *shape, layer=layer) for format in ("fp8", "bf16"))
        yield Cell("attention", "fp8", 1, 4096, 4096, layer=layer)
    yield from (Cell("delta", "f32", sequences, 128, 1, peers=("fla_recurrent",)) for sequences in (1, 8, 64))
    yield Cell("delta", "f32", 1, 128, 4096, peers=("fla_chunked",))
    yield from (Cell("quantize", method, *SHAPES["8b.gate_up"], 1) for method in ("absmax", "search"))
    for n, k in SHAPES.values():
        for rows in (*ROWS, *PREFILL_ROWS):
            yield Cell(PORTABLE, "nvfp4", n, k, rows, peers=("ours_99kb", "humming_mma"))
        yield from (Cell(PORTABLE, format, n, k, 2048) for format in ("Q4_K", "bf16"))
