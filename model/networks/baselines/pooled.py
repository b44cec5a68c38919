"""The input of Base, RankMixer and HubMixer: a candidate's fields, and its history pooled by DIN.

Shapes: F fields, C candidates, e embedding size, w the width of an event.
"""

import torch
from torch import Tensor, nn

from ctxunits.model.networks.embeddings import EmbeddingConfig
from ctxunits.model.networks.parts import DinPooling, side_by_side, token_axis_first
from ctxunits.model.networks.sequences import Inputs, SequenceReader, StreamConfig
from ctxunits.schemas.batch import Batch
from ctxunits.schemas.features import FeatureSchema

HISTORY_FIELDS = 2


class PooledFields(nn.Module):
    def __init__(
        self, schema: FeatureSchema, embeddings: EmbeddingConfig, stream: StreamConfig
    ) -> None:
        super().__init__()
        self.reader = reader = SequenceReader(schema, embeddings, stream)
        size, width = embeddings.size, HISTORY_FIELDS * embeddings.size
        self.event = nn.Linear(reader.event_fields * size, width)
        self.query = nn.Linear(len(reader.candidate_features) * size, width)
        self.pooling = DinPooling(width)
        self.count = reader.target_fields + HISTORY_FIELDS

    def forward(self, batch: Batch[Tensor]) -> Tensor:
        """Each candidate's fields, with its pooled history among them: [C, F, e]."""
        return self.of_inputs(self.reader(batch))

    def of_inputs(self, inputs: Inputs, *added: Tensor) -> Tensor:
        """The same from what the reader gave, followed by any added fields [F, C, e]."""
        request = inputs.request.index_select(1, inputs.examples)
        history = token_axis_first(self.history(inputs), HISTORY_FIELDS)
        fields = [request, inputs.candidate, history, *added]
        return torch.cat([part.transpose(0, 1) for part in fields], dim=1)

    def history(self, inputs: Inputs) -> Tensor:
        """Each candidate's pooled events: [C, w]."""
        # With one sequence, its members are the events.
        pooled: Tensor = self.pooling(
            self.query(side_by_side(inputs.candidate)),
            self.event(side_by_side(inputs.events)),
            inputs.sequences.of_candidates(),
        )
        return pooled

    def flops(self, batch: Batch[Tensor]) -> float:
        events, pairs = (float(lengths.sum()) for lengths in self.reader.lengths(batch))
        per_map = 2 * self.query.out_features**2
        per_event, per_candidate = (
            per_map + 2 * m.weight.numel() for m in (self.event, self.query)
        )
        pooling = per_event * events + per_map * pairs + per_candidate * len(batch.labels.exposed)
        return self.reader.flops(batch) + pooling
