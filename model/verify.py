"""Reads a run's folder, a checkpoint or a bundle back whole, and reports what is damaged."""

import os
from collections.abc import Callable
from pathlib import Path

from ctxunits.model.checksums import read_json
from ctxunits.model.export.bundle import read_description
from ctxunits.model.training.checkpoints import Checkpoint, checkpoint_folders, is_checkpoint
from ctxunits.schemas.errors import InputError


def verify_model(path: str | os.PathLike[str]) -> list[str]:
    """One line for each damaged or missing file. It runs no code from a bundle."""
    path = Path(path)
    if not path.is_dir():
        return _faults(read_description, path)
    faults = _faults(Checkpoint.best, path)
    for folder in [path] if is_checkpoint(path) else checkpoint_folders(path):
        try:
            checkpoint = Checkpoint.open(folder)
        except InputError as error:
            faults.append(str(error))
            continue
        faults += map(str, checkpoint.damaged_files())
        if folder != path and checkpoint.run.pipeline_checksum:
            faults += _faults(read_json, checkpoint.pipeline_file, checkpoint.run.pipeline_checksum)
    for bundle in sorted(path.glob("*.pt2")):
        faults += _faults(read_description, bundle)
    for name in ("metrics.json", "trial.json", "comparison.json", "pipeline.json"):
        if (path / name).exists():
            faults += _faults(read_json, path / name)
    return list(dict.fromkeys(faults))


def _faults(read: Callable[..., object], *arguments: object) -> list[str]:
    try:
        read(*arguments)
    except InputError as error:
        return [str(error)]
    return []
