"""A run's checkpoints. Each is a folder that appears whole, by one rename.

RUN/checkpoints/epoch-E-step-S/checkpoint.json  the model, the data's versions and the progress
                              /dense.pt         dense weights, their averages and optimiser state
                              /tables-R.pt      rank R's rows of the id tables, with Adagrad's sums

Since format 2, `checkpoint.json` holds a checksum of itself, of the other files, and of the run's
`pipeline.json`. The tensors of format 1 are checked by the CRCs in their zip files.

Tensors are read with `weights_only=True`, which runs no code from the file.
"""

import json
import os
import pickle
import shutil
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import IO, Any, Self

import torch
from torch import nn

from ctxunits.model.checksums import (
    DamagedError,
    check_zip,
    file_checksum,
    read_json,
    with_checksum,
)
from ctxunits.model.training.id_tables import PlacedTable
from ctxunits.model.training.lineage import Learned, Lineage, lineage_names
from ctxunits.model.training.optimizers import Optimizers
from ctxunits.model.training.ranks import Ranks
from ctxunits.model.training.splits import Split
from ctxunits.schemas.errors import CtxunitsError, InputError
from ctxunits.schemas.features import FeatureSchema
from ctxunits.schemas.training import Training

FORMAT_VERSION = 2


def objective(report: dict[str, Any]) -> float:
    """The loss by which checkpoints are chosen: the log loss, weighted as in training."""
    return float(report.get("weighted_logloss", report["logloss"]))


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
        return min(self.validations, key=lambda entry: objective(entry["valid"]), default=None)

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
    pipeline_checksum: str | None = None
    learned: Lineage = field(default_factory=dict)
    """What each action has learned from by the end of this run."""

    @property
    def lineage(self) -> Lineage:
        """`learned`, or for a checkpoint that lacks it, all up to each action's training's end."""
        actions = self.network_config.get("heads", {}).get("actions", ())
        names = () if self.learned else lineage_names(actions)
        return self.learned | {name: Learned.up_to(self.split.train.of(name)) for name in names}


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    run: Run
    checksums: dict[str, str | None]
    """Of each file of tensors, by name. Format 1 has none."""

    @classmethod
    def open(cls, path: Path) -> Self:
        """Reads and checks `checkpoint.json`. The tensors are checked when they are loaded."""
        file = path / "checkpoint.json"
        stored = read_json(file)
        try:
            if (version := stored["format_version"]) > FORMAT_VERSION:
                raise InputError(
                    f"{file}: format version {version}, but this release reads up to "
                    f"version {FORMAT_VERSION}"
                )
            run = Run(
                Training(**{"together": 1} | stored["training"]),
                stored["network_config"],
                FeatureSchema.from_json(stored["schema"]),
                Split.from_json(stored["split"]),
                stored["asked"],
                Progress(**stored["progress"]),
                stored.get("pipeline_checksum"),
                {name: Learned.from_json(own) for name, own in stored.get("learned", {}).items()},
            )
            if version > 1:
                return cls(path, run, stored["checksums"])
            tables = (f"tables-{index}.pt" for index in range(stored["table_files"]))
            return cls(path, run, dict.fromkeys(["dense.pt", *tables]))
        except (ValueError, KeyError, TypeError) as error:
            raise DamagedError(file, f"not a checkpoint: {error}") from error

    @classmethod
    def latest(cls, folder: Path) -> Self | None:
        paths = checkpoint_folders(folder)
        return cls.open(paths[-1]) if paths else None

    @classmethod
    def to_resume(cls, folder: Path, ranks: Ranks) -> Self | None:
        """The newest undamaged checkpoint, or None if the run has saved none yet.

        It is an error if all are damaged, or the best one is, which the run would need at its end.
        """
        damage: list[DamagedError] = []
        for path in reversed(checkpoint_folders(folder)):
            try:
                checkpoint = cls.open(path)
                checkpoint.check(ranks)
                if (best := checkpoint.best_so_far()).path != path:
                    best.check(ranks)
            except DamagedError as error:
                damage.append(error)
                continue
            if damage and ranks.is_first:
                print(f"{damage[0]}; going back to {path.name}", file=sys.stderr)
            return checkpoint
        if damage:
            raise InputError(f"{damage[0]}; restore it, or train into another folder")
        return None

    @classmethod
    def best(cls, path: str | os.PathLike[str]) -> Self:
        """The best checkpoint in a run's folder, or the checkpoint whose own folder this is."""
        path = Path(path)
        if is_checkpoint(path):
            return cls.open(path)
        latest = cls.latest(path)
        if latest is None:
            raise InputError(f"{path}: holds no checkpoint; name a folder that `train` wrote")
        return latest.best_so_far()

    @property
    def pipeline_file(self) -> Path:
        return self.path.parent.parent / "pipeline.json"

    def best_so_far(self) -> Self:
        """The checkpoint with the best validation up to this one, or this one if there was none."""
        best = self.run.progress.best
        return self.open(self.path.with_name(best["checkpoint"])) if best else self

    def damaged_files(self, rank: int = 0, count: int = 1) -> list[InputError]:
        """An error for each damaged file of tensors, among this rank's share of the files."""
        errors: list[InputError] = []
        for name, checksum in list(self.checksums.items())[rank::count]:
            try:
                if checksum is None:
                    check_zip(self.path / name)
                elif file_checksum(self.path / name) != checksum:
                    raise DamagedError(self.path / name)
            except InputError as error:
                errors.append(error)
        return errors

    def check(self, ranks: Ranks) -> None:
        """Raises on every rank if a file is damaged. Only one of them reads each file."""
        for errors in ranks.share(ranks.gather(self.damaged_files(ranks.rank, ranks.count))):
            if errors:
                raise errors[0]

    def load(
        self,
        network: nn.Module,
        tables: list[PlacedTable],
        ranks: Ranks,
        optimizers: Optimizers | None = None,
    ) -> None:
        """Loads the averaged weights, for scoring. With optimisers, restores training instead."""
        self.check(ranks)
        dense = self._tensors("dense.pt")
        weights = dense["network"] | ({} if optimizers else dense["optimizers"]["averages"])
        network.load_state_dict(weights | {f"{t.name}.weight": t.weight for t in tables})
        if optimizers:
            optimizers.load_state_dict(dense["optimizers"])
        for name in self.checksums.keys() - {"dense.pt"}:
            slices = self._tensors(name)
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
            raise DamagedError(self.path / name, "not tensors") from error


def is_checkpoint(folder: Path) -> bool:
    """Whether this is a checkpoint's own folder, even one that has lost a file, and not a run's."""
    return any((folder / name).exists() for name in ("checkpoint.json", "dense.pt"))


def checkpoint_folders(run: Path) -> list[Path]:
    """The folders of a run's checkpoints, oldest first."""
    return sorted(run.glob("checkpoints/epoch-*"))


def set_aside_later(checkpoint: Checkpoint) -> None:
    """Renames the damaged checkpoints after this one, whose names the resumed run will need."""
    for path in checkpoint_folders(checkpoint.path.parent.parent):
        if path > checkpoint.path:
            aside = path.with_name(f"damaged-{path.name}")
            shutil.rmtree(aside, ignore_errors=True)
            path.rename(aside)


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
    written = {}
    if ranks.is_first or run.training.shard_embeddings:
        slices = {
            table.name: {
                "start": table.rows.start,
                "weight": table.weight.detach(),
                "squares": optimizers.squares[table.name],
            }
            for table in tables
        }
        written = _save_tensors(partial / f"tables-{ranks.rank}.pt", slices)
    checksums = {
        name: value for of_rank in ranks.gather(written) for name, value in of_rank.items()
    }
    if ranks.is_first:
        in_tables = {f"{table.name}.weight" for table in tables}
        weights = {k: value for k, value in network.state_dict().items() if k not in in_tables}
        dense = {"network": weights, "optimizers": optimizers.state_dict()}
        checksums |= _save_tensors(partial / "dense.pt", dense)
        record = {"format_version": FORMAT_VERSION, "checksums": checksums, **asdict(run)}
        write_json(partial / "checkpoint.json", with_checksum(record))
        latest = partial.rename(partial.with_name(run.progress.name))
        best = run.progress.best or {}
        for path in checkpoint_folders(folder):
            if path.name not in (latest.name, best.get("checkpoint")):
                shutil.rmtree(path.rename(partial))
    ranks.wait()


def write_json(path: Path, content: dict[str, Any]) -> None:
    text = json.dumps(content, indent=2, ensure_ascii=False) + "\n"
    partial = path.with_suffix(".partial")
    _write(partial, lambda file: file.write(text.encode()))
    partial.replace(path)


def _save_tensors(path: Path, tensors: dict[str, Any]) -> dict[str, str]:
    """Writes a file, and returns its checksum by its name."""
    _write(path, lambda file: torch.save(tensors, file))
    return {path.name: file_checksum(path)}


def _write(path: Path, write: Callable[[IO[bytes]], object]) -> None:
    try:
        with path.open("wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
    except (OSError, RuntimeError) as error:
        # torch.save reports a full disk as a RuntimeError, raised while handling the OSError.
        raise CtxunitsError(f"{path}: cannot be written ({error.__context__ or error})") from error
