"""Compiles a network into a bundle with AOTInductor, and checks it against the eager network."""

import json
import os
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from ctxunits.model.export.bundle import FORMAT_VERSION, METADATA_KEY, Bundle, load_bundle
from ctxunits.model.export.inputs import flatten_inputs, rebuild_batch
from ctxunits.model.export.samples import random_batch
from ctxunits.model.networks.ranker import Ranker
from ctxunits.model.training.acceleration import mixed_precision
from ctxunits.schemas.batch import Batch
from ctxunits.schemas.errors import CtxunitsError
from ctxunits.schemas.features import FeatureSchema

# The largest difference in a probability. CUDA runs in bf16, where a near tie between two units'
# keep scores may also fall the other way.
TOLERANCE = {"cpu": 1e-4, "cuda": 5e-2}
# Typical sizes: tracing fixes a size of 0 or 1 for good, and the compiler plans for these.
_TRACED_SHAPE = [[7] * 64] * 5


class _LargeProductsByOneDnn(TorchFunctionMode):
    """Sends large matrix products to oneDNN, which is twice as fast as MKL on an AMD EPYC.

    It prepares a kernel for each new number of rows, which only a large weight repays.
    """

    LARGE = 2**20

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is F.linear and not kwargs and torch.backends.mkldnn.is_available():
            rows, weight, bias = args[0], args[1], args[2] if len(args) > 2 else None
            if weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= self.LARGE:
                return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
        return func(*args, **kwargs or {})


class _SumsWithoutAtomics(TorchFunctionMode):
    """Leaves sums by segment to ATen, which gives each segment to one thread.

    Inductor would add each number atomically, and a history's rows all go to one example's sum.
    """

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is Tensor.index_add and not kwargs and args[0].is_cpu and args[1] == 0:
            sums, _, ids, rows = args
            ids = ids.long().view(-1, *[1] * (rows.dim() - 1))
            return sums.scatter_add(0, ids.expand_as(rows), rows)
        return func(*args, **kwargs or {})


class _Flat(nn.Module):
    def __init__(self, network: Ranker, schema: FeatureSchema, names: list[str]) -> None:
        super().__init__()
        self.network, self.schema, self.names = network, schema, names

    def forward(self, arrays: list[Tensor]) -> tuple[Tensor, ...]:
        batch = rebuild_batch(dict(zip(self.names, arrays, strict=True)), self.schema)
        with mixed_precision(arrays[0].device), _LargeProductsByOneDnn(), _SumsWithoutAtomics():
            return tuple(self.network(batch))


def export_bundle(
    network: Ranker,
    schema: FeatureSchema,
    samples: Sequence[Batch[Tensor]],
    path: str | os.PathLike[str],
    metadata: Mapping[str, Any] | None = None,
) -> Bundle:
    """Writes a bundle for the network's device, and returns it loaded.

    Nothing is written unless it scores each of the sample batches as the network does.
    """
    path, device = Path(path), next(network.parameters()).device
    samples = [sample.map(lambda array: array.to(device)) for sample in samples]
    program, inputs = trace(network, schema, device)
    description = {
        "format_version": FORMAT_VERSION,
        "device": device.type,
        "torch": torch.__version__,
        "schema": schema.to_json(),
        "actions": [task.name for task in network.tasks],
        "inputs": [[name, str(a.dtype), list(a.shape[1:])] for name, a in inputs.items()],
        "metadata": dict(metadata or {}),
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch, torch.no_grad():
        draft = Path(scratch, "bundle.pt2")
        _compile(program, draft, description)
        bundle = load_bundle(draft)
        for sample in samples:
            _check(bundle, network, sample, path)
        draft.replace(path)
    return bundle


def trace(
    network: Ranker, schema: FeatureSchema, device: torch.device
) -> tuple[ExportedProgram, dict[str, Tensor]]:
    """The network as a graph for batches of any size, and the inputs that it was traced with."""
    batch = random_batch(_TRACED_SHAPE, schema).map(lambda array: array.to(device))
    inputs = flatten_inputs(batch, schema)
    module, arrays = _Flat(network.eval(), schema, list(inputs)), list(inputs.values())
    any_rows = [{0: torch.export.Dim.DYNAMIC} for _ in arrays]
    with torch.no_grad():
        program = torch.export.export(module, (arrays,), dynamic_shapes=(any_rows,), strict=False)
    return program, inputs


def _compile(program: ExportedProgram, path: Path, description: dict[str, Any]) -> None:
    options = {
        "aot_inductor.metadata": {METADATA_KEY: json.dumps(description)},
        # Tuning at compile time feeds GPU kernels random offsets, which lead them out of bounds.
        # Without it they are tuned in a real pass over the traced batch. It would not do to set
        # `autotune_with_sample_inputs`: that spares our kernels, but not Inductor's own gathers.
        "triton.autotune_at_compile_time": False,
        "triton.autotune_pointwise": False,
        "online_softmax": False,
        # Or sums get a slot for each thread of this machine, and a larger one writes past them.
        "cpp.dynamic_threads": True,
    }
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # torch's, to itself.
        torch._inductor.aoti_compile_and_package(
            program, package_path=str(path), inductor_configs=options
        )


def _check(bundle: Bundle, network: Ranker, sample: Batch[Tensor], path: Path) -> None:
    with mixed_precision(bundle.device):
        expected = network(sample)
    pairs = zip(bundle(sample), expected, strict=True)
    gap = float(torch.stack([(a.sigmoid() - b.sigmoid()).abs().max() for a, b in pairs]).max())
    if not gap <= TOLERANCE[bundle.device.type]:
        raise CtxunitsError(
            f"{path}: not written; its scores differ from the network's by {gap:.2g}"
        )
