"""What `Model.generate` does with its requests: runs them all to their ends, in a cache that lasts for that call."""

from collections.abc import Callable

from jax_nvfp4._io.progress import Progress
from jax_nvfp4.models._engine.draft import Draft
from jax_nvfp4.models._engine.loop import Loop
from jax_nvfp4.models._engine.request import Request
from jax_nvfp4.models._network import Network

MOST_SEQUENCES = 256
_CHEAP_ROWS = 8  # a step of so many rows is hardly slower than one of fewer, and is one program in place of four


def start(network: Network, requests: list[Request], draft: Draft | None) -> Loop:
    """Nobody waits for one request's tokens here. So prompts are read first, and decode runs on full batches."""
    loop = Loop(
        network,
        draft,
        max_sequences=MOST_SEQUENCES,
        longest=max((request._most_stored for request in requests), default=1),
        least_rows=min(len(requests), _CHEAP_ROWS),
        reads_first=True,
    )
    for request in requests:
        loop.add("generate", request)
    return loop


def finish(loop: Loop, requests: list[Request], on_token: Callable[[int, int], object] | None) -> None:
    """With `on_token` the caller shows its own progress, which a bar would only garble."""
    indices = {request: i for i, request in enumerate(requests)}
    reported, ended = [0] * len(requests), sum(request.finish_reason is not None for request in requests)
    progress = Progress("Generating", len(requests), f"{len(requests):,} sequence" + "s" * (len(requests) > 1))
    try:
        while loop.busy:
            for request in loop.step():
                i = indices[request]
                if on_token:
                    for token in request._tokens[reported[i] :]:
                        on_token(i, token)
                if request.error is not None:
                    raise type(request.error)(f"generate: {request.error}")
                reported[i] = len(request._tokens)
                ended += request.finish_reason is not None
            if not on_token:
                progress.reach(ended + sum(one.stored / one.limit for one in loop.scheduler.running.values()))
    finally:
        progress.close()
        loop.runner.clear()  # at once, though a traceback may keep the loop
