"""Finds a layer's experts in whichever layout a checkpoint has, and reads them as stacks.

Under the experts' name, such as `mlp.experts.`, the gate is in one of these:

    <e>.gate_proj.weight    a matrix for each expert: ModelOpt, compressed-tensors, and transformers for Qwen3-MoE
    gate_proj.weight        a stack: GGUF's `ffn_gate_exps.weight`
    gate_up_proj            an unquantized stack of gate and up: transformers
    gate_up_proj.weight     a stack of both: OpenAI's `gate_up_proj_blocks`, and GGUF's `ffn_gate_up_exps.weight`
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_nvfp4 import QuantizedWeight, from_gguf
from jax_nvfp4._io.experts import dense_stack_step, stack_step
from jax_nvfp4._io.stored import FLOAT_KINDS, Step, to_array
from jax_nvfp4._weight.convert import GGML_TYPES
from jax_nvfp4.models._config import Config
from jax_nvfp4.models._tensors import Tensors, build


class _Linear(NamedTuple):
    """The names of one linear's tensors: a weight and a bias for each expert, or one of each for all."""

    weights: list[str]
    biases: list[str]
    apart: bool


class StoredExperts:
    """One layer's. `prefix` is the layer's name, with its dot."""

    def __init__(self, tensors: Tensors, config: Config, prefix: str) -> None:
        assert config.mixture and config.family.experts
        names = [prefix + name for name in config.family.experts.names]
        self.name = next((name for name in names if f"{name}.0.down_proj.weight" in tensors), names[0])
        self._tensors, self._hidden, self._mixture = tensors, config.hidden, config.mixture
        self._has_biases = config.family.experts.biases
        # Whether a `gate_up_proj` alternates the two, or else has all of the gate's outputs first.
        self._interleaved = config.family.experts.interleaved and not tensors.is_gguf
        self._inputs_first = config.family.experts.inputs_first
        self._scales_are_in_down = config.family.experts.beside_mlp and tensors.is_gguf

        # Any one tensor of a layout settles it, so that the others are missed by their right names.
        def has(*names: str) -> bool:
            return any(f"{self.name}.{name}" in tensors for name in names)

        suffix = "" if has("gate_up_proj", "down_proj") else ".weight"
        stacked = tensors.is_gguf or has("gate_proj.weight", "up_proj.weight")
        fused = has("gate_up_proj", "gate_up_proj.weight") or (not stacked and has("down_proj", "down_proj.weight"))
        linears = ("gate_up_proj", "down_proj") if fused else ("gate_proj", "up_proj", "down_proj")
        *self._gate_up, self._down = (self._whole(n, suffix) if fused or stacked else self._apart(n) for n in linears)

    def _whole(self, linear: str, suffix: str) -> _Linear:
        bias = f"{self.name}.{linear}{'.' if self._tensors.is_gguf else '_'}bias"
        return _Linear([f"{self.name}.{linear}{suffix}"], [bias] * self._has_biases, apart=False)

    def _apart(self, linear: str) -> _Linear:
        stems = [f"{self.name}.{expert}.{linear}" for expert in range(self._mixture.experts)]
        biases = [f"{stem}.bias" for stem in stems if self._has_biases]
        return _Linear([f"{stem}.weight" for stem in stems], biases, apart=True)

    def names(self) -> list[str]:
        """The tensors that the checkpoint must have."""
        return [name for linear in (*self._gate_up, self._down) for name in linear.weights + linear.biases]

    def gate_up(self) -> list[QuantizedWeight]:
        """One stack that is interleaved; or the gate's and the other."""
        width = self._mixture.width
        if len(self._gate_up) == 2:
            return [self._stack(self._step(linear), self._hidden, width) for linear in self._gate_up]
        if self._interleaved:
            return [self._stack(self._step(self._gate_up[0]), self._hidden, 2 * width)]
        [step] = self._tensors.take_steps(self._gate_up[0].weights)
        if (tensor := step.sources[0]).shape[1:2] != (2 * width,):
            raise tensor.error(f"is {tensor}, but the configuration gives each expert's gate and up {2 * width} rows")
        return [self._stack(_outputs(step, half), self._hidden, width) for half in (slice(width), slice(width, None))]

    def down(self) -> QuantizedWeight:
        step = self._step(self._down)
        if self._scales_are_in_down and len(step.sources) == 1:
            raise step.sources[0].error("lacks its '.scale', which holds a factor for each expert")
        return self._stack(step, self._mixture.width, self._hidden)

    def gate_up_biases(self) -> list[jax.Array]:
        """Those of `gate_up`'s stacks, or none."""
        outputs = 2 * self._mixture.width // len(self._gate_up)
        biases = [self._bias(linear, outputs) for linear in self._gate_up if self._has_biases]
        return jnp.split(biases[0], 2, axis=1) if len(biases) == 1 and not self._interleaved else biases

    def down_bias(self) -> jax.Array | None:
        return self._bias(self._down, self._hidden) if self._has_biases else None

    def _step(self, linear: _Linear) -> Step:
        steps = self._tensors.take_steps(linear.weights)
        if linear.apart:
            return stack_step(self.name, steps)
        if steps[0].name.endswith(".weight"):
            return steps[0]
        return dense_stack_step(steps[0], inputs_first=self._inputs_first)

    def _stack(self, step: Step, inputs: int, outputs: int) -> QuantizedWeight:
        w, tensor, shape = build(step), step.sources[0], (self._mixture.experts, inputs, outputs)
        if not isinstance(w, QuantizedWeight):
            raise tensor.error(f"is {tensor}, and under that name the order of an expert's axes is not known")
        if w.shape != shape:
            raise tensor.error(
                f"gives experts of shape {w.shape}, but the configuration makes them {shape}: "
                "their number, their inputs and their outputs"
            )
        return w

    def _bias(self, linear: _Linear, outputs: int) -> jax.Array:
        shape = (outputs,) if linear.apart else (self._mixture.experts, outputs)
        tensors = [step.sources[0] for step in self._tensors.take_steps(linear.biases)]
        for tensor in tensors:
            if tensor.kind not in FLOAT_KINDS or tensor.shape != shape:
                raise tensor.error(f"is {tensor}, but the configuration makes it floats of shape {list(shape)}")
        return to_array(np.stack([tensor.read() for tensor in tensors]) if linear.apart else tensors[0].read())


def _outputs(step: Step, outputs: slice) -> Step:
    """A step for some of the outputs of a stack, which is unquantized or from a GGUF file."""
    tensor, *scales = step.sources
    if tensor.kind in GGML_TYPES:
        scale = scales[0].factors() if scales else 1.0
        return Step(step.name, step.sources, lambda: from_gguf(tensor.read()[:, outputs], tensor.kind, scale=scale))
    if scales:
        raise scales[0].error(f"scales {tensor.name!r}, which holds both gate and up; store those apart")
    return dense_stack_step(step, outputs=outputs)
