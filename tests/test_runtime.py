"""What the runtime gives an operation that it has never heard of."""

import ast
import dataclasses
import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from oracle import activations, relative_error

import jax_nvfp4
from jax_nvfp4._base import extension
from jax_nvfp4._runtime.declaration import Access, Buffer, Launch
from jax_nvfp4._runtime.operation import Operation

ROW = Buffer(Access.AWAITED, rows=True)


def _turn_reference(keeps_residuals, point, angle):
    (x, y), cos, sin = point, jnp.cos(angle), jnp.sin(angle)
    return [x * cos - y * sin, x * sin + y * cos, cos, sin][: 4 if keeps_residuals else 2]


def _turn_jvp(_, implementation, operands, tangents):
    u, v, cos, sin = TURN(True, implementation, **operands)
    du = dv = jnp.zeros_like(u)
    if "point" in tangents:
        dx, dy = (jnp.zeros_like(u) if tangent is None else tangent for tangent in tangents["point"])
        du, dv = TURN(False, implementation, point=(dx, dy), angle=operands["angle"])
    if "angle" in tangents:
        x, y = operands["point"]
        du, dv = du - (x * sin + y * cos) * tangents["angle"], dv + (x * cos - y * sin) * tangents["angle"]
    return [u, v], [du, dv]


def _turn_transpose(_, implementation, known, linear, cotangents):
    point = tuple(jnp.zeros_like(known["angle"]) if one is None else one for one in cotangents)
    back = TURN(False, implementation, point=point, angle=-known["angle"])
    return {"point": tuple(None if type is None else one for one, type in zip(back, linear["point"], strict=True))}


# It turns points in a plane: a pytree operand, two results, and two residuals that only its derivative asks for.
TURN = Operation(
    name="turn",
    operands={"point": {"x": ROW, "y": ROW}, "angle": ROW},
    results=("u", "v", "cos", "sin"),
    contract=lambda keeps, point, angle: [jax.ShapeDtypeStruct(angle.shape, angle.dtype)] * (4 if keeps else 2),
    reference=_turn_reference,
    jvp=_turn_jvp,
    transpose=_turn_transpose,
)
X, Y, ANGLE, A, B = activations((5, 7), "float32")
TURNED = (X + 1j * Y.astype("f8")) * np.exp(1j * ANGLE.astype("f8"))


def turn(x, y, angle):
    return TURN(False, None, point=(x, y), angle=angle)


def as_complex(pair):
    return np.asarray(pair[0]) + 1j * np.asarray(pair[1])


def test_several_results_have_tangents():
    results, tangents = jax.jvp(lambda y, angle: turn(X, y, angle), [Y, ANGLE], [A, B])
    np.testing.assert_allclose(as_complex(results), TURNED, atol=1e-5)
    np.testing.assert_allclose(as_complex(tangents), 1j * (A * np.exp(1j * ANGLE) + B * TURNED), atol=1e-5)


@pytest.mark.parametrize("argnums", [(0, 1, 2), (1,), (2,)])
@pytest.mark.parametrize("uses_both", [True, False])
def test_several_results_have_cotangents(argnums, uses_both):
    def loss(*arguments):
        u, v = turn(*arguments)
        return (A * u).sum() + ((B * v).sum() if uses_both else 0)

    conjugate = A - 1j * B * uses_both
    derivatives = np.exp(1j * ANGLE.astype("f8")), 1j * np.exp(1j * ANGLE.astype("f8")), 1j * TURNED
    for i, gradient in zip(argnums, jax.jit(jax.grad(loss, argnums))(X, Y, ANGLE), strict=True):
        assert relative_error(gradient, (conjugate * derivatives[i]).real) <= 1e-5


def test_vmap_over_one_leaf_of_an_operand_is_one_call():
    mapped = jax.vmap(turn, (0, None, None))
    assert "scan" not in str(jax.make_jaxpr(mapped)(np.stack([X, A]), Y, ANGLE))
    want = (np.stack([X, A]) + 1j * Y) * np.exp(1j * ANGLE.astype("f8"))
    np.testing.assert_allclose(as_complex(mapped(np.stack([X, A]), Y, ANGLE)), want, atol=1e-5)


def test_an_undeclared_operand_is_refused():
    with pytest.raises(TypeError, match=r"turn declares no operand 'angel'; it has \['point', 'angle'\]"):
        TURN(False, None, point=(X, Y), angel=ANGLE)


def test_just_an_updated_buffer_has_a_result():
    for access, result in ((Access.UPDATED, None), (Access.AWAITED, "out")):
        with pytest.raises(ValueError, match="just UPDATED ones have one"):
            Buffer(access, result)


@pytest.mark.parametrize(
    ("launch", "message"),
    [
        (Launch({"lenght": 7}), "declares no option 'lenght'"),
        (Launch({"length": 7.0}), "option 'length' is 7.0, but it is declared as int"),
        (Launch({"length": 7}, {"spare": jax.ShapeDtypeStruct((7,), "f4")}), "declares no scratch 'spare'"),
    ],
)
def test_a_launch_must_fit_the_declaration(launch, message, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(extension, "TARGETS", [])  # the extension has no step for it
        operation = dataclasses.replace(TURN, options={"length": int}, launch=lambda spec, **_: launch)
    with pytest.raises(TypeError, match=message):
        oracle.cuda_calls(lambda x: operation(False, None, point=(x, x), angle=x), X)


def test_a_symbolic_option_is_named():
    pytest.importorskip("jax_nvfp4._native", reason="this install is the reference alone")
    logits = jax.ShapeDtypeStruct(jax.export.symbolic_shape("2, v"), "f4")
    with pytest.raises(ValueError, match="length is the symbol v; on the GPU it must be a number"):
        jax.export.export(jax.jit(jax_nvfp4.log_softmax), platforms=["cuda"])(logits)


@pytest.mark.parametrize(
    "name", [b"jax_nvfp4._weight\nQuantizedWeight", b"jax_nvfp4._cache\nPagedKVCache"], ids=["weight", "cache"]
)
def test_pickles_find_the_classes_by_their_released_names(name):
    kind = pickle.loads(b"c" + name + b"\n.")
    assert kind in (jax_nvfp4.QuantizedWeight, jax_nvfp4.PagedKVCache) and name in pickle.dumps(kind, 0)


def test_only_its_own_folder_touches_a_weights_leaves():
    package = Path(jax_nvfp4.__file__).parent
    private = {field.name for field in dataclasses.fields(jax_nvfp4.QuantizedWeight)} - {"format"}
    found = [
        f"{path.relative_to(package)}:{node.lineno}"
        for path in package.rglob("*.py")
        if not path.is_relative_to(package / "_weight")
        for node in ast.walk(ast.parse(path.read_text()))
        if (isinstance(node, ast.Attribute) and node.attr in private)
        or (isinstance(node, ast.keyword) and node.arg in private)
    ]
    assert not found
