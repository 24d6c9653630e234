"""The labels, metrics and file conventions of the nine GLUE tasks, and of the two like them in JGLUE."""

from dataclasses import dataclass


@dataclass(frozen=True)
class GlueTask:
    """The definition of a GLUE task."""

    name: str  # the name of its data directory, and of its file in a submission
    labels: tuple[str, ...]  # the class names by index; empty for a regression task
    metrics: tuple[str, ...] = ("accuracy",)
    has_pairs: bool = True
    submits_label_names: bool = False  # whether a submission has class names instead of indices
    default_columns: tuple[str, ...] = ()  # the column names of files that have no header


GLUE_TASKS = {
    "cola": GlueTask(
        "CoLA",
        ("unacceptable", "acceptable"),
        ("matthews_correlation",),
        has_pairs=False,
        default_columns=("source", "label", "mark", "sentence"),
    ),
    "sst2": GlueTask("SST-2", ("negative", "positive"), has_pairs=False),
    "mrpc": GlueTask("MRPC", ("not_equivalent", "equivalent"), ("f1", "accuracy")),
    "stsb": GlueTask("STS-B", (), ("pearson", "spearman")),
    "qqp": GlueTask("QQP", ("not_duplicate", "duplicate"), ("f1", "accuracy")),
    "mnli": GlueTask("MNLI", ("entailment", "neutral", "contradiction"), submits_label_names=True),
    "qnli": GlueTask("QNLI", ("entailment", "not_entailment"), submits_label_names=True),
    "rte": GlueTask("RTE", ("entailment", "not_entailment"), submits_label_names=True),
    "wnli": GlueTask("WNLI", ("not_entailment", "entailment")),
    "jsts": GlueTask("JSTS", (), ("pearson", "spearman")),
    "jnli": GlueTask("JNLI", ("entailment", "contradiction", "neutral"), submits_label_names=True),
}
# The tasks of `finetune glue` and `finetune jglue`, each with the name of its data directory.
BENCHMARK_SUITES = {
    "glue": {name: task.name for name, task in GLUE_TASKS.items() if name not in ("jsts", "jnli")},
    "jglue": {"jsts": "JSTS", "jnli": "JNLI", "jsquad": "JSQuAD", "jcommonsenseqa": "JCommonsenseQA"},
}
