"""`baseline wavenet`: autoregressive speech synthesis, conditioned on mel frames, a speaker or a label."""

import functools
import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import Field, NonNegativeInt, PositiveFloat

from lexkiln.baselines import registry
from lexkiln.baselines.artifacts import (
    PredictionRows,
    load_baseline_model,
    require_empty_prediction_directory,
    require_finished_run,
    score_baseline_splits,
)
from lexkiln.baselines.batching import LengthBucketedTask
from lexkiln.baselines.config import NeuralPredictConfig
from lexkiln.baselines.speech.audio import AudioClip, write_wav
from lexkiln.baselines.speech.config import ClipReadConfig, WaveNetConfig
from lexkiln.baselines.speech.corpus import find_input_clips, load_clip_splits
from lexkiln.baselines.speech.features.extraction import extract_audio_features
from lexkiln.baselines.speech.features.quantization import decode_mu_law
from lexkiln.baselines.speech.recognition.dataset import compute_clip_mel_spectrogram, tokenize_transcript
from lexkiln.baselines.speech.synthesis.linear_predictor import compute_linear_predictor_bits
from lexkiln.baselines.speech.synthesis.segments import (
    AudioSegment,
    collate_audio_segments,
    compute_mels_and_codes,
    get_condition_id,
    get_condition_name,
    split_into_audio_segments,
)
from lexkiln.baselines.speech.synthesis.wavenet_model import WaveNet, WaveNetMetadata
from lexkiln.baselines.text.word_tokenizer import WordTokenizerConfig
from lexkiln.baselines.training import BaselineJob, init_prediction_device, restore_baseline_model
from lexkiln.config import build_config, unflatten_dict
from lexkiln.data.labeled.splits import require_nonempty_splits
from lexkiln.data.sampling import sample_evenly
from lexkiln.errors import UserError
from lexkiln.evaluation.metrics.error_rates import compute_transcript_metrics
from lexkiln.text_utils import normalize_name
from lexkiln.training.run_directory import RunDirectory

_PREVIEW_CLIP_COUNT = 3
_RECOGNIZED_CLIP_COUNT = 300
_LINEAR_PREDICTOR_CLIP_COUNT = 1000
_GENERATION_BATCH_SIZE = 128
_COLUMN_BY_CONDITION = {"speaker": "speaker", "label": "text"}

_Examples = list[tuple[AudioClip, np.ndarray]]  # Clips with their arrays from `compute_mels_and_codes`.


class _PredictConfig(ClipReadConfig, NeuralPredictConfig):
    out: str = Field("generated", description="The new directory to which the WAV files are written.")
    seconds: float = Field(
        1.0, gt=0, le=600, description="The duration of each output. It is ignored if the model is conditioned on mel."
    )
    temperature: PositiveFloat = Field(1.0, description="The sampling temperature. Lower values are less random.")
    seed: NonNegativeInt = Field(0, description="The random seed for sampling.")


def plan(data: str | Path, run: RunDirectory, config: WaveNetConfig) -> BaselineJob[WaveNet]:
    """Load and validate the corpus `data`, and return the job that trains and scores the WaveNet."""
    drop_counts = Counter[str]()
    clip_splits, overlap = load_clip_splits(data, config, drop_counts, run)
    recognizer_run = require_finished_run("recogniser", config.recogniser, "hmm", "ctc") if config.recogniser else None
    if recognizer_run and not all(clip.text for clip in clip_splits["dev"]):
        raise UserError(f"recogniser={config.recogniser} needs a transcript for every dev clip; add them, or unset it")
    condition = config.model.condition
    condition_names = sorted({get_condition_name(clip, condition) for clip in clip_splits["train"]})
    if condition in _COLUMN_BY_CONDITION and "" in condition_names:
        column = _COLUMN_BY_CONDITION[condition]
        raise UserError(f"model.condition={condition} needs a manifest with a {column} for each clip")

    features = extract_audio_features(clip_splits, compute_mels_and_codes, config, drop_counts, run)
    splits = features.splits
    require_nonempty_splits(splits, f"{data} has too few clips")
    metadata = WaveNetMetadata(model=config.model, framing=features.feature_config, names=condition_names)
    seq_len = config.train.seq_len
    segments = {
        split: [
            segment
            for clip, frames in examples
            for segment in split_into_audio_segments(clip, frames, metadata, seq_len)
        ]
        for split, examples in splits.items()
    }

    def score_model(model: WaveNet) -> dict[str, Any]:
        train_examples = sample_evenly(splits["train"], _LINEAR_PREDICTOR_CLIP_COUNT)
        result = score_baseline_splits(
            run, splits, lambda examples: _score_split(model, examples, train_examples, seq_len)
        )
        dev_examples = sample_evenly(splits["dev"], _RECOGNIZED_CLIP_COUNT if recognizer_run else _PREVIEW_CLIP_COUNT)
        dev_segments = [
            AudioSegment(frames, get_condition_id(get_condition_name(clip, condition), metadata))
            for clip, frames in dev_examples
        ]
        paths = _synthesize_files(model, dev_segments, run.directory / "samples", 1.0, config.train.seed)
        if recognizer_run:
            transcripts = [clip.text or "" for clip, _ in dev_examples]
            result["understood"] = _score_intelligibility(recognizer_run, paths, transcripts)
        return result | {"dropped": dict(drop_counts)}

    collate = functools.partial(collate_audio_segments, metadata=metadata)
    task = LengthBucketedTask(
        segments["train"], segments["dev"], lambda segment: len(segment.frames), collate, config.train
    )
    config = config.resolve_train_steps(task.train_example_count)
    return BaselineJob(config, splits, features.fingerprint, WaveNet, metadata, task, score_model, overlap=overlap)


def _score_split(
    model: WaveNet, examples: _Examples, train_examples: _Examples, seq_len: int
) -> tuple[dict[str, Any], PredictionRows]:
    """Return the bits per sample on `examples` of `model`, and of a linear predictor fitted to `train_examples`."""
    metadata = model.metadata
    codes_by_clip = _extract_codes(examples, metadata)
    rows = []
    total_bits = 0.0
    for (clip, frames), codes in zip(examples, codes_by_clip, strict=True):
        segments = split_into_audio_segments(clip, frames, metadata, seq_len)
        batches = (collate_audio_segments([segment], metadata) for segment in segments)
        bits = sum(model(**model.move_inputs_to_device(batch.inputs))["loss"].item() for batch in batches) / math.log(2)
        rows.append({"input": clip.name, "bits_per_sample": bits / len(codes)})
        total_bits += bits
    metrics = {
        "bits_per_sample": total_bits / sum(map(len, codes_by_clip)),
        "linear_predictor_bits": compute_linear_predictor_bits(_extract_codes(train_examples, metadata), codes_by_clip),
    }
    return {"examples": len(examples), "metrics": metrics}, rows


def _extract_codes(examples: _Examples, metadata: WaveNetMetadata) -> list[np.ndarray]:
    return [frames[:, metadata.framing.mels :].astype(np.int64).ravel() for _, frames in examples]


def _score_intelligibility(
    recognizer_run: RunDirectory, paths: Sequence[Path], transcripts: Sequence[str]
) -> dict[str, float]:
    """Return the error rates of the model in `recognizer_run` on the audio files `paths`."""
    hypotheses = [row["output"].split() for row in registry.predict(recognizer_run, paths, [])["predictions"]]
    word_tokenizer = WordTokenizerConfig(**unflatten_dict(recognizer_run.read_settings("words."))["words"])
    return compute_transcript_metrics([tokenize_transcript(text, word_tokenizer) for text in transcripts], hypotheses)


def _synthesize_files(
    model: WaveNet, segments: Sequence[AudioSegment], output_directory: Path, temperature: float, seed: int
) -> list[Path]:
    """Write a WAV file with the duration and the conditioning of each of `segments`, and return the paths.

    Segments of similar length are generated together, because a step for a batch costs little more than one for a clip.
    """
    feature_config = model.metadata.framing
    paths = [output_directory / f"{number}.wav" for number in range(1, len(segments) + 1)]
    sample_counts = np.array([len(segment.frames) * feature_config.hop_length for segment in segments])
    batch_starts = range(_GENERATION_BATCH_SIZE, len(segments), _GENERATION_BATCH_SIZE)
    for indices in np.split(sample_counts.argsort(stable=True), batch_starts):
        batch = collate_audio_segments([segments[index] for index in indices], model.metadata)
        conditioning_inputs = batch.inputs["conditioning_inputs"].to(model.device)
        max_sample_count = sample_counts[indices].max()
        uniforms = np.stack([np.random.default_rng([seed, index]).random(max_sample_count) for index in indices])
        batch_codes = model.generate(conditioning_inputs, torch.from_numpy(uniforms).to(model.device), temperature)
        for index, codes in zip(indices, batch_codes.cpu().numpy(), strict=True):
            write_wav(paths[index], decode_mu_law(codes[: sample_counts[index]]), feature_config.sample_rate)
    return paths


def predict(run: RunDirectory, inputs: Sequence[str | Path], overrides: Sequence[str]) -> dict[str, Any]:
    """Write a WAV file for each of `inputs`: clips to resynthesize from their mel frames, or speakers or labels."""
    config = build_config(_PredictConfig, overrides)
    stored_metadata, weights = load_baseline_model(run)
    metadata = WaveNetMetadata(**stored_metadata)
    output_directory = require_empty_prediction_directory("out", config.out)
    if metadata.model.condition == "mel":
        clips = find_input_clips(inputs, config)
        input_names = [clip.name for clip in clips]
        segments = [AudioSegment(compute_clip_mel_spectrogram(clip, metadata.framing, config), 0) for clip in clips]
    else:
        input_names = list(map(str, inputs))
        # Only the number of frames is used.
        placeholder_frames = np.zeros((math.ceil(1000 * config.seconds / metadata.framing.hop_ms), 1))
        condition_names = ["" if metadata.model.condition == "none" else normalize_name(name) for name in input_names]
        segments = [AudioSegment(placeholder_frames, get_condition_id(name, metadata)) for name in condition_names]
    model = restore_baseline_model(WaveNet, metadata, weights, init_prediction_device(config))
    paths = _synthesize_files(model, segments, output_directory, config.temperature, config.seed)
    predictions = [{"input": name, "output": str(path)} for name, path in zip(input_names, paths, strict=True)]
    return {"predictions": predictions}
