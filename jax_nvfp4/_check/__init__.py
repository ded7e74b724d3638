"""`jax-nvfp4 check`: whether the kernels are right on this GPU, and how fast they are."""

import ctypes
import os
import platform
import shutil
import subprocess
import textwrap
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import jax

from jax_nvfp4._base import extension
from jax_nvfp4._check import operations, speed
from jax_nvfp4._check.case import Case, Fields

_SHOWN = 8  # failures of one operation


def _driver() -> str:
    version = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    release = []
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
        release = subprocess.run(query, capture_output=True, text=True, check=False).stdout.splitlines()[:1]
    return ", ".join([*release, f"up to CUDA {version.value // 1000}.{version.value % 1000 // 10}"])


def machine() -> Iterator[tuple[str, str]]:
    """What a bug report needs beyond `jax-nvfp4 info`."""
    gpu = extension.load().gpu()
    launch = "with" if gpu["dependent_launch"] else "no"
    yield "gpu", f"{gpu['sms']} SMs, {gpu['shared_bytes']} bytes of shared memory a CTA, {launch} dependent launch"
    yield "driver", _driver()
    yield "plugin", " ".join(jax.devices()[0].client.platform_version.split())
    yield "python", f"{platform.python_version()} on {platform.platform()}"
    if flags := os.environ.get("XLA_FLAGS"):
        yield "XLA_FLAGS", flags


def _print_verdict(operation: str, cases: list[Case]) -> None:
    failures = [failure for case in cases for failure in case.failures]
    worst = max(case.worst for case in cases)
    summary = f"{sum(case.comparisons for case in cases)} comparisons"
    summary += f", errors up to {worst:.0%} of their bounds" if worst and not failures else ""
    print(f"{operation:<16} {f'{len(failures)} FAILED' if failures else 'ok'}, {summary}", flush=True)
    for failure in failures[:_SHOWN]:
        print(textwrap.indent(failure, "  "), flush=True)
    if len(failures) > _SHOWN:
        print(f"  and {len(failures) - _SHOWN} more, in: {'; '.join(case.name for case in cases if case.failures)}")


def run(gpu: Fields, implementation: str = "cuda") -> None:
    """Prints a verdict for each operation, and then the speeds. It raises at the end if anything has failed."""
    start, failed = time.perf_counter(), []
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, 8))  # most of the time goes into compiling
    try:
        started = {
            check.__name__: [pool.submit(Case(gpu, implementation).run, check, *each) for each in arguments]
            for check, arguments in operations.CHECKS.items()
        }
        for operation, futures in started.items():
            cases = [future.result() for future in futures]
            _print_verdict(operation, cases)
            failed += [operation] * any(case.failures for case in cases)
    finally:
        pool.shutdown(cancel_futures=True)

    timing = Case(gpu, implementation).run(speed.print_speeds)
    if timing.failures:
        _print_verdict("speed", [timing])
        failed.append("speed")
    if failed:
        raise RuntimeError(f"the check failed for {', '.join(failed)}; a bug report needs all of its output")
    print(f"\nAll passed, in {time.perf_counter() - start:.0f} s.")
