"""The kernels give the bits that release 0.1.0 gave."""

from pathlib import Path

import jax
import pytest
from ragged_calls import GROUPS

STORED = (Path(__file__).parent / "data" / "ragged_digests.txt").read_text().splitlines()


@pytest.mark.gpu
@pytest.mark.parametrize("group", GROUPS)
def test_ragged_calls(group):
    if jax.devices()[0].compute_capability != "9.0":
        pytest.skip("the digests are those of Hopper's tensor cores")
    assert list(GROUPS[group]()) == [line for line in STORED if line.startswith(group)]
