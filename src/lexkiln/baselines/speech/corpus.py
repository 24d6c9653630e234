"""Finds the clips of a speech corpus, and divides them into splits.

The supported layouts are manifests, a LibriSpeech tree, and a directory or tar archive of audio files, which may be
named as in the Free Spoken Digit Dataset (FSDD).
"""

import logging
import re
import tarfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from lexkiln.baselines.speech.audio import AUDIO_SUFFIXES, AudioClip
from lexkiln.baselines.speech.config import ClipReadConfig, SpeechBaselineConfig
from lexkiln.config import format_suggestion
from lexkiln.data.io.bad_records import BadRecordHandler
from lexkiln.data.io.decompression import DECOMPRESSION_ERRORS, is_io_failure
from lexkiln.data.io.files import FileRange, find_files, get_content_suffix
from lexkiln.data.io.line_reader import LineReader
from lexkiln.data.labeled import tables
from lexkiln.data.labeled.overlap import Overlap, remove_overlap
from lexkiln.data.labeled.splits import assign_files_to_splits, ensure_dev_split, filter_data_files, infer_split_name
from lexkiln.errors import UserError
from lexkiln.text_utils import normalize_name
from lexkiln.training.run_directory import RunDirectory

log = logging.getLogger(__name__)

MAX_SUGGESTED_NAMES = 30
_DIGIT_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
_FSDD_NAME_PATTERN = re.compile(r"(?P<digit>[0-9])_(?P<speaker>.+)_(?P<take>[0-9]+)")
_FSDD_TEST_TAKE_COUNT = 5
_COLUMN_ALIASES = {
    "path": ("path", "audio_filepath", "file_name", "filename", "file", "audio", "パス", "ファイル"),
    "text": ("text", "transcript", "transcription", "sentence", "テキスト"),
    "speaker": ("speaker", "speaker_id", "client_id", "話者"),
    "split": ("split",),
}
_MAX_TAR_BYTES = 2 << 30


def find_clips(
    data: str | Path, config: ClipReadConfig, drop_counts: Counter[str], output_directory: Path | None = None
) -> list[AudioClip]:
    """Return the clips in `data`, ignoring `output_directory`. Manifests take precedence over the files beside them."""
    root = Path(data)
    files = filter_data_files(find_files([data], output_directory))
    transcripts = dict(
        entry for path in files if path.name.endswith(".trans.txt") for entry in _iter_transcripts(path, config)
    )
    # A .json file among other files usually holds settings, so it is a manifest only if it is the only file.
    manifest_suffixes = tables.TABLE_SUFFIXES - {".json"} if len(files) > 1 else tables.TABLE_SUFFIXES
    manifests = [path for path in files if get_content_suffix(path) in manifest_suffixes]
    if transcripts or not manifests:
        return _find_unlisted_clips(data, files, transcripts)
    split_by_manifest = assign_files_to_splits(manifests, root) if len(manifests) > 1 else {manifests[0]: "train"}
    return [
        clip
        for path, split in split_by_manifest.items()
        for clip in _iter_manifest_clips(path, split, config, drop_counts)
    ]


def _find_unlisted_clips(data: str | Path, files: Sequence[Path], transcripts: Mapping[str, str]) -> list[AudioClip]:
    """Return a clip for each audio file among `files` or, if there is none, in the tar archives among them."""
    sources: dict[Path, Path | bytes] = {path: path for path in files if path.suffix.lower() in AUDIO_SUFFIXES}
    if missing_stems := transcripts.keys() - {path.stem for path in sources}:
        raise UserError(f"{data} has a transcript of {min(missing_stems)}, but no audio file with that name")
    if not sources:
        archives = [path for path in files if get_content_suffix(path) in (".tar", ".tgz")]
        sources = dict(member for path in archives for member in _read_tar_audio(path))
    if not sources:
        raise UserError(f"{data} contains no WAV or FLAC file, and no manifest that lists such files")
    split_by_directory = assign_files_to_splits(list(dict.fromkeys(path.parent for path in sources)), Path(data))
    clips = (
        AudioClip(str(path), source, split=split_by_directory.get(path.parent)) for path, source in sources.items()
    )
    return [_infer_clip_metadata(clip, transcripts) for clip in clips if clip.split]


def _iter_transcripts(path: Path, config: ClipReadConfig) -> Iterator[tuple[str, str]]:
    """Yield the utterance id and the text on each line of a LibriSpeech transcript file."""
    for line in LineReader(FileRange(path), config, Counter()).read_validated_lines():
        if line.strip():
            utterance_id, *words = line.split()
            yield utterance_id, " ".join(words)


def _infer_clip_metadata(clip: AudioClip, transcripts: Mapping[str, str]) -> AudioClip:
    """Return `clip` with the text and speaker that its file name implies. FSDD's test takes become the dev split."""
    stem = Path(clip.name).stem
    if stem in transcripts:
        return replace(clip, text=transcripts[stem], speaker=stem.partition("-")[0])
    if match := _FSDD_NAME_PATTERN.fullmatch(stem):
        split = "dev" if clip.split == "train" and int(match["take"]) < _FSDD_TEST_TAKE_COUNT else clip.split
        return replace(clip, text=_DIGIT_WORDS[int(match["digit"])], speaker=match["speaker"], split=split)
    return clip


def _read_tar_audio(path: Path) -> list[tuple[Path, bytes]]:
    """Return the path and the content of each audio file in the tar archive `path`, sorted by path."""
    members = []
    total_bytes = 0
    try:
        with FileRange(path).open() as file, tarfile.open(fileobj=file, mode="r|*") as archive:
            for member in archive:
                total_bytes += member.size
                if total_bytes > _MAX_TAR_BYTES:
                    raise UserError(f"{path} contains over {_MAX_TAR_BYTES >> 30} GiB; extract it to a directory")
                member_path = Path(member.name)
                is_audio = member_path.suffix.lower() in AUDIO_SUFFIXES and not member_path.name.startswith(".")
                if is_audio and member.isfile() and (member_file := archive.extractfile(member)):
                    members.append((Path(f"{path}/{member.name}"), member_file.read()))
    except (tarfile.TarError, *DECOMPRESSION_ERRORS) as error:
        if is_io_failure(error):
            raise
        raise UserError(f"{path} is corrupt or truncated ({error})") from None
    return sorted(members)


def _iter_manifest_clips(
    path: Path, default_split: str, config: ClipReadConfig, drop_counts: Counter[str]
) -> Iterator[AudioClip]:
    """Yield the clips that the manifest `path` lists. A row without a split belongs to `default_split`."""
    table = tables.read_table(
        path, config, drop_counts, lambda names: any(alias in names for alias in _COLUMN_ALIASES["path"])
    )
    column_by_field = {
        field: next((alias for alias in aliases if alias in table.column_names), "")
        for field, aliases in _COLUMN_ALIASES.items()
    }
    if not column_by_field["path"] or not table.rows:
        raise UserError(
            f"{path} lists no clips under the columns path and text. If it has no header, set columns=path,text"
        )
    bad_record_handler = BadRecordHandler(config.bad_records, drop_counts)
    for source_location, row in table.rows:
        cells = {
            field: "" if row.get(column) is None else str(row[column]).strip()
            for field, column in column_by_field.items()
        }
        split = infer_split_name(cells["split"])
        if cells["split"] and not split:
            raise UserError(f"{source_location}: the split {cells['split']!r} must be train, dev or test")
        audio_path = path.parent / Path(cells["path"].replace("\\", "/")).expanduser()
        if audio_path.is_file():
            yield AudioClip(
                str(audio_path), audio_path, cells["text"] or None, cells["speaker"], split or default_split
            )
        else:
            message = f"{source_location}: the file {audio_path} does not exist; set bad_records=skip to drop such rows"
            bad_record_handler.handle(UserError(message), "no_file")


def load_clip_splits(
    data: str | Path, config: SpeechBaselineConfig, drop_counts: Counter[str], run: RunDirectory
) -> tuple[dict[str, list[AudioClip]], Overlap]:
    """Return each split's clips, and the overlap between splits. Files with the same content are the same example."""
    splits: dict[str, list[AudioClip]] = {}
    for clip in find_clips(data, config, drop_counts, run.directory):
        splits.setdefault(clip.split or "train", []).append(clip)
    for split, path in config.resolve_split_files(data).items():
        splits[split] = find_clips(path, config, drop_counts)
    if config.dev_speaker and normalize_name(config.dev_speaker):
        splits = _split_by_speaker(splits, config.dev_speaker, data)
    # A file that is listed in two splits is removed even if run.keeps_overlap, which applies only to copies.
    remove_overlap(splits, config, drop_counts, lambda clip: Path(clip.name).resolve())
    if not splits.get("train"):
        raise UserError(f"{data} has no training clips: all of its clips are in the dev or test split")
    ensure_dev_split(splits, config.dev_fraction, AudioClip.compute_checksum, "clips")
    overlap = remove_overlap(splits, config, drop_counts, AudioClip.compute_checksum, keep_overlap=run.keeps_overlap)
    return splits, overlap


def _split_by_speaker(
    splits: Mapping[str, list[AudioClip]], dev_speaker: str, data: str | Path
) -> dict[str, list[AudioClip]]:
    """Return `splits` with the clips of `dev_speaker` as the dev split, and removed from the other splits."""
    speaker = normalize_name(dev_speaker)
    all_clips = {clip.name: clip for clips in splits.values() for clip in clips}.values()
    speakers = sorted({normalize_name(clip.speaker) for clip in all_clips})
    if speaker not in speakers:
        suggestion = format_suggestion(speaker, speakers[:MAX_SUGGESTED_NAMES])
        raise UserError(f"dev_speaker: {data} has no speaker {dev_speaker!r}; {suggestion}")
    new_splits = {}
    for split, clips in splits.items():
        if remaining_clips := [clip for clip in clips if normalize_name(clip.speaker) != speaker]:
            new_splits[split] = remaining_clips
    new_splits["dev"] = [clip for clip in all_clips if normalize_name(clip.speaker) == speaker]
    return new_splits


def find_input_clips(inputs: Sequence[str | Path], config: ClipReadConfig) -> list[AudioClip]:
    """Return the clips in all `inputs` of `predict`, and log a warning if any manifest rows are dropped."""
    drop_counts = Counter[str]()
    clips = [clip for path in inputs for clip in find_clips(path, config, drop_counts)]
    if drop_counts:
        log.warning(f"Dropped {drop_counts.total():,} invalid manifest row(s)")
    return clips
