"""Simulated logs for the benchmarks, each made once in a folder and then used again."""

import argparse
import os
import shutil
import subprocess
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import date, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import yaml

from benchmarks.pipeline.measure import Command, Usage, ctxunits, measure
from ctxunits.pipelines.simulator import WORKLOADS, Simulation, simulate

FEATURES = ("derived features off", "default features")


@dataclass(frozen=True)
class Workload:
    folder: Path
    simulation: Simulation
    suffix: str = ""

    @property
    def config(self) -> Path:
        return self.folder / f"pipeline{self.suffix}.yaml"

    @property
    def lake(self) -> Path:
        return self.folder / f"lake{self.suffix}"

    @property
    def days(self) -> list[date]:
        return [self.simulation.start + timedelta(day) for day in range(self.simulation.days)]

    @contextmanager
    def editing_config(self) -> Iterator[dict[str, Any]]:
        config = yaml.safe_load(self.config.read_text())
        yield config
        self.config.write_text(yaml.safe_dump(config, sort_keys=False))

    def variant(
        self,
        name: str,
        features: str,
        start: "Workload | None" = None,
        *,
        standalone: bool = False,
        output: str | None = None,
    ) -> "Workload":
        """The same logs under one of `FEATURES`, with an empty lake or a copy of `start`'s."""
        variant = replace(self, suffix=f"-{name}-{FEATURES.index(features)}")
        shutil.copyfile(self.config, variant.config)
        with variant.editing_config() as config:
            config |= {"output": output or variant.lake.name, "lake": {"standalone": standalone}}
            config["features"]["derived"] = {} if features == FEATURES[-1] else False
        shutil.rmtree(variant.lake, ignore_errors=True)
        if start:
            shutil.copytree(start.lake, variant.lake, copy_function=os.link)
        return variant

    def build(self, *options: object) -> Command:
        return ctxunits("build", self.config, *options)

    def backfill(self, *options: object) -> Usage:
        shutil.rmtree(self.lake, ignore_errors=True)
        return measure(self.build(*options))


@dataclass(frozen=True)
class Bench:
    folder: Path
    scale: float

    def workload(
        self,
        name: str = "standard",
        times: float = 1,
        alter: Callable[[Workload], None] | None = None,
        **changes: Any,
    ) -> Workload:
        """The standard one with these changes, and with `times` its requests and users.

        Its features are the four logged ones, which are all that the peers make.
        """
        simulation, times = replace(WORKLOADS["standard"], **changes), times * self.scale
        requests, users = (round(n * times) for n in (simulation.requests, simulation.users))
        simulation = replace(simulation, requests=requests, users=users)
        workload = Workload(self.folder / f"{name}-{self.scale:g}", simulation)
        if not (ready := workload.folder / "ready").exists():
            shutil.rmtree(workload.folder, ignore_errors=True)
            simulate(workload.folder, simulation)
            shutil.rmtree(workload.folder / "truth")
            with workload.editing_config() as config:
                config["features"]["derived"] = False
            if alter:
                alter(workload)
            ready.touch()
        return workload


def run_cases(description: str | None, cases: Mapping[str, Callable[[Bench], None]]) -> None:
    """The command line of a benchmark."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", help=f"by default all of: {', '.join(cases)}")
    parser.add_argument("--scale", type=float, default=1, help="multiplies requests and users")
    parser.add_argument("--folder", type=Path, help="keeps the logs for the next run")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - cases.keys():
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    with TemporaryDirectory() as temporary:
        bench = Bench((arguments.folder or Path(temporary)).absolute(), arguments.scale)
        _compile_kernels(bench.folder)
        for name in arguments.cases or cases:
            cases[name](bench)


def _compile_kernels(folder: Path) -> None:
    """Runs each kind of build once, since the first after an install compiles its kernels."""
    logs = Bench(folder, 1).workload("warm-up", 0.02, days=3)
    for features in FEATURES:
        workload = logs.variant("warm-up", features)
        for day in logs.days:
            command = workload.build("--day", day, "--as-of", day + timedelta(1))
            subprocess.run(list(map(str, command)), check=True, capture_output=True)
