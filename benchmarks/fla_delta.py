"""flash-linear-attention's kernels for the gated delta rule. They have no convolution, gates or final norm."""

import functools
import os
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

import torch
import triton
from cells import DELTA_HEADS, Cell
from method import copies, walks
from workloads import delta_bytes


def _calls(cell: Cell, kernel: Callable[..., object], **options: bool) -> list[Callable[[], object]]:
    """Walks over cold states, each with inputs of its own."""
    key_heads, value_heads = DELTA_HEADS

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(cell.n, cell.rows, *shape, dtype=getattr(torch, cell.dtype), device="cuda")

    def inputs() -> dict[str, torch.Tensor]:
        heads = {"q": normal(key_heads, cell.k), "k": normal(key_heads, cell.k), "v": normal(value_heads, cell.k)}
        return heads | {"g": -0.1 * normal(value_heads).float().abs(), "beta": normal(value_heads).sigmoid()}

    count = copies(sum(delta_bytes(cell)))
    states = [torch.randn(cell.n, value_heads, cell.k, cell.k, device="cuda") for _ in range(count)]
    call = functools.partial(kernel, scale=cell.k**-0.5, use_qk_l2norm_in_kernel=True, **options)
    each_walk = [inputs() for _ in range(walks(cell))]
    return [functools.partial(call, **own, initial_state=state) for own in each_walk for state in states]


def recurrent_calls(cell: Cell, values_first: bool) -> list[Callable[[], object]]:
    from fla.ops.gated_delta_rule.fused_recurrent import fused_recurrent_gated_delta_rule_fwd

    return _calls(cell, fused_recurrent_gated_delta_rule_fwd, inplace_final_state=True, state_v_first=values_first)


def chunked_calls(cell: Cell) -> list[Callable[[], object]]:
    """They have been tuned. Triton would compile the candidates one by one, which takes minutes."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    candidates = triton.runtime.Autotuner.prune_configs

    def compiled_candidates(tuner: Any, options: dict[str, Any]) -> list[Any]:
        configs = candidates(tuner, options)
        try:
            with ThreadPoolExecutor(os.cpu_count()) as pool, triton.AsyncCompileMode(pool, ignore_errors=True):
                for config in configs:
                    tuner.fn.run(*tuner.nargs.values(), **options | config.all_kwargs() | {"warmup": True})
        except Exception:  # the tuner then compiles them itself
            traceback.print_exc()
        return configs

    calls = _calls(cell, chunk_gated_delta_rule, output_final_state=True)
    with mock.patch.object(triton.runtime.Autotuner, "prune_configs", compiled_candidates):
        calls[0]()
    return calls
