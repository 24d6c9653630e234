"""CUDA graphs, which replay thousands of kernel launches with one call from the host.

A graph stores each kernel with its arguments. Tensors are stored by address and Python numbers by value, so whatever
varies between replays has to be copied into the tensors that the captured function read.
"""

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator
from typing import Any

import torch


@functools.cache
def _get_capture_stream(device: torch.device) -> Any:
    return torch.get_device_module(device).Stream()


@contextlib.contextmanager
def use_capture_stream(device: torch.device) -> Iterator[None]:
    """Run the body on the stream that graphs are captured on, after all earlier work and before all later work.

    The default stream cannot be captured. Call a function once in this context before capturing it, because compilers
    and libraries initialize themselves for each stream on first use, which a capture does not allow.
    """
    device_module = torch.get_device_module(device)
    capture_stream = _get_capture_stream(device)
    outer_stream = device_module.current_stream()
    capture_stream.wait_stream(outer_stream)
    try:
        with device_module.stream(capture_stream):
            yield
    finally:
        outer_stream.wait_stream(capture_stream)


class CapturedGraph[OutputT]:
    """The kernels that `function` launches on `device`. Capturing them does not execute them.

    Raises RuntimeError if `function` waits for the device. Graphs that are never replayed concurrently can share their
    temporary memory through `shared_with`, in which case a replay overwrites the other graphs' outputs too.
    """

    def __init__(
        self, function: Callable[[], OutputT], device: torch.device, shared_with: CapturedGraph[Any] | None = None
    ) -> None:
        self._graph = torch.cuda.CUDAGraph()
        with use_capture_stream(device), _pause_garbage_collection():
            # thread_local lets the data loader's threads allocate pinned memory meanwhile.
            self._graph.capture_begin(shared_with._graph.pool() if shared_with else None, "thread_local")
            try:
                # A synchronization that reached CUDA would invalidate the capture, after which torch cannot end it.
                with _reject_synchronization():
                    self._output = function()
            finally:
                self._graph.capture_end()

    def replay(self) -> OutputT:
        """Launch the kernels, and return the output of `function`, whose tensors each replay overwrites."""
        self._graph.replay()
        return self._output


@contextlib.contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Collecting an unreachable graph during a capture would invalidate the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def _reject_synchronization() -> Iterator[None]:
    previous_mode = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)
