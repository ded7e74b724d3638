"""Turns an operation's declaration into a JAX primitive, with its lowerings and its rules."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive

from jax_nvfp4._base import extension, meshes
from jax_nvfp4._runtime import primitive
from jax_nvfp4._runtime.custom_call import CustomCalls, Option, Pending, Step, Value
from jax_nvfp4._runtime.declaration import Access, Buffer, Launch, Operand
from jax_nvfp4._weight.weight import no_derivative

OPERATIONS: dict[Primitive, "Operation"] = {}
_ATTRIBUTE_TYPES: dict[type, Callable[[Any], Option]] = {int: np.int64, float: np.float32, bool: bool, str: str}


@dataclasses.dataclass(frozen=True)
class Call:
    """The static side of one call, and the primitive's only parameter. The primitive's operands are the leaves."""

    spec: Any
    implementation: str | None
    buffers: tuple[str, ...]
    """The leaves' names."""
    tree: Any = dataclasses.field(repr=False)

    def by_buffer(self, leaves: Iterable[Any]) -> dict[str, Any]:
        return dict(zip(self.buffers, leaves, strict=True))

    def by_operand(self, leaves: Iterable[Any]) -> dict[str, Any]:
        """The operands that have these leaves, without any whose leaves are all `None`."""
        return {name: tree for name, tree in self.tree.unflatten(leaves).items() if jax.tree.leaves(tree)}


@dataclasses.dataclass(eq=False, kw_only=True)
class Operation:
    """All that the runtime knows of an operation. Call it as `operation(spec, implementation, **operands)`.

    `spec` is any hashable value: what the operation knows when it is traced. An operand that is `None` is left out.
    """

    name: str
    operands: Mapping[str, Operand]
    """The first that a call has must not be frozen: the results vary over a mesh as it does."""
    results: tuple[str, ...] = ("out",)
    """A call may leave off the last ones, such as a residual that only a derivative needs."""
    options: Mapping[str, type] = dataclasses.field(default_factory=dict)
    """What its step in `cc/ffi/` reads, each an `int`, `float`, `bool` or `str`."""
    scratch: tuple[str, ...] = ()

    contract: Callable[..., list[jax.ShapeDtypeStruct]]
    """`(spec, **operands)`: checks their shapes and dtypes, and gives those of the results."""
    reference: Callable[..., list[jax.Array]]
    """`(spec, **operands)`: the results, in plain JAX."""
    launch: Callable[..., Launch] | None = None
    """`(spec, **operands)`, of which it reads only shapes and dtypes. Without it, the reference runs everywhere."""
    jvp: Callable[..., tuple[list[jax.Array], list[jax.Array | None]]] | None = None
    """`(spec, implementation, operands, tangents)`: the results and their tangents.

    Both arguments are dictionaries by operand. A zero is `None`, and an operand with only zeros is left out. The rule
    calls the operation itself, so it can ask for residuals with another `spec`.
    """
    transpose: Callable[..., Mapping[str, Any]] | None = None
    """`(spec, implementation, known, linear, cotangents)`: the cotangents of the `linear` operands, by operand.

    `known` has the other operands' values, and `linear` only types. `cotangents` has one for each result, or `None`.
    """

    def __post_init__(self) -> None:
        self.buffers = {key: buffer for name in self.operands for key, buffer in self._buffers_of(name).items()}
        self.primitive = primitive.declare(
            self.name,
            abstract=self._abstract,
            on_cuda=self._on_cuda,
            elsewhere=self._elsewhere,
            batch=self._batch,
            jvp=self._jvp,
            transpose=self._transpose,
        )
        OPERATIONS[self.primitive] = self
        if self.launch:
            extension.TARGETS.append(self.name)

    def _buffers_of(self, name: str) -> Mapping[str, Buffer]:
        declared = self.operands[name]
        return {name: declared} if isinstance(declared, Buffer) else declared

    def _check_declared(self, kind: str, names: Iterable[str], declared: Iterable[str]) -> None:
        if unknown := sorted(set(names) - set(declared)):
            raise TypeError(f"{self.name} declares no {kind} {unknown[0]!r}; it has {list(declared)}")

    def __call__(self, spec: Any, implementation: str | None, **operands: Any) -> list[jax.Array]:
        self._check_declared("operand", operands, self.operands)
        given = collections.OrderedDict(  # JAX would sort a plain dictionary
            (name, operands[name]) for name in self.operands if operands.get(name) is not None
        )
        leaves, tree = jax.tree.flatten(given)
        buffers = tuple(key for name in given for key in self._buffers_of(name))
        call = Call(spec, extension.choose_implementation(self.name, implementation), buffers, tree)
        return self._bind(call, call.by_buffer(map(jnp.asarray, leaves)))

    def _bind(self, call: Call, arrays: Mapping[str, jax.Array]) -> list[jax.Array]:
        """Inside `shard_map`, this first marks the operands as varying over every axis that any of them varies over.

        A weight's leaves stay as they are: a marked one would be a new array, which `grad` would save a copy of.
        """
        axes = frozenset().union(*map(meshes.varying, arrays.values()))
        leaves = [
            arrays[name] if self.buffers[name].frozen else meshes.mark_varying(arrays[name], axes)
            for name in call.buffers
        ]
        return self.primitive.bind(*leaves, call=call)

    def _updates(self, call: Call) -> dict[str, str]:
        """The results that overwrite a buffer, and those buffers."""
        return {result: name for name in call.buffers if (result := self.buffers[name].result)}

    def _result_types(self, call: Call, avals: Sequence[ShapedArray]) -> dict[str, jax.ShapeDtypeStruct]:
        types = self.contract(call.spec, **call.by_operand(avals))
        return dict(zip(self.results[: len(types)], types, strict=True))

    def _abstract(self, *avals: ShapedArray, call: Call) -> list[ShapedArray]:
        # A fresh `ShapedArray` would vary over no axis, and `shard_map` would then accept a forgotten `psum`.
        fresh = functools.partial(avals[0].update, weak_type=False, sharding=avals[0].sharding.update(spec=jax.P()))
        updated = {result: call.by_buffer(avals)[name] for result, name in self._updates(call).items()}
        return [
            updated[name] if name in updated else fresh(shape=type.shape, dtype=type.dtype)
            for name, type in self._result_types(call, avals).items()
        ]

    def uses_kernels(self, call: Call) -> bool:
        """On CUDA."""
        return self.launch is not None and call.implementation != "xla"

    def add_step(self, calls: CustomCalls, call: Call, leaves: Sequence[Value]) -> list[Pending]:
        """Appends this call to `calls`, and gives its results."""
        assert self.launch
        extension.load()
        avals = [ShapedArray(leaf.shape, leaf.dtype) for leaf in leaves]
        launch = self.launch(call.spec, **call.by_operand(avals))
        self._check_declared("option", launch.options, self.options)
        self._check_declared("scratch", launch.scratch, self.scratch)
        step = Step(
            operation=self.name,
            options={name: self._attribute(name, value) for name, value in launch.options.items()},
            awaited=frozenset(name for name in call.buffers if self.buffers[name].access is Access.AWAITED),
            updates=self._updates(call),
            padding=launch.padding,
            results=self._result_types(call, avals),
            scratch=launch.scratch,
            shares_scratch=launch.shares_scratch,
        )
        return calls.add(step, call.by_buffer(leaves))

    def _attribute(self, name: str, value: Any) -> Option:
        if jax.export.is_symbolic_dim(value):
            raise ValueError(f"{self.name}: {name} is the symbol {value}; on the GPU it must be a number")
        declared = self.options[name]
        if not isinstance(value, declared):
            raise TypeError(f"{self.name}: option {name!r} is {value!r}, but it is declared as {declared.__name__}")
        return _ATTRIBUTE_TYPES[declared](value)

    def _on_cuda(self, *leaves: jax.Array, call: Call) -> list[jax.Array]:
        if not self.uses_kernels(call):
            return self.reference(call.spec, **call.by_operand(leaves))
        calls = CustomCalls()
        return [calls.array(result) for result in self.add_step(calls, call, leaves)]

    def _elsewhere(self, *leaves: jax.Array, call: Call) -> list[jax.Array]:
        if call.implementation == "cuda":
            raise RuntimeError(
                f"{self.name}: implementation 'cuda' needs an NVIDIA GPU, but this call is being compiled for another "
                f"platform (JAX's default is {jax.default_backend()!r}). Install JAX's CUDA plugin and put the "
                "arrays on the GPU, or use implementation='xla'."
            )
        return self.reference(call.spec, **call.by_operand(leaves))

    def _batch(
        self, leaves: Sequence[jax.Array], axes: Sequence[int | None], *, call: Call
    ) -> tuple[list[jax.Array], list[int]]:
        """A batch of rows is just more rows. A batch of anything else takes a call each."""
        mapped, fixed = {}, {}
        for name, leaf, axis in zip(call.buffers, leaves, axes, strict=True):
            if axis is None:
                fixed[name] = leaf
            else:
                mapped[name] = jnp.moveaxis(leaf, axis, 0)
        to_repeat = [name for name in fixed if self.buffers[name].rows]

        if any(meshes.axes(array)[0] for array in mapped.values()):
            results = self._batch_per_shard(call, mapped, fixed)
        elif all(self.buffers[name].rows for name in mapped) and not any(self.buffers[n].bulky for n in to_repeat):
            size = next(iter(mapped.values())).shape[0]
            repeated = {name: jax.lax.broadcast(fixed[name], (size,)) for name in to_repeat}
            results = self._bind(call, fixed | repeated | mapped)
        else:
            results = jax.lax.map(lambda one: self._bind(call, fixed | one), mapped)
        return results, [0] * len(results)

    def _batch_per_shard(
        self, call: Call, mapped: dict[str, jax.Array], fixed: dict[str, jax.Array]
    ) -> list[jax.Array]:
        """For a mapped axis that is split over a mesh, which `vmap` has hidden from the operation until now."""
        example = max(mapped.values(), key=lambda array: meshes.axes(array)[0])  # one that is split
        split = meshes.spec(meshes.axes(example)[0])

        def on_shards(**shards: jax.Array) -> list[jax.Array]:
            return jax.vmap(lambda one: self._bind(call, shards | one))({name: shards[name] for name in mapped})

        operands = {
            name: meshes.Placed(array, split if name in mapped else meshes.spec(), self.buffers[name].bulky)
            for name, array in (fixed | mapped).items()
        }
        return meshes.per_shard(jax.typeof(example).sharding.mesh, on_shards, split, **operands)

    def _jvp(
        self, leaves: Sequence[jax.Array], tangents: Sequence[Any], *, call: Call
    ) -> tuple[list[jax.Array], list[Any]]:
        if not self.jvp:
            raise self._no_derivative()
        nonzero = self._differentiated(call, [None if primitive.is_zero(tangent) else tangent for tangent in tangents])
        if nonzero:
            results, changes = self.jvp(call.spec, call.implementation, call.by_operand(leaves), nonzero)
        else:
            results = self.primitive.bind(*leaves, call=call)
            changes = [None] * len(results)
        pairs = zip(results, changes, strict=True)
        return results, [primitive.zero_tangent(result) if change is None else change for result, change in pairs]

    def _transpose(self, cotangents: Sequence[Any], *leaves: Any, call: Call) -> list[jax.Array | None]:
        if not self.transpose:
            raise self._no_derivative()
        if all(map(primitive.is_zero, cotangents)):
            return [None] * len(leaves)
        types = [primitive.linear_type(leaf) for leaf in leaves]
        known = call.by_operand([leaf if type is None else None for leaf, type in zip(leaves, types, strict=True)])
        nonzero = [None if primitive.is_zero(cotangent) else cotangent for cotangent in cotangents]
        found = self.transpose(call.spec, call.implementation, known, self._differentiated(call, types), nonzero)
        nothing = call.tree.unflatten([None] * len(leaves))
        return call.tree.flatten_up_to(nothing | found)

    def _differentiated(self, call: Call, leaves: Sequence[Any]) -> dict[str, Any]:
        """The operands that have these leaves, which are `None` where no derivative is taken."""
        if any(self.buffers[name].frozen and leaf is not None for name, leaf in call.by_buffer(leaves).items()):
            raise no_derivative(self.name)
        return call.by_operand(leaves)

    def _no_derivative(self) -> TypeError:
        return TypeError(
            f"{self.name} is for inference and has no derivative; put its inputs through jax.lax.stop_gradient, "
            "or write this step in plain JAX"
        )
