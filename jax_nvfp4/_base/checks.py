"""Checks on arguments. Shapes and dtypes are always known; values only outside a trace."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Array = jax.Array | np.ndarray
FLOATS = (jnp.bfloat16, jnp.float16, jnp.float32)
E4M3_OR_BYTES = (jnp.float8_e4m3fn, jnp.uint8)


def one_of(options: Sequence[str]) -> str:
    return options[0] if len(options) == 1 else f"{', '.join(options[:-1])} or {options[-1]}"


def choice(what: str, value: object, options: Sequence[str]) -> None:
    if value not in options:
        raise ValueError(f"{what} is {value!r}; it must be {one_of([*map(repr, options)])}")


def is_traced(*trees: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def is_inside_jit() -> bool:
    """There, even a sum of constants is traced."""
    return is_traced(jnp.add(0, 0))


def _converted(what: str, convert: Callable[[Any], Any], value: Any) -> Any:
    try:
        result = convert(value)
    except (TypeError, ValueError) as error:
        raise _not_an_array(what, value) from error
    if result.dtype == object:
        raise _not_an_array(what, value)
    return result


def _not_an_array(what: str, value: Any) -> TypeError:
    found = "None" if value is None else f"a {type(value).__name__}"
    if isinstance(value, np.ndarray):
        found += f" of {value.dtype}"
    return TypeError(f"{what} is {found}; it must be a rectangular array of numbers")


def operand(what: str, value: Any) -> jax.Array:
    """`value` as a JAX array. `what` is the caller and the argument: "matmul: x"."""
    return _converted(what, jnp.asarray, value)


def operands(caller: str, **values: Any) -> dict[str, jax.Array]:
    """The same for each of the optional arguments that was given."""
    return {name: operand(f"{caller}: {name}", value) for name, value in values.items() if value is not None}


def array(what: str, value: Any) -> Array:
    """`value` as an array. Host data stays on the host, where checking it compiles nothing."""
    if isinstance(value, jax.Array):
        return value
    return operand(what, value) if is_traced(value) else _converted(what, np.asarray, value)


def canonical(what: str, value: Any) -> Array:
    """`array(what, value)` in the dtype that JAX would give it: float64 narrows unless x64 is on."""
    data = array(what, value)
    return data if isinstance(data, jax.Array) else np.asarray(data, jax.dtypes.canonicalize_dtype(data.dtype))


def dtype(what: str, actual: Any, allowed: Sequence[Any]) -> np.dtype:
    """`actual` as one of the `allowed` dtypes."""
    names = one_of([np.dtype(kind).name for kind in allowed])
    try:
        kind: np.dtype = np.dtype(actual)
    except TypeError:
        raise TypeError(f"{what} is {actual!r}, which is not a dtype; use {names}") from None
    if kind not in map(np.dtype, allowed):
        raise TypeError(f"{what} is {kind.name}; it must be {names}")
    return kind


def matrix(what: str, value: Any, allowed: Sequence[Any], axes: str) -> Array:
    """`value` as a matrix that is not empty, of one of the `allowed` dtypes."""
    result = array(what, value)
    dtype(what, result.dtype, allowed)
    if result.ndim != 2 or 0 in result.shape:
        raise ValueError(f"{what} has shape {result.shape}; it must be a matrix {axes} that is not empty")
    return result


def values(what: str, data: Array, is_bad: Callable[[Any], Any], fault: str, rule: str) -> None:
    """Refuses concrete `data` in which `is_bad` marks an element, and names the first."""
    if isinstance(data, jax.core.Tracer):
        return
    with jax.ensure_compile_time_eval():
        bad = is_bad(data)
        if not bad.any():
            return
    place = np.unravel_index(np.asarray(bad).argmax(), bad.shape)
    where = f" at {[int(i) for i in place]}" if place else ""
    raise ValueError(f"{what} {fault}{where}; {rule}")


def non_finite(data: Array) -> Array:
    return ~(jnp.isfinite(data) if isinstance(data, jax.Array) else np.isfinite(data))


def floats(what: str, value: Any, shape: tuple[int, ...], meaning: str, allowed: Sequence[Any] = FLOATS) -> None:
    """Checks the dtype and shape of an array, abstract or not, that may be `None`."""
    if value is not None:
        dtype(what, value.dtype, allowed)
        if value.shape != shape:
            raise ValueError(f"{what} has shape {value.shape}; it must be {shape}, {meaning}")


def indices(what: str, value: Any, allowed: Sequence[Any]) -> Array:
    """`value` as integers. Where host data has to narrow, a bad index does not wrap round to a good one."""
    data = array(what, value)
    if isinstance(data, np.ndarray) and data.dtype == np.int64:
        return np.clip(data, -1, np.iinfo(np.int32).max).astype(np.int32)
    dtype(what, data.dtype, allowed)
    return data


def int32_indices(what: str, value: Any) -> jax.Array:
    """Integers of any type as int32. One that does not fit stays negative, or too large for any array."""
    data = array(what, value)
    if not jnp.issubdtype(data.dtype, jnp.integer):
        raise TypeError(f"{what} is {data.dtype.name}; it must be an integer type, such as int32")
    if not np.can_cast(data.dtype, np.int32):
        lowest = max(-1, jnp.iinfo(data.dtype).min)
        data = data.clip(*np.array([lowest, np.iinfo(np.int32).max], data.dtype))
    return jnp.asarray(data.astype(np.int32))


def real(what: str, value: Any) -> Array:
    """`value` as float32, on the host unless it is traced."""
    data = array(what, value)
    if not (jnp.issubdtype(data.dtype, jnp.floating) or isinstance(value, int)):
        raise TypeError(f"{what} is {data.dtype.name}; it must be a float, such as float32")
    with np.errstate(over="ignore"):
        return (data if isinstance(data, jax.core.Tracer) else np.asarray(data)).astype(np.float32)


def _positive_scalar(what: str, value: Any) -> Array:
    data = real(what, value)
    if data.shape not in ((), (1,)):
        raise ValueError(f"{what} has shape {data.shape}; it must be a scalar")
    if isinstance(data, np.ndarray) and not np.finfo(np.float32).tiny <= data.item() < np.inf:
        raise ValueError(f"{what} is {np.asarray(value).item()}; it must be positive and finite, as a float32")
    return data.reshape(())


def scale(what: str, value: Any) -> jax.Array:
    """`value` as a float32 scalar, which is positive and finite if it is concrete."""
    data = _positive_scalar(what, value)
    unchanged = isinstance(value, jax.Array) and (value.shape, value.dtype) == ((), np.float32)
    return value if unchanged else jnp.asarray(data)


def positive(what: str, value: Any) -> float:
    """The same for a number that becomes part of the program."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{what} is traced; it must be a Python number, so make it a static argument")
    return float(_positive_scalar(what, value))


def factors(what: str, value: Any, size: int, *, scalar: bool = True, zero: bool = False) -> jax.Array:
    """`value` as finite float32 factors: `[size]`, or one for all if `scalar`; none zero unless `zero`."""
    data = real(what, value)
    if scalar and data.shape == (1,) and size != 1:
        data = data.reshape(())
    if data.shape != (size,) and not (scalar and data.shape == ()):
        expected = f"a scalar or ({size},), one per output" if scalar else f"({size},), one per input"
        raise ValueError(f"{what} has shape {data.shape}; it must be {expected}")
    rule = "it must be finite" + ("" if zero else " and not zero")
    values(what, data, non_finite, "is NaN or infinite", rule)
    if not zero:
        values(what, data, lambda x: x == 0, "is zero", rule)
    return jnp.asarray(data, jnp.float32)
