"""Jobs that share a node must not compete for a rendezvous port."""

import pytest
import torch.distributed as dist

from lexkiln.distributed.environment import DistributedEnvironment
from lexkiln.training.engine.deepspeed_setup import _create_rendezvous_store

WORLD_SIZE = 2


@pytest.mark.parametrize(("local_world_size", "store_class"), [(1, dist.TCPStore), (WORLD_SIZE, dist.FileStore)])
def test_rendezvous_of_concurrent_jobs_shares_no_port(local_world_size, store_class, tmp_path, monkeypatch):
    monkeypatch.setattr("socket.gethostname", lambda: "127.0.0.1")

    def create_store(job_name, rank):
        environment = DistributedEnvironment(
            rank=rank,
            world_size=WORLD_SIZE,
            local_world_size=local_world_size,
            has_launcher=True,
            rendezvous_file=str(tmp_path / job_name),
        )
        return _create_rendezvous_store(environment)

    # Both jobs' rank 0 are alive at once, so a fixed port would fail to bind or would connect the two jobs.
    rank_zero_stores = {job_name: create_store(job_name, rank=0) for job_name in ("first", "second")}
    for job_name, store in rank_zero_stores.items():
        assert isinstance(store, store_class)  # None would select the launcher's fixed MASTER_PORT
        store.set("job", job_name)
    for job_name in rank_zero_stores:
        assert create_store(job_name, rank=1).get("job") == job_name.encode()
