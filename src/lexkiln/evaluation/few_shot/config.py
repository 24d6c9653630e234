"""Settings of the zero-shot and few-shot tasks, in `evaluate` and during pre-training."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from lexkiln.config import Config, parse_list
from lexkiln.data.io.line_reader import FileReadConfig
from lexkiln.data.labeled.config import SplitFilesConfig

USER_TASK_NAME = "multiple-choice"
STANDARD_TASK_NAMES = ("lambada", "piqa", "arc-easy", "winogrande", "hellaswag", "jcommonsenseqa")
AnswerFormat = Literal["index0", "index1", "letter", "label", "text"]


class ShotConfig(Config):
    """Which examples are scored, and which solved examples precede each of them."""

    shots: NonNegativeInt = Field(
        0,
        description="The number of solved examples before each question. They come from the train split, or without "
        "one from the scored split, and never include the question itself.",
    )
    shot_selection: Literal["random", "first"] = Field(
        "random",
        description="`random` draws other solved examples for each question, as lm-evaluation-harness does. `first` "
        "takes the first ones of the split, which is faster, because they are computed once for all questions.",
    )
    shot_seed: NonNegativeInt = Field(
        1234, description="The seed for drawing solved examples. The default is that of lm-evaluation-harness."
    )
    limit: PositiveInt | None = Field(None, description="Score only this many examples, from the start of the split.")


class FewShotTaskConfig(ShotConfig, SplitFilesConfig, FileReadConfig):
    """The settings of a task whose columns and prompt are fixed."""

    split: Literal["train", "dev", "test"] | None = Field(
        None, description="The split to score. By default, it is the one on which the task's scores are published."
    )
    columns: str | None = Field(
        None,
        description="Comma-separated column names for a CSV or TSV file without a header, such as "
        "`question,A,B,C,D,answer`.",
    )


class MultipleChoiceConfig(FewShotTaskConfig):
    """The settings for a user's own questions."""

    question_key: str | None = Field(
        None, description="The column of questions. By default, it is detected from names such as `question`."
    )
    choice_keys: str | None = Field(
        None,
        description="The column that lists the choices, or comma-separated columns with one choice each. By default, "
        "they are detected from names such as `choices`, `A`, `choice0` and `option_1`.",
    )
    answer_key: str | None = Field(
        None, description="The column of correct answers. By default, it is detected from names such as `answer`."
    )
    answer_format: AnswerFormat | None = Field(
        None,
        description="How an answer names its choice: by its index from 0 or from 1, its letter, its own label in the "
        "file, or its text. By default, it is the format that fits all answers.",
    )
    template: str | None = Field(
        None,
        description="The prompt, in which {question}, {options} (the lettered choices, one on each line) and any "
        "{COLUMN} are filled in, and \\n is a newline. The default is `Question: {question}\\nAnswer:`.",
    )
    continuation: Literal["text", "letter"] = Field(
        "text",
        description="What is scored after the prompt: each choice's `text`, or its `letter`, as in MMLU. With "
        "`letter`, the default prompt lists the choices.",
    )


class PretrainingEvaluationConfig(ShotConfig):
    """The `evaluation` section of a GPT's recipe: tasks that are scored during pre-training."""

    every: PositiveInt | None = Field(
        None, description="The number of steps between evaluations. The default is train.val_every."
    )
    lambada: str | None = Field(None, description="The data of LAMBADA, as for `evaluate --data`.")
    piqa: str | None = Field(None, description="The data of PIQA, as for `evaluate --data`.")
    arc_easy: str | None = Field(None, description="The data of ARC-Easy, as for `evaluate --data`.")
    winogrande: str | None = Field(None, description="The data of WinoGrande, as for `evaluate --data`.")
    hellaswag: str | None = Field(None, description="The data of HellaSwag, as for `evaluate --data`.")
    jcommonsenseqa: str | None = Field(None, description="The data of JCommonsenseQA, as for `evaluate --data`.")
    multiple_choice: tuple[str, ...] = Field(
        (), description="Comma-separated files of your own questions. Each file's name is the prefix of its metrics."
    )

    @field_validator("multiple_choice", mode="before")
    @classmethod
    def _parse_paths(cls, value: Any) -> list[str]:
        return parse_list(value)

    @model_validator(mode="after")
    def _require_distinct_names(self) -> Self:
        names = [name for name, _, _ in self.list_tasks()]
        if duplicates := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"two evaluation tasks would log their metrics as {duplicates[0]!r}; rename a file")
        return self

    def list_tasks(self) -> list[tuple[str, str, str]]:
        """Return the prefix of the metrics, the task name and the data of each task that is set."""
        standard_data = {name: getattr(self, name.replace("-", "_")) for name in STANDARD_TASK_NAMES}
        standard_tasks = [(name, name, data) for name, data in standard_data.items() if data]
        user_tasks = [(Path(data).name.partition(".")[0], USER_TASK_NAME, data) for data in self.multiple_choice]
        return standard_tasks + user_tasks
