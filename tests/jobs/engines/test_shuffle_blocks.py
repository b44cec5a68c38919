import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from ctxunits.jobs.engines.base import choose_buckets
from ctxunits.jobs.engines.embedded import EmbeddedEngine
from ctxunits.jobs.engines.shuffle_blocks import ShuffleBlock, deal, unpack
from ctxunits.pipelines.stages.rows import Rows, bucket_of, keys_of, with_user_hash


def lists(seed, count):
    """Lists whose rows share a request and a query, but for one late row's query."""
    rng = np.random.default_rng(seed)
    request = np.arange(count).repeat(rng.integers(1, 9, count))
    rows = pl.DataFrame({"request": request + 10_000 * seed}).select(
        request_id=pl.format("request number {}", "request"),
        user_id=pl.when(pl.col("request") % 11 > 0).then((pl.col("request") % 37).cast(pl.String)),
        item_id=pl.Series(rng.integers(0, 50, len(request))).cast(pl.String),
        time=pl.when(pl.col("request") % 13 > 0).then(pl.col("request") // 2),
        query=pl.when(pl.int_range(pl.len()) != 1500).then(pl.format("q{}", "request")),
        zero=pl.Series(rng.choice([0.0, -0.0], len(request))),
    )
    return Rows(listed=with_user_hash(rows))


@pytest.mark.parametrize("key", ["user", "request"])
@pytest.mark.parametrize("buckets", [1, 7])
def test_dealing_gives_each_bucket_exactly_its_rows(key, buckets):
    pieces = [lists(seed, count) for seed, count in enumerate([1, 2, 600, 3000, 30_000])]
    everything = pl.concat(piece.listed for piece in pieces)
    blocks = (ShuffleBlock.decode(ShuffleBlock.of(piece).encode()) for piece in [Rows(), *pieces])
    shares = [(b, ShuffleBlock.decode(share.encode())) for b, share in deal(blocks, key, buckets)]

    for bucket in range(buckets):
        found = unpack(share for b, share in shares if b == bucket).listed
        expected = everything.filter(bucket_of(keys_of(everything, key), buckets) == bucket)
        assert_frame_equal(
            *(rows.cast({"zero": pl.String}) for rows in (found, expected)),
            check_row_order=False,
            check_column_order=False,
        )


def test_a_list_holds_its_repeated_values_once():
    rows = lists(0, 3000)
    assert ShuffleBlock.of(rows).size < 0.6 * rows.size


def test_small_parcels_are_merged_so_that_shares_do_not_multiply():
    blocks = [ShuffleBlock.of(lists(seed, 100)) for seed in range(25)]
    assert len(list(deal(blocks, "user", 4))) == 4


def test_buckets_are_a_power_of_two_that_grows_with_the_rows():
    sizes = [0, 2**20, 2**26, 2**31, 2**35]
    engine = EmbeddedEngine(threads=3)
    assert [choose_buckets(size, engine) for size in sizes] == [1, 1, 4, 16, 256]
