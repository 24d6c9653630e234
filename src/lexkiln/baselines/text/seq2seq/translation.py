"""`baseline seq2seq` and `baseline transformer`: machine translation, trained on sentence pairs."""

import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from lexkiln import storage
from lexkiln.baselines import plots
from lexkiln.baselines.artifacts import (
    PredictionRows,
    load_baseline_model,
    require_empty_prediction_directory,
    require_extra,
    score_baseline_splits,
)
from lexkiln.baselines.batching import LengthBucketedTask, map_in_batches, pad_sequences
from lexkiln.baselines.config import NeuralPredictConfig
from lexkiln.baselines.text.config import (
    BEAM_DESCRIPTION,
    BeamSearchConfig,
    RnnTranslationConfig,
    TransformerTranslationConfig,
)
from lexkiln.baselines.text.corpus import BOS_ID, EOS_ID, SPECIAL_TOKENS, WordSequence, read_input_lines
from lexkiln.baselines.text.seq2seq.base import Seq2SeqModel, build_seq2seq_batch, compute_bleu_and_chrf
from lexkiln.baselines.text.seq2seq.beam_search import Hypothesis
from lexkiln.baselines.text.seq2seq.parallel_corpus import TranslationPair, normalize_source_text, read_parallel_corpus
from lexkiln.baselines.text.seq2seq.rnn import RnnSeq2Seq, RnnSeq2SeqMetadata
from lexkiln.baselines.text.seq2seq.transformer import Seq2SeqTransformer, Seq2SeqTransformerMetadata
from lexkiln.baselines.text.seq2seq.translation_vocabulary import TranslationVocabulary
from lexkiln.baselines.training import BaselineJob, init_prediction_device, restore_baseline_model
from lexkiln.config import build_config
from lexkiln.data.labeled.overlap import remove_overlap
from lexkiln.data.readers.config import CorpusReadConfig
from lexkiln.errors import UserError
from lexkiln.training.run_directory import RunDirectory
from lexkiln.training.task import Batch

log = logging.getLogger(__name__)

_MODEL_AND_METADATA_CLASSES: dict[str, tuple[Any, Any]] = {
    "seq2seq": (RnnSeq2Seq, RnnSeq2SeqMetadata),
    "transformer": (Seq2SeqTransformer, Seq2SeqTransformerMetadata),
}
_DEV_HEATMAP_COUNT = 3
_MAX_SOURCE_WORDS = 1000
# A translation has at most _MAX_LENGTH_RATIO * source_length + _MAX_LENGTH_MARGIN words.
_MAX_LENGTH_RATIO = 3
_MAX_LENGTH_MARGIN = 10
_SORT_KEY_STRIDE = 1024


class _PredictConfig(CorpusReadConfig, NeuralPredictConfig):
    beam: BeamSearchConfig = Field(default_factory=BeamSearchConfig, description=BEAM_DESCRIPTION)
    heat_maps: str | None = Field(
        None, description="A new or empty directory in which to save a heat map of each sentence's attention."
    )


class _EncodedPair(NamedTuple):
    source_ids: list[int]
    target_ids: list[int]


def plan(
    data: str | Path, run: RunDirectory, config: RnnTranslationConfig | TransformerTranslationConfig
) -> BaselineJob[Seq2SeqModel]:
    """Return the job that trains the model `config.baseline` on the parallel corpus in `data`."""
    require_extra(config.baseline, "sacrebleu", *plots.REQUIRED_MODULES)
    drop_counts = Counter[str]()
    splits = read_parallel_corpus(data, config, run.directory, drop_counts)
    overlap = remove_overlap(splits, config, drop_counts, normalize_source_text, keep_overlap=run.keeps_overlap)
    source_texts, target_texts = zip(*splits["train"], strict=True)
    source_vocabulary = TranslationVocabulary.from_texts(source_texts, config.words, config.vocabulary)
    target_vocabulary = TranslationVocabulary.from_texts(target_texts, config.words, config.vocabulary)

    train_examples = _encode_pairs(splits["train"], source_vocabulary, target_vocabulary, config.train.seq_len)
    if not train_examples:
        raise UserError(f"every pair in {data} is longer than train.seq_len={config.train.seq_len} words; increase it")
    drop_counts["too_long"] = len(splits["train"]) - len(train_examples)
    for reason, count in (+drop_counts).items():
        log.warning(f"dropped {count:,} pair(s) as {reason}")
    for name in splits.keys() - {"train"}:
        _validate_source_lengths([source_vocabulary.tokenize(source) for source, _ in splits[name]])
    dev_examples = _encode_pairs(splits["dev"], source_vocabulary, target_vocabulary, config.train.seq_len)

    def collate_pairs(pairs: list[_EncodedPair]) -> Batch:
        # Sequence parallelism divides the tokens evenly among the tensor-parallel ranks.
        tp_size = config.parallel.tensor
        source, attention_mask = pad_sequences([[*pair.source_ids, EOS_ID] for pair in pairs], tp_size)
        return build_seq2seq_batch(source, attention_mask, [pair.target_ids for pair in pairs], tp_size)

    def score_model(model: Seq2SeqModel) -> dict[str, Any]:
        def score_split(pairs: list[TranslationPair]) -> tuple[dict[str, Any], PredictionRows]:
            heatmap_directory = run.directory / "attention" if pairs is splits["dev"] else None
            return _score_pairs(model, pairs, config.beam, heatmap_directory)

        return score_baseline_splits(run, splits, score_split) | {"dropped": dict(+drop_counts)}

    model_class, metadata_class = _MODEL_AND_METADATA_CLASSES[config.baseline]
    return BaselineJob(
        config=config.resolve_train_steps(len(train_examples)),
        splits=splits,
        fingerprint=storage.compute_fingerprint([splits, source_vocabulary.vocabulary, target_vocabulary.vocabulary]),
        model_class=model_class,
        metadata=metadata_class(model=config.model, source=source_vocabulary, target=target_vocabulary),
        task=LengthBucketedTask(train_examples, dev_examples, _compute_sort_key, collate_pairs, config.train),
        score_fn=score_model,
        overlap=overlap,
    )


def _encode_pairs(
    pairs: Sequence[TranslationPair],
    source_vocabulary: TranslationVocabulary,
    target_vocabulary: TranslationVocabulary,
    max_length: int,
) -> list[_EncodedPair]:
    """Return the word ids of the `pairs` in which neither side has more than `max_length` words."""
    encoded_pairs = (
        _EncodedPair(source_vocabulary.encode_source(source), target_vocabulary.encode_target(target))
        for source, target in pairs
    )
    return [pair for pair in encoded_pairs if max(map(len, pair)) <= max_length]


def _compute_sort_key(pair: _EncodedPair) -> int:
    """Order pairs by target length in buckets of two, and then by source length, because target padding costs more."""
    return len(pair.target_ids) // 2 * _SORT_KEY_STRIDE + len(pair.source_ids)


def _has_attention(model: Seq2SeqModel) -> bool:
    return getattr(model.metadata.model, "attention", "") != "none"


def _validate_source_lengths(sentences: Sequence[WordSequence]) -> None:
    for words in sentences:
        if len(words) > _MAX_SOURCE_WORDS:
            raise UserError(
                f"the source text {' '.join(words[:8])!r}... has more than {_MAX_SOURCE_WORDS:,} words; "
                "put each sentence on a separate line"
            )


def _score_pairs(
    model: Seq2SeqModel, pairs: Sequence[TranslationPair], beam_config: BeamSearchConfig, heatmap_directory: Path | None
) -> tuple[dict[str, Any], PredictionRows]:
    """Return BLEU and chrF on `pairs`, and a row per pair. The first few are plotted in `heatmap_directory`, if set."""
    texts = [source for source, _ in pairs]
    rows, translations = _translate_texts(model, texts, beam_config)
    if heatmap_directory and _has_attention(model):
        _plot_heatmaps(model, texts[:_DEV_HEATMAP_COUNT], translations[:_DEV_HEATMAP_COUNT], heatmap_directory)
    references = [[model.metadata.target.words.tokenize(target)] for _, target in pairs]
    rows = [row | {"true": target} for row, (_, target) in zip(rows, pairs, strict=True)]
    return compute_bleu_and_chrf(translations, references), rows


def _pad_source_sentences(
    sentences: Sequence[WordSequence], vocabulary: TranslationVocabulary
) -> tuple[Tensor, Tensor]:
    """Return the padded ids of `sentences`, each followed by EOS, and their attention mask."""
    return pad_sequences([[*vocabulary.vocabulary_index.convert_words_to_ids(words), EOS_ID] for words in sentences])


def _translate_texts(
    model: Seq2SeqModel, texts: Sequence[str], beam_config: BeamSearchConfig
) -> tuple[PredictionRows, list[WordSequence]]:
    """Return a prediction row for each of `texts`, and the words of its translation."""
    source_vocabulary = model.metadata.source
    target_vocabulary = model.metadata.target

    def translate_batch(batch: list[WordSequence]) -> list[Hypothesis]:
        source, attention_mask = _pad_source_sentences(batch, source_vocabulary)
        max_lengths = _MAX_LENGTH_RATIO * attention_mask.sum(1) + _MAX_LENGTH_MARGIN
        return model.generate(source, attention_mask, max_lengths, beam_config)

    sentences = [source_vocabulary.tokenize(text) for text in texts]
    _validate_source_lengths(sentences)
    hypotheses = map_in_batches(sentences, len, translate_batch, model.device)
    rows = []
    translations = []
    for text, source_words, hypothesis in zip(texts, sentences, hypotheses, strict=True):
        target_words = target_vocabulary.convert_ids_to_words(hypothesis.token_ids)
        row = {
            "input": text,
            "output": target_vocabulary.join_words(target_words),
            "log_probability": hypothesis.log_probability,
        }
        if unknown_words := [word for word in source_words if word not in source_vocabulary.vocabulary_index]:
            row["unknown_words"] = unknown_words
        rows.append(row)
        translations.append(target_words)
    return rows, translations


def _plot_heatmaps(
    model: Seq2SeqModel, texts: Sequence[str], translations: Sequence[WordSequence], output_directory: Path
) -> None:
    """Save the attention of each translation over its source text as 1.png, 2.png, ... in `output_directory`."""
    eos_token = SPECIAL_TOKENS[EOS_ID]
    for number, (text, target_words) in enumerate(zip(texts, translations, strict=True), 1):
        source_words = model.metadata.source.tokenize(text)
        source, attention_mask = _pad_source_sentences([source_words], model.metadata.source)
        target_ids = model.metadata.target.vocabulary_index.convert_words_to_ids(target_words)
        inputs = {
            "source": source,
            "attention_mask": attention_mask,
            "decoder_input_ids": torch.tensor([[BOS_ID, *target_ids]]),
        }
        weights = model.compute_cross_attention_weights(**model.move_inputs_to_device(inputs))[0].cpu().numpy()
        plots.plot_attention_heatmap(
            output_directory / f"{number}.png", weights, [*target_words, eos_token], [*source_words, eos_token]
        )


@torch.no_grad()
def predict(run: RunDirectory, inputs: Sequence[str | Path], overrides: Sequence[str]) -> dict[str, Any]:
    """Translate each line of `inputs`, and plot its attention if `heat_maps` is set."""
    config = build_config(_PredictConfig, overrides, run.read_settings("beam."))
    metadata, weights = load_baseline_model(run)
    texts = read_input_lines(inputs, config)
    model_class, metadata_class = _MODEL_AND_METADATA_CLASSES[run.baseline_name or ""]
    model = restore_baseline_model(model_class, metadata_class(**metadata), weights, init_prediction_device(config))
    heatmap_directory = None
    if config.heat_maps:
        if not _has_attention(model):
            raise UserError(f"{run.directory} was trained with model.attention=none; remove the heat_maps setting")
        heatmap_directory = require_empty_prediction_directory("heat_maps", config.heat_maps)
    rows, translations = _translate_texts(model, texts, config.beam)
    if heatmap_directory:
        _plot_heatmaps(model, texts, translations, heatmap_directory)
    return {"predictions": rows}
