"""`baseline forecast`, end to end on a series with a known trend and season."""

import pytest

from lexkiln import api
from support.runs import read_metric_column
from support.toys import train_small_baseline, write_seasonal_series, write_text_file

pytestmark = pytest.mark.slow

OVERRIDES = ("train.steps=100", "horizon=9", "optimizer.lr=0.02")


@pytest.fixture(scope="module")
def series_path(tmp_path_factory):
    return write_seasonal_series(tmp_path_factory.mktemp("series") / "sales.csv")


@pytest.fixture(scope="module")
def forecast_result(series_path, tmp_path_factory):
    return train_small_baseline("forecast", series_path, tmp_path_factory.mktemp("forecast") / "run", *OVERRIDES)


def test_forecast_reports_seasonal_naive_error(forecast_result):
    assert forecast_result["season"] == 7
    # The trend adds 3.5 per week. For two of the nine days ahead, the last value of that weekday is two weeks earlier.
    assert forecast_result["metrics"]["seasonal_naive_mae"] == pytest.approx(3.5 * 11 / 9, abs=0.01)


def test_forecast_learns_trend_and_season(forecast_result, series_path):
    assert forecast_result["metrics"]["mae"] < 1
    prediction = api.predict(forecast_result["out"], series_path)["predictions"][0]
    assert prediction["time"] == "2020-10-27"
    assert prediction["value"] == pytest.approx(142.2, abs=1.5)


def test_forecast_training_is_independent_of_dev_values(forecast_result, series_path, tmp_path):
    lines = series_path.read_text().splitlines()
    dev_start = 241  # The header and 240 training rows precede the dev split.
    scaled_dev_lines = [line + "e3" for line in lines[dev_start:]]
    modified_path = write_text_file(tmp_path / "sales.csv", "\n".join([*lines[:dev_start], *scaled_dev_lines]))
    train_small_baseline("forecast", modified_path, tmp_path / "run", *OVERRIDES)
    assert read_metric_column(tmp_path / "run", "loss") == read_metric_column(forecast_result["out"], "loss")
