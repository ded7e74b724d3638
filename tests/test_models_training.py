"""LoRA over whole models: what adapters mean, `logprobs` under `jit` and `grad`, and the sampler's agreement."""

import functools
import itertools
from copy import copy as shallow_copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checkpoints import DATA, copy, read, write
from oracle import activations, bits, cuda_calls, random_weight, relative_error
from test_engine import finish, small_engine
from test_models_experts import load

import grpo
from jax_nvfp4 import matmul, models
from jax_nvfp4._ops.dense import dense_matmul
from jax_nvfp4._ops.recompute import recomputed, row_by_row
from jax_nvfp4.models import _training

DENSE, GEMMA, QWEN = "qwen2_bf16", "gemma4_bf16", "qwen3_5_bf16"
TOKENS = np.random.default_rng(0).integers(3, 90, (2, 30)).astype("i4")


@functools.cache
def trained(name, size=0.3):
    """Adapters whose values bfloat16 holds exactly."""
    rng = np.random.default_rng(1)

    def random(pair):
        pair = {"a": np.asarray(pair["a"]), "b": size * rng.standard_normal(pair["b"].shape)}
        return {key: matrix.astype(jnp.bfloat16).astype("f4") for key, matrix in pair.items()}

    return {linear: random(pair) for linear, pair in load(name).lora(4).items()}


def merged(folder, name, adapters):
    """The same model from a checkpoint in which each linear has its `a @ b` added."""
    tensors = read(DATA / name)
    for linear, pair in adapters.items():
        [key] = [key for key in tensors if key.replace("language_model.", "") == f"{linear}.weight"]
        tensors[key] = (tensors[key].astype("f8") + (pair["a"].astype("f8") @ pair["b"]).T).astype("f4")
    write(copy(name, folder) / "model.safetensors", tensors)
    return models.load(folder / name, kv_dtype="bfloat16")


@jax.jit
def traced_logprobs(model, tokens, adapters):
    return model.logprobs(tokens, adapters=adapters)


def test_the_dense_product_and_its_gradients():
    rng = np.random.default_rng(0)
    x, w, dy = (rng.standard_normal(shape).astype("f4") for shape in [(37, 200), (200, 5), (37, 5)])
    y, pull_back = jax.vjp(dense_matmul, x, w)
    for got, want in zip(
        (y, *pull_back(dy)), (x.astype("f8") @ w, dy.astype("f8") @ w.T, x.T.astype("f8") @ dy), strict=True
    ):
        assert relative_error(got, want) <= 2e-3
    if jax.default_backend() == "gpu":
        np.testing.assert_array_equal(bits(dense_matmul(x[3:4], w)), bits(y[3:4]))


def test_the_gradient_of_a_bfloat16_matrix_is_summed_in_float32():
    x, w, dy = activations((2, 72, 128)), activations((128, 16), seed=1), activations((2, 72, 16), seed=2)
    (got,) = jax.jit(lambda x, w, dy: jax.vjp(functools.partial(dense_matmul, x), w)[1](dy))(x, w, dy)
    assert relative_error(got, np.einsum("bsk,bsn->kn", x.astype("f8"), dy.astype("f8"))) <= 3e-3


def test_a_recomputed_glu_keeps_its_bits_and_multiplies_twice():
    (w, _), x, gain = random_weight("nvfp4", 128, 256), activations((5, 128), "f4"), activations(128, "f4", 1)

    def loss(x, gain, w):
        return (matmul(x, w, norm=gain, glu="silu", out_dtype="bfloat16").astype("f4") ** 2).sum()

    ours, plain = jax.value_and_grad(functools.partial(recomputed, loss), (0, 1)), jax.value_and_grad(loss, (0, 1))
    (value, got), (same, want) = jax.jit(lambda *arrays: (ours(*arrays), plain(*arrays)))(x, gain, w)
    assert value == same
    assert_near(got, want)
    pytest.importorskip("jax_nvfp4._native", reason="this install is the reference alone")
    assert cuda_calls(ours, x, gain, w).count("matmul") == 2


def test_a_recomputed_glu_with_an_adapter_gives_one_gradient_whatever_is_kept():
    (w, _), x = random_weight("nvfp4", 128, 256), activations((5, 128))
    a, b = activations((128, 8), seed=1) / 8, activations((8, 256), seed=2)

    def loss(a, b, x, w):
        return (matmul(x, w, addend=dense_matmul(dense_matmul(x, a), b), glu="silu").astype("f4") ** 2).sum()

    want = jax.jit(jax.grad(loss, (0, 1)))(a, b, x, w)
    for keep_products in (False, True):
        ours = jax.grad(functools.partial(recomputed, loss, keep_products=keep_products), (0, 1))
        assert_near(jax.jit(ours)(a, b, x, w), want)


@pytest.mark.parametrize("argnums", [0, (0, 1)], ids=["rows", "shared"])
def test_a_gradient_taken_row_by_row(argnums):
    (w, _), x, gain = random_weight("nvfp4", 128, 64), activations((2, 3, 128), "f4"), activations(128, "f4", 1)
    labels, dy = np.arange(6, dtype="i4").reshape(2, 3), activations((2, 3), "f4", 2)

    def score(x, labels, gain):
        return jnp.take_along_axis(matmul(x, w, norm=gain), labels[..., None], axis=-1)[..., 0]

    got = jax.jit(jax.grad(lambda x, gain: (row_by_row(score, x, labels, gain) * dy).sum(), argnums))(x, gain)
    assert_near(got, jax.jit(jax.grad(lambda x, gain: (score(x, labels, gain) * dy).sum(), argnums))(x, gain))


@pytest.mark.parametrize(
    ("name", "linears"),
    [
        ("gpt_oss_mxfp4", "q k v o"),
        ("gemma4_moe_ct", "q k v o gate up down"),
        ("qwen3_5_moe_ct", "q k v o in_qkv in_z out"),  # and no shared expert
    ],
)
def test_new_adapters_cover_attention_and_the_plain_mlps_and_start_at_zero(name, linears):
    adapters = load(name).lora(3, seed=1)
    assert {linear.rpartition(".")[2].replace("_proj", "") for linear in adapters} == set(linears.split())
    assert all(pair["a"].any() and not pair["b"].any() and pair["b"].shape[0] == 3 for pair in adapters.values())


@pytest.mark.parametrize("name", [pytest.param(name, marks=pytest.mark.slow) for name in (GEMMA, QWEN)] + [DENSE])
def test_adapters_act_as_if_they_were_added_to_the_checkpoint(name, tmp_path):
    """Gemma has V from K, and Qwen3.5 a gate inside Q, and delta nets. Some linears are left out, and ranks differ."""
    adapters = {linear: pair for linear, pair in trained(name).items() if "0.mlp.gate" not in linear}
    first = next(iter(adapters))
    adapters[first] = {"a": adapters[first]["a"][:, :1], "b": adapters[first]["b"][:1]}
    want, plain = merged(tmp_path, name, adapters).logprobs(TOKENS), load(name).logprobs(TOKENS)
    for got in (load(name).logprobs(TOKENS, adapters=adapters), traced_logprobs(load(name), TOKENS, adapters)):
        assert relative_error(got - plain, np.asarray(want - plain, "f8")) <= 3e-2


def float64_logprobs(tensors, adapters, tokens):
    """The small Qwen2, written out."""

    def linear(x, name):
        return (
            x @ tensors[f"{name}.weight"].T
            + tensors.get(f"{name}.bias", 0)
            + x @ adapters[name]["a"] @ adapters[name]["b"]
        )

    def norm(x, name):
        return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + config.eps) * tensors[f"{name}.weight"]

    def heads(x, turn):
        x = x.reshape(*tokens.shape, -1, config.mixers[0].head_dim)
        low, high = jnp.split(x, 2, axis=-1)
        turned = jnp.concatenate([low * cos - high * sin, high * cos + low * sin], axis=-1) if turn else x
        return jnp.repeat(turned, config.heads // x.shape[2], axis=2)

    config, table = load(DENSE)._network.config, tensors["model.embed_tokens.weight"]
    angles = np.outer(np.arange(tokens.shape[1]), config.ropes[0].frequencies)[:, None]
    x, cos, sin = table[tokens], np.cos(angles), np.sin(angles)
    for layer in (f"model.layers.{i}" for i in range(config.layers)):
        h = norm(x, f"{layer}.input_layernorm")
        q, k, v = (heads(linear(h, f"{layer}.self_attn.{kind}_proj"), kind != "v") for kind in "qkv")
        scores = jnp.einsum("bshd,bthd->bhst", q, k) / q.shape[-1] ** 0.5
        weights = jax.nn.softmax(scores, where=np.tri(tokens.shape[1], dtype=bool))
        x += linear(jnp.einsum("bhst,bthd->bshd", weights, v).reshape(*tokens.shape, -1), f"{layer}.self_attn.o_proj")
        h = norm(x, f"{layer}.post_attention_layernorm")
        hidden = jax.nn.silu(linear(h, f"{layer}.mlp.gate_proj")) * linear(h, f"{layer}.mlp.up_proj")
        x += linear(hidden, f"{layer}.mlp.down_proj")
    logprobs = jax.nn.log_softmax(norm(x, "model.norm") @ table.T)
    return jnp.take_along_axis(logprobs[:, :-1], tokens[:, 1:, None], axis=-1)[..., 0]


@pytest.mark.slow
@pytest.mark.parametrize("length", [26, pytest.param(70, marks=pytest.mark.gpu)])  # which is enough for cuDNN
def test_the_gradients_are_those_of_a_float64_model(length, monkeypatch):
    monkeypatch.setattr(_training, "_LOGITS_AT_ONCE", 16)
    adapters, tokens = trained(DENSE, 0.05), np.tile(TOKENS, 3)[:, :length]
    weights = np.random.default_rng(2).standard_normal(tokens[:, 1:].shape)
    got = jax.grad(lambda own: (load(DENSE).logprobs(tokens, adapters=own) * weights.astype("f4")).sum())(adapters)
    with jax.enable_x64():
        tensors, wide = jax.tree.map(lambda leaf: leaf.astype("f8"), (read(DATA / DENSE), adapters))
        want = jax.device_get(
            jax.jit(jax.grad(lambda own: (float64_logprobs(tensors, own, tokens) * weights).sum()))(wide)
        )
    assert max(jax.tree.leaves(jax.tree.map(relative_error, got, want))) <= 2e-2


def kept_by_token(model, sequences, length):
    """The shapes that the backward pass keeps, less the two leading axes."""
    tokens = np.zeros((sequences, length + 1), "i4")

    def residuals(adapters):
        return jax.tree.leaves(jax.vjp(lambda own: model.logprobs(tokens, adapters=own), adapters)[1])

    return [
        leaf.shape[2:] for leaf in jax.eval_shape(residuals, model.lora(8)) if leaf.shape[:2] == (sequences, length)
    ]


@pytest.mark.parametrize("name", ["gpt_oss_mxfp4", "gemma4_moe_modelopt", "qwen35moe_Q4_K_M.gguf"])
def test_with_many_tokens_the_gradient_keeps_only_each_layers_input_and_attentions_result(name):
    """And the gradient in the head's input, and the cosines and sines: no logits."""
    model = load(name, None)
    kept, config = kept_by_token(model, 5, 2000), model._network.config  # a sequence is a chunk of the head
    widths = [shape[0] for shape in kept if len(shape) == 1]
    angles = [len(rope.frequencies) for rope in config.ropes] * 2
    assert sorted(widths) == sorted([config.hidden] * (config.layers + 1) + angles)
    by_head = [(config.heads, heads.head_dim) for heads in config.mixers if hasattr(heads, "head_dim")]
    assert sorted(shape for shape in kept if len(shape) == 2) == sorted(by_head)


def test_with_few_tokens_it_keeps_the_narrow_products_too_and_nothing_as_wide_as_the_mlp(monkeypatch):
    monkeypatch.setattr(_training, "_MOST_TOKENS_TO_KEEP_PRODUCTS", 800)
    model = load(DENSE)
    config = model._network.config
    q, k = (model.lora(1)[f"model.layers.0.self_attn.{name}_proj"]["b"].shape[1] for name in "qk")
    ranks = [3 * 8, 8, 2 * 8, 8]  # of Q, K and V together; the output; gate and up; and down
    more = [(width,) for width in (q, k, k, config.hidden, *ranks)] * config.layers
    assert sorted(kept_by_token(model, 2, 400)) == sorted(kept_by_token(model, 3, 400) + more)


def test_under_jit_a_token_outside_the_vocabulary_gives_nan():
    tokens = TOKENS.copy()
    tokens[0, 10], tokens[1, -1] = 96, -1
    adapters = {linear: pair for linear, pair in trained(DENSE).items() if "0.mlp.gate" not in linear}
    got = np.isnan(traced_logprobs(load(DENSE), tokens, adapters))
    assert got[0].tolist() == [False] * 9 + [True] * 20 and got[1].tolist() == [False] * 28 + [True]


@jax.jit
def masked_gradient(adapters, model, tokens):
    is_real = tokens[:, 1:] > 0
    return jax.grad(lambda own: jnp.where(is_real, model.logprobs(tokens, adapters=own), 0).sum())(adapters)


def assert_near(got, want):
    got, want = jax.device_get((got, want))
    assert max(jax.tree.leaves(jax.tree.map(lambda a, b: relative_error(a, b.astype("f8")), got, want))) <= 2e-2


@pytest.mark.slow
def test_masked_padding_and_a_split_of_the_sequences_change_no_gradient():
    model, adapters, is_padding = load(DENSE), trained(DENSE), np.arange(30) > np.array([[30], [9]])
    want = masked_gradient(adapters, model, np.where(is_padding, 0, TOKENS))
    tokens = np.where(is_padding, -100, TOKENS)
    assert_near(masked_gradient(adapters, model, tokens), want)
    with jax.set_mesh(
        jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")[:2])
    ):
        arguments = adapters, jax.device_put(model, jax.P()), jax.device_put(tokens, jax.P("data"))
        program = masked_gradient.lower(*arguments).compile()
        assert_near(program(*arguments), want)
    assert "all-gather" not in program.as_text()


def test_an_engine_keeps_its_adapters_wherever_they_came_from_and_whatever_becomes_of_them():
    model, prompt = shallow_copy(load(DENSE)), list(range(3, 80))
    trainers = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu")[1:3], "data"), jax.P())
    adapters = jax.device_put(trained(DENSE), trainers)
    engine = models.Engine(model, adapters=adapters)
    engine._loop.runner._least_tokens = 1  # as in `small_engine`
    jax.tree.map(lambda leaf: leaf.delete(), adapters)
    adapters.clear()
    model.update({})
    request = engine.submit(prompt, 8, end_tokens=())
    finish(engine)
    want = model.logprobs([prompt + request.tokens], adapters=trained(DENSE))[0, -8:]
    np.testing.assert_allclose(request.logprobs, want, atol=0.1)


def test_new_adapters_drop_the_engines_prefixes_and_reach_running_requests():
    model, prompt = load(DENSE), list(range(3, 80))
    engine = small_engine(DENSE, adapters=model.lora(4))
    request = engine.submit(prompt, 8, end_tokens=())
    engine.step()
    engine.adapters = trained(DENSE)
    again = engine.submit(prompt, 8, end_tokens=())
    finish(engine)
    for one, first in ((request, 1), (again, 0)):
        want = model.logprobs([prompt + one.tokens], adapters=trained(DENSE))[0, first - 8 :]
        np.testing.assert_allclose(one.logprobs[first:], want, atol=0.1)


def small_tokens():
    """The reward is the share of an answer's tokens that are under 48."""
    return itertools.cycle([([5, first, 7], lambda tokens: np.mean(np.less(tokens, 48))) for first in range(3, 7)])


@pytest.mark.slow
def test_the_grpo_example_learns():
    rewards, gaps = zip(*grpo.train(load(DENSE), small_tokens(), steps=12, rate=1e-2), strict=True)
    assert rewards[-1] > rewards[0] + 0.25 and max(gaps) < 0.1


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["qwen3_modelopt", "gpt_oss_mxfp4", "gemma4_moe_modelopt", "qwen3_5_moe_modelopt"])
def test_the_importance_ratio_is_exactly_one_at_every_step(name):
    rewards, gaps = zip(*grpo.train(load(name, None), small_tokens(), steps=6, rate=1e-2), strict=True)
    assert gaps == (0,) * 6 and len(set(rewards)) > 1


def edit(name, **pair):
    return lambda model: model.logprobs(TOKENS, adapters={name: trained(DENSE)["model.layers.0.mlp.up_proj"] | pair})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.lora(0), "lora: rank is 0"),
        (lambda model: jax.device_get(model).update({}), "this model was moved to the host"),
        (lambda model: model.generate([[1]], adapters=[]), "generate: adapters is a list"),
        (lambda model: jax.jit(lambda own: model.logits([[1]], adapters=own))(model.lora(1)), "adapters is traced"),
        (lambda model: jax.jit(model.logprobs)(TOKENS[0]), r"has shape \(30,\); it must be \[sequences, length\]"),
        (lambda model: jax.jit(model.logprobs)(TOKENS * 1.0), "it must hold integers"),
        (edit("lm_head"), r"adapters\['lm_head'\] is not a linear that this model adapts"),
        (edit("model.layers.0.mlp.up_proj", c=0), "the two matrices 'a' and 'b'"),
        (edit("model.layers.0.mlp.up_proj", a=np.ones((128, 3), "f4")), r"must be \(128, rank\) and \(rank, "),
        (edit("model.layers.0.mlp.up_proj", a=np.ones((128, 4), "i4")), "int32"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(load(DENSE))
