"""The stages that find users take a flood in small frames, and decide as if they held it whole."""

from functools import partial

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from ctxunits.jobs.config import parse_config
from ctxunits.jobs.engines.shuffle_blocks import ShuffleBlock, unpack
from ctxunits.pipelines.shards.hashing import hash_id
from ctxunits.pipelines.stages import logins, requests, spool, users
from ctxunits.pipelines.stages.rows import Rows
from ctxunits.schemas.config.base import DAY, MINUTE

FRAME = 64
COLUMNS = {"request_id": "r", "user_id": "u", "item_id": "i", "time": "t"}


def config_of(*roles):
    sources = {role: {"role": role, "path": f"{role}.csv", "columns": COLUMNS} for role in roles}
    sources["actions"]["action"] = "click"
    if "requests" in roles:
        sources["requests"]["columns"] = {"request_id": "r", "user_id": "u", "time": "t"}
    units = {"max_pause": "20m", "max_span": "50m"}
    return parse_config({"sources": sources, "units": units}, "pipeline.yaml")


def flood(config, seed, request_ids, user_ids, items):
    """Pieces of 40 rows. Times are whole minutes, so that many are tied."""
    rng = np.random.default_rng(seed)

    def piece(source):
        ids = {"request_id": request_ids, "user_id": user_ids, "item_id": range(items)}
        drawn = {
            name: [values[place] for place in rng.integers(len(values), size=40)]
            for name, values in ids.items()
        }
        rows = pl.DataFrame(drawn, strict=False).cast(pl.String)
        rows = rows.with_columns(time=rng.integers(DAY // MINUTE, size=40) * MINUTE)
        if source == "actions":
            rows = rows.with_columns(action=pl.lit("click"))
        return Rows.of_source(config, source, 0, rows, pl.DataFrame())

    counts = {"exposures": 10, "candidates": 1, "actions": 3, "requests": 2}
    return [piece(source) for source in config.sources for _ in range(counts[source])]


@pytest.fixture
def largest(monkeypatch):
    """Lowers the size of a frame, and notes the most rows that any kernel is given."""
    sizes = []

    def noting(kernel, rows, *others, **options):
        sizes.append(len(rows))
        return kernel(rows, *others, **options)

    monkeypatch.setattr(spool, "_FRAME_ROWS", FRAME)
    for module, name in [
        (users, "form_units"),
        (users, "search"),
        (requests, "search"),
        (logins, "search"),
        (logins, "any_between"),
    ]:
        monkeypatch.setattr(module, name, partial(noting, getattr(module, name)))
    return sizes


def assert_as_if_whole(stage, pieces, sizes):
    whole = Rows.concat(stage([Rows.concat(pieces)]))
    held = max(sizes)
    sizes.clear()
    results = list(stage(pieces))
    assert max(sizes) < min(held, 5 * FRAME)
    assert max(map(len, results)) <= FRAME
    for part, rows in Rows.concat(results).parts.items():
        # An ambiguous action may be counted in the bucket of any user that it fits.
        both = (f.drop(["user_hash"] * (part == "rejected")) for f in (rows, whole.parts[part]))
        assert_frame_equal(*both, check_row_order=False, check_column_order=False)
    return whole


@pytest.mark.parametrize(
    ("user_ids", "items"),
    [(["bot", "ann", None], 1), (["bot", None], 9), ([*map(str, range(50)), None], 4)],
)
def test_a_flood_under_one_request_id(user_ids, items, largest):
    config = config_of("exposures", "candidates", "actions")
    pieces = flood(config, items, ["same"], user_ids, items)
    whole = assert_as_if_whole(partial(users.resolve_pieces, config=config), pieces, largest)
    assert len(whole.rejected)
    assert whole.actions["tier"].n_unique() > 1


def test_a_flood_under_one_request_id_with_a_source_of_requests(largest):
    config = config_of("exposures", "actions", "requests")
    pieces = flood(config, 0, ["same"], [*map(str, range(9)), *[None] * 3], 5)
    stage = partial(users.resolve_pieces, config=config, forgotten={hash_id("3")})
    whole = assert_as_if_whole(stage, [*pieces, pieces[-1]], largest)
    assert {"duplicate", "ambiguous", "nothing shown"} <= {*whole.rejected["reason"]}


@pytest.mark.parametrize("items", [1, 30])
def test_one_users_flood_with_no_request_ids(items, largest):
    config = config_of("exposures", "actions")
    pieces = flood(config, 0, [None], ["bot"], items)
    whole = assert_as_if_whole(partial(users.rate_pieces, config=config), pieces, largest)
    assert len(whole.actions) == 120


@pytest.mark.parametrize("count", [2, 300])
def test_logins_are_found_in_one_users_flood(count, largest):
    config = config_of("exposures", "actions")
    pieces = flood(config, 0, [*map(str, range(count))], ["bot"], 3)
    blocks = [ShuffleBlock.of(piece).heads() for piece in pieces]
    pieces = [unpack([block]) for block in blocks]
    whole = logins.foreign_requests(config, 1000, 0, [unpack(blocks)])
    largest.clear()
    assert logins.foreign_requests(config, 1000, 0, pieces).tolist() == whole.tolist()
    assert max(largest) <= FRAME
    assert count == 2 or len(whole)
