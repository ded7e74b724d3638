"""What was written for release 0.1.0, or by it, keeps working. That release made every file of its folder in data/."""

import json
import pickle

import checkpoints
import interface
import jax
import numpy as np
import oracle
import pytest

import jax_nvfp4
from jax_nvfp4 import models
from jax_nvfp4.__main__ import _parser
from jax_nvfp4._weight.convert import from_dense

RELEASE = checkpoints.DATA / "release_0.1.0"
INTERFACE = json.loads((RELEASE / "interface.json").read_text())
LEAVES = checkpoints.read(RELEASE / "packed_v1.safetensors")


def test_the_interface_has_only_grown():
    today = interface.signatures() | {f"jax-nvfp4 {name}": own for name, own in interface.commands().items()}
    assert not INTERFACE.keys() - today.keys()
    breaks = [
        f"{name} {fault}"
        for name, old in INTERFACE.items()
        for fault in (interface.command_breaks if " " in name else interface.signature_breaks)(old, today[name])
    ]
    assert not breaks


@pytest.mark.parametrize("command", [name for name in INTERFACE if " " in name])
def test_every_abbreviation_still_means_its_flag(command, capsys):
    old = INTERFACE[command]
    start = [command.split()[1], *(name for name in old if name.startswith("argument"))]

    def meaning(*arguments):
        try:
            return vars(parser.parse_args([*start, *arguments]))
        except SystemExit as end:  # of --help
            assert end.code == 0, capsys.readouterr().err
            return capsys.readouterr().out

    parser, flags = _parser(), [name for name in old if name.startswith("--")]
    for flag in flags:
        values = (old[flag]["choices"] or ["7"])[:1] * old[flag]["takes_a_value"]
        for short in (flag[:end] for end in range(3, len(flag))):
            if sum(other.startswith(short) for other in flags) == 1:
                assert meaning(short, *values) == meaning("=".join([short, *values])) == meaning(flag, *values)


def test_an_nnx_layer_has_its_attributes():
    layer = jax_nvfp4.nnx.Linear(oracle.ones(5, 32), np.full(5, 2, "f4"), dtype="bfloat16")
    assert (layer.in_features, layer.out_features, layer.use_bias, layer.dtype) == (32, 5, True, "bfloat16")
    assert layer.kernel[...].shape == (32, 5) and layer.bias[...].tolist() == [2] * 5


@pytest.mark.parametrize(
    ("later", "faults"),
    [
        (lambda x, y=1, *, z=2, more=3, **others: 0, []),
        (lambda x=0, y=1, more=3, z=2: 0, []),
        (lambda x, *, z=2: 0, ["has lost y"]),
        (lambda x, more=3, y=1, *, z=2: 0, ["has moved y"]),
        (lambda x, *, y=1, z=2: 0, ["takes y as KEYWORD_ONLY, not POSITIONAL_OR_KEYWORD"]),
        (lambda x, y=5, *, z: 0, ["has y=5, not 1", "has z=required, not 2"]),
        (lambda x, y=1, *, z=2, more: 0, ["requires more"]),
    ],
)
def test_which_changes_of_a_signature_are_breaks(later, faults):
    old, new = map(interface.parameters, (lambda x, y=1, *, z=2: 0, later))
    assert list(interface.signature_breaks(old, new)) == faults


@pytest.mark.parametrize(
    ("change", "faults"),
    [
        ({"choices": ["nvfp4", "fp8"]}, []),
        ({"choices": ["fp8"]}, ["has fewer choices for --quantize"]),
        ({"default": "nvfp4"}, ["has --quantize nvfp4, not None"]),
        ({"required": True}, ["requires --quantize"]),
        ({"takes_a_value": False}, ["has changed whether --quantize takes a value"]),
    ],
)
def test_which_changes_of_a_flag_are_breaks(change, faults):
    old = INTERFACE["jax-nvfp4 generate"]
    assert list(interface.command_breaks(old, old | {"--quantize": old["--quantize"] | change})) == faults


def stored(name):
    """The weight that today's code makes from the source of the leaves of `name`, and its `[K, N]` values."""
    format = name.partition("+")[0]
    source = {key.rpartition("/")[2]: value for key, value in LEAVES.items() if key.startswith(f"{name}/source/")}
    if format == "nvfp4":
        values = oracle.nvfp4_values(source["codes"], source["scales"]).T * source["scale"]
        factors = source.get("pre_quant_scale")
        w = jax_nvfp4.from_nvfp4(source["codes"], source["scales"], source["scale"], pre_quant_scale=factors)
        return w, values if factors is None else values * factors[:, None]
    if format == "fp8":
        return jax_nvfp4.from_fp8(source["codes"], source["scale"]), oracle.E4M3[source["codes"]].T * source["scale"]
    if format == "f32":  # which only a file gives
        return from_dense(source["dense"].T), source["dense"].astype("f8")
    if format in ("bf16", "f16"):
        return jax_nvfp4.quantize(source["dense"], format), source["dense"].astype("f8")
    return jax_nvfp4.from_gguf(source["blocks"], format), oracle.ggml_values(source["blocks"], format).T


@pytest.mark.parametrize("name", sorted({key.partition("/")[0] for key in LEAVES}))
def test_stored_leaves_restore(name, implementation):
    """As a pytree checkpoint does it: by key path, into a weight of the same format and shape."""
    template, values = stored(name)

    def restore(path, leaf):
        old = LEAVES[f"{name}/leaves{jax.tree_util.keystr(path)}"]
        assert (old.shape, old.dtype) == (leaf.shape, leaf.dtype)
        return jax.numpy.asarray(old)

    w = jax.tree.map_with_path(restore, template)
    assert len(jax.tree.leaves(w)) == sum(key.startswith(f"{name}/leaves") for key in LEAVES)
    np.testing.assert_allclose(jax_nvfp4.dequantize(w), values, rtol=2e-7)
    x = oracle.activations((3, len(values)), "float32")
    product = jax_nvfp4.matmul(x, w, implementation=implementation)
    assert oracle.relative_error(product, x.astype("f8") @ values) <= 5e-5


def test_pickles_open():
    w, cache, generation = pickle.loads((RELEASE / "objects.pickle").read_bytes())
    np.testing.assert_allclose(jax_nvfp4.dequantize(w), stored("nvfp4+awq")[1], rtol=2e-7)
    assert isinstance(cache, jax_nvfp4.PagedKVCache) and cache.k.shape == cache.v.shape == (1, 16, 1, 64)
    assert [np.unique(leaf).tolist() for leaf in jax.tree.leaves(cache)] == [[1], [-2], [0.5], [0.25]]
    assert isinstance(generation, models.Generation)
    assert (generation.tokens, generation.logprobs[0].tolist()) == ([[7, 2]], [-1.5, -0.25])
    assert generation.finish_reasons == generation.top_logprobs == ()


def test_generate_takes_the_arguments_that_it_took():
    model = models.load(RELEASE / "quantized")
    [[first]] = model.generate([[1, 2]], 1, on_token=False).tokens
    assert model.generate([[1, 2]], 5, end_tokens=f"{first},95".split(",")).tokens == [[first]]
    with pytest.warns(UserWarning, match="end_tokens holds -1, which ends nothing: the model's tokens are 0 to 95"):
        assert len(model.generate([[1, 2]], 5, end_tokens=[-1]).tokens[0]) == 5


def test_a_quantized_folder_has_all_its_tensors():
    raw, loaded = checkpoints.read(RELEASE / "quantized"), jax_nvfp4.load_weights(RELEASE / "quantized")
    assert loaded.keys() == checkpoints.read(checkpoints.DATA / "llama3_bf16").keys()
    for name, got in loaded.items():
        want = raw[name]
        if f"{name}_scale" in raw:
            want = oracle.nvfp4_values(want, raw[f"{name}_scale"].view("u1")) * raw[f"{name}_scale_2"]
        got = checkpoints.rows(got) if isinstance(got, jax_nvfp4.QuantizedWeight) else np.asarray(got)
        np.testing.assert_allclose(got.astype("f8"), want.astype("f8"), rtol=2e-7, err_msg=name)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_quantized_folder_gives_its_logits():
    want = checkpoints.read(RELEASE / "quantized.expected.safetensors")
    got = models.load(RELEASE / "quantized").logits(want["tokens"][None])[0]
    assert oracle.relative_error(got, want["logits"]) <= 1.5e-2
