"""Plots for the baselines, rendered with a font that covers Japanese."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lexkiln.baselines.artifacts import require_extra
from lexkiln.errors import UserError

REQUIRED_MODULES = ("matplotlib", "matplotlib_fontja")
_HEATMAP_MARGIN_INCHES = 2
_HEATMAP_INCHES_PER_WORD = 0.3
_MAX_HEATMAP_INCHES = 40


def require_new_plot_path(path: str) -> Path:
    """Return `path` with `~` expanded, and raise UserError if it exists."""
    plot_path = Path(path).expanduser()
    if plot_path.exists():
        raise UserError(f"{plot_path} already exists; set plot to a new file name")
    return plot_path


@contextlib.contextmanager
def open_figure(path: Path, width: float, height: float) -> Iterator[Any]:
    """Yield a Matplotlib figure of `width` by `height` inches, and save it to `path` when the block exits."""
    require_extra("plotting", *REQUIRED_MODULES)
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UserError(f"{path}: the file name of a plot must end in .png, .svg or .pdf")
    import matplotlib
    from matplotlib.figure import Figure

    # By default, Matplotlib would parse a word between dollar signs as a formula.
    with matplotlib.rc_context({"text.parse_math": False}):
        import matplotlib_fontja

        matplotlib_fontja.japanize()
        figure = Figure((width, height), layout="constrained")
        yield figure
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path)


def plot_attention_heatmap(
    path: Path, attention_weights: np.ndarray, target_words: Sequence[str], source_words: Sequence[str]
) -> None:
    """Save a heat map of `attention_weights`, of shape [len(target_words), len(source_words)], to `path`."""
    width, height = (
        min(_HEATMAP_MARGIN_INCHES + _HEATMAP_INCHES_PER_WORD * len(words), _MAX_HEATMAP_INCHES)
        for words in (source_words, target_words)
    )
    with open_figure(path, width, height) as figure:
        axes = figure.subplots()
        axes.imshow(attention_weights, cmap="Blues", vmin=0)
        axes.set_xticks(range(len(source_words)), source_words, rotation=90)
        axes.set_yticks(range(len(target_words)), target_words)
        axes.xaxis.tick_top()


def plot_word_vectors(path: Path, vectors: np.ndarray, words: Sequence[str]) -> None:
    """Save a scatter plot of the first two principal components of `vectors` [len(words), hidden_size] to `path`."""
    left_singular_vectors, singular_values, _ = np.linalg.svd(vectors - vectors.mean(0), full_matrices=False)
    # The column of zeros is the second coordinate if there is only one component.
    points = np.pad(left_singular_vectors * singular_values, ((0, 0), (0, 1)))[:, :2]
    with open_figure(path, width=10, height=8) as figure:
        axes = figure.subplots()
        axes.scatter(*points.T, s=8)
        for word, point in zip(words, points, strict=True):
            axes.annotate(word, point, xytext=(3, 3), textcoords="offset points")
