"""The rows decide. Unless a test says otherwise, its files and columns have meaningless names."""

import random

import pytest

from ctxunits.jobs.check import check, describe
from ctxunits.jobs.config import load_config
from ctxunits.jobs.init import sampling, write_config
from tests.jobs.init.shop import CLICKS, ORDERS, ROWS, VISITS, iso, masked, unnamed, write

pytestmark = pytest.mark.slow


class Drafted:
    def __init__(self, folder, files):
        for name, rows in files.items():
            write(folder / "logs" / name, rows)
        self.written = write_config([folder / "logs"], "none", folder / "pipeline.yaml", False)
        self.text = self.written.path.read_text()
        print(self.text)
        self.config = load_config(self.written.path)
        declared = self.config.features.declared
        self.inputs = {name for name, feature in declared.items() if not feature.outcome}
        self.roles = sorted(source.role for source in self.config.sources.values())

    def assert_right(self, *others, users=True, positions=True):
        """Every shown item has its list, user, time and place, and each action its items."""
        assert self.written.missing == []
        found = check(self.config)
        assert found.mistakes == () or not users
        assert list(found.positives.values()) == [len(CLICKS), *others]
        shown = [found.sources[name].rows for name in self.config.sources_of("exposures")]
        items = [row for rows in shown for row in rows.to_dicts()]
        assert sorted(int(row["item_id"][-4:]) for row in items) == sorted(row[2] for row in ROWS)
        assert all(row.get("position") for row in items) == positions
        people = [
            rows["user_id"]
            for source in found.sources.values()
            if "user_id" in (rows := source.rows)
        ]
        assert {int(user[-4:]) // 1000 for some in people for user in some.drop_nulls()} == (
            {7} if users else set()
        )
        return found


@pytest.fixture
def draft(tmp_path):
    return lambda files: Drafted(tmp_path, files)


def shown(visit, place, item):
    """A row with all that could pass for an id or a time."""
    return {
        "row": f"e{visit.request}{place}",
        "request": visit.request,
        "session": f"s{visit.user}-{visit.time // 20_000_000}",
        "user": visit.user,
        "item": item,
        "day": iso(visit.time)[:10],
        "time": visit.time,
        "released": iso(1_600_000_000_000 + item * 7_777_777),
        "place": place,
        "category": f"c{item % 9}",
        "price": item % 37 + 0.5,
        "country": ["de", "fr", "jp"][visit.user % 3],
    }


def acted(visit, item, lag):
    return {"request": visit.request, "user": visit.user, "item": item, "time": visit.time + lag}


def names(*plain):
    return set(map(masked, plain))


def test_logs_and_tables_in_files_of_their_own(draft):
    orders = [{"user": v.user, "item": item, "time": iso(v.time + 7_200_000)} for v, item in ORDERS]
    items = [
        {"id": item, "maker": f"m{item % 11}", "made": iso(item * 1.6e9)}
        for item in range(1000, 1160)
    ]
    drafted = draft(
        {
            "a.csv": unnamed([acted(*click, 9000) for click in CLICKS], "a"),
            "b.parquet": unnamed([shown(*row) for row in ROWS]),
            "c.jsonl": unnamed(orders, "c"),
            "d.txt": unnamed(items, "d"),
            "e.csv": unnamed([{"id": 7000 + n, "tier": "abc"[n % 3]} for n in range(45)], "e"),
            "notes.txt": "Exported for the ranking team.\nAsk before sharing.\n",
        }
    )
    drafted.assert_right(len(ORDERS))
    assert drafted.roles == ["actions", "actions", "exposures", "items", "users"]
    assert drafted.inputs == names("category", "price", "country", "dmaker", "etier")
    assert [action.window for action in drafted.config.actions.values()] == [1_800_000, 86_400_000]
    assert drafted.config.sources["b"].columns["request_id"] == masked("request")
    assert "100% follow an exposure of their item and request" in drafted.text
    assert "# Left out:" in drafted.text


def test_outcomes_in_the_row_become_no_inputs(draft):
    draw, rows = random.Random(1), []
    for visit, place, item in ROWS:
        click = item in visit.clicked
        outcomes = {
            "click": click,
            "bought": int(item in visit.bought),
            "seconds": round(draw.gauss(30 if click else 10, 6), 1),
            "paid": 19.5 if item in visit.bought else None,
            "skipped": int(not click and draw.random() < 0.3),
            "reported": int(draw.random() < 0.005),
            "clicks_in_list": len(visit.clicked),
            "promoted": int(draw.random() < 0.3),
        }
        rows.append(shown(visit, place, item) | outcomes)
    drafted = draft({"a.csv": unnamed(rows)})
    drafted.assert_right(len(ORDERS))
    assert drafted.inputs == names("category", "price", "country", "promoted")
    assert set(drafted.config.features.declared) - drafted.inputs == names(
        "seconds", "paid", "skipped"
    )


@pytest.mark.parametrize("name", ["a.parquet", "a.csv"])
def test_a_list_inside_another_is_the_label(draft, name):
    rows = [
        {
            "user": v.user,
            "time": iso(v.time),
            "shown": v.items,
            "clicked": v.clicked,
            "tags": ["x", "y"],
        }
        for v in VISITS
    ]
    drafted = draft({name: unnamed(rows)})
    drafted.assert_right()
    assert drafted.inputs == names("tags")


def test_printed_dicts_and_delimited_ids(draft):
    rows = [
        {
            "user": f"u{v.user}",
            "time": v.time // 1000,
            "hits": [{"id": f"p{item}", "price": item / 8} for item in v.items],
            "clicked": "|".join(f"p{item}" for item in v.clicked),
        }
        for v in VISITS
    ]
    draft({"a.csv": unnamed(rows)}).assert_right()


def test_kinds_of_event_that_have_the_same_columns(draft):
    events = [(v.time, "表示", v, item) for v, _, item in ROWS]
    events += [(v.time + 8000, "押下", v, item) for v, item in CLICKS]
    events += [(v.time + 600_000, "購入", v, item) for v, item in ORDERS]
    rows = [
        {"日時": iso(time), "種別": kind, "会員": v.user, "商品": item, "端末": "ab"[v.user % 2]}
        for time, kind, v, item in sorted(events)
    ]
    draft({"記録.csv": rows}).assert_right(len(ORDERS), positions=False)


def test_kinds_of_event_that_differ_in_shape(draft):
    events = []
    for v in VISITS:
        who = {"who": {"id": f"u{v.user}", "lang": "xy"[v.user % 2]}, "id": f"m{v.time}"}
        hits = [{"id": item, "price": item / 8} for item in v.items]
        events.append({"kind": 1, "time": v.time - 500, "page": "/start", **who, "id": v.request})
        events.append({"kind": 2, "time": v.time, "body": {"hits": hits}, **who})
        events += [
            {
                "kind": 3,
                "time": v.time + 5000 + item,
                "body": {"target": item},
                **who,
                "id": f"n{v.time}{item}",
            }
            for item in v.clicked
        ]
    drafted = draft({"a.jsonl": unnamed(events)})
    drafted.assert_right()
    assert f"where {masked('kind')} = '1', since it has no item" in drafted.text


def test_requests_give_their_rows_a_user_and_a_time(draft):
    requests = [
        {
            "id": v.request,
            "user": v.user,
            "time": v.time,
            "n": len(v.clicked),
            "os": "pq"[v.time % 2],
        }
        for v in VISITS
    ]
    drafted = draft(
        {
            "a.csv": unnamed(requests),
            "b.csv": unnamed(
                [{"list": v.request, "at": at - 1, "item": item} for v, at, item in ROWS]
            ),
            "c.csv": unnamed(
                [{"r": v.request, "i": item, "t": v.time + 4000} for v, item in CLICKS]
            ),
        }
    )
    drafted.assert_right()
    assert (drafted.roles, drafted.inputs) == (["actions", "exposures", "requests"], names("os"))


def test_a_log_of_requests_gives_no_outcome_to_a_row_per_list(draft):
    lists = [{"id": v.request, "user": v.user, "time": v.time, "items": v.items} for v in VISITS]
    requests = [{"id": v.request, "n": len(v.clicked), "os": "pq"[v.time % 2]} for v in VISITS]
    clicks = [acted(*click, 9000) for click in CLICKS]
    drafted = draft(
        {"a.jsonl": unnamed(lists), "b.csv": unnamed(requests), "c.csv": unnamed(clicks)}
    )
    assert (drafted.roles, drafted.inputs) == (["actions", "exposures", "requests"], names("os"))


def test_candidates_and_two_surfaces_in_daily_files(draft):
    files = {}

    def add(log, visit, row):
        files.setdefault(f"{log}/{iso(visit.time)[:10].replace('-', '')}.parquet", []).append(
            unnamed(row)
        )

    for v, place, item in ROWS:
        add("ab"[v.time % 2], v, acted(v, item, 0) | {"place": place})
        for scored in (item, item + 200):
            add("c", v, acted(v, scored, 0))
    for v, item in CLICKS:
        add("d", v, acted(v, item, 3000))
    drafted = draft(files)
    drafted.assert_right()
    assert drafted.roles == ["actions", "candidates", "exposures", "exposures"]
    assert drafted.config.sources["a"].path[0].endswith("a/{day:%Y%m%d}.parquet")


def test_a_file_with_no_header_and_no_user(draft):
    lines = (f"{v.time + at}\t{item}\t{at}\t{int(item in v.clicked)}\n" for v, at, item in ROWS)
    draft({"a.txt": "".join(lines)}).assert_right(users=False)


def test_single_rows_in_bursts_with_a_date_and_a_clock(draft):
    rows = [
        {
            "date": iso(v.time + 20_000 * at)[:10],
            "clock": iso(v.time + 20_000 * at)[11:19],
            "user": v.user,
            "item": item,
            "watched": "ja" if item in v.clicked else "nein",
        }
        for v, at, item in ROWS
    ]
    draft({"a.csv": unnamed(rows)}).assert_right(positions=False)


def test_rows_overrule_misleading_names(draft):
    rows = [
        {
            "timestamp": iso(v.time)[:10],
            "list_id": "home",
            "a": v.time,
            "b": v.user,
            "c": item,
            "rank": v.user % 4,
            "d": at,
            "e": int(item in v.clicked),
        }
        for v, at, item in ROWS
    ]
    drafted = draft({"clicks.csv": rows})
    drafted.assert_right()
    assert drafted.config.sources["clicks"].columns == {
        "user_id": "b",
        "time": "a",
        "item_id": "c",
        "position": "d",
    }


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_a_part_of_each_log_is_enough(draft, monkeypatch, is_shuffled):
    monkeypatch.setattr(sampling, "_MOST_RECORDS", 200)
    rows = [acted(v, item, 0) | {"place": at} for v, at, item in ROWS]
    clicks = [acted(*click, 9000) for click in CLICKS]
    for log in (rows, clicks) if is_shuffled else ():
        random.Random(0).shuffle(log)
    draft({"a.csv": unnamed(rows), "b.csv": unnamed(clicks, "b")}).assert_right(
        positions=not is_shuffled
    )


def test_a_named_kind_is_found_past_the_sample(draft, monkeypatch):
    monkeypatch.setattr(sampling, "_MOST_RECORDS", 400)
    rows = [{"event": "a"} | unnamed(acted(v, item, 0)) for v, _, item in ROWS]
    rows += [{"event": "b"} | unnamed(acted(*click, 9000)) for click in CLICKS]
    draft({"a.csv": rows}).assert_right(positions=False)


@pytest.mark.parametrize(
    ("dropped", "missing"),
    [
        (("time", "day", "released"), "columns.time: no column parses"),
        (("click",), "labels: no column"),
    ],
)
def test_what_is_missing_is_said(draft, dropped, missing):
    rows = [shown(*row) | {"click": int(row[2] in row[0].clicked)} for row in ROWS]
    drafted = draft({"a.csv": unnamed([{k: r[k] for k in r if k not in dropped} for r in rows])})
    (said,) = drafted.written.missing
    assert missing in said
    assert "FILL_IN  #" in drafted.text or "FILL_IN}  #" in drafted.text


def test_two_flags_that_could_each_be_the_label_are_left_to_the_user(draft):
    draw = random.Random(0)
    rows = [
        {
            "a": v.user,
            "b": item,
            "c": v.time,
            "d": int(draw.random() < 0.2),
            "e": int(draw.random() < 0.3),
        }
        for v, _, item in ROWS
    ]
    rows = [row | {"f": draw.gauss(10 + 20 * row["d"], 6)} for row in rows]
    drafted = draft({"a.csv": rows})
    assert (drafted.written.missing, drafted.inputs) == (
        ["sources.a.labels: it may be d or e"],
        set(),
    )


def test_named_actions_that_do_not_join_are_reported(draft):
    def row(visit, item, lag):
        return {"user_id": visit.user, "item_id": item, "time": visit.time + lag}

    clicks = [row(v, f"sku-{item}", 5000) for v, item in CLICKS]
    drafted = draft({"shown.csv": [row(v, item, 0) for v, _, item in ROWS], "clicks.csv": clicks})
    (said,) = drafted.written.missing
    assert "would join but for item_id" in said


def test_a_device_stands_in_for_a_user_who_has_not_signed_in(draft):
    def row(visit, item, lag, is_signed_in):
        user = f"u{visit.user}" if is_signed_in else None
        return {"user": user, "device": f"d{visit.user}", "item": item, "time": visit.time + lag}

    drafted = draft(
        {
            "a.csv": unnamed([row(v, item, 0, v.time % 2) for v, _, item in ROWS]),
            "b.csv": unnamed([row(v, item, 5000, v.time % 2 or item % 2) for v, item in CLICKS]),
        }
    )
    drafted.assert_right(positions=False)
    for source in drafted.config.sources.values():
        people = source.columns["user_id"], source.columns["anonymous_id"]
        assert people == (masked("user"), masked("device"))


def test_one_login_for_each_user_is_no_table_of_users(draft):
    def row(visit, lag=0, is_signed_in=True):
        user = f"u{visit.user}" if is_signed_in else None
        return {"user": user, "device": f"d{visit.user}", "time": visit.time + lag}

    drafted = draft(
        {
            "a.csv": [row(v, 0, v.time % 2) | {"item": item} for v, _, item in ROWS],
            "b.csv": [row(v, 5000) | {"item": item} for v, item in CLICKS],
            "c.csv": list({v.user: row(v, 9000) for v in VISITS}.values()),
        }
    )
    assert drafted.config.sources["c"].role == "links"


def test_lists_that_are_shown_again_are_no_kind_of_action(draft):
    rows = [
        {"user": v.user, "time": v.time + lag, "shown": v.items, "clicked": clicked, "depth": depth}
        for v in VISITS
        for lag, clicked, depth in [(0, v.clicked, None), (60_000, [], 100)][: 1 + v.time % 2]
    ]
    assert draft({"a.jsonl": unnamed(rows)}).roles == ["exposures"]


def test_a_faint_outcome_is_no_input_but_a_price_that_drifts_is(draft):
    draw, rows = random.Random(2), []
    for v, place, item in ROWS:
        for twin in range(3):
            click = draw.random() < (0.5 if item < 1075 else 0.2)
            measures = {"seconds": draw.gauss(10 + 3 * click, 4), "noise": draw.random()}
            measures["price"] = item / 10 + draw.random()
            row = acted(v, item, twin * 300_000) | {"request": f"{v.request}{twin}", "place": place}
            rows.append(unnamed(row | measures) | {"click": int(click)})
    assert draft({"a.csv": rows}).inputs == names("price", "noise")


def test_a_time_spent_on_a_list_is_no_input(draft):
    draw, rows, clocks = random.Random(3), [], {}
    for v in VISITS:
        pace, time = 20 + v.user % 30 * 10, clocks.get(v.user, v.time)
        spent = draw.uniform(5, 300)
        clocks[v.user] = time + int(1000 * (spent + pace))
        measures = {"spent": spent, "pace": pace + draw.random(), "noise": draw.random()}
        rows.append({"user": v.user, "time": time, "shown": v.items, "hit": v.clicked} | measures)
    assert draft({"a.jsonl": unnamed(rows)}).inputs == names("pace", "noise")


def test_a_label_is_not_known_before_the_time_that_its_row_gives(draft):
    rows = [
        acted(v, item, 0) | {"done": iso(v.time + 7_200_000) if item in v.clicked else None}
        for v, _, item in ROWS
    ]
    (action,) = draft({"a.csv": unnamed(rows)}).config.actions.values()
    assert action.window == 86_400_000


@pytest.mark.parametrize(("is_sold_out", "static"), [(True, ()), (False, ("brand",))])
def test_a_table_that_lost_what_was_sold_has_nothing_static(draft, is_sold_out, static):
    gone = {item for _, item in ORDERS} if is_sold_out else set(range(1000, 1150, 5))
    rows = [
        acted(v, item, 0) | {"click": int(item in v.clicked), "order": int(item in v.bought)}
        for v, _, item in ROWS
    ]
    items = [{"item": n, "brand": f"b{n % 7}"} for n in range(1000, 1150) if n not in gone]
    assert draft({"a.csv": rows, "b.csv": items}).config.sources["b"].static == static


def test_numbered_ids_are_no_quantities(draft):
    def row(v, item):
        numbers = {"session": (v.user % 100 * 3 + v.time // 90_000_000 % 3) ** 2}
        numbers |= {"seller": 4_100_000 + item % 40 * 97, "cents": 100_000 + item % 40 * 9_700}
        return acted(v, item, 0) | numbers | {"click": int(item in v.clicked)}

    drafted = draft({"a.csv": unnamed([row(v, item) for v, _, item in ROWS])})
    kinds = {name: one.kind for name, one in drafted.config.features.declared.items()}
    assert kinds == {masked("seller"): "categorical", masked("cents"): "numeric"}


def test_a_flag_that_orders_follow_is_the_main_label_and_their_total_is_no_input(draft):
    rows = [
        acted(v, item, 0)
        | {"hit": "ja" if item in v.clicked else "nein"}
        | {"paid": 9.5 * (item in v.bought)}
        for v, _, item in ROWS
    ]
    orders = [{"user": v.user, "item": item, "time": v.time + 1_500_000} for v, item in ORDERS]
    items = [
        {"id": n, "sold": sum(item == n for _, item in ORDERS), "cents": n * 37 % 900}
        for n in range(1000, 1150)
    ]
    drafted = draft({"a.csv": unnamed(rows), "b.csv": unnamed(orders), "c.csv": unnamed(items)})
    drafted.assert_right(len(ORDERS), positions=False)
    assert drafted.inputs == names("cents")
    assert drafted.config.sources["a"].label_delay == 86_400_000


def test_the_sum_paid_is_known_no_sooner_than_an_order_in_the_same_row(draft):
    rows = [
        acted(v, item, 0)
        | {"click": int(item in v.clicked), "order": int(item in v.bought)}
        | {"revenue": item / 7 * (item in v.bought)}
        for v, _, item in ROWS
    ]
    config = draft({"a.csv": rows}).config
    assert config.features.item["revenue"].outcome
    assert config.sources["a"].label_delay == config.actions["order"].window


@pytest.mark.parametrize("name", ["orders", "compras"])
def test_orders_after_a_login_join_and_their_window_fits_their_delays(draft, name):
    def row(v, item, lag):
        user = None if v.time % 3 else v.user
        return acted(v, item, lag) | {"user": user, "device_id": f"d{v.user}-{v.time % 7}"}

    def later(v, lag):
        return {"user": v.user, "time": v.time + lag}

    logins = [later(v, 200_000) | {"device_id": row(v, 0, 0)["device_id"]} for v in VISITS]
    drafted = draft(
        {
            "shown.csv": [row(v, item, 0) for v, _, item in ROWS],
            "clicks.csv": [row(*click, 9000) for click in CLICKS],
            f"{name}.csv": [later(v, 1_000_000) | {"item": item} for v, item in CLICKS],
            "logins.csv": logins,
        }
    )
    assert [action.window for action in drafted.config.actions.values()] == [1_800_000, 86_400_000]
    assert "100% follow an exposure of their item and user" in drafted.text
    assert "consider `after: click`" in drafted.text
    assert "matched across a login; join rate 100.0%" in describe(check(drafted.config))


def test_a_total_of_an_outcome_is_no_input(draft):
    rows = [
        acted(v, item, 0) | {"click": int(item in v.clicked), "paid": 9.5 * (item in v.bought)}
        for v, _, item in ROWS
    ]
    items = [{"item": n, "n": sum(item == n for _, item in ORDERS)} for n in range(1000, 1150)]
    assert "# n: numeric  # it goes with" in draft({"a.csv": rows, "b.csv": items}).text
