"""The worker process in which the GPU tests train."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from support.gpu import select_cuda_accelerator


@pytest.fixture(scope="session")
def run_on_gpu():
    """A function that calls its first argument in a worker process, and returns the result.

    DeepSpeed supports one device type in each process, and the pytest process uses the CPU for reference runs.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), select_cuda_accelerator) as pool:
        yield lambda function, *arguments, **options: pool.submit(function, *arguments, **options).result()
