"""Skip-gram and CBOW training with negative sampling (Mikolov et al., 2013), compiled by Numba.

Threads update the shared vectors without locks (Hogwild), as in the original implementation. The input vector of a word
is the mean of a bag of embedding rows: the word's row and, in fastText, the rows of its character n-grams.
"""

import math
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
from tqdm import tqdm

from lexkiln.baselines.text.config import Word2vecConfig
from lexkiln.config import get_available_cpu_count
from lexkiln.data.sampling import shuffle_sample_indices

_MIN_NOISE_TABLE_SIZE = 1 << 20
_MIN_NOISE_ENTRIES_PER_WORD = 10
_NOISE_EXPONENT = 0.75
_MAX_WORDS_PER_CHUNK = 20_000
# The learning rate is constant within a chunk, so a small corpus needs this many chunks for it to decay smoothly.
_TARGET_CHUNKS_PER_EPOCH = 20
_MIN_LR_SCALE = 0.004
_MIN_LOGIT = -30.0  # This bound keeps exp(-logit) finite in fp32.


def train_word_vectors(
    token_ids: np.ndarray,
    line_ids: np.ndarray,
    bag_rows: np.ndarray,
    bag_offsets: np.ndarray,
    row_count: int,
    config: Word2vecConfig,
) -> np.ndarray:
    """Train on the corpus `token_ids`, and return the input embeddings, of shape [row_count, model.hidden].

    `line_ids` has the line of each token; a context window does not cross lines. The bag of the word `word_id` is
    `bag_rows[bag_offsets[word_id] : bag_offsets[word_id + 1]]`.
    """
    model = config.model
    seed = config.train.seed
    vocab_size = len(bag_offsets) - 1
    init_rng = np.random.default_rng(seed)
    input_embeddings = (init_rng.random((row_count, model.hidden), np.float32) * 2 - 1) / model.hidden
    output_embeddings = np.zeros((vocab_size, model.hidden), np.float32)
    word_counts = np.bincount(token_ids, minlength=vocab_size)
    keep_probs = _compute_keep_probs(word_counts, model.subsample)
    noise_table = _build_noise_table(word_counts)
    chunk_size = min(_MAX_WORDS_PER_CHUNK, len(token_ids) // _TARGET_CHUNKS_PER_EPOCH + 1)
    chunk_count = math.ceil(len(token_ids) / chunk_size)
    step_count = chunk_count * config.train.epochs
    _, chunk_indices = shuffle_sample_indices(np.arange(step_count), chunk_count, seed)

    def train_chunk(step: int) -> None:
        rng = np.random.default_rng([seed, step])
        start = chunk_indices[step] * chunk_size
        chunk_token_ids = token_ids[start : start + chunk_size]
        chunk_line_ids = line_ids[start : start + chunk_size]
        keep_mask = rng.random(len(chunk_token_ids)) < keep_probs[chunk_token_ids]
        run_sgd_pass(
            chunk_token_ids[keep_mask],
            chunk_line_ids[keep_mask],
            input_embeddings,
            output_embeddings,
            bag_rows,
            bag_offsets,
            noise_table,
            is_cbow=model.kind == "cbow",
            window=model.window,
            negative_count=model.negatives,
            lr=np.float32(config.optimizer.lr * max(1 - step / step_count, _MIN_LR_SCALE)),
            rng_state=np.uint64(rng.integers(1 << 62)),
        )

    with ThreadPoolExecutor(config.train.threads or get_available_cpu_count()) as executor:
        try:
            list(tqdm(executor.map(train_chunk, range(step_count)), total=step_count, leave=False, disable=None))
        finally:
            executor.shutdown(cancel_futures=True)
    return input_embeddings


def _compute_keep_probs(word_counts: np.ndarray, threshold: float) -> np.ndarray:
    """Return the probability with which subsampling keeps each word. A value above 1 means always."""
    if threshold == 0:
        return np.ones(len(word_counts))
    threshold_ratios = threshold * word_counts.sum() / word_counts.clip(1)
    return np.sqrt(threshold_ratios) + threshold_ratios


def _build_noise_table(word_counts: np.ndarray) -> np.ndarray:
    """Return a table of word ids in which each word's frequency is proportional to its count to the power 0.75."""
    cumulative_weights = np.cumsum(word_counts**_NOISE_EXPONENT)
    table_size = max(_MIN_NOISE_TABLE_SIZE, _MIN_NOISE_ENTRIES_PER_WORD * len(word_counts))
    quantiles = (np.arange(table_size) + 0.5) / table_size
    return np.searchsorted(cumulative_weights, quantiles * cumulative_weights[-1]).astype(np.int32)


@numba.njit(nogil=True, fastmath=True)
def run_sgd_pass(
    token_ids: np.ndarray,
    line_ids: np.ndarray,
    input_embeddings: np.ndarray,
    output_embeddings: np.ndarray,
    bag_rows: np.ndarray,
    bag_offsets: np.ndarray,
    noise_table: np.ndarray,
    is_cbow: bool,
    window: int,
    negative_count: int,
    lr: np.float32,
    rng_state: np.uint64,
) -> None:
    """Run one SGD pass over `token_ids`, and update `input_embeddings` and `output_embeddings` in place.

    In skip-gram, a word predicts each of its context words. In CBOW, the mean of the context words predicts the word.
    The loops are written out because slicing a shared array or passing it to a function changes its reference count,
    on which the threads would contend.
    """
    hidden_size = input_embeddings.shape[1]
    hidden = np.empty(hidden_size, np.float32)
    hidden_update = np.empty(hidden_size, np.float32)
    context_buffer = np.empty(2 * window, token_ids.dtype)
    for position in range(len(token_ids)):
        # A random radius from 1 to `window` gives nearer words a higher weight.
        rng_state, radius = _sample_integer(rng_state, window)
        radius += 1
        context_size = 0
        for neighbor in range(max(position - radius, 0), min(position + radius + 1, len(token_ids))):
            if neighbor != position and line_ids[neighbor] == line_ids[position]:
                context_buffer[context_size] = token_ids[neighbor]
                context_size += 1
        if context_size == 0:
            continue
        context_ids = context_buffer[:context_size]
        center_ids = token_ids[position : position + 1]
        input_ids = context_ids if is_cbow else center_ids
        target_ids = center_ids if is_cbow else context_ids

        hidden[:] = 0
        hidden_update[:] = 0
        for word_id in input_ids:
            weight = np.float32(1 / (len(input_ids) * (bag_offsets[word_id + 1] - bag_offsets[word_id])))
            for bag_index in range(bag_offsets[word_id], bag_offsets[word_id + 1]):
                row = bag_rows[bag_index]
                for column in range(hidden_size):
                    hidden[column] += weight * input_embeddings[row, column]

        # Logistic regression separates the target, which is sample 0, from the negative samples.
        for target_id in target_ids:
            for sample_index in range(1 + negative_count):
                is_positive = sample_index == 0
                rng_state, noise_index = _sample_integer(rng_state, len(noise_table))
                row = target_id if is_positive else noise_table[noise_index]
                if not is_positive and row == target_id:
                    continue
                logit = np.float32(0)
                for column in range(hidden_size):
                    logit += hidden[column] * output_embeddings[row, column]
                probability = np.float32(1) / (np.float32(1) + np.exp(-max(logit, np.float32(_MIN_LOGIT))))
                scaled_error = lr * (np.float32(is_positive) - probability)
                for column in range(hidden_size):
                    hidden_update[column] += scaled_error * output_embeddings[row, column]
                    output_embeddings[row, column] += scaled_error * hidden[column]

        # Every input row receives the full update, so that their mean moves by that amount.
        for word_id in input_ids:
            for bag_index in range(bag_offsets[word_id], bag_offsets[word_id + 1]):
                row = bag_rows[bag_index]
                for column in range(hidden_size):
                    input_embeddings[row, column] += hidden_update[column]


@numba.njit(nogil=True)
def _sample_integer(state: np.uint64, bound: int) -> tuple[np.uint64, np.int64]:
    """Return the next `state` of Knuth's linear congruential generator, and an integer below `bound`.

    The integer is taken from the high bits, which are the more random ones.
    """
    state = state * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
    return state, np.int64((state >> np.uint64(32)) * np.uint64(bound) >> np.uint64(32))
