"""`matmul`: activations times a packed weight."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.typing import ArrayLike, DTypeLike

from jax_nvfp4._base import checks, meshes
from jax_nvfp4._ops.backward import times_transpose
from jax_nvfp4._ops.projection import Projection, inverse_rms, plus, rms_norm, round_normalized, smoothed
from jax_nvfp4._runtime.custom_call import Launch
from jax_nvfp4._runtime.primitive import Operation, result_like
from jax_nvfp4._weight.weight import QuantizedWeight, is_shard, matrix_shape, no_derivative, weight_axes, weight_specs

_Arrays = dict[str, jax.Array]


@dataclasses.dataclass(frozen=True)
class _Spec:
    projection: Projection
    out_dtype: np.dtype
    swiglu: bool


def _result_shape(spec: _Spec, x: Any, bias: Any = None, norm: Any = None, residual: Any = None) -> tuple[int, ...]:
    spec.projection.check_inputs("matmul", x, norm, bias)
    n = spec.projection.n
    if spec.swiglu and n % 2:
        raise ValueError(f"matmul: swiglu pairs the outputs, but the weight has {n}; make it with interleave(gate, up)")
    if spec.swiglu and residual is not None:
        raise ValueError("matmul: swiglu and residual were both given; use one, and do the other in plain JAX")
    shape = (*x.shape[:-1], n // 2 if spec.swiglu else n)
    checks.floats("matmul: residual", residual, shape, "that of the result")
    if residual is not None and residual.dtype != spec.out_dtype:
        raise TypeError(f"matmul: residual is {residual.dtype.name}; it must be {spec.out_dtype.name}, as out_dtype is")
    return shape


def _contract(spec: _Spec, x: ShapedArray, packed: ShapedArray, scale: ShapedArray, **fused: Any) -> list[ShapedArray]:
    shape = _result_shape(spec, x, **fused)
    spec.projection.check_leaves("matmul", packed, scale)
    return [result_like(x, shape, spec.out_dtype)]


def _swiglu(total: jax.Array) -> jax.Array:
    return jax.nn.silu(total[..., 0::2]) * total[..., 1::2]


def _finish(spec: _Spec, product: jax.Array, bias: jax.Array | None, residual: jax.Array | None) -> jax.Array:
    total = plus(plus(product, bias), residual)
    return (_swiglu(total) if spec.swiglu else total).astype(spec.out_dtype)


def _reference(
    spec: _Spec, bias: jax.Array | None = None, residual: jax.Array | None = None, **inputs: jax.Array
) -> list[jax.Array]:
    return [_finish(spec, spec.projection.reference(**inputs), bias, residual)]


def _launch(spec: _Spec, x: ShapedArray, norm: ShapedArray | None = None, **_: Any) -> Launch:
    launch = spec.projection.launch(x, norm)
    return dataclasses.replace(launch, fields={**launch.fields, "swiglu": spec.swiglu})


def _leaves(operands: _Arrays, moving: dict[str, Any]) -> _Arrays:
    if "scale" in moving:
        raise no_derivative("matmul")
    return {"packed": operands["packed"], "scale": operands["scale"]}


def _tangent(spec: _Spec, implementation: str | None, operands: _Arrays, moving: _Arrays, out: jax.Array) -> jax.Array:
    """With h = norm(x) and t = h W + bias + residual: dt = dh W + dbias + dresidual. No rounding is differentiated."""
    leaves, x, dh = _leaves(operands, moving), operands["x"], moving.get("x")
    wide = _Spec(spec.projection, np.dtype(jnp.float32), swiglu=False)
    if "norm" in operands and (inputs := [name for name in ("x", "norm") if name in moving]):

        def normalize(changed: _Arrays) -> jax.Array:
            given = operands | changed
            return rms_norm(given["x"], given["norm"], spec.projection.eps).astype(x.dtype)

        points, steps = ({name: arrays[name] for name in inputs} for arrays in (operands, moving))
        _, dh = jax.jvp(normalize, [points], [steps])
    terms = [] if dh is None else _MATMUL(wide, implementation, x=dh, **leaves)
    shape = (*x.shape[:-1], spec.projection.n)
    terms += [
        jnp.broadcast_to(moving[name].astype(jnp.float32), shape) for name in ("bias", "residual") if name in moving
    ]
    change = functools.reduce(jnp.add, terms)
    if spec.swiglu:  # the kernel does not keep t, so this computes it again
        _, change = jax.jvp(_swiglu, _MATMUL(wide, implementation, **operands), [change])
    return change.astype(out.dtype)


def _cotangents(spec: _Spec, _: str | None, known: _Arrays, linear: dict[str, Any], dy: jax.Array) -> _Arrays:
    """For y = x W + bias + residual: dx = dy W^T, dbias = the sum of dy's rows, and dresidual = dy."""
    leaves = _leaves(known, linear)
    if spec.swiglu or "norm" in linear or ("norm" in known and "x" in linear):
        raise TypeError("matmul: with norm or swiglu it is not linear, so it has no transpose; use jax.vjp")
    found = {"residual": dy} if "residual" in linear else {}
    if "bias" in linear:
        found["bias"] = dy.sum(range(dy.ndim - 1), jnp.float32).astype(linear["bias"].dtype)
    if "x" in linear:
        found["x"] = _TRANSPOSED(dataclasses.replace(spec, out_dtype=linear["x"].dtype), "xla", y=dy, **leaves)[0]
    return found


_MATMUL = Operation(
    "matmul", _contract, _reference, _launch, frozenset({"x", "residual"}), tangent=_tangent, cotangents=_cotangents
)
# y W^T. It is linear, and its transpose is `matmul` again, so derivatives of any order follow.
_TRANSPOSED: Operation = Operation(
    "matmul_transposed",
    contract=lambda spec, y, **_: [result_like(y, (*y.shape[:-1], spec.projection.k), spec.out_dtype)],
    reference=lambda spec, **operands: [times_transpose(spec.projection, dtype=spec.out_dtype, **operands)],
    launch=None,
    rows=frozenset({"y"}),
    tangent=lambda spec, implementation, operands, moving, _: _TRANSPOSED(
        spec, implementation, **_leaves(operands, moving), y=moving["y"]
    )[0],
    cotangents=lambda spec, implementation, known, linear, dx: {
        "y": _MATMUL(
            dataclasses.replace(spec, out_dtype=linear["y"].dtype), implementation, x=dx, **_leaves(known, linear)
        )[0]
    },
)


def _on_device(
    spec: _Spec, implementation: str | None, x: jax.Array, w: QuantizedWeight, norm: Any = None, **addends: Any
) -> jax.Array:
    x, norm = smoothed("matmul", x, norm, w)
    spec = dataclasses.replace(spec, projection=dataclasses.replace(spec.projection, k=w.shape[0], n=w.shape[1]))
    return _MATMUL(spec, implementation, x=x, packed=w._packed, scale=w._scale, norm=norm, **addends)[0]


def _on_mesh(
    mesh: meshes.AnyMesh, spec: _Spec, implementation: str | None, x: jax.Array, w: QuantizedWeight, **fused: jax.Array
) -> jax.Array:
    """The weight stays where it is, and everything else comes to it."""
    k_axes, n_axes = weight_axes(w)
    if spec.swiglu and w.shape[1] // meshes.count(mesh, n_axes) % 2:
        raise ValueError(
            f"matmul: swiglu pairs the outputs, but a split of {w.shape[1]} over {meshes.count(mesh, n_axes)} devices "
            f"parts a pair; the number of devices must divide {w.shape[1] // 2}"
        )
    partial_sums = meshes.count(mesh, k_axes) > 1

    def on_shards(x: jax.Array, w: QuantizedWeight, inverse: jax.Array | None = None, **fused: jax.Array) -> jax.Array:
        if not partial_sums:
            out = _on_device(spec, implementation, x, w, **fused)
            return jax.lax.psum(out, k_axes) if k_axes else out  # over one device, which only changes the type
        if inverse is not None:
            x, gain = smoothed("matmul", x, fused["norm"], w)
            x = round_normalized(x.astype(jnp.float32) * inverse * jnp.broadcast_to(gain, x.shape), x.dtype)
            w = dataclasses.replace(w, _pre_quant_scale=None)
        product = _on_device(_Spec(spec.projection, np.dtype(jnp.float32), swiglu=False), implementation, x, w)
        return _finish(spec, jax.lax.psum(product, k_axes), fused.get("bias"), fused.get("residual"))

    rows = meshes.row_axes(x, 1, k_axes + n_axes)
    inverse = inverse_rms(x, spec.projection.eps) if partial_sums and "norm" in fused else None
    return meshes.per_shard(
        mesh,
        on_shards,
        meshes.spec(*rows, n_axes),
        x=(x, meshes.spec(*rows, k_axes)),
        w=(w, weight_specs(w, [k_axes, n_axes])),
        inverse=(inverse, meshes.spec(*rows)),
        norm=(fused.get("norm"), meshes.spec(k_axes)),
        bias=(fused.get("bias"), meshes.spec(n_axes)),
        residual=(fused.get("residual"), meshes.spec(*rows, n_axes)),
    )


def matmul(
    x: ArrayLike,
    w: QuantizedWeight,
    *,
    bias: ArrayLike | None = None,
    out_dtype: DTypeLike | None = None,
    norm: ArrayLike | None = None,
    eps: float = 1e-6,
    swiglu: bool = False,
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
      swiglu: outputs `2i` and `2i + 1` become `silu(first) * second`. `interleave(gate, up)` makes such a weight.
      residual: `[..., N]`, added before the rounding.
      implementation: `"cuda"`, `"xla"` for the plain JAX reference, or `None` for the kernels on an NVIDIA GPU
        and the reference elsewhere. `JAX_NVFP4_IMPLEMENTATION` sets the default.

    Returns:
      `[..., N]`, or `[..., N/2]` with `swiglu`.
    """
    k, n = matrix_shape("matmul", w)
    x = checks.operand("matmul: x", x)
    fused = checks.operands("matmul", bias=bias, norm=norm, residual=residual)
    checks.dtype("matmul: x", x.dtype, checks.FLOATS)
    if out_dtype is None:
        out_dtype = fused.get("residual", x).dtype
    out_dtype = checks.dtype("matmul: out_dtype", out_dtype, checks.FLOATS)
    if w.format == "f32":
        if implementation == "cuda":
            raise ValueError("matmul: format 'f32' has no kernel; leave implementation out, or quantize the weight")
        implementation = implementation or "xla"
    spec = _Spec(Projection(w.format, k, n, checks.positive("matmul: eps", eps)), out_dtype, bool(swiglu))
    _result_shape(spec, x, **fused)
    if (mesh := meshes.explicit("matmul", x, w, fused)) is not None:
        return _on_mesh(mesh, spec, implementation, x, w, **fused)
    if is_shard(w, 0) and (fused or swiglu):
        raise ValueError(
            f"matmul: w is one shard of a weight split by inputs, so {next(iter(fused), 'swiglu')} would apply to a "
            "part of the sum; use out_dtype=jnp.float32 and jax.lax.psum, and do it in plain JAX"
        )
    return _on_device(spec, implementation, x, w, **fused)


QuantizedWeight.__rmatmul__ = lambda w, x: matmul(x, w)
