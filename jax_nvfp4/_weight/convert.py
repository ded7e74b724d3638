"""Between the arrays that files hold, outputs first, and `QuantizedWeight`. Leading axes make a stack."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_nvfp4._base import checks
from jax_nvfp4._formats import floats, fp4, ggml
from jax_nvfp4._formats.base import Format
from jax_nvfp4._formats.layout import BLOCK_K
from jax_nvfp4._formats.swizzle import swizzled_shape, unswizzle
from jax_nvfp4._weight.matrices import check_values, factors, matrices, per_matrix
from jax_nvfp4._weight.pieces import whole
from jax_nvfp4._weight.weight import QuantizedWeight, frozen, stack_shape, wrap

GGML_TYPES = tuple(ggml.TYPES)
_FP8_BLOCK_N = 128  # the outputs that share a scale in a file; the inputs are a chunk


def _bytes(data: checks.Array) -> checks.Array:
    with jax.ensure_compile_time_eval():  # concrete data stays concrete, and so gets checked, inside a trace
        return frozen("packing 8-bit floats", data).view(np.uint8)


def _refuse_e4m3_nan(what: str, data: checks.Array) -> None:
    rule = "the E4M3 bytes 0x7F and 0xFF stand for no number"
    check_values(what, data, lambda x: x & 0x7F == 0x7F, "is NaN", rule)


def _unit_scale(stack: list[int]) -> jax.Array:
    return jnp.ones(stack, jnp.float32)


def _unswizzle(scales: checks.Array, stack: list[int], n: int, groups: int) -> checks.Array:
    rows, columns = swizzled_shape(n, groups)
    if scales.shape not in ((*stack, rows, columns), (*stack, rows * columns)):
        raise ValueError(
            f"from_nvfp4: scales has shape {scales.shape}; swizzled scales for N = {n} and K = {16 * groups} "
            f"must be {(*stack, rows, columns)}: N rounded up to 128, by K/16 rounded up to 4"
        )
    with jax.ensure_compile_time_eval():
        return unswizzle(scales.reshape(*stack, rows, columns), n, groups)


@per_matrix
def pack_nvfp4(codes: jax.Array, scales: jax.Array) -> jax.Array:
    return fp4.NVFP4.pack(*fp4.nvfp4_fields(fp4.nibbles(codes), scales))


def from_nvfp4(
    codes: ArrayLike,
    scales: ArrayLike,
    global_scale: ArrayLike,
    *,
    swizzled: bool = False,
    pre_quant_scale: ArrayLike | None = None,
) -> QuantizedWeight:
    """Packs an NVFP4 matrix as checkpoints store it. With a leading axis on every array, it packs a stack.

    Args:
      codes: uint8 `[N, K/2]`, two E2M1 codes to a byte with the even input in the low nibble.
      scales: E4M3 or uint8 `[N, K/16]`.
      global_scale: a scalar or `[N]`. It multiplies, so give compressed-tensors' `1 / weight_global_scale`.
      swizzled: whether `scales` is in the padded 128x4 layout of Blackwell's libraries.
      pre_quant_scale: AWQ's `[K]` factors on the activations.
    """
    codes = matrices("from_nvfp4: codes", codes, [jnp.uint8], "[N, K/2]")
    *stack, n, pairs = codes.shape
    k = 2 * pairs
    if k % 16:
        raise ValueError(f"from_nvfp4: codes has shape {codes.shape}, so K is {k}; K must be a multiple of 16")
    scales = checks.array("from_nvfp4: scales", scales)
    checks.dtype("from_nvfp4: scales", scales.dtype, checks.E4M3_OR_BYTES)
    scales = _unswizzle(_bytes(scales), stack, n, k // 16) if swizzled else _bytes(scales)
    if scales.shape != (*stack, n, k // 16):
        raise ValueError(
            f"from_nvfp4: scales has shape {scales.shape}; for codes of shape {codes.shape} it must be "
            f"{(*stack, n, k // 16)}, one per 16 inputs (or pass swizzled=True for the 128x4 layout)"
        )
    _refuse_e4m3_nan("from_nvfp4: scales", scales)
    scale = factors("from_nvfp4: global_scale", global_scale, stack, n)
    smoothing = None
    if pre_quant_scale is not None:
        smoothing = factors("from_nvfp4: pre_quant_scale", pre_quant_scale, stack, k, scalar=False, zero=True)
    return wrap("nvfp4", (k, n), pack_nvfp4(codes, scales), scale, smoothing)


def _paired(codes: jax.Array) -> jax.Array:
    """Two codes to a byte, the even input in the low nibble."""
    return codes[:, 0::2] | codes[:, 1::2] << 4


@per_matrix
def _unpack_nvfp4(w: QuantizedWeight) -> tuple[jax.Array, jax.Array]:
    k, n = w.shape
    codes, scales = fp4.nvfp4_parts(*fp4.NVFP4.unpack(w._packed))
    return _paired(codes[:n, :k]), scales[:n, : k // 16].view(jnp.float8_e4m3fn)


def to_nvfp4(w: QuantizedWeight) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The inverse of `from_nvfp4`: uint8 codes `[N, K/2]`, E4M3 scales `[N, K/16]` and the global scale."""
    stack_shape("to_nvfp4", w)
    if w.format != "nvfp4":
        raise ValueError(f"to_nvfp4: w has format {w.format!r}, not 'nvfp4'; quantize(dequantize(w)) converts it")
    if w._pre_quant_scale is not None:
        raise ValueError(
            "to_nvfp4: w has a pre_quant_scale, which codes and scales cannot hold; quantize(dequantize(w)) folds it in"
        )
    w = whole(w)
    codes, scales = _unpack_nvfp4(w)
    return codes, scales, w._scale


@per_matrix
def _pack_mxfp4(codes: jax.Array, exponents: jax.Array) -> jax.Array:
    return fp4.MXFP4.pack(*fp4.mxfp4_fields(fp4.nibbles(codes), exponents))


def from_mxfp4(codes: ArrayLike, scales: ArrayLike) -> QuantizedWeight:
    """Packs an MXFP4 matrix as safetensors checkpoints store it.

    Args:
      codes: uint8 `[N, K/2]`, two E2M1 codes to a byte with the even input in the low nibble.
      scales: E8M0 or uint8 `[N, K/32]`. Byte e multiplies by 2^(e - 127).
    """
    codes = matrices("MXFP4 codes", codes, [jnp.uint8], "[N, K/2]")
    *stack, n, pairs = codes.shape
    k = 2 * pairs
    if k % 32:
        raise ValueError(f"MXFP4 codes has shape {codes.shape}, so K is {k}; K must be a multiple of 32")
    scales = _bytes(matrices("MXFP4 scales", scales, [jnp.float8_e8m0fnu, jnp.uint8], "[N, K/32]"))
    if scales.shape != (*stack, n, k // 32):
        raise ValueError(
            f"MXFP4 scales has shape {scales.shape}; for codes of shape {codes.shape} it must be "
            f"{(*stack, n, k // 32)}, one per 32 inputs"
        )
    check_values("MXFP4 scales", scales, lambda x: x == 0xFF, "is NaN", "the E8M0 byte 0xFF stands for no number")
    return wrap("MXFP4", (k, n), _pack_mxfp4(codes, scales), _unit_scale(stack))


@per_matrix
def to_mxfp4(w: QuantizedWeight) -> tuple[jax.Array, jax.Array]:
    """The inverse of `from_mxfp4`, as uint8. The global scale, which only `from_gguf` can set, is left out."""
    k, n = w.shape
    codes, exponents = fp4.mxfp4_parts(*fp4.MXFP4.unpack(whole(w)._packed))
    return _paired(codes[:n, :k]), exponents[:n, : k // 32]


@per_matrix
def pack_floats(rows: jax.Array, *, format: Format, inputs_first: bool = False) -> jax.Array:
    return format.pack(*floats.float_fields(format, rows.T if inputs_first else rows))


@per_matrix
def _pack_fp8_blocks(codes: jax.Array, scales: jax.Array) -> jax.Array:
    n = len(codes)
    per_output = scales if len(scales) == n else jnp.repeat(scales, _FP8_BLOCK_N, axis=0)[:n]
    return floats.FP8_BLOCK.pack(*floats.fp8_block_fields(codes, per_output))


def _from_fp8_blocks(codes: checks.Array, scales: checks.Array) -> QuantizedWeight:
    *stack, n, k = codes.shape
    blocks, chunks = -(-n // _FP8_BLOCK_N), -(-k // BLOCK_K)
    if scales.shape not in ((*stack, blocks, chunks), (*stack, n, chunks)):
        raise ValueError(
            f"from_fp8: scale has shape {scales.shape}; for codes of shape {codes.shape} it must be a scalar; "
            f"{(*stack, n)}, one per output; {(*stack, blocks, chunks)}, one per block of 128 x 128; or "
            f"{(*stack, n, chunks)}, one per 128 inputs of each output"
        )
    check_values("from_fp8: scale", scales, checks.non_finite, "is NaN or infinite", "it must be finite")
    packed = _pack_fp8_blocks(codes, frozen("from_fp8", scales))
    return wrap("fp8_block", (k, n), packed, _unit_scale(stack))


@per_matrix
def to_fp8_blocks(w: QuantizedWeight) -> tuple[jax.Array, jax.Array]:
    """E4M3 codes `[N, K]` and float32 scales `[N, ceil(K/128)]` of an "fp8_block" weight, as `from_fp8` takes them.

    Every 128th row of the scales is a file's `[ceil(N/128), ceil(K/128)]`, unless joining has mixed the blocks.
    """
    k, n = w.shape
    codes, side = floats.FP8_BLOCK.unpack(whole(w)._packed)
    rows = codes.astype(jnp.uint8).reshape(len(codes), -1)[:n, :k]
    return rows.view(jnp.float8_e4m3fn), floats.fp8_block_scales(side[:n])


def from_fp8(codes: ArrayLike, scale: ArrayLike) -> QuantizedWeight:
    """Packs an FP8 matrix as checkpoints store it. With a leading axis on both arrays, it packs a stack.

    Args:
      codes: E4M3 or uint8 `[N, K]`.
      scale: it multiplies. A scalar or `[N]` gives the format `"fp8"`. One per block of 128 x 128,
        `[ceil(N/128), ceil(K/128)]`, gives `"fp8_block"`, and so does `[N, ceil(K/128)]`.
    """
    codes = _bytes(matrices("from_fp8: codes", codes, checks.E4M3_OR_BYTES, "[N, K]"))
    _refuse_e4m3_nan("from_fp8: codes", codes)
    *stack, n, k = codes.shape
    if (scales := checks.real("from_fp8: scale", scale)).ndim > len(stack) + 1:
        return _from_fp8_blocks(codes, scales)
    # One output of zeros may well have a scale of zero; a whole matrix may not.
    global_scale = factors("from_fp8: scale", scale, stack, n, zero=scales.size > math.prod(stack))
    return wrap("fp8", (k, n), pack_floats(codes, format=floats.FP8), global_scale)


def from_dense(rows: ArrayLike, *, inputs_first: bool = False) -> QuantizedWeight:
    """Packs a bfloat16, float16 or float32 matrix `[N, K]`, or `[K, N]` if `inputs_first`, without loss."""
    rows = matrices("the matrix", rows, checks.FLOATS, "[K, N]" if inputs_first else "[N, K]")
    format = {"bfloat16": floats.BF16, "float16": floats.F16, "float32": floats.F32}[rows.dtype.name]
    *stack, n, k = rows.shape
    if inputs_first:
        k, n = n, k
    return wrap(format.name, (k, n), pack_floats(rows, format=format, inputs_first=inputs_first), _unit_scale(stack))


@per_matrix
def _pack_ggml(rows: jax.Array, *, kind: ggml.GgmlType) -> jax.Array:
    return kind.format.pack(*kind.read(rows.reshape(len(rows), -1, kind.size)))


def from_gguf(blocks: ArrayLike, ggml_type: str, *, scale: ArrayLike = 1.0) -> QuantizedWeight:
    """Packs a GGUF tensor. With a leading axis on both arrays, as experts have, it packs a stack.

    Args:
      blocks: uint8 `[N, bytes per row]`, as in the file.
      ggml_type: the type's name, such as `"Q4_K"`.
      scale: a scalar or `[N]`, which multiplies: the `.scale` tensor beside an NVFP4 weight.
    """
    if not isinstance(ggml_type, str) or ggml_type not in ggml.TYPES:
        raise ValueError(f"from_gguf: ggml_type is {ggml_type!r}; it must be {checks.one_of(GGML_TYPES)}")
    kind = ggml.TYPES[ggml_type]
    blocks = matrices("from_gguf: blocks", blocks, [jnp.uint8], "[N, bytes per row]")
    *stack, n, size = blocks.shape
    if size % kind.size:
        raise ValueError(
            f"from_gguf: blocks has {size} bytes per row, which is not whole {ggml_type} blocks; "
            f"it must be a multiple of {kind.size} (for {kind.inputs} inputs each)"
        )
    check_values(
        "from_gguf: the scale of the block",
        blocks,
        lambda rows: kind.has_bad_scale(rows.reshape(*rows.shape[:-1], -1, kind.size)),
        "is NaN or infinite",
        "every block's scale must be finite",
    )
    global_scale = factors("from_gguf: scale", scale, stack, n)
    return wrap(kind.format.name, (size // kind.size * kind.inputs, n), _pack_ggml(blocks, kind=kind), global_scale)
