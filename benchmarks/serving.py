"""Latency from a raw request to its scores, on the CPU: `python -m benchmarks.serving`.

The networks have random weights and small id tables, which changes no timing of note.
"""

import argparse
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from functools import partial
from itertools import cycle, product, starmap
from pathlib import Path
from typing import Any

import numpy as np
import torch
from rich.console import Console
from rich.table import Table

from benchmarks.kernels.baselines import BaselineB
from ctxunits.jobs.build import build
from ctxunits.jobs.config import load_config
from ctxunits.jobs.serving.export import describe
from ctxunits.jobs.serving.scorer import Scorer
from ctxunits.model.export import export_bundle
from ctxunits.model.loader import ShardLoader
from ctxunits.model.networks.unicon import SIZES, UniCon
from ctxunits.pipelines.online.user_timeline import Timeline
from ctxunits.pipelines.simulator import Simulation, simulate
from ctxunits.pipelines.stages.interleaving import example_rules
from ctxunits.schemas.config import Config
from ctxunits.schemas.errors import CtxunitsError

Call = Callable[[], object]

LOGS = Simulation(
    days=3, requests=8_000, users=64, items=2_000, log_candidates=False, max_units=256
)
CANDIDATES, UNITS = (10, 300, 1_500), (8, 256)
NOW = 1_772_586_000_000  # an hour after the last simulated day
MOST_CALLS = 1_000
CALLS_FOR_P99 = 100
REQUESTS = 16
"""Calls go round this many requests, each with its own candidates and stretch of history."""


def make_lake(folder: Path) -> Config:
    """A lake that is in the folder already is used again."""
    if not (folder / "shop").exists():
        simulate(folder / "shop", LOGS)
    config = load_config(folder / "shop/pipeline.yaml")
    build(config)
    return config


def make_scorer(config: Config, size: str, folder: Path) -> tuple[Scorer, UniCon]:
    """A bundle in the folder is used again if it still scores as the network does."""
    loader = ShardLoader(config.output, max_tokens=1_024, max_units=8)
    sample = next(iter(loader))
    torch.manual_seed(0)
    tables = replace(SIZES[size].embeddings, item_rows=2**17, rows=2**15)
    network = UniCon(replace(SIZES[size], embeddings=tables), loader.schema).eval()
    network.fit_scalers([sample])
    path = folder / f"{size}.pt2"
    with suppress(CtxunitsError):
        scorer = Scorer(path, config.output)
        if scorer.model.schema == loader.schema and torch.allclose(
            scorer.model.predict(sample).click, network(sample).click, atol=1e-4
        ):
            return scorer, network
    export_bundle(network, loader.schema, [sample], path, describe(config, example_rules(config)))
    return Scorer(path, config.output), network


def make_request(user: str, number: int, candidates: int) -> dict[str, Any]:
    items = np.random.default_rng(number).permutation(LOGS.items)[:candidates].tolist()
    fields = {"req": f"live{number}", "uid": user, "ts": NOW + number, "device": "phone"}
    return {
        "source": "search",
        "fields": fields | {"query": f"q{number}"},
        "candidates": [{"sku": n, "category": f"c{n % 12}", "price": n / 7} for n in items],
    }


def make_requests(scorer: Scorer, candidates: int, units: int) -> list[tuple[Any, Timeline]]:
    """Requests of the most active user, each with a timeline of that many units."""
    longest = max(scorer.lake.timelines(range(LOGS.users)).values(), key=len)
    assert len(longest) >= units + REQUESTS
    user, requests = longest.user_id, []
    for number in range(REQUESTS):
        request = make_request(user, number, candidates)
        stretch = longest.units[len(longest) - units - number :][:units]
        timeline = Timeline(scorer.model.config, user, stretch)
        scorer.encoder.encode(request, timeline)  # A timeline is encoded at its first request.
        requests.append((request, timeline))
    return requests


def recent_rows(user: str) -> dict[str, Any]:
    """Three lists of seven items and their clicks, all newer than the lake."""
    shown = [
        {"req": f"{user}-{n}", "uid": user, "sku": 7 * n + pos, "pos": pos, "ts": NOW - 60_000 * n}
        for n in range(1, 4)
        for pos in range(1, 8)
    ]
    return {"feed": shown, "clicks": [row | {"ts": row["ts"] + 5_000} for row in shown[::7]]}


def in_turn(call: Callable[..., object], arguments: Sequence[tuple[Any, ...]]) -> Call:
    return partial(next, starmap(call, cycle(arguments)))


def milliseconds(calls: Sequence[Call], seconds: float, least: int = 3) -> np.ndarray:
    """[calls, rounds]. The calls take turns, so that a noisy spell slows them alike."""
    rounds, end = [], time.perf_counter() + seconds
    while len(rounds) < least or (len(rounds) < MOST_CALLS and time.perf_counter() < end):
        stamps = [time.perf_counter()]
        for call in calls:
            call()
            stamps.append(time.perf_counter())
        rounds.append(np.diff(stamps) * 1000)
    return np.transpose(rounds)


def latency(scorer: Scorer, size: str, seconds: float, least: int) -> Table:
    table = Table(
        *("Candidates", "History", "Calls", "p50 ms", "p99 ms", "Slowest ms"),
        *("Requests/s", "Candidates/s"),
        title=f"{size}: raw request to scores, one caller",
        caption=f"A p99 needs {CALLS_FOR_P99} calls: --calls {CALLS_FOR_P99} waits for them.",
    )
    scorer.score(*make_requests(scorer, CANDIDATES[0], UNITS[0])[0])
    for candidates, units in product(CANDIDATES, UNITS):
        call = in_turn(scorer.score, make_requests(scorer, candidates, units))
        (times,) = milliseconds([call], seconds, least)
        p50, p99, slowest = (f"{ms:,.1f}" for ms in np.percentile(times, [50, 99, 100]))
        rate = 1000 / times.mean()
        table.add_row(
            *(f"{count:,}" for count in (candidates, units, len(times))),
            *(p50, p99 if len(times) >= CALLS_FOR_P99 else "", slowest),
            *(f"{rate:.2f}", f"{rate * candidates:,.0f}"),
        )
    return table


def encoding(scorer: Scorer, network: UniCon, seconds: float) -> Table:
    """Each encoding follows a forward pass, and so finds the caches as cold as a server would."""
    headings = ("History", "Encoding", "Compiled forward", "With 24 newer rows", "Eager forward")
    table = Table(*headings, title="300 candidates: encoding against tiny's forward pass, p50 ms")
    for units in UNITS:
        requests, encode = make_requests(scorer, 300, units), scorer.encoder.encode
        newer = [(r | {"history": recent_rows(t.user_id)}, t) for r, t in requests]
        batches = [(encode(*request).batch.map(torch.from_numpy),) for request in requests]
        calls = [
            in_turn(encode, requests),
            in_turn(scorer.model.predict, batches),
            in_turn(encode, newer),
            in_turn(network, batches),
        ]
        medians = np.median(milliseconds(calls, seconds), axis=1)
        table.add_row(str(units), *(f"{median:.1f}" for median in medians))
    return table


def against_eager(scorer: Scorer, network: UniCon, size: str, seconds: float) -> Table:
    """The eager models are spared the encoding: they start from a batch for each shard."""
    request, timeline = make_requests(scorer, CANDIDATES[-1], UNITS[-1])[0]
    parts = np.array_split(
        request["candidates"], CANDIDATES[-1] // scorer.model.rules.max_candidates
    )
    encoded = (scorer.encoder.encode(request | {"candidates": list(p)}, timeline) for p in parts)
    shards = [shard.batch.map(torch.from_numpy) for shard in encoded]
    stock = BaselineB(deepcopy(network), "bucketed", "bucketed").eval()
    contenders = {
        "Scorer with a bundle, from the raw request": partial(scorer.score, request, timeline),
        "Packed, compressed, stock eager; each shard alone": lambda: list(map(stock, shards)),
        "This package's eager network; each shard alone": lambda: list(map(network, shards)),
    }
    medians = np.median(milliseconds(list(contenders.values()), seconds), axis=1)
    title = f"{size}: {CANDIDATES[-1]:,} candidates, {UNITS[-1]} units"
    table = Table("Contender", "p50 ms", "Times the Scorer's", title=title)
    for name, median in zip(contenders, medians, strict=True):
        table.add_row(name, f"{median:,.0f}", f"{median / medians[0]:.2f}")
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=list(SIZES), default=["tiny", "small"])
    parser.add_argument("--seconds", type=float, default=8, help="spent on each row")
    parser.add_argument("--calls", type=int, default=5, help="the fewest for a row of latencies")
    parser.add_argument("--bundles", type=Path, help="a folder that keeps them, and the lake")
    options, console = parser.parse_args(), Console(width=110)
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        config = make_lake(options.bundles or Path(folder))
        console.print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
        for size in options.sizes:
            scorer, network = make_scorer(config, size, options.bundles or Path(folder))
            console.print(latency(scorer, size, options.seconds, options.calls))
            if size == "tiny":
                console.print(encoding(scorer, network, options.seconds / 2))
            else:
                console.print(against_eager(scorer, network, size, options.seconds))


if __name__ == "__main__":
    main()
