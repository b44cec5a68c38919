"""Means over seeds with their intervals, and differences paired by seed."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from ctxunits.model.comparison.trials import Trial

METRICS = {"auc": "AUC", "gauc": "GAUC", "logloss": "log loss"}
CONFIDENCE = 0.95

HeldOut = Literal["valid", "test"]


class Estimate(NamedTuple):
    mean: float
    margin: float | None
    """Half of the mean's 95% interval over seeds, by Student's t. One seed gives none."""


@dataclass(frozen=True)
class Row:
    name: str
    seeds: int
    metrics: dict[str, Estimate | None]
    differences: dict[str, Estimate | None]
    """From the first entry, seed by seed. None where the two were measured on different rows."""
    dense_parameters: int
    flops_per_candidate: float
    tokens_per_second: float | None


def summarize(trials: Sequence[Trial], part: HeldOut = "test") -> list[Row]:
    """A row for each entry, in the order of the trials. Every entry must have the same seeds."""
    by_entry: dict[str, dict[int, Trial]] = {}
    for trial in trials:
        by_entry.setdefault(trial["entry"], {})[trial["seed"]] = trial
    reference = next(iter(by_entry.values()))
    return [_row(name, own, reference, part) for name, own in by_entry.items()]


def estimate(values: Sequence[float | None]) -> Estimate | None:
    known = [value for value in values if value is not None]
    if len(known) < max(len(values), 1):
        return None
    if len(known) == 1:
        return Estimate(known[0], None)
    error = statistics.stdev(known) / math.sqrt(len(known))
    return Estimate(statistics.fmean(known), _t_quantile(len(known) - 1) * error)


def _row(name: str, own: dict[int, Trial], reference: dict[int, Trial], part: HeldOut) -> Row:
    def difference(seed: int, metric: str) -> float | None:
        ours, theirs = own[seed], reference[seed]
        if own is reference or _rows_of(ours, part) != _rows_of(theirs, part):
            return None
        value, base = ours[part][metric], theirs[part][metric]
        return None if value is None or base is None else float(value - base)

    trials = list(own.values())
    speeds = [speed for trial in trials if (speed := trial["tokens_per_second"])]
    return Row(
        name=name,
        seeds=len(trials),
        metrics={metric: estimate([t[part][metric] for t in trials]) for metric in METRICS},
        differences={
            metric: estimate([difference(seed, metric) for seed in own]) for metric in METRICS
        },
        dense_parameters=trials[0]["dense_parameters"],
        flops_per_candidate=statistics.fmean(trial["flops_per_candidate"] for trial in trials),
        tokens_per_second=statistics.median(speeds) if speeds else None,
    )


def _rows_of(trial: Trial, part: HeldOut) -> tuple[object, ...]:
    """A key that tells sets of rows apart. Two lakes of the same logs may hold the same ones."""
    data = trial["asked"]["data"][part]
    of_first_action = next(iter(data.get("by_action", {}).values()), data)
    return (
        sorted(of_first_action["versions"]),
        trial[part]["rows"],
        trial[part]["positives"],
    )


def _t_quantile(freedom: int) -> float:
    """The two-sided critical value of Student's t, by numerical integration.

    With t = sqrt(freedom) * tan(angle), the angle's density is cos(angle) ** (freedom - 1).
    """
    edges = np.linspace(0, np.pi / 2, 10_001)
    mass = np.r_[0, np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))]
    return math.sqrt(freedom) * math.tan(np.interp(CONFIDENCE, mass / mass[-1], edges))
