"""What each rank does with a validated fine-tuning job: it trains, and then scores the last checkpoint.

No score is used to choose anything, so the reported metrics are unbiased.
"""

import gc
from collections.abc import Sequence
from typing import Any

import numpy as np

from lexkiln import storage
from lexkiln.data.sampling import sample_evenly, shuffle_sample_indices
from lexkiln.distributed.environment import DistributedEnvironment
from lexkiln.distributed.mesh import Mesh
from lexkiln.evaluation.task_dataset import THRESHOLD_SPLIT
from lexkiln.finetune.config import FinetuningConfig
from lexkiln.finetune.evaluation import evaluate_task_model, warn_if_truncated
from lexkiln.finetune.job import FinetuningJob
from lexkiln.finetune.tasks.base import EncodedExample, FinetuningTask
from lexkiln.finetune.tasks.question_answering import QuestionAnsweringTask
from lexkiln.inference.config import HardwareConfig
from lexkiln.training.checkpoint.pretrained import PretrainedModelSource
from lexkiln.training.session import create_starting_weight_loader, open_training_session
from lexkiln.training.task import Batch, Task
from lexkiln.training.trainer import train_model


class FinetuningTaskAdapter(Task):
    """Presents a fine-tuning task and its encoded examples to the trainer."""

    def __init__(
        self,
        task: FinetuningTask,
        train_examples: Sequence[EncodedExample],
        dev_examples: Sequence[EncodedExample],
        config: FinetuningConfig,
    ) -> None:
        self._task = task
        self._train_examples = task.list_training_samples(train_examples)
        self._dev_examples = task.list_training_samples(dev_examples)
        self._config = config
        self.loss_weights = task.loss_weights
        self.train_example_count = len(self._train_examples)
        self.validation_example_count = len(self._dev_examples)
        self.supports_cuda_graphs = task.supports_cuda_graphs

    def build_train_batch(self, sample_indices: np.ndarray) -> Batch:
        _, indices = shuffle_sample_indices(sample_indices, self.train_example_count, self._config.train.seed)
        return self._task.build_batch([self._train_examples[index] for index in indices], self._config.parallel.tensor)

    def build_padded_batch(self, sample_indices: np.ndarray) -> Batch:
        return self._task.pad_batch(self.build_train_batch(sample_indices))

    def build_validation_batch(self, example_indices: np.ndarray) -> Batch:
        examples = [self._dev_examples[index] for index in example_indices]
        return self._task.build_batch(examples, self._config.parallel.tensor)


def run_finetuning_worker(job: FinetuningJob, environment: DistributedEnvironment, stop_at: int | None) -> None:
    task = job.task
    splits = job.dataset.splits
    with open_training_session(
        job.config, job.run, job.input_fingerprints, task.tokenizer, environment, job.starting_model
    ) as session:
        config = session.config
        _write_task_metadata(job, session.mesh)
        train_examples = task.encode_examples(splits["train"])
        dev_examples = task.encode_examples(sample_evenly(splits["dev"], config.train.val_examples))
        truncated_count = sum(example.is_truncated for example in train_examples)
        warn_if_truncated(truncated_count, len(train_examples), "train", task)
        provenance = {
            "task": task.metadata.name,
            "start": None if config.task.fresh_weights else job.starting_model.record.name,
            "data": [{"name": name, "examples": len(examples)} for name, examples in splits.items()],
            "overlap": job.dataset.overlap,
        }
        is_finished = train_model(
            FinetuningTaskAdapter(task, train_examples, dev_examples, config),
            task.build_meta_model,
            create_starting_weight_loader(config, None if config.task.fresh_weights else job.starting_model.model),
            session,
            provenance,
            stop_at,
        )
        if is_finished:
            result = _score_last_checkpoint(job, session.mesh)
            result["truncated"]["train"] = truncated_count
            session.write_result(result)


def _score_last_checkpoint(job: FinetuningJob, mesh: Mesh) -> dict[str, Any]:
    gc.collect()  # Reference cycles still hold the optimizer's state.
    task = job.task
    hardware = HardwareConfig(precision=job.config.train.precision)
    model = hardware.load_model(PretrainedModelSource(job.run.directory), mesh)
    threshold_examples = job.dataset.splits.get(THRESHOLD_SPLIT)
    if isinstance(task, QuestionAnsweringTask) and threshold_examples:
        predictions, _ = task.predict(model, threshold_examples, mesh)
        threshold = task.find_no_answer_threshold(threshold_examples, predictions)
        task.metadata = task.metadata.model_copy(update={"no_answer_threshold": threshold})
        _write_task_metadata(job, mesh)
    return evaluate_task_model(task, model, job.dataset, mesh, job.run.predictions_directory)


def _write_task_metadata(job: FinetuningJob, mesh: Mesh) -> None:
    if mesh.world_group.rank == 0:
        # The dictionary is a local path, which would be meaningless wherever the model is exported to.
        metadata = job.task.metadata.model_dump(exclude={"dictionary", "encoding"})
        storage.write_versioned(job.run.directory / storage.TASK_FILE, "task", metadata)
