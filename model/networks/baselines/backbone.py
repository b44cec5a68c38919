"""A network that takes DSIN and CIM, each of which gives a candidate more fields.

The UniCon paper does not say how it joins them to its baselines, so that is our choice.
Shapes: F fields, C candidates, e embedding size, d width.
"""

from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor

from ctxunits.model.networks.baselines.cim import Cim
from ctxunits.model.networks.baselines.dsin import Dsin
from ctxunits.model.networks.network import Network, NetworkConfig
from ctxunits.model.networks.options import added_option
from ctxunits.model.networks.ranker import LossTerm
from ctxunits.model.networks.sequences import Inputs, SequenceReader
from ctxunits.model.networks.tasks import binary_losses
from ctxunits.schemas.batch import Batch


@dataclass(frozen=True)
class CimConfig(NetworkConfig):
    cim: bool = added_option(False, formerly=False)
    """Whether each candidate also reads the other candidates of its example."""


@dataclass(frozen=True)
class BackboneConfig(CimConfig):
    dsin: bool = added_option(False, formerly=False)
    """Whether each candidate also reads the history cut into sessions."""


class Backbone(Network):
    thread_safe = True

    def attach(self, reader: SequenceReader, dsin: bool, cim: bool) -> int:
        """Builds the add-ons that are asked for, and returns the number of fields that they add."""
        self._readers = (reader,)  # In a tuple, or checkpoints would hold its weights twice.
        self.dsin = Dsin(reader) if dsin else None
        self.cim = Cim(reader) if cim else None
        return dsin * Dsin.FIELDS + cim * Cim.FIELDS

    @abstractmethod
    def interact(self, inputs: Inputs, added: list[Tensor]) -> Tensor:
        """The vector of each candidate [C, d], given also each add-on's fields [F, C, e]."""

    @abstractmethod
    def backbone_flops(self, batch: Batch[Tensor]) -> float:
        """The FLOPs of everything but the add-ons."""

    def represent(self, batch: Batch[Tensor]) -> Tensor:
        return self._run(batch)[0]

    def represent_with_losses(self, batch: Batch[Tensor]) -> tuple[Tensor, dict[str, LossTerm]]:
        (candidates, selected), labels = self._run(batch), batch.labels
        if selected is None:
            return candidates, {}
        total = (binary_losses(selected, labels.exposed) * labels.exposure_known).sum()
        return candidates, {"select": LossTerm(total, 1.0)}

    def own_loss_rows(self, batch: Batch[Tensor]) -> dict[str, Tensor]:
        return {"select": batch.labels.exposure_known.sum()} if self.cim else {}

    def fit_scalers(self, batches: Iterable[Batch[Tensor]]) -> None:
        sample = list(batches)
        super().fit_scalers(sample)
        if self.cim:
            self.cim.fit(sample)

    def flops(self, batch: Batch[Tensor]) -> float:
        total = self.backbone_flops(batch) + (self.cim.flops(batch) if self.cim else 0)
        return total + (self.dsin.flops(self._readers[0], batch) if self.dsin else 0)

    def _run(self, batch: Batch[Tensor]) -> tuple[Tensor, Tensor | None]:
        """The candidates' vectors, and CIM's logits for their being shown."""
        inputs = self._readers[0](batch)
        added, selected = [self.dsin(inputs, batch)] if self.dsin else [], None
        if self.cim:
            fields, selected = self.cim(inputs, batch.labels.offsets)
            added.append(fields)
        return self.interact(inputs, added), selected
