"""Small files of questions, and a reference for the log-likelihoods of requests."""

import json

import numpy as np
import torch

from lexkiln.evaluation.few_shot.requests import EncodedRequest

QUESTIONS = [
    {"question": "Which statement ends a loop?", "choices": ["break", "the pass statement", "import"], "answer": 0},
    {"question": "What does a class define?", "choices": ["a new module", "a new type"], "answer": 1},
    {"question": "Which value is false?", "choices": ["one", "a list of zeros", "an empty list"], "answer": 2},
    {"question": "What does a function return by default?", "choices": ["zero", "None", "its name"], "answer": 1},
    {"question": "Which object is mutable?", "choices": ["a list", "a tuple", "a string", "a number"], "answer": 0},
]
PASSAGES = [{"text": "A loop ends at a break statement"}, {"text": "The name of the class is an attribute"}]


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), "utf-8")
    return path


def create_requests(count, max_length, seed=0):
    """Return random requests, most of which extend a prefix of an earlier one."""
    generator = np.random.default_rng(seed)
    sequences = [np.empty(0, np.int32)]
    for _ in range(count):
        parent = sequences[generator.integers(len(sequences))]
        prefix = parent[: generator.integers(len(parent) // 2, len(parent) + 1)]
        suffix = generator.integers(97, size=generator.integers(0 if len(prefix) > 1 else 2, 50), dtype=np.int32)
        sequences.append(np.concatenate([prefix, suffix])[:max_length])
    return [EncodedRequest(ids, int(generator.integers(1, min(len(ids), 9)))) for ids in sequences[1:]]


@torch.no_grad()
def score_with_transformers(hf_model, request):
    """Return the log-likelihood of one request, and whether it is the greedy continuation."""
    token_ids = torch.tensor(request.token_ids[-hf_model.config.max_position_embeddings - 1 :], dtype=torch.long)
    labels = token_ids[-request.continuation_length :]
    logits = hf_model(token_ids[None, :-1]).logits[0, -len(labels) :]
    return float(logits.log_softmax(1).gather(1, labels[:, None]).sum()), bool((logits.argmax(1) == labels).all())
