"""The lease, on stores that answer as their makers say they may."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace

import pytest

from ctxunits.pipelines.lake import lock
from ctxunits.pipelines.lake.files import Lake
from ctxunits.pipelines.shards import filesystem
from ctxunits.schemas.errors import ConfigError, CtxunitsError, StoreError
from tests.stores.conftest import OBJECT_STORES, on

pytestmark = pytest.mark.slow


def s3_error(status, code):
    return status, f"<Error><Code>{code}</Code><Message>{code}</Message></Error>"


def is_conditional(request):
    return request.headers["If-None-Match"] == "*" or "ifGenerationMatch=0" in request.path


def fail_once(store, fault):
    """The first conditional put meets this fault."""
    faults = [fault]
    store.front.fault = lambda request: faults.pop() if faults and is_conditional(request) else None
    return faults


def test_a_lease_admits_one_writer_at_a_time(store, monkeypatch):
    # No lease runs out while a busy machine holds its writer up, and the others look again at once.
    monkeypatch.setattr(lock, "LEASE_SECONDS", 900)
    soon = SimpleNamespace(monotonic=time.monotonic, sleep=lambda _: time.sleep(0.01))
    monkeypatch.setattr(lock, "time", soon)
    lake, events = Lake(f"{store.url}/lake"), []

    def write(_):
        with lock.lock(lake) as confirm:
            events.append("in")
            confirm()
            events.append("out")

    with ThreadPoolExecutor(4) as writers:
        list(writers.map(write, range(4)))
    assert events == 4 * ["in", "out"]


def test_of_rivals_for_one_name_only_one_creates_it(store):
    lake, together = Lake(f"{store.url}/lake"), threading.Barrier(4)

    def create(number):
        together.wait()
        return lake.create("locks/0", bytes([number]))

    with ThreadPoolExecutor(4) as rivals:
        won = list(rivals.map(create, range(4)))
    assert won == [bytes([number]) == lake.read("locks/0") for number in range(4)]
    assert list(lake.find("locks")) == ["locks/0"]


def test_a_silent_writer_loses_its_lease_and_is_told(store, monkeypatch):
    lake = Lake(f"{store.url}/lake")
    with lock.lock(lake) as confirm:
        monkeypatch.setattr(lock, "LEASE_SECONDS", 0.3)
        monkeypatch.setattr(lock, "_heartbeat", lambda: b"silent")
        with lock.lock(lake), pytest.raises(CtxunitsError, match="took over"):
            confirm()


@on(*OBJECT_STORES)
def test_a_put_whose_answer_is_lost_is_known_as_ones_own(store, impatient):
    lake, faults = Lake(f"{store.url}/lake"), fail_once(store, "lose")
    assert lake.create("locks/0", b"mine")
    assert not faults
    assert not lake.create("locks/0", b"another's")


@on("s3")
def test_a_conflict_is_tried_again(store):
    faults = fail_once(store, s3_error(409, "ConditionalRequestConflict"))
    with lock.lock(Lake(f"{store.url}/lake")) as confirm:
        confirm()
    assert not faults


@on("s3")
def test_a_failed_condition_need_not_be_named(store):
    lake = Lake(f"{store.url}/lake")
    lake.store.write("locks/0", b"another's")
    faults = fail_once(store, s3_error(412, "PreconditionFailed"))
    assert not lake.create("locks/0", b"mine")
    assert not faults


@on("s3")
def test_a_writer_with_no_right_to_write_is_told(store, impatient):
    store.front.fault = lambda r: s3_error(403, "AccessDenied") if r.command == "PUT" else None
    with pytest.raises(StoreError, match=r"locks/0+: cannot be written: AccessDenied"):
        lock.lock(Lake(f"{store.url}/lake")).__enter__()


@on("s3")
def test_a_server_that_ignores_the_condition_is_refused_every_time(store):
    store.front.fault = lambda request: request.headers.__delitem__("If-None-Match")
    for _ in range(2):
        with pytest.raises(ConfigError, match="ignores conditional puts"):
            lock.lock(Lake(f"{store.url}/lake")).__enter__()


@on(*OBJECT_STORES)
def test_renewal_outlasts_an_outage(store, monkeypatch, impatient):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 0.3)
    failed, renewed = threading.Event(), threading.Event()
    monkeypatch.setattr(lock._log, "warning", lambda *_: failed.set())
    with lock.lock(Lake(f"{store.url}/lake")):
        store.front.fault = lambda _: "hang up"
        assert failed.wait(120)
        store.front.fault = lambda _: renewed.set()
        assert renewed.wait(120)


@on("hdfs")
def test_a_dead_writers_draft_holds_no_one_up_for_long(store, monkeypatch, impatient):
    lake = Lake(f"{store.url}/lake")
    lake.store.write("locks/.dead.partial", b"")
    with pytest.raises(StoreError, match="another writer is at work"):
        lake.create("locks/0", b"mine")
    monkeypatch.setattr(filesystem, "_CLAIM_LIFE", timedelta(0))
    assert lake.create("locks/0", b"mine")
    assert list(lake.find("locks")) == ["locks/0"]
