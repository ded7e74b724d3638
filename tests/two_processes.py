"""Runs a script of this folder as both processes of a `jax.distributed` job."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import jax_nvfp4


def run_in_two_processes(name):
    """Gives each one's output. The script's arguments are the coordinator's address and its own rank."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    script = Path(__file__).with_name(name)
    paths = [str(Path(jax_nvfp4.__file__).parents[1]), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    processes = [
        subprocess.Popen([sys.executable, script, address, str(rank)], stdout=subprocess.PIPE, env=environment)
        for rank in (0, 1)
    ]
    try:
        outputs = [process.communicate(timeout=240)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0]
    return outputs
