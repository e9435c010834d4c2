"""Replaying a step as one CUDA graph, once the graph has given what the step itself gives."""

from collections.abc import Callable

import torch
from torch import Tensor

from featstore.runtime.progress import notice

Step = Callable[..., list[Tensor]]

_AGREEMENT = 1e-5  # of each vector's length; early CLS tokens differ by a thousand times that


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda"


class Replayed:
    """`step`, for tensors of unchanging shapes. A result lasts until the next call.

    The first call is ordinary, and lets the step set itself up. The second records a graph on
    zeros, and keeps it if on the real inputs it agrees with the step.
    """

    def __init__(self, step: Step) -> None:
        self._step, self._calls = step, 0
        self._graph: Step | None = None

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        if self._graph:
            return self._graph(*inputs)
        self._calls += 1
        if self._calls != 2:
            return self._step(*inputs)
        try:
            graph = self._record(inputs)
            replayed = graph(*inputs)  # first, since the step may overwrite its inputs
        except RuntimeError as error:
            notice(f"Running without a CUDA graph: {str(error).partition(chr(10))[0]}")
            return self._step(*inputs)
        results = self._step(*inputs)
        if all(map(_agree, replayed, results)):
            self._graph = graph
        else:
            notice("Running without a CUDA graph: it did not repeat the ordinary result.")
        return results

    def _record(self, examples: tuple[Tensor, ...]) -> Step:
        # Recording makes tensors of torch's own, which a later graph must be able to change.
        with torch.inference_mode(False), torch.no_grad():
            fixed = [torch.zeros_like(example) for example in examples]
            replay, results = _capture(self._step, fixed)

        def graph(*inputs: Tensor) -> list[Tensor]:
            for place, value in zip(fixed, inputs, strict=True):
                if place.shape != value.shape:  # `copy_` would broadcast
                    raise ValueError(f"The graph takes {place.shape}, not {value.shape}.")
                place.copy_(value)
            replay()
            return results

        return graph


def _agree(found: Tensor, expected: Tensor) -> bool:
    return bool(((found - expected).norm(dim=-1) <= _AGREEMENT * expected.norm(dim=-1)).all())


def _capture(step: Step, inputs: list[Tensor]) -> tuple[Callable[[], None], list[Tensor]]:
    device = inputs[0].device
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
    torch.cuda.synchronize(device)
    with torch.cuda.device(device), torch.cuda.stream(stream):
        step(*inputs)  # libraries set themselves up for each stream
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            results = step(*inputs)
    torch.cuda.synchronize(device)
    return graph.replay, results
