"""`baseline forecast`: an RNN that forecasts a time series from its recent values and from calendar features.

An "origin" is the index of the first forecast value. The model's input is the window of values before the origin.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lexkiln import storage
from lexkiln.baselines.artifacts import PredictionRows, load_baseline_model, score_baseline_splits
from lexkiln.baselines.batching import LengthBucketedTask, map_in_batches
from lexkiln.baselines.config import NeuralPredictConfig, RnnConfig
from lexkiln.baselines.forecasting.series import TimeSeries, read_time_series
from lexkiln.baselines.forecasting.timestamps import SECONDS_PER_DAY
from lexkiln.baselines.layers.rnn import UnidirectionalRnn
from lexkiln.baselines.text.config import ForecastConfig, TimeSeriesReadConfig
from lexkiln.baselines.training import BaselineJob, BaselineModel, init_prediction_device, restore_baseline_model
from lexkiln.config import FrozenModel, build_config
from lexkiln.data.io.files import find_files
from lexkiln.data.labeled.splits import filter_data_files
from lexkiln.distributed.mesh import ParallelGroup
from lexkiln.distributed.tensor_parallel_layers import ReplicatedLinear
from lexkiln.errors import UserError
from lexkiln.models.base import DEFAULT_INIT_STD
from lexkiln.training.run_directory import RunDirectory
from lexkiln.training.task import Batch

# The lengths of a day, a week and a year, where they apply, in each `TimeSeries.unit`.
_CALENDAR_PERIODS = {"s": (SECONDS_PER_DAY, 7 * SECONDS_PER_DAY, 365.2425 * SECONDS_PER_DAY), "M": (12,), "": ()}
_MIN_TRAIN_VALUES = 12
_MIN_SCALE_FRACTION = 0.05  # This is relative to the standard deviation of the training values.


class ForecasterMetadata(FrozenModel):
    """What is stored with the weights of an `RnnForecaster`."""

    model: RnnConfig
    unit: str
    step: int
    cycles: list[float]  # The periods of the calendar features, in time steps.
    window: int
    horizon: int
    least_scale: float  # The lower bound of the scale by which a window is normalized.


class _PredictConfig(TimeSeriesReadConfig, NeuralPredictConfig):
    pass


class SlidingWindowDataset:
    """The input windows of `series`.

    Each window is normalized by its own mean and standard deviation, so that a trend does not take the inputs outside
    the range of the training data.
    """

    def __init__(self, series: TimeSeries, metadata: ForecasterMetadata) -> None:
        self.series = series
        self._metadata = metadata
        self._filled_values = series.forward_filled_values

    def build_features(self, origins: np.ndarray) -> tuple[Tensor, np.ndarray, np.ndarray]:
        """Return the features [len(origins), window, feature_count], and the means and scales [len(origins), 1]."""
        indices = origins[:, None] + np.arange(-self._metadata.window, 0)
        values = self._filled_values[indices]
        mean = values.mean(1, keepdims=True)
        scale = np.maximum(values.std(1, keepdims=True), self._metadata.least_scale)
        angles = 2 * np.pi * (self.series.start / self.series.step + indices[:, :, None]) / self._metadata.cycles
        features = np.concatenate([((values - mean) / scale)[:, :, None], np.sin(angles), np.cos(angles)], 2)
        return torch.from_numpy(features).float(), mean, scale

    def build_batch(self, origins: list[int]) -> Batch:
        """Return the inputs of `RnnForecaster.forward` for `origins`."""
        origin_array = np.array(origins)
        features, mean, scale = self.build_features(origin_array)
        targets = (self.series.values[origin_array[:, None] + np.arange(self._metadata.horizon)] - mean) / scale
        counts = {"loss": int(np.isfinite(targets).sum()), "tokens": features.shape[:2].numel()}
        return Batch({"features": features, "targets": torch.from_numpy(targets).float()}, counts)


class RnnForecaster(BaselineModel):
    """An RNN whose last output is projected to all `horizon` future values at once."""

    def __init__(self, metadata: ForecasterMetadata, tp_group: ParallelGroup, dtype: torch.dtype) -> None:
        super().__init__(metadata, metadata.model.cell, tp_group, dtype)
        self.rnn = UnidirectionalRnn(metadata.model, 1 + 2 * len(metadata.cycles))
        self.head = ReplicatedLinear(metadata.model.hidden, metadata.horizon, tp_group, DEFAULT_INIT_STD)

    def _predict_normalized(self, features: Tensor) -> Tensor:
        layer_outputs, _ = self.rnn(features.to(self.compute_dtype))
        return self.head(layer_outputs[-1][:, -1]).float()

    def forward(self, features: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Return the summed Huber loss of the normalized `targets` [batch_size, horizon], ignoring NaN targets."""
        losses = F.huber_loss(self._predict_normalized(features), targets.nan_to_num(), reduction="none")
        return {"loss": (losses * targets.isfinite()).sum()}

    def predict_horizon(self, series: TimeSeries, origins: Sequence[int]) -> np.ndarray:
        """Return forecasts of shape [len(origins), horizon]. Each depends only on the values before its origin."""
        dataset = SlidingWindowDataset(series, self.metadata)

        def predict_batch(batch_origins: list[int]) -> list[np.ndarray]:
            features, mean, scale = dataset.build_features(np.array(batch_origins))
            return list(mean + scale * self._predict_normalized(features.to(self.device)).cpu().numpy())

        return np.array(map_in_batches(origins, lambda _: self.metadata.window, predict_batch, self.device))


def plan(data: str | Path, run: RunDirectory, config: ForecastConfig) -> BaselineJob[RnnForecaster]:
    """Return the job that trains on the beginning of the series in `data` and is scored on its end."""
    series = read_time_series(_find_series_file(data, run.directory), config)
    horizon = config.horizon
    train_length = len(series.values) - max(round(config.dev_fraction * len(series.values)), horizon)
    min_train_length = max(_MIN_TRAIN_VALUES, 2 * horizon, config.season or 0)
    if train_length < min_train_length:
        raise UserError(
            f"{data} is too short: {max(train_length, 0)} time steps remain for training, and {min_train_length} are "
            "required; use a longer series, or reduce horizon, season or dev_fraction"
        )
    metadata, season = _infer_metadata(series, train_length, config)
    splits = {
        "train": range(metadata.window, train_length - horizon + 1),
        "dev": range(train_length, len(series.values) - horizon + 1),
    }

    def score_model(model: RnnForecaster) -> dict[str, Any]:
        def score_split(origins: range) -> tuple[dict[str, Any], PredictionRows]:
            return _score_forecasts(series, np.array(origins), model.predict_horizon(series, origins), season)

        return {"season": season, "horizon": horizon, **score_baseline_splits(run, splits, score_split)}

    dataset = SlidingWindowDataset(series, metadata)
    task = LengthBucketedTask(
        splits["train"], splits["dev"], lambda _: metadata.window, dataset.build_batch, config.train
    )
    return BaselineJob(
        config=config.resolve_train_steps(task.train_example_count),
        splits=splits,
        fingerprint=storage.compute_fingerprint([series.unit, series.start, series.step, series.values.tolist()]),
        model_class=RnnForecaster,
        metadata=metadata,
        task=task,
        score_fn=score_model,
    )


def _find_series_file(data: str | Path, output_directory: Path) -> Path:
    files = filter_data_files(find_files([data], output_directory))
    if len(files) != 1:
        raise UserError(f"{data} contains {len(files)} data files; pass the one file that has the series")
    return files[0]


def _infer_metadata(series: TimeSeries, train_length: int, config: ForecastConfig) -> tuple[ForecasterMetadata, int]:
    """Return the model's metadata and the seasonal period, from the first `train_length` values of `series`."""
    train_values = series.forward_filled_values[:train_length]
    calendar_periods = (period / series.step for period in _CALENDAR_PERIODS[series.unit])
    periods = [period for period in calendar_periods if 2 <= period <= train_length / 2]
    season = config.season or _select_season(train_values, periods)
    if season > 1 and season not in map(round, periods):
        periods.append(season)
    metadata = ForecasterMetadata(
        model=config.model,
        unit=series.unit,
        step=series.step,
        cycles=periods,
        window=min(config.train.seq_len, train_length // 4),
        horizon=config.horizon,
        least_scale=_MIN_SCALE_FRACTION * train_values.std() or 1.0,
    )
    return metadata, season


def _select_season(values: np.ndarray, periods: Sequence[float]) -> int:
    """Return the rounded period with the lowest seasonal-naive error on `values`, or 1 if `periods` is empty."""
    lags = [round(period) for period in periods] or [1]
    return min(lags, key=lambda lag: np.abs(values[lag:] - values[:-lag]).mean())


def _score_forecasts(
    series: TimeSeries, origins: np.ndarray, predicted: np.ndarray, season: int
) -> tuple[dict[str, Any], PredictionRows]:
    """Return the errors of `predicted` [len(origins), horizon] and of two references, and a row per observed target.

    The seasonal-naive reference is the last value before the origin at the same phase of `season`. The naive reference
    is the last value before the origin.
    """
    offsets = np.arange(predicted.shape[1])
    indices = origins[:, None] + offsets
    targets = series.values[indices]
    is_observed = ~np.isnan(targets)
    filled_values = series.forward_filled_values
    seasonal_naive, naive = (filled_values[indices - lag * (offsets // lag + 1)] for lag in (season, 1))
    metrics = {}
    for prefix, forecasts in {"": predicted, "seasonal_naive_": seasonal_naive, "naive_": naive}.items():
        errors = (forecasts - targets)[is_observed]
        metrics[f"{prefix}mae"] = float(np.abs(errors).mean())
        metrics[f"{prefix}rmse"] = math.sqrt(np.mean(errors**2))
    columns = {
        "time": series.format_timestamps(indices[is_observed]),
        "steps_ahead": (indices - origins[:, None] + 1)[is_observed].tolist(),
        "true": targets[is_observed].tolist(),
        "value": predicted[is_observed].tolist(),
        "seasonal_naive": seasonal_naive[is_observed].tolist(),
    }
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    return {"examples": len(rows), "metrics": metrics}, rows


def predict(run: RunDirectory, inputs: Sequence[str | Path], overrides: Sequence[str]) -> dict[str, Any]:
    """Forecast the `horizon` values that follow the end of each series file in `inputs`."""
    stored_settings = run.read_settings("time_key", "value_key", "time_format", "decimal_mark")
    config = build_config(_PredictConfig, overrides, stored_settings)
    stored_metadata, weights = load_baseline_model(run)
    metadata = ForecasterMetadata(**stored_metadata)
    model = restore_baseline_model(RnnForecaster, metadata, weights, init_prediction_device(config))
    rows = []
    for path in find_files(inputs):
        series = read_time_series(path, config)
        origin = len(series.values)
        if (series.unit, series.step) != (metadata.unit, metadata.step) or origin < metadata.window:
            raise UserError(
                f"{path} must have at least {metadata.window} time steps, at the same interval as the training series"
            )
        times = series.format_timestamps(origin + np.arange(metadata.horizon))
        values = model.predict_horizon(series, [origin])[0].tolist()
        rows += [{"input": str(path), "time": time, "value": value} for time, value in zip(times, values, strict=True)]
    return {"predictions": rows}
