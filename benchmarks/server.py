"""`ctxunits serve` with `tiny`, called from here on loopback: `python -m benchmarks.server`.

A call is timed from its first byte sent to its reply's last byte read. A server keeps no user in
memory, so each call reads its history from the store.
"""

import argparse
import asyncio
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from itertools import count, cycle
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from pydantic_core import to_json
from rich.console import Console
from rich.table import Table

from benchmarks.serving import (
    LOGS,
    NOW,
    UNITS,
    in_turn,
    make_lake,
    make_request,
    make_scorer,
    milliseconds,
    recent_rows,
)
from ctxunits.jobs.serving.scorer import Scorer
from ctxunits.pipelines.history_store.key_values import open_store
from ctxunits.pipelines.history_store.live import LiveHistory

CANDIDATES, CALLERS = 300, 4


class Client:
    """Sends ready-made requests over kept connections, to take little of the server's cores."""

    def __init__(self, port: int) -> None:
        self._port = port
        self._idle: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []

    async def call(self, message: bytes) -> tuple[int, float]:
        """Returns the reply's status, or 0 if none came, and the milliseconds that it took."""
        while self._idle and self._idle[-1][0].at_eof():
            self._idle.pop()[1].close()
        if not self._idle:
            self._idle.append(await asyncio.open_connection("127.0.0.1", self._port, limit=2**20))
        replies, calls = self._idle.pop()
        start, status = time.perf_counter(), 0
        with suppress(ConnectionError, EOFError):
            calls.write(message)
            head = await replies.readuntil(b"\r\n\r\n")
            await replies.readexactly(int(head.partition(b"content-length: ")[2].split()[0]))
            status = int(head.split()[1])
            self._idle.insert(0, (replies, calls))
        return status, (time.perf_counter() - start) * 1000


def message(path: str, body: Any = None) -> bytes:
    data, method = (b"", "GET") if body is None else (to_json(body), "POST")
    return (
        f"{method} {path} HTTP/1.1\r\nHost: h\r\nContent-Length: {len(data)}\r\n\r\n".encode()
        + data
    )


def scores_for(users: Sequence[str]) -> Iterator[bytes]:
    return cycle([message("/score", make_request(u, n, CANDIDATES)) for n, u in enumerate(users)])


def events_for(users: Sequence[str]) -> Iterator[bytes]:
    return (message("/events", events) for events in lists_for(users))


def lists_for(users: Sequence[str]) -> Iterator[dict[str, Any]]:
    """One more list of seven items and a click on it, for each user in turn."""
    for number, user in zip(count(), cycle(users)):
        row = {"req": f"e{number}", "uid": user, "ts": NOW - 3_000_000 + number}
        shown = [row | {"sku": 7 * number % LOGS.items + pos, "pos": pos} for pos in range(1, 8)]
        yield {"feed": shown, "clicks": shown[:1]}


async def closed_loop(
    client: Client, kinds: Sequence[Iterator[bytes]], callers: int, seconds: float
) -> tuple[np.ndarray, float]:
    """Each caller sends one of each kind in turn. Returns ms [rounds, kinds], and rounds/s."""
    rounds, start = [], time.perf_counter()

    async def caller() -> None:
        while time.perf_counter() < start + seconds:
            replies = [await client.call(next(kind)) for kind in kinds]
            assert all(status == 200 for status, _ in replies), replies
            rounds.append([ms for _, ms in replies])

    await asyncio.gather(*(caller() for _ in range(callers)))
    return np.array(rounds), len(rounds) / (time.perf_counter() - start)


async def latency(port: int, users: list[str], full: list[str], seconds: float) -> Table:
    table = Table("Calls", "Callers", "Count", "p50 ms", "p99 ms", "Requests/s", title="Over HTTP")
    client, of_full = Client(port), f"/score, {UNITS[-1]} units"
    await closed_loop(client, [scores_for(users)], 1, 0.5)
    for names, kinds, callers in (
        ([of_full], [scores_for(full)], 1),
        (["/score, every user"], [scores_for(users)], 1),
        (["/score, every user"], [scores_for(users)], CALLERS),
        (["/events, 8 rows", f"{of_full}, after those"], [events_for(full), scores_for(full)], 1),
    ):
        rounds, rate = await closed_loop(client, kinds, callers, seconds)
        for name, times in zip(names, rounds.T, strict=True):
            table.add_row(name, str(callers), str(len(times)), *percentiles(times), f"{rate:.0f}")
    return table


async def side_by_side(port: int, scorer: Scorer, full: list[str], seconds: float) -> Table:
    """The same requests by each way. They take turns in rounds, so that noise slows both alike."""
    client, requests = Client(port), [make_request(u, n, CANDIDATES) for n, u in enumerate(full)]
    at_hand = list(zip(requests, map(scorer.lake.timeline, full), strict=True))
    score, messages = in_turn(scorer.score, at_hand), scores_for(full)
    milliseconds([score], 0, len(full))  # A timeline is encoded at its first request.
    here, there, end = [], [], time.perf_counter() + seconds
    while time.perf_counter() < end:
        here += milliseconds([score], 0, len(full))[0].tolist()
        replies = [await client.call(next(messages)) for _ in full]
        assert all(status == 200 for status, _ in replies), replies
        there += [ms for _, ms in replies]
    table = Table("Call", "Count", "p50 ms", "p99 ms", title=f"{UNITS[-1]} units, side by side")
    for name, times in (("Scorer, timeline at hand", here), ("/score, from the store", there)):
        table.add_row(name, str(len(times)), *percentiles(times))
    return table


async def overload(server: psutil.Process, port: int, users: list[str], minutes: int) -> Table:
    """Sends twice the most that the server has yet taken. Every fifth call is of events."""
    client, scores, events = Client(port), scores_for(users), events_for(users)
    kinds = [events, *[scores] * 4]
    capacity = len(kinds) * (await closed_loop(client, kinds, CALLERS, 10))[1]
    table = Table(
        *("Minute", "200", "503", "Other", "200: p50 ms", "p99 ms", "503: p50 ms", "p99 ms"),
        *("Not ready", "/ready p99 ms", "Memory, MB"),
        title="Twice the server's capacity",
    )
    calls = (next(kind) for kind in cycle(kinds))
    for minute in range(1, minutes + 1):
        due, sent, checks = time.perf_counter(), [], []
        for number in range(round(120 * capacity)):
            # If this process was held up, it does not make up for that with a burst.
            due = max(due + 1 / (2 * capacity), time.perf_counter() - 0.1)
            await asyncio.sleep(due - time.perf_counter())
            sent.append(asyncio.create_task(client.call(next(calls))))
            if number % 50 == 0:
                checks.append(asyncio.create_task(client.call(message("/ready"))))
        replies, ready = [np.array(await asyncio.gather(*own)) for own in (sent, checks)]
        good, refused = (replies[replies[:, 0] == status, 1] for status in (200, 503))
        capacity = max(capacity, len(good) / 60)  # Other programs may have left it more of a core.
        memory = sum(one.memory_info().rss for one in (server, *server.children()))
        table.add_row(
            *map(str, (minute, len(good), len(refused), len(replies) - len(good) - len(refused))),
            *(*percentiles(good), *percentiles(refused)),
            *(str(np.sum(ready[:, 0] != 200)), percentiles(ready[:, 1])[1], f"{memory / 1e6:.0f}"),
        )
    after, _ = await closed_loop(client, [scores], 1, 3)
    table.caption = f"Afterwards, one caller's p50 is {np.median(after):.1f} ms."
    return table


def percentiles(times: Sequence[float] | np.ndarray) -> list[str]:
    return [f"{ms:.1f}" for ms in np.percentile(times, [50, 99])] if len(times) else ["", ""]


def parts(scorer: Scorer, store: str, full: list[str], seconds: float) -> Table:
    """In this process. Each encoding follows a forward pass, and so finds the caches cold."""
    headings = ("Encoding from the store", "Compiled forward", "Taking in 8 rows, and the fold")
    table = Table(*headings, title=f"{UNITS[-1]} units and fresh events, in process: p50 ms")
    with closing(open_store(store)) as opened:
        live, events = LiveHistory(scorer.encoder, opened), lists_for(full)

        def take_in() -> None:
            for key in live.add(next(events)).unfolded:
                live.fold(key)

        for user in full:
            live.add(recent_rows(user))
        requests = [(make_request(user, n, CANDIDATES),) for n, user in enumerate(full)]
        batches = [(live.encode(*request).batch.map(torch.from_numpy),) for request in requests]
        calls = [in_turn(live.encode, requests), in_turn(scorer.model.predict, batches), take_in]
        table.add_row(*(f"{ms:.1f}" for ms in np.median(milliseconds(calls, seconds), axis=1)))
    return table


@contextmanager
def serving(*arguments: object) -> Iterator[tuple[psutil.Process, int]]:
    command = [sys.executable, "-c", "from ctxunits.jobs.cli import main; main()", "serve"]
    with subprocess.Popen([*command, *map(str, arguments)], stdout=subprocess.PIPE) as server:
        try:
            yield psutil.Process(server.pid), int(server.stdout.readline().rpartition(b":")[2])
        finally:
            server.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=8, help="spent on each row")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--store", help="an empty Redis database's URL, in place of a new file")
    parser.add_argument("--overload", type=int, metavar="MINUTES", help="run only this")
    parser.add_argument("--bundles", type=Path, help="a folder that keeps it, and the lake")
    options, console = parser.parse_args(), Console(width=120)
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        folder, store = options.bundles or Path(scratch), options.store or f"{scratch}/store"
        config = make_lake(folder)
        scorer, _ = make_scorer(config, "tiny", folder)
        sizes = {u: len(own) for u, own in scorer.lake.timelines(range(1, LOGS.users + 1)).items()}
        users = np.random.default_rng(0).permutation(sorted(sizes)).tolist()
        full = [user for user in users if sizes[user] >= UNITS[-1]]
        console.print(f"{len(full)} of {len(users)} users have {UNITS[-1]} units or more")
        settings = "--lake", config.output, "--store", store, "--workers", options.workers
        with serving(folder / "tiny.pt2", *settings, "--port", 0) as (server, port):
            if options.overload:
                console.print(asyncio.run(overload(server, port, users, options.overload)))
                return
            console.print(asyncio.run(side_by_side(port, scorer, full, options.seconds)))
            console.print(asyncio.run(latency(port, users, full, options.seconds)))
        console.print(parts(scorer, store, full, options.seconds / 2))


if __name__ == "__main__":
    main()
