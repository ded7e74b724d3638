"""Stacks of experts split over several CPU devices, and over one GPU."""

import functools

import experts_oracle
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from experts_oracle import difference, random_stack
from jax import P
from jax.sharding import AxisType
from oracle import activations, bits, relative_error
from test_sharding import make_mesh, on, run, specs

from jax_nvfp4 import chain, expert_matmul, ragged_dot, rms_norm, route
from jax_nvfp4._weight.weight import with_pre_quant_scale

E, K, N = 4, 96, 12
IDS = np.array([[0, 3], [2, -1], [1, 1], [3, 2], [-(2**31), 0], [1, 2]], "i4")
EXPERTS, INPUTS, OUTPUTS = P("tp", None, None), P(None, "tp", None), P(None, None, "tp")


@pytest.mark.parametrize(
    ("spec", "glu", "weighted"),
    [
        (P(("dp", "tp"), None, None), "silu", False),
        (INPUTS, None, True),
        (OUTPUTS, "gelu", True),
        (P("dp", "tp", None), "clamped_silu", True),
    ],
    ids=str,
)
def test_on_an_explicit_mesh(spec, glu, weighted):
    mesh, stack = make_mesh(2, 2), random_stack("f32", E, K, N)
    shapes = {"x": (6, K) if glu else (6, 2, K), "bias": (E, N)}
    shapes |= ({"gates": (6, 2)} if weighted else {}) | ({} if glu else {"residual": (6, N)})
    point = {name: activations(shape, "f4", seed) for seed, (name, shape) in enumerate(shapes.items())}
    past = IDS.copy()
    past[0, 0], past[3, 1] = E, 2**31 - 1

    def function(x, w, ids, fused):
        return expert_matmul(x, w, ids, glu=glu, **fused)

    rows = None if "dp" in jax.tree.leaves(tuple(spec)) else "dp"
    x, w = on(mesh, point["x"], P(rows)), on(mesh, stack.w, spec)
    with jax.set_mesh(mesh):
        got, collectives = run(function, x, w, past, {name: point[name] for name in shapes if name != "x"})
    want = stack.exact(ids=past, glu=glu, **point)
    np.testing.assert_array_equal(np.isnan(got), np.isnan(want))
    assert relative_error(np.nan_to_num(got), np.nan_to_num(want)) <= 5e-5
    assert collectives == ["all-reduce f32"] * (spec != OUTPUTS) and jax.typeof(got).sharding.spec[0] == rows


def test_gradients_on_an_explicit_mesh():
    mesh, stack = make_mesh(2, 2), random_stack("f32", E, K, N)
    point = {"x": activations((6, K), "f4"), "gates": activations((6, 2), "f4"), "bias": activations((E, N), "f4")}

    def loss(point, w):
        return (expert_matmul(w=w, ids=IDS, glu="silu", **point) ** 2).sum()

    w = on(mesh, stack.w, P("dp", "tp", None))
    with jax.set_mesh(mesh):
        gradients, collectives = run(jax.grad(loss), point, w)
    assert "all-gather u32" not in collectives
    for name, gradient in jax.device_get(gradients).items():
        want = difference(
            lambda **point: (stack.exact(ids=IDS, glu="silu", **point) ** 2).sum(), point, {name: gradient}
        )
        np.testing.assert_allclose(np.vdot(gradient, gradient), want, rtol=1e-4)


def test_vmap_over_a_split_axis():
    mesh, stack = make_mesh(2, 2), random_stack("f32", E, K, N)
    x, gates, factors = activations((6, K), "f4"), activations((6, 2), "f4"), activations((E, K), "f4", 2)
    w = on(mesh, with_pre_quant_scale(stack.w, factors), INPUTS)
    mapped = jax.vmap(lambda x, ids, gates, w: expert_matmul(x, w, ids, gates=gates), (0, 0, 0, None))
    arguments = [on(mesh, array, P("dp")) for array in (x, IDS, gates)]
    with jax.set_mesh(mesh):
        got, collectives = run(mapped, *arguments, w)
    assert relative_error(got, stack.exact(x[:, None] * factors[IDS.clip(0)], IDS, gates)) <= 5e-5
    assert "all-gather u32" not in collectives


def mlp(x, gain, up, down, renumber=lambda ids: ids):
    h = rms_norm(x, gain)
    ids, gates = route(h[:, :E], 2)
    ids = renumber(ids)
    return expert_matmul(expert_matmul(h, up, ids, glu="silu"), down, ids, gates=gates)


@functools.cache
def mlp_case():
    up, down = random_stack("f32", E, K, 32), random_stack("f32", E, 16, K)
    x, gain = activations((6, K), "f4"), activations(K, "f4", 2)
    h = oracle.rms_norm(x, gain)
    ids, gates = experts_oracle.route(h[:, :E], 2)
    return (x, gain, up.w, down.w), down.exact(up.exact(h, ids, glu="silu"), ids, gates)


def placed(mesh, up=OUTPUTS, down=INPUTS):
    return [on(mesh, value, spec) for value, spec in zip(mlp_case()[0], (P("dp"), P(), up, down), strict=True)]


def test_a_layer_split_by_hidden_features_has_one_all_reduce():
    mesh = make_mesh(2, 2)
    arguments = placed(mesh)
    with jax.set_mesh(mesh):
        got, collectives = run(chain(mlp), *arguments)
    assert relative_error(got, mlp_case()[1]) <= 1e-4 and collectives == ["all-reduce f32"]


def test_a_layer_split_by_experts_inside_shard_map_has_one_all_reduce():
    mesh = make_mesh(2, 2, AxisType.Auto)
    arguments = placed(mesh, EXPERTS, EXPERTS)
    mapped = functools.partial(jax.shard_map, mesh=mesh, in_specs=tuple(specs(arguments)), out_specs=P("dp"))

    def own_ids(ids):
        own = ids - 2 * jax.lax.axis_index("tp")
        return jnp.where(own < 2, own, -1)

    part = chain(functools.partial(mlp, renumber=own_ids))
    got, collectives = run(mapped(lambda *shards: jax.lax.psum(part(*shards), "tp")), *arguments)
    assert relative_error(got, mlp_case()[1]) <= 1e-4 and collectives == ["all-reduce f32"]
    with pytest.raises(ValueError, match="out_specs"):  # the psum is missing
        jax.eval_shape(mapped(part), *arguments)


@pytest.mark.gpu
def test_a_mesh_of_one_gpu_keeps_the_bits():
    mesh = make_mesh(1, 1, platform="gpu")
    want, arguments = np.asarray(jax.jit(mlp)(*mlp_case()[0])), placed(mesh)
    with jax.set_mesh(mesh):
        np.testing.assert_array_equal(bits(jax.jit(chain(mlp))(*arguments)), bits(want))


def test_rms_norm_and_route_gather_rows_that_are_split():
    mesh, x = make_mesh(2, 2), activations((6, 8), "f4")
    with jax.set_mesh(mesh):
        y, (ids, gates) = jax.jit(lambda x: (rms_norm(x, residual=x), route(x, 3)))(on(mesh, x, P("dp", "tp")))
    for got, want in zip((y, ids, gates), (oracle.rms_norm(x, 1) + x, *experts_oracle.route(x, 3)), strict=True):
        assert relative_error(got, want) <= 1e-5 and got.sharding.spec == P("dp", None)


def test_ragged_dot_on_an_explicit_mesh():
    mesh, stack, x = make_mesh(2, 2), random_stack("f32", E, K, N), activations((6, K), "f4")
    arguments = on(mesh, x, P("dp")), on(mesh, stack.w, EXPERTS), on(mesh, np.array([2, 0, 2, 1], "i4"), P("tp"))
    with jax.set_mesh(mesh):
        got, collectives = run(ragged_dot, *arguments)
    assert relative_error(got, stack.exact(x, np.array([[0], [0], [2], [2], [3], [-1]]))[:, 0]) <= 5e-5
    assert collectives == ["all-gather s32", "all-reduce f32"]


def test_mistakes():
    mesh, w, x = make_mesh(1, 4), random_stack("f32", E, K, N).w, activations((6, K), "f4")
    with pytest.raises(ValueError, match=r"parts a pair.*must divide 6"):
        expert_matmul(x, on(mesh, w, OUTPUTS), IDS, glu="silu")
    with pytest.raises(ValueError, match="XLA would gather the weight"):
        expert_matmul(x, on(make_mesh(1, 2, AxisType.Auto), w, EXPERTS), IDS)

    w = on(mesh, w, INPUTS)
    for name, value in {"bias": jnp.ones((E, N)), "glu": "silu", "residual": jnp.ones((6, 2, N))}.items():
        product = functools.partial(expert_matmul, ids=IDS, **{name: value})
        mapped = jax.shard_map(product, mesh=mesh, in_specs=(P(None, "tp"), specs(w)), out_specs=P())
        with pytest.raises(ValueError, match=f"so {name} would apply to a part of the sum"):
            jax.eval_shape(mapped, on(mesh, x, P(None, "tp")), w)
