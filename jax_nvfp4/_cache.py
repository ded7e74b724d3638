"""`PagedKVCache`: one layer's keys and values, in pages. Pickles name the class by this module."""

import dataclasses
import operator

import jax
import jax.export
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jax_nvfp4._base import checks, meshes

_DTYPES = (jnp.float8_e4m3fn, jnp.bfloat16, jnp.float16)
NARROW_DTYPES = (jnp.float8_e4m3fn, jnp.float16)
"""Those whose range is too small for a gradient."""


def _check_shape(what: str, shape: tuple[int, ...]) -> None:
    pages, page_size, kv_heads, head_dim = shape
    for name, size, fits, rule in (
        ("pages", pages, pages >= 1, "at least 1"),
        ("page_size", page_size, page_size >= 16 and page_size & (page_size - 1) == 0, "a power of two from 16"),
        ("kv_heads", kv_heads, kv_heads >= 1, "at least 1"),
        ("head_dim", head_dim, head_dim in (64, 128, 256, 512), "64, 128, 256 or 512"),
        ("pages * page_size", pages * page_size, pages * page_size < 2**31, "less than 2**31"),
    ):
        if not fits:
            raise ValueError(f"{what} {name} is {size}; it must be {rule}")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class PagedKVCache:
    """One layer's keys and values, which `fused_qkv` writes and `paged_attention` reads.

    `k` and `v` are `[pages, page_size, kv_heads, head_dim]`, and hold the real values over the float32 scalars
    `k_scale` and `v_scale`. It is a pytree: donate it to a jitted step, or carry it through a loop, and it is updated
    in place.
    """

    k: jax.Array
    v: jax.Array
    k_scale: jax.Array
    v_scale: jax.Array

    @classmethod
    def create(
        cls,
        pages: int,
        page_size: int,
        kv_heads: int,
        head_dim: int,
        dtype: DTypeLike = jnp.float8_e4m3fn,
        k_scale: ArrayLike = 1.0,
        v_scale: ArrayLike = 1.0,
        *,
        sharding: NamedSharding | PartitionSpec | None = None,
    ) -> "PagedKVCache":
        """A cache of zeros. `page_size` is a power of two from 16, and `dtype` E4M3, bfloat16 or float16.

        `sharding` places `k` and `v`: `P(None, None, "tp")` splits the KV heads.
        """
        caller = "PagedKVCache.create:"
        try:
            shape = tuple(map(operator.index, (pages, page_size, kv_heads, head_dim)))
        except TypeError:
            raise TypeError(
                f"{caller} the sizes are {(pages, page_size, kv_heads, head_dim)}; they must be integers"
            ) from None
        _check_shape(caller, shape)
        dtype = checks.dtype(f"{caller} dtype", dtype, _DTYPES)
        # Each leaf has a buffer of its own, since donating one twice is an error.
        scales = [
            jnp.copy(checks.scale(f"{caller} {name}", value))
            for name, value in (("k_scale", k_scale), ("v_scale", v_scale))
        ]
        if sharding is None:
            return cls(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype), *scales)
        sharding = meshes.named_sharding(f"{caller} sharding", sharding)
        names = ("pages", "page_size", "kv_heads", "head_dim")
        for name, size, split in zip(names, shape, meshes.entries(sharding.spec, 4), strict=False):
            meshes.check_split(f"{caller} {name}", size, meshes.count(sharding.mesh, split))
        k, v = (meshes.place(jnp.zeros(shape, dtype, device=sharding), sharding) for _ in range(2))
        return cls(k, v, *(meshes.place(scale, sharding.update(spec=PartitionSpec())) for scale in scales))


jax.export.register_pytree_node_serialization(
    PagedKVCache,
    serialized_name="jax_nvfp4.PagedKVCache",
    serialize_auxdata=lambda _: b"",
    deserialize_auxdata=lambda _: (),
    from_children=lambda _, children: PagedKVCache(*children),
)


def check_leaves(caller: str, cache: PagedKVCache) -> None:
    """Checks the shapes and dtypes of a cache, abstract or not."""
    k, v = cache.k, cache.v
    checks.dtype(f"{caller}: cache.k", k.dtype, _DTYPES)
    if k.ndim != 4 or (v.shape, v.dtype) != (k.shape, k.dtype):
        raise ValueError(
            f"{caller}: cache.k is {k.dtype.name}{list(k.shape)} and cache.v is {v.dtype.name}{list(v.shape)}; "
            "they must be alike, and [pages, page_size, kv_heads, head_dim]"
        )
    _check_shape(f"{caller}: the cache's", k.shape)
    for name, scale in (("k_scale", cache.k_scale), ("v_scale", cache.v_scale)):
        checks.floats(f"{caller}: cache.{name}", scale, (), "a scalar", [jnp.float32])


def operand(caller: str, cache: object) -> PagedKVCache:
    """An argument that must be a cache, with JAX arrays as its leaves."""
    if not isinstance(cache, PagedKVCache):
        raise TypeError(f"{caller}: cache is a {type(cache).__name__}; make one with PagedKVCache.create")
    converted = PagedKVCache(
        k=checks.operand(f"{caller}: cache.k", cache.k),
        v=checks.operand(f"{caller}: cache.v", cache.v),
        k_scale=checks.scale(f"{caller}: cache.k_scale", cache.k_scale),
        v_scale=checks.scale(f"{caller}: cache.v_scale", cache.v_scale),
    )
    check_leaves(caller, converted)
    return converted


def head_axes(caller: str, cache: PagedKVCache) -> meshes.Axes:
    """The axes of an explicit mesh that split a cache's KV heads."""
    heads = meshes.axes(cache.k)[2]
    if not meshes.axes(cache.k) == meshes.axes(cache.v) == [(), (), heads, ()]:
        raise ValueError(
            f"{caller}: cache.k is {jax.typeof(cache.k)} and cache.v is {jax.typeof(cache.v)}; they must be split "
            "alike, and by KV head only. To give each device pages of its own, call this inside jax.shard_map"
        )
    return heads


def placed(cache: PagedKVCache, heads: meshes.Axes) -> meshes.Placed:
    """`cache` as an operand of `meshes.per_shard`, split by KV head."""
    pages, scalar = meshes.spec((), (), heads), meshes.spec()
    return meshes.Placed(cache, jax.tree.unflatten(jax.tree.structure(cache), [pages, pages, scalar, scalar]), True)
