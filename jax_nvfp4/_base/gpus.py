"""Smaller GPUs, whose launch plans the tests and the benchmark can run on a larger one."""

import re

from jax_nvfp4._base import extension

LEAST_SHARED_BYTES = 99 * 1024
LIMITS: dict[str, dict[str, int]] = {
    "GB10": {"sms": 48, "shared_bytes": LEAST_SHARED_BYTES, "dependent_launch": True},
    "RTX 4090": {"sms": 128, "shared_bytes": LEAST_SHARED_BYTES, "dependent_launch": False},
    "A100": {"sms": 108, "shared_bytes": 163 * 1024, "dependent_launch": False},
    "RTX 5090": {"sms": 170, "shared_bytes": LEAST_SHARED_BYTES, "dependent_launch": True},
}


def spelled(name: str) -> str:
    """The table's spelling of a name such as "rtx4090", or `name` if the table lacks it."""
    return next((known for known in LIMITS if re.fullmatch(known.replace(" ", "[ _-]?"), name, re.I)), name)


def plan_for(name: str) -> None:
    """Every call that has not run yet will use no more of the GPU than that one has."""
    extension.load().limit_gpu(**LIMITS[name])
