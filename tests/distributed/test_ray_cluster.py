"""The private Ray cluster stays within a job's memory, however much the node has."""

import pytest

from lexkiln.distributed import ray_cluster


@pytest.mark.slow
def test_object_store_size_is_independent_of_node_memory():
    with ray_cluster.start_local_cluster(1):
        import ray

        assert ray.cluster_resources()["object_store_memory"] == 128 << 20
