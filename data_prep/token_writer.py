"""Stages a work unit's tokens and their sketches in work/, from text or from a Megatron dataset."""

import itertools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from lexkiln.data.prepared.megatron import MegatronIndexedDataset
from lexkiln.data.prepared.shards import ShardWriter
from lexkiln.data_prep.batch_tokenizer import BatchTokenizer
from lexkiln.data_prep.dedup import DocumentSource
from lexkiln.data_prep.drop_log import DropLog, make_document_id
from lexkiln.data_prep.executor import WorkUnitResult
from lexkiln.data_prep.sketches import compute_sketches, hash_texts
from lexkiln.data_prep.source_locations import DOCUMENT_ID_DTYPE
from lexkiln.data_prep.work_units import WorkUnit
from lexkiln.errors import UserError

_BATCHES_PER_RECORD = 8  # Combining batches gives fewer, larger writes.
_thread_state = threading.local()


class TokenizedBatch(NamedTuple):
    """The tokens and hashes of several documents."""

    token_ids: np.ndarray  # [token_count], concatenated without separators
    lengths: np.ndarray  # [document_count]
    content_hashes: np.ndarray  # [document_count]
    first_line_hashes: np.ndarray  # [document_count]
    document_ids: np.ndarray  # [document_count]
    text_bytes: int  # The UTF-8 size of the documents that have tokens.


TokenSource = Callable[[WorkUnit, DropLog], Iterator[TokenizedBatch]]


@dataclass(frozen=True)
class TextTokenSource:
    """Tokenizes the documents that `source` yields."""

    source: DocumentSource
    tokenizer_json: str
    use_fast_path: bool

    def __call__(self, unit: WorkUnit, drop_log: DropLog) -> Iterator[TokenizedBatch]:
        # Each thread keeps its tokenizer between units, because it gets faster as its word cache fills.
        tokenizer_arguments = (self.tokenizer_json, self.use_fast_path)
        if getattr(_thread_state, "tokenizer_arguments", None) != tokenizer_arguments:
            _thread_state.tokenizer = BatchTokenizer(*tokenizer_arguments)
            _thread_state.tokenizer_arguments = tokenizer_arguments
        for batch in self.source(unit, drop_log):
            texts = list(batch.values())
            token_ids, lengths = _thread_state.tokenizer.encode(texts)
            text_bytes = int(np.array(list(map(len, texts)))[lengths > 0].sum())
            document_ids = np.fromiter(batch, DOCUMENT_ID_DTYPE, len(batch))
            yield TokenizedBatch(token_ids, lengths, *hash_texts(texts), document_ids, text_bytes)


@dataclass(frozen=True)
class MegatronTokenSource:
    """Reads the documents of Megatron datasets, without their BOS and end-of-document tokens."""

    bos_token_id: int
    eod_token_id: int
    token_byte_lengths: np.ndarray  # [vocab_size]

    def __call__(self, unit: WorkUnit, drop_log: DropLog) -> Iterator[TokenizedBatch]:
        for range_index, file_range in enumerate(unit.file_ranges, unit.first_range_index):
            dataset = MegatronIndexedDataset(file_range.path)
            next_id = make_document_id(range_index, dataset.find_document(file_range.start) + 1)
            for token_ids, lengths in dataset.iter_documents_in_range(file_range):
                vocab_size = len(self.token_byte_lengths)
                if len(token_ids) and not 0 <= token_ids.min() <= token_ids.max() < vocab_size:
                    raise UserError(
                        f"{file_range.path} contains ids from {token_ids.min()} to {token_ids.max()}, but the "
                        f"tokenizer's vocab_size is {vocab_size}; pass the --tokenizer that the file was created with"
                    )
                yield self._build_batch(token_ids.astype(np.uint32), lengths, next_id)
                next_id += len(lengths)
            drop_log.record_file_range("document", 0)

    def _build_batch(self, token_ids: np.ndarray, lengths: np.ndarray, first_id: int) -> TokenizedBatch:
        # `--append-eod` adds the separator, and some tokenizers add a BOS token. Neither is part of the text.
        token_ids, lengths = _strip_token(token_ids, lengths, lengths.cumsum() - 1, self.eod_token_id)
        token_ids, lengths = _strip_token(token_ids, lengths, lengths.cumsum() - lengths, self.bos_token_id)
        # The key covers the ids that the model sees, so it is the same whether or not the file stores the BOS token.
        key_prefix = b"" if self.bos_token_id == self.eod_token_id else np.uint32(self.bos_token_id).tobytes()
        documents = np.split(token_ids, lengths.cumsum()[:-1])
        keys = np.array(
            [xxhash.xxh3_64_intdigest(key_prefix + document.tobytes()) for document in documents], np.uint64
        )
        document_ids = first_id + np.arange(len(lengths))
        text_bytes = int(self.token_byte_lengths[token_ids].sum())
        return TokenizedBatch(token_ids, lengths, keys, keys, document_ids, text_bytes)


def _strip_token(
    token_ids: np.ndarray, lengths: np.ndarray, positions: np.ndarray, token_id: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the ids and lengths of the documents without the token at each one's position, if it is `token_id`."""
    has_token = lengths > 0
    has_token[has_token] = token_ids[positions[has_token]] == token_id
    return np.delete(token_ids, positions[has_token]), lengths - has_token


@dataclass(frozen=True)
class TokenWriter:
    """Writes one record each of tokens, sketches and document ids for every few batches of documents."""

    source: TokenSource
    eod_token_id: int
    dtype: str
    mask_pii: bool

    def __call__(self, unit: WorkUnit, work_directory: Path, threshold: int) -> WorkUnitResult:
        drop_log = DropLog(work_directory.parent, f"{unit.index:05}-writing", self.mask_pii)
        token_writer = ShardWriter(work_directory, f"tokens-{unit.index:05}", self.dtype)
        sketch_writer = ShardWriter(work_directory, f"sketches-{unit.index:05}", "<u1")
        id_writer = ShardWriter(work_directory, f"sources-{unit.index:05}", DOCUMENT_ID_DTYPE)
        document_count = 0
        token_count = 0
        byte_count = 0
        batches = self._iter_batches(unit, drop_log)
        for record_batches in itertools.batched(batches, _BATCHES_PER_RECORD, strict=False):
            streams, batch_sketches, batch_ids, byte_counts = zip(*record_batches, strict=True)
            stream = np.concatenate(streams)
            sketches = np.concatenate(batch_sketches)
            token_writer.append_records(stream, np.array([len(stream)]))
            sketch_writer.append_records(sketches.view(np.uint8), np.array([sketches.nbytes]))
            id_writer.append_records(np.concatenate(batch_ids), np.array([len(sketches)]))
            document_count += len(sketches)
            token_count += len(stream) - len(sketches)
            byte_count += sum(byte_counts)
        return WorkUnitResult(
            shards={"tokens": token_writer.finish(), "sketches": sketch_writer.finish(), "sources": id_writer.finish()},
            documents=document_count,
            tokens=token_count,
            text_bytes=byte_count,
            **drop_log.finish(),
        )

    def _iter_batches(
        self, unit: WorkUnit, drop_log: DropLog
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray, int]]:
        """Yield each batch's token ids with separators, its sketches, its document ids and its bytes of text."""
        for token_ids, lengths, hashes, first_line_hashes, document_ids, text_bytes in self.source(unit, drop_log):
            has_tokens = lengths > 0  # A normalizer can erase a document that has only control characters.
            drop_log.drop_counts["empty"] += int((~has_tokens).sum())
            if has_tokens.any():
                lengths = lengths[has_tokens]
                stream = np.insert(token_ids.astype(self.dtype), np.cumsum(lengths), self.eod_token_id)
                sketches = compute_sketches(token_ids, lengths, hashes[has_tokens], first_line_hashes[has_tokens])
                yield stream, sketches, document_ids[has_tokens], text_bytes
