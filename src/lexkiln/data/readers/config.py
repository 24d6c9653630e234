"""Settings for reading a corpus."""

from collections.abc import Iterator, Sequence
from typing import Literal

from pydantic import Field

from lexkiln.data.io.line_reader import FileReadConfig
from lexkiln.text_utils import normalize_name

CorpusFormat = Literal[
    "auto", "text", "jsonl", "json", "wiki", "mediawiki", "aozora", "csv", "parquet", "arrow", "warc"
]
NumberedTexts = Iterator[tuple[int, str]]  # (record number, text)


class CorpusReadConfig(FileReadConfig):
    """Settings that select the documents in a corpus file."""

    format: CorpusFormat = Field(
        "auto",
        description="The format of the input files. With `auto`, it is detected from each file's name and first "
        "characters.",
    )
    text_key: str = Field(
        "text", description="The JSON key or table column that contains the text. Letter case is ignored."
    )
    columns: str | None = Field(
        None, description="Comma-separated column names for a CSV or TSV file without a header, such as `label,text`."
    )
    document: Literal["file", "line", "paragraph"] = Field(
        "file",
        description="The unit that becomes one document in a plain text or Aozora file. Blank lines separate "
        "paragraphs.",
    )

    def resolve_text_key(self, names: Sequence[str]) -> str:
        """Return the one of `names` that is `text_key`, exactly or after normalization, or else raise ValueError."""
        if self.text_key in names:
            return self.text_key
        matches = [name for name in names if normalize_name(name) == normalize_name(self.text_key)]
        if len(matches) != 1:
            raise ValueError(f"no key {self.text_key!r} among {list(names)[:10]}; set text_key")
        return matches[0]
