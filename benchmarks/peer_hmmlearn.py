"""Fits one hmmlearn model per word, and prints the fitting time and the accuracy on the dev clips.

The arguments are an .npz file of features keyed by "SPLIT WORD INDEX", and the number of Gaussians per state.
The script runs in a separate environment, so it does not import lexkiln.
"""

import json
import sys
import time

import numpy as np
from hmmlearn.hmm import GMMHMM, GaussianHMM

STATE_COUNT = 8
ITERATION_COUNT = 10


def fit_word_model(clips: list[np.ndarray], gaussian_count: int) -> GaussianHMM | GMMHMM:
    """Return a left-to-right HMM fitted to `clips`, each of shape [frame_count, feature_count]."""
    options = {"covariance_type": "diag", "n_iter": ITERATION_COUNT, "init_params": "mcw", "random_state": 0}
    model = (
        GMMHMM(STATE_COUNT, gaussian_count, **options) if gaussian_count > 1 else GaussianHMM(STATE_COUNT, **options)
    )
    transitions = np.eye(STATE_COUNT) + np.eye(STATE_COUNT, k=1)
    model.startprob_ = np.eye(STATE_COUNT)[0]
    model.transmat_ = transitions / transitions.sum(1, keepdims=True)
    return model.fit(np.concatenate(clips), list(map(len, clips)))


def main() -> None:
    features_path, gaussian_count = sys.argv[1:]
    clips: dict[str, dict[str, list[np.ndarray]]] = {}  # by split and word
    with np.load(features_path) as file:
        for key in file:
            split, word, *_ = key.split()
            clips.setdefault(split, {}).setdefault(word, []).append(file[key].astype(np.float64))
    start_time = time.perf_counter()
    models = {word: fit_word_model(word_clips, int(gaussian_count)) for word, word_clips in clips["train"].items()}
    seconds = time.perf_counter() - start_time

    def predict_word(clip: np.ndarray) -> str:
        return max(models, key=lambda word: models[word].score(clip))

    is_correct = [predict_word(clip) == word for word, word_clips in clips["dev"].items() for clip in word_clips]
    print(json.dumps({"seconds": seconds, "accuracy": np.mean(is_correct)}))


if __name__ == "__main__":
    main()
