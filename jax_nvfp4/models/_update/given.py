"""The caller's tensors: their names, their shapes, and the checks of their values, which wait until the end."""

import difflib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jax_nvfp4 import QuantizedWeight
from jax_nvfp4._base import checks
from jax_nvfp4._weight.pieces import whole
from jax_nvfp4._weight.weight import is_split, stack_shape
from jax_nvfp4.models._families import names as naming
from jax_nvfp4.models._tensors import some

_GGUF_STEMS = ("blk.", "token_embd.", "output.", "output_norm.")


class Given:
    """Whoever has a place for a tensor takes it, by its plain Hugging Face name. One that is left is an error."""

    def __init__(self, weights: Any, method: str, device: jax.Device, *, multimodal: bool) -> None:
        if not isinstance(weights, Mapping):
            raise TypeError(
                f"update: weights is a {type(weights).__name__}; it must be a dictionary, by the checkpoint's names"
            )
        self.method, self._sharding = method, jax.sharding.make_single_device_sharding(device)
        self._left: dict[str, Any] = {}
        self._spelled: dict[str, str] = {}
        self._known: list[str] = []
        self._conditions: list[tuple[jax.Array, Sequence[str], str]] = []
        for spelled, value in weights.items():
            if not isinstance(spelled, str):
                raise TypeError(f"update: weights has the key {spelled!r:.80}; it must be a name like {naming.NORM!r}")
            if naming.is_harmless(spelled) or (multimodal and naming.other_part(spelled)):
                continue  # as `load` does
            if spelled.startswith(_GGUF_STEMS):
                raise ValueError(
                    f"update: weights[{spelled!r}] has a GGUF file's name; whatever the model was loaded from, give "
                    "tensors as Hugging Face names and stores them, such as 'model.layers.0.mlp.up_proj.weight'"
                )
            name = spelled.replace(naming.LANGUAGE_MODEL, "model.", 1)
            if name in self._left:
                raise ValueError(f"{self.what(name)} and weights[{spelled!r}] are the same tensor; give one of them")
            self._left[name], self._spelled[name] = value, spelled

    def __contains__(self, name: str) -> bool:
        return name in self._left

    def left(self, prefix: str = "") -> list[str]:
        return [name for name in self._left if name.startswith(prefix)]

    def what(self, name: str) -> str:
        """How a message about it starts."""
        return f"update: weights[{self._spelled[name]!r}]"

    def discard(self, name: str) -> None:
        self._left.pop(name, None)

    def matrix(self, name: str, shape: tuple[int, ...], *, outputs_first: bool = False) -> Any:
        """An array or a weight of `shape`, or None. An array is given with its last axes swapped if `outputs_first`."""
        if (value := self._take(name)) is None:
            return None
        swap = outputs_first and not isinstance(value, QuantizedWeight)
        swapped = (*shape[:-2], shape[-1], shape[-2])
        if value.shape != (swapped if swap else shape):
            order = f"{swapped}, outputs by inputs as transformers has it" if swap else f"{shape}, inputs by outputs"
            hint = ", so transpose it" if value.shape in (shape, swapped) else ""
            raise ValueError(f"{self.what(name)} has shape {value.shape}; it must be {order}{hint}")
        return value.mT if swap else value

    def array(self, name: str, shape: tuple[int, ...]) -> Any:
        """Or None. Files differ in a small tensor's axes of length 1."""
        if (value := self._take(name)) is None:
            return None
        if isinstance(value, QuantizedWeight):
            raise TypeError(f"{self.what(name)} is {value}; it must be an array of shape {shape}")
        if [size for size in value.shape if size != 1] != [size for size in shape if size != 1]:
            raise ValueError(f"{self.what(name)} has shape {value.shape}; it must be {shape}")
        return value.reshape(shape)

    def _take(self, name: str) -> Any:
        self._known.append(name)
        if name not in self._left:
            return None
        value, what = self._left.pop(name), self.what(name)
        if isinstance(value, QuantizedWeight):
            stack_shape("update", value, f"weights[{self._spelled[name]!r}]")
            value = jax.tree.map(self._on_device, value)
            return whole(value) if is_split(value) else value
        value = checks.canonical(what, value)
        checks.dtype(what, value.dtype, checks.FLOATS)
        return self._on_device(value)

    def _on_device(self, array: Any) -> jax.Array:
        """A trainer's array may be on another device, or split over several."""
        if not isinstance(array, jax.Array):
            return jax.device_put(array)
        # Sent to a bare device, it would keep the mesh's axes in its type.
        return array if array.sharding == self._sharding else jax.device_put(array, self._sharding)

    def require(self, holds: jax.Array, names: Sequence[str], fault: str) -> None:
        """For `finish` to check. `holds` has one boolean for each of `names`, or any number for a single name."""
        self._conditions.append((holds, names, fault))

    def require_finite(self, holds: jax.Array, names: Sequence[str]) -> None:
        self.require(holds, names, "holds a NaN, an infinity or a value beyond the model's type; it must be finite")

    def finish(self) -> None:
        """This is the only wait for the device."""
        if self._left:
            name, *others = self._left
            near = difflib.get_close_matches(name, self._known, n=1, cutoff=0.8)
            raise ValueError(
                f"{self.what(name)} is not a tensor of this model"
                + (f", and neither are {some([self._spelled[other] for other in others])}" if others else "")
                + (
                    f"; the nearest name is {near[0]!r}"
                    if near
                    else "; names are like 'model.layers.0.mlp.up_proj.weight'"
                )
            )
        answers = jax.device_get([holds for holds, _, _ in self._conditions])
        for holds, (_, names, fault) in zip(answers, self._conditions, strict=True):
            if not holds.all():
                raise ValueError(f"{self.what(names[int(np.argmin(holds)) if len(names) > 1 else 0])} {fault}")
