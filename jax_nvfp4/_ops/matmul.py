"""`matmul`: activations times a packed weight."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_nvfp4._base import checks, meshes
from jax_nvfp4._ops import glu as glus
from jax_nvfp4._ops import norm as norms
from jax_nvfp4._ops import projection
from jax_nvfp4._ops.backward import times_transpose
from jax_nvfp4._ops.projection import fold_smoothing, inverse_rms, plus, rms_norm, round_normalized, weight_buffers
from jax_nvfp4._runtime.declaration import Access, Buffer, Launch
from jax_nvfp4._runtime.operation import Operation
from jax_nvfp4._weight.weight import QuantizedWeight, is_shard, matrix_shape, placed, weight_axes

_Operands = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class _Spec:
    eps: float
    out_dtype: np.dtype
    glu: str

    def before_finishing(self) -> "_Spec":
        """For the float32 sums, before a GLU and the rounding."""
        return _Spec(self.eps, np.dtype(jnp.float32), glus.NONE)


def _contract(
    spec: _Spec,
    x: Any,
    w: QuantizedWeight,
    bias: Any = None,
    norm: Any = None,
    addend: Any = None,
    residual: Any = None,
) -> list[jax.ShapeDtypeStruct]:
    k, n = w.shape
    projection.check_inputs("matmul", x, norm, bias, addend, k, n)
    shape = (*x.shape[:-1], glus.width("matmul", spec.glu, n, residual))
    return [projection.result_type("matmul", shape, spec.out_dtype, residual)]


def _finish(spec: _Spec, product: jax.Array, bias: Any = None, addend: Any = None, residual: Any = None) -> jax.Array:
    return plus(glus.apply(spec.glu, plus(plus(product, bias), addend)), residual).astype(spec.out_dtype)


def _reference(spec: _Spec, x: jax.Array, w: QuantizedWeight, norm: Any = None, **added: Any) -> list[jax.Array]:
    return [_finish(spec, projection.reference(x, w, norm, spec.eps), **added)]


def _launch(spec: _Spec, x: Any, w: QuantizedWeight, norm: Any = None, **_: Any) -> Launch:
    launch = projection.launch(x, w.format, norm, spec.eps)
    options = {**launch.options, "n": w.shape[1], "glu": spec.glu}
    return dataclasses.replace(launch, options=options)


def _input_tangent(spec: _Spec, operands: _Operands, tangents: _Operands) -> jax.Array | None:
    """The tangent of what multiplies the weight: `x`, or its norm."""
    names = [name for name in ("x", "norm") if name in tangents]
    if "norm" not in operands or not names:
        return tangents.get("x")

    def normalize(*values: jax.Array) -> jax.Array:
        given = operands | dict(zip(names, values, strict=True))
        return rms_norm(given["x"], given["norm"], spec.eps).astype(operands["x"].dtype)

    return jax.jvp(normalize, [operands[name] for name in names], [tangents[name] for name in names])[1]


def _jvp(spec: _Spec, implementation: str | None, operands: _Operands, tangents: _Operands) -> tuple[list, list]:
    """With h = norm(x), t = h W + bias + addend + residual is linear in each. No rounding is differentiated."""
    results = _MATMUL(spec, implementation, **operands)
    x, w, unfinished = operands["x"], operands["w"], spec.before_finishing()
    dh = _input_tangent(spec, operands, tangents)
    terms = [] if dh is None else _MATMUL(unfinished, implementation, x=dh, w=w)
    for name in ("bias", "addend", "residual"):
        if name in tangents:
            terms.append(jnp.broadcast_to(tangents[name].astype(jnp.float32), (*x.shape[:-1], w.shape[1])))
    change = functools.reduce(jnp.add, terms)
    if spec.glu != glus.NONE:  # the kernel does not keep t, so this computes it again
        unit = functools.partial(glus.apply, spec.glu)
        _, change = jax.jvp(unit, _MATMUL(unfinished, implementation, **operands), [change])
    return results, [change.astype(spec.out_dtype)]


def _transpose(spec: _Spec, _: str | None, known: _Operands, linear: _Operands, cotangents: list) -> _Operands:
    """For y = x W + bias + addend + residual: dx = dy W^T, dbias = the sum of dy's rows, and the others are dy."""
    if spec.glu != glus.NONE or "norm" in linear or ("norm" in known and "x" in linear):
        raise TypeError("matmul: with norm or a GLU it is not linear, so it has no transpose; use jax.vjp")
    (dy,) = cotangents
    found: _Operands = {name: dy.astype(linear[name].dtype) for name in ("addend", "residual") if name in linear}
    if "bias" in linear:
        found["bias"] = dy.sum(range(dy.ndim - 1), jnp.float32).astype(linear["bias"].dtype)
    if "x" in linear:
        (found["x"],) = _TRANSPOSED(dataclasses.replace(spec, out_dtype=linear["x"].dtype), "xla", y=dy, w=known["w"])
    return found


_MATMUL: Operation = Operation(
    name="matmul",
    operands={
        "x": Buffer(Access.AWAITED, rows=True),
        "w": weight_buffers(),
        "norm": Buffer(Access.EARLY),
        "bias": Buffer(Access.EARLY),
        "addend": Buffer(Access.AWAITED, rows=True),
        "residual": Buffer(Access.AWAITED, rows=True),
    },
    options={**projection.OPTIONS, "n": int, "glu": str},
    scratch=projection.SCRATCH,
    contract=_contract,
    reference=_reference,
    launch=_launch,
    jvp=_jvp,
    transpose=_transpose,
)


def _transposed_jvp(
    spec: _Spec, implementation: str | None, operands: _Operands, tangents: _Operands
) -> tuple[list, list]:
    return _TRANSPOSED(spec, implementation, **operands), _TRANSPOSED(spec, implementation, **(operands | tangents))


def _transposed_transpose(
    spec: _Spec, implementation: str | None, known: _Operands, linear: _Operands, cotangents: list
) -> _Operands:
    (dx,) = cotangents
    (dy,) = _MATMUL(dataclasses.replace(spec, out_dtype=linear["y"].dtype), implementation, x=dx, w=known["w"])
    return {"y": dy}


# y W^T. It is linear, and its transpose is `matmul` again, so derivatives of any order follow.
_TRANSPOSED: Operation = Operation(
    name="matmul_transposed",
    operands={"y": Buffer(Access.AWAITED, rows=True), "w": weight_buffers()},
    contract=lambda spec, y, w: [jax.ShapeDtypeStruct((*y.shape[:-1], w.shape[0]), spec.out_dtype)],
    reference=lambda spec, y, w: [times_transpose(y, w, spec.out_dtype).astype(spec.out_dtype)],
    jvp=_transposed_jvp,
    transpose=_transposed_transpose,
)


def unfused(spec: _Spec, implementation: str | None, x: jax.Array, norm: Any = None, **others: Any) -> list[jax.Array]:
    """The operation for `recomputed`. A GLU's sums are rounded as its result will be, which halves their bytes."""
    if norm is not None:
        x = norms.before_product(x, norm, spec.eps, implementation)
    if spec.glu != glus.NONE and "addend" in others and others["addend"].dtype == spec.out_dtype:
        others["residual"] = others.pop("addend")  # the same sum, for which an H100 has a faster way to load and store
    (total,) = _MATMUL(dataclasses.replace(spec, glu=glus.NONE), implementation, x=x, **others)
    return [glus.apply(spec.glu, total.astype(jnp.float32)).astype(spec.out_dtype) if spec.glu != glus.NONE else total]


def _on_device(
    spec: _Spec, implementation: str | None, x: jax.Array, w: QuantizedWeight, norm: Any = None, **added: Any
) -> jax.Array:
    x, norm, w = fold_smoothing("matmul", x, norm, w)
    return _MATMUL(spec, implementation, x=x, w=w, norm=norm, **added)[0]


def _on_mesh(
    mesh: meshes.AnyMesh, spec: _Spec, implementation: str | None, x: jax.Array, w: QuantizedWeight, **fused: jax.Array
) -> jax.Array:
    """The weight stays where it is, and everything else comes to it."""
    k_axes, n_axes = weight_axes(w)
    glus.check_split("matmul", spec.glu, w.shape[1], mesh, n_axes)

    def with_all_of_k(**shards: Any) -> jax.Array:
        out = _on_device(spec, implementation, **shards)
        return jax.lax.psum(out, k_axes) if k_axes else out  # over one device, which only changes the type

    def with_part_of_k(
        x: jax.Array, w: QuantizedWeight, inverse: Any = None, norm: Any = None, **added: Any
    ) -> jax.Array:
        """The kernel sees part of each row and of each sum, so XLA does the norm before it and the rest after."""
        if inverse is not None:
            x, gain, w = fold_smoothing("matmul", x, norm, w)
            assert gain is not None
            x = round_normalized(x.astype(jnp.float32) * inverse * jnp.broadcast_to(gain, x.shape), x.dtype)
        product = _on_device(spec.before_finishing(), implementation, x, w)
        return _finish(spec, jax.lax.psum(product, k_axes), **added)

    splits_k = meshes.count(mesh, k_axes) > 1
    rows = meshes.row_axes(x, 1, k_axes + n_axes)
    return meshes.per_shard(
        mesh,
        with_part_of_k if splits_k else with_all_of_k,
        meshes.spec(*rows, n_axes),
        x=meshes.Placed(x, meshes.spec(*rows, k_axes)),
        w=placed(w, [k_axes, n_axes]),
        inverse=meshes.Placed(inverse_rms(x, spec.eps) if splits_k and "norm" in fused else None, meshes.spec(*rows)),
        norm=meshes.Placed(fused.get("norm"), meshes.spec(k_axes)),
        bias=meshes.Placed(fused.get("bias"), meshes.spec(n_axes)),
        addend=meshes.Placed(fused.get("addend"), meshes.spec(*rows, n_axes)),
        residual=meshes.Placed(fused.get("residual"), meshes.spec(*rows, n_axes)),
    )


def _glu(glu: str | None, swiglu: bool) -> str:
    if swiglu and glu not in (None, "silu"):
        raise ValueError(f"matmul: glu is {glu!r}, but swiglu=True means glu='silu'; leave swiglu out")
    return glus.name("matmul", "silu" if swiglu else glu)


def matmul(
    x: ArrayLike,
    w: QuantizedWeight,
    *,
    bias: ArrayLike | None = None,
    out_dtype: DTypeLike | None = None,
    norm: ArrayLike | None = None,
    eps: float = 1e-6,
    swiglu: bool = False,
    glu: str | None = None,
    addend: ArrayLike | None = None,
    residual: ArrayLike | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """`x @ dequantize(w) + bias`, summed in float32 and rounded once.

    With the CUDA kernels, a row's bits do not depend on the other rows or on their number. It is differentiable
    in every array but `w`. On an explicit mesh each device multiplies by its own shard of `w`.

    Args:
      x: bfloat16, float16 or float32 `[..., K]`.
      w: a weight of shape `(K, N)`.
      bias: bfloat16, float16 or float32 `[N]`.
      out_dtype: one of those three types; by default `residual`'s, or else `x`'s.
      norm: gains `[K]`. `x` first goes through RMSNorm in float32, and is rounded to bfloat16, or to float16 if it
        was that.
      eps: what that norm adds to the mean square.
      swiglu: `True` means `glu="silu"`.
      glu: outputs `2i` and `2i + 1`, a gate `g` and a value `u`, become one. `"silu"` gives `silu(g) * u`, and `"gelu"`
        the same with GELU's tanh form. `"clamped_silu"` is gpt-oss's `g * sigmoid(1.702 * g) * (u + 1)`, with `g` at
        most 7 and `u` within 7 of zero. `interleave(gate, up)` makes such a weight.
      addend: `[..., N]` of any of the three types, added after `bias` and before a GLU, as a LoRA term must be.
      residual: `[..., N]`, added before the rounding.
      implementation: `"cuda"`, `"xla"` for the plain JAX reference, or `None` for the kernels on an NVIDIA GPU
        and the reference elsewhere. `JAX_NVFP4_IMPLEMENTATION` sets the default.

    Returns:
      `[..., N]`, or `[..., N/2]` with a GLU.
    """
    matrix_shape("matmul", w)
    x = checks.operand("matmul: x", x)
    fused = checks.operands("matmul", bias=bias, norm=norm, addend=addend, residual=residual)
    out_dtype = projection.result_dtype("matmul", out_dtype, x, fused.get("residual"))
    spec = _Spec(checks.positive("matmul: eps", eps), out_dtype, _glu(glu, swiglu))
    _contract(spec, x, w, **fused)
    if (mesh := meshes.explicit("matmul", x, w, fused)) is not None:
        return _on_mesh(mesh, spec, implementation, x, w, **fused)
    if is_shard(w, 0):
        projection.refuse_on_part_of_a_sum("matmul", **fused, glu=glu, swiglu=swiglu or None)
    return _on_device(spec, implementation, x, w, **fused)


QuantizedWeight.__rmatmul__ = lambda w, x: matmul(x, w)
