"""The settings of `finetune`, and of `evaluate` and `predict` for a model with a task head."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, PrivateAttr, model_validator

from lexkiln import storage
from lexkiln.config import Config, get_builtin_config_directory
from lexkiln.data.labeled.config import ExampleReadConfig
from lexkiln.inference.config import HardwareConfig, InferenceConfig
from lexkiln.models.config import BertConfig, GptConfig, ModelConfig, TextModelConfig
from lexkiln.training.config import EpochTrainConfig, TransformerTrainerConfig
from lexkiln.training.lora.config import LoraConfig

FINETUNING_RECIPE_DIRECTORY = get_builtin_config_directory("finetune")
_DEFAULT_SEQ_LEN = 512  # Batches are packed, so a high limit does not slow down short texts.
# Published SQuAD scores use this window size. The task without a head of its own is `sft`.
_DEFAULT_SEQ_LENS_BY_HEAD = {"span": 384, "none": 8192}


def get_default_seq_len(config: TextModelConfig, head_type: str) -> int:
    """Return the default of train.seq_len for `head_type`, limited to the model's context length."""
    return min(config.context, _DEFAULT_SEQ_LENS_BY_HEAD.get(head_type, _DEFAULT_SEQ_LEN))


class TaskInferenceOptions(Config):
    """The `task.` keys that `finetune`, `evaluate` and `predict` all accept."""

    overlap: NonNegativeInt = Field(
        128,
        description="The number of tokens shared by adjacent windows when a passage or sentence is longer than "
        "`train.seq_len`. It is limited to 3/4 of a window.",
    )
    max_answer_tokens: PositiveInt = Field(
        30, description="The maximum length in tokens of a predicted answer, for `squad` and `squad2`."
    )
    no_answer_threshold: float | None = Field(
        None,
        description="`squad2` predicts no answer if the no-answer score minus the best span score exceeds this value. "
        "If it is unset, `finetune` tunes it on held-out training questions, and other models use 0.",
    )
    model_labels: str | None = Field(
        None,
        description="The data's names for the model's classes, comma-separated and in the model's order. Set it if "
        "the model's class names differ from the labels in the data.",
    )
    pairs: bool | None = Field(
        None,
        description="Whether each example consists of two texts. `finetune` infers and stores it; set it to true for "
        "a sentence-pair model that was fine-tuned elsewhere.",
    )
    dictionary: str | None = Field(
        None,
        description="The path of a table of words that the parser never splits. It has the column `form`, and "
        "optionally `upos`, `lemma` and `xpos`.",
    )


class TaskMetadata(TaskInferenceOptions):
    """What a fine-tuned model needs, besides its weights, to encode inputs and decode outputs as in training.

    It is stored with the model. It extends `TaskInferenceOptions` because users can override those fields.
    """

    name: str = Field(description="The name of the task.")
    seq_len: PositiveInt = Field(description="The maximum number of tokens in a sequence.")
    encoding: str = Field("utf-8", description="The text encoding of the dictionary file.")
    columns: tuple[tuple[str, str], ...] = Field((), description="The column keys that were set, such as `text_key`.")
    training_files: tuple[str, ...] = Field((), description="The checksums of the training files.")
    target_mean: float = Field(0.0, description="The value that is subtracted from each regression target.")
    target_scale: PositiveFloat = Field(1.0, description="The value by which a centered regression target is divided.")
    longest_unspaced_word: NonNegativeInt = Field(
        0, description="The longest word's length if a tagger was trained on word-segmented Japanese, and otherwise 0."
    )
    lexicon: tuple[tuple[str, str, str], ...] = Field(
        (), description="The form, tag and lemma of each distinct word that a parser was trained on."
    )
    end_of_turn_token_id: NonNegativeInt | None = Field(
        None, description="The token with which a chat model has learned to end a reply."
    )


class TaskTrainingOptions(TaskInferenceOptions):
    """The `task.` keys of `finetune`."""

    kind: Literal["auto", "classes", "regression"] = Field(
        "auto",
        description="Whether the labels of `classify` are classes or regression targets. `auto` chooses regression if "
        "most labels are numbers and some of them are not integers.",
    )
    dev_fraction: float = Field(
        0.1,
        gt=0,
        lt=1,
        description="The fraction of the training examples that is held out as the dev split if the data has none.",
    )
    fresh_weights: bool = Field(
        False,
        description="Use the architecture and tokenizer of `--model` with randomly initialized weights, to measure "
        "the benefit of pre-training.",
    )
    chat_template: str | None = Field(
        None,
        description="A file with the Jinja chat template for `sft`, instead of the model's own. For a model that has "
        "none, the default is a plain-text template.",
        exclude=True,  # A run is identified by the file's content, and not by its path.
    )


class _BaseFinetuningConfig(TransformerTrainerConfig, ExampleReadConfig):
    train: EpochTrainConfig = Field(
        default_factory=EpochTrainConfig, description="The length of training, the batch size and the hardware."
    )
    task: TaskTrainingOptions = Field(
        default_factory=TaskTrainingOptions, description="How examples are encoded and predictions are decoded."
    )
    lora: LoraConfig = Field(default_factory=LoraConfig, description="Low-rank adaptation.")
    _count_peak_tokens: Callable[[int], int] | None = PrivateAttr(None)

    @model_validator(mode="after")
    def _validate_lora(self) -> Self:
        if self.lora.rank and self.task.fresh_weights:
            raise ValueError("task.fresh_weights trains from random weights, which lora.rank would freeze")
        return self

    def copy_with_peak_tokens(self, count_peak_tokens: Callable[[int], int]) -> Self:
        """Return a copy that is planned for `count_peak_tokens(size)`, the most tokens in any micro-batch of a size."""
        config = self.model_copy()
        config._count_peak_tokens = count_peak_tokens
        return config

    def get_stack_shapes(self) -> list[tuple[ModelConfig, int]]:
        if self._count_peak_tokens is None:
            return super().get_stack_shapes()
        train = self.train
        size = (
            min(train.micro_batch, train.global_batch)
            if "micro_batch" in train.model_fields_set
            else train.global_batch
        )
        return [(self.model, math.ceil(self._count_peak_tokens(size) / size))]


class BertFinetuningConfig(_BaseFinetuningConfig):
    """The settings of `finetune` for an encoder."""

    model: BertConfig = Field(description="The model. `--model` and the data determine its architecture and labels.")


class GptFinetuningConfig(_BaseFinetuningConfig):
    """The settings of `finetune` for a decoder."""

    model: GptConfig = Field(description="The model. `--model` and the data determine its architecture and labels.")


FinetuningConfig = BertFinetuningConfig | GptFinetuningConfig


class _TaskHardwareConfig(HardwareConfig):
    seq_len: PositiveInt | None = Field(
        None, description="The maximum number of tokens in a sequence. The default is the value used in fine-tuning."
    )


class TaskInferenceConfig(InferenceConfig, ExampleReadConfig):
    """The settings of `predict` for a model with a task head."""

    train: _TaskHardwareConfig = Field(
        default_factory=_TaskHardwareConfig,
        description="The device, precision and sequence length, under the same keys as in training.",
    )
    task: TaskInferenceOptions = Field(
        default_factory=TaskInferenceOptions,
        description="How examples are encoded and predictions are decoded. Unset keys keep their fine-tuning values.",
    )


class TaskEvaluationConfig(TaskInferenceConfig):
    """The settings of `evaluate` for a model with a task head."""

    split: Literal["dev", "test", "train"] | None = Field(
        None,
        description="The split to score. The default is the split that `dev_file`, `test_file` or `train_file` names, "
        "and otherwise `dev`.",
    )

    @property
    def evaluation_split(self) -> str:
        splits_with_file = (split for split in ("dev", "test", "train") if getattr(self, f"{split}_file"))
        return self.split or next(splits_with_file, "dev")


def read_stored_task_metadata(model_path: str | Path) -> dict[str, Any]:
    """Return the `TaskMetadata` fields of a local model that lexkiln fine-tuned. For any other, the result is empty."""
    path = Path(storage.split_checkpoint_reference(model_path)[0]).expanduser() / storage.TASK_FILE
    return storage.read_versioned(path, "task") if path.is_file() else {}


def read_stored_column_keys(model_path: str | Path, task_name: str | None) -> dict[str, str]:
    """Return the column keys with which a local model was fine-tuned, as defaults for `evaluate` and `predict`.

    The result is empty if `task_name` is given and differs from the model's task.
    """
    metadata = read_stored_task_metadata(model_path)
    return dict(metadata["columns"]) if metadata and task_name in (None, metadata["name"]) else {}
