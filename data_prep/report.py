"""Writes report.json, which says what each stage dropped and why, and enforces `max_drop_fraction`."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lexkiln import storage
from lexkiln.data.prepared.dataset import SHARDS_SUBDIRECTORY, SPLIT_NAMES, DatasetManifest
from lexkiln.data.prepared.shards import ShardedArray
from lexkiln.data_prep.directory import REPORT_FILE
from lexkiln.data_prep.drop_log import iter_dropped_documents
from lexkiln.data_prep.executor import WorkUnitResult, sum_result_counters
from lexkiln.data_prep.splitting import load_cuts
from lexkiln.errors import UserError

_SAMPLES_PER_REASON = 3
_SAMPLE_CHARACTERS = 300
_MAX_REASONS_IN_ERROR = 3
_HISTOGRAM_BINS = 64  # Bin n counts the documents whose token count has n bits.
_EMPTY_REASON = "empty"  # Empty documents are counted, but have no samples and are exempt from `max_drop_fraction`.


def _iter_stage_counts(
    stages: Sequence[str], results: Sequence[WorkUnitResult]
) -> Iterator[tuple[str, int, Counter[str]]]:
    """Yield each stage's name, the number of documents that reached it, and its drop counts by reason.

    A reason begins with the name of its stage. All other reasons belong to the first stage, "read".
    """
    drop_counts = sum_result_counters(results, "dropped")
    input_count = drop_counts.total() + sum(result.documents for result in results)
    counts_by_stage: dict[str, Counter[str]] = {stage: Counter() for stage in ("read", *stages)}
    for reason, count in drop_counts.items():
        prefix = reason.partition("_")[0]
        counts_by_stage[prefix if prefix in stages else "read"][reason] = count
    for stage, stage_drop_counts in counts_by_stage.items():
        yield stage, input_count, stage_drop_counts
        input_count -= stage_drop_counts.total()


def validate_drop_fractions(stages: Sequence[str], results: Sequence[WorkUnitResult], max_drop_fraction: float) -> None:
    """Raise UserError if a stage dropped more than `max_drop_fraction` of the non-empty documents that reached it."""
    for stage, input_count, drop_counts in _iter_stage_counts(stages, results):
        input_count -= drop_counts[_EMPTY_REASON]
        drop_counts = Counter({reason: count for reason, count in drop_counts.items() if reason != _EMPTY_REASON})
        if drop_counts.total() > max_drop_fraction * input_count:
            reasons = ", ".join(
                f"{reason} {count:,}" for reason, count in drop_counts.most_common(_MAX_REASONS_IN_ERROR)
            )
            raise UserError(
                f"the {stage} stage would drop {drop_counts.total():,} of {input_count:,} documents ({reasons}), more "
                f"than max_drop_fraction={max_drop_fraction}. If that is intended, repeat the command with "
                "max_drop_fraction=1; otherwise, change the stage's settings and use a different --out"
            )


def write_prepare_report(
    output_directory: Path, stages: Sequence[str], results: Sequence[WorkUnitResult], manifest: DatasetManifest
) -> None:
    dropped_bytes = sum_result_counters(results, "dropped_bytes")
    samples = _collect_samples(output_directory, results)
    report = {
        "stages": {
            stage: {
                "documents_in": input_count,
                "dropped": {
                    reason: {"documents": count, "bytes": dropped_bytes[reason], "samples": samples.get(reason, [])}
                    for reason, count in sorted(drop_counts.items())
                },
            }
            for stage, input_count, drop_counts in _iter_stage_counts(stages, results)
        },
        "edits": dict(sorted(sum_result_counters(results, "edits").items())),
        "bytes_per_token": manifest.text_bytes / manifest.tokens,
        **_compute_length_statistics(output_directory, manifest),
    }
    storage.write_versioned(output_directory / REPORT_FILE, "data", report)


def _collect_samples(output_directory: Path, results: Sequence[WorkUnitResult]) -> dict[str, list[dict[str, str]]]:
    """Return the first dropped documents for each reason. Only the logs of the units that contain them are read."""
    cumulative_counts = Counter({_EMPTY_REASON: _SAMPLES_PER_REASON})
    unit_indices = []
    for unit_index, result in enumerate(results):
        if any(cumulative_counts[reason] < _SAMPLES_PER_REASON for reason in result.dropped):
            unit_indices.append(unit_index)
        cumulative_counts.update(result.dropped)
    samples: dict[str, list[dict[str, str]]] = {}
    for row in iter_dropped_documents(output_directory, unit_indices):
        reason_samples = samples.setdefault(row.pop("reason"), [])
        if len(reason_samples) < _SAMPLES_PER_REASON:
            reason_samples.append(row | {"excerpt": row["excerpt"][:_SAMPLE_CHARACTERS]})
    return samples


def _iter_document_lengths(output_directory: Path, manifest: DatasetManifest) -> Iterator[np.ndarray]:
    """Yield arrays of token counts without separators. A document that was cut appears once, with its full length."""
    cuts = load_cuts(output_directory, manifest)
    cut_lengths = np.zeros(len(cuts), np.int64)
    for split, record_indices in zip(SPLIT_NAMES, (list(cuts), list(cuts.values())), strict=True):
        indices = np.array(record_indices, np.int64)
        records = ShardedArray(output_directory / SHARDS_SUBDIRECTORY, manifest.splits[split], manifest.dtype)
        for lengths in records.iter_record_lengths():
            is_in_shard = (indices >= 0) & (indices < len(lengths))
            cut_lengths[is_in_shard] += lengths[indices[is_in_shard]] - 1
            yield np.delete(lengths, indices[is_in_shard]) - 1
            indices -= len(lengths)
    yield cut_lengths


def _compute_length_statistics(output_directory: Path, manifest: DatasetManifest) -> dict[str, Any]:
    """Return the minimum, the mean and the maximum of the documents' token counts, and their histogram."""
    histogram = np.zeros(_HISTOGRAM_BINS, np.int64)
    extremes = []
    for lengths in filter(len, _iter_document_lengths(output_directory, manifest)):
        histogram += np.bincount(np.frexp(lengths)[1], minlength=_HISTOGRAM_BINS)
        extremes += [int(lengths.min()), int(lengths.max())]
    mean = manifest.tokens / manifest.documents_out
    return {
        "document_tokens": {"shortest": min(extremes), "mean": mean, "longest": max(extremes)},
        "documents_by_tokens": {f"under {1 << bits}": count for bits, count in enumerate(histogram.tolist()) if count},
    }
