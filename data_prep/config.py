"""The config of `prepare` for text. The defaults modify no text, and drop only empty documents."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt

from lexkiln.config import Config, find_yaml, get_builtin_config_directory, read_yaml
from lexkiln.data.readers.config import CorpusReadConfig
from lexkiln.data_prep.executor import PrepareOutputConfig

# `decontaminate` is compared by the checksum of its files instead of their paths.
_KEYS_MUTABLE_ON_RESUME = {"executor", "workers", "max_document_mb", "max_drop_fraction", "decontaminate"}


def _parse_string_list(value: Any) -> list[str]:
    """Return the non-empty items of a YAML list or of `a,b`. YAML parses `no`, the code of Norwegian, as False."""
    if isinstance(value, str):
        value = value.split(",")
    items = value if isinstance(value, list | tuple) else [value]
    names = ["no" if item is False else str(item).strip() for item in items if item is not None]
    return [name for name in names if name]


StringList = Annotated[tuple[str, ...], BeforeValidator(_parse_string_list)]


class CleanConfig(Config):
    """The stages that modify or drop single documents."""

    normalize: Literal["none", "nfc", "nfkc"] = Field(
        "none",
        description="The Unicode normalization form. Either form also removes control characters and trailing spaces.",
    )
    languages: StringList = Field(
        (), description="Keep only documents in these languages, given as ISO 639 codes such as en,ja. Empty keeps all."
    )
    repetition: bool = Field(
        False, description="Drop documents that exceed Gopher's limits on repeated lines, paragraphs and n-grams."
    )
    gopher: bool = Field(
        False, description="Drop documents that violate Gopher's quality rules on length, symbols and stop words."
    )
    min_words: NonNegativeInt = Field(
        50,
        description="With clean.gopher, drop documents with fewer words. "
        "In text without spaces, two characters count as one word.",
    )
    max_words: PositiveInt = Field(
        100_000, description="With clean.gopher, drop documents with more words. Text without spaces has no limit."
    )
    c4: bool = Field(
        False,
        description="Apply C4's rules: remove short and boilerplate lines, and drop documents with a curly brace, "
        "lorem ipsum or fewer than five sentences. Do not use it for source code.",
    )
    sentences_only: bool = Field(
        False, description="Keep only lines that end in terminal punctuation. This also removes headings and lists."
    )
    filter: str | None = Field(
        None,
        description="A function, as FILE.py:FUNCTION, that receives each document's text. "
        "It returns True to keep the document, False to drop it, or a string to replace it.",
    )
    mask: bool = Field(False, description="Replace email addresses and public IP addresses with example addresses.")


class DedupConfig(Config):
    """Deduplication, which keeps the first copy in input order."""

    exact: bool = Field(False, description="Drop each document whose text equals that of an earlier one.")
    near: bool = Field(False, description="Drop exact duplicates, and also near-duplicates that MinHash finds.")
    ngram: int = Field(5, ge=1, le=50, description="The number of words in each n-gram that MinHash compares.")
    bands: int = Field(
        14,
        ge=1,
        le=512,
        description="The number of MinHash bands. Documents match if any band agrees, so more bands drop more.",
    )
    rows: int = Field(
        8, ge=1, le=64, description="The number of MinHash values in each band. More rows require higher similarity."
    )


class TextPrepareConfig(PrepareOutputConfig, CorpusReadConfig):
    """All settings of `prepare` for text."""

    clean: CleanConfig = Field(default_factory=CleanConfig, description="The stages that modify or drop documents.")
    dedup: DedupConfig = Field(default_factory=DedupConfig, description="The removal of duplicate documents.")
    decontaminate: StringList = Field(
        (),
        description="Evaluation sets, as comma-separated files, directories or datasets: names. A document is dropped "
        "if it contains 13 consecutive words of one of their texts, or all of a text of 8 to 12 words.",
    )
    max_drop_fraction: float = Field(
        0.95,
        gt=0,
        le=1,
        description="Stop if a stage would drop more than this fraction of its documents. 1 disables the check.",
    )

    @property
    def is_dedup_enabled(self) -> bool:
        return self.dedup.exact or self.dedup.near

    def get_immutable_settings(self) -> dict[str, Any]:
        """Return the settings that determine the output. The caller adds the checksums of the files that they name."""
        return self.model_dump(mode="json", exclude=_KEYS_MUTABLE_ON_RESUME)


def read_prepare_recipe(recipe: str | Path) -> dict[str, Any]:
    """Return the settings in `recipe`, which is a built-in name or the path of a YAML file, by dotted key."""
    return read_yaml(find_yaml(recipe, get_builtin_config_directory("prepare")))
