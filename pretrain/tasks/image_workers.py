"""Runs `ImageLoader` in worker processes, because threads would hold the GIL that the training loop needs.

A worker reads JSON lines from a socket: an `ImageLoaderSpec`, and then `[split, indices]` requests. It answers each
with the raw bytes of the samples, which the parent receives directly into the batch. It exits when the socket closes,
and so never outlives its parent. `multiprocessing` is unsuitable here: forking a rank with threads is unsafe, spawning
runs the user's script again, and shared memory needs a larger /dev/shm than containers have by default.
"""

import gc
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from lexkiln.errors import RunError, UserError
from lexkiln.pretrain.tasks.image_samples import ImageLoader, ImageLoaderSpec, ImageSamples, SplitName

_IMAGES_PER_REQUEST = 32  # It is even, so that consecutive requests do not separate two mixup partners.
_WORKER_NICENESS = 5  # The training loop must not wait for a core.
# A terminal or Slurm signals every process of a job. The parent still needs batches until it has saved and stopped.
_BLOCKED_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class ImageWorkerPool:
    """Gives the results of `ImageLoader(spec)` from up to `worker_count` processes, which start when they are needed.

    The processes end when the pool is garbage collected.
    """

    def __init__(self, spec: ImageLoaderSpec, worker_count: int) -> None:
        gc.collect()  # A finished run is a reference cycle, and its workers must not accumulate from run to run.
        self._spec = spec
        self._executor = ThreadPoolExecutor(worker_count, thread_name_prefix="image-worker")
        self._thread_state = threading.local()  # Each thread of the executor drives one process.
        self._submit_lock = threading.Lock()

    def load(self, split: SplitName, indices: np.ndarray) -> ImageSamples:
        samples = self._spec.allocate_samples(len(indices))
        boundaries = range(_IMAGES_PER_REQUEST - indices[0] % 2, len(indices), _IMAGES_PER_REQUEST)
        requests = zip(*(np.split(array, boundaries) for array in (indices, *samples)), strict=True)
        with self._submit_lock:  # All workers finish the earliest batch before they start the next.
            futures = [self._executor.submit(self._run_request, split, *arrays) for arrays in requests]
        for future in futures:
            future.result()
        return samples

    def _run_request(self, split: SplitName, indices: np.ndarray, *outputs: np.ndarray) -> None:
        if not hasattr(self._thread_state, "worker"):
            self._thread_state.worker = _Worker(self._spec)
        worker = self._thread_state.worker
        try:
            worker.load_into(split, indices, outputs)
        except ConnectionError:
            exit_code = worker.process.wait()
            ImageLoader(self._spec).load(split, indices)  # If the data was the cause, this raises the actual error.
            raise RunError(f"the image worker with pid {worker.process.pid} exited with code {exit_code}") from None


class _Worker:
    """One worker process, and the parent's end of its socket."""

    def __init__(self, spec: ImageLoaderSpec) -> None:
        self._socket, worker_socket = socket.socketpair()
        # The process inherits this thread's signal mask, so it is protected even while it starts.
        signal.pthread_sigmask(signal.SIG_BLOCK, _BLOCKED_SIGNALS)
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}
        command = [sys.executable, "-P", "-m", __name__]
        with worker_socket:
            self.process = subprocess.Popen(
                command, stdin=worker_socket.fileno(), stdout=subprocess.DEVNULL, env=environment
            )
        weakref.finalize(self, _stop_worker, self.process, self._socket)
        self._unsent_lines = f"{spec.model_dump_json()}\n"

    def load_into(self, split: SplitName, indices: np.ndarray, outputs: tuple[np.ndarray, ...]) -> None:
        """Fill `outputs`, the arrays of an `ImageSamples`. Raise ConnectionError if the process has exited."""
        self._socket.sendall(f"{self._unsent_lines}{json.dumps([split, indices.tolist()])}\n".encode())
        self._unsent_lines = ""
        for output in outputs:
            buffer = output.data.cast("B")
            while buffer:
                byte_count = self._socket.recv_into(buffer, 0, socket.MSG_WAITALL)
                if not byte_count:
                    raise ConnectionResetError
                buffer = buffer[byte_count:]


def _stop_worker(process: subprocess.Popen[bytes], parent_socket: socket.socket) -> None:
    process.kill()
    process.wait()
    parent_socket.close()


def _serve_requests() -> None:
    os.nice(_WORKER_NICENESS)
    parent_socket = socket.socket(fileno=sys.stdin.fileno())
    with parent_socket.makefile("rb") as lines:
        loader = ImageLoader(ImageLoaderSpec.model_validate_json(next(lines)))
        for split, indices in map(json.loads, lines):
            for array in loader.load(split, np.array(indices)):
                parent_socket.sendall(array.data)


if __name__ == "__main__":
    try:
        _serve_requests()
    except UserError, RunError, OSError, StopIteration:  # The parent has exited, or will report the error itself.
        sys.exit(1)
