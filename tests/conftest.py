import contextlib
import os
from pathlib import Path

import jax
import jaxlib
import pytest

from jax_nvfp4._base import gpus

jax.config.update("jax_num_cpu_devices", 8)  # for the meshes of the sharding tests

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail the GPU tests when there is no GPU")
    parser.addoption("--require-model", action="store_true", help="fail the tests of SmolLM2 when its download fails")
    parser.addoption("--brief", action="store_true", help="run only the last case of each test")
    parser.addoption("--optimize", action="store_true", help="compile for the CPU as users do, which takes longer")
    parser.addoption("--plan-for", type=gpus.spelled, choices=list(gpus.LIMITS), help="run that GPU's launch plans")


def pytest_configure(config):  # in each of xdist's workers too
    if not config.getoption("--optimize"):
        flags = ["--xla_cpu_parallel_codegen_split_count=1"]
        if jaxlib.__version__.startswith("0.10."):  # later versions abort on this flag
            flags.append("--xla_cpu_use_fusion_emitters=false")
        os.environ["XLA_FLAGS"] = " ".join([*flags, os.environ.get("XLA_FLAGS", "")]).strip()
    if name := config.getoption("--plan-for"):
        try:
            gpus.plan_for(name)
        except RuntimeError as error:
            raise pytest.UsageError(f"--plan-for needs the kernels: {error}") from None


def pytest_report_header(config):
    name = config.getoption("--plan-for")
    return [f"planning for {name}: at most {gpus.LIMITS[name]}"] if name else []


def lacks_its_gpu(item):
    return item.get_closest_marker("gpu") and jax.default_backend() != "gpu"


@pytest.hookimpl(trylast=True)  # after -k and -m have chosen
def pytest_collection_modifyitems(config, items):
    if not config.getoption("--brief"):
        return
    in_order = sorted(items, key=lambda item: not lacks_its_gpu(item))  # a case that can run comes last
    kept = set({item.nodeid.partition("[")[0]: item for item in in_order}.values())
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


def pytest_runtest_setup(item):
    if lacks_its_gpu(item):
        if item.config.getoption("--require-gpu"):
            pytest.fail("--require-gpu was given, but JAX finds no GPU", pytrace=False)
        pytest.skip("needs an NVIDIA GPU")


@contextlib.contextmanager
def optimizer(on):
    """Switches LLVM's optimizer for what is compiled inside, subprocesses included. Compiled programs are kept."""
    name = "jax_disable_most_optimizations"
    before = jax.config.read(name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(name.upper(), str(not on))
        jax.config.update(name, not on)
        try:
            yield
        finally:
            jax.config.update(name, before)


@pytest.fixture(scope="session", autouse=True)
def quick_compiles(request):
    """Most tests run a small program once, so compiling it is most of their time. A GPU's programs stay optimized."""
    is_quick = jax.default_backend() == "cpu" and not request.config.getoption("--optimize")
    with optimizer(on=False) if is_quick else contextlib.nullcontext():
        yield


@pytest.fixture
def optimized():
    """For a test that inspects the compiler's work, or whose programs take longer to run than to compile."""
    with optimizer(on=True):
        yield


@pytest.fixture(params=["xla", pytest.param("cuda", marks=pytest.mark.gpu)])
def implementation(request):
    return request.param


@pytest.fixture(scope="session")
def smollm2(request):
    """The folder of SmolLM2 in Hugging Face's cache. Every test that needs the model or its tokenizer takes this.

    pytest remembers a skip, so a machine without a network tries once.
    """
    import huggingface_hub

    try:
        folder = Path(huggingface_hub.snapshot_download(SMOLLM2, allow_patterns=["*.json", "model.safetensors"]))
        (folder / "model.safetensors").stat()  # offline, the client may return a folder that it never filled
    except Exception as error:  # the client lets through those of whichever HTTP library it uses
        if request.config.getoption("--require-model"):
            raise
        pytest.skip(f"needs {SMOLLM2}, which is not in the cache and did not download ({type(error).__name__})")
    return folder
