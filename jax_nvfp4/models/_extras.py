"""The packages of the `models` extra, which are imported only where they are needed."""

import importlib
from types import ModuleType


def require(package: str, purpose: str) -> ModuleType:
    """Imports one, or says what it is needed for and how to get it."""
    try:
        return importlib.import_module(package)
    except ImportError as error:
        name = package.partition(".")[0]
        raise ImportError(f"{purpose} needs the {name} package: pip install {name}, or the models extra") from error
