"""A folder that gets its contents whole or not at all."""

import os
import secrets
import shutil
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

# Ctrl-C, `kill`, and a terminal that closes. Windows has no SIGHUP.
_STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


def check(out: Path) -> None:
    """`out` must be new, an empty folder, or a link to one."""
    if out.is_dir():
        if (entry := next(out.iterdir(), None)) is not None:
            raise FileExistsError(f"{out} already exists and holds {entry.name}; name a new folder, or an empty one")
    elif out.exists():
        raise FileExistsError(f"{out} already exists and is not a folder; name a new folder, or an empty one")
    elif out.is_symlink():
        raise FileNotFoundError(f"{out} is a link to {out.readlink()}, which does not exist; create that folder first")
    elif not out.parent.is_dir():
        raise FileNotFoundError(f"the folder {out.parent} does not exist; create it first")
    written_in = out if out.is_dir() else out.parent
    if not os.access(written_in, os.W_OK | os.X_OK):
        raise PermissionError(f"the folder {written_in} is not writable")


@contextmanager
def filling(out: Path, last: str) -> Iterator[Path]:
    """Yields a hidden folder, whose files appear in `out` once they are all written. An error leaves nothing.

    A new `out` is that folder, renamed. An existing one must stay itself, since it may be a mount point or a shell's
    working folder, and has a mode and an owner. So the files move into it, the one named `last` after the others.
    """
    check(out)  # again, since the work before this can take minutes
    exists = out.is_dir()
    partial = (out if exists else out.parent) / f".jax-nvfp4.{secrets.token_hex(4)}.partial"
    moved: list[Path] = []
    try:
        partial.mkdir()
        yield partial
        if exists:
            for file in sorted(partial.iterdir(), key=lambda file: file.name == last):
                if os.path.lexists(out / file.name):
                    raise FileExistsError(f"{out / file.name} has appeared meanwhile; name a new folder")
                moved.append(out / file.name)
                file.rename(out / file.name)
            partial.rmdir()
        else:
            check(out)
            partial.rename(out)
    except BaseException:
        for file in moved:
            file.unlink(missing_ok=True)
        shutil.rmtree(partial, ignore_errors=True)
        raise


@contextmanager
def signals_interrupt() -> Iterator[None]:
    """Makes a request to stop raise KeyboardInterrupt, so that cleanups run. One that `nohup` ignores stays ignored."""
    may_handle = threading.current_thread() is threading.main_thread()
    before = {number: signal.getsignal(number) for number in _STOP_SIGNALS if may_handle}
    handled = [number for number, handler in before.items() if handler not in (signal.SIG_IGN, None)]

    def interrupt(*_: object) -> NoReturn:
        for number in handled:  # a closing terminal sends two, and the second must not cut the cleanup short
            signal.signal(number, signal.SIG_IGN)
        raise KeyboardInterrupt

    try:
        for number in handled:
            signal.signal(number, interrupt)
        yield
    finally:
        for number in handled:
            signal.signal(number, before[number])
