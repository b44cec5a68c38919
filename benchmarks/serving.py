"""Latency from a raw request to its scores, on the CPU: `python -m benchmarks.serving`.

The networks have random weights and small id tables, which changes no timing of note.
"""

import argparse
import tempfile
import time
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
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
from ctxunits.jobs.serving.timeline import Timeline
from ctxunits.model.export import export_bundle
from ctxunits.model.loader import ShardLoader
from ctxunits.model.networks.unicon import SIZES, UniCon
from ctxunits.pipelines.simulator import Simulation, simulate
from ctxunits.pipelines.stages.timelines import example_rules
from ctxunits.schemas.config import Config

LOGS = Simulation(days=3, requests=1_000, users=8, items=2_000, log_candidates=False, max_units=256)
CANDIDATES, UNITS = (10, 300, 1_500), (8, 256)
NOW = 1_772_586_000_000  # an hour after the last simulated day
MOST_CALLS = 500


def make_scorer(config: Config, size: str, folder: Path) -> tuple[Scorer, UniCon]:
    loader = ShardLoader(config.output, max_tokens=1_024, max_units=8)
    samples = [next(iter(loader))]
    torch.manual_seed(0)
    tables = replace(SIZES[size].embeddings, item_rows=2**17, rows=2**15)
    network = UniCon(replace(SIZES[size], embeddings=tables), loader.schema).eval()
    network.fit_scalers(samples)
    path = folder / f"{size}.pt2"
    export_bundle(network, loader.schema, samples, path, describe(config, example_rules(config)))
    return Scorer(path, config.output), network


def make_request(user: str, candidates: int) -> dict[str, Any]:
    return {
        "source": "search",
        "fields": {"req": "live", "uid": user, "ts": NOW, "query": "q1", "device": "phone"},
        "candidates": [
            {"sku": item, "category": f"c{item % 12}", "price": item / 7}
            for item in range(candidates)
        ],
    }


def recent_rows(user: str) -> dict[str, Any]:
    """Three lists of seven items and their clicks, all newer than the lake."""
    shown = [
        {"req": f"r{n}", "uid": user, "sku": 7 * n + pos, "pos": pos, "ts": NOW - 60_000 * n}
        for n in range(1, 4)
        for pos in range(1, 8)
    ]
    return {"feed": shown, "clicks": [row | {"ts": row["ts"] + 5_000} for row in shown[::7]]}


def timeline_of(scorer: Scorer, units: int) -> Timeline:
    """The last units of the most active user."""
    longest = max(scorer.lake.timelines(map(str, range(LOGS.users))).values(), key=len)
    assert len(longest) >= units
    return Timeline(scorer.model.config, longest.user_id, longest.units[-units:])


def milliseconds(calls: Sequence[Callable[[], object]], seconds: float) -> np.ndarray:
    """[calls, rounds]. The calls take turns, so that a noisy spell slows them alike."""
    for call in calls:
        call()
    rounds, end = [], time.perf_counter() + seconds
    while len(rounds) < 3 or (len(rounds) < MOST_CALLS and time.perf_counter() < end):
        stamps = [time.perf_counter()]
        for call in calls:
            call()
            stamps.append(time.perf_counter())
        rounds.append(np.diff(stamps) * 1000)
    return np.transpose(rounds)


def latency(scorer: Scorer, size: str, seconds: float) -> Table:
    headings = ("Candidates", "History", "Calls", "p50 ms", "p99 ms", "Requests/s", "Candidates/s")
    table = Table(*headings, title=f"{size}: raw request to scores, one caller")
    for candidates in CANDIDATES:
        for units in UNITS:
            timeline = timeline_of(scorer, units)
            request = make_request(timeline.user_id, candidates)
            (times,) = milliseconds([partial(scorer.score, request, timeline)], seconds)
            p50, p99 = np.percentile(times, [50, 99])
            rate = 1000 / times.mean()
            figures = f"{p50:.1f}", f"{p99:.1f}", f"{rate:.1f}", f"{rate * candidates:,.0f}"
            table.add_row(str(candidates), str(units), str(len(times)), *figures)
    return table


def encoding(scorer: Scorer, network: UniCon, seconds: float) -> Table:
    headings = ("History", "Encoding", "with 24 newer rows", "Eager forward", "Compiled forward")
    table = Table(*headings, title="300 candidates: encoding against tiny's forward pass, p50 ms")
    for units in UNITS:
        timeline = timeline_of(scorer, units)
        request, encode = make_request(timeline.user_id, 300), scorer.encoder.encode
        batch = encode(request, timeline).batch.map(torch.from_numpy)
        calls = [
            partial(encode, request, timeline),
            partial(encode, request | {"history": recent_rows(timeline.user_id)}, timeline),
            partial(network, batch),
            partial(scorer.model.predict, batch),
        ]
        medians = np.median(milliseconds(calls, seconds), axis=1)
        table.add_row(str(units), *(f"{median:.1f}" for median in medians))
    return table


def against_eager(scorer: Scorer, network: UniCon, size: str, seconds: float) -> Table:
    """The eager models are spared the encoding: they start from a batch for each shard."""
    timeline = timeline_of(scorer, UNITS[-1])
    request = make_request(timeline.user_id, CANDIDATES[-1])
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
    parser.add_argument("--seconds", type=float, default=5, help="spent on each row")
    options, console = parser.parse_args(), Console(width=100)
    with tempfile.TemporaryDirectory() as folder:
        config = load_config(simulate(folder, LOGS).config)
        build(config)
        console.print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
        for size in options.sizes:
            scorer, network = make_scorer(config, size, Path(folder))
            with torch.no_grad():
                console.print(latency(scorer, size, options.seconds))
                if size == "tiny":
                    console.print(encoding(scorer, network, options.seconds))
                console.print(against_eager(scorer, network, size, options.seconds))


if __name__ == "__main__":
    main()
