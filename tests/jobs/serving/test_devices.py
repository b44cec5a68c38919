"""Requests in logs with anonymous ids are given what their logged examples will be."""

import random
from dataclasses import replace

import numpy as np
import pytest

from ctxunits.jobs.build import build
from ctxunits.jobs.config import load_config
from ctxunits.pipelines.online.lake_view import LakeView
from ctxunits.pipelines.online.user_timeline import Timeline
from ctxunits.pipelines.shards.snapshot import Snapshot
from ctxunits.schemas.errors import InputError
from tests.jobs.market import Market
from tests.jobs.serving.stored import assert_store_catches_up, encoder_of
from tests.jobs.serving.test_timeline import assert_same_history, kept_elsewhere, requests_of
from tests.jobs.shop import at
from tests.reference.awkward import DAY, DAYS, MINUTE, USERS
from tests.reference.devices import SHARED, linked_case
from tests.reference.rows import as_text, midnight

pytestmark = pytest.mark.slow

LOGS = ("shown", "scored", "clicks", "buys", "orders", "logins")


@pytest.mark.parametrize("seed", [0, 3])
def test_an_earlier_timeline_and_newer_rows_give_the_later_one(seed, tmp_path):
    case = linked_case(seed, visits=30)
    case.config["actions"]["buy"]["after"] = "click" if seed % 2 else None
    case.config["sources"]["buys"]["unmatched_domain"] = None if seed % 2 else "bought"
    for name in LOGS:
        sound = (row for row in case.records[name] if row["ts"] and row.get("sku", True))
        case.records[name] = [r for r in sound if r["dev"] not in (None, "", "n/a")]
    # One user's rows cannot show that an action of theirs went to a stranger's request.
    for row in (row for name in LOGS for row in case.records[name]):
        if as_text(row.get("req")) not in (None, "n/a"):
            row["req"] = None if row["dev"] in SHARED else f"{row['dev']}/{row['req'].strip()}"
    config = load_config(case.write(tmp_path, order=0))

    def lake_as_of(name, time):
        output, as_of = str(tmp_path / name), replace(case, as_of=time).as_of_time
        build(config.model_copy(update={"output": output}), as_of=as_of, override="awkward logs")
        return LakeView(output, config)

    earlier = lake_as_of("earlier", midnight(DAYS[2], config.timezone) + 20 * MINUTE)
    later = lake_as_of("later", midnight(DAYS[-1], config.timezone) + 30 * DAY)
    encoder = encoder_of(config, earlier)
    newer = {name: [r for r in case.records[name] if r["ts"] >= earlier.until] for name in LOGS}
    for user in USERS:
        expected = later.timeline(user, midnight(DAYS[-1], config.timezone) + 30 * DAY)
        assert_same_history(encoder.extend(earlier.timeline(user), newer), expected)
        rows = [(name, row) for name, rows in newer.items() for row in rows] * 2
        random.Random(seed).shuffle(rows)
        timeline = earlier.timeline(user)
        for part in (rows[start::3] for start in range(3)):
            by_source = {name: [row for own, row in part if own == name] for name in LOGS}
            timeline = encoder.extend(timeline, by_source)
        assert_same_history(timeline, expected)
        assert_same_history(kept_elsewhere(config, timeline), expected)
    requests = requests_of(newer, "uid", "dev")
    assert_store_catches_up(tmp_path / "store", config, earlier, later, newer, requests)


@pytest.fixture(scope="module")
def visit(tmp_path_factory):
    """A lake that ends before a login, and the example of a request after it."""
    market = Market(tmp_path_factory.mktemp("visit"))
    market.settings["features"] = {"derived": {"item_statistics": False}}
    market.show(at(1, 20), "r1", "phone").click(at(1, 20, 1), "r1", "phone")
    market.show(at(1, 23), "other", "tablet", "bo").click(at(1, 23, 1), "other", "tablet", "bo")
    market.log_in(at(1, 23), "tablet", "bo").order(at(1, 23, 2), "tablet", "bo")
    market.build()
    encoder = encoder_of(market.config, LakeView(market.config.output, market.config))
    market.log_in(at(2, 9), "phone", "ann").order(at(2, 9, 5), None, "ann")
    market.show(at(2, 10), "r2", "phone").build()
    snapshot = Snapshot.open(market.config.output, "2026-03-02")
    (logged,) = (snapshot.gatherer(block).batch() for block in snapshot.blocks())
    history = {name: market.rows[name][-1:] for name in ("logins", "orders")}
    return (
        encoder,
        {"fields": {}, "candidates": market.rows["shown"][-2:], "history": history},
        logged,
    )


def test_an_anonymous_request_after_a_new_login_is_encoded_as_its_logged_example(visit):
    encoder, request, logged = visit
    batch = encoder.encode(request).batch
    assert batch.items.feedback.max() == 0b11
    for part in ("example_ids", "units", "items"):
        one, other = (getattr(b.map(np.ndarray.tolist), part) for b in (batch, logged))
        assert repr(one) == repr(other)


def test_a_request_is_its_devices_until_a_link_is_known(visit):
    encoder, request, _ = visit
    assert encoder.encode(request | {"history": {}}).candidates.user_id == "phone"
    on_tablet = [row | {"dev": "tablet"} for row in request["candidates"]]
    assert encoder.encode({"candidates": on_tablet}).candidates.user_id == "bo"
    kept = encoder.extend(Timeline(encoder.config, "ann"), request["history"])
    kept = kept_elsewhere(encoder.config, kept)
    assert len(kept) == 1
    assert encoder.encode(request | {"history": {}}, kept).candidates.user_id == "ann"
    with pytest.raises(InputError, match="its user is bo, and the timeline's ann"):
        encoder.encode({"candidates": on_tablet}, kept)


def test_a_login_among_actions_counts_as_a_link_though_it_has_no_item(visit):
    encoder, request, _ = visit
    history = {"orders": [request["history"]["logins"][0] | {"sku": None}]}
    assert encoder.encode(request | {"history": history}).candidates.user_id == "ann"
