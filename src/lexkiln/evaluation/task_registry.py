"""Maps the name of each fine-tuning task to its head type and its recipe."""

from typing import NamedTuple

from lexkiln.config import format_suggestion
from lexkiln.data.labeled.glue import GLUE_TASKS
from lexkiln.errors import UserError
from lexkiln.models.config import TaskHeadType


class TaskSpec(NamedTuple):
    """The head that a task trains, and the name of its recipe in configs/finetune."""

    head_type: TaskHeadType
    recipe_name: str


TASK_SPECS = {
    **dict.fromkeys([*GLUE_TASKS, "classify"], TaskSpec("sequence", "classify")),
    **dict.fromkeys(["squad", "squad2", "jsquad"], TaskSpec("span", "squad")),
    **dict.fromkeys(["ner", "pos"], TaskSpec("tokens", "tagging")),
    "parse": TaskSpec("parse", "parse"),
    "jcommonsenseqa": TaskSpec("choice", "classify"),
    "sft": TaskSpec("none", "sft"),  # It keeps the language modeling head.
}


def resolve_task_name(raw_name: str, extra_names: list[str]) -> str:
    """Return the name in `TASK_SPECS` or `extra_names` that `raw_name` refers to, such as `sst2` for `SST-2`."""
    key = _normalize_task_name(raw_name)
    valid_names = [*TASK_SPECS, *extra_names]
    for name in valid_names:
        if _normalize_task_name(name) == key:
            return name
    raise UserError(f"unknown task {raw_name!r}; {format_suggestion(key, valid_names)}")


def _normalize_task_name(name: str) -> str:
    return name.lower().replace("-", "").replace("_", "")
