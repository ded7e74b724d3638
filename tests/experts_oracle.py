"""Random stacks of experts, and the float64 arithmetic of routing, of the GLUs and of `expert_matmul`."""

import dataclasses
import functools

import jax
import numpy as np
import oracle

import jax_nvfp4
from jax_nvfp4._weight.convert import from_dense

FORMATS = [*oracle.FORMATS, "f32"]
GLUS = ["silu", "gelu", "clamped_silu"]
BATCHES = (1, 2, 8, 33, 64, 300, 700)
MOST_TOKENS = 2048
_DISTINCT = 6  # a larger stack draws its experts from so many, and tells them apart by their scales


def random_weight(format, k, n, seed=0):
    """`oracle.random_weight`, and also "f32" and "smoothed": NVFP4 with a scale per output and a `pre_quant_scale`."""
    rng = np.random.default_rng(seed)
    if format == "f32":
        rows = rng.normal(size=(n, k)).astype("f4")
        return from_dense(rows), rows.T.astype("f8")
    if format == "smoothed":
        codes, scales = oracle.random_nvfp4(rng, n, k)
        scale, factors = rng.uniform(1e-3, 3e-3, n).astype("f4"), rng.uniform(0.5, 2, k).astype("f4")
        dense = oracle.nvfp4_values(codes, scales).T * scale * factors[:, None]
        return jax_nvfp4.from_nvfp4(codes, scales, scale, pre_quant_scale=factors), dense
    return oracle.random_weight(format, k, n, seed)


@dataclasses.dataclass
class Stack:
    w: jax_nvfp4.QuantizedWeight
    matrices: tuple
    drawn: np.ndarray
    factors: np.ndarray

    def dense(self, expert):
        return self.matrices[self.drawn[expert]] * self.factors[expert]

    def exact(self, x, ids, gates=None, bias=None, glu=None, residual=0):
        """`expert_matmul`."""
        x = np.asarray(x).astype("f8")
        x = np.broadcast_to(x[..., None, :], (*ids.shape, x.shape[-1])) if x.ndim == ids.ndim else x
        sums = np.full((*ids.shape, self.w.shape[-1]), np.nan)
        for expert in np.unique(ids[(ids >= 0) & (ids < len(self.drawn))]):
            sums[ids == expert] = x[ids == expert] @ self.dense(expert) + (0 if bias is None else wide(bias[expert]))
        return finished(sums, ids, gates, glu, residual)


@functools.lru_cache(maxsize=4)
def random_stack(format, experts, k, n):
    """Its outputs are about four times as large as its inputs, so that some pass the clamp of a GLU."""
    rng = np.random.default_rng(0)
    weights, matrices = zip(
        *(random_weight(format, k, n, seed) for seed in range(min(experts, _DISTINCT))), strict=True
    )
    drawn = np.arange(experts) if experts <= _DISTINCT else rng.integers(0, _DISTINCT, experts)
    factors = (rng.uniform(3, 5, experts) / np.sqrt(k * np.mean(matrices[0] ** 2))).astype("f4")
    w = jax.tree.map(lambda *leaves: np.stack(leaves)[drawn], *weights)
    w = dataclasses.replace(w, _scale=(w._scale.T * factors).T)
    return Stack(jax.device_put(w), matrices, drawn, factors)


def wide(array):
    return np.asarray(array).astype("f8")


def _sigmoid(x):
    return 0.5 + 0.5 * np.tanh(x / 2)


def gated(glu, sums):
    if glu is None:
        return sums
    gate, up = sums[..., 0::2], sums[..., 1::2]
    if glu == "clamped_silu":
        gate = np.minimum(gate, 7)
        return gate * _sigmoid(1.702 * gate) * (up.clip(-7, 7) + 1)
    return gate * _sigmoid(gate if glu == "silu" else np.sqrt(8 / np.pi) * (gate + 0.044715 * gate**3)) * up


def finished(sums, ids, gates=None, glu=None, residual=0):
    """What `expert_matmul` makes of its slots' sums."""
    out = gated(glu, wide(sums)) * (1 if gates is None else wide(gates)[..., None])
    out = np.where(ids[..., None] < 0, 0, out)
    return (out if gates is None else out.sum(axis=-2)) + wide(residual)


def route(logits, k, normalize=True):
    logits = wide(logits)
    ids = np.lexsort((np.where(np.isnan(logits), 0, -logits), ~np.isnan(logits)), axis=-1)[..., :k]
    chosen = np.take_along_axis(logits, ids, axis=-1)
    with np.errstate(invalid="ignore"):
        terms = np.exp((chosen if normalize else logits) - chosen[..., :1])
        return ids, np.exp(chosen - chosen[..., :1]) / terms.sum(axis=-1, keepdims=True)


def random_ids(tokens, k, experts, skew=0):
    """A token's are distinct. With `skew`, the first experts get most of the rows, and the last none."""
    scores = np.random.default_rng(2).gumbel(size=(tokens, experts)) - skew * np.log1p(np.arange(experts))
    return np.argsort(-scores, axis=-1)[:, :k].astype("i4")


def assert_invariant(function, *by_token):
    """`function` of some of the tokens must give the bits that they have among all `MOST_TOKENS`."""
    whole = [oracle.bits(result) for result in jax.tree.leaves(function(*by_token))]
    batches = [slice(count + 1, 2 * count + 1) for count in BATCHES] + [slice(i, i + 1) for i in (0, 1000, 2047)]
    for some in batches:
        for got, want in zip(jax.tree.leaves(function(*(array[some] for array in by_token))), whole, strict=True):
            np.testing.assert_array_equal(oracle.bits(got), want[some], err_msg=f"tokens {some.start} to {some.stop}")


def difference(function, point, step, size=1e-6):
    """A float64 function's derivative along a step, which may leave out some of its arguments."""

    def at(t):
        return function(**{name: wide(array) + t * wide(step.get(name, 0)) for name, array in point.items()})

    return (at(size) - at(-size)) / (2 * size)


def assert_derivatives(function, exact, point, tolerance):
    """The `jvp` and `vjp` of `function(**point)` against differences of `exact`. Neither may change the result."""
    step = {name: oracle.activations(a.shape, a.dtype, 10 + i) for i, (name, a) in enumerate(point.items())}

    def run(arrays):
        return function(**arrays)

    result = jax.eval_shape(run, point)
    dy = oracle.activations(result.shape, result.dtype, 20)

    @jax.jit  # one program, since XLA may give the reference's sums another order in each
    def derivatives(point):
        out, pull = jax.vjp(run, point)
        return run(point), *jax.jvp(run, [point], [step]), out, *pull(dy)

    plain, forward, tangent, reverse, gradients = jax.device_get(derivatives(point))
    np.testing.assert_array_equal(oracle.bits(forward), oracle.bits(plain))
    np.testing.assert_array_equal(oracle.bits(reverse), oracle.bits(plain))
    assert tangent.dtype == plain.dtype and oracle.relative_error(tangent, difference(exact, point, step)) <= tolerance
    for name, gradient in gradients.items():
        steps = [oracle.activations(gradient.shape, "f8", seed) for seed in range(30, 46)]
        want = np.array([np.vdot(difference(exact, point, {name: one}), wide(dy)) for one in steps])
        got = np.array([np.vdot(wide(gradient), one) for one in steps])
        assert gradient.dtype == point[name].dtype and oracle.relative_error(got, want) <= tolerance, name
