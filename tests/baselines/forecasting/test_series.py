"""Reading of time series from tables in the formats that users save."""

import numpy as np
import pytest

from lexkiln.baselines.forecasting.series import read_time_series
from lexkiln.baselines.text.config import TimeSeriesReadConfig
from lexkiln.errors import UserError
from support.toys import write_text_file

DATES = ["2020-01-30", "2020-01-31", "2020-02-01", "2020-02-02"]


def read_series_text(tmp_path, text, **settings):
    return read_time_series(write_text_file(tmp_path / "series.csv", text), TimeSeriesReadConfig(**settings))


@pytest.mark.parametrize(
    "text",
    [
        "date,value\n2020-01-30,1.5\n2020-01-31,2\n2020-02-02,4",
        '\ufeffSales, by day\r\n\r\n"Value";"DATE"\r\n'
        "4;02.02.2020\r\n;01.02.2020\r\n2;31.01.2020\r\n1,5;30.01.2020\r\n;\r\n",
        "Date\tv\n1/30/20\t1.5\n1/31/20\t2\n2/1/20\tNA\n2/2/20\t4\n",
        "date,v,remarks\n43860,1.5,a spreadsheet's days\n43861,2,\n43863,4,\n",
        "timestamp,v\n1580342400,1.5\n1580428800,2\n1580601600,4\n",
        "日付,売上\n2020年1月30日,１.５\n2020年1月31日,2\n2020年2月2日,4\n",
        "time,v\n2020-01-30T09:00+09:00,1.5\n2020-01-31T00:00Z,2\n2020-02-02 00:00,4\n",
    ],
)
def test_read_time_series_is_independent_of_file_format(text, tmp_path):
    series = read_series_text(tmp_path, text)
    assert series.format_timestamps(np.arange(4)) == DATES
    assert series.forward_filled_values.tolist() == [1.5, 2, 2, 4]
    assert np.isnan(series.values).tolist() == [False, False, True, False]


@pytest.mark.parametrize(
    "dates",
    [
        ("2020-01", "2020-02"),
        ("1/31/2020", "2/29/2020"),
        ("Jan 2020", "Feb 2020"),
        ("202001", "202002"),
        ("Jan-20", "Feb-20"),
    ],
)
def test_read_time_series_detects_monthly_step(dates, tmp_path):
    series = read_series_text(tmp_path, "month,v\n" + "".join(f"{date},1\n" for date in dates))
    assert series.format_timestamps(np.array([2])) == ["2020-03"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("date,v\n01/02/2020,1\n01/03/2020,2\n", "order of day, month and year in 01/02/2020 is ambiguous"),
        ("date,v\n2020-01-01,1\n2020-01-02,2\nSoon,3\n", "line 4: 'soon' is not a time"),
        ("date,v\nJan-10,1\nJan-11,2\nJan-12,3\n", "set time_format"),
        ("date,v\nJan-30,1\nJan-31,2\nFeb-01,3\n", "set time_format"),
        ("date,v\n20/01/13,1\n20/01/14,2\n20/01/15,3\n", "is ambiguous; set time_format"),
        ("date;v\n2020-01-01;1.250\n2020-01-02;1.375\n", "line 2: .*1.250 .*set decimal_mark"),
        ("date,v\n2020-01-01,1\n2020-01-02,2\n2020-01-02,3\n", "line 4: duplicate time"),
        ("date,v\n2020-01-01,1\n2020-01-02,2\n2020-01-03,2\n9020-01-01,3\n", "line 5: .* half of the values are miss"),
        ("date,v\n2020-01-01,1\n2020-01-02,lots\n", "line 3: the value 'lots'"),
        ("date,a,b\n2020-01-01,1,2\n", "set value_key"),
        ("2020-01-01,1\n2020-01-02,2\n", "columns=date,value"),
    ],
)
def test_read_time_series_rejects_ambiguous_or_invalid_file(text, message, tmp_path):
    with pytest.raises(UserError, match=message):
        read_series_text(tmp_path, text)


@pytest.mark.parametrize(("first_year", "last_year"), [(1900, 1983), (1950, 1965), (1985, 2015), (1880, 2005)])
@pytest.mark.parametrize("settings", [{}, {"time_format": "%m/%d/%y"}])
@pytest.mark.parametrize("direction", [1, -1])
def test_read_time_series_restores_centuries(first_year, last_year, settings, direction, tmp_path):
    years = range(first_year, last_year + 1)
    rows = [f"{month:02}/15/{year % 100:02},{year}\n" for year in years for month in (1, 7)]
    series = read_series_text(tmp_path, "date,v\n" + "".join(rows[::direction]), **settings)
    assert series.format_timestamps(np.array([0])) == [f"{first_year}-01"]
    assert series.values.tolist() == np.repeat(years, 2).tolist()


def test_read_time_series_restores_centuries_of_unsorted_rows(tmp_path):
    rows = [f"06/15/{year % 100:02},{year}\n" for year in np.random.default_rng(0).permutation(range(1900, 1984))]
    assert read_series_text(tmp_path, "date,v\n" + "".join(rows)).values.tolist() == list(range(1900, 1984))


@pytest.mark.parametrize(
    "text",
    [
        "date;v\n2020-01-30;998\n2020-01-31;1.000\n2020-02-01;1.002\nTotal;3.000\n",
        'date,v\n2020-01-30,998\n2020-01-31,"1,000"\n2020-02-01,"1,002.00"\n合計,7\n',
        "日付,v\n20/01/30,998\n20/01/31,1 000\n20/02/01,1002\n",
    ],
)
def test_read_time_series_parses_thousands_separators_and_drops_totals(text, tmp_path):
    series = read_series_text(tmp_path, text)
    assert series.format_timestamps(np.arange(3)) == DATES[:3]
    assert series.values.tolist() == [998, 1000, 1002]


def test_read_time_series_parses_fractional_serial_days(tmp_path):
    series = read_series_text(tmp_path, "timestamp,v\n43860.4583333333,1\n43860.5,2\n")
    assert series.format_timestamps(np.arange(2)) == ["2020-01-30T11:00:00", "2020-01-30T12:00:00"]
