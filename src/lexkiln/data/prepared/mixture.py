"""A weighted mixture of prepared datasets, and the assignment of training samples to them."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lexkiln import storage
from lexkiln.data.io.remote import is_store_address
from lexkiln.data.prepared.dataset import PreparedDataset, is_prepared_dataset
from lexkiln.errors import UserError

MixtureSources = str | Path | Sequence[str | Path] | Mapping[Any, float]
# Fractions are integers over this denominator, so that rounding can neither skip nor repeat a sample.
_DENOMINATOR = 1 << 22


class DatasetMixture:
    """The datasets in `sources`, each `DIRECTORY` or `DIRECTORY=WEIGHT`. The default weight is the token count.

    The datasets in `validation_sources` are not trained on. Any that is also in `sources` is left out.
    """

    def __init__(self, sources: MixtureSources, validation_sources: MixtureSources = ()) -> None:
        parsed_sources = [_parse_source(source) for source in normalize_mixture_sources(sources)]
        if not parsed_sources:
            raise UserError("--data is required")
        self.datasets = [PreparedDataset(directory) for directory, _ in parsed_sources]
        self.first_dataset = self.datasets[0]
        directories = [dataset.directory.resolve() for dataset in self.datasets]
        self.absolute_sources = [
            str(directory) if weight is None else f"{directory}={weight}"
            for directory, (_, weight) in zip(directories, parsed_sources, strict=True)
        ]
        validation_datasets = map(PreparedDataset, normalize_mixture_sources(validation_sources))
        self.validation_only_datasets = [
            dataset
            for directory, dataset in {dataset.directory.resolve(): dataset for dataset in validation_datasets}.items()
            if directory not in directories
        ]
        for dataset in [*self.datasets[1:], *self.validation_only_datasets]:
            self._require_same_tokenizer(dataset)
        if len(set(directories)) < len(directories):
            raise UserError("a directory is given twice in --data; give it once, with a larger weight")
        if len({weight is None for _, weight in parsed_sources}) > 1:
            raise UserError("give a weight for every --data, as in DIRECTORY=3, or for none")
        weights = [
            weight or dataset.open_split("train").element_count
            for (_, weight), dataset in zip(parsed_sources, self.datasets, strict=True)
        ]
        self.weights = [weight / sum(weights) for weight in weights]
        # Each dataset's fraction of the samples that the datasets before it have not taken.
        self.numerators = [
            min(max(round(_DENOMINATOR * weight / sum(weights[index:])), 1), _DENOMINATOR - 1)
            for index, weight in enumerate(weights[:-1])
        ]
        self.numerators.append(_DENOMINATOR)

    def _require_same_tokenizer(self, dataset: PreparedDataset) -> None:
        """Raise UserError unless `dataset` can be used in one run with the first dataset."""
        first = self.first_dataset
        for image_dataset in (candidate for candidate in (first, dataset) if candidate.manifest.kind != "text"):
            raise UserError(
                f"{image_dataset.directory} contains images, but only text datasets can be mixed; "
                "prepare all images in one command"
            )
        if (
            dataset.manifest.tokenizer != first.manifest.tokenizer
            or dataset.tokenizer.eod_token_id != first.tokenizer.eod_token_id
        ):
            raise UserError(
                f"{dataset.directory} and {first.directory} were prepared with different tokenizers; "
                "prepare both with the same --tokenizer"
            )

    @property
    def validation_names(self) -> list[str]:
        """The shortest path suffixes that distinguish the datasets, validation-only ones last, for metric names."""
        datasets = self.datasets + self.validation_only_datasets
        return storage.get_shortest_unique_names([dataset.directory.resolve() for dataset in datasets])

    @property
    def names(self) -> list[str]:
        return self.validation_names[: len(self.datasets)]

    @property
    def description(self) -> list[dict[str, Any]]:
        """The name, normalized weight and counts of each dataset, for a run's record."""
        manifests = [dataset.manifest for dataset in self.datasets]
        return [
            {"name": name, "share": weight, "documents": manifest.documents_out, "dropped": manifest.dropped}
            | ({"tokens": manifest.tokens} if manifest.kind == "text" else {})
            for name, weight, manifest in zip(self.names, self.weights, manifests, strict=True)
        ]

    @property
    def fingerprint(self) -> str:
        fingerprints = [dataset.fingerprint for dataset in self.datasets]
        if len(fingerprints) == 1:
            return fingerprints[0]
        return storage.compute_fingerprint([fingerprints, self.numerators])

    def assign_samples(self, sample_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the dataset index of each of `sample_indices`, and its index among that dataset's samples."""
        counts_before = count_samples_per_dataset(self.numerators, sample_indices)
        dataset_indices = (count_samples_per_dataset(self.numerators, sample_indices + 1) - counts_before).argmax(0)
        return dataset_indices, counts_before[dataset_indices, np.arange(len(sample_indices))]


def count_samples_per_dataset(numerators: Sequence[int], sample_indices: np.ndarray) -> np.ndarray:
    """Return how many samples before each of `sample_indices` belong to each dataset of a mixture with `numerators`.

    The result has shape [dataset_count, len(sample_indices)]. Each dataset takes an evenly spaced fraction of the
    samples that the datasets before it have not taken, so every batch has the same proportions.
    """
    counts = []
    remaining_counts = sample_indices
    for numerator in numerators:
        counts.append(remaining_counts * numerator // _DENOMINATOR)
        remaining_counts = remaining_counts - counts[-1]
    return np.array(counts)


def normalize_mixture_sources(sources: MixtureSources) -> list[str | Path]:
    """Return `sources` as the values of repeated `--data` flags. A mapping gives each directory's weight."""
    if isinstance(sources, Mapping):
        return [f"{directory}={weight}" for directory, weight in sources.items()]
    return [sources] if isinstance(sources, str | Path) else list(sources)


def _parse_source(source: str | Path) -> tuple[str | Path, float | None]:
    """Return the directory and the weight in `source`. An existing path has no weight, even if it contains `=`."""
    directory, separator, raw_weight = str(source).rpartition("=")
    if is_store_address(source):
        has_weight = is_prepared_dataset(directory) and not is_prepared_dataset(source)
    else:
        has_weight = not Path(source).expanduser().exists() and Path(directory).expanduser().is_dir()
    if not separator or not has_weight:
        return source, None
    try:
        weight = float(raw_weight.strip().removesuffix("%"))
    except ValueError:
        weight = math.nan
    if not 0 < weight < math.inf:
        raise UserError(f"--data {source}: the weight must be a number above 0, got {raw_weight!r}")
    return directory, weight
