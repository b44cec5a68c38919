"""Units of several days merge by when they became known, with the tie order of the rules."""

import numpy as np
import pyarrow as pa
import pytest

from ctxunits.pipelines.shards.join import Part, join
from ctxunits.pipelines.shards.outline import decode_outline, encode_outlines, outline_of
from ctxunits.pipelines.shards.timelines import ExampleRules, Timelines

MIDNIGHT = 100


def day(*units):
    """Units of one item each, from their user, time, `known`, domain, request and item."""
    names = ("user_id", "time", "known", "domain", "request_id", "item_id")
    table = pa.table(dict(zip(names, map(list, zip(*units, strict=True)), strict=True)))
    return Timelines(
        table.drop_columns("item_id").append_column("rows", [[1] * len(units)]),
        table.select(["item_id", "time"]),
    )


def outlined(timelines):
    outline = outline_of(timelines, (), np.array([MIDNIGHT]), contested=np.array([110, 130]))
    members = encode_outlines([outline])
    return decode_outline({name: pa.py_buffer(data) for name, data in members.items()})


@pytest.mark.parametrize("as_part", [Part.of, outlined])
@pytest.mark.parametrize(
    ("rival", "goes_first"),
    [
        (("feed", "9", "z"), True),
        (("search", "1", "a"), False),
        (("orders", None, "z"), True),
        (("orders", "5", "a"), True),
        (("orders", "5", "m"), False),
    ],
)
def test_a_unit_known_after_midnight_takes_its_place_in_the_next_day(as_part, rival, goes_first):
    first = day(
        ("ann", 10, 10, "feed", "1", "a"),
        ("ann", 95, 110, "orders", "5", "m"),
        ("ann", 99, 130, "feed", "2", "a"),
    )
    second = day(("ann", 105, 105, "feed", "3", "a"), ("ann", 110, 110, *rival))
    joined = join([as_part(first), Part.of(second, wanted=True)])
    tied = [110, 95] if goes_first else [95, 110]
    assert joined.units.numbers("time", np.int64).tolist() == [10, 105, *tied, 99]


def test_only_what_the_wanted_units_can_see_is_kept():
    base = day(
        *(("ann", time, time, "feed", "1", f"a{time}") for time in (10, 20, 30, 40, 120)),
        ("bo", 50, 50, "feed", "2", "b"),
        (None, 60, 60, "feed", "3", "c"),
    )
    layer = day(("ann", 150, 150, "feed", "4", "new"))
    parts = [Part.of(base, until=MIDNIGHT), Part.of(layer, wanted=True)]

    def items(window):
        joined = join(parts, ExampleRules(max_units=2), window)
        return joined.timelines().items["item_id"].to_pylist()

    assert items(window=0) == ["a30", "a40", "new"]
    assert items(window=130) == ["a20", "a30", "a40", "new"]
