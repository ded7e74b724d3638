"""Chooses the GPU architectures to compile for, and the nvcc to do it with.

The build backend imports this to learn what to install. CMake runs it, with the requested architectures as
the argument, and reads the answer as `architectures;nvcc;gencode flag;...`.
"""

import importlib.metadata
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

VARIABLE = "JAX_NVFP4_ARCHITECTURES"

# Machine code runs on later GPUs of its major version: 80 serves sm_89, and 120 serves sm_121. The PTX is
# a by-product of compiling 80, and serves any other major version.
ALL = ["80", "90a", "100", "120", "80-ptx"]
OLDEST = 80
OLDEST_CUDA = (12, 5)  # the first with cudaGetDriverEntryPointByVersion


class ToolchainError(SystemExit):
    """Ends the build with a message in place of a traceback."""


def architectures(request: str) -> list[str]:
    """The architectures that `request` names, or the default if it is empty. `[]` is the reference alone."""
    request = request.strip()
    if request == "none":
        return []
    if sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64"):
        if request:
            raise ToolchainError(
                f"{VARIABLE} is {request!r}, but JAX runs CUDA only on Linux (x86_64 or aarch64). "
                "Unset it to install the reference alone."
            )
        return []
    if not request:
        return _present() or ALL
    if request == "all":
        return ALL

    names = [name.strip() for name in request.split(",")]
    for name in names:
        match = re.fullmatch(r"([1-9]\d{1,2})(-ptx)?|90a", name)
        if not match or _capability(name) < OLDEST:
            raise ToolchainError(
                f"{VARIABLE} has {name!r}. It takes 'all', 'none', or a comma-separated list of compute "
                f"capabilities from {OLDEST} up, such as '80', '90a' (Hopper) or '80-ptx' (PTX only)."
            )
    return list(dict.fromkeys(names))


def system_nvcc(names: list[str]) -> Path | None:
    """The installed nvcc, if one can compile for `names`. CUDACXX overrides the search."""
    if chosen := os.environ.get("CUDACXX"):
        if problem := _objection(chosen, names):
            raise ToolchainError(f"CUDACXX is {chosen!r}, which {problem}. Correct it or unset it.")
        return Path(shutil.which(chosen) or chosen)
    home = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    for candidate in ("nvcc", f"{home}/bin/nvcc"):
        if (found := shutil.which(candidate)) and not _objection(found, names):
            return Path(found)
    return None


def wheel_nvcc(names: list[str]) -> Path:
    """The nvcc of NVIDIA's compiler wheels in this Python environment."""
    try:
        wheel = importlib.metadata.distribution("nvidia-cuda-nvcc")
    except importlib.metadata.PackageNotFoundError:
        raise ToolchainError(
            f"Found no nvcc (CUDA {_dotted(OLDEST_CUDA)} or later) that compiles for {','.join(names)}. Set CUDACXX "
            "to one, or install with pip's build isolation, which fetches NVIDIA's compiler."
        ) from None
    nvcc = Path(str(wheel.locate_file("nvidia/cu13/bin/nvcc")))
    if problem := _objection(str(nvcc), names):
        raise ToolchainError(f"The nvcc of nvidia-cuda-nvcc {wheel.version} {problem}. Check {VARIABLE}.")
    return nvcc


def driver_cuda() -> int | None:
    """The newest major version of CUDA that this machine's driver runs, if it reports one."""
    version = re.search(r"CUDA (?:\w+ )?Version: *(\d+)", _output("nvidia-smi"))
    return int(version[1]) if version else None


def gpus() -> list[int]:
    """The compute capabilities of this machine's GPUs, such as 90, in ascending order."""
    report = _output("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
    return sorted({int(major + minor) for major, minor in re.findall(r"^(\d+)\.(\d)$", report, re.M)})


def gencode(name: str) -> str:
    """The nvcc flag for one architecture."""
    target = name.removesuffix("-ptx")
    return f"-gencode=arch=compute_{target},code={'sm' if target == name else 'compute'}_{target}"


def _capability(name: str) -> int:
    return int(name.removesuffix("-ptx").removesuffix("a"))


def _present() -> list[str]:
    """The architectures of this machine's GPUs."""
    found = gpus()
    if found and found[-1] < OLDEST:
        raise ToolchainError(
            f"This machine's GPU is sm_{found[-1]}, and the kernels need sm_{OLDEST} or later. "
            f"Set {VARIABLE}=none to install the reference alone."
        )
    return ["90a" if capability == 90 else str(capability) for capability in found if capability >= OLDEST]


def _objection(nvcc: str, names: list[str]) -> str | None:
    """Why `nvcc` cannot compile for `names`, or None if it can."""
    release = _release(nvcc)
    if release is None:
        return "is not an nvcc that runs"
    if release < OLDEST_CUDA:
        return f"is of CUDA {_dotted(release)}, and the kernels need {_dotted(OLDEST_CUDA)} or later"
    known = _output(nvcc, "--list-gpu-code").split()
    if missing := [name for name in names if f"sm_{_capability(name)}" not in known]:
        return f"cannot compile for {','.join(missing)}; it knows {', '.join(known)}"
    return None


def _release(nvcc: str) -> tuple[int, int] | None:
    """The major and minor version of `nvcc`, or None if it is something else."""
    release = re.search(r"release (\d+)\.(\d+)", _output(nvcc, "--version"))
    return (int(release[1]), int(release[2])) if release else None


def _dotted(release: tuple[int, int]) -> str:
    return ".".join(map(str, release))


def _check_driver(nvcc: Path) -> None:
    """A driver runs what any toolkit of its own major version compiles, but nothing of a later one."""
    driver, release = driver_cuda(), _release(str(nvcc))
    if driver is None or release is None or driver >= release[0]:
        return
    remedy = "Update the driver"
    if driver >= OLDEST_CUDA[0]:
        oldest = _dotted(max(OLDEST_CUDA, (driver, 0)))
        remedy += f", or set CUDACXX to the nvcc of a CUDA {driver} toolkit, {oldest} or later"
    raise ToolchainError(
        f"This machine's driver runs CUDA {driver}, but the nvcc at hand, {nvcc}, is of CUDA {_dotted(release)}. "
        f"{remedy}."
    )


def _output(*command: str) -> str:
    """What `command` prints, or nothing if it is absent or fails."""
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return ""


def main(request: str = "") -> None:
    names = architectures(request)
    if not names:
        print("none")
        return
    nvcc = system_nvcc(names) or wheel_nvcc(names)
    if not request:  # a build that names its architectures may be meant for another machine
        _check_driver(nvcc)
    print(",".join(names), nvcc, *map(gencode, names), sep=";")


if __name__ == "__main__":
    main(*sys.argv[1:])
