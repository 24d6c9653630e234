"""Reading of a time series from a table onto an evenly spaced grid."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lexkiln.baselines.forecasting.timestamps import SECONDS_PER_DAY, parse_times
from lexkiln.baselines.text.config import TimeSeriesReadConfig
from lexkiln.data.io.numerals import MISSING_VALUES, is_number, normalize_numeric_column, parse_decimal
from lexkiln.data.io.summary_rows import is_summary_keyword
from lexkiln.data.labeled.tables import DataTable, read_table
from lexkiln.errors import UserError
from lexkiln.text_utils import normalize_name

log = logging.getLogger(__name__)

# The names by which the time column is detected, in order of priority.
_TIME_COLUMN_NAMES = [
    *["date", "datetime", "timestamp", "time", "ds", "month", "year", "day", "week", "quarter", "period", "step"],
    *["日付", "日時", "年月日", "年月", "年", "時刻"],
]


@dataclass(frozen=True)
class TimeSeries:
    """Evenly spaced values. `values[index]` is the value at time `start + step * index`, or NaN if it is missing.

    `unit` is the unit of `start` and `step`: NumPy's "M" for months or "s" for seconds, or "" for plain integers.
    """

    unit: str
    start: int
    step: int
    values: np.ndarray

    def get_timestamps(self, indices: np.ndarray) -> np.ndarray:
        """Return the times at `indices`, which may be beyond the end of the series."""
        ticks = self.start + self.step * indices
        return ticks.astype(f"datetime64[{self.unit}]") if self.unit else ticks

    def format_timestamps(self, indices: np.ndarray) -> list[str]:
        """Return the times at `indices` in ISO 8601, without the time of day if it is always midnight."""
        timestamps = self.get_timestamps(indices)
        if self.unit == "s" and self.start % SECONDS_PER_DAY == 0 and self.step % SECONDS_PER_DAY == 0:
            timestamps = timestamps.astype("datetime64[D]")
        return timestamps.astype(str).tolist()

    @property
    def forward_filled_values(self) -> np.ndarray:
        """`values` with each NaN replaced by the last observed value. Interpolation would leak future values."""
        observed_indices = np.where(np.isnan(self.values), 0, np.arange(len(self.values)))
        return self.values[np.maximum.accumulate(observed_indices)]


def read_time_series(path: Path, config: TimeSeriesReadConfig) -> TimeSeries:
    """Read the table at `path`, whose rows may be in any order. Rows without a value and summary rows are dropped."""
    time_column_names = [normalize_name(config.time_key)] if config.time_key else _TIME_COLUMN_NAMES

    def is_header(names: Sequence[str]) -> bool:
        return len(names) > 1 and any(name in names for name in time_column_names)

    table = read_table(path, config, Counter(), is_header)
    time_column, value_column = _select_columns(path, table, time_column_names, config.value_key)
    all_rows = [
        (location, normalize_name(str(row.get(time_column))), normalize_name(str(row.get(value_column))))
        for location, row in table.rows
    ]
    rows = [
        (location, time_text, value_text)
        for location, time_text, value_text in all_rows
        if value_text not in MISSING_VALUES and not is_summary_keyword(time_text)
    ]
    if len(rows) < 2:
        raise UserError(f"{path} has fewer than two values in the column {value_column!r}")
    if len(rows) < len(all_rows):
        log.warning(
            f"{path}: dropped {len(all_rows) - len(rows):,} row(s) that have no value or are totals or averages"
        )
    locations, time_texts, value_texts = zip(*rows, strict=True)
    numerals = normalize_numeric_column(
        list(zip(locations, value_texts, strict=True)), table.delimiter, config.decimal_mark
    )
    values = [parse_decimal(location, text, "value") for location, text in zip(locations, numerals, strict=True)]
    unit, ticks = parse_times(locations, time_texts, time_column, config.time_format)
    return _align_to_grid(unit, ticks, np.array(values), locations)


def _select_columns(
    path: Path, table: DataTable, time_column_names: Sequence[str], value_key: str | None
) -> tuple[str, str]:
    """Return the names of the time column and the value column of `table`."""
    columns = [name for name in table.column_names if name]
    time_column = next((name for name in time_column_names if name in columns), None)
    if time_column is None:
        raise UserError(
            f"{path}: none of the columns {[name[:30] for name in columns[:12]]} is a known time column; set time_key. "
            "If the file has no header, name its columns: columns=date,value"
        )
    candidates = [name for name in columns if name != time_column and name == normalize_name(value_key or name)]
    if len(candidates) > 1:
        candidates = [name for name in candidates if any(is_number(str(row.get(name))) for _, row in table.rows)]
    if len(candidates) != 1:
        raise UserError(f"{path}: cannot determine the value column; set value_key to one of {columns[:12]}")
    return time_column, candidates[0]


def _align_to_grid(unit: str, ticks: np.ndarray, values: np.ndarray, locations: Sequence[str]) -> TimeSeries:
    """Return `values` on a grid whose step is the most frequent interval between the sorted `ticks`."""
    order = np.argsort(ticks, stable=True)
    intervals = np.diff(ticks[order])

    def get_location_after(interval_index: np.integer) -> str:
        return locations[int(order[interval_index + 1])]

    if not intervals.all():
        raise UserError(
            f"{get_location_after(intervals.argmin())}: duplicate time; the file must have one series, "
            "with one value per time"
        )
    step = Counter(intervals.tolist()).most_common(1)[0][0]
    is_off_grid = intervals % step > 0
    if is_off_grid.any():
        raise UserError(
            f"{get_location_after(is_off_grid.argmax())}: the times are not evenly spaced; "
            "each interval must be a multiple of the most frequent one"
        )
    grid_size = intervals.sum() // step + 1
    if grid_size > 2 * len(values):
        raise UserError(
            f"{get_location_after(intervals.argmax())}: with the gap before this time, more than half of the values "
            f"are missing ({len(values):,} values for {grid_size:,} time steps); correct the time or split the series"
        )
    grid = np.full(grid_size, np.nan)
    grid[(ticks - ticks.min()) // step] = values
    return TimeSeries(unit, int(ticks.min()), step, grid)
