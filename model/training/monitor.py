"""Watches a run: its losses, its speed and its validations, on stderr and in TensorBoard."""

import math
import statistics
import sys
import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ctxunits.model.networks.ranker import Ranker
from ctxunits.model.training.acceleration import peak_flops
from ctxunits.model.training.checkpoints import Progress
from ctxunits.model.training.ranks import Ranks
from ctxunits.schemas.batch import Batch
from ctxunits.schemas.errors import CtxunitsError

_STEPS_BEFORE_FIRST_LINE, _STEPS_TIMED = 10, 100


class DivergedError(CtxunitsError):
    """A loss or gradient is not finite. The run's checkpoints are from before it."""


@dataclass(frozen=True)
class _Pending:
    """A step whose results may still be on their way from the GPU."""

    epoch: int
    step: int
    first_batch: int
    example_ids: dict[int, Tensor]
    results: dict[str, Tensor]
    arrived: torch.cuda.Event | None


class Monitor:
    def __init__(self, folder: Path, network: Ranker, ranks: Ranks, first_step: int) -> None:
        self._network, self._ranks = network, ranks
        self._pending: deque[_Pending] = deque()
        self._losses: dict[str, list[float]] = defaultdict(list)
        self._work: Counter[str] = Counter()
        self._started = time.perf_counter()
        self._step_ended, self._step_seconds = self._started, deque[float](maxlen=_STEPS_TIMED)
        self.speeds: list[dict[str, float]] = []
        """The speed in each stretch between two log lines."""
        self._board = None
        if ranks.is_first and find_spec("tensorboard"):
            from torch.utils.tensorboard import SummaryWriter

            # Purging hides what a killed run logged past its last checkpoint.
            self._board = SummaryWriter(folder / "tensorboard", purge_step=first_step + 1)

    @property
    def owes_first_line(self) -> bool:
        """Whether enough steps have been timed to say how long the run will take, as none has."""
        return not self.speeds and len(self._step_seconds) == _STEPS_BEFORE_FIRST_LINE

    def say(self, message: str) -> None:
        if self._ranks.is_first:
            print(message, file=sys.stderr, flush=True)

    def timed(self, batches: Iterable[Batch[Tensor]]) -> Iterator[Batch[Tensor]]:
        """The batches, with their work counted and the wait for each one timed."""
        asked = time.perf_counter()
        for batch in batches:
            self._work["wait_ns"] += int(1e9 * (time.perf_counter() - asked))
            if len(batch):
                self._work["tokens"] += int(batch.instance_offsets[-1])
                self._work["flops"] += int(3 * self._network.flops(batch))
            yield batch
            asked = time.perf_counter()

    def record(
        self, progress: Progress, batches: dict[int, Batch[Tensor]], results: dict[str, Tensor]
    ) -> None:
        """Queues a step's results, and checks those of earlier steps that have arrived."""
        began, self._step_ended = self._step_ended, time.perf_counter()
        self._step_seconds.append(self._step_ended - began)
        results = {name: value.to("cpu", non_blocking=True) for name, value in results.items()}
        is_cuda = self._ranks.device.type == "cuda"
        arrived = torch.cuda.current_stream().record_event() if is_cuda else None
        ids = {number: batch.example_ids for number, batch in batches.items()}
        first_batch = min(batches) - self._ranks.rank
        self._pending.append(
            _Pending(progress.epoch, progress.step, first_batch, ids, results, arrived)
        )
        while self._pending and ((event := self._pending[0].arrived) is None or event.query()):
            self._check(self._pending.popleft())

    def log(self, progress: Progress, share_of_epoch: float, steps_left: float) -> None:
        """Waits for the steps so far, checks them, and logs their losses and the time left."""
        while self._pending:
            self._check(self._pending.popleft())
        if not self._losses:
            return
        losses = {name: sum(values) / len(values) for name, values in self._losses.items()}
        speed = self._speed()
        self.speeds.append({"step": progress.step, **speed})
        self._plot("train", losses, progress.step)
        self._plot("speed", speed, progress.step)
        del losses["gradient_norm"]
        use = f", {speed['mfu']:.1%} MFU" if "mfu" in speed else ""
        self.say(
            f"epoch {progress.epoch + 1} {share_of_epoch:4.0%}  step {progress.step}  "
            + "".join(f"{name} {value:.4f}  " for name, value in losses.items() if value)
            + f"{speed['tokens_per_second']:,.0f} tokens/s{use}, "
            + f"{speed['data_wait']:.0%} waiting for data, "
            # The median leaves out the steps that compiled.
            + f"about {_duration(steps_left * statistics.median(self._step_seconds))} left"
        )
        self._losses.clear()
        self._work.clear()
        self.restart_clock()

    def log_validation(self, step: int, report: dict[str, Any]) -> None:
        self._plot("valid", report, step)
        self._plot("valid_without_position", report["without_position"], step)

    def restart_clock(self) -> None:
        """Keeps what came since the last log line, such as a validation, out of the speed."""
        self._started = self._step_ended = time.perf_counter()

    def close(self) -> None:
        if self._board:
            self._board.close()

    def _check(self, step: _Pending) -> None:
        if step.arrived:
            step.arrived.synchronize()
        shares = step.results.pop("batches").tolist()
        results = {name: float(value) for name, value in step.results.items()}
        numbers = range(step.first_batch, step.first_batch + len(shares))
        bad = [n for n, share in zip(numbers, shares, strict=True) if not math.isfinite(share)]
        if bad or not math.isfinite(results["gradient_norm"]):
            named = bad or numbers
            ids = [int(i) for n in named if n in step.example_ids for i in step.example_ids[n][:3]]
            raise DivergedError(
                f"the {'loss' if bad else 'gradient'} is not finite at step {step.step}, in batch "
                f"{', '.join(map(str, named))} of epoch {step.epoch + 1}"
                + (f", whose example ids start with {', '.join(map(str, ids))}" if ids else "")
            )
        for name, value in results.items():
            self._losses[name].append(value)

    def _speed(self) -> dict[str, float]:
        ranks, seconds = self._ranks, time.perf_counter() - self._started
        work = [self._work[name] for name in ("tokens", "flops", "wait_ns")]
        tokens, flops, wait_ns = ranks.sum(torch.tensor(work, dtype=torch.float64)).tolist()
        speed = {
            "seconds": seconds,
            "tokens_per_second": tokens / seconds,
            "tflops": flops / seconds / 1e12,
            "data_wait": wait_ns / 1e9 / seconds / ranks.count,
        }
        if peak := peak_flops(ranks.device):
            speed["mfu"] = flops / seconds / ranks.count / peak
        if ranks.device.type == "cuda":
            speed["peak_memory_gib"] = torch.cuda.max_memory_allocated() / 2**30
        return speed

    def _plot(self, section: str, values: dict[str, Any], step: int) -> None:
        for name, value in values.items():
            if self._board and isinstance(value, float):
                self._board.add_scalar(f"{section}/{name}", value, step)


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5_400 else f"{seconds / 3_600:.1f} h"
