"""The NNX layers, against float64 products and against Flax's own layers."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from flax import nnx
from oracle import activations, relative_error

import jax_nvfp4
import lora
from jax_nvfp4.nnx import Linear, quantize_model

K = 32


def on_grid(key, shape, dtype=jnp.float32):
    """Values that NVFP4 holds along any axis, to float32 rounding: so the dense layer is the reference."""
    return jnp.asarray(np.random.default_rng(np.asarray(jax.random.key_data(key))).choice([-0.25, 0.25], shape), dtype)


def options(seed=0):
    return {"kernel_init": on_grid, "bias_init": on_grid, "rngs": nnx.Rngs(seed)}


def linear(seed=0, k=K, cls=nnx.Linear, **more):
    return cls(k, K, **options(seed), **more)


class Holder(nnx.Module):
    def __init__(self, **attributes):
        for name, value in attributes.items():
            setattr(self, name, nnx.data(value))


def assert_close(got, want, tolerance=1e-5):
    assert got.dtype == want.dtype
    assert relative_error(got, np.asarray(want).astype("f8")) < tolerance


def test_flax_is_imported_on_first_use_and_its_absence_is_explained():
    code = """
import sys, jax_nvfp4
assert not {"flax", "optax", "gguf", "tokenizers"} & set(sys.modules)
sys.modules["flax"] = None
for name in ("nnx", "linen"):
    try:
        getattr(jax_nvfp4, name)
    except ImportError as error:
        print(error)
del sys.modules["flax"]
print(jax_nvfp4.nnx.Linear.__name__, jax_nvfp4.linen.Dense.__name__, hasattr(jax_nvfp4, "other"))
"""
    lines = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.splitlines()
    hint = "needs Flax: pip install flax (the `flax` extra)"
    assert lines == [f"jax_nvfp4.nnx {hint}", f"jax_nvfp4.linen {hint}", "Linear Dense False"]


@pytest.mark.parametrize("jit", [lambda f: f, nnx.jit, jax.jit], ids=["eager", "nnx.jit", "jax.jit"])
def test_linear(jit):
    w, values = oracle.random_weight("nvfp4", K, 5)
    x, bias = activations((2, 3, K)), activations(5, "float32")
    want = x.astype("f8") @ values + bias
    y = jit(lambda layer, x: layer(x))(Linear(w, bias, dtype=jnp.float32), x)
    assert y.dtype == jnp.float32 and relative_error(y, want) < 5e-5


def test_linear_keeps_the_inputs_type_and_hides_its_weight_from_optimizers():
    layer = Linear(oracle.ones(5, K), np.ones(5, "f4"))
    y = layer(jnp.ones(K, jnp.bfloat16))
    assert y.dtype == jnp.bfloat16 and y.tolist() == [K + 1] * 5
    assert list(nnx.state(layer, nnx.Param)) == ["bias"]
    assert "nvfp4" in repr(layer)
    assert oracle.cuda_calls(lambda layer, x: layer(x), layer, activations((2, K)))


def test_linear_takes_a_new_kernel_and_refuses_bad_arguments():
    layer = Linear(oracle.ones(5, K))
    layer.kernel[...] = oracle.ones(5, K, global_scale=2.0)
    assert layer(jnp.ones(K)).tolist() == [2 * K] * 5
    with pytest.raises(ValueError, match=r"a ndarray; it must be a QuantizedWeight of shape \(32, 5\)"):
        layer.kernel[...] = np.ones((K, 5))
    with pytest.raises(TypeError, match="cannot be sliced"):
        layer.kernel[0]
    with pytest.raises(ValueError, match=r"features \(7,\); the layer takes \(32,\)"):
        layer(jnp.ones((2, 7)))
    with pytest.raises(TypeError, match="w is a ndarray, not a QuantizedWeight"):
        Linear(np.ones((K, 5)))
    with pytest.raises(ValueError, match=r"bias has shape \(4,\); it must be \(5,\)"):
        Linear(oracle.ones(5, K), np.ones(4, "f4"))


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (linear, (3, K)),
        (lambda: linear(use_bias=False), (K,)),
        (lambda: linear(cls=nnx.LoRALinear, lora_rank=2, b_initializer=on_grid), (3, K)),
        (lambda: nnx.LoRA(K, 2, K, base_module=linear(), b_initializer=on_grid, rngs=nnx.Rngs(1)), (3, K)),
        (lambda: nnx.LinearGeneral(K, (4, 8), **options()), (3, K)),
        (lambda: nnx.LinearGeneral((4, 8), K, axis=(-1, 0), **options()), (4, 3, 8)),
        (lambda: nnx.Einsum("bd,fd->bf", (K, K), (K,), **options()), (3, K)),
        (lambda: nnx.Einsum("...d,ndh->h...n", (4, K, 8), (8, 4), **options()), (3, 1, K)),
        (lambda: nnx.Einsum("hbn, nhd -> bd", (4, 8, K), **options()), (8, 3, 4)),
        (lambda: nnx.MultiHeadAttention(4, K, decode=False, **options()), (1, 3, K)),
    ],
)
def test_a_quantized_layer_computes_what_the_original_did(make, shape):
    model, x = make(), activations(shape, "float32")
    with jax.default_matmul_precision("highest"):
        want = jax.jit(lambda model: model(x))(model)
        assert quantize_model(model) == {}
        assert_close(jax.jit(lambda model: model(x))(model), want)
    assert "kernel" not in [path[-1] for path, _ in nnx.to_flat_state(nnx.state(model, nnx.Param))]


def test_the_weight_is_that_of_quantize():
    layer = nnx.Linear(K, K, rngs=nnx.Rngs(0))
    want = jax_nvfp4.quantize(layer.kernel[...], method="absmax")
    quantize_model(layer, method="absmax")
    assert type(layer) is Linear and (layer.in_features, layer.out_features) == (K, K)
    jax.tree.map(np.testing.assert_array_equal, layer.kernel[...], want)


@pytest.mark.parametrize("use_bias", [False, True])
@pytest.mark.parametrize("param_dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("more", [{}, {"dtype": jnp.float16}, {"preferred_element_type": jnp.float32}])
def test_types_promote_as_they_did(use_bias, param_dtype, more):
    dense = linear(use_bias=use_bias, param_dtype=param_dtype, **more)
    layer = nnx.clone(dense)
    quantize_model(layer, format="bf16")
    for dtype in ("bfloat16", "float16", "float32", "int32"):
        x = jax.ShapeDtypeStruct((2, K), dtype)
        assert jax.eval_shape(layer, x) == jax.eval_shape(dense, x)


def test_einsum_takes_another_equation_only_along_the_same_axes():
    layer, x = nnx.Einsum("bd,df->bf", (K, K), **options()), activations((3, K), "float32")
    want = (x.astype("f8") @ np.asarray(layer.kernel[...])).T
    quantize_model(layer)
    assert relative_error(layer(x, "td,df->ft"), want) < 1e-5
    with pytest.raises(ValueError, match=r"axes \(1,\), but it was quantized along \(0,\)"):
        layer(x, einsum_str="bf,df->bd")


def test_containers_and_sharing():
    shared, twin = linear(0), linear(1)
    twin.kernel = shared.kernel
    model = Holder(
        a=nnx.List([shared]), b=nnx.Dict(c=linear(2)), d=({"e": [shared], "a": None}, twin), f=nnx.Sequential(linear(3))
    )
    model.b["c"].owner = model
    seen = []
    assert quantize_model(model, lambda path, _: not seen.append(path)) == {}
    assert set(seen) == {("a", 0), ("b", "c"), ("d", 0, "e", 0), ("d", 1), ("f", "layers", 0)}
    assert all(type(layer) is Linear for layer in (model.a[0], model.b["c"], model.d[1], model.f.layers[0]))
    assert model.a[0] is model.d[0]["e"][0] and model.d[1].kernel is model.a[0].kernel
    assert list(model.d[0]) == ["e", "a"] and model.b["c"].owner is model
    assert quantize_model(model) == {}


def test_the_report_says_what_was_left_and_why():
    class Doubled(nnx.Linear):
        def __call__(self, x):
            return 2 * super().__call__(x)

    class Preset(nnx.Linear):
        def __init__(self):
            super().__init__(K, K, **options())

    embed, tied, shared = nnx.Embed(K, K, embedding_init=on_grid, rngs=nnx.Rngs(0)), linear(), linear()
    tied.kernel = embed.embedding
    model = Holder(
        preset=Preset(),
        head=shared,
        body=shared,
        embed=embed,
        tied=tied,
        ragged=linear(k=24),
        doubled=linear(cls=Doubled),
        hooked=linear(dot_general=lambda *args, **kwargs: 0),
        complex=linear(param_dtype=jnp.complex64),
        batched=nnx.LinearGeneral(K, K, batch_axis={0: 2}, **options()),
        experts=nnx.Einsum("ebd,edf->ebf", (2, K, K), **options()),
        summed=nnx.Einsum("bd,df->f", (K, K), **options()),
    )
    assert quantize_model(model, nnx.Not(nnx.PathContains("head"))) == {
        "head": "the filter did not choose it",
        "body": "its kernel is also head.kernel, which stays as it is",
        "embed.embedding": "it belongs to Embed, not to Linear, LinearGeneral or Einsum",
        "tied": "its kernel is also embed.embedding, which stays as it is",
        "ragged": "it has 24 inputs, and 'nvfp4' needs a multiple of 16",
        "doubled": "Doubled defines __call__, which a quantized layer would lose",
        "hooked": "it has a dot_general of its own",
        "complex": "it uses complex64, not bfloat16, float16 or float32",
        "batched": "it has a batch_axis, so it is not one matrix product",
        "experts": "'ebd,edf->ebf' is not one matrix product",
        "summed": "'bd,df->f' is not one matrix product",
    }
    assert [name for name, layer in vars(model).items() if isinstance(layer, Linear)] == ["preset"]


def test_an_error_leaves_the_model_as_it_was():
    model = Holder(good=linear(0), bad=linear(1))
    model.bad.kernel[3, 4] = np.nan
    with pytest.raises(ValueError, match=r"bad.kernel: .* NaN or infinite at \[3, 4\]"):
        quantize_model(model)
    with pytest.raises(ValueError, match="format is 'int4'"):
        quantize_model(model, format="int4")
    with pytest.raises(TypeError, match=r"filter is 'nvfp4'; .* nnx.PathContains"):
        quantize_model(model, "nvfp4")
    with pytest.raises(TypeError, match=r"model is a State; it must be an nnx\.Module"):
        quantize_model(nnx.state(model))
    assert type(model.good) is nnx.Linear and isinstance(model.good.kernel[...], jax.Array)


def test_it_works_on_the_argument_of_nnx_jit():
    model, x = nnx.Sequential(linear()), activations((2, K), "float32")
    want = x.astype("f8") @ np.asarray(model.layers[0].kernel[...]) + np.asarray(model.layers[0].bias[...])

    @nnx.jit
    def convert(model):
        quantize_model(model)

    with pytest.raises(ValueError, match=r"one layer, inside a transform; wrap it in nnx\.Sequential"):
        convert(model.layers[0])
    convert(model)
    assert type(model.layers[0]) is Linear and relative_error(model(x), want) < 1e-5


def test_stacked_layers_scan():
    layers = nnx.vmap(lambda key: nnx.Linear(K, K, rngs=nnx.Rngs(key)))(jax.random.split(jax.random.key(0), 3))
    layers.kernel[...] = kernels = on_grid(jax.random.key(1), (3, K, K)) * jnp.array([1, 1e-4, 1e4])[:, None, None]
    layers.bias[...] = biases = on_grid(jax.random.key(2), (3, K)) / 1e4
    want = x = activations((2, K), "float32")
    for kernel, bias in zip(np.asarray(kernels, "f8"), np.asarray(biases), strict=True):
        want = want @ kernel + bias
    assert quantize_model(layers) == {}
    run = nnx.jit(nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry))
    assert relative_error(run(x, layers), want) < 1e-5
    assert relative_error(run(x, Linear(layers.kernel[...], layers.bias)), want) < 1e-5
    with pytest.raises(ValueError, match="stack of weights"):
        layers(x)


def test_an_abstract_model_gets_the_structure_of_a_real_one():
    abstract, real = nnx.eval_shape(lambda: nnx.Linear(K, K, rngs=nnx.Rngs(0))), linear()
    quantize_model(abstract)
    quantize_model(real)
    assert abstract.kernel[...].shape == (K, K)
    nnx.update(abstract, nnx.state(real))
    np.testing.assert_array_equal(abstract(jnp.ones(K)), real(jnp.ones(K)))


def test_an_update_with_dense_kernels_is_refused_and_the_offered_one_works():
    quantized, policy, x = nnx.Sequential(linear(0)), nnx.Sequential(linear(1)), activations((3, K), "float32")
    quantize_model(quantized)
    for state in (nnx.state(policy), nnx.to_pure_dict(nnx.state(policy))):
        with pytest.raises(TypeError, match=r"dense array of shape \(32, 32\).*nnx.clone.*quantize_model"):
            nnx.update(quantized, state)
    fresh = nnx.clone(policy)
    quantize_model(fresh)
    nnx.update(quantized, nnx.state(fresh))
    with jax.default_matmul_precision("highest"):
        assert_close(quantized(x), policy(x))
    assert isinstance(policy.layers[0].kernel[...], jax.Array)


def test_sharded_kernels_become_weights_that_are_split_alike():
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "tp", axis_types=(jax.sharding.AxisType.Explicit,))
    up, down = nnx.LinearGeneral(K, (2, 16), **options(0)), nnx.Einsum("bnh,nhd->bd", (2, 16, K), **options(1))
    model, x = nnx.Sequential(up, down), activations((3, K), "float32")
    first, second = (np.asarray(layer.kernel[...], "f8").reshape(K, K) for layer in (up, down))
    want = (x @ first + np.ravel(up.bias[...])) @ second
    with jax.set_mesh(mesh):
        up.kernel.set_value(jax.device_put(up.kernel[...], jax.P(None, "tp", None)))
        down.kernel.set_value(jax.device_put(down.kernel[...], jax.P("tp", None, None)))
        assert quantize_model(model) == {}
        step = jax.jit(lambda model, x: model(x)).lower(model, x).compile()
        assert relative_error(step(model, x), want) < 1e-5
        assert "all-reduce" in step.as_text() and "all-gather" not in step.as_text()
        assert jax.eval_shape(lambda: model.layers[0](x, out_sharding=jax.P())).sharding.is_fully_replicated


def test_gradients_reach_the_bias_and_the_input_but_not_the_weight():
    w, values = oracle.random_weight("nvfp4", K, 5)
    x, dy = activations((3, K), "float32"), activations((3, 5), "float32", seed=2)
    grad = nnx.jit(nnx.grad(lambda layer, x: jnp.sum(layer(x) * dy), argnums=(0, 1)))
    of_layer, of_x = grad(Linear(w, np.zeros(5, "f4")), x)
    assert list(of_layer) == ["bias"] and relative_error(of_layer["bias"][...], dy.astype("f8").sum(0)) < 1e-6
    assert relative_error(of_x, dy @ values.T) < 5e-5


def adapter(base, **more):
    return nnx.LoRA(K, 2, K, base_module=base, b_initializer=on_grid, rngs=nnx.Rngs(1), **more)


def test_adapters_on_quantized_layers_use_the_kernels():
    class Scaled(nnx.LoRA):
        def __call__(self, x):
            return 2 * super().__call__(x)

    def launches(layer):
        return len(oracle.cuda_calls(lambda layer, x: layer(x), layer, activations((3, K))))

    model = Holder(
        joined=linear(cls=nnx.LoRALinear, lora_rank=2, lora_dtype=jnp.bfloat16),
        twice=adapter(adapter(linear())),
        later=adapter(Linear(oracle.ones(K, K))),
        dense=adapter(linear()),
        own=Scaled(K, 2, K, base_module=linear(), rngs=nnx.Rngs(0)),
    )
    paths = [path for path, _ in nnx.to_flat_state(nnx.state(model, nnx.LoRAParam))]
    assert launches(model.later) == 1
    for _ in range(2):
        left = quantize_model(model, nnx.Not(nnx.PathContains("dense")))
        assert set(left) == {"dense.base_module", "own"} and "Scaled defines __call__" in left["own"]
    assert [launches(getattr(model, name)) for name in ("joined", "twice", "later", "dense")] == [3, 5, 3, 0]
    assert [path for path, _ in nnx.to_flat_state(nnx.state(model, nnx.LoRAParam))] == paths


@pytest.mark.parametrize("split", [False, True], ids=["one device", "mesh"])
def test_an_adapters_gradients(split):
    layer, x, dy = adapter(linear()), activations((4, K), "float32"), activations((4, K), "float32", seed=2)
    a, b = (np.asarray(factor[...], "f8") for factor in (layer.lora_a, layer.lora_b))
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "tp", axis_types=(jax.sharding.AxisType.Explicit,))
    with jax.set_mesh(mesh if split else None), jax.default_matmul_precision("highest"):
        if split:
            layer.lora_a.set_value(jax.device_put(layer.lora_a[...], jax.P("tp", None)))
            layer.lora_b.set_value(jax.device_put(layer.lora_b[...], jax.P(None, "tp")))
        quantize_model(layer)
        grad = nnx.grad(lambda layer: jnp.sum(layer(x) * dy), argnums=nnx.DiffState(0, nnx.LoRAParam))
        found = nnx.jit(grad)(layer)
    assert relative_error(found["lora_a"][...], x.T @ (dy @ b.T)) < 1e-5
    assert relative_error(found["lora_b"][...], (x @ a).T @ dy) < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_an_adapted_layer_is_row_invariant(dtype):
    layer, x = adapter(linear(dtype=dtype), dtype=dtype), activations((70, K), "float32")
    quantize_model(layer)
    np.testing.assert_array_equal(oracle.bits(layer(x[:1])), oracle.bits(layer(x)[:1]))


def test_the_lora_example_learns():
    losses = lora.main(steps=100)
    assert losses[-1] < losses[0] / 5


@pytest.mark.parametrize(("batch", "rank"), [((3,), 2), ((), 0)])
def test_adapters_for_each_example_or_of_rank_zero_still_work(batch, rank):
    rngs, x = nnx.Rngs(0), jnp.ones((3, 1, 32))
    layer = nnx.LoRA(32, 2, 8, base_module=nnx.Linear(32, 8, rngs=rngs), rngs=rngs)
    layer.lora_a, layer.lora_b = (nnx.LoRAParam(jnp.ones((*batch, *shape))) for shape in [(32, rank), (rank, 8)])
    jax_nvfp4.nnx.quantize_model(layer)
    np.testing.assert_allclose(layer(x), layer.base_module(x) + 32 * rank, rtol=1e-6)
