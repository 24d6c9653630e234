"""The GMM-HMM and CTC recognizers, and WaveNet, whose output a recognizer scores."""

import itertools
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import soundfile
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from scipy.signal import lfilter
from sklearn.mixture import GaussianMixture
from torchmetrics.functional.text import char_error_rate, word_error_rate

from lexkiln import api
from lexkiln.baselines.speech.config import AudioFeatureConfig, CtcDecoderConfig, WaveNetModelConfig
from lexkiln.baselines.speech.features.quantization import encode_mu_law
from lexkiln.baselines.speech.recognition.ctc_decoder import WORD_DELIMITER_ID, CtcDecoder
from lexkiln.baselines.speech.recognition.gmm import GaussianMixtures
from lexkiln.baselines.speech.recognition.viterbi import DecodingGraph, HmmChain
from lexkiln.baselines.speech.synthesis.linear_predictor import compute_linear_predictor_bits
from lexkiln.baselines.speech.synthesis.wavenet_model import WaveNet, WaveNetMetadata, sample_codes
from lexkiln.baselines.text.corpus import SPECIAL_TOKENS, WordVocabulary
from lexkiln.baselines.text.language_modeling.kneser_ney import KneserNeyModel
from lexkiln.distributed.mesh import SINGLE_RANK_GROUP
from lexkiln.errors import UserError
from lexkiln.evaluation.metrics.error_rates import compute_transcript_metrics
from support.sounds import write_speech_corpus, write_synthetic_utterance
from support.toys import init_random_weights, write_text_file

SENTENCES = st.lists(st.sampled_from(["a", "ab", "ba", "abc"]), min_size=1, max_size=5)


class VowelCorpus(NamedTuple):
    manifest: Path
    lexicon: Path


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return VowelCorpus(*write_speech_corpus(tmp_path_factory.mktemp("vowels")))


@pytest.fixture(scope="module")
def hmm_run(corpus, tmp_path_factory):
    """Return the run directory of an HMM that is trained on `corpus`."""
    run_directory = tmp_path_factory.mktemp("hmm")
    api.baseline("hmm", data=corpus.manifest, lexicon=corpus.lexicon, out=run_directory, set=["dev_speaker=b"])
    return run_directory


@given(st.lists(st.tuples(SENTENCES, SENTENCES), min_size=1, max_size=4))
def test_error_rates_match_torchmetrics(pairs):
    references, hypotheses = zip(*pairs, strict=True)
    metrics = compute_transcript_metrics(references, hypotheses)
    reference_texts = [" ".join(words) for words in references]
    hypothesis_texts = [" ".join(words) for words in hypotheses]
    assert metrics["wer"] == pytest.approx(word_error_rate(hypothesis_texts, reference_texts).item())
    assert metrics["cer"] == pytest.approx(char_error_rate(hypothesis_texts, reference_texts).item())


CHAINS = [
    HmmChain("", [0], 0, 0),
    HmmChain("a", [1, 2], 0, 1, 0.5),
    HmmChain("b", [2, 0, 3], 0, 1),
    HmmChain("c", [3], 1, 1, 0.2),
]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_viterbi_matches_exhaustive_search(seed):
    frame_count = 7
    rng = np.random.default_rng(seed)
    emissions = rng.normal(0, 2, (frame_count, 4))
    self_loop_probs = rng.uniform(0.2, 0.8, 4)

    def iter_paths(junction, states):
        """Yield each complete path that extends `states` from `junction`, and its remaining transition score."""
        if junction == 1 and len(states) == frame_count:
            yield states, 0.0
        for chain in (chain for chain in CHAINS if chain.start_junction == junction):
            loop_probs = self_loop_probs[chain.states]
            for durations in itertools.product(range(1, frame_count + 1 - len(states)), repeat=len(chain.states)):
                chain_score = np.log(loop_probs ** (np.array(durations) - 1) * (1 - loop_probs)).sum() - chain.cost
                for path, score in iter_paths(chain.end_junction, [*states, *np.repeat(chain.states, durations)]):
                    yield path, chain_score + score

    _, expected = max((score + emissions[range(frame_count), path].sum(), path) for path, score in iter_paths(0, []))
    graph = DecodingGraph(CHAINS)
    nodes, _ = graph.find_best_path(emissions, self_loop_probs)
    assert graph.node_states[nodes].tolist() == expected


@pytest.mark.slow
def test_viterbi_returns_empty_path_for_too_few_frames():
    nodes, _ = DecodingGraph(CHAINS).find_best_path(np.zeros((1, 4)), np.full(4, 0.5))
    assert len(nodes) == 0


@pytest.mark.filterwarnings("ignore:.*converge")
def test_gmm_matches_scikit_learn():
    frames = np.float32(np.random.default_rng(0).normal(size=(200, 3)) + np.arange(200)[:, None] % 2)
    initial = GaussianMixtures.from_flat_start(1, 3).split_components(2, np.array([200]))
    reference = GaussianMixture(
        2,
        covariance_type="diag",
        max_iter=2,
        tol=0,
        weights_init=initial.weights[0],
        means_init=initial.means[0],
        precisions_init=1 / initial.variances[0],
    ).fit(np.float64(frames))
    actual = initial.fit_em({0: frames}).compute_log_densities(frames, np.array([0]))[:, 0]
    assert actual == pytest.approx(reference.score_samples(frames), abs=1e-3)


@pytest.mark.slow
def test_hmm_recognizes_isolated_and_connected_words(corpus, hmm_run):
    result = api.baseline("hmm", data=corpus.manifest, lexicon=corpus.lexicon, out=hmm_run, set=["dev_speaker=b"])
    assert (result["examples"], result["metrics"]["accuracy"], result["connected"]["metrics"]["wer"]) == (24, 1, 0)


@pytest.mark.slow
def test_hmm_recognizes_word_absent_from_training(hmm_run, tmp_path):
    write_synthetic_utterance(tmp_path / "clip.wav", "_ie_uo_", 99)
    (prediction,) = api.predict(hmm_run, tmp_path / "clip.wav", set=["vocabulary=青,家,上,魚"])["predictions"]
    assert prediction["output"] == "家 魚"


@pytest.mark.slow
def test_hmm_forced_alignment_finds_phoneme_starts(hmm_run, tmp_path):
    start_times = write_synthetic_utterance(tmp_path / "clip.wav", "_ie_uo_", 99)
    (prediction,) = api.predict(hmm_run, tmp_path / "clip.wav", set=["text=家、魚"])["predictions"]
    actual = [phoneme["start"] for word in prediction["words"] for phoneme in word["phonemes"]]
    assert actual == pytest.approx(start_times[[1, 2, 4, 5]], abs=0.06)


@pytest.mark.slow
def test_hmm_rejects_untrained_phoneme(corpus, hmm_run):
    with pytest.raises(UserError, match="phoneme that is not in the training data"):
        api.predict(hmm_run, corpus.manifest.with_name("0.wav"), set=["text=猫"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("transcript", "message", "reason"),
    [("。", "has no transcript", "no_transcript"), ("犬。", "the lexicon lacks 1 word", "unknown_word")],
)
def test_invalid_transcript_follows_bad_records_policy(transcript, message, reason, corpus, tmp_path):
    text = corpus.manifest.read_text().replace("青。", transcript, 1)
    manifest = write_text_file(corpus.manifest.with_name(f"{reason}.csv"), text)
    arguments = {"data": manifest, "lexicon": corpus.lexicon, "out": tmp_path / "run"}
    with pytest.raises(UserError, match=message):
        api.baseline("hmm", **arguments, set=["dev_speaker=b"])
    assert api.baseline("hmm", **arguments, set=["dev_speaker=b", "bad_records=skip"])["dropped"] == {reason: 1}


@pytest.mark.slow
def test_hmm_reaches_98_percent_on_spoken_digits(shared, tmp_path):
    result = api.baseline("hmm", data=shared / "fsdd", lexicon=shared / "cmudict", out=tmp_path)
    assert result["examples"] == 300
    assert result["metrics"]["accuracy"] >= 0.98


@pytest.mark.parametrize("seed", range(4))
def test_ctc_beam_search_matches_exhaustive_search(seed):
    spellings = {"a": [(2,)], "aa": [(2, 2)], "ab": [(2, 3)], "same": [(2, 3)]}
    vocabulary = WordVocabulary([*SPECIAL_TOKENS, *spellings])
    lm_word_ids = vocabulary.encode([["a", "same"], ["ab", "aa", "a"], ["a", "same", "a"]])
    language_model = KneserNeyModel.fit(lm_word_ids, 7, 3)
    log_probs = (2 * torch.randn(7, 4, generator=torch.Generator().manual_seed(seed))).log_softmax(1)

    def score_sentence(words):
        unit_ids = [unit for word in words for unit in (*spellings[word][0], WORD_DELIMITER_ID)]
        labels = torch.tensor([unit_ids], dtype=torch.int64)
        acoustic_score = -F.ctc_loss(log_probs[:, None], labels, [7], [len(unit_ids)], reduction="sum").item()
        lm_score = np.log(language_model.compute_token_probs(vocabulary.encode([words]))[1:]).sum()
        return acoustic_score + 0.5 * lm_score + 2 * len(words)

    sentences = (words for length in range(4) for words in itertools.product(spellings, repeat=length))
    config = CtcDecoderConfig(width=2000, word_bonus=2, unknown_penalty=100)
    decoder = CtcDecoder(spellings, str, vocabulary, language_model, config)
    assert decoder(log_probs.numpy()) == max(sentences, key=score_sentence)


@pytest.mark.parametrize("beam_width", [0, 8])
def test_ctc_decoder_outputs_unknown_and_unterminated_words(beam_width):
    units = "_ abc"
    vocabulary = WordVocabulary([*SPECIAL_TOKENS, "ab"])
    language_model = KneserNeyModel.fit(vocabulary.encode([["ab"]]), 4, 3)
    log_probs = np.full((12, 5), -30.0)
    log_probs[range(12), [units.index(unit) for unit in "ab_bcc ca ab"]] = 0

    def format_word(unit_ids):
        return "".join(units[unit_id] for unit_id in unit_ids)

    decoder = CtcDecoder({"ab": [(2, 3)]}, format_word, vocabulary, language_model, CtcDecoderConfig(width=beam_width))
    assert list(decoder(log_probs)) == ["abbc", "ca", "ab"]


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["model.units=phonemes", "model.encoder=transformer"])
def test_ctc_learns_words_despite_overlong_transcript(variant, corpus, tmp_path):
    text = corpus.manifest.read_text().replace("青。", "青、" * 20, 1)
    manifest = write_text_file(corpus.manifest.with_name(f"{tmp_path.name}.csv"), text)
    lexicon = corpus.lexicon if "phonemes" in variant else None
    overrides = ["model.hidden=32", "model.layers=1", "train.steps=150", "train.global_batch=8", "optimizer.lr=0.02"]
    overrides += [variant, "dev_speaker=b", "train.device=cpu"]
    result = api.baseline("ctc", data=manifest, lexicon=lexicon, out=tmp_path / "run", set=overrides)
    assert result["dropped"] == {"transcript_too_long": 1}
    assert result["metrics"]["accuracy"] == 1
    assert result["greedy"]["accuracy"] > 0.5
    assert api.predict(tmp_path / "run", manifest.with_name("5.wav"))["predictions"][0]["output"] == "家"


def build_random_wavenet(condition):
    """Return a WaveNet with 10 samples per frame and a receptive field of 15."""
    config = WaveNetModelConfig(layers=3, cycles=2, hidden=8, skip=12, condition=condition)
    metadata = WaveNetMetadata(model=config, framing=AudioFeatureConfig(sample_rate=1000), names=["a", "b"])
    return init_random_weights(WaveNet(metadata, SINGLE_RANK_GROUP, torch.float32))


def test_wavenet_sample_affects_only_following_receptive_field():
    model = build_random_wavenet("speaker")
    conditioning = model.compute_conditioning(torch.tensor([[1]]))
    codes = torch.randint(256, (1, 5, 10))
    edited_codes = codes.clone()
    edited_codes[0, 1, 2] = 255 - codes[0, 1, 2]  # This is sample 12.
    is_changed = model.compute_logits(codes, conditioning) != model.compute_logits(edited_codes, conditioning)
    assert is_changed.flatten(0, 2).any(1).nonzero()[:, 0].tolist() == list(range(13, 13 + 15))
    assert model.metadata.model.receptive_field == 15


@pytest.mark.parametrize("condition", ["mel", "speaker"])
def test_wavenet_cached_generation_matches_full_forward_pass(condition):
    model = build_random_wavenet(condition)
    uniforms = torch.rand(2, 40)
    conditioning_inputs = 20 * torch.randn(2, 4, 40) - 30 if condition == "mel" else torch.tensor([[0], [1]])
    conditioning = model.compute_conditioning(conditioning_inputs)
    expected = torch.zeros(2, 40, dtype=torch.int64)
    for position in range(40):
        logits = model.compute_logits(expected.view(2, 4, 10), conditioning).flatten(1, 2)
        expected[:, position] = sample_codes(logits[:, position], uniforms[:, position])
    assert model.generate(conditioning_inputs, uniforms).tolist() == expected.tolist()
    assert len(expected.unique()) > 5


def test_linear_predictor_approaches_entropy_of_autoregressive_process():
    noise = np.random.default_rng(0).laplace(0, 0.01, 40_000)
    codes = encode_mu_law(lfilter([1], [1, -1.6, 0.8], noise))
    bin_widths = np.log(256) / 127.5 * 256 ** np.abs(codes / 127.5 - 1) / 255
    entropy = np.log2(2 * np.e * 0.01 / bin_widths).mean()
    assert compute_linear_predictor_bits([codes[:20_000]], [codes[20_000:]]) == pytest.approx(entropy, abs=0.15)


@pytest.fixture(scope="module")
def wavenet_results(corpus, hmm_run):
    """Return the run directories and results of an untrained WaveNet, by `train.seq_len`."""
    lines = corpus.manifest.read_text().splitlines()[:7]
    manifest = write_text_file(corpus.manifest.with_name("subset.csv"), "\n".join(lines))
    overrides = ["model.layers=7", "model.hidden=4", "model.skip=8", "train.steps=1", "optimizer.lr=0", "dev_speaker=b"]
    results = {}
    for seq_len, extra_overrides in ((500, []), (9000, [f"recogniser={hmm_run}"])):
        run_directory = manifest.with_name(f"wavenet-{seq_len}")
        all_overrides = [*overrides, f"train.seq_len={seq_len}", "train.device=cpu", *extra_overrides]
        results[seq_len] = run_directory, api.baseline("wavenet", data=manifest, out=run_directory, set=all_overrides)
    return results


@pytest.mark.slow
def test_wavenet_metrics_are_independent_of_segment_length(wavenet_results):
    (_, short_result), (_, long_result) = wavenet_results.values()
    assert short_result["metrics"] == pytest.approx(long_result["metrics"], rel=1e-6)


@pytest.mark.slow
def test_recognizer_reports_errors_on_untrained_wavenet(wavenet_results):
    _, result = wavenet_results[9000]
    assert result["understood"]["wer"] > 0


@pytest.mark.slow
def test_wavenet_predict_preserves_input_duration(wavenet_results, tmp_path):
    run_directory, _ = wavenet_results[500]
    clip_path = tmp_path / "clip.wav"
    write_synthetic_utterance(clip_path, "a")
    (prediction,) = api.predict(run_directory, clip_path, set=[f"out={tmp_path / 'generated'}"])["predictions"]
    assert soundfile.info(prediction["output"]).duration == pytest.approx(soundfile.info(clip_path).duration, abs=0.011)
