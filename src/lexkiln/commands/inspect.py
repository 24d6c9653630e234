"""The `inspect` command, which shows the contents of a prepared dataset, or of one step of a run."""

import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, cast

from lexkiln import storage
from lexkiln.commands.arguments import DataSources
from lexkiln.commands.results import InspectResult
from lexkiln.commands.validation import require_no_overrides
from lexkiln.data.images.codec import deserialize_image
from lexkiln.data.io.remote import is_store_address, parse_directory
from lexkiln.data.prepared.dataset import SPLIT_NAMES, PreparedDataset
from lexkiln.data_prep.directory import REPORT_FILE
from lexkiln.data_prep.drop_log import iter_dropped_documents
from lexkiln.data_prep.source_locations import SourceLocator
from lexkiln.data_prep.splitting import iter_prepared_documents
from lexkiln.errors import UserError
from lexkiln.training.run_directory import RunDirectory


def validate_inspect(*, documents: int | str, overrides: Sequence[str]) -> int | None:
    """Return the maximum number of documents to show, or None for all of them."""
    require_no_overrides(overrides)
    if documents == "all":
        return None
    if not str(documents).isdecimal():
        raise UserError(f"--documents must be a number or `all`, not {documents}")
    return int(documents)


def run_inspect(
    *,
    directory: str | Path,
    documents: int | str,
    dropped: str | None,
    step: int | None,
    data: DataSources,
    overrides: Sequence[str],
) -> InspectResult:
    max_documents = validate_inspect(documents=documents, overrides=overrides)
    run = RunDirectory(directory)
    if is_store_address(directory) and (step is not None or dropped is not None):
        raise UserError(f"--step and --dropped need a local copy of {parse_directory(directory)}")
    if step is not None and dropped is None:
        from lexkiln.pretrain.step_documents import describe_step

        get_locator = functools.cache(SourceLocator)
        result = describe_step(run, step, data, lambda dataset, index: get_locator(dataset).describe_document(index))
        return cast(InspectResult, result)
    if step is not None or data or run.exists:
        raise UserError("inspect takes prepared data with --documents or --dropped, or a run with --step and --data")
    dataset = PreparedDataset(directory)
    manifest = dataset.manifest
    if dropped is not None:
        matches = itertools.islice(_search_dropped_documents(dataset, dropped), max_documents)
        return {"dropped": manifest.dropped, "documents": list(matches)}
    counts = manifest.model_dump(include={"kind", "documents_in", "documents_out", "dropped"})
    describe_dataset = _describe_text_dataset if manifest.kind == "text" else _describe_image_dataset
    return cast(InspectResult, counts | describe_dataset(dataset, max_documents))


def _search_dropped_documents(dataset: PreparedDataset, query: str) -> Iterator[dict[str, str]]:
    """Yield the drop log's records that match `query`: `all`, the name of a reason, or text in any field."""
    if dataset.manifest.kind != "text":
        raise UserError("--dropped applies only to text; dropped images are counted but not logged")
    number_boundary = r"(?!\d)" if query[-1:].isdigit() else ""  # `line 1` must not match line 10.
    pattern = re.compile(re.escape(query) + number_boundary, re.IGNORECASE)
    for record in iter_dropped_documents(dataset.directory):
        fields = [record["reason"]] if query in dataset.manifest.dropped else record.values()
        if query == "all" or any(map(pattern.search, fields)):
            yield record


def _describe_text_dataset(dataset: PreparedDataset, max_documents: int | None) -> dict[str, Any]:
    tokenizer = dataset.tokenizer
    report_path = dataset.directory / REPORT_FILE
    splits = {name: dataset.open_split(name) for name in SPLIT_NAMES}
    documents = []
    for split_name, stored_ids in itertools.islice(iter_prepared_documents(dataset), max_documents):
        token_ids = stored_ids.tolist()
        documents.append({"split": split_name, "text": tokenizer.decode(token_ids), "ids": token_ids})
    return {
        "tokens": dataset.manifest.tokens,
        "vocab_size": tokenizer.vocab_size,
        **(storage.read_versioned(report_path, "data") if report_path.exists() else {}),
        "splits": {
            # Each document is stored with one end-of-document token, which is not counted.
            name: {"documents": split.record_count, "tokens": split.element_count - split.record_count}
            for name, split in splits.items()
        },
        "documents": documents,
    }


def _describe_image_dataset(dataset: PreparedDataset, max_documents: int | None) -> dict[str, Any]:
    metadata = dataset.manifest.images
    assert metadata is not None
    splits = {name: dataset.open_split(name) for name in SPLIT_NAMES}
    examples = ((name, *deserialize_image(record)) for name, split in splits.items() for record in split)
    return metadata.model_dump() | {
        "splits": {name: {"documents": split.record_count} for name, split in splits.items()},
        "documents": [
            {
                "split": split_name,
                "label": metadata.labels[label_id] if metadata.labels else None,
                "width": image.width,
                "height": image.height,
            }
            for split_name, image, label_id in itertools.islice(examples, max_documents)
        ],
    }
