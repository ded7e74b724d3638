"""LoRA adapters for a whole model: making them, checking them, and attaching them to its weights.

A user's adapters go by the checkpoint's linears. The decoder joins linears that read the same activations, so their
adapters are joined too: the `a` side by side, and the `b` along a diagonal.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jax_nvfp4 import QuantizedWeight
from jax_nvfp4._base import checks
from jax_nvfp4._ops import dense
from jax_nvfp4.models._config import Config
from jax_nvfp4.models._families import names as naming
from jax_nvfp4.models._layout import linears
from jax_nvfp4.models._weights import Adapted, Attention, DeltaNet, Layer, Mlp, Weights

Adapters = dict[str, dict[str, jax.Array]]  # by a linear's name: "a" [inputs, rank] and "b" [rank, outputs]

_OF_EXPERTS = (*naming.SHARED_GATE_UP, *naming.SHARED_DOWN)


def _name(index: int, linear: str) -> str:
    return f"model.layers.{index}.{linear}"


def _layer_shapes(config: Config, index: int) -> dict[str, tuple[int, ...]]:
    """The `(inputs, outputs)` of the linears that can be adapted, by their names in the layer."""
    return {name: shape for group in linears(config, index) for name, shape in group.items() if name not in _OF_EXPERTS}


def _shapes(config: Config) -> dict[str, tuple[int, ...]]:
    layers = range(config.layers)
    return {_name(i, linear): shape for i in layers for linear, shape in _layer_shapes(config, i).items()}


def create(config: Config, rank: int, seed: int) -> Adapters:
    """As PEFT starts them: `a` uniform within `1 / sqrt(inputs)`, and `b` zero."""
    rng = np.random.default_rng(seed)
    adapters = {
        name: {"a": rng.uniform(-1, 1, (k, rank)).astype(np.float32) * k**-0.5, "b": np.zeros((rank, n), np.float32)}
        for name, (k, n) in _shapes(config).items()
    }
    return jax.device_put(adapters)


def check(caller: str, adapters: Any, config: Config) -> Adapters:
    """Any of the linears may be left out, and each may have a rank of its own."""
    if not isinstance(adapters, Mapping):
        raise TypeError(f"{caller}: adapters is a {type(adapters).__name__}; it must be a dictionary, from model.lora")
    shapes, checked = _shapes(config), {}
    for name, pair in adapters.items():
        what = f"{caller}: adapters[{name!r:.80}]"
        if name not in shapes:
            raise ValueError(
                f"{what} is not a linear that this model adapts; their names are like {next(iter(shapes))!r}"
            )
        if not isinstance(pair, Mapping) or set(pair) != {"a", "b"}:
            raise TypeError(f"{what} must be a dictionary of the two matrices 'a' and 'b'")
        a, b = (checks.operand(f"{what}[{key!r}]", pair[key]) for key in "ab")
        for key, matrix in (("a", a), ("b", b)):
            checks.dtype(f"{what}[{key!r}]", matrix.dtype, checks.FLOATS)
        (k, n), rank = shapes[name], max(a.shape[-1] if a.ndim else 0, 1)
        if (a.shape, b.shape) != ((k, rank), (rank, n)):
            raise ValueError(f"{what} has shapes {a.shape} and {b.shape}; they must be ({k}, rank) and (rank, {n})")
        checked[name] = {"a": a, "b": b}
    return checked


def attach(weights: Weights, config: Config, adapters: Adapters, *, packed: bool) -> Weights:
    """The weights are shared. Adapters that are `packed` are ready for the kernels, but have no derivative."""
    layers = [_LayerAdapters(config, i, adapters, packed).attach(layer) for i, layer in enumerate(weights.layers)]
    return dataclasses.replace(weights, layers=layers)


class _LayerAdapters:
    def __init__(self, config: Config, index: int, adapters: Adapters, packed: bool) -> None:
        self._widths = {linear: n for linear, (_, n) in _layer_shapes(config, index).items()}
        self._pairs = {linear: adapters.get(_name(index, linear)) for linear in self._widths}
        self._packs = packed

    def attach(self, layer: Layer) -> Layer:
        mixer = layer.mixer
        is_attention = isinstance(mixer, Attention)
        return layer._replace(
            mixer=self._attention(mixer) if isinstance(mixer, Attention) else self._delta_net(mixer),
            out=self._adapted(layer.out, naming.OUT if is_attention else naming.DELTA_OUT),
            mlps=[self._mlp(mlp) if mlp.router is None else mlp for mlp in layer.mlps],
        )

    def _attention(self, w: Attention) -> Attention:
        group = naming.QKV[:2] if w.heads.v_from_k else naming.QKV
        q, k, *v = self._columns(group)
        gate = None
        if w.gate is not None:  # each head of the checkpoint's Q is followed by its gate
            q, gate_columns = q.reshape(-1, 2, w.heads.head_dim).swapaxes(0, 1).reshape(2, -1)
            gate = self._adapted(w.gate, group[:1], gate_columns)
        return w._replace(qkv=self._adapted(w.qkv, group, np.concatenate([q, k, *(v or [k])])), gate=gate)

    def _delta_net(self, w: DeltaNet) -> DeltaNet:
        """The small gates, which have no adapters, come last."""
        adapted_width, start, projections = sum(map(len, self._columns(naming.DELTA_IN))), 0, []
        for projection in w.projections:
            columns = np.arange(start, start + projection.shape[1])
            projections.append(
                self._adapted(projection, naming.DELTA_IN, columns) if start < adapted_width else projection
            )
            start += len(columns)
        return w._replace(projections=projections)

    def _mlp(self, mlp: Mlp) -> Mlp:
        if isinstance(mlp.gate_up, QuantizedWeight):
            gate_up = self._adapted(mlp.gate_up, naming.GATE_UP, np.stack(self._columns(naming.GATE_UP), -1).ravel())
        else:
            gate_up = tuple(self._adapted(w, [name]) for w, name in zip(mlp.gate_up, naming.GATE_UP, strict=True))
        return dataclasses.replace(mlp, gate_up=gate_up, down=self._adapted(mlp.down, naming.DOWN))

    def _columns(self, group: Sequence[str]) -> list[NDArray[Any]]:
        """Each linear's outputs, counted through the group."""
        ends = np.cumsum([self._widths[linear] for linear in group])
        return np.split(np.arange(ends[-1]), ends[:-1])

    def _adapted(self, weight: Any, group: Sequence[str], columns: NDArray[Any] | None = None) -> Any:
        """`columns` says which of the group's outputs `weight` has, if not all in their order."""
        pairs, widths = [self._pairs[linear] for linear in group], tuple(self._widths[linear] for linear in group)
        if not any(pairs):
            return weight
        return Adapted(weight, *_joined(pairs, columns, widths, self._packs))


@functools.partial(jax.jit, static_argnames=("widths", "packed"))
def _joined(
    pairs: list[dict[str, jax.Array] | None], columns: jax.Array | None, widths: tuple[int, ...], packed: bool
) -> list[Any]:
    """One `a` and one `b` for a group. A column past its outputs is zero."""
    a = jnp.concatenate([pair["a"].astype(jnp.bfloat16) for pair in pairs if pair], axis=1)
    blocks = [pair["b"] if pair else jnp.zeros((0, n)) for pair, n in zip(pairs, widths, strict=True)]
    b = jax.scipy.linalg.block_diag(*(block.astype(jnp.float32) for block in blocks))
    if columns is not None:
        b = jnp.take(b, columns, axis=1, mode="fill", fill_value=0)
    zeros = (0, -len(b) % 8)  # or `matmul` would pad what comes between the two, with a kernel of XLA's
    matrices = jnp.pad(a, [(0, 0), zeros]), jnp.pad(b.astype(jnp.bfloat16), [zeros, (0, 0)])
    return [dense.pack(matrix) if packed else matrix for matrix in matrices]
