"""Tokenizes batches of documents, with a faster library wherever it agrees with `tokenizers`, the reference."""

import itertools
import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tokenizers

from lexkiln.data.tokenization.tokenizer import SPECIAL_TOKEN_SENTINEL, has_japanese_options, load_backend_tokenizer

# The concatenated ids of all documents, of shape [token_count], and their lengths, of shape [document_count].
RaggedTokenIds = tuple[np.ndarray, np.ndarray]
_EncodeFunction = Callable[[Sequence[bytes]], RaggedTokenIds]
_MODEL_TYPE = re.compile(r'"model":\{"type":"(\w+)"')  # A JSON string cannot match, because its quotes are escaped.
_MAX_ASCII_BYTE = 0x7F
_EDGE_CASE_TEXTS = (
    " It's  3.14\t\n\n",
    "I'LL 1234567 x\r\n y",
    "ﾊﾞ バ ハ\u3099　漢字。",
    "e\u0301 É ß 🙂\u00a0\u2028",
    "<s></s>",
)
# The encoder that `can_use_fast_path` last accepted, by tokenizer JSON. It is slow to build, so one worker reuses it.
_verified_encoders: dict[str, _FastBpe | _FastWordPiece] = {}


class BatchTokenizer:
    """Encodes UTF-8 documents with `tokenizer_json`, a `Tokenizer.document_tokenizer_json`.

    `use_fast_path` may be True only if `can_use_fast_path` returned True.
    """

    def __init__(self, tokenizer_json: str, use_fast_path: bool) -> None:
        self._tokenizer_json = tokenizer_json
        self._fast_encoder = None
        if use_fast_path:
            self._fast_encoder = _verified_encoders.pop(tokenizer_json, None) or _build_fast_encoder(tokenizer_json)

    def encode(self, documents: Sequence[bytes]) -> RaggedTokenIds:
        if self._fast_encoder:
            return self._fast_encoder.encode(documents, self.encode_with_reference)
        return self.encode_with_reference(documents)

    def encode_with_reference(self, documents: Sequence[bytes]) -> RaggedTokenIds:
        texts = [document.decode() for document in documents]
        encodings = load_backend_tokenizer(self._tokenizer_json).encode_batch_fast(texts, add_special_tokens=False)
        id_lists = [encoding.ids for encoding in encodings]
        token_ids = np.fromiter(itertools.chain.from_iterable(id_lists), np.uint32)
        return token_ids, np.fromiter(map(len, id_lists), np.int64, len(id_lists))


class _FastBpe:
    """Encodes with gigatoken, except for documents with characters that it may split differently."""

    def __init__(self, tokenizer_json: str) -> None:
        import gigatoken

        self._backend = gigatoken.Tokenizer.from_json(tokenizer_json)

    def encode(self, documents: Sequence[bytes], encode_with_reference: _EncodeFunction) -> RaggedTokenIds:
        ids_by_index = {}
        # The lengths in a group differ by less than a factor of 4, which bounds its padding.
        groups = defaultdict[int, list[int]](list)
        needs_reference = has_unassigned_characters(b"".join(documents))
        for index, document in enumerate(documents):
            if needs_reference and has_unassigned_characters(document):
                ids_by_index[index] = encode_with_reference([document])[0]
            else:
                groups[len(document).bit_length() // 2].append(index)
        for indices in groups.values():
            ids_by_index.update(zip(indices, self._encode_group([documents[index] for index in indices]), strict=True))
        id_arrays = [ids_by_index[index] for index in range(len(documents))]
        return np.concatenate(id_arrays), np.fromiter(map(len, id_arrays), np.int64, len(id_arrays))

    def _encode_group(self, documents: list[bytes]) -> list[np.ndarray]:
        """Return the ids of each document.

        Unlike gigatoken's `encode`, this call releases the GIL. Its unpadded variant, and a plain list as its input,
        would import `awkward`, which takes longer than encoding 20 MB.
        """
        from gigatoken import BytesSource

        rows, lengths = self._backend.encode_batch_padded(BytesSource(documents), pad_id=0, parallel=False)
        return [row[:length] for row, length in zip(rows, lengths.tolist(), strict=True)]


class _FastWordPiece:
    """Encodes with nanotoken, which implements BERT's pre-tokenizer but not the further splits that lexkiln trains.

    Those splits change only words that are very long or that contain certain characters. The tokens with these
    characters are disabled, so nanotoken encodes such a word as unknown, and the reference encodes its line instead.
    """

    def __init__(self, tokenizer_json: str) -> None:
        from nanotoken.nanotoken_rs import WordPieceTokenizer

        spec = json.loads(tokenizer_json)
        model = spec["model"]
        steps = (spec["pre_tokenizer"] or {}).get("pretokenizers", [])
        max_length_pattern = {"Regex": f".{{{model['max_input_chars_per_word']}}}"}
        self._fallback_id = None
        if steps and steps[0]["type"] == "BertPreTokenizer" and steps[-1].get("pattern") == max_length_pattern:
            self._fallback_id = model["vocab"][model["unk_token"]]
            model["vocab"] = _disable_split_tokens(model["vocab"], tokenizers.Tokenizer.from_str(tokenizer_json))
            spec["pre_tokenizer"] = steps[0]
        self._backend = WordPieceTokenizer.from_json(json.dumps(spec | {"decoder": None}))

    def encode(self, documents: Sequence[bytes], encode_with_reference: _EncodeFunction) -> RaggedTokenIds:
        document_lines = [[document] if self._fallback_id is None else document.split(b"\n") for document in documents]
        lines = list(itertools.chain.from_iterable(document_lines))
        token_ids, line_offsets = self._backend.encode_batch(lines, add_special_tokens=False, parallel=False)
        line_lengths = np.diff(line_offsets)
        if self._fallback_id is None:
            return token_ids, line_lengths.astype(np.int64)
        fallback_positions = np.flatnonzero(token_ids == self._fallback_id)
        fallback_lines = np.unique(np.searchsorted(line_offsets, fallback_positions, "right") - 1)
        if len(fallback_lines):
            is_fast_line = np.ones(len(lines), bool)
            is_fast_line[fallback_lines] = False
            fast_ids = token_ids[np.repeat(is_fast_line, line_lengths)]
            reference_ids, reference_lengths = encode_with_reference([lines[index] for index in fallback_lines])
            line_lengths[fallback_lines] = reference_lengths
            is_fast_token = np.repeat(is_fast_line, line_lengths)
            token_ids = np.empty(len(is_fast_token), np.uint32)
            token_ids[is_fast_token] = fast_ids
            token_ids[~is_fast_token] = reference_ids
        return token_ids, np.add.reduceat(line_lengths, np.cumsum([0, *map(len, document_lines[:-1])]))


def _disable_split_tokens(vocab: dict[str, int], reference: Any) -> dict[str, int]:
    """Return `vocab` with every token disabled that has a character at which `reference` splits and BERT does not.

    A token is disabled by a leading space, which no word has, so all ids stay the same.
    """
    split_words = reference.pre_tokenizer.pre_tokenize_str
    split_like_bert = tokenizers.pre_tokenizers.BertPreTokenizer().pre_tokenize_str
    split_characters = {
        character
        for character in set("".join(vocab))
        if split_words(f"a{character}a") != split_like_bert(f"a{character}a")
    }
    return {
        token if split_characters.isdisjoint(token) or token.startswith(SPECIAL_TOKEN_SENTINEL) else f" {token}": index
        for token, index in vocab.items()
    }


_FAST_ENCODERS: dict[str, type[_FastBpe | _FastWordPiece]] = {"BPE": _FastBpe, "WordPiece": _FastWordPiece}


def _build_fast_encoder(tokenizer_json: str) -> _FastBpe | _FastWordPiece:
    """Return the fast encoder for the tokenizer's model. Raise ValueError or RuntimeError if none implements it."""
    match = _MODEL_TYPE.search(tokenizer_json)
    if not match or match[1] not in _FAST_ENCODERS or has_japanese_options(tokenizer_json):
        raise ValueError("no fast library implements this tokenizer")
    return _FAST_ENCODERS[match[1]](tokenizer_json)


def can_use_fast_path(tokenizer_json: str, sample: Sequence[bytes]) -> bool:
    """Return True if a fast library loads the tokenizer and gives the reference's ids on `sample` and on edge cases."""
    _verified_encoders.clear()
    try:
        encoder = _build_fast_encoder(tokenizer_json)
    except ValueError, RuntimeError:
        return False
    encode_with_reference = BatchTokenizer(tokenizer_json, use_fast_path=False).encode
    documents = [*sample, *(text.encode() for text in _EDGE_CASE_TEXTS)]
    actual = encoder.encode(documents, encode_with_reference)
    if not all(map(np.array_equal, actual, encode_with_reference(documents), strict=True)):
        return False
    _verified_encoders[tokenizer_json] = encoder
    return True


def has_unassigned_characters(document: bytes) -> bool:
    """Return True if `document` has a code point that is unassigned in Python's Unicode version.

    gigatoken and `tokenizers` use different Unicode versions, so they can split words differently at new letters.
    """
    if document.isascii():
        return False
    byte_values = np.frombuffer(document, np.uint8)
    non_ascii = "".join(byte_values[byte_values > _MAX_ASCII_BYTE].tobytes().decode().split())
    return not non_ascii.isprintable() and any(unicodedata.category(character) == "Cn" for character in set(non_ascii))
