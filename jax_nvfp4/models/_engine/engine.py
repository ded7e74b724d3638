"""`Engine`: continuous batching, for requests that come and go."""

import warnings
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from jax_nvfp4.models._engine import draft as drafts
from jax_nvfp4.models._engine.loop import Loop
from jax_nvfp4.models._engine.request import Request
from jax_nvfp4.models._engine.settings import Settings, check_end_tokens, check_number, check_settings, check_tokens
from jax_nvfp4.models._lora import Adapters
from jax_nvfp4.models._network import Network

if TYPE_CHECKING:
    from jax_nvfp4.models._model import Model


class Engine:
    """Runs requests together over one cache. They join and leave between steps, and share the prefixes they have.

    With the CUDA kernels, a request's tokens and log-probabilities depend on the model, its prompt, its settings and
    its seed alone. Use an engine and its requests from one thread at a time.

    Args:
      model: from `load`.
      max_sequences: how many requests run at once. Others wait.
      cache_tokens: the size of the cache. By default it grows with the running requests, up to 60% of the device's
        free memory.
      draft, adapters: as in `Model.generate`.
      precompile: compiles every program now, so that no step does. It needs `cache_tokens`.
    """

    def __init__(
        self,
        model: "Model",
        *,
        max_sequences: int = 256,
        cache_tokens: int | None = None,
        draft: "str | Model | None" = None,
        adapters: Adapters | None = None,
        precompile: bool = False,
    ) -> None:
        network = getattr(model, "_network", None)
        if not isinstance(network, Network):
            raise TypeError(f"Engine: model is {model!r:.60}; get one from jax_nvfp4.models.load")
        if cache_tokens is not None:
            cache_tokens = check_number("Engine", "cache_tokens", cache_tokens)
        if precompile not in (True, False):
            raise ValueError(f"Engine: precompile is {precompile!r:.60}; it must be True or False")
        if precompile and cache_tokens is None:
            raise ValueError("Engine: precompile needs cache_tokens, since each size of cache has programs of its own")
        self._model, self._draft, self._adapters = model, draft, adapters
        self._network = network  # the model's, when the loop got its weights
        self._loop = Loop(
            network.with_adapters("Engine", adapters),
            drafts.choose("Engine", draft, network),
            max_sequences=check_number("Engine", "max_sequences", max_sequences),
            longest=network.config.context - 1,
            cache_tokens=cache_tokens,
            precompile=precompile,
        )
        self._copy_of_adapters = _copy(adapters)

    @property
    def busy(self) -> bool:
        """Whether any request has yet to end."""
        return self._loop.busy

    @property
    def adapters(self) -> Adapters | None:
        """Setting them empties the cache, as `Model.update` does. Running requests are read again, and go on."""
        return self._adapters

    @adapters.setter
    def adapters(self, adapters: Adapters | None) -> None:
        self._switch(adapters)
        self._adapters, self._copy_of_adapters = adapters, _copy(adapters)

    def submit(
        self,
        prompt: Sequence[int],
        max_new_tokens: int = 256,
        *,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        min_p: float = 0.0,
        seed: int = 0,
        end_tokens: Collection[int] | None = None,
        top_logprobs: int = 0,
    ) -> Request:
        """Queues a prompt. It gets the tokens that `Model.generate` gives for these settings and `seed=[seed]`.

        It is an error if the cache could never hold it: with `cache_tokens`, that counts all of `max_new_tokens`.
        """
        settings = check_settings(
            "submit",
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            seed=seed,
            top_logprobs=top_logprobs,
        )
        warn_of_idle_filters("submit", [settings])
        settings = settings._replace(end_tokens=ends_of(self._network, "submit", end_tokens))
        request = new_request(self._network, "submit", "the prompt", prompt, settings)
        self._loop.add("submit", request)
        return request

    def step(self) -> list[Request]:
        """Reads a piece of the waiting prompts, and decodes. Gives the requests that got tokens, or failed.

        If it raises, as on Ctrl-C, no request is lost: later steps read them again and go on.
        """
        if self._model._network is not self._network:  # after `Model.update`
            self._switch(self._copy_of_adapters)
        return self._loop.step()

    def _switch(self, adapters: Adapters | None) -> None:
        network = self._model._network
        self._loop.switch(network.with_adapters("Engine", adapters), drafts.choose("Engine", self._draft, network))
        self._network = network


def _copy(adapters: Adapters | None) -> Adapters | None:
    """For joining them to updated weights. By then the caller may have changed or donated the originals."""
    if adapters is None:
        return None
    return {name: jax.tree.map(jnp.array, dict(pair)) for name, pair in adapters.items()}


def ends_of(network: Network, caller: str, end_tokens: Any) -> frozenset[int]:
    """Those of them that the model can draw."""
    tokens = check_end_tokens(caller, network.config.end_tokens if end_tokens is None else end_tokens)
    drawable = frozenset(token for token in tokens if 0 <= token < network.vocabulary)
    if end_tokens is not None and (others := tokens - drawable):
        last = network.vocabulary - 1
        message = f"{caller}: end_tokens holds {min(others)}, which ends nothing: the model's tokens are 0 to {last}"
        warnings.warn(message, stacklevel=3)
    return drawable


def new_request(network: Network, caller: str, name: str, prompt: Any, settings: Settings) -> Request:
    context = network.config.context
    tokens = check_tokens(f"{caller}: {name}", prompt, rank=1, context=context, vocabulary=network.vocabulary)
    if settings.max_new_tokens and len(tokens) == context:
        raise ValueError(
            f"{caller}: {name} fills the model's context of {context} tokens, which leaves no room for a new one"
        )
    return Request(tokens, settings, context, name)


def warn_of_idle_filters(caller: str, settings: Iterable[Settings]) -> None:
    """Only if no request samples: a filter for all the prompts is of use beside a list of temperatures."""
    each = list(settings)
    if not any(one.temperature for one in each):
        for name in sorted({name for one in each for name in one.idle_filters}):
            warnings.warn(f"{caller}: {name} does nothing at temperature 0; pass temperature=1 to sample", stacklevel=3)
