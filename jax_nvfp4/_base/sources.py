"""A digest of the C++ sources, by which an extension is matched with the Python that calls it.

CMake runs this file as a script, to write the C++ file that puts the digest into the extension. So it imports only the
standard library.
"""

import hashlib
import sys
from pathlib import Path

FOLDER = Path(__file__).resolve().parents[2] / "cc"
"""Where the sources are in a checkout. An installed wheel has none."""
_SUFFIXES = (".h", ".cc", ".cu", ".cuh")  # which leaves out what editors and file browsers drop beside them


def is_checkout() -> bool:
    """Whether the package lies beside its sources. In `site-packages`, a folder of that name is another package's."""
    return FOLDER.is_dir() and FOLDER.with_name("CMakeLists.txt").is_file()


def digest() -> str:
    """The SHA-256 of the sources' relative paths and bytes."""
    files = {path.relative_to(FOLDER).as_posix(): path for path in FOLDER.rglob("[!.]*") if path.suffix in _SUFFIXES}
    total = hashlib.sha256()
    for name, path in sorted(files.items()):
        total.update(name.encode() + b"\0" + hashlib.sha256(path.read_bytes()).digest())
    return total.hexdigest()


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(f'namespace jax_nvfp4 {{ extern const char kSourceDigest[] = "{digest()}"; }}\n')
