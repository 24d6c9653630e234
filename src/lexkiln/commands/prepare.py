"""The `prepare` command, which converts text or images to training shards."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, cast

from lexkiln import hub
from lexkiln.commands.arguments import Recipe
from lexkiln.commands.results import PrepareResult
from lexkiln.commands.validation import ValidationContext
from lexkiln.config import build_config
from lexkiln.data.io.files import find_corpus_files
from lexkiln.data.tokenization.tokenizer import Tokenizer
from lexkiln.data_prep.config import TextPrepareConfig, read_prepare_recipe
from lexkiln.data_prep.directory import read_hub_commits
from lexkiln.data_prep.text_pipeline import prepare_text
from lexkiln.errors import UserError

if TYPE_CHECKING:
    from lexkiln.data_prep.image_pipeline import ImagePrepareConfig


def validate_prepare(
    *,
    inputs: Sequence[str | Path],
    out: Path,
    tokenizer: str | Path | None,
    recipe: Recipe | None,
    overrides: Sequence[str],
    context: ValidationContext,
) -> tuple[TextPrepareConfig | ImagePrepareConfig, list[Path]]:
    """Return the config, and the files of those `inputs` that are available. Without `tokenizer` they are images."""
    if ":/" in str(out):
        raise UserError(f"--out {out} must be a directory on a local or mounted file system")
    settings = read_prepare_recipe(recipe) if isinstance(recipe, str | Path) else recipe
    available_inputs = list(filter(context.is_available, inputs))
    can_list_files = bool(available_inputs) or not inputs
    if tokenizer is not None:
        config = build_config(TextPrepareConfig, overrides, settings)
        text_inputs = [_resolve_megatron_prefix(name) for name in available_inputs]
        return config, find_corpus_files(text_inputs, excluded_directory=out) if can_list_files else []

    from lexkiln.data.images.sources import find_image_inputs, is_image_source
    from lexkiln.data_prep.image_pipeline import ImagePrepareConfig

    files = find_image_inputs(available_inputs, excluded_directory=out) if can_list_files else []
    if len(available_inputs) == len(inputs) and not any(map(is_image_source, files)):
        raise UserError("the input contains no images, and text needs --tokenizer; `lexkiln tokenizer` trains one")
    return build_config(ImagePrepareConfig, overrides, settings), files


def _resolve_megatron_prefix(name: str | Path) -> str | Path:
    """Return the index file if `name` is the common prefix of a Megatron-LM .bin and .idx pair, or else `name`."""
    return f"{name}.idx" if Path(f"{name}.idx").expanduser().is_file() else name


def run_prepare(
    *,
    inputs: Sequence[str | Path],
    out: Path,
    tokenizer: str | Path | None = None,
    recipe: Recipe | None = None,
    ray_address: str | None = None,
    overrides: Sequence[str] = (),
) -> PrepareResult:
    with hub.pin_commits(read_hub_commits(out)):
        config, files = validate_prepare(
            inputs=inputs, out=out, tokenizer=tokenizer, recipe=recipe, overrides=overrides, context=ValidationContext()
        )
        if isinstance(config, TextPrepareConfig):
            assert tokenizer is not None
            manifest = prepare_text(files, out, Tokenizer.load(tokenizer), config, ray_address)
        else:
            from lexkiln.data_prep.image_pipeline import prepare_images

            manifest = prepare_images(files, out, config, ray_address)
    counts = manifest.model_dump(include={"documents_in", "documents_out", "dropped", "tokens"})
    return cast(PrepareResult, {"out": str(out), **counts})
