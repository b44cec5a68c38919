import sqlite3
from datetime import UTC, date, datetime, timedelta

from hypothesis import given, settings
from hypothesis import strategies as st

from ctxunits.pipelines.sources.slices import DataFile, slice_table

START = datetime(2026, 3, 1, tzinfo=UTC)
KINDS = [
    lambda time: int(time.timestamp() * 1000),
    lambda time: time.date(),
    lambda time: time.replace(tzinfo=None),
    lambda time: time.isoformat(),
]
HOURS = st.none() | st.integers(0, 200) | st.sampled_from([-600_000, 24, 48, 2_000_000])
FILES = st.lists(st.tuples(st.lists(HOURS, min_size=1, max_size=3), st.booleans()), max_size=5)


def stored(time):
    return time.isoformat() if isinstance(time, date) else time


def rows_by_slice(files, kind):
    """The rows that each slice's condition gives, by what its version is made from."""
    rows, listed = [], []
    for name, (hours, has_statistics) in files.items():
        times = [None if hour is None else kind(START + timedelta(hours=hour)) for hour in hours]
        rows += [(name, row, stored(time)) for row, time in enumerate(times)]
        known = [time for time in times if time is not None and has_statistics]
        bounds = (min(known), max(known), None in times) if known else ()
        listed.append(DataFile(name, 1, {}, *bounds))
    found, table = {}, sqlite3.connect(":memory:")
    table.execute("CREATE TABLE log (file, row, ts)")
    table.executemany("INSERT INTO log VALUES (?, ?, ?)", rows)
    for one in slice_table(listed, "ts"):
        own = table.execute(f"SELECT file, row FROM log WHERE {one.condition}").fetchall()
        assert {name for name, _ in own} <= {file.stamp for file in one.files}
        found[one.label, frozenset(f.stamp for f in one.files), one.cuts] = own
    assert not found or sum(map(len, found.values())) == len(rows)
    return found


@settings(max_examples=60, derandomize=True, deadline=None)
@given(FILES, FILES, FILES, st.sampled_from(KINDS))
def test_slices_hold_each_row_once_and_keep_their_version_only_with_their_rows(a, b, c, kind):
    kept, gone, new = (
        {f"{n}{at}": f for at, f in enumerate(x)} for n, x in zip("abc", (a, b, c), strict=True)
    )
    before, after = rows_by_slice(kept | gone, kind), rows_by_slice(kept | new, kind)
    assert all(before[key] == after[key] for key in before.keys() & after.keys())


def test_stray_times_make_slices_wider_and_not_reading_quadratic():
    files = [
        DataFile(str(n), 1, {}, date(1970, 1, 1), START.date() + timedelta(n), False)
        for n in range(300)
    ]
    assert sum(len(one.files) for one in slice_table(files, "ts")) <= 3 * len(files)


def test_partitions_by_date_come_before_statistics_and_those_before_other_partitions():
    def labels(partition, column="ts"):
        files = [DataFile("a", 1, partition, START, START, has_nulls=False)]
        return [one.label for one in slice_table(files, column)]

    assert labels({"region": "eu", "year": 2026, "month": 3, "hour": 1}) == ["year=2026,month=3"]
    assert labels({"region": "eu"}) == ["2026-03-01"]
    assert labels({"region": "eu"}, None) == ["region=eu"]
    assert labels({"region": "it's"}, None) == []
