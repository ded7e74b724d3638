"""Checks on the settings of a generation."""

import numbers
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np


class Settings(NamedTuple):
    max_new_tokens: int
    temperature: float
    top_p: float
    seed: int

    @property
    def ignores_top_p(self) -> bool:
        return self.temperature == 0 and self.top_p < 1


def check_settings(max_new_tokens: Any, temperature: Any, top_p: Any, seed: Any) -> Settings:
    """Each may be a number of Python, NumPy or JAX."""
    return Settings(
        max_new_tokens=_number("max_new_tokens", max_new_tokens, int, lambda n: n >= 0, "an integer from 0"),
        temperature=_number(
            "temperature", temperature, float, lambda t: t == 0 or 1e-30 <= t <= 1e30, "0, or from 1e-30 to 1e30"
        ),
        top_p=_number("top_p", top_p, float, lambda p: 0 < p <= 1, "above 0 and at most 1"),
        seed=_number("seed", seed, int, lambda n: 0 <= n < 2**32, "an integer from 0 to 2**32 - 1"),
    )


def check_end_tokens(end_tokens: Any) -> set[int]:
    """A string is a collection too, but "100" does not mean the tokens 1 and 0."""
    rule = "it must be a collection of token ids, such as [2]"
    is_scalar = not isinstance(end_tokens, Iterable) or getattr(end_tokens, "shape", None) == ()
    if is_scalar or isinstance(end_tokens, str | bytes | bytearray):
        raise TypeError(f"generate: end_tokens is {end_tokens!r:.60}; {rule}")
    tokens = [_as_python("end_tokens", token) for token in end_tokens]
    for token in tokens:
        if not isinstance(token, numbers.Real) or token % 1 != 0:
            raise TypeError(f"generate: end_tokens holds {token!r:.60}; {rule}")
    return set(map(int, tokens))


def _number(name: str, value: Any, kind: type, fits: Callable[[Any], bool], rule: str) -> Any:
    number = _as_python(name, value)
    if not isinstance(number, numbers.Integral if kind is int else numbers.Real):
        wanted = "one integer" if kind is int else "one number"
        raise ValueError(f"generate: {name} is {number!r:.60}; it must be {wanted}")
    if not fits(number):
        raise ValueError(f"generate: {name} is {number!r:.60}; it must be {rule}")
    return kind(number)


def _as_python(name: str, value: Any) -> Any:
    """A scalar of NumPy or JAX as Python's own number; anything else as it is."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"generate: {name} is traced; call generate outside jit")
    is_scalar = isinstance(value, jax.Array | np.ndarray | np.generic) and value.shape == ()
    return value.item() if is_scalar and not jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key) else value
