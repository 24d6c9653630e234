"""Parsing of a column of times into integer ticks."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

import numpy as np

from lexkiln.errors import UserError

SECONDS_PER_DAY = 86_400
# A NumPy time unit ("M" or "s", or "" for plain integers), and each row's time as an integer count of that unit.
TimeTicks = tuple[str, np.ndarray]

_MONTH_YEAR_FORMATS = ["%b-%y", "%B-%y"]
_DATE_FORMATS = ["%Y-%m-%d", "%Y-%m", "%d-%m-%Y", "%m-%d-%Y", "%d-%m-%y", "%m-%d-%y", "%y-%m-%d", "%m-%Y"]
_DATE_FORMATS += ["%d-%b-%Y", "%d-%b-%y", "%d-%B-%Y", "%b-%d-%Y", "%B-%d-%Y", "%b-%Y", "%B-%Y"]
_CLOCK_FORMATS = ("", "-%H:%M", "-%H:%M:%S", "-%I:%M-%p", "-%I:%M:%S-%p")
_ISO_FORMAT = "ISO 8601"
_FORMATS = [_ISO_FORMAT, *(date + clock for date in _DATE_FORMATS for clock in _CLOCK_FORMATS), *_MONTH_YEAR_FORMATS]
_SPREADSHEET_EPOCH = np.datetime64("1899-12-30", "s")
_UNIX_EPOCH_YEAR = 1970
_YEARS_PER_CENTURY = 100


def parse_times(locations: Sequence[str], texts: Sequence[str], column: str, time_format: str | None) -> TimeTicks:
    """Return the ticks of `texts`, the cells of `column`, which all have one format.

    If `time_format` is None and several formats match, the one that spaces the rows evenly is selected, or else the one
    that puts them in order. `locations` has the file and line of each text, for error messages.
    """
    numeric_ticks = None if time_format else _parse_numeric_times(texts, column)
    if numeric_ticks:
        return numeric_ticks
    candidates = _parse_with_each_format(locations, texts, time_format)
    evenly_spaced = [(unit, ticks) for unit, ticks in candidates if len(set(np.diff(ticks))) == 1]
    ordered = [(unit, ticks) for unit, ticks in candidates if _is_monotonic(ticks)]
    best_candidates = evenly_spaced or ordered or candidates
    if len(best_candidates) > 1:
        raise UserError(
            f"{locations[0]}: the order of day, month and year in {texts[0]} is ambiguous; "
            "set time_format, as in %d/%m/%Y"
        )
    return best_candidates[0]


def _parse_with_each_format(locations: Sequence[str], texts: Sequence[str], time_format: str | None) -> list[TimeTicks]:
    """Return the distinct results of the formats that match all `texts`: `time_format`, or else every known format."""
    dashed_texts = [re.sub("[-/.,年月日 ]+", "-", text).strip("-") for text in texts]
    parsed_columns = []
    max_parsed_count = 0
    for candidate_format in [time_format] if time_format else _FORMATS:
        inputs = texts if time_format or candidate_format == _ISO_FORMAT else dashed_texts
        datetimes = list(_parse_until_error(inputs, candidate_format))
        if len(datetimes) < len(texts):
            max_parsed_count = max(max_parsed_count, len(datetimes))
            continue
        with contextlib.suppress(ValueError):  # 29 February may not exist in the restored century.
            if "%y" in candidate_format:
                datetimes = _restore_centuries(datetimes)
            # Jan-10, Jan-11, ... could also be days without a year, so they count only as successive months.
            if time_format or candidate_format not in _MONTH_YEAR_FORMATS or _has_successive_months(datetimes):
                parsed_columns.append(tuple(datetimes))
    if not parsed_columns:
        raise UserError(
            f"{locations[max_parsed_count]}: {texts[max_parsed_count][:40]!r} is not a time in one unambiguous format "
            "with the other rows; set time_format"
        )
    return [_convert_to_ticks(np.array(datetimes, "datetime64[s]")) for datetimes in dict.fromkeys(parsed_columns)]


def _parse_numeric_times(texts: Sequence[str], column: str) -> TimeTicks | None:
    """Return the ticks of `texts` if all are serial days, Unix times, YYYYMM, quarters or integers; otherwise None."""

    def match_all(pattern: str) -> bool:
        return all(re.fullmatch(pattern, text) for text in texts)

    is_date_column = column in ("date", "日付", "年月日")
    is_datetime_column = column in ("datetime", "timestamp", "日時") and any("." in text for text in texts)
    if (is_date_column or is_datetime_column) and match_all(r"\d{5}(\.\d+)?"):  # Spreadsheet serial days.
        seconds = np.round(np.array(texts, float) * SECONDS_PER_DAY).astype("timedelta64[s]")
        return _convert_to_ticks(_SPREADSHEET_EPOCH + seconds)
    if match_all(r"\d{9,10}"):  # Unix time.
        return _convert_to_ticks(np.array(texts, int).astype("datetime64[s]"))
    if match_all(r"(1[6-9]|20)\d\d(0[1-9]|1[0-2])"):
        return "M", np.array([f"{text[:4]}-{text[4:]}" for text in texts], "datetime64[M]").astype(np.int64)
    if match_all(r"\d{4}[- ]?q[1-4]"):
        return "M", np.array([12 * (int(text[:4]) - _UNIX_EPOCH_YEAR) + 3 * (int(text[-1]) - 1) for text in texts])
    if match_all(r"\d{1,7}"):
        return "", np.array(texts, int)
    return None


def _parse_until_error(texts: Sequence[str], time_format: str) -> Iterator[datetime]:
    """Yield each text as a naive UTC time, and stop at the first one that does not have `time_format`."""
    with contextlib.suppress(ValueError):
        for text in texts:
            if time_format == _ISO_FORMAT:
                date_time = datetime.fromisoformat(text.upper())
            else:
                date_time = datetime.strptime(text, time_format)
            yield date_time.astimezone(UTC).replace(tzinfo=None) if date_time.tzinfo else date_time


def _restore_centuries(datetimes: Sequence[datetime]) -> list[datetime]:
    """Return `datetimes`, parsed from two-digit years, as one continuous span that ends by next year.

    strptime puts every year in 1969-2068, which would split a series that crosses 1969 and swap the two parts.
    """
    two_digit_years = np.array([date_time.year % _YEARS_PER_CENTURY for date_time in datetimes])
    years = np.unwrap(two_digit_years, period=_YEARS_PER_CENTURY)
    if not _is_monotonic(years):
        # The rows are unsorted. The span begins after the longest range of absent years.
        present_years = np.unique(two_digit_years)
        first_year = present_years[np.diff(present_years, prepend=present_years[-1] - _YEARS_PER_CENTURY).argmax()]
        years = first_year + (two_digit_years - first_year) % _YEARS_PER_CENTURY
    years += (datetime.now(UTC).year + 1 - years.max()) // _YEARS_PER_CENTURY * _YEARS_PER_CENTURY
    return [date_time.replace(year=year) for date_time, year in zip(datetimes, years.tolist(), strict=True)]


def _is_monotonic(values: np.ndarray) -> bool:
    differences = np.diff(values)
    return bool((differences >= 0).all() or (differences <= 0).all())


def _has_successive_months(datetimes: Sequence[datetime]) -> bool:
    return len({date_time.month for date_time in datetimes}) > 1 and _is_monotonic(
        np.array(datetimes, "datetime64[M]").view(int)
    )


def _convert_to_ticks(datetimes: np.ndarray) -> TimeTicks:
    """Return ticks in months if all `datetimes` fall on one day of the month or on its last day, else in seconds."""
    months = datetimes.astype("datetime64[M]")
    are_month_ends = ((datetimes + np.timedelta64(1, "D")).astype("datetime64[M]") > months).all()
    if len(set(datetimes - months)) == 1 or are_month_ends:
        return "M", months.astype(np.int64)
    return "s", datetimes.astype(np.int64)
