"""CIM (JD, WWW 2022): a candidate reads its list, weighted by who is likely to be shown.

The list is the example's candidates, as a set. Select learns which were shown, and is never told.
Shapes: E examples, C candidates, e embedding size, w = 2e width (ours).
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ctxunits.model.kernels.segments import lengths_of
from ctxunits.model.networks.layout import mean_rivals
from ctxunits.model.networks.network import matrix_flops
from ctxunits.model.networks.options import require_head_size
from ctxunits.model.networks.parts import attend, side_by_side, token_axis_first
from ctxunits.model.networks.sequences import Inputs, SequenceReader
from ctxunits.schemas.batch import Batch

HEADS = 2


class ListAttention(nn.Module):
    """A(Y, Z). The weights scale the values, and there is no FFN and no output map."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query, self.key_value = nn.Linear(width, width), nn.Linear(width, 2 * width)
        self.norm = nn.LayerNorm(width)

    def forward(self, queries: Tensor, listed: Tensor, weights: Tensor, offsets: Tensor) -> Tensor:
        keys, values = self.key_value(listed).relu().chunk(2, 1)
        keys_values = torch.cat([keys, values * weights.to(values.dtype)], 1)
        attended = attend(self.query(queries).relu(), keys_values, HEADS, offsets, offsets)
        outputs: Tensor = self.norm(queries + attended)
        return outputs


class Cim(nn.Module):
    FIELDS = 2
    trust: Tensor
    """The share of a training list that was not the candidate itself. It scales the values (ours),
    so that a network that learned on lists of one is not moved by lists of hundreds."""

    def __init__(self, reader: SequenceReader) -> None:
        super().__init__()
        size = reader.embeddings.item.size
        require_head_size("cim", size)
        width = self.FIELDS * size
        # A linear map of [request; candidate] is the sum of a map of each.
        self.of_request = nn.Linear(len(reader.request_features) * size, 3 * width, bias=False)
        self.of_candidate = nn.Linear(len(reader.candidate_features) * size, 3 * width)
        self.member = nn.Linear(len(reader.candidate_features) * size, width)
        self.select = nn.Sequential(
            nn.ReLU(), nn.Linear(2 * width, width), nn.ReLU(), nn.Linear(width, 1)
        )
        self.within, self.readout = ListAttention(width), ListAttention(width)
        self.register_buffer("trust", torch.ones(()))

    def forward(self, inputs: Inputs, offsets: Tensor) -> tuple[Tensor, Tensor]:
        """Each candidate's fields [2, C, e], and Select's logit for it [C]."""
        own, request = side_by_side(inputs.candidate), side_by_side(inputs.request)
        joined = self.of_request(request).index_select(0, inputs.examples) + self.of_candidate(own)
        listed = self.member(own)
        # Select does not read the scored item, so it and `within` run once for the whole list.
        hidden, queries = joined.split(2 * listed.shape[1], dim=1)
        selected = self.select(hidden).to(self.trust.dtype)
        weights = self.trust * selected.sigmoid()
        listed = self.within(listed, listed, weights, offsets)
        context = self.readout(queries, listed, weights, offsets)
        return token_axis_first(context, self.FIELDS), selected.squeeze(1)

    def fit(self, sample: Sequence[Batch[Tensor]]) -> None:
        rivals = mean_rivals(sample)
        self.trust.copy_(rivals / (1 + rivals))

    def flops(self, batch: Batch[Tensor]) -> float:
        sizes, per_example = (
            lengths_of(batch.labels.offsets).double(),
            matrix_flops(self.of_request),
        )
        maps = per_example * len(batch) + (matrix_flops(self) - per_example) * sizes.sum()
        return float(maps + 8 * self.member.out_features * sizes @ sizes)
