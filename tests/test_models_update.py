"""`Model.update` against `load`, leaf for leaf, and what it leaves alone."""

import copy
import functools

import jax
import jax.numpy as jnp
import mixtures
import numpy as np
import pytest
from checkpoints import DATA
from oracle import relative_error
from test_engine import finish
from test_fresh_weights import compilations  # noqa: F401
from test_models_experts import load

import jax_nvfp4
from jax_nvfp4 import dequantize, models
from jax_nvfp4._weight.weight import with_pre_quant_scale

DENSE, LAYER = "qwen2_bf16", "model.layers.1."
K_PROJ, NORM = f"{LAYER}self_attn.k_proj.weight", "model.norm.weight"


@functools.cache
def tensors(name):
    return jax_nvfp4.load_weights(DATA / name)


def tree(model):
    return model._network.weights.tree()


def spoiled(model):
    """A copy with 3 in every array."""
    return jax.tree.map(lambda leaf: jax.device_put(np.full(leaf.shape, 3, leaf.dtype)), model)


def differences(a, b, same=np.array_equal):
    """The paths of the leaves that differ. All else must agree, since it is what JAX compiles for."""
    assert jax.tree.structure(a) == jax.tree.structure(b)
    pairs = list(zip(jax.tree.leaves_with_path(tree(a)), jax.tree.leaves(tree(b)), strict=True))
    for (path, x), y in pairs:
        assert (jax.typeof(x), x.sharding, x.committed) == (jax.typeof(y), y.sharding, y.committed), path
    return [jax.tree_util.keystr(path) for (path, x), y in pairs if not same(x, y)]


def assert_gives(want, weights):
    model = spoiled(want)
    model.update(weights)
    unused = () if want._network.kv_dtype == jnp.float8_e4m3fn else ("k_scale", "v_scale")
    assert [path for path in differences(model, want) if not path.endswith(unused)] == []


def normal(shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(jnp.bfloat16)


@pytest.mark.parametrize("name", ["gpt_oss_mxfp4", "gemma4_moe_ct", "qwen3_5_moe_modelopt", DENSE])
def test_all_of_a_checkpoint_gives_what_load_does(name):
    assert_gives(load(name), tensors(name))


def test_dense_weights_are_quantized_as_load_does_it(tmp_path):
    def second_layer_alone(values):
        for name in sorted(name for name in values if name.startswith("model.layers.")):
            value = values.pop(name)
            if name.startswith(LAYER):
                values[name.replace(LAYER, "model.layers.0.")] = value

    folder = mixtures.write(tmp_path, mixtures.fuse, second_layer_alone, num_hidden_layers=1, decoder_sparse_step=1)
    assert_gives(models.load(folder, quantize="nvfp4"), jax_nvfp4.load_weights(folder))


def test_one_name_changes_that_linear_alone():
    old, model = load(DENSE), copy.copy(load(DENSE))
    shape, start = tensors(DENSE)[K_PROJ].shape, tensors(DENSE)[K_PROJ.replace("k_proj", "q_proj")].shape[1]
    k, bias, gains = map(jnp.asarray, (normal(shape), normal(shape[1]), normal(shape[0])))
    model.update({K_PROJ: k, K_PROJ.replace("weight", "bias"): bias, NORM: gains})
    before, after = (tree(one).layers[1].mixer for one in (old, model))
    want, want_bias = np.array(dequantize(before.qkv)), np.array(before.qkv_bias)
    want[:, start : start + shape[1]], want_bias[start : start + shape[1]] = k, bias
    for array in (k, bias, gains):  # as a trainer's next step may, by donating them
        array.delete()
    np.testing.assert_array_equal(dequantize(after.qkv), want)
    np.testing.assert_array_equal(after.qkv_bias, want_bias)
    np.testing.assert_array_equal(tree(model).norm, normal(shape[0]))
    assert len(differences(model, old, same=lambda x, y: x is y)) == 4  # with the joined weight's global scales


def test_one_expert_changes_alone():
    old = load("qwen3_5_moe_modelopt")
    model, before = copy.copy(old), tree(old).layers[0].mlps[0].gate_up
    up = normal((before.shape[1], before.shape[2] // 2))
    model.update({"model.layers.0.mlp.experts.2.up_proj.weight": up}, method="absmax")
    want, got = np.array(dequantize(before)), np.asarray(dequantize(tree(model).layers[0].mlps[0].gate_up))
    assert relative_error(got[2, :, 1::2], up.astype("f8")) < 0.11  # NVFP4's is 0.095 on Gaussian weights
    want[2, :, 1::2] = got[2, :, 1::2]
    np.testing.assert_array_equal(got, want)


def test_linears_with_one_pre_quant_scale_are_replaced_together():
    weights, attention = tree(load(DENSE)), tree(load(DENSE)).layers[1].mixer
    smoothed = with_pre_quant_scale(attention.qkv, jnp.full(attention.qkv.shape[0], 2, jnp.float32))
    weights.layers[1] = weights.layers[1]._replace(mixer=attention._replace(qkv=smoothed))
    model = models.Model(load(DENSE)._network.config, weights, np.dtype(jnp.bfloat16))
    names = [K_PROJ.replace("k_proj", f"{kind}_proj") for kind in "qkv"]
    new = {name: normal(tensors(DENSE)[name].shape, seed) for seed, name in enumerate(names)}
    with pytest.raises(ValueError, match="differ from them in its pre_quant_scale"):
        model.update({K_PROJ: new[K_PROJ]})
    model.update(new)
    np.testing.assert_array_equal(dequantize(tree(model).layers[1].mixer.qkv), np.hstack(list(new.values())))


def test_nothing_recompiles_and_an_engine_drops_its_prefixes(compilations):  # noqa: F811
    model, prompt = copy.copy(load(DENSE)), list(range(3, 80))
    engine, shape = models.Engine(model, max_sequences=1, cache_tokens=512), tensors(DENSE)[K_PROJ].shape

    def ask():
        request = engine.submit(prompt, 1, end_tokens=())
        finish(engine)
        return request.logprobs[0]

    def update(seed):  # split over other devices, as a trainer's weights may be
        mesh = jax.sharding.Mesh(jax.devices("cpu")[1:3], "x", axis_types=(jax.sharding.AxisType.Explicit,))
        with jax.set_mesh(mesh):
            model.update({K_PROJ: jax.device_put(normal(shape, seed), jax.P("x"))})

    update(1)
    first, _ = ask(), ask()  # the second finds the prefix
    compilations.clear()
    update(2)
    second = ask()
    engine.adapters = None  # which empties the cache
    assert second == ask() != first
    assert compilations == [] and differences(model, load(DENSE)) == [".layers[1].mixer.qkv.packed_v1"]


def test_errors_change_nothing():
    model = copy.copy(load(DENSE))
    network, (k, n) = model._network, tensors(DENSE)[K_PROJ].shape
    good = {NORM: normal(k)}
    for weights, error, message in [
        (
            {K_PROJ.replace("k_proj", "k_prj"): normal((k, n))},
            ValueError,
            f"not a tensor .* nearest name is '{K_PROJ}'",
        ),
        ({"model.layers.9.mlp.up_proj.weight": normal((k, n))}, ValueError, "not a tensor of this model"),
        ({"blk.0.attn_k.weight": normal((k, n))}, ValueError, "GGUF file's name"),
        ({NORM.replace("model.", "model.language_model."): normal(k)}, ValueError, "are the same tensor"),
        ({K_PROJ: normal((n, k))}, ValueError, rf"must be \({k}, {n}\), inputs by outputs, so transpose it"),
        ({NORM: normal(k + 1)}, ValueError, rf"has shape \({k + 1},\)"),
        ({K_PROJ: np.ones((k, n), "i4")}, TypeError, "is int32"),
        ({K_PROJ: normal((k, n)) * jnp.bfloat16(np.inf)}, ValueError, r"k_proj.weight'\] holds a NaN, an infinity"),
        ({NORM: np.full(k, np.nan, jnp.bfloat16)}, ValueError, r"norm.weight'\] holds a NaN"),
        ({K_PROJ: jax_nvfp4.from_fp8(np.zeros((n, k), "u1"), 1.0)}, ValueError, "is 'fp8', but .* is 'bf16'"),
    ]:
        with pytest.raises(error, match=message):
            model.update(good | weights)
    with pytest.raises(ValueError, match="update: method is 'best'"):
        model.update(good, method="best")
    with pytest.raises(TypeError, match="cannot be traced"):
        jax.jit(lambda gains: model.update({NORM: gains}))(good[NORM])
    assert model._network is network


@pytest.mark.parametrize(
    ("checkpoint", "name", "message"),
    [
        ("gpt_oss_mxfp4", "mlp.experts.down_proj.weight", "'MXFP4'; quantize cannot make that"),
        ("gemma4_moe_ct", "experts.0.down_proj.weight", "cannot be replaced by itself"),
    ],
)
def test_what_cannot_be_done_says_what_can(checkpoint, name, message):
    name, w = next((key, w) for key, w in tensors(checkpoint).items() if key.endswith(name))
    with pytest.raises(ValueError, match=message):
        copy.copy(load(checkpoint)).update({name: normal(w.shape)})
