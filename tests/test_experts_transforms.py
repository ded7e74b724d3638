"""A layer of experts under derivatives, `vmap`, `chain` and export."""

import dataclasses
import functools

import experts_oracle
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from experts_oracle import assert_derivatives, random_ids, random_stack, random_weight, wide
from oracle import activations, bits, relative_error

from jax_nvfp4 import chain, expert_matmul, matmul, ragged_dot, rms_norm, route
from jax_nvfp4._weight import synthetic

E, K, N = 4, 48, 10
IDS = np.array([[[0, 3], [3, 3], [1, -1]], [[-1, -1], [3, 1], [0, 3]]], "i4")  # expert 2 has no rows


@pytest.mark.parametrize(
    ("format", "shapes", "glu", "dtype", "tolerance"),
    [
        ("smoothed", {"x": (2, 3, K), "bias": (E, N)}, "clamped_silu", "float32", 1e-4),
        ("f32", {"x": (2, 3, K), "gates": IDS.shape}, "gelu", "float16", 3e-3),
        ("f32", {"x": (2, 3, 2, K), "gates": IDS.shape, "bias": (E, N), "residual": (2, 3, N)}, None, "float32", 1e-4),
    ],
)
def test_jvp_and_vjp(format, shapes, glu, dtype, tolerance, implementation):
    stack = random_stack(format, E, K, N)
    assert_derivatives(
        functools.partial(expert_matmul, w=stack.w, ids=IDS, glu=glu, implementation=implementation),
        functools.partial(stack.exact, ids=IDS, glu=glu),
        {name: activations(shape, dtype, seed) for seed, (name, shape) in enumerate(shapes.items())},
        tolerance,
    )


def test_no_gradient_passes_through_a_negative_id():
    w = random_stack("f32", E, K, N).w
    x, gates, bias = activations((2, 3, 2, K), "f4"), activations(IDS.shape, "f4"), activations((E, N), "f4")

    @jax.jit
    def gradients(x, gates, bias, dy):
        return jax.vjp(lambda x, gates, bias: expert_matmul(x, w, IDS, gates=gates, bias=bias), x, gates, bias)[1](dy)

    # On a GPU, the bias's gradient adds up in any order. Products of eighths make every order exact.
    gates, dy = np.round(8 * gates) / 8, np.round(8 * activations((2, 3, N), "f4")) / 8
    clean = jax.device_get(gradients(x, gates, bias, dy))
    x[IDS < 0] = gates[IDS < 0] = bias[2] = dy[1, 0] = np.nan
    for got, want in zip(gradients(x, gates, bias, dy), clean, strict=True):
        assert np.isfinite(want).all()
        np.testing.assert_array_equal(got, want)
    assert not clean[0][IDS < 0].any() and not clean[1][IDS < 0].any() and not clean[2][2].any()


def test_second_derivatives_and_per_example_gradients():
    stack, x, ids = random_stack("f32", E, K, N), activations((3, K), "f4"), random_ids(3, 2, E)

    def loss(x, ids):
        return (expert_matmul(x, stack.w, ids) ** 3).sum() / 6

    def derivatives(x, ids):
        return jax.grad(loss)(x, ids), jax.hessian(loss)(x, ids), jax.jacrev(jax.grad(loss))(x, ids)

    gradients, *hessians = jax.jit(jax.vmap(derivatives))(x, ids)
    dense, y = np.stack([stack.dense(expert) for expert in range(E)])[ids], stack.exact(x, ids)
    assert relative_error(gradients, np.einsum("bsn,bsin->bi", y**2 / 2, dense)) <= 1e-4
    for hessian in hessians:
        assert relative_error(hessian, np.einsum("bsin,bsn,bsjn->bij", dense, y, dense)) <= 1e-4


def test_linear_transpose():
    stack, ids = random_stack("f32", E, K, N), IDS[0]
    point = {"x": activations((3, K), "f4"), "bias": activations((E, N), "f4"), "residual": activations((3, N), "f4")}
    gates, dy = activations(ids.shape, "f4"), activations((3, N), "f4", 2)
    transposed = jax.linear_transpose(lambda point: expert_matmul(w=stack.w, ids=ids, gates=gates, **point), point)
    for name, got in jax.jit(transposed)(dy)[0].items():
        alone = {other: array * (other == name) for other, array in point.items()}
        want = np.vdot(stack.exact(ids=ids, gates=gates, **alone), dy)
        np.testing.assert_allclose(np.vdot(wide(got), point[name]), want, rtol=1e-4)
    with pytest.raises(TypeError, match=r"no transpose through a GLU or in gates; use jax\.vjp"):
        jax.linear_transpose(lambda gates: expert_matmul(point["x"], stack.w, ids, gates=gates), gates)(dy)


@pytest.mark.parametrize("leaf", ["_scale", "_pre_quant_scale"])
def test_differentiating_a_stack_raises(leaf):
    w = random_stack("smoothed", E, K, N).w

    def loss(value):
        return expert_matmul(jnp.ones(K), dataclasses.replace(w, **{leaf: value}), [1]).sum()

    with pytest.raises(TypeError, match="expert_matmul: a quantized weight has no derivative"):
        jax.eval_shape(jax.grad(loss), getattr(w, leaf))


def test_the_reference_and_its_gradient_hold_neither_the_stack_nor_a_matrix_for_each_token():
    experts, k, n, tokens, top_k = 256, 512, 512, 64, 4
    w = jax.eval_shape(lambda w: synthetic.shuffled(w, (experts, k, n)), random_weight("bf16", 128, 64)[0])
    x, ids, gates = map(jax.ShapeDtypeStruct, [(tokens, k), (tokens, top_k), (tokens, top_k)], ["f4", "i4", "f4"])

    def loss(x, gates, w, ids):
        return expert_matmul(x, w, ids, gates=gates, glu="silu", implementation="xla").sum()

    with jax.default_device(jax.devices("cpu")[0]):
        compiled = jax.jit(jax.value_and_grad(loss, (0, 1))).lower(x, gates, w, ids).compile()
    assert compiled.memory_analysis().temp_size_in_bytes <= 8 * 4 * (k * n + tokens * top_k * n) < w.nbytes / 8


def test_vmap_over_tokens_over_ids_alone_and_over_layers(implementation):
    stack, x = random_stack("f32", E, K, N), activations((2, 3, K), "f4")
    layers = jax.tree.map(lambda *leaves: np.stack(leaves), stack.w, synthetic.rescaled(stack.w, np.float32(2)))
    product = functools.partial(expert_matmul, implementation=implementation)

    @jax.jit
    def mapped(x, w, layers, ids):
        return (
            jax.vmap(product, (1, None, 1), 1)(x, w, ids),
            jax.vmap(product, (None, None, 0))(x[0], w, ids),
            jax.vmap(product, (None, 0, None))(x, layers, ids),
        )

    want = stack.exact(x, IDS)
    expected = want, stack.exact(x[[0, 0]], IDS), np.stack([want, 2 * want])
    for got, want in zip(mapped(x, stack.w, layers, IDS), expected, strict=True):
        assert relative_error(got, want) <= 5e-5


def mlp(x, gain, router, up, down, implementation=None, k=2, dtype="float32"):
    options = {"implementation": implementation}
    h = rms_norm(x, gain, out_dtype=dtype, **options)
    ids, gates = route(matmul(h, router, out_dtype="f4", **options), k, **options)
    hidden = expert_matmul(h, up, ids, glu="silu", **options)
    return expert_matmul(hidden, down, ids, gates=gates, residual=x, **options)


class SmallMlp:
    def __init__(self):
        self.up, self.down = random_stack("f32", E, K, 16), random_stack("f32", E, 8, K)
        (router, self.router), self.gain = random_weight("f32", K, E), activations(K, "f4") / 8
        self.weights = self.gain, router, self.up.w, self.down.w

    def exact(self, x):
        h = oracle.rms_norm(x, self.gain)
        ids, gates = experts_oracle.route(h @ self.router, 2)
        return self.down.exact(self.up.exact(h, ids, glu="silu"), ids, gates, residual=x)


def test_a_layer_is_one_chain_and_differentiable():
    small, x = SmallMlp(), activations((5, K), "f4")
    for function in (chain(mlp), jax.vmap(chain(mlp), (0, None, None, None, None))):
        [call] = jax.make_jaxpr(function)(x, *small.weights).eqns
        assert call.primitive.name == "jax_nvfp4_chain" and len(call.params["body"].eqns) == 5
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        assert_derivatives(lambda x: jax.checkpoint(chain(mlp))(x, *small.weights), small.exact, {"x": x}, 1e-4)


def test_a_layer_is_one_custom_call():
    assert oracle.cuda_calls(chain(mlp), activations((5, K), "f4"), *SmallMlp().weights) == ["chain"]


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 12, 300])
@pytest.mark.parametrize(("router_format", "dtype"), [("bf16", "bfloat16"), ("f32", "float32")])
def test_a_chain_changes_no_result(router_format, dtype, tokens):
    up, down = random_stack("nvfp4", 32, 1024, 1024).w, random_stack("nvfp4", 32, 512, 1024).w
    weights = activations(1024) / 32, random_weight(router_format, 1024, 32)[0], up, down
    layer = functools.partial(mlp, implementation="cuda", k=4, dtype=dtype)

    def two_layers(x, weights):
        return layer(layer(x, *weights), *weights)

    apart, chained = jax.jit(two_layers), jax.jit(chain(two_layers))
    for seed in range(20):  # a race would not show every time, nor would stale scratch with the same routing
        x = activations((tokens, 1024), "f4", seed)
        want = np.asarray(apart(x, weights))
        assert np.isfinite(want).all()
        np.testing.assert_array_equal(bits(chained(x, weights)), bits(want))


def test_export_with_a_symbolic_batch(implementation):
    small, sizes = SmallMlp(), np.array([1, 0, 2, 66], "i4")

    def function(x, weights, sizes):
        def grouped(x):
            return ragged_dot(x, weights[2], sizes, implementation=implementation)

        y, pull = jax.vjp(grouped, x)
        return chain(mlp)(x, *weights, implementation), y, *pull(y)

    names = ("expert_matmul", "chain")
    allowed = [jax.export.DisabledSafetyCheck.custom_call(f"jax_nvfp4_{name}") for name in names]
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"b, {K}"), jnp.float32)
    exported = jax.export.export(jax.jit(function), disabled_checks=allowed)(x, small.weights, sizes)
    x = activations((70, K), "f4")
    dense = np.stack([*map(small.up.dense, np.repeat(range(E), sizes)), np.zeros((K, 16))])
    y = np.einsum("bk,bkn->bn", x, dense)
    expected = small.exact(x), y, np.einsum("bn,bkn->bk", y, dense)
    for got, want in zip(exported.call(x, small.weights, sizes), expected, strict=True):
        assert relative_error(got, want) <= 1e-4
