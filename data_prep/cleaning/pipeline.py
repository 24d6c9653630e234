"""Reads a work unit's documents, and passes them through the cleaning stages that the config enables."""

import functools
from collections import Counter
from collections.abc import Iterable, Iterator

from lexkiln.data.io.files import FileRange
from lexkiln.data.readers.documents import DocumentReader
from lexkiln.data_prep.cleaning import c4, gopher, language, normalization, pii, repetition
from lexkiln.data_prep.cleaning.decontamination import Decontaminator
from lexkiln.data_prep.cleaning.stage import CleaningStage, DropDecision
from lexkiln.data_prep.cleaning.user_filter import FilterError, UserFilter
from lexkiln.data_prep.config import TextPrepareConfig
from lexkiln.data_prep.drop_log import DocumentBatch, DropLog, make_document_id, split_document_id
from lexkiln.data_prep.work_units import WorkUnit
from lexkiln.errors import UserError

_BATCH_BYTES = 1 << 18  # At this size, the arrays of a batch's characters stay in the CPU cache.


class CleaningPipeline:
    """A document source that yields batches of a work unit's cleaned documents, and logs the dropped ones."""

    def __init__(self, config: TextPrepareConfig) -> None:
        self._config = config
        self.stages: dict[str, CleaningStage] = {}  # The stages run in insertion order.
        self.checksums: dict[str, str] = {}  # The checksums of the files that the config names. The keys are stored.
        clean = config.clean
        if clean.normalize != "none":
            self.stages["normalize"] = functools.partial(
                normalization.normalize_texts, "NFKC" if clean.normalize == "nfkc" else "NFC"
            )
        if clean.languages:
            codes = language.validate_language_codes(clean.languages)
            self.stages["language"] = functools.partial(language.filter_languages, codes)
        if clean.repetition:
            self.stages["repetition"] = repetition.filter_repetition
        if clean.gopher:
            self.stages["gopher"] = functools.partial(gopher.filter_gopher_quality, clean)
        if clean.sentences_only:
            self.stages["sentences"] = c4.filter_terminal_punctuation
        if clean.c4:
            self.stages["c4"] = c4.filter_c4
        if clean.filter:
            user_filter = UserFilter(clean.filter)
            self.stages["filter"] = user_filter
            self.checksums["the filter's file"] = user_filter.checksum
        if config.decontaminate:
            decontaminator = Decontaminator(config.decontaminate)
            self.stages["contamination"] = decontaminator
            self.checksums["decontaminate"] = decontaminator.checksum
        if clean.mask:
            self.stages["mask"] = pii.mask_addresses

    def __call__(self, unit: WorkUnit, drop_log: DropLog) -> Iterator[DocumentBatch]:
        for batch in iter_document_batches(self._read_documents(unit, drop_log)):
            cleaned_batch = self._clean_batch(unit, batch, drop_log) if self.stages else batch
            if cleaned_batch:
                yield cleaned_batch

    def _read_documents(self, unit: WorkUnit, drop_log: DropLog) -> Iterator[tuple[int, bytes]]:
        """Yield the id and the UTF-8 text of each document in `unit`."""
        for range_index, file_range in enumerate(unit.file_ranges, unit.first_range_index):
            reader = _DropLoggingReader(file_range, self._config, drop_log, range_index)
            base_id = make_document_id(range_index, 0)
            yield from ((base_id + position, text) for position, text in reader.iter_documents())
            drop_log.record_file_range(reader.location_unit, reader.line_number)

    def _locate_document(self, unit: WorkUnit, document_id: int) -> str:
        """Return the file and the line or record number of a document, for an error message."""
        range_index, position = split_document_id(document_id)
        file_range = unit.file_ranges[range_index - unit.first_range_index]
        location_unit = DocumentReader(file_range, self._config, Counter()).location_unit
        if location_unit == "line":
            return file_range.format_location(position)
        return f"{file_range.path}, {location_unit} {position}"

    def _clean_batch(self, unit: WorkUnit, batch: DocumentBatch, drop_log: DropLog) -> DocumentBatch:
        texts = {document_id: text.decode() for document_id, text in batch.items()}
        # The user's filter may exist to remove private text, so only text that it has returned may be stored.
        store_excerpt = "filter" not in self.stages
        for stage_name, stage in self.stages.items():
            try:
                results = list(stage(list(texts.values()), drop_log.edit_counts)) if texts else []
            except FilterError as error:
                raise UserError(f"{self._locate_document(unit, list(texts)[error.text_index])}: {error}") from None
            for (document_id, text), result in zip(list(texts.items()), results, strict=True):
                if isinstance(result, DropDecision):
                    drop_log.record_drop(document_id, result.reason, text, result.detail, store_excerpt=store_excerpt)
                    del texts[document_id]
                else:
                    texts[document_id] = result
            store_excerpt = store_excerpt or stage_name == "filter"
        return {document_id: text.encode() for document_id, text in texts.items()}


class _DropLoggingReader(DocumentReader):
    """A reader that also writes the records that it drops to `drop_log`."""

    def __init__(self, file_range: FileRange, config: TextPrepareConfig, drop_log: DropLog, range_index: int) -> None:
        super().__init__(file_range, config, drop_log.drop_counts)
        self._drop_log = drop_log
        self._range_index = range_index
        self._store_detail = not config.clean.filter  # A detail can quote the record, or contain its URL.

    def record_drop(self, number: int, reason: str, detail: str) -> None:
        document_id = make_document_id(self._range_index, number)
        self._drop_log.record_drop(document_id, reason, "", detail if self._store_detail else "")


def iter_document_batches(documents: Iterable[tuple[int, bytes]]) -> Iterator[DocumentBatch]:
    """Group `documents`, which are pairs of id and text, into batches of about _BATCH_BYTES."""
    batch: DocumentBatch = {}
    batch_bytes = 0
    for document_id, text in documents:
        batch[document_id] = text
        batch_bytes += len(text)
        if batch_bytes >= _BATCH_BYTES:
            yield batch
            batch = {}
            batch_bytes = 0
    if batch:
        yield batch
