"""CUDA graphs: a step's thousands of kernel launches, recorded once and replayed as one."""

import logging
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

log = logging.getLogger(__name__)

Tensors = tuple[Tensor, ...]


class Replayer:
    """Runs a function of tensors as it is for a new shape, and from a graph after that."""

    def __init__(self, function: Callable[..., Tensors]) -> None:
        self._function = function
        self._seen: set[Hashable] = set()
        self._graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, Tensors, Tensors]] = {}
        # Graphs never run at the same time, so they can share their working memory.
        self._pool = torch.cuda.graph_pool_handle()
        self._recordable = True

    def __call__(self, *inputs: Tensor) -> Tensors:
        shapes = tuple(tensor.shape for tensor in inputs)
        if self._recordable and shapes in self._seen and shapes not in self._graphs:
            self._record(shapes, inputs)
        self._seen.add(shapes)
        if shapes not in self._graphs:
            return self._function(*inputs)
        graph, slots, outputs = self._graphs[shapes]
        for slot, tensor in zip(slots, inputs, strict=True):
            slot.copy_(tensor)
        graph.replay()
        return tuple(output.clone() for output in outputs)

    def _record(self, shapes: Hashable, inputs: Tensors) -> None:
        slots = tuple(tensor.clone() for tensor in inputs)
        graph = torch.cuda.CUDAGraph()
        try:
            with (
                torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"),
                _refusing_to_wait(),
            ):
                outputs = self._function(*slots)
        except RuntimeError as error:
            log.info("This model reads values back during a step, so it runs unrecorded: %s", error)
            self._recordable = False
        else:
            self._graphs[shapes] = graph, slots, outputs


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """Make a read from the GPU fail in Python. Inside CUDA, it would break later work too."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)
