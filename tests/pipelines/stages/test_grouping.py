import numpy as np
import polars as pl
import pytest

from ctxunits.pipelines.stages.grouping import group_ids, hashes, order_by, ranks_of
from ctxunits.pipelines.stages.rows import bucket_of, hash_range

SIZES = [(0, 1), (1, 1), (500, 3), (20_000, 5_000)]


@pytest.mark.parametrize(("rows", "distinct"), SIZES)
def test_groups_are_numbered_as_they_first_appear(rows, distinct):
    first, second = np.random.default_rng(0).integers(0, [[distinct], [2]], (2, rows)) << 40
    numbers = {}
    expected = [numbers.setdefault(pair, len(numbers)) for pair in zip(first, second, strict=True)]
    assert group_ids(first, second).tolist() == expected


@pytest.mark.parametrize(("rows", "distinct"), SIZES)
def test_the_order_is_that_of_a_stable_sort(rows, distinct):
    groups, *keys = np.random.default_rng(1).integers(0, [[distinct], [4], [4], [4]], (4, rows))
    assert order_by(groups, *keys).tolist() == np.lexsort([*keys[::-1], groups]).tolist()


def test_ranks_sort_as_the_text_does():
    texts = pl.Series(["b", "10", "搜", "9", "B", "b"])
    assert ranks_of(hashes(texts), texts).tolist() == [3, 0, 4, 1, 2, 3]


@pytest.mark.parametrize("buckets", [1, 2, 3, 7, 1000])
def test_the_ranges_of_the_buckets_tile_all_hashes(buckets):
    least, greatest = np.array([hash_range(bucket, buckets) for bucket in range(buckets)]).T
    assert (least[0], greatest[-1]) == (-(2**63), 2**63 - 1)
    assert (least[1:] == greatest[:-1] + 1).all()
    for edge in (least, greatest):
        assert bucket_of(edge, buckets).tolist() == list(range(buckets))
