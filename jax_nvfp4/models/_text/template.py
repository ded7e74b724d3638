"""Applies chat templates, within limits of time and memory. Importing this needs the jinja2 package.

A template is a program that came with a download. Jinja's sandbox keeps it from files, but not from looping for ever or
from asking for `'a' * 10**12`, and only the operating system can stop every such case. So templates run in a process
of their own, `template_worker.py`, which starts on first use and then serves every call.
"""

import atexit
import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from typing import Any

from jax_nvfp4.models._text import template_worker


class _Worker:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[str] | None = None

    def ask(self, request: str) -> dict[str, str]:
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self.stop()
                self._process = _start()
            process, answer = self._process, ""
            assert process.stdin and process.stdout
            try:
                with contextlib.suppress(BrokenPipeError):  # it has ended, and its exit status says why
                    print(request, file=process.stdin, flush=True)
                answer = process.stdout.readline()
            finally:
                # After Ctrl-C too: the next request must not get this one's answer.
                if not answer.endswith("\n"):
                    self.stop()
        return json.loads(answer) if answer.endswith("\n") else {"error": _why_it_ended(process.returncode)}

    def stop(self) -> None:
        if self._process is not None:
            with contextlib.suppress(BrokenPipeError), self._process:  # which closes the pipes and waits
                self._process.kill()
            self._process = None


def _start() -> subprocess.Popen[str]:
    return subprocess.Popen(
        [sys.executable, "-P", template_worker.__file__],  # -P: the script's neighbours must not hide other modules
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        encoding="ascii",
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        start_new_session=True,  # out of reach of the terminal's Ctrl-C
    )


def _why_it_ended(status: int) -> str:
    if sys.platform != "win32" and status == -signal.SIGPROF:
        return f"it ran past the limit of {template_worker.MAX_CPU_SECONDS} seconds"
    return f"the process that ran it ended with status {status}"


_worker = _Worker()
atexit.register(_worker.stop)
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_worker.forget)  # a child starts its own


def render(template: str, variables: dict[str, Any]) -> str:
    """Raises ValueError if the template fails, and TypeError for variables that JSON cannot hold."""
    answer = _worker.ask(json.dumps([template, variables]))
    if "error" in answer:
        raise ValueError(answer["error"])
    return answer["text"]
