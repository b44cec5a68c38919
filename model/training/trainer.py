"""Trains a network on a lake's shards: epochs, validation, early stopping and checkpoints."""

import math
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import asdict, replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from torch import Tensor

from ctxunits.model.checksums import json_checksum
from ctxunits.model.networks.common_ids import common_rows
from ctxunits.model.training.acceleration import Uploader, accelerate
from ctxunits.model.training.batching import with_batch_sizes
from ctxunits.model.training.checkpoints import (
    Checkpoint,
    Run,
    save_checkpoint,
    set_aside_later,
    write_json,
)
from ctxunits.model.training.evaluation import loader_options, make_network, measure, running_on
from ctxunits.model.training.limits import is_done, is_due_to_validate, is_validated, steps_left
from ctxunits.model.training.monitor import Monitor
from ctxunits.model.training.optimizers import Optimizers
from ctxunits.model.training.ranks import Ranks
from ctxunits.model.training.reports import describe
from ctxunits.model.training.runs import open_run
from ctxunits.model.training.seeds import derive_seed
from ctxunits.model.training.splits import DayRange, Part, SplitRule
from ctxunits.model.training.step import Step
from ctxunits.model.training.threads import is_large, threads_for
from ctxunits.model.training.weekday import resting_tables
from ctxunits.schemas.batch import Batch
from ctxunits.schemas.errors import ConfigError
from ctxunits.schemas.training import Training

SCALER_TOKENS = 262_144
"""The size of the sample of training examples that finds common ids and fits numbers' bins."""


def train(
    lake: str | os.PathLike[str],
    out: str | os.PathLike[str],
    training: Training | None = None,
    *,
    days: DayRange = (None, None),
    split: SplitRule | None = None,
    start_from: str | os.PathLike[str] | None = None,
    pipeline: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """Trains into the folder `out`, or resumes the run there, and returns its `metrics.json`.

    With `start_from`, another run's folder, it continues from that run's best checkpoint on the
    days that it has not trained on. `pipeline` is the lake's config as JSON, which the run keeps
    for `export`. Under `torchrun`, every rank makes this same call.
    """
    lake, folder, training = os.fspath(lake), Path(out), training or Training()
    earlier = Path(start_from).resolve() if start_from else None
    with (
        running_on(training.device, training.kernels) as ranks,
        _claim(folder) if ranks.is_first else nullcontext(),
    ):
        opened = open_run(lake, folder, training, split or SplitRule(), days, earlier, ranks)
        # A day published meanwhile must not give the ranks different data.
        run, checkpoint = ranks.share(opened)
        if checkpoint and run.progress.step and ranks.is_first:
            set_aside_later(checkpoint)
        if pipeline and not run.progress.step:
            run = replace(run, pipeline_checksum=json_checksum(pipeline))
            if ranks.is_first:
                write_json(folder / "pipeline.json", pipeline)
        with closing(_Trainer(lake, folder, run, checkpoint, ranks)) as trainer:
            trainer.fit()
            return trainer.test()


def _claim(folder: Path) -> AbstractContextManager[object]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        return FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout:
        raise ConfigError(f"{folder}: another process is training there") from None
    except OSError as error:
        raise ConfigError(f"{folder}: cannot write there ({error.strerror})") from error


class _Trainer:
    def __init__(
        self, lake: str, folder: Path, run: Run, checkpoint: Checkpoint | None, ranks: Ranks
    ) -> None:
        self.lake, self.folder, self.ranks = lake, folder, ranks
        self.network, self.tables = make_network(run, ranks)
        self.totals = {
            name: part.loader(lake, schema=run.schema, max_units=run.training.max_units).totals
            for name, part in vars(run.split).items()
            if isinstance(part, Part)
        }
        sized = with_batch_sizes(run.training, self.totals["train"], ranks, is_large(self.network))
        self.run = run = replace(run, training=sized)
        self.training, self.progress = run.training, run.progress
        resting = resting_tables(self.network, run.lineage)
        self.optimizers = Optimizers(self.network, self.tables, run.training, resting)

        self.loader = run.split.train.loader(lake, **loader_options(run, ranks))
        self.mask = run.split.train.masker(lake, run.schema.actions)
        with threads_for(self.network, ranks):
            upload = self._set_first_weights(checkpoint)

        compile = run.training.compile
        self.is_compiled = ranks.device.type == "cuda" if compile is None else compile
        self.compiler_settings = accelerate(self.network, self.is_compiled, run.training.recompute)
        self.step = Step(self.network, self.tables, self.optimizers, ranks, upload)
        self.monitor = Monitor(folder, self.network, ranks, run.progress.step)

    def _set_first_weights(self, checkpoint: Checkpoint | None) -> Uploader:
        """Loads the weights, or draws and fits them. Returns the uploader that its sample gives."""
        run, ranks, sample = self.run, self.ranks, self._sample()
        first = next(sample)
        upload = Uploader(ranks.device, stand_in=first)
        draws_tables = checkpoint is None or run.training.reset_embeddings
        # With long histories, the sample would have room for too few targets to count their ids.
        self.common_rows = (
            common_rows(self.network, list(self._sample(max_units=0))) if draws_tables else {}
        )
        if checkpoint:
            checkpoint.load(self.network, self.tables, ranks, self.optimizers)
        else:
            self.optimizers.reset_tables(0, self.common_rows)
            self.network.fit_scalers(map(upload, (first, *sample)))
        return upload

    def fit(self) -> None:
        training, progress, split = self.training, self.progress, self.run.split
        self.monitor.say(
            f"Training {training.model} {training.size} on {self.ranks.count} × "
            f"{self.ranks.device.type}: {split.train}; validating on {split.valid}"
        )
        for action in split.untrained:
            self.monitor.say(f"Leaving {action} untrained until more of its labels are mature")
        if progress.step:
            self.monitor.say(f"Resuming {self.folder} after step {progress.step}")
        if self.ranks.is_first and not is_done(self.run):
            (self.folder / "metrics.json").unlink(missing_ok=True)
        while not is_done(self.run):
            self._run_epoch()

    def test(self) -> dict[str, Any]:
        """Measures the best checkpoint on the test part, and writes `metrics.json`."""
        best = Checkpoint.best(self.folder)
        best.load(self.network, self.tables, self.ranks)
        test = self._measure(self.run.split.test)
        in_tables = {id(table.weight) for table in self.tables}
        metrics = {
            "model": self.training.model,
            "size": self.training.size,
            "seed": self.training.seed,
            "valid": best.run.progress.validations[-1]["valid"],
            "test": test,
            "checkpoint": str(best.path.relative_to(self.folder)),
            "best_step": best.run.progress.step,
            "steps": self.progress.step,
            "dense_parameters": sum(
                weight.numel()
                for weight in self.network.parameters()
                if id(weight) not in in_tables
            ),
            "speed": self.monitor.speeds,
            "data": asdict(self.run.split),
            "started_from": self.run.asked["start_from"],
        }
        if untrained := self.run.split.untrained:
            metrics["untrained"] = untrained
        if self.ranks.is_first:
            write_json(self.folder / "metrics.json", metrics)
        self.ranks.wait()
        return metrics

    def close(self) -> None:
        self.monitor.close()
        self.compiler_settings.close()
        # If DDP outlived the process group, it would join gloo's threads while holding the GIL,
        # which one of them may need, and the rank would hang.
        del self.step

    def _sample(self, **changes: Any) -> Iterator[Batch[Tensor]]:
        """The first batches of the training part, which are the same on every rank."""
        options = loader_options(self.run, self.ranks)
        options |= {"rank": 0, "world_size": 1, "together": 1} | changes
        batches = map(self.mask, self.run.split.train.loader(self.lake, **options))
        return islice(batches, 1 + SCALER_TOKENS // options["max_tokens"])

    def _run_epoch(self) -> None:
        training, progress = self.training, self.progress
        if progress.loader is None:
            self.loader.set_epoch(progress.epoch)
            if progress.epoch and training.reset_embeddings:
                self.optimizers.reset_tables(progress.epoch, self.common_rows)
        else:
            self.loader.load_state_dict(progress.loader)
        self.network.start_epoch(progress.epoch)
        self.monitor.restart_clock()

        numbered = self._numbered_batches()
        while self._take_steps(numbered):
            self._save(is_due_to_validate(self.run))
            if is_done(self.run):
                return
        progress.epoch, progress.batch, progress.loader = progress.epoch + 1, 0, None
        self._save(validate=not is_validated(self.run))

    def _take_steps(self, numbered: Iterator[tuple[int, Batch[Tensor]]]) -> bool:
        """Trains until a checkpoint is due, and returns False if the epoch ends first."""
        training, progress, is_due = self.training, self.progress, False
        seed = derive_seed(training.seed, progress.epoch)
        with threads_for(self.network, self.ranks) as threads:
            while not is_due and (batches := dict(islice(numbered, training.accumulate))):
                results = self.step(batches, seed, threads)
                progress.step += 1
                self.monitor.record(progress, batches, results)
                is_due = (
                    is_due_to_validate(self.run) or progress.step % training.checkpoint_every == 0
                )
                if progress.step % training.log_every == 0 or self.monitor.owes_first_line:
                    self._log()
        self._log()
        return is_due

    def _numbered_batches(self) -> Iterator[tuple[int, Batch[Tensor]]]:
        for batch in self.monitor.timed(self.loader):
            number = self.progress.batch + self.ranks.rank
            self.progress.batch += self.ranks.count
            self.progress.loader = self.loader.state_dict()
            yield number, self.mask(batch)

    def _log(self) -> None:
        share = min(self.progress.batch / (len(self.loader) * self.ranks.count), 1)
        per_epoch = math.ceil(len(self.loader) / (self.training.accumulate or 1))
        self.monitor.log(self.progress, share, steps_left(self.run, per_epoch, share, self.totals))

    def _save(self, validate: bool) -> None:
        progress = self.progress
        if validate:
            with self.optimizers.averaged():
                valid = self._measure(self.run.split.valid)
            entry = {"checkpoint": progress.name, "step": progress.step, "valid": valid}
            progress.validations.append(entry)
            self.monitor.log_validation(progress.step, valid)
            self.monitor.say(f"valid  {describe(valid)}{'  best' * (progress.best is entry)}")
        save_checkpoint(
            self.folder, self.run, self.network, self.tables, self.optimizers, self.ranks
        )
        self.monitor.restart_clock()

    def _measure(self, part: Part) -> dict[str, Any]:
        # Compiling the regions again for a pass with no gradients would take longer than it saves.
        with torch.compiler.set_stance("force_eager") if self.is_compiled else nullcontext():
            return measure(self.network, self.run, self.lake, part, self.ranks)
