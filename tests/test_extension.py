"""Finding the extension, choosing the implementation, and reporting both."""

import shutil
import subprocess
import sys
import types

import jax
import numpy as np
import pytest
from oracle import ones

import jax_nvfp4
from jax_nvfp4.__main__ import main
from jax_nvfp4._base import extension, sources


@pytest.fixture(autouse=True)
def forget(monkeypatch):
    """The extension and the environment are read once per process."""
    monkeypatch.delenv("JAX_NVFP4_IMPLEMENTATION", raising=False)
    for name in ("load", "default_implementation"):
        monkeypatch.setattr(extension, name, getattr(extension, name).__wrapped__)


def lower_for_cuda():
    function = jax.jit(lambda x, w: jax_nvfp4.matmul(x, w))
    return function.trace(np.ones(32, "bfloat16"), ones(11, 32)).lower(lowering_platforms=("cuda",)).as_text()


def built(**attributes):
    return types.SimpleNamespace(**{"__file__": "_native.so", "SOURCE_DIGEST": "1" * 64, **attributes})


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """A checkout of two sources, whichever way the package under test was installed."""
    (tmp_path / "cc" / "matmul").mkdir(parents=True)
    for name in ("CMakeLists.txt", "cc/module.cc", "cc/matmul/kernel.cuh"):
        (tmp_path / name).write_text(f"// {name}\n")
    monkeypatch.setattr(sources, "FOLDER", tmp_path / "cc")
    return tmp_path


@pytest.mark.parametrize(
    ("native", "message"),
    [
        (None, "extension is missing"),
        (types.SimpleNamespace(INTERFACE=1), "another version's source"),
        (built(), "_native.so, is stale: it was built from other sources than those now in"),
    ],
)
def test_a_missing_or_mismatched_extension_is_an_error_on_cuda(monkeypatch, checkout, native, message):
    monkeypatch.setitem(sys.modules, "jax_nvfp4._native", native)
    with pytest.raises(RuntimeError, match=f"{message}.*Reinstall"):
        lower_for_cuda()


def test_an_extension_for_a_newer_jaxlib_is_an_error(monkeypatch, checkout):
    monkeypatch.setitem(sys.modules, "jax_nvfp4._native", built(SOURCE_DIGEST=sources.digest(), JAXLIB_VERSION="9.0.0"))
    with pytest.raises(RuntimeError, match=r"built for jaxlib 9\.0\.0.*Reinstall"):
        lower_for_cuda()


@pytest.mark.parametrize(
    "change",
    [
        lambda cc: (cc / "matmul/kernel.cuh").write_text("// changed\n"),
        lambda cc: (cc / "matmul/kernel.cuh").rename(cc / "kernel.cuh"),
        lambda cc: (cc / "matmul/kernel.cuh").unlink(),
        lambda cc: (cc / "matmul/new.cu").touch(),
    ],
    ids=["edited", "moved", "removed", "added"],
)
def test_any_change_to_a_source_makes_the_extension_stale(checkout, change):
    native = built(SOURCE_DIGEST=sources.digest())
    for litter in (".DS_Store", "module.cc~", ".#module.cc", "matmul/kernel.cuh.orig"):
        (checkout / "cc" / litter).write_text("not a source")
    extension._check_sources(native)
    change(checkout / "cc")
    with pytest.raises(RuntimeError, match="is stale"):
        extension._check_sources(native)


def test_an_installed_wheel_is_not_compared_with_another_packages_folder(monkeypatch, checkout):
    (checkout / "CMakeLists.txt").unlink()
    native = built(JAXLIB_VERSION="0.1.0", handler=lambda: None)
    monkeypatch.setitem(sys.modules, "jax_nvfp4._native", native)
    monkeypatch.setattr(extension, "TARGETS", [])
    assert extension.load() is native


def test_the_build_computes_the_same_digest_with_the_standard_library_alone(checkout):
    script = checkout / "jax_nvfp4" / "_base" / "sources.py"
    script.parent.mkdir(parents=True)
    shutil.copy(sources.__file__, script)
    subprocess.check_call([sys.executable, "-I", "-S", script, checkout / "digest.cc"])
    assert f'"{sources.digest()}"' in (checkout / "digest.cc").read_text()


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
