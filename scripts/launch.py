"""Brings the editable install in this Python up to date, then runs the demo or the tests.

`scripts/demo` and `scripts/test` call this with their virtual environment's Python.
"""

import hashlib
import os
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
STAMP = Path(sys.prefix) / "jax_nvfp4.stamp"

sys.path.insert(0, str(ROOT / "cmake"))
import toolchain  # noqa: E402


def digest(files: list[Path]) -> str:
    """A hash of the files' paths and contents."""
    parts = [(str(file), file.read_bytes()) for file in sorted(files) if file.is_file()]
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def sources() -> str:
    """Changes with anything that the extension or the list of requirements is made from."""
    patterns = ["pyproject.toml", "CMakeLists.txt", "cmake/*.py", "cc/**/*"]
    return digest([file for pattern in patterns for file in ROOT.glob(pattern)])


def installed() -> str:
    """Changes when something else installs or removes the package."""
    return digest(list(Path(sysconfig.get_path("platlib")).glob("jax_nvfp4-*.dist-info/RECORD")))


def install(architectures: str, extras: str, *, any_build_will_do: bool) -> None:
    """Runs pip, unless the stamp says that its last run had the same inputs."""
    inputs = [sources(), extras]
    stamp = STAMP.read_text().split() if STAMP.exists() else []
    if stamp[:-1] == [installed(), *inputs] and (any_build_will_do or stamp[-1] == architectures):
        return
    print(f"Installing jax_nvfp4 into {sys.prefix} with {toolchain.VARIABLE}={architectures}", flush=True)
    if architectures != "none":
        print("Compiling the kernels takes minutes. Later runs skip it.", flush=True)
    STAMP.unlink(missing_ok=True)
    pip = [sys.executable, "-m", "pip", "install", "--disable-pip-version-check"]
    if status := subprocess.call([*pip, "--editable", f"{ROOT}[{extras}]"]):
        sys.exit(status)
    STAMP.write_text(" ".join([installed(), *inputs, architectures]))


def demo(*arguments: str) -> list[str]:
    """The arguments of `jax-nvfp4`, from a question and options of `generate`. Either may be left out."""
    question = [] if arguments and not arguments[0].startswith("-") else ["What is the capital of France?"]
    return ["generate", "--quantize", "nvfp4", "HuggingFaceTB/SmolLM2-135M-Instruct", *question, *arguments]


def main(task: str, *arguments: str) -> None:
    request = os.environ.get(toolchain.VARIABLE, "")
    names = toolchain.architectures(request)
    gpu = bool(names and toolchain.gpus())
    if names and not gpu and not request:
        # No kernel can run here. The demo needs none, and the tests of the host code need one architecture.
        names = ["80"] if task == "test" else []
        os.environ[toolchain.VARIABLE] = ",".join(names) or "none"

    # Both tasks install the same extras, so that neither rebuilds what the other has built.
    plugin = "cuda12" if toolchain.driver_cuda() == 12 else "cuda13"
    extras = f"test,{plugin}" if gpu else "test"
    install(",".join(names) or "none", extras, any_build_will_do=not names and not request)

    tests = ["-m", "pytest", "--require-gpu"] if gpu else ["-m", "pytest"]
    command = [*tests, *arguments] if task == "test" else ["-m", "jax_nvfp4", *demo(*arguments)]
    if task == "demo":
        print("$ jax-nvfp4", shlex.join(demo(*arguments)), flush=True)
    os.execv(sys.executable, [sys.executable, *command])


if __name__ == "__main__":
    main(*sys.argv[1:])
