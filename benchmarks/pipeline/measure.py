"""Runs a command as a process of its own, and measures it with all that it starts."""

import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from threading import Event, Thread

import psutil

Command = Sequence[object]

HEADINGS = ("Wall, s", "CPU, s", "Peak, MB", "Busy, %")
_SAMPLE_SECONDS = 0.25


@dataclass(frozen=True)
class Usage:
    wall: float
    cpu: float
    peak: int
    """The most resident bytes of all its processes together."""
    own_peak: int
    """The same of its Python processes alone, which for `spark-submit` leaves out the JVM."""
    busy: float
    """The share of the machine that other processes took meanwhile. Past a few %, run again."""

    def cells(self) -> list[str]:
        return [
            f"{self.wall:.1f}",
            f"{self.cpu:.1f}",
            megabytes(self.peak),
            f"{self.busy:.0%}"[:-1],
        ]


def ctxunits(*arguments: object) -> Command:
    return [Path(sys.executable).with_name("ctxunits"), *arguments]


def measure(command: Command, environment: Mapping[str, str] | None = None) -> Usage:
    # As in any installed copy, modules are compiled once and not by every process.
    inherited = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    with tempfile.TemporaryFile("w+") as output:
        machine, start = _machine_seconds(), time.perf_counter()
        child = subprocess.Popen(
            list(map(str, command)),
            env=inherited | dict(environment or {}),
            stdout=output,
            stderr=output,
        )
        watch = _Watch(psutil.Process(child.pid))
        _, status, used = os.wait4(child.pid, 0)
        wall, machine = time.perf_counter() - start, _machine_seconds() - machine
        watch.stop()
        child.returncode = os.waitstatus_to_exitcode(status)
        if child.returncode:
            output.seek(0)
            raise SystemExit(f"{output.read()[-4000:]}\n{command} ended with {child.returncode}")
    # The system's account is exact, but lacks descendants that nobody waited for, such as a JVM.
    cpu = max(used.ru_utime + used.ru_stime, sum(watch.seconds.values()))
    busy = max(0, machine - cpu) / wall / psutil.cpu_count()
    # A child's account of its memory starts from this process's, so only more than that is its own.
    is_own = used.ru_maxrss > resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return Usage(wall, cpu, max(watch.peak, used.ru_maxrss * 1024 * is_own), watch.own_peak, busy)


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def megabytes(size: float) -> str:
    return f"{size / 1e6:,.0f}"


def print_heading(title: str, *columns: str) -> None:
    print(f"\n{title} (load average {os.getloadavg()[0]:.1f})\n")
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def _machine_seconds() -> float:
    times = psutil.cpu_times()
    return float(times.user + times.nice + times.system)


class _Watch:
    def __init__(self, root: psutil.Process) -> None:
        self.peak = self.own_peak = 0
        self.seconds: dict[int, float] = {}
        self._root, self._done = root, Event()
        self._thread = Thread(target=self._run)
        self._thread.start()

    def stop(self) -> None:
        self._done.set()
        self._thread.join()

    def _run(self) -> None:
        while not self._done.wait(_SAMPLE_SECONDS):
            with suppress(psutil.Error):
                resident = {}
                for process in (self._root, *self._root.children(recursive=True)):
                    resident[process] = process.memory_info().rss
                    self.seconds[process.pid] = sum(process.cpu_times()[:2])
                self.peak = max(self.peak, sum(resident.values()))
                own = (size for process, size in resident.items() if process.name() != "java")
                self.own_peak = max(self.own_peak, sum(own))
