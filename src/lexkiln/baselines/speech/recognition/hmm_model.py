"""A left-to-right GMM-HMM for each phoneme and for silence, trained from transcripts without time alignments."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from lexkiln.baselines.artifacts import NamedArrays
from lexkiln.baselines.speech.config import AudioFeatureConfig, GmmHmmModelConfig
from lexkiln.baselines.speech.features.spectra import compute_mfccs
from lexkiln.baselines.speech.recognition.gmm import GaussianMixtures
from lexkiln.baselines.speech.recognition.lexicon import Lexicon
from lexkiln.baselines.speech.recognition.viterbi import DecodingGraph, HmmChain
from lexkiln.baselines.text.word_tokenizer import WordTokenizerConfig
from lexkiln.config import FrozenModel

SILENCE = ""  # The name of silence, both as a word and as a phoneme.
_SILENCE_THRESHOLD_DB = 35  # Below the loudest frame of a clip.
_MIN_FEATURE_STD = 1e-3


class HmmMetadata(FrozenModel):
    """What is stored with the arrays of a GMM-HMM."""

    model: GmmHmmModelConfig
    framing: AudioFeatureConfig
    words: WordTokenizerConfig
    phonemes: list[str]  # Silence is first.
    lexicon: Lexicon  # Every pronunciation that uses only `phonemes`.
    vocabulary: list[str]  # The words of the training clips.


@dataclass(frozen=True)
class GmmHmmModel:
    """The HMMs of all phonemes. With n states per phoneme, phoneme p has the states p * n to p * n + n - 1."""

    metadata: HmmMetadata
    mixtures: GaussianMixtures
    self_loop_probs: np.ndarray  # [state_count]: the probability of staying in a state for another frame
    feature_mean_std: np.ndarray  # [2, feature_count]

    def to_arrays(self) -> NamedArrays:
        return {
            "weights": self.mixtures.weights,
            "means": self.mixtures.means,
            "variances": self.mixtures.variances,
            "stay": self.self_loop_probs,
            "scaling": self.feature_mean_std,
        }

    @classmethod
    def from_arrays(cls, metadata: HmmMetadata, arrays: NamedArrays) -> Self:
        mixtures = GaussianMixtures(arrays["weights"], arrays["means"], arrays["variances"])
        return cls(metadata, mixtures, arrays["stay"], arrays["scaling"])

    @classmethod
    def fit(
        cls, metadata: HmmMetadata, spectrograms: Sequence[np.ndarray], transcripts: Sequence[Sequence[str]]
    ) -> GmmHmmModel:
        """Return a model fitted to mel `spectrograms` by Viterbi training.

        Each pass re-estimates the parameters from the current alignment, and then realigns the frames. The first two
        stages of passes use one Gaussian per state, and each later stage doubles the number.
        """
        config = metadata.model
        frames = np.concatenate([compute_mfccs(mels, metadata.framing) for mels in spectrograms])
        mean_std = np.stack([frames.mean(0, float), frames.std(0, float).clip(_MIN_FEATURE_STD)]).astype(np.float32)
        frames = (frames - mean_std[0]) / mean_std[1]
        frames_by_clip = np.split(frames, np.cumsum([len(mels) for mels in spectrograms])[:-1])

        state_count = len(metadata.phonemes) * config.states
        mixtures = GaussianMixtures.from_flat_start(state_count, frames.shape[1])
        model: GmmHmmModel = cls(metadata, mixtures, np.full(state_count, 0.5), mean_std)
        graphs_by_transcript = {words: model.build_alignment_graph(words) for words in set(map(tuple, transcripts))}
        graphs = [graphs_by_transcript[tuple(words)] for words in transcripts]
        alignment = np.concatenate(list(map(model._build_uniform_alignment, spectrograms, transcripts, strict=True)))
        doubling_count = math.ceil(math.log2(config.gaussians))
        component_counts = [1, *(min(2**exponent, config.gaussians) for exponent in range(doubling_count + 1))]
        for component_count in np.repeat(component_counts, config.passes):
            model = model._estimate_parameters(frames, alignment, component_count)
            alignment = np.concatenate(list(map(model._align_states, graphs, frames_by_clip, strict=True)))
        return model

    def _estimate_parameters(self, frames: np.ndarray, alignment: np.ndarray, component_count: int) -> Self:
        """Return the model re-estimated from `frames` and `alignment`, which has the state of each frame."""
        state_count = len(self.self_loop_probs)
        frame_counts = np.bincount(alignment, minlength=state_count)
        exit_counts = np.bincount(alignment[np.diff(alignment, append=-1) != 0], minlength=state_count)
        mixtures = self.mixtures
        if component_count > mixtures.weights.shape[1]:
            mixtures = mixtures.split_components(component_count, frame_counts)
        mixtures = mixtures.fit_em(
            {state: frames[alignment == state] for state in np.flatnonzero(frame_counts).tolist()}
        )
        self_loop_probs = (frame_counts - exit_counts + 1) / (frame_counts + 2)  # With add-one smoothing.
        return replace(self, mixtures=mixtures, self_loop_probs=self_loop_probs)

    def _build_uniform_alignment(self, mels: np.ndarray, words: Sequence[str]) -> np.ndarray:
        """Return an initial state for each frame: silence at the quiet ends, and evenly spaced word states between."""
        loud_frames = np.flatnonzero(mels.max(1) > mels.max() - _SILENCE_THRESHOLD_DB)
        speech_start = loud_frames[0]
        speech_stop = loud_frames[-1] + 1
        word_states = [state for word in words for state in self._build_word_chains(word, 0, 0)[0].states]
        silence_states = self._states_by_phoneme[SILENCE]
        segments: list[tuple[Sequence[int], int]] = [
            (silence_states, speech_start),
            (word_states, speech_stop - speech_start),
            (silence_states, len(mels) - speech_stop),
        ]
        return np.concatenate(
            [np.take(states, np.arange(length) * len(states) // max(length, 1)) for states, length in segments]
        )

    @cached_property
    def _states_by_phoneme(self) -> dict[str, range]:
        count = self.metadata.model.states
        return {
            phoneme: range(index * count, (index + 1) * count) for index, phoneme in enumerate(self.metadata.phonemes)
        }

    def _build_word_chains(
        self, word: str, start_junction: int, end_junction: int, cost: float = 0.0
    ) -> list[HmmChain]:
        """Return one chain for each pronunciation of `word`."""
        chains = []
        for pronunciation in self.metadata.lexicon[word]:
            states = [state for phoneme in pronunciation.split() for state in self._states_by_phoneme[phoneme]]
            chains.append(HmmChain(word, states, start_junction, end_junction, cost))
        return chains

    def _build_silence_loop(self, junction: int) -> HmmChain:
        return HmmChain(SILENCE, self._states_by_phoneme[SILENCE], junction, junction)

    def build_alignment_graph(self, words: Sequence[str]) -> DecodingGraph:
        """Return the forced alignment graph: `words` in order, with optional silence before and after each."""
        chains = [
            chain for index, word in enumerate(words) for chain in self._build_word_chains(word, index, index + 1)
        ]
        return DecodingGraph([*chains, *map(self._build_silence_loop, range(len(words) + 1))])

    def build_recognition_graph(self, words: Sequence[str], is_connected: bool) -> DecodingGraph:
        """Return the graph that accepts any one of `words` or, if `is_connected`, any nonempty sequence of them."""
        start_junctions = (0, 1) if is_connected else (0,)
        chains = [
            chain
            for word in words
            for junction in start_junctions
            for chain in self._build_word_chains(word, junction, 1, self.metadata.model.word_penalty)
        ]
        return DecodingGraph([*chains, self._build_silence_loop(0), self._build_silence_loop(1)])

    def _find_best_path(self, graph: DecodingGraph, frames: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        emissions = self.mixtures.compute_log_densities(frames, graph.unique_states)
        return graph.find_best_path(emissions, self.self_loop_probs)

    def _align_states(self, graph: DecodingGraph, frames: np.ndarray) -> np.ndarray:
        nodes, _ = self._find_best_path(graph, frames)
        return graph.node_states[nodes]

    def decode(self, graph: DecodingGraph, mels: np.ndarray) -> list[dict[str, Any]]:
        """Return the words on the best path through `graph`, with their phonemes, and times in seconds.

        The result is empty if `mels` has too few frames for any path.
        """
        feature_config = self.metadata.framing
        states_per_phoneme = self.metadata.model.states
        mean, std = self.feature_mean_std
        nodes, is_chain_start = self._find_best_path(graph, (compute_mfccs(mels, feature_config) - mean) / std)
        phoneme_starts = np.flatnonzero(is_chain_start | (np.diff(nodes // states_per_phoneme, prepend=-1) != 0))
        times = (
            np.append(phoneme_starts, len(nodes)) * feature_config.hop_length / feature_config.sample_rate
        ).tolist()
        word_spans: list[dict[str, Any]] = []
        for frame_index, start, end in zip(phoneme_starts, times, times[1:], strict=False):
            node = nodes[frame_index]
            if is_chain_start[frame_index]:
                word = graph.chains[graph.node_chain_indices[node]].word
                word_spans.append({"word": word, "start": start, "end": end, "phonemes": []})
            phoneme = self.metadata.phonemes[graph.node_states[node] // states_per_phoneme]
            word_spans[-1]["phonemes"].append({"phoneme": phoneme, "start": start, "end": end})
            word_spans[-1]["end"] = end
        return [span for span in word_spans if span["word"] != SILENCE]
