"""Loads a bundle: an AOTInductor package whose metadata says what it takes."""

import json
import os
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ctxunits.model.checksums import check_zip
from ctxunits.model.export.inputs import flatten_inputs
from ctxunits.model.networks.ranker import Predictions
from ctxunits.schemas.batch import Batch
from ctxunits.schemas.errors import InputError
from ctxunits.schemas.features import FeatureSchema

FORMAT_VERSION = 2
"""Since format 2 a bundle names its actions, and has an output for each."""
METADATA_KEY = "ctxunits"


class Bundle:
    """A compiled network. Threads may share it. Their calls take turns, as torch holds the GIL."""

    def __init__(self, path: str, description: dict[str, Any]) -> None:
        self.schema = FeatureSchema.from_json(description["schema"])
        self.actions: tuple[str, ...] = tuple(description.get("actions", ["click"]))
        """The names of `Predictions.actions`."""
        self.device = torch.device(description["device"])
        self.metadata: dict[str, Any] = description["metadata"]
        """What the exporter stored beside the network."""
        self._package = torch._C._aoti.AOTIModelPackageLoader(path, "model", False, 1, -1)

    def __call__(self, batch: Batch[Any]) -> Predictions:
        """Scores a batch of NumPy arrays or tensors. Of its labels, only the offsets are read."""
        return Predictions(self._package.run(self.inputs(batch)))

    def inputs(self, batch: Batch[Any]) -> list[Tensor]:
        """The package's arguments, in order."""
        arrays = flatten_inputs(batch.map(torch.as_tensor), self.schema).values()
        return [array.to(self.device).contiguous() for array in arrays]


def load_bundle(path: str | os.PathLike[str]) -> Bundle:
    """Checks a bundle for damage and loads it. That runs its native code, so it must be trusted."""
    path = os.fspath(path)
    description = read_description(path)
    if description["format_version"] > FORMAT_VERSION:
        raise InputError(f"{path}: was exported by a later release of ctxunits")
    if description["device"] == "cuda" and not torch.cuda.is_available():
        raise InputError(f"{path}: was exported for CUDA, and this machine has no GPU")
    try:
        return Bundle(path, description)
    except RuntimeError as error:
        versions = f"was exported with torch {description['torch']}, and {torch.__version__}"
        cause = str(error).partition("\n")[0]
        raise InputError(f"{path}: {versions} cannot load it: {cause}") from error


def read_description(path: str | os.PathLike[str]) -> dict[str, Any]:
    """What the exporter wrote about the bundle, once all of the file has passed its checksums."""
    try:
        with Path(path).open("rb") as file:
            if not zipfile.is_zipfile(file):
                raise InputError(f"{path}: is not a ctxunits bundle, or is damaged")
            check_zip(Path(path))
            package = zipfile.ZipFile(file)
            name = next(n for n in package.namelist() if n.endswith("wrapper_metadata.json"))
            return dict(json.loads(json.loads(package.read(name))[METADATA_KEY]))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except (zipfile.BadZipFile, StopIteration, KeyError) as error:
        raise InputError(f"{path}: is not a ctxunits bundle") from error
