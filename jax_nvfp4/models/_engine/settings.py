"""The settings of a request, and the checks on them and on tokens."""

import numbers
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

MOST_TOP_LOGPROBS = 128

# For each number: its type, what it must satisfy, and that in words.
_RULES: dict[str, tuple[type, Callable[[Any], bool], str]] = {
    "max_new_tokens": (int, lambda n: n >= 0, "an integer from 0"),
    "temperature": (float, lambda t: t == 0 or 1e-30 <= t <= 1e30, "0, or from 1e-30 to 1e30"),
    "top_k": (int, lambda k: k >= 0, "an integer from 1, or 0 to keep every token"),
    "top_p": (float, lambda p: 0 < p <= 1, "above 0 and at most 1"),
    "min_p": (float, lambda p: 0 <= p <= 1, "from 0 to 1"),
    "seed": (int, lambda n: 0 <= n < 2**32, "an integer from 0 to 2**32 - 1"),
    "top_logprobs": (int, lambda n: 0 <= n <= MOST_TOP_LOGPROBS, f"an integer from 0 to {MOST_TOP_LOGPROBS}"),
    **dict.fromkeys(
        ("n", "rank", "max_sequences", "cache_tokens"),
        (int, lambda n: 1 <= n < 2**30, "an integer from 1 to 2**30 - 1"),
    ),
}
FILTERS_OFF = {"top_k": None, "top_p": 1.0, "min_p": 0.0}


class Settings(NamedTuple):
    max_new_tokens: int
    temperature: float
    top_k: int | None
    top_p: float
    min_p: float
    seed: int
    top_logprobs: int = 0
    end_tokens: frozenset[int] = frozenset()
    stream: int = 0  # the high word of the 64-bit seed, which tells apart the samples that share `seed`

    @property
    def idle_filters(self) -> list[str]:
        """Those that are set, but can do nothing at temperature 0."""
        return [name for name, off in FILTERS_OFF.items() if self.temperature == 0 and getattr(self, name) != off]


def check_settings(caller: str, **values: Any) -> Settings:
    return Settings(**{name: check_number(caller, name, value) for name, value in values.items()})


def check_settings_of_each(caller: str, prompts: int, **values: Any) -> list[Settings]:
    """Each value is for all the prompts, or is a list with one for each."""
    if _looks_like_a_key(seed := values["seed"]):
        raise TypeError(f"{caller}: seed is {seed}, which looks like a PRNGKey; it must be an integer, or a list")
    columns = {}
    for name, value in values.items():
        if not is_list(value):
            columns[name] = [check_number(caller, name, value)] * prompts
        elif len(value) == prompts:
            entries = value.tolist() if isinstance(value, np.ndarray) else value
            columns[name] = [check_number(caller, name, entry, f"[{i}]") for i, entry in enumerate(entries)]
        else:
            raise ValueError(
                f"{caller}: {name} has {len(value)} values; it must be one number, or a list with one for each of the "
                f"{prompts} prompts"
            )
    return [Settings(**dict(zip(columns, row, strict=True))) for row in zip(*columns.values(), strict=True)]


def _looks_like_a_key(seed: Any) -> bool:
    """As the seeds of two prompts, every `PRNGKey(s)` would give the first prompt the same seed, 0."""
    is_concrete = isinstance(seed, jax.Array) and not isinstance(seed, jax.core.Tracer)
    return is_concrete and (seed.dtype, seed.shape) == (np.uint32, (2,)) and bool(seed[0] == 0)


def is_list(value: Any) -> bool:
    return isinstance(value, list | tuple | range) or (isinstance(value, jax.Array | np.ndarray) and value.ndim > 0)


def check_number(caller: str, name: str, value: Any, index: str = "") -> Any:
    """It may be a number of Python, NumPy or JAX."""
    if name == "top_k" and value is None:
        return None
    kind, fits, rule = _RULES[name]
    number = _as_python(caller, name, value)
    if not isinstance(number, numbers.Integral if kind is int else numbers.Real):
        wanted = "one integer" if kind is int else "one number"
        raise ValueError(f"{caller}: {name}{index} is {number!r:.60}; it must be {wanted}")
    if not fits(number):
        raise ValueError(f"{caller}: {name}{index} is {number!r:.60}; it must be {rule}")
    return None if name == "top_k" and number == 0 else kind(number)


def check_end_tokens(caller: str, end_tokens: Any) -> frozenset[int]:
    """A string is a collection too, but "100" does not mean the tokens 1 and 0."""
    rule = "it must be a collection of token ids, such as [2]"
    is_scalar = not isinstance(end_tokens, Iterable) or getattr(end_tokens, "shape", None) == ()
    if is_scalar or isinstance(end_tokens, str | bytes | bytearray):
        raise TypeError(f"{caller}: end_tokens is {end_tokens!r:.60}; {rule}")
    tokens = [_as_python(caller, "end_tokens", token) for token in end_tokens]
    for token in tokens:
        is_whole_number = isinstance(token, numbers.Real) and token % 1 == 0
        is_digits = isinstance(token, str) and token.strip().isdecimal()
        if not (is_whole_number or is_digits):
            raise TypeError(f"{caller}: end_tokens holds {token!r:.60}; {rule}")
    return frozenset(map(int, tokens))


def check_tokens(what: str, tokens: Any, *, rank: int, context: int, vocabulary: int) -> NDArray[np.int32]:
    """A copy of one sequence, or with rank 2 of several. Only those may be traced, which hides their values."""
    form = "[sequences, length]" if rank == 2 else "a list of tokens"
    try:
        array: Any = tokens if rank == 2 and isinstance(tokens, jax.core.Tracer) else np.asarray(tokens)
    except ValueError:
        raise ValueError(f"{what} has rows of different lengths; it must be {form}") from None
    if array.size == 0:
        raise ValueError(f"{what} is empty; it needs at least one token")
    if array.dtype.kind not in "iu":
        raise TypeError(f"{what} holds {array.dtype.name}; it must hold integers, the tokenizer's ids")
    if array.ndim != rank:
        raise ValueError(f"{what} has shape {array.shape}; it must be {form}")
    if array.shape[-1] > context:
        raise ValueError(f"{what} has {array.shape[-1]} tokens, but the model's context is {context}")
    if isinstance(array, np.ndarray) and (outside := array[(array < 0) | (array >= vocabulary)]).size:
        raise ValueError(f"{what} holds {outside[0]}, but the model's tokens are 0 to {vocabulary - 1}")
    return array.astype(np.int32)


def _as_python(caller: str, name: str, value: Any) -> Any:
    """A scalar of NumPy or JAX as Python's own number; anything else as it is."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{caller}: {name} is traced; call {caller} outside jit")
    is_scalar = isinstance(value, jax.Array | np.ndarray | np.generic) and value.shape == ()
    return value.item() if is_scalar and not jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key) else value
