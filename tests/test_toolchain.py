"""The build's choice of a compiler, on made-up machines whose nvcc and nvidia-smi are shell scripts."""

import sys
import sysconfig

import pytest

import toolchain

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the kernels are built only on Linux")


def script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def nvcc(folder, release):
    version = f"Cuda compilation tools, release {release}, V{release}.131"
    return script(folder / "nvcc", f'if [ "$1" = --version ]; then echo "{version}"; else echo sm_80 sm_90; fi')


def h100(folder, driver):
    script(folder / "nvidia-smi", f'if [ $# = 0 ]; then echo "| CUDA Version: {driver} |"; else echo 9.0; fi')


@pytest.fixture
def path(tmp_path, monkeypatch):
    """The only folder on PATH, of a machine that has no toolkit and no compiler wheels."""
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "cuda"))
    monkeypatch.delenv("CUDACXX", raising=False)
    monkeypatch.setattr(sys, "path", [str(tmp_path / "site"), sysconfig.get_path("stdlib")])
    return tmp_path / "bin"


@pytest.fixture
def wheel(path):
    """The nvcc of the compiler wheels, once pip has put them in the build's environment."""
    info = path.parent / "site" / "nvidia_cuda_nvcc-13.0.88.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Name: nvidia-cuda-nvcc\nVersion: 13.0.88\n")
    return nvcc(info.parent / "nvidia" / "cu13" / "bin", "13.0")


@pytest.mark.parametrize(
    ("release", "will_do"),
    [("11.8", False), ("12.0", False), ("12.4", False), ("12.5", True), ("12.10", True), ("13.0", True)],
)
def test_an_old_toolkit_falls_through_to_the_wheels(path, wheel, capsys, release, will_do):
    installed = nvcc(path, release)
    h100(path, "13.0")
    assert toolchain.system_nvcc(["90a"]) == (installed if will_do else None)
    toolchain.main()
    assert capsys.readouterr().out == f"90a;{installed if will_do else wheel};-gencode=arch=compute_90a,code=sm_90a\n"


def test_an_old_nvcc_on_the_path_does_not_hide_cuda_home(path):
    nvcc(path, "12.0")
    newer = nvcc(path.parent / "cuda" / "bin", "12.8")
    assert toolchain.system_nvcc(["80"]) == newer


@pytest.mark.parametrize(
    ("release", "architecture", "message"),
    [
        ("12.4", "90a", "is of CUDA 12.4, and the kernels need 12.5 or later"),
        ("12.5", "120", "cannot compile for 120; it knows sm_80, sm_90"),
        ("unknown", "90a", "is not an nvcc"),
    ],
)
def test_an_unfit_cudacxx_stops_the_build(path, wheel, monkeypatch, release, architecture, message):
    monkeypatch.setenv("CUDACXX", str(nvcc(path, release)))
    with pytest.raises(toolchain.ToolchainError, match=f"CUDACXX is .*{message}"):
        toolchain.main(architecture)


def test_an_old_toolkit_without_the_wheels(path):
    nvcc(path, "12.4")
    with pytest.raises(toolchain.ToolchainError, match=r"Found no nvcc \(CUDA 12.5 or later\)"):
        toolchain.main("80")


@pytest.mark.parametrize(
    ("driver", "remedy"),
    [
        ("12.4", "Update the driver, or set CUDACXX .* CUDA 12 toolkit, 12.5 or later.$"),
        ("11.8", "Update the driver.$"),
    ],
)
def test_an_old_driver_cannot_run_what_the_wheels_compile(path, wheel, capsys, driver, remedy):
    nvcc(path, driver)
    h100(path, driver)
    with pytest.raises(toolchain.ToolchainError, match=f"driver runs CUDA {driver[:2]}, .* of CUDA 13.0. {remedy}"):
        toolchain.main()
    toolchain.main("80")  # for another machine
    assert str(wheel) in capsys.readouterr().out


def test_a_driver_takes_a_later_toolkit_of_its_major_version(path, capsys):
    installed = nvcc(path, "12.8")
    h100(path, "12.2")
    toolchain.main()
    assert str(installed) in capsys.readouterr().out


def test_all_is_every_supported_gpu_whichever_this_machine_has(path):
    h100(path, "13.0")
    assert toolchain.architectures("all") == ["80", "90a", "100", "120", "80-ptx"]
    with pytest.raises(toolchain.ToolchainError, match="has 'all'"):
        toolchain.architectures("all,89")
