"""The history store, with no server: what events do to it, and what a load does."""

import gc
import shutil
import socket
import weakref
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from itertools import permutations
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from typer.testing import CliRunner

from ctxunits.jobs.cli import app
from ctxunits.jobs.forget import forget
from ctxunits.jobs.load_store import load_store, load_stores
from ctxunits.pipelines.history_store import loading, retention, routing, table_rows
from ctxunits.pipelines.history_store.entries import ITEMS, WAITING, Entries, Entry, user_key
from ctxunits.pipelines.history_store.key_values import Change, default_store, open_store
from ctxunits.pipelines.history_store.live import LiveHistory
from ctxunits.pipelines.online.lake_view import LakeView
from ctxunits.schemas.errors import ConfigError, InputError, StoreError
from tests.jobs.market import Market
from tests.jobs.serving.stored import assert_same_inputs, encoder_of, worker_on
from tests.jobs.shop import COLUMNS, Shop, at, days

pytestmark = pytest.mark.slow


def row(time, **fields):
    return {"req": "new", "uid": "ann", "sku": "tea", "ts": time.isoformat()} | fields


def ask(time, **fields):
    return {"fields": row(time, req="asked", **fields), "candidates": [{"sku": "tea"}]}


def feedback(live, request):
    """The feedback on each item of a request's history, oldest first."""
    return live.encode(request).batch.items.feedback[:-1].tolist()


def from_lake(config, request):
    return encoder_of(config, LakeView(config.output, config)).encode(request)


def waiting(store):
    return sorted(open_store(str(store)).keys(WAITING, WAITING))


@pytest.fixture(params=["embedded", "redis"])
def store(request, tmp_path):
    is_redis = request.param == "redis"
    return request.getfixturevalue("redis_url") if is_redis else str(tmp_path / "store")


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Two days in which each user is shown tea and jam, and clicks the tea."""
    shop = Shop(tmp_path_factory.mktemp("shop")).trade(1, 2)
    (shop.folder / "items.csv").write_text("sku,brand,ts\ntea,a,2026-01-01\njam,b,2026-01-01\n")
    (shop.folder / "users.csv").write_text("uid,age\nann,30\nbo,40\n")
    versions = {"item_id": "sku", "available_time": "ts"}
    users = {"role": "users", "path": "users.csv", "columns": {"user_id": "uid"}, "static": ["age"]}
    shop.settings["sources"] |= {
        "items": {"role": "items", "path": "items.csv", "columns": versions},
        "users": users,
    }
    shop.settings["features"] = {
        "item": {"price": "numeric", "brand": "categorical"},
        "user": {"age": "numeric"},
    }
    shop.build()
    return shop


def test_a_swap_needs_the_stamp_of_the_value_that_it_replaces(store):
    opened, first, second = open_store(store), b"stamp 01 and more", b"stamp 02"
    assert opened.swap([Change("a", b"", first, -5), Change("b", b"stamp 00", first)]) == [1, 0]
    assert opened.swap([Change("a", b"", second), Change("b", None, second, WAITING)]) == [0, 1]
    assert (opened.keys(-5, WAITING - 1), opened.keys(WAITING, WAITING)) == (["a"], ["b"])
    assert opened.swap([Change("a", first[:8], None)]) == [True]
    assert (opened.get(["a", "b"]), opened.keys(-5, 5)) == ([None, second], [])


@pytest.mark.parametrize("clicker", ["ann", None, "ann after her login"])
def test_a_click_finds_its_list_in_either_order_and_across_a_restart(built, tmp_path, clicker):
    events = {"shown": [row(at(3, 9))], "clicks": [row(at(3, 9, 1), uid=clicker)]}
    for number, names in enumerate(permutations(events)):
        for name in (*names, names[0]):
            live = worker_on(tmp_path / str(number), built.config)
            live.add({name: events[name]})
            live.encode(ask(at(3, 10)))
        assert feedback(live, ask(at(3, 10))) == [1, 0, 1, 0, 1]
        assert feedback(live, ask(at(3, 9, 1))) == [1, 0, 1, 0, 0]
        assert feedback(live, ask(at(2, 10))) == [1, 0]


def test_a_click_with_no_user_finds_a_list_of_the_lake(built, store):
    live = worker_on(store, built.config)
    live.add({"clicks": [row(at(2, 10, 5), req="bo2", uid=None, sku="jam")]})
    assert feedback(live, ask(at(3), uid="bo")) == [1, 0, 1, 1]
    assert feedback(live, ask(at(3))) == [1, 0, 1, 0]


def test_a_click_stays_its_own_users_when_a_request_id_is_reused(built, tmp_path):
    live = worker_on(tmp_path / "store", built.config)
    live.add({"shown": [row(at(3, 9))], "clicks": [row(at(3, 9, 1), uid="bo")]})
    assert feedback(live, ask(at(3, 10)))[-1] == 1
    live.add({"shown": [row(at(3, 9), uid="bo")]})
    assert [feedback(live, ask(at(3, 10), uid=user))[-1] for user in ("ann", "bo")] == [0, 1]


def test_workers_that_load_and_write_at_once_lose_nothing(built, store):
    config = built.config

    def work(worker):
        live = worker_on(store, config)
        for minute in range(worker, 12, 3):
            for key in live.add({"shown": [row(at(3, 9, minute), req=minute)]}).unfolded:
                live.fold(key)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))
    assert len(feedback(worker_on(store, config), ask(at(3, 10)))) == 4 + 12


def test_a_fold_does_not_overwrite_rows_that_came_meanwhile(built, store, monkeypatch):
    live, other = worker_on(store, built.config), worker_on(store, built.config)
    (key,) = live.add({"shown": [row(at(3, 9))]}).unfolded
    with_history = Entry.with_history

    def interrupted(*arguments):
        other.add({"clicks": [row(at(3, 9, 1), uid=None)]})
        return with_history(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Entry, "with_history", interrupted)
        live.fold(key)
    assert feedback(live, ask(at(3, 10)))[-1] == 1


def test_rows_of_tables_count_from_their_time_on_every_worker(built, store):
    live, other = worker_on(store, built.config), worker_on(store, built.config)
    live.add({"shown": [row(at(3, 9))]})
    before = other.encode(ask(at(3, 10))).batch
    tables = {"items": [row(at(3, 8), brand="new")]}
    live.add(tables)
    brands = other.encode(ask(at(3, 10))).batch.items.features["brand"]
    assert (brands != before.items.features["brand"]).tolist() == [0, 0, 0, 0, 1, 1]
    assert other.encode(ask(at(3, 7))).batch.items.features["brand"][-1] == brands[0]

    request = ask(at(3, 10)) | {"candidates": [{"sku": "tea"}, {"sku": "jam"}]}
    sent = request | {"tables": tables, "history": {"shown": [row(at(3, 9))]}}
    assert_same_inputs(other.encode(request), from_lake(built.config, sent))


def test_a_tables_row_with_no_time_counts_from_when_it_came(built, tmp_path, monkeypatch):
    shop, store = Shop(tmp_path, **deepcopy(built.settings)).trade(1, 2), str(tmp_path / "store")
    for name in ("items.csv", "users.csv"):
        shutil.copy(built.folder / name, tmp_path)
    shop.settings["sources"]["items"] |= {"columns": {"item_id": "sku"}, "static": ["brand"]}
    shop.build()
    live = worker_on(store, shop.config)
    live.add({"shown": [row(at(3, 9))]})
    for hour, age in ((10, 31), (11, 31), (12, 32), (14, 31)):
        clock = SimpleNamespace(time_ns=lambda hour=hour: int(at(3, hour).timestamp()) * 10**9)
        monkeypatch.setattr(routing, "time", clock)
        rows = [{"uid": "ann", "age": 0}, {"uid": "ann", "age": age}]
        live.add({"users": rows, "items": [{"sku": "tea", "brand": age}]})
    batches = [live.encode(ask(at(3, hour, 30))).batch for hour in (9, 10, 13, 14)]
    ages = [batch.units.features["age"].tolist() for batch in batches]
    assert ages == [[30, 30, 30, age] for age in (30, 31, 32, 31)]
    old, first, second, last = (batch.items.features["brand"] for batch in batches)
    assert old[0] == old[-1] == last[-2] != first[-1] == last[-1] != second[-1]
    assert len(Entries(open_store(store)).one(user_key("ann")).rows("users")) == 3


def test_a_replaced_view_of_the_lake_is_freed_at_once(built, tmp_path):
    """A worker freezes its first, so no collection would ever free that."""
    gc.disable()
    try:
        view = weakref.ref(worker_on(tmp_path / "store", built.config).lake)
        assert view() is None
    finally:
        gc.enable()


def test_a_flood_keeps_the_newest_rows_or_is_refused(built, tmp_path, monkeypatch):
    monkeypatch.setattr(retention, "MOST_ROWS", 5)
    monkeypatch.setattr(table_rows, "MOST_ITEM_ROWS", 2)
    live = worker_on(tmp_path / "store", built.config)
    for minutes in (range(10, 20), range(10)):
        live.add({"shown": [row(at(3, 9, minute), req=minute) for minute in minutes]})
    ages = live.encode(ask(at(3, 9, 20))).batch.units.ages
    assert ages[2:].tolist() == [300, 240, 180, 120, 60, 0]
    with pytest.raises(InputError, match=r"events\.items: at most 2 rows"):
        live.add({"items": [row(at(3), sku=sku) for sku in "abc"]})


def test_rows_from_the_far_future_push_out_none_of_the_present(built, tmp_path, monkeypatch):
    monkeypatch.setattr(retention, "MOST_ROWS", 2)
    live, never = worker_on(tmp_path / "store", built.config), at(3).replace(year=2999)
    shown = [row(never, req="a"), row(never, req="b"), row(at(3, 9))]
    assert live.add({"shown": shown, "items": [row(never)]})[:2] == (1, {"stray time": 3})
    assert len(feedback(live, ask(at(3, 10)))) == 4 + 1
    monkeypatch.setattr(routing, "time", SimpleNamespace(time_ns=lambda: 0))
    assert live.add({"shown": [row(at(20)), row(at(40))]})[:2] == (1, {"stray time": 1})


def test_a_time_in_too_coarse_a_unit_is_refused(built, tmp_path):
    live, then = worker_on(tmp_path / "store", built.config), at(3).replace(year=1970)
    with pytest.raises(InputError, match=r"events\.shown: its time is in 1970"):
        live.add({"shown": [row(at(3)), row(then)]})
    with pytest.raises(InputError, match="request: its time is in 1970"):
        live.encode(ask(then))


def test_a_bad_row_refuses_the_call_and_a_useless_one_is_counted(built, tmp_path):
    live = worker_on(tmp_path / "store", built.config)
    with pytest.raises(InputError, match=r"events\.clicks: 1 of 1 rows .* sku \(columns"):
        live.add({"shown": [row(at(3))], "clicks": [row(at(3), sku=None)]})
    with pytest.raises(InputError, match=r"events\.show: no such source"):
        live.add({"show": []})
    assert waiting(tmp_path / "store") == []
    receipt = live.add({"shown": [row(at(3), uid=None, user="ann"), row(at(3))]})
    assert receipt[:3] == (1, {"no user": 1}, ["shown.user"])


def test_rows_take_their_user_and_time_from_a_request_that_comes_later(tmp_path):
    shop = Shop(tmp_path)
    asked = {key: column for key, column in COLUMNS.items() if key != "item_id"}
    shop.settings["sources"]["asked"] = {"role": "requests", "path": "shown/*", "columns": asked}
    shop.settings["sources"]["shown"]["columns"] = {"request_id": "req", "item_id": "sku"}
    shop.trade(1).build()
    events = {"asked": [row(at(2, 9))], "shown": [row(at(9))], "clicks": [row(at(2, 9, 1))]}
    for number, names in enumerate(list(permutations(events))[::2]):
        live = worker_on(tmp_path / str(number), shop.config)
        for name in names:
            live.add({name: events[name]})
        assert sorted(feedback(live, ask(at(2, 10)))) == [0, 1, 1]


def test_a_night_reads_only_its_days_and_drops_the_events_that_they_hold(tmp_path, store):
    shop = Shop(tmp_path, history={"max_units": 2}, serving={"store": "elsewhere"})
    shop.settings["features"]["derived"] = {"activity": {"windows": ["1d"]}}
    shop.trade(*range(1, 9)).build()
    live = worker_on(store, shop.config)
    assert len(Entries(open_store(store)).one(user_key("ann")).units) < 8
    for day in (2, 5, 9):  # The first is from before all that the store can answer.
        assert_same_inputs(live.encode(ask(at(day))), from_lake(shop.config, ask(at(day))))

    own = {"req": "ann9", "uid": "ann", "sku": "tea", "ts": at(9, 10), "pos": 1, "price": 3}
    later = row(at(10, 9), uid="bo")
    live.add({"shown": [own, later]})
    shop.write("shown", 9, [own, own | {"req": "late", "uid": "eve", "ts": at(9, 23)}])
    shop.write("clicks", 9, [{key: own[key] for key in ("req", "uid", "sku")} | {"ts": at(9, 23)}])
    shop.build(override="a quiet day")
    assert load_store(shop.config, store) == (days(9, 9), 3)
    assert load_store(shop.config, store) == ([], 0)
    assert waiting(store) == [user_key("bo")]
    live = worker_on(store, shop.config)
    for user, history in (("ann", {}), ("bo", {"shown": [later]}), ("cy", {})):
        request = ask(at(10, 10), uid=user)
        expected = from_lake(shop.config, request | {"history": history})
        assert_same_inputs(live.encode(request), expected)

    shop.click_jam(2)
    shop.build(override="a quiet day")
    assert load_store(shop.config, store).days == days(1, 9)
    assert feedback(worker_on(store, shop.config), ask(at(10, 10), uid="bo"))[-1] == 0


def test_the_rows_of_requests_and_devices_count_once_at_each_step_of_a_load(tmp_path, monkeypatch):
    market, store, devices = Market(tmp_path), str(tmp_path / "store"), ("pc", "tv", "phone")
    market.show(at(1, 9), "old", "pc", "ann")
    for device in devices:
        market.log_in(at(1, 10), device, "ann")
    market.build()
    live = worker_on(store, market.config)
    for hour, device in enumerate(devices, 8):
        market.show(at(2, hour), device, device).click(at(2, hour, 1), device, None)
    live.add({"shown": market.rows["shown"][2:], "clicks": market.rows["clicks"]})
    market.show(at(2, 23), "bo's", "laptop", "bo").click(at(2, 23, 1), "bo's", "laptop", "bo")
    market.log_in(at(2, 23), "laptop", "bo").build()
    seen, update_together = [], Entries.update_together

    def followed_by_a_request(*arguments):
        update_together(*arguments)
        seen.append(sorted(feedback(live, ask(at(3, 10)) | {"history": {"shown": [row(at(3))]}})))

    monkeypatch.setattr(loading, "_USERS_AT_ONCE", 1)
    monkeypatch.setattr(Entries, "update_together", followed_by_a_request)
    load_store(market.config, store)
    assert {tuple(one) for one in seen} == {(0,) * 6 + (1,) * 3}
    # The log of orders has no row yet, and must not keep the others' events for ever.
    assert not any(entry.sources for entry in Entries(open_store(store)).read(waiting(store)))


def test_a_tables_rows_outlast_the_load_that_a_worker_has_yet_to_follow(tmp_path):
    shop = Shop(tmp_path, features={"item": {"brand": "categorical"}, "user": {"age": "numeric"}})
    files = {
        "items": "sku,brand,ts\ntea,a,2026-01-01\n",
        "users": "uid,age,ts\nann,30,2026-01-01\n",
    }
    for name, ids in (("items", {"item_id": "sku"}), ("users", {"user_id": "uid"})):
        (tmp_path / f"{name}.csv").write_text(files[name])
        columns = ids | {"available_time": "ts"}
        shop.settings["sources"][name] = {"role": name, "path": f"{name}.csv", "columns": columns}
    shop.trade(1).build()
    store, when = str(tmp_path / "store"), at(1, 23)
    live = worker_on(store, shop.config)
    live.add({"items": [row(when, brand="b")], "users": [row(when, age=31)]})
    for name, values in (("items", "tea,b"), ("users", "ann,31")):
        (tmp_path / f"{name}.csv").write_text(f"{files[name]}{values},{when.isoformat()}\n")

    for day, sources in ((2, ["items", "users"]), (3, [])):
        shop.trade(day).build()
        earlier, live, request = live, worker_on(store, shop.config), ask(at(day, 12))
        assert_same_inputs(earlier.encode(request), from_lake(shop.config, request))
        entries = Entries(open_store(store)).read([ITEMS, user_key("ann")])
        assert [name for entry in entries for name in entry.sources] == sources


def test_models_with_other_features_and_histories_share_a_store(built, tmp_path):
    narrow = Shop(tmp_path, **built.settings | {"output": built.config.output})
    narrow.settings["features"] = {"item": {"brand": "categorical"}, "user": {"age": "numeric"}}
    narrow.settings["history"] = {"max_units": 1}
    first = worker_on(tmp_path / "store", narrow.config)
    second = worker_on(tmp_path / "store", built.config)
    first.add({"shown": [row(at(3, 9))]})
    request = ask(at(3, 10))
    for live in (first, second, first):
        expected = from_lake(live.encoder.config, request | {"history": {"shown": [row(at(3, 9))]}})
        assert_same_inputs(live.encode(request), expected)
    assert np.nansum(second.encode(request).batch.items.features["price"]) == 4 * 3
    assert load_store(narrow.config, str(tmp_path / "store")) == ([], 0)


def test_a_rebuilt_lake_is_loaded_anew_and_another_is_refused(built, tmp_path):
    shop, store = Shop(tmp_path).trade(1), str(tmp_path / "store")
    shop.build()
    worker_on(store, shop.config).add({"shown": [row(at(3, 9), price=2)]})
    with pytest.raises(ConfigError, match="it holds another lake"):
        load_store(built.config, store)
    shop.settings["features"] = {"item": {"price": "categorical"}}
    shop.build(rebuild=True)
    sent = ask(at(3, 10)) | {"history": {"shown": [row(at(3, 9))]}}
    assert_same_inputs(
        worker_on(store, shop.config).encode(ask(at(3, 10))), from_lake(shop.config, sent)
    )


def test_an_older_model_keeps_its_histories_when_a_feature_changes_its_kind(tmp_path):
    shop = Shop(tmp_path, features={"item": {"price": "numeric", "sku": "categorical"}}).trade(1)
    shop.build()
    older = worker_on(tmp_path / "store", shop.config)
    before = older.encode(ask(at(2))).batch.items
    shop.settings["features"]["item"]["price"] = "ids"
    shop.build(rebuild=True)
    newer = worker_on(tmp_path / "store", shop.config)
    assert_same_inputs(newer.encode(ask(at(2))), from_lake(shop.config, ask(at(2))))
    after = older.encode(ask(at(2))).batch.items
    assert after.feedback.tolist() == before.feedback.tolist() == [1, 0, 0]
    assert after.features["sku"].tolist() == before.features["sku"].tolist()
    assert np.isnan(after.features["price"]).all()


def test_forget_leaves_nothing_of_a_user_and_their_later_events_are_dropped(tmp_path, redis_url):
    market, user = Market(tmp_path), "ann-to-be-forgotten"
    market.show(at(1, 9), "r1", "her-own-phone").show(at(1, 9), "r2", "pc", "bo")
    market.click(at(1, 9, 1), "r2", "pc", "bo").order(at(1, 9, 2), "pc", "bo")
    market.log_in(at(1, 10), "her-own-phone", user).build()
    config, stores = market.config, [default_store(market.config.output), redis_url]
    workers = [worker_on(store, config) for store in stores]
    hers = {"uid": None, "sku": "her-secret-item"}
    events = {
        "logins": [row(at(2, 8), uid=user, dev="pc"), row(at(2, 8), uid=user, dev="her-own-tv")],
        "shown": [
            row(at(2, 7), req="r3", dev="her-own-tv", **hers),
            row(at(2, 9), req="r4", dev="pc", **hers),
            row(at(2, 9), req="r5", **hers | {"uid": user}),
        ],
        "clicks": [row(at(2, 9, 1), req="r5", **hers)],
    }
    for live in workers:
        live.add(events)
        assert feedback(live, ask(at(2, 10), uid=None, dev="pc")) == [0, 0, 0, 0, 1]

    def held():
        stored = b"".join(file.read_bytes() for file in Path(stores[0]).parent.iterdir())
        shared = open_store(redis_url)
        shared = b"".join(shared.get(shared.keys(-WAITING, WAITING)))
        return [name in data for data in (stored, shared) for name in (b"-to-be-", b"her-secret")]

    assert all(held())
    forget(config, user, store=redis_url)
    assert not any(held())
    for live in workers:
        assert live.add(events).set_aside["forgotten"] >= 3
        for who in ({"uid": user}, *({"uid": None, "dev": d} for d in ("pc", "her-own-phone"))):
            assert feedback(live, ask(at(2, 10), **who)) == []
        assert sorted(feedback(live, ask(at(2, 10), uid="bo"))) == [0, 3]
    assert not any(held())


def test_forget_reaches_a_user_of_whom_only_the_store_knows_though_the_load_fails(tmp_path):
    shop = Shop(tmp_path).trade(1)
    shop.build()
    live = worker_on(default_store(shop.config.output), shop.config)
    live.add({"shown": [row(at(2, 9), uid="newcomer")]})
    assert feedback(live, ask(at(2, 10), uid="newcomer")) == [0]
    with (
        mock.patch.object(loading, "plan_load", side_effect=StoreError("cut off")),
        pytest.raises(StoreError, match="cut off"),
    ):
        forget(shop.config, "newcomer")
    files = Path(default_store(shop.config.output)).parent.iterdir()
    assert not any(b"newcomer" in file.read_bytes() for file in files)
    assert feedback(live, ask(at(2, 10), uid="newcomer")) == []


def test_the_command_loads_the_configs_store_and_a_night_with_none_makes_none(built, tmp_path):
    assert load_stores(built.config) == []
    assert not Path(default_store(built.config.output)).exists()
    named = {"output": built.config.output, "serving": {"store": "kept/store"}}
    shop = Shop(tmp_path, **built.settings | named)
    result = CliRunner().invoke(app, ["load-store", str(shop.save())])
    assert result.stdout == "days read: 2026-03-01 to 2026-03-02; users written: 4\n"
    assert (tmp_path / "kept/store").exists()
    assert load_stores(shop.config) == [([], 0)]
    shop.settings["serving"] = {"store": "redis://:hunter2@127.0.0.1"}
    with pytest.raises(ConfigError, match=r"serving\.store: a URL may hold no password"):
        _ = shop.config


def test_a_store_that_is_empty_damaged_or_newer_gives_no_history(built, tmp_path):
    store = open_store(str(tmp_path / "store"))
    live = LiveHistory(encoder_of(built.config, LakeView(built.config.output, built.config)), store)
    with pytest.raises(StoreError, match="is not loaded"):
        live.encode(ask(at(3)))
    load_store(built.config, store.name)
    (value,) = store.get([user_key("ann")])
    store.swap([Change(user_key("ann"), None, value[:-1] + b"?")])
    with pytest.raises(StoreError, match="is damaged"):
        live.encode(ask(at(3)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ctxunits.pipelines.history_store.entries.FORMAT_VERSION", 0)
        with pytest.raises(StoreError, match="format version 1, but"):
            live.encode(ask(at(3), uid="bo"))


@pytest.mark.parametrize(
    "address", ["127.0.0.1:6379", "localhost:6379/0", "redis://localhost/zero"]
)
def test_a_mistyped_address_is_refused(address):
    with pytest.raises(ConfigError, match="redis://"):
        open_store(address)


def test_a_missing_password_names_its_variable(redis_url):
    with pytest.raises(StoreError, match="CTXUNITS_STORE_PASSWORD"):
        open_store(redis_url.replace(":dummy-password@", "")).get(["head"])


def test_no_message_repeats_a_password(redis_url, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        unreachable = f"redis://:hunter2@127.0.0.1:{closed.getsockname()[1]}"
        wrong = (
            redis_url.replace("dummy-password", word)
            for word in ("hunter2", "hunter2/3", "hunter2?")
        )
        for url in (unreachable, *wrong, f"{redis_url}?hunter2=1", "https://hunter2@127.0.0.1"):
            with pytest.raises((StoreError, ConfigError)) as caught:
                open_store(url).get(["head"])
            assert "hunter2" not in str(caught.value)
    monkeypatch.setenv("CTXUNITS_STORE_PASSWORD", "dummy-password")
    assert open_store(redis_url.replace(":dummy-password@", "")).get(["head"]) == [None]
