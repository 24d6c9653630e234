"""The registry of baselines, and the interface that each one implements.

A baseline is a module that satisfies `DirectFitBaseline` or `NeuralBaseline`. To add one, write that module and its
config class, add both to `BASELINES`, and add a recipe of the same name to configs/baselines. Modules are imported on
demand, so that validating a config does not import torch.
"""

import importlib
import re
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, runtime_checkable

from lexkiln.baselines.artifacts import require_extra
from lexkiln.baselines.config import NeuralBaselineConfig
from lexkiln.baselines.speech import config as speech_config
from lexkiln.baselines.text import config as text_config
from lexkiln.config import build_config, format_suggestion, get_builtin_config_directory, read_yaml
from lexkiln.errors import UserError
from lexkiln.training.config import JobConfig
from lexkiln.training.run_directory import RunDirectory

if TYPE_CHECKING:
    from lexkiln.baselines.training import BaselineJob


@runtime_checkable
class Baseline(Protocol):
    """The part of the interface that every baseline module implements."""

    def predict(self, run: RunDirectory, inputs: Sequence[str | Path], overrides: Sequence[str], /) -> dict[str, Any]:
        """Apply the model of the finished `run` to `inputs`, and return a result with the key "predictions".

        `inputs` are literal texts or paths, and `overrides` are `key=value` settings.
        """


@runtime_checkable
class DirectFitBaseline[ConfigT: JobConfig](Baseline, Protocol):
    """A baseline that is fitted in one process, without steps or checkpoints."""

    def train(self, data: str | Path, run: RunDirectory, config: ConfigT, /) -> dict[str, Any]:
        """Fit a model to `data`, store it in `run` and return its scores; see `artifacts.fit_or_load_result`."""


@runtime_checkable
class NeuralBaseline[ConfigT: NeuralBaselineConfig](Baseline, Protocol):
    """A baseline that the shared training loop trains. Its config class derives from `NeuralBaselineConfig`."""

    def plan(self, data: str | Path, run: RunDirectory, config: ConfigT, /) -> BaselineJob[Any]:
        """Read and validate `data`, and return the job to train. Every rank calls this, so it must be deterministic."""


class BaselineSpec(NamedTuple):
    """The module of a baseline, relative to `lexkiln.baselines`, and its config class."""

    module_name: str
    config_class: type[JobConfig]


BASELINES = {
    "ngram": BaselineSpec("text.language_modeling.ngram", text_config.NgramConfig),
    "tfidf": BaselineSpec("text.classification.tfidf", text_config.TfidfConfig),
    "word2vec": BaselineSpec("text.embeddings.word2vec", text_config.Word2vecConfig),
    "fasttext": BaselineSpec("text.embeddings.word2vec", text_config.FasttextConfig),
    "rnn-lm": BaselineSpec("text.language_modeling.rnn_lm", text_config.RnnLmConfig),
    "rnn-classify": BaselineSpec("text.classification.rnn_classifier", text_config.RnnClassifierConfig),
    "rnn-tag": BaselineSpec("text.classification.rnn_tagger", text_config.RnnTaggerConfig),
    "forecast": BaselineSpec("forecasting.rnn_forecaster", text_config.ForecastConfig),
    "elmo": BaselineSpec("text.language_modeling.elmo", text_config.ElmoConfig),
    "seq2seq": BaselineSpec("text.seq2seq.translation", text_config.RnnTranslationConfig),
    "transformer": BaselineSpec("text.seq2seq.translation", text_config.TransformerTranslationConfig),
    "caption": BaselineSpec("text.seq2seq.captioning", text_config.CaptioningConfig),
    "features": BaselineSpec("speech.features.baseline", speech_config.FeatureExtractionConfig),
    "hmm": BaselineSpec("speech.recognition.hmm", speech_config.HmmConfig),
    "ctc": BaselineSpec("speech.recognition.ctc", speech_config.CtcConfig),
    "wavenet": BaselineSpec("speech.synthesis.wavenet", speech_config.WaveNetConfig),
}


def resolve_baseline_name(raw_name: str) -> str:
    """Return the key of `BASELINES` that equals `raw_name` apart from case and separators: `TF-IDF` gives `tfidf`."""
    names_by_normalized_name = {name.replace("-", ""): name for name in BASELINES}
    name = names_by_normalized_name.get(re.sub("[-_ ]", "", raw_name.lower()))
    if name is None:
        raise UserError(f"unknown baseline {raw_name!r}; {format_suggestion(raw_name, list(BASELINES))}")
    return name


def is_neural_baseline(raw_name: str) -> bool:
    """Return True if the baseline `raw_name` is a `NeuralBaseline`, without importing its module."""
    return issubclass(BASELINES[resolve_baseline_name(raw_name)].config_class, NeuralBaselineConfig)


def build_baseline_config(name: str, overrides: Sequence[str]) -> JobConfig:
    """Return the config of the baseline `name`: its built-in recipe with the `key=value` `overrides` applied."""
    recipe = read_yaml(get_builtin_config_directory("baselines") / f"{name}.yaml")
    return build_config(BASELINES[name].config_class, overrides, recipe)


def import_baseline_module(name: str) -> ModuleType:
    """Import the module of the baseline `name`, which satisfies `DirectFitBaseline` or `NeuralBaseline`."""
    module_name = BASELINES[name].module_name
    if module_name.startswith("speech"):
        require_extra(name, "soundfile", "soxr", "scipy")
    return importlib.import_module(f"lexkiln.baselines.{module_name}")


def predict(run: RunDirectory, inputs: Sequence[str | Path], overrides: Sequence[str]) -> dict[str, Any]:
    """Call `Baseline.predict` of the baseline that produced `run`."""
    if not run.result_path.exists():
        raise UserError(f"the run {run.directory} is unfinished; repeat its `lexkiln baseline` command to finish it")
    baseline: Baseline = import_baseline_module(resolve_baseline_name(run.baseline_name or ""))
    return baseline.predict(run, inputs, overrides)
