import jax
import pytest

jax.config.update("jax_num_cpu_devices", 8)  # for the meshes of the sharding tests


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail the GPU tests when there is no GPU")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        if item.config.getoption("--require-gpu"):
            pytest.fail("--require-gpu was given, but JAX finds no GPU", pytrace=False)
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(params=["xla", pytest.param("cuda", marks=pytest.mark.gpu)])
def implementation(request):
    return request.param
