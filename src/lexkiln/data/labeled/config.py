"""Settings for reading labeled data."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from lexkiln.config import Config
from lexkiln.data.io.line_reader import FileReadConfig
from lexkiln.data.io.numerals import DecimalMark

LabelRequirement = Literal["needed", "optional", "ignored"]
COLUMN_KEYS = {"text_key", "pair_key", "label_key"}


class SplitFilesConfig(Config):
    """Settings that override the detection of splits from file names."""

    train_file: str | None = Field(
        None,
        description="The file, directory or glob of the train split, looked up in the data directory first. "
        "By default, the split is detected from file names.",
    )
    dev_file: str | None = Field(
        None,
        description="The file, directory or glob of the dev (validation) split, looked up in the data directory first. "
        "By default, the split is detected from file names.",
    )
    test_file: str | None = Field(
        None,
        description="The file, directory or glob of the test split, looked up in the data directory first. "
        "By default, the split is detected from file names.",
    )

    @property
    def explicit_files(self) -> dict[str, str]:
        """The files that are set, by split."""
        files = {"train": self.train_file, "dev": self.dev_file, "test": self.test_file}
        return {split: file for split, file in files.items() if file}

    def resolve_split_files(self, data: str | Path) -> dict[str, str | Path]:
        """Return `explicit_files`, with each resolved against the directory `data` if it exists there."""
        root = Path(data).expanduser()
        return {split: root / file if (root / file).exists() else file for split, file in self.explicit_files.items()}


class TableReadConfig(FileReadConfig):
    """Settings for reading a table."""

    columns: str | None = Field(
        None, description="Comma-separated column names for a CSV or TSV file without a header, such as `label,text`."
    )
    decimal_mark: DecimalMark | None = Field(
        None,
        description="The decimal mark of ambiguous numbers such as 1,250. By default, it is inferred from all the "
        "values of the column.",
    )


class ExampleReadConfig(SplitFilesConfig, TableReadConfig):
    """Settings that select the files and columns of labeled examples."""

    text_key: str | None = Field(
        None,
        description="The column of texts or words; in a CoNLL file, it may be a column number starting at 1. "
        "By default, it is detected from conventional names such as `text`, `sentence` and `tokens`.",
    )
    pair_key: str | None = Field(
        None,
        description="The column with the second text of each pair. By default, it is detected from conventional names "
        "such as `sentence2` and `hypothesis`.",
    )
    label_key: str | None = Field(
        None,
        description="The column of labels or tags; it may be a column number in a CoNLL file, and is `upos` or `xpos` "
        "in a CoNLL-U file. By default, it is detected from conventional names such as `label` and `ner_tags`.",
    )
