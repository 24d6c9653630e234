"""Builds a model's input from tokenized texts: adds special tokens, and splits long texts into sliding windows."""

from typing import NamedTuple

import numpy as np

from lexkiln.data.tokenization.tokenizer import Tokenizer


class _TemplateSlot(NamedTuple):
    """One special token, or the position of a whole text."""

    text_index: int | None  # None for a special token.
    token_id: int  # Used only for a special token.
    token_type_id: int


class InputTemplate:
    """Adds the special tokens that `tokenizer` adds around `text_count` texts, which is 1 or 2.

    The template is read from the tokenizer's own output, so training inputs match those of the exported tokenizer.
    """

    def __init__(self, tokenizer: Tokenizer, text_count: int) -> None:
        example = tokenizer.backend_tokenizer.encode("a", "b" if text_count == 2 else None)
        self._slots: list[_TemplateSlot] = []
        for slot in map(_TemplateSlot, example.sequence_ids, example.ids, example.type_ids, strict=True):
            if slot.text_index is None or not self._slots or self._slots[-1].text_index != slot.text_index:
                self._slots.append(slot)
        self.special_token_count = len(self._slots) - text_count

    def __call__(self, *texts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return `input_ids` and `token_type_ids`, both of shape [length], for the token ids in `texts`."""
        pieces = [
            np.array([slot.token_id]) if slot.text_index is None else texts[slot.text_index] for slot in self._slots
        ]
        token_type_ids = np.repeat([slot.token_type_id for slot in self._slots], list(map(len, pieces)))
        return np.concatenate(pieces), token_type_ids

    def get_text_offset(self, text_index: int, *texts: np.ndarray) -> int:
        """Return the position of the first token of `texts[text_index]` in the `input_ids` for `texts`."""
        slot_index = [slot.text_index for slot in self._slots].index(text_index)
        return sum(1 if slot.text_index is None else len(texts[slot.text_index]) for slot in self._slots[:slot_index])


def compute_sliding_windows(length: int, max_window_length: int, overlap: int) -> list[range]:
    """Return ranges of at most `max_window_length` positions that cover `range(length)`.

    Consecutive windows share `overlap` positions, limited to three quarters of `max_window_length`.
    """
    overlap = min(overlap, max_window_length * 3 // 4)
    starts = range(0, max(length - overlap, 1), max_window_length - overlap)
    return [range(start, min(start + max_window_length, length)) for start in starts]
