"""`expert_matmul`: each token times the experts that it chose, from a stack of packed weights.

A *slot* is one of a token's k choices. `x` has a row for each token, which its slots share, or one for each slot.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_nvfp4._base import checks, meshes
from jax_nvfp4._ops import experts_launch, projection
from jax_nvfp4._ops import glu as glus
from jax_nvfp4._ops.backward import times_transpose
from jax_nvfp4._ops.by_expert import by_expert
from jax_nvfp4._ops.projection import plus, weight_buffers
from jax_nvfp4._runtime.declaration import Access, Buffer
from jax_nvfp4._runtime.operation import Operation
from jax_nvfp4._weight.weight import (
    QuantizedWeight,
    check_one_piece,
    frozen,
    is_shard,
    placed,
    pre_quant_scale,
    stack_shape,
    weight_axes,
    with_pre_quant_scale,
)

_Operands = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class _Spec:
    out_dtype: np.dtype
    glu: str = glus.NONE


_UNFINISHED = _Spec(np.dtype(jnp.float32))
"""For the float32 sums, before a GLU and the rounding."""


def experts_shape(caller: str, w: Any) -> tuple[int, int, int]:
    """`(E, K, N)` of an argument that must be a stack of experts."""
    shape = stack_shape(caller, w)
    if len(shape) != 3 or shape[0] == 0:
        advice = "take one layer's at a time" if len(shape) > 3 else "make one with jax_nvfp4.stack"
        raise ValueError(f"{caller}: w has shape {shape}; it must be a stack of experts, (E, K, N), so {advice}")
    if shape[0] > experts_launch.MOST_EXPERTS:
        raise ValueError(f"{caller}: w has {shape[0]} experts; a stack may have at most {experts_launch.MOST_EXPERTS}")
    return shape[0], shape[1], shape[2]


def _contract(
    spec: _Spec, x: Any, w: QuantizedWeight, ids: Any, gates: Any = None, bias: Any = None, residual: Any = None
) -> list[jax.ShapeDtypeStruct]:
    experts, k, n = w.shape
    projection.check_activations("expert_matmul", x, w.shape)
    if ids.ndim == 0 or ids.shape[-1] == 0:
        raise ValueError(f"expert_matmul: ids has shape {ids.shape}; its last axis must hold at least one expert")
    tokens = ids.shape[:-1]
    if x.shape[:-1] not in (tokens, ids.shape):
        raise ValueError(
            f"expert_matmul: x has shape {x.shape} and ids {ids.shape}; x must be {(*tokens, k)}, a row for each "
            f"token, or {(*ids.shape, k)}, a row for each id"
        )
    checks.floats("expert_matmul: gates", gates, ids.shape, "that of ids")
    checks.floats("expert_matmul: bias", bias, (experts, n), "one per expert and output")
    shape = (*(ids.shape if gates is None else tokens), glus.width("expert_matmul", spec.glu, n, residual))
    return [projection.result_type("expert_matmul", shape, spec.out_dtype, residual)]


def _per_slot(table: jax.Array, ids: jax.Array) -> jax.Array:
    """Each slot's row of a `table` that has one for each expert, in float32; or zeros for a slot with no expert."""
    # A `vmap` may hide an axis of `ids` that is split over a mesh, and JAX then asks how the result is split.
    whole = jax.P() if jax.sharding.get_abstract_mesh().explicit_axes else None
    rows = table.astype(jnp.float32).at[ids]
    return rows.get(mode="fill", fill_value=0, wrap_negative_indices=False, out_sharding=whole)


def _gated(values: jax.Array, ids: jax.Array, gates: jax.Array) -> jax.Array:
    """`values` times their slots' gates, of which those of negative ids are not read."""
    return jnp.where(ids < 0, 0, gates.astype(jnp.float32))[..., None] * values


def _finish(
    spec: _Spec, product: jax.Array, ids: jax.Array, gates: Any = None, bias: Any = None, residual: Any = None
) -> jax.Array:
    """All that follows the slots' products. A negative id's is zeros, which every GLU keeps."""
    total = glus.apply(spec.glu, product if bias is None else product + _per_slot(bias, ids))
    if gates is not None:
        terms = jnp.unstack(_gated(total, ids, gates), axis=-2)
        total = sum(terms, jnp.zeros_like(terms[0]))  # in order, which `jnp.sum` does not promise
    return plus(total, residual).astype(spec.out_dtype)


def _reference(spec: _Spec, x: jax.Array, w: QuantizedWeight, ids: jax.Array, **fused: jax.Array) -> list[jax.Array]:
    return [_finish(spec, by_expert(projection.product, x, w, ids, w.shape[2]), ids, **fused)]


def _jvp(spec: _Spec, implementation: str | None, operands: _Operands, tangents: _Operands) -> tuple[list, list]:
    """The products are linear in `x`, and XLA differentiates the rest.

    The kernels do not keep the products, so this computes them again. XLA drops that where nothing needs it.
    """
    w, ids = operands["w"], operands["ids"]

    def products(x: jax.Array) -> jax.Array:
        return _EXPERTS(_UNFINISHED, implementation, x=x, w=w, ids=ids)[0]

    values: _Operands = {name: operands[name] for name in ("gates", "bias", "residual") if name in operands}
    changes: _Operands = {name: tangents[name] for name in values if name in tangents}
    values["product"] = products(operands["x"])
    if "x" in tangents:
        changes["product"] = products(tangents["x"])
    varied = {name: values[name] for name in changes}
    _, change = jax.jvp(lambda varied: _finish(spec, ids=ids, **(values | varied)), [varied], [changes])
    return _EXPERTS(spec, implementation, **operands), [change]


def _transpose(spec: _Spec, _: str | None, known: _Operands, linear: _Operands, cotangents: list) -> _Operands:
    """A slot's cotangent is its own, or its token's times its gate. It goes through W^T to `x`, and to its bias."""
    if spec.glu != glus.NONE or "gates" in linear:
        raise TypeError("expert_matmul: it has no transpose through a GLU or in gates; use jax.vjp")
    (dy,), ids = cotangents, known["ids"]
    found = {"residual": dy} if "residual" in linear else {}
    if "gates" in known:
        dy = _gated(dy.astype(jnp.float32)[..., None, :], ids, known["gates"])
    if "bias" in linear:
        sums = jnp.zeros(linear["bias"].shape, jnp.float32)
        sums = sums.at[ids].add(dy.astype(jnp.float32), mode="drop", wrap_negative_indices=False)
        found["bias"] = sums.astype(linear["bias"].dtype)
    if "x" in linear:
        back = _TransposedSpec(linear["x"].dtype, shared_input=linear["x"].ndim == ids.ndim)
        (found["x"],) = _TRANSPOSED(back, "xla", y=dy, w=known["w"], ids=ids)
    return found


_EXPERTS: Operation = Operation(
    name="expert_matmul",
    operands={
        "x": Buffer(Access.AWAITED, rows=True),
        "w": weight_buffers(),
        "ids": Buffer(Access.AWAITED, rows=True),
        "gates": Buffer(Access.AWAITED, rows=True),
        "bias": Buffer(Access.EARLY),
        "residual": Buffer(Access.AWAITED, rows=True),
    },
    options=experts_launch.OPTIONS,
    scratch=experts_launch.SCRATCH,
    contract=_contract,
    reference=_reference,
    launch=lambda spec, **operands: experts_launch.launch(spec.glu, spec.out_dtype, **operands),
    jvp=_jvp,
    transpose=_transpose,
)


@dataclasses.dataclass(frozen=True)
class _TransposedSpec:
    out_dtype: np.dtype
    shared_input: bool
    """Whether a token's slots are summed, since they shared a row of `x`."""


def _transposed_contract(spec: _TransposedSpec, y: Any, w: QuantizedWeight, ids: Any) -> list[jax.ShapeDtypeStruct]:
    rows = ids.shape[:-1] if spec.shared_input else ids.shape
    return [jax.ShapeDtypeStruct((*rows, w.shape[1]), spec.out_dtype)]


def _transposed_reference(spec: _TransposedSpec, y: jax.Array, w: QuantizedWeight, ids: jax.Array) -> list[jax.Array]:
    dx = by_expert(lambda rows, expert: times_transpose(rows, expert, spec.out_dtype), y, w, ids, w.shape[1])
    return [(dx.sum(axis=-2) if spec.shared_input else dx).astype(spec.out_dtype)]


def _transposed_jvp(
    spec: _TransposedSpec, implementation: str | None, operands: _Operands, tangents: _Operands
) -> tuple[list, list]:
    return _TRANSPOSED(spec, implementation, **operands), _TRANSPOSED(spec, implementation, **(operands | tangents))


def _transposed_transpose(
    spec: _TransposedSpec, implementation: str | None, known: _Operands, linear: _Operands, cotangents: list
) -> _Operands:
    return {"y": _EXPERTS(_Spec(linear["y"].dtype), implementation, x=cotangents[0], **known)[0]}


# Each slot's y W^T. It is linear, and its transpose is `expert_matmul` again, so derivatives of any order follow.
_TRANSPOSED: Operation = Operation(
    name="expert_matmul_transposed",
    operands={"y": Buffer(Access.AWAITED, rows=True), "w": weight_buffers(), "ids": Buffer(Access.AWAITED, rows=True)},
    contract=_transposed_contract,
    reference=_transposed_reference,
    jvp=_transposed_jvp,
    transpose=_transposed_transpose,
)


def _on_device(
    spec: _Spec, implementation: str | None, x: jax.Array, w: QuantizedWeight, ids: jax.Array, **fused: Any
) -> jax.Array:
    check_one_piece("expert_matmul", w)
    if (factors := frozen("expert_matmul", pre_quant_scale(w))) is not None:  # no kernel reads them
        x = (x[..., None, :] if x.ndim == ids.ndim else x).astype(jnp.float32) * _per_slot(factors, ids)
        w = with_pre_quant_scale(w, None)
    return _EXPERTS(spec, implementation, x=x, w=w, ids=ids, **fused)[0]


def _own_ids(ids: jax.Array, held: int, experts: int, axes: meshes.Axes) -> jax.Array:
    """`ids` among the experts `held` by this device. Other devices' become negative, and those past all stay past."""
    own = ids - jax.lax.axis_index(axes) * held
    return jnp.where((ids < 0) | ((own >= held) & (ids < experts)), -1, own)


def _on_mesh(
    mesh: meshes.AnyMesh,
    spec: _Spec,
    implementation: str | None,
    x: jax.Array,
    w: QuantizedWeight,
    ids: jax.Array,
    **fused: jax.Array,
) -> jax.Array:
    """The stack stays where it is, and everything else comes to it."""
    experts, _, n = w.shape
    e_axes, k_axes, n_axes = weight_axes(w)
    glus.check_split("expert_matmul", spec.glu, n, mesh, n_axes)
    summed = e_axes + k_axes
    splits_k = meshes.count(mesh, k_axes) > 1

    def with_whole_sums(**shards: Any) -> jax.Array:
        out = _on_device(spec, implementation, **shards)
        return jax.lax.psum(out, summed) if summed else out  # over one device, which only changes the type

    def with_part_of_each_sum(
        x: jax.Array, w: QuantizedWeight, ids: jax.Array, gates: Any = None, bias: Any = None, residual: Any = None
    ) -> jax.Array:
        """The kernels do all that they can before the all-reduce, which leaves it the least to add."""
        own = _own_ids(ids, w.shape[0], experts, e_axes) if e_axes else ids
        if splits_k and bias is not None:
            bias = jnp.where(jax.lax.axis_index(k_axes) == 0, bias, 0)
        if splits_k and spec.glu != glus.NONE:  # which needs whole sums
            part = _on_device(_UNFINISHED, implementation, x, w, own, bias=bias)
            return _finish(spec, jax.lax.psum(part, summed), ids, gates)
        part = _on_device(_Spec(_UNFINISHED.out_dtype, spec.glu), implementation, x, w, own, gates=gates, bias=bias)
        return plus(jax.lax.psum(part, summed), residual).astype(spec.out_dtype)

    tokens = meshes.row_axes(x, x.ndim - ids.ndim + 1, summed + n_axes)
    slots = [*tokens, ()]
    out = meshes.spec(*(tokens if "gates" in fused else slots), n_axes)
    return meshes.per_shard(
        mesh,
        with_part_of_each_sum if meshes.count(mesh, summed) > 1 else with_whole_sums,
        out,
        x=meshes.Placed(x, meshes.spec(*(tokens if x.ndim == ids.ndim else slots), k_axes)),
        w=placed(w, [e_axes, k_axes, n_axes]),
        ids=meshes.Placed(ids, meshes.spec(*slots)),
        gates=meshes.Placed(fused.get("gates"), meshes.spec(*slots)),
        bias=meshes.Placed(fused.get("bias"), meshes.spec(e_axes, n_axes)),
        residual=meshes.Placed(fused.get("residual"), out),
    )


def expert_matmul(
    x: ArrayLike,
    w: QuantizedWeight,
    ids: ArrayLike,
    *,
    gates: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    glu: str | None = None,
    residual: ArrayLike | None = None,
    out_dtype: DTypeLike | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """`x @ dequantize(w[e]) + bias[e]` for each of a token's ids `e`, in float32 and rounded once.

    With the CUDA kernels, a token's bits depend on its own activations, ids and gates alone. It is differentiable in
    `x`, `gates`, `bias` and `residual`. On an explicit mesh each device multiplies by its own shard of `w`.

    Args:
      x: bfloat16, float16 or float32. `[..., K]` is a row for each token, and `[..., k, K]` a row for each id.
      w: a stack of shape `(E, K, N)`.
      ids: integers `[..., k]`. A negative id gives zeros, whatever its row and gate hold. One past the stack gives NaN.
      gates: `[..., k]`. With them, a token's results are weighted and summed, in the order of its ids.
      bias: `[E, N]`.
      glu: as in `matmul`. It comes after `bias` and before `gates`.
      residual: an array of the result's shape and dtype, added before the rounding.
      out_dtype: bfloat16, float16 or float32; by default `residual`'s, or else `x`'s.
      implementation: as in `matmul`.

    Returns:
      `[..., k, N]`, or `[..., N]` with `gates`. A GLU halves N.
    """
    experts_shape("expert_matmul", w)
    x = checks.operand("expert_matmul: x", x)
    ids = checks.int32_indices("expert_matmul: ids", ids)
    fused = checks.operands("expert_matmul", gates=gates, bias=bias, residual=residual)
    out_dtype = projection.result_dtype("expert_matmul", out_dtype, x, fused.get("residual"))
    spec = _Spec(out_dtype, glus.name("expert_matmul", glu))
    _contract(spec, x, w, ids, **fused)
    if (mesh := meshes.explicit("expert_matmul", x, w, ids, fused)) is not None:
        return _on_mesh(mesh, spec, implementation, x, w, ids, **fused)
    if is_shard(w, 0):
        projection.refuse_on_part_of_a_sum("expert_matmul", bias=bias, glu=glu, residual=residual)
    return _on_device(spec, implementation, x, w, ids, **fused)
