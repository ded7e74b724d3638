"""Finding the extension, choosing the implementation, and reporting both."""

import sys
import types

import jax
import numpy as np
import pytest
from oracle import ones

import jax_nvfp4
from jax_nvfp4.__main__ import main
from jax_nvfp4._base import extension


@pytest.fixture(autouse=True)
def forget(monkeypatch):
    """The extension and the environment are read once per process."""
    monkeypatch.delenv("JAX_NVFP4_IMPLEMENTATION", raising=False)
    for name in ("load", "default_implementation"):
        monkeypatch.setattr(extension, name, getattr(extension, name).__wrapped__)


def lower_for_cuda():
    function = jax.jit(lambda x, w: jax_nvfp4.matmul(x, w))
    return function.trace(np.ones(32, "bfloat16"), ones(11, 32)).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize(
    ("native", "message"),
    [
        (None, "extension is missing"),
        (types.SimpleNamespace(INTERFACE=0), "another version's source"),
        (
            types.SimpleNamespace(INTERFACE=extension._INTERFACE, JAXLIB_VERSION="9.0.0"),
            "built for jaxlib 9.0.0",
        ),
    ],
)
def test_a_missing_or_mismatched_extension_is_an_error_on_cuda(monkeypatch, native, message):
    monkeypatch.setitem(sys.modules, "jax_nvfp4._native", native)
    with pytest.raises(RuntimeError, match=f"{message}.*Reinstall"):
        lower_for_cuda()


def test_the_environment_sets_the_default(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "jax_nvfp4._native", None)
    monkeypatch.setenv("JAX_NVFP4_IMPLEMENTATION", "xla")
    assert "dot_general" in lower_for_cuda()
    assert main(["info"]) == 0
    out = capsys.readouterr().out
    assert "no kernels" in out and "JAX_NVFP4_IMPLEMENTATION asks for it" in out


def test_a_bad_default_is_named(monkeypatch, capsys):
    monkeypatch.setenv("JAX_NVFP4_IMPLEMENTATION", "fast")
    with pytest.raises(ValueError, match="JAX_NVFP4_IMPLEMENTATION is 'fast'"):
        lower_for_cuda()
    assert main(["info"]) == 1
    assert capsys.readouterr().err.count("\n") == 1


def test_info_shows_the_device_and_the_path(capsys):
    assert main(["info"]) == 0
    lines = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert lines["device"].startswith(jax.devices()[0].device_kind)
    assert lines["path"].startswith("cuda" if jax.default_backend() == "gpu" else "xla")
    assert lines["build"].startswith(("kernels for", "no kernels"))
