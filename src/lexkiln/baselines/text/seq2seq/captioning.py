"""`baseline caption`: the attention decoder of `seq2seq` over the feature map of a frozen CNN (Xu et al., 2015)."""

import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from lexkiln import storage
from lexkiln.baselines.artifacts import PredictionRows, load_baseline_model, require_extra, score_baseline_splits
from lexkiln.baselines.batching import LengthBucketedTask
from lexkiln.baselines.config import NeuralPredictConfig
from lexkiln.baselines.text.config import BEAM_DESCRIPTION, BeamSearchConfig, CaptioningConfig, RnnDecoderConfig
from lexkiln.baselines.text.corpus import WordSequence
from lexkiln.baselines.text.seq2seq.base import build_seq2seq_batch, compute_bleu_and_chrf
from lexkiln.baselines.text.seq2seq.coco import CaptionedImage, read_coco_splits
from lexkiln.baselines.text.seq2seq.image_encoder import CnnMetadata, FrozenCnnEncoder
from lexkiln.baselines.text.seq2seq.rnn import AttentionRnnDecoder
from lexkiln.baselines.text.seq2seq.translation_vocabulary import TranslationVocabulary
from lexkiln.baselines.training import BaselineJob, init_prediction_device, restore_baseline_model
from lexkiln.config import FrozenModel, build_config
from lexkiln.data.images.codec import find_image_files
from lexkiln.data.labeled.overlap import remove_overlap
from lexkiln.data.sampling import sample_evenly
from lexkiln.distributed.mesh import Mesh, ParallelGroup
from lexkiln.distributed.tensor_parallel_layers import ReplicatedLinear
from lexkiln.training.run_directory import RunDirectory
from lexkiln.training.task import Batch

_MAX_SCORED_TRAIN_IMAGES = 100


class CaptioningMetadata(FrozenModel):
    """What is stored with the weights of a `CaptioningModel`."""

    model: RnnDecoderConfig
    target: TranslationVocabulary
    cnn: CnnMetadata
    features: int  # The number of channels of the CNN's feature map.
    longest: int  # The maximum number of words in a generated caption.


class _PredictConfig(NeuralPredictConfig):
    beam: BeamSearchConfig = Field(default_factory=BeamSearchConfig, description=BEAM_DESCRIPTION)


class _CaptionExample(NamedTuple):
    image_path: Path
    caption_ids: list[int]


class CaptioningModel(AttentionRnnDecoder):
    """An attention decoder whose `source` is a batch of feature maps [batch_size, position_count, channel_count]."""

    def __init__(self, metadata: CaptioningMetadata, tp_group: ParallelGroup, dtype: torch.dtype) -> None:
        super().__init__(metadata, metadata.model.hidden, tp_group, dtype)
        self.projection = ReplicatedLinear(metadata.features, metadata.model.hidden, tp_group, metadata.features**-0.5)

    def encode(self, source: Tensor, attention_mask: Tensor) -> tuple[Tensor, Tensor]:
        """Return the projected features of `source`, and their mean over the positions."""
        memory = self.projection(source.to(self.compute_dtype))
        # The magnitude of the features differs between CNNs by a factor of up to 100.
        memory = F.layer_norm(memory, memory.shape[-1:])
        return memory, memory.mean(1)

    def generate_captions(
        self, cnn: FrozenCnnEncoder, image_paths: Sequence[Path], beam_config: BeamSearchConfig
    ) -> tuple[PredictionRows, list[WordSequence]]:
        """Return a prediction row for each of `image_paths`, and the words of its caption."""
        hypotheses = []
        for feature_maps in cnn.iter_feature_maps(image_paths, self.device):
            max_lengths = torch.full((len(feature_maps),), self.metadata.longest)
            hypotheses += self.generate(feature_maps, _build_full_mask(feature_maps), max_lengths, beam_config)
        vocabulary = self.metadata.target
        captions = [vocabulary.convert_ids_to_words(hypothesis.token_ids) for hypothesis in hypotheses]
        rows = [
            {"input": str(path), "output": vocabulary.join_words(words), "log_probability": hypothesis.log_probability}
            for path, words, hypothesis in zip(image_paths, captions, hypotheses, strict=True)
        ]
        return rows, captions


def _build_full_mask(feature_maps: Tensor) -> Tensor:
    """Return the attention mask of `feature_maps`, which have no padding."""
    return torch.ones(feature_maps.shape[:2], dtype=torch.bool)


class CaptioningTask(LengthBucketedTask[_CaptionExample]):
    """Training on cached CNN features.

    The CNN is frozen, so each image is encoded once. The cache is an unlinked temporary file in the run directory.
    """

    def __init__(
        self,
        train_examples: list[_CaptionExample],
        dev_examples: list[_CaptionExample],
        cnn: FrozenCnnEncoder,
        config: CaptioningConfig,
        run: RunDirectory,
    ) -> None:
        dev_examples = sample_evenly(dev_examples, config.train.val_examples)
        super().__init__(
            train_examples, dev_examples, lambda example: len(example.caption_ids), self._collate_examples, config.train
        )
        image_paths = dict.fromkeys(example.image_path for example in train_examples + dev_examples)
        self._cache_indices = {path: index for index, path in enumerate(image_paths)}
        self._cnn = cnn
        self._cache_directory = run.directory

    def setup(self, mesh: Mesh) -> None:
        """Encode all images, and memory-map their fp16 feature maps."""
        with tempfile.TemporaryFile(dir=self._cache_directory) as file:
            for feature_maps in self._cnn.iter_feature_maps(list(self._cache_indices), mesh.device):
                file.write(feature_maps.half().cpu().numpy().tobytes())
            shape = (len(self._cache_indices), *self._cnn.feature_shape)
            self._feature_cache = np.memmap(file, np.float16, "r", shape=shape)

    def _collate_examples(self, examples: list[_CaptionExample]) -> Batch:
        cache_indices = [self._cache_indices[example.image_path] for example in examples]
        feature_maps = torch.tensor(self._feature_cache[cache_indices])
        targets = [example.caption_ids for example in examples]
        return build_seq2seq_batch(feature_maps, _build_full_mask(feature_maps), targets)


def _encode_captions(images: Sequence[CaptionedImage], vocabulary: TranslationVocabulary) -> list[_CaptionExample]:
    return [
        _CaptionExample(image.path, vocabulary.encode_target(caption)) for image in images for caption in image.captions
    ]


def plan(data: str | Path, run: RunDirectory, config: CaptioningConfig) -> BaselineJob[CaptioningModel]:
    """Return the job that trains a decoder on the COCO captions in `data`."""
    require_extra("caption", "sacrebleu")
    drop_counts = Counter[str]()
    splits = read_coco_splits(data, config, run.directory, drop_counts)
    checksums = {image.path: storage.compute_file_checksum(image.path) for split in splits.values() for image in split}
    overlap = remove_overlap(
        splits, config, drop_counts, lambda image: checksums[image.path], keep_overlap=run.keeps_overlap
    )
    train_captions = [caption for image in splits["train"] for caption in image.captions]
    vocabulary = TranslationVocabulary.from_texts(train_captions, config.words, config.vocabulary)
    train_examples = _encode_captions(splits["train"], vocabulary)
    dev_examples = _encode_captions(splits["dev"], vocabulary)
    cnn = FrozenCnnEncoder.from_pretrained(config.encoder)
    metadata = CaptioningMetadata(
        model=config.model,
        target=vocabulary,
        cnn=cnn.metadata,
        features=cnn.feature_shape[1],
        longest=min(max(len(example.caption_ids) for example in train_examples), config.train.seq_len),
    )

    def score_model(model: CaptioningModel) -> dict[str, Any]:
        def score_split(images: list[CaptionedImage]) -> tuple[dict[str, Any], PredictionRows]:
            rows, captions = model.generate_captions(cnn, [image.path for image in images], config.beam)
            references = [list(map(vocabulary.words.tokenize, image.captions)) for image in images]
            rows = [row | {"true": image.captions} for row, image in zip(rows, images, strict=True)]
            return compute_bleu_and_chrf(captions, references), rows

        result = score_baseline_splits(run, splits, score_split)
        train_result, _ = score_split(sample_evenly(splits["train"], _MAX_SCORED_TRAIN_IMAGES))
        return result | {"train": train_result, "dropped": dict(+drop_counts)}

    contents = {name: [(checksums[image.path], image.captions) for image in split] for name, split in splits.items()}
    return BaselineJob(
        config=config.resolve_train_steps(len(train_examples)),
        splits=splits,
        fingerprint=storage.compute_fingerprint([contents, vocabulary.vocabulary]),
        model_class=CaptioningModel,
        metadata=metadata,
        task=CaptioningTask(train_examples, dev_examples, cnn, config, run),
        score_fn=score_model,
        frozen_weights=cnn.frozen_weights,
        overlap=overlap,
    )


@torch.no_grad()
def predict(run: RunDirectory, inputs: Sequence[str | Path], overrides: Sequence[str]) -> dict[str, Any]:
    """Generate a caption for each image in `inputs`."""
    config = build_config(_PredictConfig, overrides, run.read_settings("beam."))
    stored_metadata, weights = load_baseline_model(run)
    image_paths = find_image_files(inputs)
    metadata = CaptioningMetadata(**stored_metadata)
    model = restore_baseline_model(CaptioningModel, metadata, weights, init_prediction_device(config))
    rows, _ = model.generate_captions(FrozenCnnEncoder(metadata.cnn, weights), image_paths, config.beam)
    return {"predictions": rows}
