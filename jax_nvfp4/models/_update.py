"""`Model.update`."""

from collections.abc import Mapping
from typing import Any

from jax_nvfp4.models._network import Network
from jax_nvfp4.models._weights import Weights


def updated(network: Network, weights: Mapping[str, Any], method: str) -> Weights:
    raise NotImplementedError
