"""Functions that the GPU tests run in their worker process."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor

import torch

from lexkiln import api
from lexkiln.extend import Callback
from support.runs import run_cli


def select_cuda_accelerator():
    os.environ["DS_ACCELERATOR"] = "cuda"


def run_ranks_on_one_gpu(argv, world_size, variables):
    """Run the command `argv` as `world_size` one-GPU nodes, which share GPU 0 and communicate over loopback.

    `variables` is their environment. NCCL rejects two ranks on one GPU unless their host ids differ.
    """
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    shared_variables = {
        **{"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(world_size), "LOCAL_RANK": "0"},
        **{"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"},
    }

    def run_rank(rank):
        return run_cli(*argv, env=variables | shared_variables | {"RANK": str(rank), "NCCL_HOSTID": f"node-{rank}"})

    with ThreadPoolExecutor(world_size) as executor:
        processes = list(executor.map(run_rank, range(world_size)))
    assert not any(process.returncode for process in processes), "".join(process.stderr for process in processes)


class SyncDetector(Callback):
    """Fails if a step after the first makes the host wait for the device."""

    def on_step_begin(self, context):
        torch.cuda.set_sync_debug_mode("error" if context.step > 1 else "default")

    def on_step_end(self, context, loss, grad_norm):
        torch.cuda.set_sync_debug_mode("default")


def pretrain_without_host_sync(**job):
    """Call `api.pretrain` with `SyncDetector`."""
    try:
        return api.pretrain(**job | {"set": [*job["set"], "custom.callbacks=support.gpu:SyncDetector"]})
    finally:
        torch.cuda.set_sync_debug_mode("default")
