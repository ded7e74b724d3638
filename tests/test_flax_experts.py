"""Mixtures of experts in NNX and Linen: the experts layers, and the routers that stay unquantized."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from flax import linen as nn
from flax import nnx, traverse_util
from oracle import activations, relative_error

import jax_nvfp4
from jax_nvfp4.linen import quantize_params
from jax_nvfp4.nnx import Experts, quantize_model

E, K, N = 4, 32, 6
X, IDS = activations((3, K), "f4"), np.array([[0, 3], [2, 0], [3, 2]], "i4")
GATES, BIAS = activations((3, 2), "f4", seed=2), activations((E, N), "f4", seed=3)


@pytest.fixture(scope="module")
def experts():
    """A stack, and each slot's product with its bias."""
    weights, dense = zip(*(oracle.random_weight("nvfp4", K, N, seed) for seed in range(E)), strict=True)
    return jax_nvfp4.stack(weights), np.einsum("tk,tskn->tsn", X, np.stack(dense)[IDS]) + BIAS[IDS]


def silu_of_pairs(total):
    return total[..., 0::2] / (1 + np.exp(-total[..., 0::2])) * total[..., 1::2]


def test_nnx_experts(experts):
    w, slots = experts
    layer, residual = Experts(w, BIAS), activations((3, N), "f4")
    assert (layer.num_experts, layer.in_features, layer.out_features) == (E, K, N)
    got = nnx.jit(lambda layer: layer(X, IDS, GATES, residual=residual))(layer)
    assert relative_error(got, (slots * GATES[..., None]).sum(1) + residual) < 5e-5

    (grad,) = jax.tree.leaves(nnx.jit(nnx.grad(lambda layer: layer(X, IDS, GATES).sum()))(layer))  # of the bias alone
    want = np.bincount(IDS.ravel(), GATES.ravel(), E)
    np.testing.assert_allclose(grad, np.broadcast_to(want[:, None], (E, N)), rtol=1e-6)


def test_nnx_experts_with_a_glu_under_scan(experts):
    w, slots = experts
    layers = Experts(jax_nvfp4.stack([w, w[::-1]]), np.stack([BIAS, BIAS[::-1]]), glu="silu")
    assert (layers.num_experts, layers.out_features) == (E, N // 2)
    got = nnx.scan(lambda layer, ids: layer(X, ids), in_axes=(0, 0), out_axes=0)(layers, np.stack([IDS, E - 1 - IDS]))
    assert relative_error(got, np.stack([silu_of_pairs(slots)] * 2)) < 5e-5


@pytest.mark.parametrize(
    ("x", "dtype", "want"),
    [("bfloat16", None, "bfloat16"), ("bfloat16", "f4", "f4"), ("f4", "f2", "f2"), ("i4", None, "f4")],
)
def test_the_results_type(experts, x, dtype, want):
    assert jax.eval_shape(Experts(experts[0], dtype=dtype), X.astype(x), IDS).dtype == want


def test_linen_experts(experts):
    w, slots = experts
    layer = jax_nvfp4.linen.Experts(E, N // 2, glu="silu")
    variables = {"quantized": {"kernel": w}, "params": {"bias": BIAS}}
    got = jax.jit(layer.apply)(variables, X, IDS, GATES)
    assert relative_error(got, (silu_of_pairs(slots) * GATES[..., None]).sum(1)) < 5e-5

    new = jax.jit(layer.clone(format="bf16").init)(jax.random.key(0), X, IDS)
    dense = np.asarray(jax_nvfp4.dequantize(new["quantized"]["kernel"]))
    assert dense.shape == (E, K, N) and new["params"]["bias"].shape == (E, N) and list(new["params"]) == ["bias"]
    assert 0.9 < dense.std() * K**0.5 < 1.1 and not np.array_equal(dense[0], dense[1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda w: Experts(w[0]), r"w has shape \(32, 6\); it must be \(E, K, N\)"),
        (lambda w: Experts(w, BIAS[0]), r"bias has shape \(6,\); it must be \(4, 6\)"),
        (lambda w: Experts(w, glu="relu"), "glu is 'relu'"),
        (
            lambda w: jax_nvfp4.linen.Experts(E, N, glu="silu").apply({"quantized": {"kernel": w}}, X, IDS),
            r"the kernel has shape \(4, 32, 6\), but the layer needs \(4, 32, 12\)",
        ),
        (lambda w: quantize_model(Experts(w), routers="no"), "routers is 'no'; it must be True or False"),
    ],
)
def test_mistakes(experts, call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(experts[0])


MLP = {"gate": 64, "up": 64}
# A number is a linear layer with so many outputs, and a tuple a bare parameter.
MODELS = [
    ({"router": E, "other": E}, ["router"]),
    ({"TopKRouter_0": {"Dense_0": E}, "head": E}, ["TopKRouter_0.Dense_0"]),
    ({"mlp": {"gate": E, "experts": {"a": MLP}}}, ["mlp.gate"]),
    ({"gate": {"linear": E}, "expert_0": MLP}, ["gate.linear"]),
    ({"shared_expert": MLP, "shared_expert_gate": 1}, ["shared_expert_gate"]),
    ({"MoEBlock_0": {"gate": E, "first": MLP}}, ["MoEBlock_0.gate"]),
    ({"gate": E, "up": (E, K, 64)}, ["gate"]),
    ({"moe": MLP | {"router": E, "experts": (E, K, 64)}}, ["moe.router"]),
    ({"gate_proj": 64, "experts": (E, K, 64)}, []),
    ({"router": {"experts": (E, K, 64), "out": K}}, []),
    ({"gate": K, "query": (K, 2, 16)}, []),
]


class Tree(nnx.Module):
    def __init__(self, parts):
        for name, part in parts.items():
            if isinstance(part, int):
                setattr(self, name, nnx.Linear(K, part, rngs=nnx.Rngs(0)))
            else:
                setattr(self, name, Tree(part) if isinstance(part, dict) else nnx.Param(jnp.zeros(part)))


class LinenTree(nn.Module):
    parts: dict

    @nn.compact
    def __call__(self, x):
        for name, part in self.parts.items():
            if isinstance(part, tuple):
                self.param(name, nn.initializers.zeros, part)
            else:
                (nn.Dense if isinstance(part, int) else LinenTree)(part, name=name)(x)


def routers_left(framework, parts, **options):
    """The layers that the report calls routers, and those that still have dense kernels."""
    if framework == "nnx":
        model = nnx.eval_shape(lambda: Tree(parts))
        left = quantize_model(model, format="bf16", **options)
        params = nnx.to_pure_dict(nnx.state(model, nnx.Param))
    else:
        variables = jax.eval_shape(LinenTree(parts).init, jax.random.key(0), X)
        variables, left = quantize_params(LinenTree(parts), variables, X, format="bf16", **options)
        params = variables["params"]
    routers = [path.replace("/", ".") for path, reason in left.items() if "is a router" in reason]
    dense = [".".join(path[:-1]) for path in traverse_util.flatten_dict(params) if path[-1] == "kernel"]
    return routers, dense


@pytest.mark.parametrize("framework", ["nnx", "linen"])
@pytest.mark.parametrize(("parts", "routers"), MODELS)
def test_routers_are_left_by_default(framework, parts, routers):
    assert routers_left(framework, parts) == (routers, routers)


@pytest.mark.parametrize("framework", ["nnx", "linen"])
def test_routers_are_quantized_on_request(framework):
    parts = {"router": E, "head": E}
    assert routers_left(framework, parts, routers=True) == ([], [])
    table = {("router",): True, ("head",): False}
    for names_it in (nnx.PathContains("router"), lambda path, _: table[path]):
        assert routers_left(framework, parts, filter=names_it) == ([], ["head"])
    assert routers_left(framework, parts, filter=nnx.Not(nnx.PathContains("head")))[0] == ["router"]
