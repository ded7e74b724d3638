import collections
from pathlib import Path

import jax
import pytest

from jax_nvfp4._base import gpus

jax.config.update("jax_num_cpu_devices", 8)  # for the meshes of the sharding tests

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail the GPU tests when there is no GPU")
    parser.addoption("--require-model", action="store_true", help="fail the tests of SmolLM2 when its download fails")
    parser.addoption("--brief", action="store_true", help="run only the first and the last case of each test")
    parser.addoption("--plan-for", type=gpus.spelled, choices=list(gpus.LIMITS), help="run that GPU's launch plans")


def pytest_configure(config):  # in each of xdist's workers too
    if name := config.getoption("--plan-for"):
        try:
            gpus.plan_for(name)
        except RuntimeError as error:
            raise pytest.UsageError(f"--plan-for needs the kernels: {error}") from None


def pytest_report_header(config):
    name = config.getoption("--plan-for")
    return [f"planning for {name}: at most {gpus.LIMITS[name]}"] if name else []


@pytest.hookimpl(trylast=True)  # after -k and -m have chosen
def pytest_collection_modifyitems(config, items):
    if not config.getoption("--brief"):
        return
    cases = collections.defaultdict(list)
    for item in items:
        cases[item.nodeid.partition("[")[0]].append(item)
    kept = {item for own in cases.values() for item in (own[0], own[-1])}
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        if item.config.getoption("--require-gpu"):
            pytest.fail("--require-gpu was given, but JAX finds no GPU", pytrace=False)
        pytest.skip("needs an NVIDIA GPU")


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
