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

from jax_nvfp4._base import extension, meshes
from jax_nvfp4._runtime.custom_call import CustomCalls, Launch, Pending, Value


def choose(caller: str, implementation: str | None) -> str | None:
    """Checks an `implementation` argument, and fills in the process's default."""
    if implementation is None:
        return extension.default_implementation()
    if implementation not in extension.IMPLEMENTATIONS:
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
    transpose: Callable[..., Sequence[Any]],
) -> Primitive:
    """A primitive with a list of results. The choice of `on_cuda` waits for lowering, where the platform is known."""
    primitive = Primitive(f"jax_nvfp4_{name}")
    primitive.multiple_results = True
    primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
    primitive.def_abstract_eval(abstract)
    batching.primitive_batchers[primitive] = batch
    ad.primitive_jvps[primitive] = jvp
    ad.primitive_transposes[primitive] = transpose
    mlir.register_lowering(primitive, _lowering(name, on_cuda), platform="cuda")
    mlir.register_lowering(primitive, _lowering(name, elsewhere))
    return primitive


def _lowering(name: str, function: Callable[..., Sequence[jax.Array]]) -> Callable[..., Any]:
    def rule(context: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
        # `jit(in_shardings=...)` leaves no mark on the operands' types, so only now do its devices show.
        program = context.module_context.axis_context
        if isinstance(program, mlir.ShardingContext) and program.num_devices > 1:
            raise meshes.refuse_automatic(name, f"in a program that XLA splits over {program.num_devices} devices")
        return mlir.lower_fun(function)(context, *operands, **params)

    return rule


OPERATIONS: dict[Primitive, "Operation"] = {}


@dataclasses.dataclass(eq=False)
class Operation:
    """A primitive whose operands have names. Each function takes its static `spec`, and then the operands by name."""

    name: str
    contract: Callable[..., list[ShapedArray]]
    """Checks abstract operands, and gives the abstract results."""
    reference: Callable[..., list[jax.Array]]
    launch: Callable[..., Launch] | None
    """Reads only shapes and dtypes. Without one, the reference runs everywhere."""
    rows: frozenset[str]
    """The operands whose leading axes `vmap` may add to, since they are those of every result."""
    bulky: frozenset[str] = frozenset()
    """Those of them that it must not repeat in order to do so."""
    tangent: Callable[..., jax.Array] | None = None
    """(spec, implementation, operands, the tangents that are not zero, the only result) to that result's tangent."""
    cotangents: Callable[..., dict[str, jax.Array]] | None = None
    """(spec, implementation, the known operands, the others' avals, the result's cotangent) to those others'."""

    def __post_init__(self) -> None:
        self.primitive = declare(
            self.name,
            abstract=lambda *avals, names, spec, implementation: self.contract(spec, **_named(names, avals)),
            on_cuda=self._on_cuda,
            elsewhere=self._elsewhere,
            batch=self._batch,
            jvp=self._jvp,
            transpose=self._transpose,
        )
        OPERATIONS[self.primitive] = self

    def __call__(self, spec: Any, implementation: str | None, **operands: Any) -> list[jax.Array]:
        """Binds the primitive to the operands that are not `None`."""
        given = {name: jnp.asarray(operand) for name, operand in operands.items() if operand is not None}
        implementation = choose(self.name, implementation)
        return self.primitive.bind(*_vary_alike(given), names=tuple(given), spec=spec, implementation=implementation)

    def add_step(self, calls: CustomCalls, spec: Any, operands: Mapping[str, Value]) -> list[Pending]:
        avals = {name: ShapedArray(value.shape, value.dtype) for name, value in operands.items()}
        extension.load()
        assert self.launch
        return calls.add(self.name, self.launch(spec, **avals), operands, self.contract(spec, **avals))

    def _on_cuda(
        self, *operands: jax.Array, names: Sequence[str], spec: Any, implementation: str | None
    ) -> list[jax.Array]:
        if implementation == "xla" or not self.launch:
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
            return self.primitive.bind(*_vary_alike(named | replaced), **params)

        first = max(batched.values(), key=lambda array: meshes.axes(array)[0])  # one that is split, if any is
        if split := meshes.axes(first)[0]:  # `vmap` hides that axis of the mesh from the operation, until now
            results = meshes.per_shard(
                jax.typeof(first).sharding.mesh,
                lambda same, own: jax.vmap(lambda one: call(same | one))(own),
                meshes.spec(split),
                same=({name: named[name] for name in named if name not in batched}, meshes.spec()),
                own=(batched, meshes.spec(split)),
            )
        elif self.bulky <= batched.keys() <= self.rows:
            repeated = (name for name in named if name in self.rows and name not in batched)
            results = call({name: jax.lax.broadcast(named[name], first.shape[:1]) for name in repeated} | batched)
        else:
            results = jax.lax.map(call, batched)
        return results, [0] * len(results)

    def _jvp(
        self, operands: Sequence[jax.Array], tangents: Sequence[Any], **params: Any
    ) -> tuple[list[jax.Array], list[jax.Array]]:
        if not self.tangent:
            raise self._no_derivative()
        results = self.primitive.bind(*operands, **params)
        names, static = params["names"], (params["spec"], params["implementation"])
        moving = {name: tangent for name, tangent in _named(names, tangents).items() if _moves(tangent)}
        if not moving:
            return results, [_zero_like(result) for result in results]
        return results, [self.tangent(*static, _named(names, operands), moving, *results)]

    def _transpose(
        self, cotangents: Sequence[Any], *operands: Any, names: Sequence[str], spec: Any, implementation: str | None
    ) -> list[jax.Array | None]:
        if not self.cotangents:
            raise self._no_derivative()
        if not _moves(cotangents[0]):
            return [None] * len(names)
        linear = {name: value.aval for name, value in _named(names, operands).items() if ad.is_undefined_primal(value)}
        known = {name: value for name, value in _named(names, operands).items() if name not in linear}
        found = self.cotangents(spec, implementation, known, linear, *cotangents)
        return [found.get(name) for name in names]

    def _no_derivative(self) -> TypeError:
        return TypeError(
            f"{self.name} is for inference and has no derivative; put its inputs through jax.lax.stop_gradient, "
            "or write this step in plain JAX"
        )


def _named(names: Sequence[str], values: Sequence[Any]) -> dict[str, Any]:
    return dict(zip(names, values, strict=True))


def _moves(tangent: Any) -> bool:
    return type(tangent) is not ad.Zero and tangent.dtype != jax.dtypes.float0


def _zero_like(array: jax.Array) -> Any:
    return ad.Zero(jax.typeof(array).to_tangent_aval())


def _of_some(function: Callable[..., Any], operands: Sequence[Any], chosen: Sequence[int]) -> Callable[..., Any]:
    def of_chosen(*values: jax.Array) -> Any:
        replaced = dict(zip(chosen, values, strict=True))
        return function(*(replaced.get(i, operand) for i, operand in enumerate(operands)))

    return of_chosen


def jvp_of(
    function: Callable[..., Any],
    reached: Callable[[list[bool]], list[bool]],
    operands: Sequence[jax.Array],
    tangents: Sequence[Any],
) -> tuple[list[jax.Array], list[Any]]:
    """`jax.jvp` for a rule. Symbolic zeros stay so, in the operands and in the results that are not `reached`."""
    moving = [i for i, tangent in enumerate(tangents) if _moves(tangent)]
    results, changes = jax.jvp(
        _of_some(function, operands, moving), [operands[i] for i in moving], [tangents[i] for i in moving]
    )
    marks = reached([_moves(tangent) for tangent in tangents])
    return results, [change if mark else _zero_like(change) for change, mark in zip(changes, marks, strict=True)]


def transpose_of(function: Callable[..., Any], cotangents: Sequence[Any], operands: Sequence[Any]) -> list[Any]:
    """`jax.linear_transpose` for a rule."""
    linear = [i for i, operand in enumerate(operands) if ad.is_undefined_primal(operand)]
    examples = [ad.zeros_like_aval(operands[i].aval) for i in linear]
    transposed = jax.linear_transpose(_of_some(function, operands, linear), *examples)
    found = dict(zip(linear, transposed([ad.instantiate_zeros(cotangent) for cotangent in cotangents]), strict=True))
    return [found.get(i) for i in range(len(operands))]


def result_like(aval: ShapedArray, shape: tuple[int, ...], dtype: Any) -> ShapedArray:
    """An abstract result that varies over the mesh as `aval` does."""
    unsplit = aval.sharding.update(spec=jax.P())
    return aval.update(shape=shape, dtype=jnp.dtype(dtype), weak_type=False, sharding=unsplit)


def _vary_alike(operands: Mapping[str, jax.Array]) -> list[jax.Array]:
    """Inside `shard_map`, marks the operands as varying over every axis that any of them varies over.

    A weight's leaves stay as they are: a marked one would be a new array, which `grad` would save a copy of.
    """
    varying = {name: jax.typeof(operand).manual_axis_type.varying for name, operand in operands.items()}
    union = frozenset().union(*varying.values())
    return [
        operand
        if varying[name] == union or name in ("packed", "scale")
        else jax.lax.pcast(operand, tuple(sorted(union - varying[name], key=str)), to="varying")
        for name, operand in operands.items()
    ]
