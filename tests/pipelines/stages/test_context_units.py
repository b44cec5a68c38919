"""One rule at a time, on a few rows. `tests/reference` tries them all together on awkward logs."""

from collections import Counter

import polars as pl
import pytest

from ctxunits.jobs.config import parse_config
from ctxunits.pipelines.sources import SourceReader
from ctxunits.pipelines.stages.context_units import make_context_units
from ctxunits.pipelines.stages.coverage import Coverage
from ctxunits.pipelines.stages.ledger import Origins
from ctxunits.pipelines.stages.rows import Rows
from ctxunits.pipelines.stages.users import settle_users
from ctxunits.schemas.config.base import DAY, HOUR, MINUTE, SECOND

NOON = 1_772_366_400_000
SHORT = {"request_id": "r", "user_id": "u", "item_id": "i", "time": "t", "position": "p"}
SHORT |= {"action": "a", "label_time": "lt"}


def source(role, header, *rows, **keys):
    """`t` and `lt` are milliseconds after noon."""
    frame = pl.DataFrame(rows, header.split(), orient="row")
    frame = frame.with_columns(pl.col(name) + NOON for name in ("t", "lt") if name in frame)
    columns = {key: name for key, name in SHORT.items() if name in frame}
    return {"role": role, "path": "unread", "columns": columns, **keys}, frame


def make(sources, whole_until=DAY, **settings):
    """The units in order of time, and the rows of each source and ledger entry."""
    written = {name: keys for name, (keys, _) in sources.items()}
    config = parse_config({"sources": written, **settings}, "pipeline.yaml")
    pieces = []
    for name, (_, frame) in sources.items():
        mapped = SourceReader(config, name).map(frame, name)
        pieces.append(Rows.of_source(config, name, 0, mapped.rows, mapped.rejected))
    rows = settle_users(Rows.concat(pieces), config)
    coverage = Coverage(dict.fromkeys(config.actions, NOON + whole_until))
    made = make_context_units([rows], Origins(config, ["log"], [None]), coverage)
    ledger = Counter()
    for name, entry, count in made.ledger.select("source", "entry", "rows").iter_rows():
        ledger[name, entry] += count
    return pl.DataFrame(made.units).sort("time", "user_id").to_dicts(), ledger


def of_items(units, column):
    return [item[column] for unit in units for item in unit["items"]]


def known(units, column):
    return [time and time - NOON for time in of_items(units, column)]


def test_a_served_list_and_the_clients_impressions_count_each_item_once():
    served = source("exposures", "r u i t p", ("r", "u", "a", 0, 1), ("r", "u", "b", 0, 2))
    seen = source("exposures", "r u i t", ("r", "u", "b", 900), ("r", "u", "a", 300))
    units, ledger = make({"served": served, "seen": seen})
    assert (of_items(units, "item_id"), of_items(units, "position")) == (["a", "b"], [1, 2])
    assert (ledger["served", "kept"], ledger["seen", "duplicate"]) == (2, 2)


def test_a_window_may_run_from_the_click():
    shown = source("exposures", "r u i t", *(("r", "u", item, 0) for item in "abc"))
    clicks = [("r", "u", item, 20 * MINUTE, "click") for item in "ab"]
    times = {"a": 75 * MINUTE, "b": 81 * MINUTE, "c": 10 * MINUTE}
    orders = [("r", "u", item, time, "order") for item, time in times.items()]
    sources = {"shown": shown, "did": source("actions", "r u i t a", *clicks, *orders)}
    actions = {"click": {"window": "30m"}, "order": {"window": "1h", "after": "click"}}
    units, _ = make(sources, whole_until=89 * MINUTE, actions=actions)
    assert known(units, "action_order") == [75 * MINUTE, None, None]
    assert (of_items(units, "masked_click")[0], of_items(units, "masked_order")[0]) == (False, True)


def test_an_action_answers_any_showing_and_the_window_closes_after_the_last():
    shown = source("exposures", "r u i t", *(("r", "u", "a", n * 40 * MINUTE) for n in range(3)))
    clicks = source("actions", "r u i t", ("r", "u", "a", 45 * MINUTE), action="click")
    for whole_until, masked in ((109 * MINUTE, True), (110 * MINUTE, False)):
        units, _ = make({"shown": shown, "clicks": clicks}, whole_until)
        assert known(units, "action_click") == [45 * MINUTE]
        assert of_items(units, "masked_click") == [masked]


def test_labels_of_repeated_rows_are_joined_each_known_from_its_own_time():
    served = source("exposures", "r u i t", ("r", "u", "a", 0), ("r", "u", "b", 0))
    rows = [("r", "u", "a", 5, 0), ("r", "u", "a", 9, 1), ("r", "u", "a", 20, 1)]
    seen = source("exposures", "r u i t hit", *rows, labels={"click": "hit"}, label_delay="1s")
    units, _ = make({"served": served, "seen": seen}, whole_until=0)
    assert known(units, "action_click") == [1009, None]
    assert of_items(units, "masked_click") == [False, True]


def test_a_window_runs_from_any_of_the_clicks():
    shown = source("exposures", "r u i t", ("r", "u", "a", 0))
    rows = [
        ("r", "u", "a", n * MINUTE, name)
        for n, name in ((1, "click"), (25, "click"), (80, "order"))
    ]
    actions = {"click": {}, "order": {"window": "1h", "after": "click"}}
    units, _ = make({"shown": shown, "did": source("actions", "r u i t a", *rows)}, actions=actions)
    assert known(units, "action_order") == [80 * MINUTE]


@pytest.mark.parametrize(
    ("other_row", "follows"),
    [
        (("r", "third", "b", 0), True),
        (("r", "customer", "b", 5 * MINUTE), True),
        (("r", "third", "a", 0), False),
        (("r", "customer", "b", 0), False),
    ],
)
def test_an_action_after_a_login_goes_to_the_one_unit_that_fits(other_row, follows):
    shown = source("exposures", "r u i t", ("r", "device", "a", -1), other_row)
    clicks = source("actions", "r u i t", ("r", "customer", "a", MINUTE), action="click")
    units, ledger = make({"shown": shown, "clicks": clicks})
    assert known(units, "action_click") == [2 * MINUTE if follows else None, None]
    assert [ledger["clicks", entry] for entry in ("kept", "user differs")] == [follows, follows]


def test_unmatched_actions_can_be_kept_as_events():
    shown = source("exposures", "r u i t", ("r", "u", "a", 0))
    rows = [("r", "u", "a", 5), (None, "u", "z", HOUR), (None, "u", "z", HOUR), ("q", None, "z", 0)]
    clicks = source("actions", "r u i t", *rows, action="click", unmatched_domain="direct")
    units, ledger = make({"shown": shown, "clicks": clicks})
    assert [(unit["domain"], unit["target"]) for unit in units] == [
        ("default", True),
        ("direct", False),
    ]
    assert known(units, "action_click") == [5, HOUR + MINUTE]
    assert [ledger["clicks", entry] for entry in ("kept", "duplicate", "orphan action")] == [
        2,
        1,
        1,
    ]


def test_an_action_at_another_position_counts_and_is_reported():
    shown = source("exposures", "r u i t p", ("r", "u", "a", 0, 1), ("r", "u", "b", 0, 2))
    rows = [("r", "u", "a", 5, 1), ("r", "u", "b", 6, 3)]
    units, ledger = make(
        {"shown": shown, "clicks": source("actions", "r u i t p", *rows, action="click")}
    )
    assert (known(units, "action_click"), ledger["clicks", "position differs"]) == ([5, 6], 1)


def test_an_action_is_ambiguous_between_an_anonymous_request_and_its_own_user():
    shown = source("exposures", "r u i t", ("r", None, "a", 0), (None, "u", "a", 1))
    clicks = source("actions", "r u i t", ("r", "u", "a", 5), action="click")
    units, ledger = make({"shown": shown, "clicks": clicks})
    assert (known(units, "action_click"), ledger["clicks", "ambiguous"]) == ([None, None], 1)


def test_a_source_of_requests_gives_user_time_and_context():
    asked = source("requests", "r u t query", ("r", "u", 7, "tea"), ("empty", "u", 9, "zzz"))
    shown = source("exposures", "r i", ("r", "a"), ("unasked", "a"))
    features = {"context": {"query": "text"}}
    [unit], ledger = make({"asked": asked, "shown": shown}, features=features)
    assert (unit["user_id"], unit["time"] - NOON, unit["feature_query"]) == ("u", 7, "tea")
    assert (ledger["asked", "nothing shown"], ledger["shown", "no time"]) == (1, 1)


@pytest.mark.parametrize(("header", "taken"), [("r u t query", None), ("r u - query", "tea")])
def test_a_request_stamped_after_its_rows_gives_them_nothing(header, taken):
    asked = source("requests", header, ("r", "u", 8, "tea"))
    shown = source("exposures", "r i t", ("r", "a", 7))
    features = {"context": {"query": "text"}}
    [unit], ledger = make({"asked": asked, "shown": shown}, features=features)
    assert (unit["user_id"], unit["feature_query"]) == (taken and "u", taken)
    assert ledger["asked", "kept" if taken else "outside window"] == 1


def test_a_row_with_no_time_takes_the_first_of_a_repeated_request():
    asked = source("requests", "r u t", ("r", "u", 9), ("r", "u", 7))
    [unit], _ = make({"asked": asked, "shown": source("exposures", "r i", ("r", "a"))})
    assert unit["time"] - NOON == 7


@pytest.mark.parametrize(("stated", "delay"), [({}, 30 * MINUTE), ({"label_delay": "2m"}, 120_000)])
def test_a_rows_label_and_outcome_are_known_together(stated, delay):
    rows = [("r", "u", "a", 0, 1, 40.0), ("r", "u", "b", 0, 0, 2.0)]
    shown = source("exposures", "r u i t liked watch", *rows, labels={"click": "liked"}, **stated)
    features = {"item": {"watch": {"kind": "numeric", "outcome": True}}}
    units, _ = make({"shown": shown}, whole_until=0, features=features)
    assert (known(units, "action_click"), known(units, "known_watch")) == (
        [delay, None],
        2 * [delay],
    )
    assert of_items(units, "masked_click") == [False, False]


def test_the_delay_to_the_next_action_waits_for_its_horizon():
    times = (0, 2 * HOUR, 4 * HOUR, 6 * HOUR)
    shown = source("exposures", "r u i t", *((f"r{time}", "u", "a", time) for time in times))
    clicks = source("actions", "r u i t", ("r0", "u", "a", 30 * SECOND), action="click")
    rows = [("u", "z", time + MINUTE) for time in times[2:]] + [("other", "z", 2 * HOUR)]
    sources = {"shown": shown, "clicks": clicks, "orders": source("events", "u i t", *rows)}
    units, _ = make(sources, whole_until=6 * HOUR + 30 * MINUTE)
    assert of_items([unit for unit in units if unit["target"]], "delay") == [30, None, 60, None]


def test_a_users_rows_past_the_daily_limit_are_set_aside():
    flood = [(f"r{row}", "bot", "a", row) for row in range(1000)]
    others = [("next", "bot", "a", DAY), ("r", "ann", "a", 500)]
    shown = source("exposures", "r u i t", *flood[::-1], *others)
    units, ledger = make({"shown": shown}, limits={"rows_per_user_day": 3})
    assert [unit["request_id"] for unit in units] == ["r0", "r1", "r2", "r", "next"]
    assert ledger["shown", "heavy user"] == 997


def test_a_flood_is_set_aside_piece_by_piece_whatever_its_order():
    keys, frame = source(
        "exposures", "r u i t", *((f"r{n}", "bot", "a", n // 2) for n in range(900))
    )
    settings = {"sources": {"shown": keys}, "limits": {"rows_per_user_day": 5}}
    config = parse_config(settings, "pipeline.yaml")
    rejected, held = [], []

    def pieces():
        for number, piece in enumerate(
            frame.sample(fraction=1, shuffle=True, seed=0).iter_slices(100)
        ):
            held.append(100 * number - sum(map(len, rejected)))
            mapped = SourceReader(config, "shown").map(piece, "shown")
            yield Rows.of_source(config, "shown", 0, mapped.rows, mapped.rejected)

    origins = Origins(config, ["log"], [None])
    made = make_context_units(pieces(), origins, Coverage({}), keep_rejected=rejected.append)
    # The sixth row shares its time with the fifth.
    assert sorted(made.units["request_id"].to_pylist()) == ["r0", "r1", "r2", "r3"]
    assert pl.concat(rejected)["request_id"].n_unique() == 896
    assert dict(made.ledger.select("entry", "rows").rows()) == {
        "read": 900,
        "kept": 4,
        "heavy user": 896,
    }
    assert max(held) == 106


def test_a_domain_may_be_history_only():
    mail = source("exposures", "r u i t", ("r", "u", "a", 0), domain="mail")
    feed = source("exposures", "r u i t", ("r", "u", "a", 1), domain="feed")
    units, _ = make({"mail": mail, "feed": feed}, targets={"history_only": ["mail"]})
    assert [unit["target"] for unit in units] == [False, True]
