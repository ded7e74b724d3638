"""The model that `load` returns."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike, NDArray

from jax_nvfp4._base import checks
from jax_nvfp4.models import _lora, _training, _update
from jax_nvfp4.models._config import Config
from jax_nvfp4.models._engine import draft as drafts
from jax_nvfp4.models._engine import generate, scoring
from jax_nvfp4.models._engine.engine import ends_of, new_request, warn_of_idle_filters
from jax_nvfp4.models._engine.request import Request
from jax_nvfp4.models._engine.settings import check_number, check_settings_of_each, check_tokens, is_list
from jax_nvfp4.models._lora import Adapters
from jax_nvfp4.models._network import Flat, Network
from jax_nvfp4.models._weights import Mtp, Weights


@dataclasses.dataclass(frozen=True, eq=False)
class Generation:
    """For each sequence, what a `Request` has: the new tokens, their float32 log-probabilities, and the rest."""

    tokens: list[list[int]]
    logprobs: list[NDArray[np.float32]]
    # The defaults serve one that release 0.1.0 pickled.
    finish_reasons: Sequence[str] = dataclasses.field(default=(), kw_only=True)
    top_logprobs: Sequence[list[dict[int, float]]] = dataclasses.field(default=(), kw_only=True)


class Model:
    """A decoder with its weights on a device or a mesh. Get one from `load`. Its methods jit what they run.

    It is a pytree. Pass it to a jitted function as an argument: in a closure its weights would become constants.
    """

    def __init__(
        self, config: Config, weights: Weights, kv_dtype: np.dtype, read_mtp: Callable[[Weights], Mtp] | None = None
    ) -> None:
        self._network = Network(config, Flat.of(weights), kv_dtype, read_mtp)

    def __repr__(self) -> str:
        network, config = self._network, self._network.config
        return (
            f"Model(layers={config.layers}, hidden={config.hidden}, vocabulary={network.vocabulary}, "
            f"context={config.context}, kv_dtype={network.kv_dtype.name!r})"
        )

    def logits(self, tokens: ArrayLike, *, adapters: Adapters | None = None) -> jax.Array:
        """Float32 `[B, T, vocabulary]` for integer `tokens` `[B, T]`: at each position, the next token's scores."""
        if checks.is_traced(tokens, self):
            raise TypeError("logits: tokens or the model is traced; call logits outside jit, or use logprobs")
        return scoring.logits(self._network.with_adapters("logits", adapters), self._rows("logits: tokens", tokens))

    def logprobs(self, tokens: ArrayLike, *, adapters: Adapters | None = None) -> jax.Array:
        """Float32 `[B, T-1]` for integer `tokens` `[B, T]`: the log-probability of each next token.

        It works under `jit`, and under `grad` in `adapters`. Then it recomputes a layer at a time, and never holds all
        the logits. With the CUDA kernels its values have the bits of `generate`'s, however it is called.
        """
        network, rows = self._network, self._rows("logprobs: tokens", tokens)
        if not checks.is_traced(rows, adapters, self):
            return scoring.logprobs(network.with_adapters("logprobs", adapters), rows)
        checked = {} if adapters is None else network.check_adapters("logprobs", adapters)
        return _training.logprobs(network, rows, checked)

    def lora(self, rank: int, seed: int = 0) -> Adapters:
        """Float32 adapters that change nothing yet, for attention's, the delta nets' and the plain MLPs' linears.

        They are a dictionary from each linear's name to `{"a": [inputs, rank], "b": [rank, outputs]}`. That linear then
        adds `x @ a @ b`, with both rounded to bfloat16. Leave out those that you do not want.
        """
        if self._network.mesh is not None:
            raise ValueError("lora: a model on a mesh takes no adapters; load it without one")
        return _lora.create(
            self._network.config, check_number("lora", "rank", rank), check_number("lora", "seed", seed)
        )

    def update(self, weights: Mapping[str, Any], *, method: str = "search") -> None:
        """Replaces weights, and recompiles nothing. After an error, nothing has changed.

        Args:
          weights: by the checkpoint's names: a dense `[K, N]` array, which is quantized to the format of the one that
            it replaces; a `QuantizedWeight` of that format; or a vector.
          method: as in `quantize`.
        """
        self._network = self._network.with_weights(_update.updated(self._network, weights, method))

    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        max_new_tokens: int | Sequence[int] = 256,
        *,
        n: int = 1,
        temperature: float | Sequence[float] = 0.0,
        top_k: int | Sequence[int | None] | None = None,
        top_p: float | Sequence[float] = 1.0,
        min_p: float | Sequence[float] = 0.0,
        seed: int | Sequence[int] = 0,
        end_tokens: Collection[int] | None = None,
        top_logprobs: int = 0,
        draft: "str | Model | None" = None,
        adapters: Adapters | None = None,
        on_token: Callable[[int, int], object] | None = None,
    ) -> Generation:
        """Continues each prompt until an end token, `max_new_tokens` or the end of the model's context.

        The log-probabilities are the model's own, before `temperature` and the filters. With the CUDA kernels they
        equal `logprobs` of the same tokens bit for bit, whatever the batch. `max_new_tokens`, `seed`, `temperature` and
        the filters may each be a list, with a value for each prompt.

        Args:
          prompts: lists of tokens, of any lengths.
          max_new_tokens: for each sequence.
          n: how many sequences continue each prompt. They are adjacent in the result.
          temperature: what divides the logits; 0 takes the most likely token.
          top_k, top_p, min_p: the filters of `sample`. They do nothing at temperature 0, and warn if no prompt samples.
          seed: a prompt with a seed of its own gets the same tokens in any company. With one seed for all, each
            sequence also draws by its index.
          end_tokens: by default the checkpoint's. With `()`, no token ends a sequence.
          top_logprobs: how many of the likeliest tokens to report at each position.
          draft: guesses tokens for a step to check, which changes no result. `"lookup"` takes them from the sequence's
            earlier text, `"mtp"` from the checkpoint's own head, and a smaller `Model` decodes them.
          adapters: from `lora`.
          on_token: called with a sequence's index and its new token, as each arrives.
        """
        if checks.is_inside_jit() or checks.is_traced(self):
            raise TypeError("generate: it cannot be traced; call it outside jit, since it jits its own steps")
        prompts = list(prompts)
        each = check_settings_of_each(
            "generate",
            len(prompts),
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            seed=seed,
            top_logprobs=top_logprobs,
        )
        warn_of_idle_filters("generate", each)
        if on_token and not callable(on_token):
            raise TypeError(f"generate: on_token is {on_token!r:.60}; it must be a function of an index and a token")
        n, ends = check_number("generate", "n", n), ends_of(self._network, "generate", end_tokens)

        requests: list[Request] = []
        for i, (prompt, settings) in enumerate(zip(prompts, each, strict=True)):
            first = new_request(self._network, "generate", f"prompts[{i}]", prompt, settings._replace(end_tokens=ends))
            first_stream = 0 if is_list(seed) else i * n
            requests += [first._with_stream(first_stream + sample) for sample in range(n)]
        network = self._network.with_adapters("generate", adapters)
        loop = generate.start(network, requests, drafts.choose("generate", draft, self._network))
        generate.finish(loop, requests, on_token)
        return Generation(
            tokens=[request.tokens for request in requests],
            logprobs=[request.logprobs for request in requests],
            finish_reasons=[str(request.finish_reason) for request in requests],
            top_logprobs=[request.top_logprobs for request in requests],
        )

    def _rows(self, what: str, tokens: Any) -> NDArray[np.int32]:
        network = self._network
        return check_tokens(what, tokens, rank=2, context=network.config.context, vocabulary=network.vocabulary)


def _flatten(model: Model) -> tuple[list[Flat[Weights]], tuple[Any, ...]]:
    network = model._network
    return [network.weights], (network.config, network.kv_dtype, network.read_mtp)


def _unflatten(static: tuple[Any, ...], children: Any) -> Model:
    (config, kv_dtype, read_mtp), [weights] = static, children
    model = object.__new__(Model)
    model._network = Network(config, weights, kv_dtype, read_mtp)
    return model


jax.tree_util.register_pytree_node(Model, _flatten, _unflatten)
