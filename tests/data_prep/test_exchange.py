"""The routing of sorted tables to their destinations."""

import itertools

import numpy as np
import pytest

from lexkiln.data_prep import exchange

ROW_COUNT = 2
VALUE_RANGE = 1000


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(exchange, "MAX_FAN_IN", 4)
    monkeypatch.setattr("lexkiln.storage.sync_path", lambda path: None)
    return exchange.TableStore(tmp_path, "keys", ROW_COUNT)


def route_random_tables(store, table_count, destination_count, column_count):
    """Return all the columns, the boundaries, and the columns that each destination reads."""
    rng = np.random.default_rng(table_count)
    tables = rng.integers(VALUE_RANGE, size=(table_count, ROW_COUNT, column_count), dtype=np.uint64)
    results = [store.write_table(index, exchange.sort_columns(table)) for index, table in enumerate(tables)]
    boundaries = [VALUE_RANGE * index // destination_count for index in range(destination_count + 1)]
    selections = exchange.route_tables(store, store.list_tables(results), boundaries, itertools.count(table_count), map)
    return np.concatenate(tables, axis=1), boundaries, list(map(store.read_columns, selections))


@pytest.mark.parametrize("column_count", [1, 30])
@pytest.mark.parametrize(("table_count", "destination_count"), [(1, 1), (3, 20), (20, 3), (5, 5), (23, 18)])
def test_route_tables_delivers_each_column_once(table_count, destination_count, column_count, store):
    columns, boundaries, delivered = route_random_tables(store, table_count, destination_count, column_count)
    for (start, stop), actual in zip(itertools.pairwise(boundaries), delivered, strict=True):
        expected = [column for column in columns.T.tolist() if start <= column[0] < stop]
        assert sorted(actual.T.tolist()) == sorted(expected)


@pytest.mark.parametrize(("count", "pass_count"), [(4, 1), (16, 2), (64, 3)])
def test_route_tables_bounds_reads_and_memory_of_each_task(count, pass_count, store, monkeypatch):
    table_counts = []
    column_counts = []
    read_columns = exchange.TableStore.read_columns

    def record_read(self, selection):
        columns = read_columns(self, selection)
        table_counts.append(len(selection.tables))
        column_counts.append(columns.shape[1])
        return columns

    monkeypatch.setattr(exchange.TableStore, "read_columns", record_read)
    route_random_tables(store, count, count, column_count=200)
    assert table_counts == [exchange.MAX_FAN_IN] * count * pass_count
    assert max(column_counts) < 2 * 200
