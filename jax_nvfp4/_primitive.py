"""Turns an operation's contract, implementations and rules into a JAX primitive."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from jax_nvfp4 import _extension
from jax_nvfp4._custom_call import CustomCalls, Launch, Pending, Value


def choose(caller: str, implementation: str | None) -> str | None:
    """Checks an `implementation` argument, and fills in the process's default."""
    if implementation is None:
        return _extension.default_implementation()
    if implementation not in _extension.IMPLEMENTATIONS:
        raise ValueError(f"{caller}: implementation is {implementation!r}; it must be 'cuda', 'xla' or None")
    return implementation


def declare(
    name: str,
    *,
    abstract: Callable[..., Sequence[ShapedArray]],
    on_cuda: Callable[..., Sequence[jax.Array]],
    elsewhere: Callable[..., Sequence[jax.Array]],
    batch: Callable[..., tuple[Sequence[jax.Array], Sequence[int | None]]],
    jvp: Callable[..., tuple[Sequence[jax.Array], Sequence[Any]]],
) -> Primitive:
    """A primitive with a list of results. The choice of `on_cuda` waits for lowering, where the platform is known."""
    primitive = Primitive(f"jax_nvfp4_{name}")
    primitive.multiple_results = True
    primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
    primitive.def_abstract_eval(abstract)
    batching.primitive_batchers[primitive] = batch
    ad.primitive_jvps[primitive] = jvp
    mlir.register_lowering(primitive, mlir.lower_fun(on_cuda), platform="cuda")
    mlir.register_lowering(primitive, mlir.lower_fun(elsewhere))
    return primitive


OPERATIONS: dict[Primitive, "Operation"] = {}


@dataclasses.dataclass(eq=False)
class Operation:
    """A primitive whose operands have names. Each function takes its static `spec`, and then the operands by name."""

    name: str
    contract: Callable[..., list[ShapedArray]]
    """Checks abstract operands, and gives the abstract results."""
    reference: Callable[..., list[jax.Array]]
    launch: Callable[..., Launch]
    """Reads only shapes and dtypes."""
    rows: frozenset[str]
    """The operands whose leading axes `vmap` may add to, since they are those of every result."""
    bulky: frozenset[str] = frozenset()
    """Those of them that it must not repeat in order to do so."""

    def __post_init__(self) -> None:
        self.primitive = declare(
            self.name,
            abstract=lambda *avals, names, spec, implementation: self.contract(spec, **_named(names, avals)),
            on_cuda=self._on_cuda,
            elsewhere=self._elsewhere,
            batch=self._batch,
            jvp=self._jvp,
        )
        OPERATIONS[self.primitive] = self

    def __call__(self, spec: Any, implementation: str | None, **operands: Any) -> list[jax.Array]:
        """Binds the primitive to the operands that are not `None`."""
        given = {name: jnp.asarray(operand) for name, operand in operands.items() if operand is not None}
        implementation = choose(self.name, implementation)
        return self.primitive.bind(
            *vary_alike(*given.values()), names=tuple(given), spec=spec, implementation=implementation
        )

    def add_step(self, calls: CustomCalls, spec: Any, operands: Mapping[str, Value]) -> list[Pending]:
        avals = {name: ShapedArray(value.shape, value.dtype) for name, value in operands.items()}
        _extension.load()
        return calls.add(self.name, self.launch(spec, **avals), operands, self.contract(spec, **avals))

    def _on_cuda(
        self, *operands: jax.Array, names: Sequence[str], spec: Any, implementation: str | None
    ) -> list[jax.Array]:
        if implementation == "xla":
            return self.reference(spec, **_named(names, operands))
        calls = CustomCalls()
        return [calls.array(result) for result in self.add_step(calls, spec, _named(names, operands))]

    def _elsewhere(
        self, *operands: jax.Array, names: Sequence[str], spec: Any, implementation: str | None
    ) -> list[jax.Array]:
        if implementation == "cuda":
            raise RuntimeError(
                f"{self.name}: implementation 'cuda' needs an NVIDIA GPU, but this call is being compiled for another "
                f"platform (JAX's default is {jax.default_backend()!r}). Install JAX's CUDA plugin and put the "
                "arrays on the GPU, or use implementation='xla'."
            )
        return self.reference(spec, **_named(names, operands))

    def _batch(
        self, operands: Sequence[jax.Array], axes: Sequence[int | None], **params: Any
    ) -> tuple[list[jax.Array], list[int]]:
        """A batch of rows is just more rows. A batch of anything else takes a call each."""
        named = _named(params["names"], operands)
        batched = {
            name: jnp.moveaxis(named[name], axis, 0) for name, axis in zip(named, axes, strict=True) if axis is not None
        }

        def call(replaced: dict[str, jax.Array]) -> list[jax.Array]:
            return self.primitive.bind(*(named | replaced).values(), **params)

        if self.bulky <= batched.keys() <= self.rows:
            size = next(iter(batched.values())).shape[0]
            results = call(
                {name: jax.lax.broadcast(named[name], (size,)) for name in self.rows & named.keys()} | batched
            )
        else:
            results = jax.lax.map(call, batched)
        return results, [0] * len(results)

    def _jvp(self, *_: Any, **__: Any) -> Any:
        raise TypeError(
            f"{self.name} is for inference and has no derivative; put its inputs through jax.lax.stop_gradient, "
            "or write this step in plain JAX"
        )


def _named(names: Sequence[str], values: Sequence[Any]) -> dict[str, Any]:
    return dict(zip(names, values, strict=True))


def jvp_of(function: Callable[..., Any], operands: Sequence[jax.Array], tangents: Sequence[Any]) -> Any:
    """`jax.jvp` for a rule's arguments. An operand whose tangent is a symbolic zero is not differentiated."""
    moving = [i for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]

    def of_moving(*values: jax.Array) -> Any:
        replaced = dict(zip(moving, values, strict=True))
        return function(*(replaced.get(i, operand) for i, operand in enumerate(operands)))

    return jax.jvp(of_moving, [operands[i] for i in moving], [tangents[i] for i in moving])


def result_like(aval: ShapedArray, shape: tuple[int, ...], dtype: Any) -> ShapedArray:
    """An abstract result that varies over the mesh as `aval` does."""
    return aval.update(shape=shape, dtype=jnp.dtype(dtype), weak_type=False)


def vary_alike(*operands: jax.Array) -> list[jax.Array]:
    """Inside `shard_map`, marks each operand as varying over every axis that any of them varies over."""
    varying = [jax.typeof(operand).manual_axis_type.varying for operand in operands]
    union = frozenset().union(*varying)
    return [
        operand if own == union else jax.lax.pcast(operand, tuple(union - own), to="varying")
        for operand, own in zip(operands, varying, strict=True)
    ]
