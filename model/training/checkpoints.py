"""A run's checkpoints. Each is a folder that appears whole, by one rename.

RUN/checkpoints/epoch-E-step-S/checkpoint.json  the model, the data's versions and the progress
                              /dense.pt         dense weights, their averages and optimiser state
                              /tables-R.pt      rank R's rows of the id tables, with Adagrad's sums

Tensors are read with `weights_only=True`, which runs no code from the file.
"""

import json
import os
import pickle
import shutil
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import IO, Any, Self

import torch
from torch import nn

from ctxunits.model.training.optimizers import Optimizers
from ctxunits.model.training.ranks import Ranks
from ctxunits.model.training.splits import Split
from ctxunits.model.training.tables import PlacedTable
from ctxunits.schemas.errors import CtxunitsError, InputError
from ctxunits.schemas.features import FeatureSchema
from ctxunits.schemas.training import Training

FORMAT_VERSION = 1


@dataclass
class Progress:
    epoch: int = 0
    step: int = 0
    batch: int = 0
    """The batches of this epoch that all ranks together have taken."""
    loader: dict[str, Any] | None = None
    validations: list[dict[str, Any]] = field(default_factory=list)
    """The `checkpoint`, `step` and `valid` metrics of each validation so far."""

    @property
    def name(self) -> str:
        return f"epoch-{self.epoch:04}-step-{self.step:09}"

    @property
    def best(self) -> dict[str, Any] | None:
        return min(self.validations, key=lambda entry: entry["valid"]["logloss"], default=None)

    @property
    def validations_since_best(self) -> int:
        return len(self.validations) - 1 - self.validations.index(self.best) if self.best else 0


@dataclass(frozen=True)
class Run:
    """What a run is, and how far it has come. Seed and progress are all its random state."""

    training: Training
    network_config: dict[str, Any]
    schema: FeatureSchema
    split: Split
    asked: dict[str, Any]
    """The `days`, `splits` and `start_from` that the split was made from."""
    progress: Progress = field(default_factory=Progress)


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    run: Run
    table_files: int

    @classmethod
    def open(cls, path: Path) -> Self:
        file = path / "checkpoint.json"
        try:
            stored = json.loads(file.read_bytes())
            if stored["format_version"] != FORMAT_VERSION:
                raise InputError(
                    f"{file}: format version {stored['format_version']}, but this release reads "
                    f"version {FORMAT_VERSION}"
                )
            run = Run(
                Training(**stored["training"]),
                stored["network_config"],
                FeatureSchema.from_json(stored["schema"]),
                Split.from_json(stored["split"]),
                stored["asked"],
                Progress(**stored["progress"]),
            )
            return cls(path, run, stored["table_files"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{file}: not a readable checkpoint ({error})") from error

    @classmethod
    def latest(cls, folder: Path) -> Self | None:
        paths = sorted(folder.glob("checkpoints/epoch-*"))
        return cls.open(paths[-1]) if paths else None

    @classmethod
    def best(cls, path: str | os.PathLike[str]) -> Self:
        """The best checkpoint in a run's folder, or the checkpoint whose own folder this is."""
        path = Path(path)
        if (path / "checkpoint.json").exists():
            return cls.open(path)
        latest = cls.latest(path)
        if latest is None:
            raise InputError(f"{path}: holds no checkpoint; name a folder that `train` wrote")
        best = latest.run.progress.best
        return cls.open(latest.path.with_name(best["checkpoint"])) if best else latest

    def load(
        self, network: nn.Module, tables: list[PlacedTable], optimizers: Optimizers | None = None
    ) -> None:
        """With optimisers, restores training. Without, loads the averaged weights, for scoring."""
        dense = self._tensors("dense.pt")
        weights = dense["network"] | ({} if optimizers else dense["optimizers"]["averages"])
        network.load_state_dict(weights | {f"{t.name}.weight": t.weight for t in tables})
        if optimizers:
            optimizers.load_state_dict(dense["optimizers"])
        for index in range(self.table_files):
            slices = self._tensors(f"tables-{index}.pt")
            for table in tables:
                stored = slices[table.name]
                table.copy_rows(table.weight, stored["weight"], stored["start"])
                if optimizers:
                    squares = optimizers.squares[table.name]
                    table.copy_rows(squares, stored["squares"], stored["start"])

    def _tensors(self, name: str) -> Any:
        try:
            # Mapped, so that a rank reads only its own rows of the tables.
            return torch.load(self.path / name, "cpu", weights_only=True, mmap=True)
        except (OSError, RuntimeError, pickle.UnpicklingError) as error:
            cause = "missing" if isinstance(error, FileNotFoundError) else "damaged, or not tensors"
            raise InputError(f"{self.path / name}: {cause}") from error


def save_checkpoint(
    folder: Path,
    run: Run,
    network: nn.Module,
    tables: list[PlacedTable],
    optimizers: Optimizers,
    ranks: Ranks,
) -> None:
    """Writes the run's state, then removes every other checkpoint but the best."""
    partial = folder / "checkpoints" / "partial"
    if ranks.is_first:
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
    ranks.wait()
    table_files = ranks.count if run.training.shard_embeddings else 1
    if ranks.rank < table_files:
        slices = {
            table.name: {
                "start": table.rows.start,
                "weight": table.weight.detach(),
                "squares": optimizers.squares[table.name],
            }
            for table in tables
        }
        _write(partial / f"tables-{ranks.rank}.pt", lambda file: torch.save(slices, file))
    ranks.wait()
    if ranks.is_first:
        in_tables = {f"{table.name}.weight" for table in tables}
        weights = {k: value for k, value in network.state_dict().items() if k not in in_tables}
        dense = {"network": weights, "optimizers": optimizers.state_dict()}
        _write(partial / "dense.pt", lambda file: torch.save(dense, file))
        record = {"format_version": FORMAT_VERSION, "table_files": table_files, **asdict(run)}
        write_json(partial / "checkpoint.json", record)
        latest = partial.rename(partial.with_name(run.progress.name))
        best = run.progress.best or {}
        for path in latest.parent.glob("epoch-*"):
            if path.name not in (latest.name, best.get("checkpoint")):
                shutil.rmtree(path.rename(partial))
    ranks.wait()


def write_json(path: Path, content: dict[str, Any]) -> None:
    text = json.dumps(content, indent=2, ensure_ascii=False) + "\n"
    partial = path.with_suffix(".partial")
    _write(partial, lambda file: file.write(text.encode()))
    partial.replace(path)


def _write(path: Path, write: Callable[[IO[bytes]], object]) -> None:
    try:
        with path.open("wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
    except (OSError, RuntimeError) as error:
        # torch.save reports a full disk as a RuntimeError, raised while handling the OSError.
        raise CtxunitsError(f"{path}: cannot be written ({error.__context__ or error})") from error
