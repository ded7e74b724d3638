"""Reverse mode for an operation whose backward pass is written by hand.

JAX gets a gradient by transposing what a `jvp` rule does to the tangents. So such a rule hands its tangents to a
linear operation that is never run, and whose transpose is the backward pass.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import mlir

from jax_nvfp4._runtime.declaration import Access, Buffer, Operand
from jax_nvfp4._runtime.operation import Call, Operation

Types = dict[str, jax.ShapeDtypeStruct]
KEPT = Buffer(Access.AWAITED)
"""Declares an array that a backward pass reads."""


@dataclasses.dataclass(frozen=True)
class _Spec:
    of_forward: Any
    results: tuple[tuple[str, jax.ShapeDtypeStruct], ...]


def _prefixed(by_name: Mapping[str, Any]) -> dict[str, Any]:
    """Tangents and cotangents are operands beside the arrays that are kept, so they need names of their own."""
    return {f"d_{name}": value for name, value in by_name.items()}


def _for_one_gpu(context: mlir.LoweringRuleContext) -> mlir.LoweringRuleContext | None:
    """A context in which JAX lowers its calls of cuDNN as they are, or `None` if it would try to partition them.

    An export gets `None` too: JAX refuses to export those calls, and they might not suit the GPU that runs it.
    """
    module = context.module_context
    axes = module.axis_context
    if module.lowering_parameters.for_export:
        return None
    if isinstance(axes, mlir.SPMDAxisContext):
        return context if set(axes.manual_axes) == set(axes.mesh.axis_names) else None
    if not isinstance(axes, mlir.ShardingContext) or axes.num_devices > 1:
        return None
    # JAX lists the devices only for a program in which it can see such a call. Any one device makes it skip the rest.
    axes = dataclasses.replace(axes, device_assignment=(jax.local_devices()[0],))
    return context.replace(module_context=module.replace(axis_context=axes))


@dataclasses.dataclass(eq=False, kw_only=True)
class Pullback:
    """A backward pass. In a `jvp` rule, `pullback(spec, tangents, results, **kept)` gives the results' tangents."""

    name: str
    """The forward operation's."""
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    kept: Mapping[str, Operand]
    """All that is stored for the backward pass."""
    backward: Callable[..., Mapping[str, jax.Array]]
    """`(spec, wanted, cotangents, **kept)`: the cotangents of at least the `wanted` inputs, in plain JAX.

    `wanted` has those inputs' types, and `cotangents` the outputs' that are not zero. Both are by name.
    """
    on_cuda: Callable[..., Mapping[str, jax.Array]] | None = None
    """A faster `backward` that may call cuDNN through JAX. A call with the implementation "xla" does not take it."""
    widened: Mapping[str, Sequence[Any]] = dataclasses.field(default_factory=dict)
    """The inputs and outputs whose cotangents are float32 when they themselves have one of these dtypes.

    A tangent must have its array's dtype, but JAX passes on a cotangent of any. That is how a gradient gets through
    an E4M3 array. Whatever else is done to such an array rounds its cotangent, which is then refused.
    """

    def __post_init__(self) -> None:
        # Under `vmap`, each example takes a call: more rows of one call would add up their gradients of a cache.
        kept = {
            name: dataclasses.replace(operand, rows=False) if isinstance(operand, Buffer) else operand
            for name, operand in self.kept.items()
        }

        def operation(suffix: str, takes: Sequence[str], gives: Sequence[str], **rules: Any) -> Operation:
            return Operation(
                name=f"{self.name}_{suffix}",
                operands=_prefixed(dict.fromkeys(takes, KEPT)) | kept,
                results=tuple(gives),
                contract=lambda spec, **_: [type for _, type in spec.results],
                jvp=self._refuse_second_order,
                **rules,
            )

        self._tangent = operation(
            "tangent", self.inputs, self.outputs, reference=self._refuse_forward_mode, transpose=self._transpose
        )
        self._backward = operation(
            "backward", self.outputs, self.inputs, reference=functools.partial(self._run, self.backward)
        )
        if self.on_cuda:
            mlir.register_lowering(self._backward.primitive, self._lower_for_cuda, platform="cuda")

    def __call__(
        self,
        spec: Any,
        tangents: Mapping[str, jax.Array | None],
        results: Sequence[jax.Array],
        implementation: str | None = "xla",
        **kept: Any,
    ) -> list[Any]:
        types = [jax.ShapeDtypeStruct(result.shape, result.dtype) for result in results]
        return self._tangent(
            _Spec(spec, tuple(zip(self.outputs, types, strict=True))), implementation, **_prefixed(tangents), **kept
        )

    def _cotangent_dtype(self, name: str, dtype: np.dtype) -> np.dtype:
        return np.dtype(jnp.float32) if dtype in self.widened.get(name, ()) else dtype

    def _transpose(
        self, spec: _Spec, implementation: str | None, known: dict, linear: dict, cotangents: list
    ) -> dict[str, Any]:
        given = dict(zip(self.outputs, cotangents, strict=True))
        for name, cotangent in given.items():
            if cotangent is not None and cotangent.dtype in self.widened.get(name, ()):
                raise self.too_narrow(f"the gradient of its result {name} has been rounded to {cotangent.dtype.name}")
        wanted = {
            name: jax.ShapeDtypeStruct(type.shape, self._cotangent_dtype(name, type.dtype))
            for name in self.inputs
            if (type := linear.get(f"d_{name}")) is not None
        }
        kept = {name: known[name] for name in self.kept if name in known}
        back = _Spec(spec.of_forward, tuple(wanted.items()))
        found = self._backward(back, implementation, **_prefixed(given), **kept)
        return _prefixed(dict(zip(wanted, found, strict=True)))

    def _lower_for_cuda(self, context: mlir.LoweringRuleContext, *values: Any, call: Call) -> Any:
        for_one_gpu = None if call.implementation == "xla" else _for_one_gpu(context)
        backward = self.on_cuda if for_one_gpu else self.backward
        lower = mlir.lower_fun(lambda *leaves: self._run(backward, call.spec, **call.by_operand(leaves)))
        return lower(for_one_gpu or context, *values)

    def _run(self, backward: Any, spec: _Spec, **operands: Any) -> list[jax.Array]:
        cotangents = {name: operands.pop(f"d_{name}") for name in self.outputs if f"d_{name}" in operands}
        found = backward(spec.of_forward, dict(spec.results), cotangents, **operands)
        return [found[name].astype(type.dtype) for name, type in spec.results]

    def refuse(self, tangents: Mapping[str, Any]) -> None:
        """Raises if any of these arguments has a tangent."""
        for name, tangent in tangents.items():
            if tangent is not None:
                raise TypeError(
                    f"{self.name} has no derivative in {name}; keep it out of the differentiated arguments, or put it "
                    "through jax.lax.stop_gradient"
                )

    def too_narrow(self, found: str) -> TypeError:
        return TypeError(
            f"{self.name}: {found}, which cannot hold a gradient. Such an array passes one only straight from "
            "fused_qkv to paged_attention, with both inside any jax.checkpoint or loop. For anything else, use a "
            "bfloat16 cache and no q_scale"
        )

    def _refuse_forward_mode(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(f"{self.name} has no derivative in forward mode; use jax.grad, jax.vjp or jax.jacrev")

    def _refuse_second_order(self, *_: Any) -> NoReturn:
        raise TypeError(f"{self.name} has no second derivative; for one, write this step in plain JAX")
