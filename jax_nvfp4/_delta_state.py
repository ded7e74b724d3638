"""`DeltaState`: what one gated delta layer remembers of each sequence. Pickles name the class by this module."""

import dataclasses
import operator

import jax
import jax.export
import jax.numpy as jnp

from jax_nvfp4._base import checks

HEAD_DIM = 128  # of keys and of values
TAPS = 4  # of the convolution


def _check_sizes(what: str, slots: int, key_heads: int, value_heads: int) -> None:
    for name, size in (("slots", slots), ("key_heads", key_heads), ("value_heads", value_heads)):
        if size < 1:
            raise ValueError(f"{what} {name} is {size}; it must be at least 1")
    if value_heads % key_heads:
        raise ValueError(f"{what} value_heads is {value_heads}; it must be a multiple of key_heads, {key_heads}")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class DeltaState:
    """One layer's pool of float32 states for `gated_delta_rule`. A sequence takes one slot, whatever its length.

    `recurrent` is `[slots, value_heads, 128, 128]`: each head's matrix, values by keys. `conv` is
    `[slots, 4, channels]`: the convolution's last four inputs, with that of position `p` at `p % 4`. It is a pytree:
    donate it to a jitted step, or carry it through a loop, and it is updated in place.
    """

    recurrent: jax.Array
    conv: jax.Array

    @classmethod
    def create(cls, slots: int, key_heads: int, value_heads: int) -> "DeltaState":
        """A pool of zeros, for heads of 128. `value_heads` is a multiple of `key_heads`."""
        sizes = (slots, key_heads, value_heads)
        try:
            slots, key_heads, value_heads = map(operator.index, sizes)
        except TypeError:
            raise TypeError(f"DeltaState.create: the sizes are {sizes}; they must be integers") from None
        _check_sizes("DeltaState.create:", slots, key_heads, value_heads)
        return cls(
            recurrent=jnp.zeros((slots, value_heads, HEAD_DIM, HEAD_DIM), jnp.float32),
            conv=jnp.zeros((slots, TAPS, (2 * key_heads + value_heads) * HEAD_DIM), jnp.float32),
        )


jax.export.register_pytree_node_serialization(
    DeltaState,
    serialized_name="jax_nvfp4.DeltaState",
    serialize_auxdata=lambda _: b"",
    deserialize_auxdata=lambda _: (),
    from_children=lambda _, children: DeltaState(*children),
)


def heads(state: DeltaState) -> tuple[int, int]:
    """How many key heads and value heads it is for."""
    value_heads = state.recurrent.shape[1]
    return (state.conv.shape[2] // HEAD_DIM - value_heads) // 2, value_heads


def check_leaves(caller: str, state: DeltaState) -> None:
    """Checks the shapes and dtypes of a pool, abstract or not."""
    recurrent, conv = state.recurrent, state.conv
    checks.dtype(f"{caller}: state.recurrent", recurrent.dtype, [jnp.float32])
    checks.dtype(f"{caller}: state.conv", conv.dtype, [jnp.float32])
    if (
        recurrent.shape[2:] != (HEAD_DIM, HEAD_DIM)
        or conv.shape[:-1] != (recurrent.shape[0], TAPS)
        or (conv.shape[2] - recurrent.shape[1] * HEAD_DIM) % (2 * HEAD_DIM)
    ):
        raise ValueError(
            f"{caller}: state.recurrent has shape {recurrent.shape} and state.conv {conv.shape}; they must be "
            "[slots, value_heads, 128, 128] and [slots, 4, 128 * (2 * key_heads + value_heads)]"
        )
    _check_sizes(f"{caller}: the state's", recurrent.shape[0], *heads(state))


def operand(caller: str, state: object) -> DeltaState:
    """An argument that must be a pool, with JAX arrays as its leaves."""
    if not isinstance(state, DeltaState):
        raise TypeError(f"{caller}: state is a {type(state).__name__}; make one with DeltaState.create")
    converted = DeltaState(
        recurrent=checks.operand(f"{caller}: state.recurrent", state.recurrent),
        conv=checks.operand(f"{caller}: state.conv", state.conv),
    )
    check_leaves(caller, converted)
    return converted
