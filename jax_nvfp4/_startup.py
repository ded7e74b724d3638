"""Lets Ctrl-C end the command line quietly while JAX is being imported.

Python imports the package, and with it JAX, before `__main__.py` can catch anything. So the package imports this module
first. In any program but the command line, it does nothing.
"""

import os
import signal
import sys
import threading


def _is_command_line() -> bool:
    program = sys.argv[0] if sys.argv else ""
    if program == "-m":  # Python is still looking for the module, whose name came just before its arguments
        return sys.orig_argv[-len(sys.argv)] in ("jax_nvfp4", "-mjax_nvfp4")
    return os.path.basename(program) == "jax-nvfp4"


def _exit_at_once(*_: object) -> None:
    os._exit(130)  # an exception could surface as an ImportError, or be swallowed


def finish() -> None:
    """From here on, Ctrl-C raises KeyboardInterrupt as usual."""
    if signal.getsignal(signal.SIGINT) is _exit_at_once:
        signal.signal(signal.SIGINT, signal.default_int_handler)


if (
    _is_command_line()
    and threading.current_thread() is threading.main_thread()
    and signal.getsignal(signal.SIGINT) is signal.default_int_handler
):
    signal.signal(signal.SIGINT, _exit_at_once)
