"""`ctxunits serve` with two workers, on a lake that ends at noon. The later tests change both."""

import shutil
import socket
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from pathlib import Path

import jsonschema
import numpy as np
import polars as pl
import pytest

from ctxunits.jobs.build import build
from ctxunits.jobs.forget import forget
from ctxunits.jobs.serving.scorer import Scorer
from ctxunits.jobs.train import train
from tests.jobs.serving.evaluated import evaluated_scores
from tests.jobs.serving.running import replay, serving
from tests.jobs.shop import run

pytestmark = pytest.mark.slow

TOKEN, PRIVATE = "dummy-token", "a-user's-own-text"


@pytest.fixture(scope="module")
def config(shop, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    (folder / "current").symlink_to(shop.run)
    return shop.config.model_copy(
        update={"output": str(shutil.copytree(shop.morning_lake, folder / "lake"))}
    )


@pytest.fixture(scope="module")
def server(config):
    options = "--lake", config.output, "--workers", 2, "--max-wait", 0
    with serving(Path(config.output).with_name("current"), *options, token=TOKEN) as running:
        yield running
        assert not any(text in running.log for text in (TOKEN, PRIVATE, "Traceback"))


def test_a_reply_has_the_scorers_scores_and_names_what_is_odd(server, scorer, small_request):
    small_request["fields"] |= {"surface": PRIVATE, "uid": PRIVATE, "device": "phone"}
    small_request["candidates"][0] = {"sku": 1, "prize": 3.5}
    reply = server.post("/score", small_request)
    with pytest.warns(UserWarning, match="it lacks the feature price, and a key"):
        expected = scorer.score(small_request)
    assert reply["item_ids"] == expected.item_ids
    for name in ("click", "exposure"):
        np.testing.assert_allclose(reply[name], getattr(expected, name), atol=1e-6)
    assert (reply["unknown_keys"], reply["unknown_domain"]) == (["candidates.prize"], PRIVATE)
    assert reply["missing_features"] == ["category", "price", "query", "segment"]
    assert reply["lake_distance_seconds"] == 1_772_560_800 - scorer.lake.until / 1000

    counted = (
        server.metric("unknown_keys_total", endpoint="score"),
        server.metric("unknown_domains_total"),
        server.metric("missing_features_total", feature="price"),
        server.metric("lake_distance_seconds_count"),
        server.metric("model_info", version=reply["model_version"]),
    )
    assert min(counted) == 1
    assert PRIVATE not in server.ask("/metrics")[1]
    described = server.ask("/openapi.json")[1]["paths"]["/score"]["post"]
    assert "columns.item_id: sku" in str(described["requestBody"])
    for value, part in ((small_request, "requestBody"), (reply, "responses")):
        content = described[part].get("200", described[part])["content"]
        jsonschema.validate(value, content["application/json"]["schema"])


@pytest.mark.parametrize(
    ("path", "body", "status", "named"),
    [
        ("/score", b'{"fields": ' + PRIVATE.encode(), 400, "body: not JSON"),
        ("/score", b"[" * 10_000, 400, "body: not JSON"),
        ("/score", [], 422, "request: it must be an object"),
        ("/score", {"canddates": []}, 422, "request.canddates"),
        ("/score", {"fields": {"ts": PRIVATE, "sku": 1}}, 422, "columns.time"),
        ("/score", {"fields": {}, "candidates": [1]}, 422, "request.candidates"),
        ("/score", {"candidates": [{"sku": 1}] * 10_001}, 422, "over the limit of 10,000"),
        ("/events", [], 422, "events: it must be an object"),
        ("/events", {"click": []}, 422, "events.click: no such source"),
        ("/events", {"clicks": {"uid": 1}}, 422, "events.clicks: it must be a list"),
        ("/events", {"clicks": [{"uid": PRIVATE, "sku": 1}]}, 422, "columns.time"),
        ("/events", None, 405, "POST to /score or /events"),
        (f"/{PRIVATE}", None, 404, "/openapi.json"),
    ],
    ids=range(13),
)
def test_bad_input_gets_a_4xx_that_names_the_key(server, path, body, status, named):
    found, reply = server.ask(path, body)
    assert (found, named in reply["error"]) == (status, True), reply


def test_only_health_and_readiness_need_no_token(server, small_request):
    for headers in ({}, {"Authorization": "Bearer é"}, {"Authorization": f"Basic {TOKEN}"}):
        asked = [("/score", small_request), ("/events", {}), ("/metrics",), ("/openapi.json",)]
        assert {server.ask(*one, headers=headers)[0] for one in asked} == {401}
    assert [server.ask(path, headers={})[0] for path in ("/health", "/ready")] == [200, 200]


def test_a_body_may_begin_with_a_byte_order_mark(server):
    assert server.post("/events", "{}".encode("utf-8-sig"))["accepted"] == 0


def test_another_address_needs_a_token_and_a_port_must_be_free(server, shop, monkeypatch):
    monkeypatch.delenv("CTXUNITS_TOKEN", raising=False)
    for option, value, cause in (("--host", "0.0.0.0", "token"), ("--port", server.port, "in use")):
        done = run("serve", shop.run, "--lake", "nowhere", option, value)
        assert (done.returncode, option in done.stderr, cause in done.stderr) == (2, True, True)


def test_large_bodies_are_refused_unread_and_many_at_once_too(server):
    too_long = server.headers | {"Content-Length": str(2**23 + 1)}
    assert server.ask("/score", b"", too_long)[0] == 413
    assert server.ask("/events", iter([b" " * 2**20] * 8 + [b" "]))[0] == 413
    head = f"POST /score HTTP/1.1\r\nHost: h\r\nAuthorization: Bearer {TOKEN}\r\n"
    unfinished = f"{head}Content-Length: {2**23}\r\n\r\n".encode() + b" " * (2**23 - 1)

    def replies(*statuses):
        return sum(server.metric("requests_total", endpoint="score", status=s) for s in statuses)

    refused, ended = replies("503"), replies("503", "408")
    with ExitStack() as callers:
        for _ in range(12):
            address = "127.0.0.1", server.port
            callers.enter_context(socket.create_connection(address)).sendall(unfinished)
        server.wait_until(lambda: replies("503") > refused)
    # Until then their bodies leave no room for the next test's.
    server.wait_until(lambda: replies("503", "408") == ended + 12)


def test_overload_gets_a_503_and_health_a_reply_while_the_workers_are_busy(server, small_request):
    with ThreadPoolExecutor(7) as callers, ExitStack() as stopped:
        for worker in server.workers():
            worker.suspend()
            stopped.callback(worker.resume)
        calls = [callers.submit(server.ask, "/score", small_request) for _ in range(7)]
        # Two are with the workers, and two wait for each.
        assert next(as_completed(calls)).result() == (503, {"error": "overloaded; try again"})
        assert server.ask("/health")[0] == 200
    assert sorted(call.result()[0] for call in calls) == [200] * 6 + [503]


def test_a_replay_gives_evaluations_scores_though_a_worker_is_killed(server, shop, scorer):
    items = pl.read_parquet(shop.config.sources["items"].path[0])
    events = [
        (row["ts"].timestamp() * 1000, name, row)
        for name, log in (shop.logs | {"items": items}).items()
        for row in log.filter(pl.col("ts").dt.epoch("ms") >= scorer.lake.until).to_dicts()
    ]
    requests = [
        (rows["ts"].min().timestamp() * 1000, rows["req"][0], {"candidates": rows.to_dicts()})
        for rows in shop.afternoon()
    ]
    gaps, expected = [], evaluated_scores(shop.config, shop.run, "2026-03-03")
    for found in replay(server, events, requests, expected):
        gaps.append(found)
        if len(gaps) == 1:  # As a signal to the whole group would. Only the front may heed it.
            for worker in server.workers():
                worker.terminate()
        if len(gaps) == len(requests) // 2:
            server.workers()[0].kill()
    assert len(gaps) > 30
    assert max(gaps) < 1e-4
    server.score_until(lambda _: server.metric("workers") == 2, requests[0][2])
    assert server.metric("worker_restarts_total") == 1


def test_a_new_lake_and_model_and_an_erasure_fail_no_request(server, shop, config, small_request):
    def gives(scorer):
        click, distance = scorer.score(small_request).click, 1_772_560_800_000 - scorer.lake.until
        return lambda reply: (
            reply["lake_distance_seconds"] == distance / 1000
            and np.allclose(reply["click"], click, atol=1e-6, rtol=0)
        )

    before = server.post("/score", small_request)
    build(config)
    is_new = gives(Scorer(shop.run, config.output))
    assert not is_new(before)
    server.score_until(is_new, small_request)

    folder = Path(config.output).parent
    train(config, folder / "next", max_steps=2, warmup_steps=0, ema=0, device="cpu")
    (folder / "moved").symlink_to("next")
    (folder / "moved").replace(folder / "current")
    version = before["model_version"]
    after = server.score_until(lambda reply: reply["model_version"] != version, small_request)
    assert gives(Scorer(folder / "next", config.output))(after)

    forget(config, "1")
    stranger = small_request | {"fields": small_request["fields"] | {"uid": "never seen"}}
    for _ in server.workers():  # At once, before either has read the lake again.
        own, other = (server.post("/score", request) for request in (small_request, stranger))
        assert own["missing_features"] == other["missing_features"] != after["missing_features"]
    is_erased = gives(Scorer(folder / "next", config.output))
    assert not is_erased(after)
    server.score_until(is_erased, small_request)
