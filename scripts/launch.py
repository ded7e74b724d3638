"""Brings the editable install in this Python up to date, then runs the demo or the tests.

`scripts/demo` and `scripts/test` call this with their virtual environment's Python.
"""

import hashlib
import os
import re
import shlex
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# What pip was last asked for. The two are apart, so that more requirements do not mean another build.
BUILD_STAMP = Path(sys.prefix) / "jax_nvfp4.build"
REQUIREMENTS_STAMP = Path(sys.prefix) / "jax_nvfp4.requirements"

sys.path.insert(0, str(ROOT / "cmake"))
import toolchain  # noqa: E402


def digest(files: list[Path]) -> str:
    """A hash of the files' paths and contents."""
    parts = [(str(file), file.read_bytes()) for file in sorted(files) if file.is_file()]
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def sources() -> str:
    """Changes with anything that the extension or the package's metadata is made from."""
    patterns = ["pyproject.toml", "CMakeLists.txt", "cmake/*.py", "cc/**/*"]
    return digest([file for pattern in patterns for file in ROOT.glob(pattern)])


def installed() -> str:
    """Changes when something else installs or removes the package."""
    return digest(list(Path(sysconfig.get_path("platlib")).glob("jax_nvfp4-*.dist-info/RECORD")))


def requirements(extras: list[str]) -> set[str]:
    """What the package needs with these extras, apart from itself."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    found = set(project["dependencies"])
    for requirement in (one for extra in extras for one in project["optional-dependencies"][extra]):
        other_extras = re.fullmatch(r"jax-nvfp4\[(.*)\]", requirement)
        found |= requirements(other_extras[1].split(",")) if other_extras else {requirement}
    return found


def pip_install(*arguments: str) -> None:
    if status := subprocess.call([sys.executable, "-m", "pip", "install", "--disable-pip-version-check", *arguments]):
        sys.exit(status)


def read_stamp(stamp: Path) -> list[str]:
    return stamp.read_text().splitlines() if stamp.exists() else []


def install_requirements(wanted: set[str]) -> None:
    present = set(read_stamp(REQUIREMENTS_STAMP))
    if not wanted <= present:
        pip_install(*sorted(wanted))
        REQUIREMENTS_STAMP.write_text("\n".join(sorted(present | wanted)))


def build(architectures: str, *, any_build_will_do: bool) -> None:
    """Makes the editable install, unless the stamp says that the last one had the same inputs."""
    inputs, stamp = sources(), read_stamp(BUILD_STAMP)
    if stamp[:-1] == [installed(), inputs] and (any_build_will_do or stamp[-1] == architectures):
        return
    print(f"Installing jax_nvfp4 into {sys.prefix} with {toolchain.VARIABLE}={architectures}", flush=True)
    if architectures != "none":
        print("Compiling the kernels, which takes minutes. Later runs skip it.", flush=True)
    BUILD_STAMP.unlink(missing_ok=True)
    pip_install("--no-deps", "--editable", str(ROOT))
    BUILD_STAMP.write_text("\n".join([installed(), inputs, architectures]))


def demo(*arguments: str) -> list[str]:
    """The arguments of `jax-nvfp4`, from a question and options of `generate`. Either may be left out."""
    question = [] if arguments and not arguments[0].startswith("-") else ["What is the capital of France?"]
    options = ["--quantize", "nvfp4", "--max-new-tokens", "32"]  # a CPU takes a second or so for each
    return ["generate", *options, "HuggingFaceTB/SmolLM2-135M-Instruct", *question, *arguments]


def main(task: str, *arguments: str) -> None:
    request = os.environ.get(toolchain.VARIABLE, "")
    names = toolchain.architectures(request)
    gpu = bool(names and toolchain.gpus())
    if names and not gpu and not request:
        # No kernel can run here. The demo needs none, and the tests of the host code need one architecture.
        names = ["80"] if task == "test" else []
        os.environ[toolchain.VARIABLE] = ",".join(names) or "none"

    if task == "test":
        wanted = requirements(["test"])
    else:  # the demo's model is no GGUF file
        wanted = {one for one in requirements(["models"]) if not one.startswith("gguf")}
    if gpu:
        wanted |= requirements(["cuda12" if toolchain.driver_cuda() == 12 else "cuda13"])
    install_requirements(wanted)
    build(",".join(names) or "none", any_build_will_do=not names and not request)

    if task == "test":
        command = ["-m", "pytest", *(["--require-gpu"] if gpu else []), *arguments]
    else:
        command = ["-m", "jax_nvfp4", *demo(*arguments)]
        print("The model downloads once (270 MB). XLA compiles it on each run, before the first word.", flush=True)
        print("$ jax-nvfp4", shlex.join(demo(*arguments)), flush=True)
    os.execv(sys.executable, [sys.executable, *command])


if __name__ == "__main__":
    main(*sys.argv[1:])
