"""What `scripts/demo` and `scripts/test` ask of pip, which here only takes notes."""

import re

import launch
import pytest


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts a task on a machine with these GPUs. Returns the packages that it installs, and what it builds for."""
    for stamp in ("BUILD_STAMP", "REQUIREMENTS_STAMP"):
        monkeypatch.setattr(launch, stamp, tmp_path / stamp)
    monkeypatch.setattr(launch.os, "execv", lambda *_: None)
    monkeypatch.setattr(launch.toolchain, "driver_cuda", lambda: 13)

    def start(task, gpus=(), status=0):
        packages, builds = set(), []

        def pip(command):
            if "--editable" in command:
                builds.append(launch.os.environ[launch.toolchain.VARIABLE] or "this GPU")
                return status
            packages.update(re.match(r"[\w\[\]-]+", word)[0] for word in command[4:] if not word.startswith("-"))
            return 0

        monkeypatch.setenv(launch.toolchain.VARIABLE, "")
        monkeypatch.setattr(launch.toolchain, "gpus", lambda: list(gpus))
        monkeypatch.setattr(launch.subprocess, "call", pip)
        launch.main(task)
        return packages, builds

    return start


pytestmark = pytest.mark.skipif(launch.sys.platform != "linux", reason="the kernels are built only on Linux")
DEMO = {"jax", "ml_dtypes", "numpy", "huggingface_hub", "jinja2", "tokenizers"}


def test_with_a_gpu_the_kernels_are_compiled_once(start, capsys):
    assert start("demo", [90]) == (DEMO | {"jax[cuda13]"}, ["this GPU"])
    assert "Compiling the kernels" in capsys.readouterr().out
    packages, builds = start("test", [90])
    assert packages >= DEMO | {"flax", "gguf", "pytest"} and not builds
    assert start("demo", [90]) == start("test", [90]) == (set(), [])


def test_without_a_gpu_only_the_tests_compile(start):
    assert start("demo") == (DEMO, ["none"])
    assert start("test")[1] == ["80"]
    assert start("demo") == start("test") == (set(), [])


def test_a_failed_build_or_changed_source_is_built_again(start, monkeypatch):
    with pytest.raises(SystemExit):
        start("test", status=1)
    assert start("test") == (set(), ["80"])
    monkeypatch.setattr(launch, "sources", lambda: "edited")
    assert start("test") == (set(), ["80"])
