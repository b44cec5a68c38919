import polars as pl

from ctxunits.jobs.engines.embedded import EmbeddedEngine
from ctxunits.jobs.steps.sizing import choose_unit_buckets
from ctxunits.pipelines.stages.rows import Rows
from tests.jobs.engines.test_shuffle_blocks import lists


class Log:
    def __init__(self, rows):
        self.rows = rows

    def read(self):
        yield self.rows, None


def test_a_large_build_keeps_its_rows_on_the_disk_and_hands_little_on():
    rows = lists(0, 3000)
    engine = EmbeddedEngine(memory=rows.size)
    small, _ = engine.scan([Log(rows)], None)
    assert engine.spare_memory == rows.size
    assert not any(piece.is_spilled for piece in small.pieces)

    large, _ = engine.scan([Log(rows), Log(rows)], small)
    assert engine.spare_memory < rows.size / 4
    assert all(piece.is_spilled for piece in large.pieces)
    assert sum(large.reduce(2, lambda _, pieces: len(Rows.concat(pieces)))) == 3 * len(rows)
    engine.close()
    assert engine.spare_memory == rows.size


def test_rows_whose_items_all_differ_weigh_more():
    few = lists(0, 3000)
    many = Rows(few.listed.with_columns(item_id=pl.row_index().cast(pl.String)))
    assert few.load == few.size
    assert many.load > 2 * many.size


def test_large_days_get_smaller_buckets():
    engine = EmbeddedEngine(threads=2)
    assert [choose_unit_buckets(2**31, days, engine) for days in (3, 30)] == [32, 16]
