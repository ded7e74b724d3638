"""The Linen layers, against float64 products and against Flax's own layers."""

import flax
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from flax import linen as nn
from oracle import activations, relative_error

import jax_nvfp4
from jax_nvfp4.linen import Dense, apply, quantize_params

K = 32
KEY = jax.random.key(0)
X = activations((2, 3, K), "float32")


def on_grid(model, *args, dtype="float32"):
    """Variables that NVFP4 holds along any axis, to float32 rounding: so the dense model is the reference."""
    rng = np.random.default_rng(0)
    shapes = jax.eval_shape(model.init, KEY, *args)
    return jax.tree.map(lambda leaf: rng.choice([-0.25, 0.25], leaf.shape).astype(dtype), shapes)


class Compact(nn.Module):
    body: object

    @nn.compact
    def __call__(self, x, **kwargs):
        return self.body(x, **kwargs)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + nn.Dense(K, use_bias=False)(x), None


def scanned(x):
    return nn.scan(nn.remat(Block), variable_axes={"params": 0}, split_rngs={"params": True}, length=3)()(x, None)[0]


def test_dense_takes_a_loaded_weight_from_either_collection():
    w, values = oracle.random_weight("nvfp4", K, 5)
    bias = activations(5, "float32")
    for variables in ({"params": {"kernel": w, "bias": bias}}, {"params": {"bias": bias}, "quantized": {"kernel": w}}):
        assert relative_error(jax.jit(Dense(5).apply)(variables, X), X @ values + bias) < 5e-5
    assert jax.eval_shape(Dense(5).apply, variables, X.astype("bfloat16")).dtype == jnp.bfloat16
    with pytest.raises(ValueError, match=r"the kernel has shape \(32, 5\), but the layer needs \(32, 6\)"):
        Dense(6, use_bias=False).apply(variables, X)
    with pytest.raises(TypeError, match="the kernel is a ndarray, not a QuantizedWeight"):
        Dense(5, use_bias=False).apply({"params": {"kernel": values}}, X)


def test_dense_starts_and_converts_as_flaxs_own():
    variables = Dense(K).init(KEY, X)
    assert list(variables["params"]) == ["bias"]
    converted, _ = quantize_params(nn.Dense(K), nn.Dense(K).init(KEY, X), X)
    jax.tree.map(np.testing.assert_array_equal, variables, converted)


@pytest.mark.parametrize(
    "body",
    [
        lambda x: nn.Dense(K, kernel_init=nn.with_partitioning(nn.initializers.ones, ("a", "b")))(inputs=x),
        lambda x: nn.DenseGeneral((4, 8), axis=(-1, 0))(x.reshape(4, 6, 8)),
        lambda x: nn.Einsum((4, K, 8))(x, "...d,ndh->h...n"),
        lambda x: nn.MultiHeadDotProductAttention(4)(x),
        lambda x: nn.jit(nn.Dense)(K)(x),
        scanned,
    ],
    ids=["Dense", "DenseGeneral", "Einsum", "attention", "jit", "scan"],
)
def test_an_unchanged_model_runs_on_the_quantized_tree(body):
    model = Compact(body)
    variables = flax.core.freeze(on_grid(model, X))
    with jax.default_matmul_precision("highest"):
        want = jax.jit(model.apply)(variables, X)
        quantized, left = quantize_params(model, variables, X)
        got = jax.jit(apply, static_argnums=0)(model, quantized, X)
    assert left == {} and "kernel" not in str(jax.tree.structure(quantized["params"]))
    assert got.dtype == want.dtype and relative_error(got, np.asarray(want, "f8")) < 1e-5


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_types_follow_a_cast_tree(dtype):
    model, x = Compact(scanned), X.astype(dtype)
    quantized, _ = quantize_params(model, on_grid(model, X, dtype=dtype), x)
    assert jax.eval_shape(lambda v: apply(model, v, x), quantized).dtype == dtype


def test_the_report_says_what_was_left_and_why():
    class Doubled(nn.Dense):
        def __call__(self, x):
            return 2 * super().__call__(x)

    def body(x, train=False):
        both = nn.Einsum((K, K), use_bias=False, name="both")
        x = both(both(x, "btd,df->btf"), "btf,df->btd")
        x = nn.Dropout(0.5, deterministic=not train)(nn.Dense(K, name="good")(x))
        x = nn.DenseGeneral(K, batch_dims=(0,), name="batched")(Doubled(K, name="doubled")(x))
        return nn.Dense(K, name="ragged")(nn.Conv(24, (1,), name="conv")(nn.Dense(K, name="head")(x)))

    model = Compact(body)
    variables = on_grid(model, X)
    more = {"train": True, "rngs": {"dropout": KEY}}
    quantized, left = quantize_params(model, variables, X, filter=lambda path, _: "head" not in path, apply_kwargs=more)
    assert left == {
        "both": "its calls sum over different axes of its kernel",
        "doubled": "Doubled has its own __call__",
        "batched": "it has batch_dims, so it is not one matrix product",
        "head": "the filter did not choose it",
        "conv/kernel": "no Dense, DenseGeneral or Einsum used it in the traced call",
        "ragged": "it has 24 inputs, and 'nvfp4' needs a multiple of 16",
    }
    assert list(quantized["quantized"]) == ["good"] and "kernel" in variables["params"]["good"]
    again, _ = quantize_params(model, quantized, X, format="bf16")
    formats = {name: layer["kernel"].format for name, layer in again["quantized"].items()}
    assert formats == {"good": "nvfp4", "head": "bf16", "ragged": "bf16"}


def test_errors():
    model = Compact(lambda x: nn.WeightNorm(nn.Dense(K))(x))
    with pytest.raises(ValueError, match="leave that layer out with filter"):
        quantize_params(model, on_grid(model, X), X)
    model = Compact(lambda x: nn.Dense(K, name="up")(x))
    variables = on_grid(model, X)
    with pytest.raises(ValueError, match=r"keys \['up'\]; pass \{'params': params\}"):
        quantize_params(model, variables["params"], X)
    with pytest.raises(TypeError, match=r"model is a dict; it must be a flax\.linen\.Module"):
        quantize_params(variables, X)
    with pytest.raises(ValueError, match="Dense up: 'params' has no bias"):
        apply(model, {"quantized": {"up": {"kernel": jax_nvfp4.quantize(X[0, :1].T * X[0, 0])}}}, X)
    variables["params"]["up"]["kernel"][3, 4] = np.inf
    with pytest.raises(ValueError, match=r"up/kernel: .* infinite at \[3, 4\]"):
        quantize_params(model, variables, X)


def test_gradients_of_the_remaining_parameters_match_the_dense_models():
    model = Compact(lambda x: scanned(nn.Dense(K, name="first")(x)))
    variables = on_grid(model, X)
    quantized, _ = quantize_params(model, variables, X)
    with jax.default_matmul_precision("highest"):
        want = jax.jit(jax.grad(lambda params: model.apply({"params": params}, X).sum()))(variables["params"])
    got = jax.jit(jax.grad(lambda params: apply(model, {**quantized, "params": params}, X).sum()))(quantized["params"])
    assert len(jax.tree.leaves(got)) == 1
    assert relative_error(got["first"]["bias"], np.asarray(want["first"]["bias"], "f8")) < 1e-5
