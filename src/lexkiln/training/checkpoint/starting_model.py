"""The model that a run starts from (`--init` or `--model`). A resume needs only the run's own checkpoint."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from lexkiln.config import FrozenModel
from lexkiln.data.tokenization.tokenizer import Tokenizer
from lexkiln.distributed.environment import DistributedEnvironment
from lexkiln.errors import UserError
from lexkiln.models.config import ModelConfig
from lexkiln.training.checkpoint.pretrained import PretrainedModelSource, get_model_name
from lexkiln.training.run_directory import RunDirectory, locate_checkpoint

ModelSourceFactory = Callable[[str | Path], PretrainedModelSource]


class StartingModelRecord(FrozenModel):
    """The `starting_model` object in run.json."""

    name: str
    checksum: str | None = None  # None if only the path was recorded, as lexkiln 0.1.0 did.
    revision: str | None = None  # The commit, if the source is a hub model.
    run_fingerprint: str | None = None  # Identifies a source run. Unlike `checksum`, it does not change with training.
    step: int | None = None
    data_seed: int | None = None  # Replaces train.seed as the seed that shuffles the pre-training data.
    first_sample_index: int = 0


@dataclass(frozen=True)
class StartingModel:
    """The starting model of `run`. Once `run` has a checkpoint, the config and the tokenizer are read from `run`."""

    record: StartingModelRecord
    fingerprint: str  # The value that `inputs` in run.json has for this model.
    run: RunDirectory
    model: PretrainedModelSource | None  # None if `run` resumes from its own checkpoint.

    @property
    def config(self) -> ModelConfig:
        return self.model.config if self.model else self.run.read_model_config()

    def load_tokenizer(self) -> Tokenizer:
        return self.model.tokenizer if self.model else Tokenizer.load(self.run.directory)


def open_starting_model(
    source: str | Path, flag: str, run: RunDirectory, open_model: ModelSourceFactory = PretrainedModelSource
) -> StartingModel:
    """Open `source`, the value of `--flag`, for `run`. If `run` exists, it must have started from this model."""
    record = read_starting_model_record(run, flag)
    if record is None:
        model = open_model(source)
        record = _build_record(model)
        return StartingModel(record, record.checksum or record.name, run, model)
    saved_step = run.checkpoints.get_latest_step()
    if _is_first_rank():  # The comparison can read every weight, so the other ranks skip it.
        is_in_progress = 0 < saved_step < run.read_record()["config"]["train.steps"]
        if reason := _find_mismatch(source, record, is_in_progress, open_model):
            raise UserError(
                f"cannot resume from '{run.directory}': it started from {record.name}, but --{flag} {source} {reason}. "
                "Pass the original model, or use a different --out"
            )
    pinned_source = f"{str(source).partition('@')[0]}@{record.revision}" if record.revision else source
    fingerprint = run.read_record()["inputs"][flag]
    return StartingModel(record, fingerprint, run, None if saved_step else open_model(pinned_source))


def read_starting_model_record(run: RunDirectory, flag: str) -> StartingModelRecord | None:
    """Return what `run` recorded of its starting model, or None if it is new or started from random weights."""
    if not run.exists:
        return None
    run_record = run.read_record()
    fingerprint = run_record["inputs"].get(flag)
    if not fingerprint:
        return None
    if "starting_model" in run_record:
        return StartingModelRecord.model_validate(run_record["starting_model"])
    # lexkiln 0.1.0 recorded a hub name or an absolute path, followed for a run by its step.
    source, _, step = re.sub(r" at step (\d+)$", r"\n\1", fingerprint).partition("\n")
    return StartingModelRecord(name=Path(source).name if Path(source).is_absolute() else source, step=step or None)


def _is_first_rank() -> bool:
    return DistributedEnvironment.from_environment().rank == 0


def _build_record(model: PretrainedModelSource) -> StartingModelRecord:
    return StartingModelRecord(
        name=model.name,
        checksum=model.checksum if _is_first_rank() else None,
        revision=model.revision,
        run_fingerprint=_compute_run_fingerprint(RunDirectory(model.source)),
        step=model.step,
    )


def _compute_run_fingerprint(run: RunDirectory) -> str | None:
    return run.fingerprint if run.exists else None


def _find_mismatch(
    source: str | Path, record: StartingModelRecord, is_in_progress: bool, open_model: ModelSourceFactory
) -> str | None:
    """Return why `source` is not the model in `record`, or None if it is, or if it no longer exists.

    A source run may continue training while the run that started from it `is_in_progress`. Once that run has
    finished, the same command would return the result for an outdated model, so it is rejected.
    """
    source_run, requested_step = locate_checkpoint(source)
    if not source_run.directory.exists():
        # This is a hub name, which stays at the recorded commit, or a deleted model.
        path = Path(source)
        if path.name == f"step-{record.step or 0:08}":
            path = path.parent.parent
        names = {record.name, f"{record.name}@{record.step}", f"{record.name}@best"}
        return None if names & {str(source), path.name} else "is another model"
    if record.checksum is None:
        is_same_source = get_model_name(source) == record.name
    else:
        stored_fingerprint = record.run_fingerprint
        is_same_source = stored_fingerprint is not None and stored_fingerprint == _compute_run_fingerprint(source_run)
    if not is_same_source:
        return None if record.checksum and open_model(source).checksum == record.checksum else "has other weights"
    if isinstance(requested_step, int):
        return None if requested_step == record.step else f"is not its step {record.step}"
    source_step = source_run.checkpoints.get_latest_step()
    if requested_step and source_step:
        source_step = source_run.checkpoints.resolve_step(requested_step)
    if is_in_progress or source_step in (0, record.step):
        return None
    return f"was then at step {record.step} and is now at step {source_step}"
