"""scikit-build-core's build backend, with the requirements that depend on the machine."""

import os
from typing import Any

from scikit_build_core import build

import toolchain

# An FFI handler runs on the jaxlib whose headers built it and on later ones, so build with the oldest.
EXTENSION = [
    "nanobind>=3.1,<4",
    "jaxlib==0.10.2; python_version < '3.15'",
    "jaxlib==0.11.1; python_version == '3.15'",
    "jaxlib; python_version > '3.15'",
]
COMPILER = [f"nvidia-{part}==13.0.*" for part in ("cuda-nvcc", "cuda-crt", "cuda-runtime", "cuda-cccl", "nvvm")]

build_editable = build.build_editable
build_sdist = build.build_sdist
build_wheel = build.build_wheel
get_requires_for_build_sdist = build.get_requires_for_build_sdist
prepare_metadata_for_build_editable = build.prepare_metadata_for_build_editable
prepare_metadata_for_build_wheel = build.prepare_metadata_for_build_wheel


def _requirements(settings: dict[str, Any] | None) -> list[str]:
    request = (settings or {}).get(f"cmake.define.{toolchain.VARIABLE}") or os.environ.get(toolchain.VARIABLE)
    names = toolchain.architectures(request or "")
    if not names:
        return []
    return EXTENSION if toolchain.system_nvcc(names) else EXTENSION + COMPILER


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> list[str]:
    return build.get_requires_for_build_wheel(config_settings) + _requirements(config_settings)


def get_requires_for_build_editable(config_settings: dict[str, Any] | None = None) -> list[str]:
    return build.get_requires_for_build_editable(config_settings) + _requirements(config_settings)
