"""Measures what the engine holds for a LoRA run."""

from unittest import mock

from lexkiln import api
from lexkiln.training.engine.deepspeed_engine import DeepSpeedEngineAdapter


def finetune_and_count_elements(jobs):
    """Return for each job the result of `api.finetune`, and this rank's element counts after its last step."""
    close = DeepSpeedEngineAdapter.close
    counts = []

    def count_and_close(engine):
        frozen = [parameter for parameter in engine.model.parameters() if not parameter.requires_grad]
        trained = [parameter for parameter in engine.model.parameters() if parameter.requires_grad]
        frozen_partitions = [getattr(parameter, "ds_tensor", parameter) for parameter in frozen]
        counts.append(
            {
                "trained": sum(getattr(parameter, "ds_numel", parameter.numel()) for parameter in trained),
                "frozen": sum(getattr(parameter, "ds_numel", parameter.numel()) for parameter in frozen),
                "local_frozen": sum(partition.numel() for partition in frozen_partitions),
                "frozen_bytes": sum(partition.nbytes for partition in frozen_partitions),
                "frozen_with_gradient": sum(parameter.grad is not None for parameter in frozen),
                "master_weights": sum(weights.numel() for weights in engine.optimizer.state),
            }
        )
        close(engine)

    with mock.patch.object(DeepSpeedEngineAdapter, "close", count_and_close):
        return [(api.finetune(**job), counts.pop()) for job in jobs]
