"""Tokenizes (context, continuation) pairs in the way that lm-evaluation-harness does."""

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from lexkiln.data.tokenization.tokenizer import Tokenizer
from lexkiln.errors import UserError

_REQUESTS_PER_BATCH = 1024


class EncodedRequest(NamedTuple):
    """A context of at least one token, followed by the `continuation_length` tokens to score."""

    token_ids: np.ndarray
    continuation_length: int


def encode_requests(requests: Iterable[tuple[str, str]], tokenizer: Tokenizer) -> list[EncodedRequest]:
    """Return the tokens of each (context, continuation). A special token that is spelled out stays text.

    The pair is encoded as one text and split after the length of the context's own encoding, because a word may be
    tokenized differently at the start of a text. For the same reason, white space at the end of the context is scored.
    """
    backend: Any = tokenizer.document_tokenizer
    start_ids = [tokenizer.bos_token_id] if adds_bos_token(tokenizer) else []
    encoded_requests = []
    for batch in itertools.batched(requests, _REQUESTS_PER_BATCH, strict=False):
        pairs = [(context.rstrip(), context + continuation) for context, continuation in batch]
        texts = list(dict.fromkeys(itertools.chain(*pairs)))
        encodings = backend.encode_batch_fast(texts, add_special_tokens=False)
        ids_by_text = {text: encoding.ids for text, encoding in zip(texts, encodings, strict=True)}
        for context, full_text in pairs:
            continuation_ids = ids_by_text[full_text][len(ids_by_text[context]) :]
            if not continuation_ids:  # It has merged with the context's last token, and would have probability 1.
                continuation_ids = backend.encode(full_text.removeprefix(context), add_special_tokens=False).ids
            if not continuation_ids:
                raise UserError(f"the tokenizer gives no token for the choice {full_text.removeprefix(context)!r}")
            context_ids = start_ids + ids_by_text[context] or [tokenizer.bos_token_id]
            token_ids = np.array(context_ids + continuation_ids, np.int32)
            encoded_requests.append(EncodedRequest(token_ids, len(continuation_ids)))
    return encoded_requests


def adds_bos_token(tokenizer: Tokenizer) -> bool:
    """Return True if `tokenizer` starts every text with a special token, as Llama 3's does and GPT-2's does not."""
    return any(tokenizer.backend_tokenizer.encode("a").special_tokens_mask[:1])
