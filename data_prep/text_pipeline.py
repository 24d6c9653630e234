"""Turns text into token shards. `prepare_text` is the entry point, and `_TextPipeline.run` has the passes in order.

1. Read and clean the documents, and optionally deduplicate them (cleaning/, dedup.py).
2. Tokenize them into work/, with a sketch of each document (token_writer.py).
3. Plan the validation split from the sketches (holdout.py).
4. Write the train and validation shards (splitting.py), and then the report and the manifest.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from lexkiln import storage
from lexkiln.data.io.files import get_compression_suffix
from lexkiln.data.prepared import megatron
from lexkiln.data.prepared.dataset import MANIFEST_FILE, SHARDS_SUBDIRECTORY, DatasetManifest
from lexkiln.data.prepared.shards import Shard
from lexkiln.data.readers.config import CorpusReadConfig
from lexkiln.data.readers.documents import read_documents, resolve_file_format
from lexkiln.data.sampling import compute_evenly_spaced_indices
from lexkiln.data.tokenization.tokenizer import Tokenizer
from lexkiln.data.tokenization.tokenizer_files import TOKENIZER_FILES
from lexkiln.data_prep import dedup, directory, drop_log, executor, report, splitting
from lexkiln.data_prep.batch_tokenizer import can_use_fast_path
from lexkiln.data_prep.cleaning.language import detect_language, validate_language_codes
from lexkiln.data_prep.cleaning.pipeline import CleaningPipeline
from lexkiln.data_prep.config import TextPrepareConfig
from lexkiln.data_prep.directory import STAGED_PREFIX, WORK_SUBDIRECTORY
from lexkiln.data_prep.executor import WORK_VERSION, MapFunction, WorkUnitResult
from lexkiln.data_prep.holdout import HoldoutPlan
from lexkiln.data_prep.snapshots import InputSnapshot
from lexkiln.data_prep.token_writer import MegatronTokenSource, TextTokenSource, TokenSource, TokenWriter
from lexkiln.data_prep.work_units import WorkUnit, estimate_text_bytes, plan_work_units
from lexkiln.errors import UserError

# Rough rates in bytes per second on one CPU, which only decide whether to start Ray.
_FAST_TOKENIZER_RATE = 100e6
_REFERENCE_TOKENIZER_RATE = 1.5e6
_STAGE_RATE = 30e6
_READER_RATES = {"warc": 30e6, "mediawiki": 2.5e6}
_DECOMPRESSION_RATES = {"": np.inf, ".zst": 800e6, ".zstd": 800e6, ".gz": 250e6, ".xz": 80e6, ".bz2": 25e6}
_GIL_BOUND_FRACTION = 0.5  # Threads already run the rest of decompression and of the reference tokenizer in parallel.
_SAMPLED_RANGE_COUNT = 8
_SAMPLED_DOCUMENTS_PER_RANGE = 8
_SAMPLED_BYTES_PER_DOCUMENT = 2048


def prepare_text(
    files: Sequence[Path],
    output_directory: Path,
    tokenizer: Tokenizer,
    config: TextPrepareConfig,
    ray_address: str | None = None,
) -> DatasetManifest:
    """Tokenize `files` into `output_directory`, redoing only the work units that are unfinished or damaged."""
    return _TextPipeline(files, output_directory, tokenizer, config).run(ray_address)


class _TextPipeline:
    """One run of `prepare`. The constructor validates the input and plans the work units, and writes nothing."""

    def __init__(
        self, files: Sequence[Path], output_directory: Path, tokenizer: Tokenizer, config: TextPrepareConfig
    ) -> None:
        self._output_directory = output_directory
        self._tokenizer = tokenizer
        self._config = config
        megatron_paths = [
            path.with_suffix(suffix)
            for path in megatron.find_megatron_bin_files(files)
            for suffix in megatron.MEGATRON_SUFFIXES
        ]
        self._snapshot = InputSnapshot([*files, *megatron_paths])
        self._cleaner = CleaningPipeline(config)
        self._stages = [*self._cleaner.stages, "duplicate"] if config.is_dedup_enabled else list(self._cleaner.stages)
        self._megatron_files = _find_megatron_inputs(files, self._stages) if config.format == "auto" else []
        self._input_files = self._megatron_files or files
        self._units = plan_work_units(self._input_files, config)
        self._use_fast_path = False
        self._serial_seconds = 0.0
        if not self._megatron_files:
            sample = _sample_documents(self._units, config)
            _require_tokenizer_coverage(tokenizer, sample, config)
            self._use_fast_path = can_use_fast_path(tokenizer.document_tokenizer_json, sample)
            self._serial_seconds = _estimate_serial_seconds(self._units, self._stages, self._use_fast_path, config)
        self._dtype: Literal["<u2", "<u4"] = "<u2" if tokenizer.vocab_size <= 1 << 16 else "<u4"

    def run(self, ray_address: str | None) -> DatasetManifest:
        with directory.acquire_output_directory(
            self._output_directory,
            self._input_files,
            len(self._units),
            self._build_options(),
            directory.get_format_suffixes,
            _normalize_options,
        ):
            manifest = executor.read_finished_manifest(self._output_directory)
            serial_seconds = 0.0 if manifest else self._serial_seconds
            with executor.open_executor(self._config, len(self._units), serial_seconds, ray_address) as map_function:
                if manifest and _has_intact_shards(self._output_directory, manifest, map_function):
                    executor.require_unchanged_inputs(self._units, self._output_directory, map_function)
                    directory.remove_generated_files(self._output_directory, WORK_SUBDIRECTORY)
                    return manifest
                results = self._write_shards(map_function)
            return self._write_metadata(results)

    def _build_options(self) -> dict[str, Any]:
        """Return the settings and checksums that must be the same when the command is resumed."""
        index_paths = [path.with_suffix(".idx") for path in self._megatron_files]
        return (
            self._config.get_immutable_settings()
            | self._cleaner.checksums
            | {"tokenizer": self._tokenizer.fingerprint, "separator": self._tokenizer.eod_token_id}
            | {str(path): storage.compute_file_checksum(path) for path in index_paths}
        )

    def _write_shards(self, map_function: MapFunction) -> list[WorkUnitResult]:
        """Write the shards of every unit that has no reusable ones, and return the results of all units."""
        plan = splitting.load_holdout_plan(self._output_directory)
        plan_id = splitting.get_holdout_plan_id(plan) if plan else None
        reused_results = executor.load_reusable_results(self._units, self._output_directory, plan_id, map_function)
        # Earlier releases kept the BOS tokens of Megatron datasets, so those shards cannot be reproduced.
        strips_bos_tokens = self._megatron_files and self._tokenizer.bos_token_id != self._tokenizer.eod_token_id
        if plan is None and not strips_bos_tokens:
            plan = _restore_threshold_plan(self._output_directory, self._units, self._config.val_fraction)
        (self._output_directory / MANIFEST_FILE).unlink(missing_ok=True)

        pending_units = [unit for unit in self._units if reused_results[unit.index] is None]
        staged_results = self._write_staged_tokens(pending_units, map_function) if pending_units else []
        self._snapshot.require_unchanged()
        if plan is None:
            plan = self._plan_holdout(staged_results)
        new_results = iter(
            splitting.write_splits(pending_units, self._output_directory, plan, self._dtype, map_function)
        )
        return [result or next(new_results) for result in reused_results]

    def _write_staged_tokens(self, pending_units: list[WorkUnit], map_function: MapFunction) -> list[WorkUnitResult]:
        """Write the tokens and the sketches of `pending_units` to work/."""
        work_directory = self._output_directory / WORK_SUBDIRECTORY
        work_directory.mkdir(exist_ok=True)
        tokenizer = self._tokenizer
        source: TokenSource
        if self._megatron_files:
            source = MegatronTokenSource(tokenizer.bos_token_id, tokenizer.eod_token_id, tokenizer.token_byte_lengths)
        else:
            documents: dedup.DocumentSource = self._cleaner
            if self._config.is_dedup_enabled:
                deduplicated_units = self._find_duplicates(map_function)
                pending_units = [deduplicated_units[unit.index] for unit in pending_units]
                documents = dedup.DeduplicatedSource(work_directory.absolute())
            source = TextTokenSource(documents, tokenizer.document_tokenizer_json, self._use_fast_path)
        writer = TokenWriter(source, tokenizer.eod_token_id, self._dtype, self._config.clean.mask)
        return executor.run_work_units(writer, pending_units, work_directory, WORK_VERSION, map_function, STAGED_PREFIX)

    def _find_duplicates(self, map_function: MapFunction) -> list[WorkUnit]:
        """Clean all units, since any may contain an original, and return them with the tables of their duplicates."""
        results = dedup.write_dedup_inputs(
            self._cleaner, self._units, self._output_directory, self._config, map_function
        )
        report.validate_drop_fractions(self._stages, results, self._config.max_drop_fraction)
        return dedup.find_duplicates(self._units, results, self._output_directory, map_function)

    def _plan_holdout(self, staged_results: list[WorkUnitResult]) -> HoldoutPlan:
        """Validate the counts of all units, and then store and return a new holdout plan."""
        executor.require_documents(staged_results)
        report.validate_drop_fractions(self._stages, staged_results, self._config.max_drop_fraction)
        plan = splitting.create_holdout_plan(
            self._output_directory, staged_results, self._dtype, self._config.val_fraction
        )
        # Any existing shards were written by an earlier release, under another holdout rule.
        directory.remove_generated_files(self._output_directory, SHARDS_SUBDIRECTORY)
        (self._output_directory / SHARDS_SUBDIRECTORY).mkdir(exist_ok=True)
        splitting.save_holdout_plan(self._output_directory, plan)
        return plan

    def _write_metadata(self, results: list[WorkUnitResult]) -> DatasetManifest:
        """Write every file other than the shards. The manifest comes last, because it marks the dataset as complete."""
        file_ranges = [file_range for unit in self._units for file_range in unit.file_ranges]
        range_line_counts = [entry for result in results for entry in result.parts]
        drop_log.write_location_index(self._output_directory, file_ranges, range_line_counts)
        splitting.save_cuts(self._output_directory, results)
        directory.save_tokenizer(self._output_directory, self._tokenizer)
        totals = executor.compute_manifest_totals(results)
        manifest = DatasetManifest(kind="text", dtype=self._dtype, tokenizer=self._tokenizer.fingerprint, **totals)
        report.write_prepare_report(self._output_directory, self._stages, results, manifest)
        manifest.save(self._output_directory)
        directory.remove_generated_files(self._output_directory, WORK_SUBDIRECTORY)
        return manifest


def _normalize_options(options: dict[str, Any]) -> dict[str, Any]:
    """Return `options` without any path, and with the default of each key that an earlier release did not have."""
    normalized = TextPrepareConfig().get_immutable_settings() | {
        key: value for key, value in options.items() if not key.endswith(".idx")
    }
    normalized["the checksums of the .idx files"] = [value for key, value in options.items() if key.endswith(".idx")]
    if filter_reference := normalized["clean"]["filter"]:
        normalized["clean"] = normalized["clean"] | {"filter": filter_reference.rpartition(":")[2]}
    return normalized


def _has_intact_shards(output_directory: Path, manifest: DatasetManifest, map_function: MapFunction) -> bool:
    shards = [shard for split_shards in manifest.splits.values() for shard in split_shards]
    shard_directory = (output_directory / SHARDS_SUBDIRECTORY).absolute()
    return all(map_function(functools.partial(Shard.is_intact, directory=shard_directory), shards))


def _restore_threshold_plan(
    output_directory: Path, units: Sequence[WorkUnit], val_fraction: float
) -> HoldoutPlan | None:
    """Store and return the plan of finished data that was split by the threshold alone, as earlier releases did.

    Repairing a damaged shard of such data must give the same bytes, or the runs that use it could not resume.
    """
    manifest_path = output_directory / MANIFEST_FILE
    if not manifest_path.exists() or storage.read_versioned(manifest_path, "data").get("tail_split"):
        return None
    paths = [executor.get_result_path(output_directory / SHARDS_SUBDIRECTORY, unit.index) for unit in units]
    results = [stored.result for stored in map(executor.read_stored_result, paths) if stored]
    if not any(result.hashes for result in results):
        return None
    plan = HoldoutPlan(threshold=executor.clamp_threshold(val_fraction, results))
    splitting.save_holdout_plan(output_directory, plan)
    return plan


def _find_megatron_inputs(files: Sequence[Path], stages: Sequence[str]) -> list[Path]:
    """Return the Megatron `.bin` files in `files`. Raise UserError if they are combined with text or with `stages`."""
    bin_paths = megatron.find_megatron_bin_files(files)
    if not bin_paths:
        return []
    for bin_path in bin_paths:
        megatron.MegatronIndexedDataset(bin_path)  # The constructor validates the pair of files.
    for path in files:
        if path.suffix not in megatron.MEGATRON_SUFFIXES and path.name not in TOKENIZER_FILES:
            raise UserError(
                f"{path} is in the same input as a Megatron dataset; prepare it separately, and mix both in `pretrain`"
            )
    if stages:
        raise UserError(f"{bin_paths[0]} is already tokenized, but the {stages[0]} stage needs text; disable the stage")
    return bin_paths


def _sample_documents(units: Sequence[WorkUnit], config: CorpusReadConfig) -> list[bytes]:
    """Return prefixes of documents from across the input. Reading them reports a wrong `text_key` before Ray starts."""
    file_ranges = [file_range for unit in units for file_range in unit.file_ranges]
    return [
        document[:_SAMPLED_BYTES_PER_DOCUMENT].decode(errors="ignore").encode()
        for index in compute_evenly_spaced_indices(len(file_ranges), _SAMPLED_RANGE_COUNT)
        for document in itertools.islice(
            read_documents(file_ranges[index], config, Counter()), _SAMPLED_DOCUMENTS_PER_RANGE
        )
    ]


def _require_tokenizer_coverage(tokenizer: Tokenizer, sample: Sequence[bytes], config: TextPrepareConfig) -> None:
    texts = [document.decode() for document in sample]
    if config.clean.languages:  # Documents in other languages will be dropped, so they need no coverage.
        language_codes = validate_language_codes(config.clean.languages)
        texts = [text for text in texts if detect_language(text) in language_codes]
    tokenizer.require_coverage(texts, "train one on this corpus with `lexkiln tokenizer`")


def _estimate_serial_seconds(
    units: Sequence[WorkUnit], stages: Sequence[str], use_fast_path: bool, config: TextPrepareConfig
) -> float:
    """Return the approximate CPU time of the work that processes can run in parallel but threads cannot."""
    reader_rate = _READER_RATES.get(resolve_file_format(units[0].file_ranges[0].path, config), np.inf)
    tokenizer_cost = 1 / _FAST_TOKENIZER_RATE if use_fast_path else _GIL_BOUND_FRACTION / _REFERENCE_TOKENIZER_RATE
    seconds_per_byte = len(stages) / _STAGE_RATE + 1 / reader_rate + tokenizer_cost
    return sum(
        estimate_text_bytes(file_range)
        * (seconds_per_byte + _GIL_BOUND_FRACTION / _DECOMPRESSION_RATES[get_compression_suffix(file_range.path)])
        for unit in units
        for file_range in unit.file_ranges
    )
