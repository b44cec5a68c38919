"""Equations 1, 2 and 4: a linear tokenizer for each group of features, and the units' tokens.

Shapes: T tokens, d width, e embedding size, K context tokens; the rest as in `schemas.batch`.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ctxunits.model.kernels.segments import ranges, segment_ids
from ctxunits.model.networks.embeddings import OLDEST_SECONDS, Embeddings, FeedbackEmbedding
from ctxunits.model.networks.layout import candidate_items
from ctxunits.model.networks.unicon.config import UniConConfig
from ctxunits.schemas.batch import Batch
from ctxunits.schemas.features import FeatureSchema

AGE_KNOTS = 16


class Tokenizer(nn.Module):
    def __init__(self, schema: FeatureSchema, config: UniConConfig) -> None:
        super().__init__()
        size, width = config.embeddings.size, config.width
        self.positions = config.heads.positions
        self.embeddings = Embeddings(schema, config.embeddings)
        self.feedback = FeedbackEmbedding(len(schema.actions), size)
        self.position = nn.Embedding(1 + self.positions, size)
        nn.init.normal_(self.position.weight, std=0.1)
        # A candidate's feedback and position are labels, so it has these in their place.
        self.placeholders = nn.Parameter(0.1 * torch.randn(2 * size))

        self.groups = [
            [index for index, feature in enumerate(schema.of("context")) if feature.token == token]
            for token in schema.context_tokens
        ]
        item_width = self.embeddings.item.width + 2 * size + self.embeddings.candidate.width
        self.item = nn.Linear(item_width, width)
        self.contexts = nn.ModuleList(nn.Linear(len(group) * size, width) for group in self.groups)
        # The extra input is constant, so that a user with no features still has a token.
        self.user = nn.Linear(self.embeddings.user.width + 1, width, bias=False)

    def embed(self, batch: Batch[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """The inputs of the item [I, ·], context [U, fields, e] and user [U, ·] tokenizers."""
        fields, candidates = self.embeddings(batch), candidate_items(batch)
        dtype = self.placeholders.dtype
        feedback = self.feedback(batch.items.feedback).to(dtype)
        position = self.position(batch.items.positions.long().clamp(max=self.positions))

        own = fields.candidate.flatten(1).to(dtype)
        observed = torch.cat(
            [feedback, position, own.new_zeros(feedback.shape[0], own.shape[1])], 1
        )
        latent = torch.cat([self.placeholders.expand(own.shape[0], -1), own], dim=1)
        items = torch.cat([fields.item.flatten(1), observed.index_copy(0, candidates, latent)], 1)
        return items, fields.context, F.pad(fields.user.flatten(1), (0, 1), value=1)

    def forward(
        self, items: Tensor, context: Tensor, user: Tensor, item_offsets: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The units' tokens [T, d], and their offsets."""
        others = [
            tokenize(torch.cat([context[:, index] for index in group], dim=1))
            for tokenize, group in zip(self.contexts, self.groups, strict=True)
        ]
        return _interleave(
            self.item(items), torch.stack([*others, self.user(user)], 1), item_offsets
        )


def _interleave(items: Tensor, others: Tensor, item_offsets: Tensor) -> tuple[Tensor, Tensor]:
    """Puts each unit's other tokens [U, K + 1, d] after its items [I, d]."""
    (item_count, width), (unit_count, extra), device = items.shape, others.shape[:2], items.device
    unit_offsets = item_offsets + extra * torch.arange(unit_count + 1, device=device).int()
    item_rows = ranges(unit_offsets[:-1], item_offsets, item_count)
    other_rows = unit_offsets[1:, None] + torch.arange(-extra, 0, device=device)
    tokens = items.new_empty(item_count + unit_count * extra, width)
    tokens.index_copy_(0, item_rows, items)
    return tokens.index_copy_(0, other_rows.flatten(), others.flatten(0, 1)), unit_offsets


class AgeEmbedding(nn.Module):
    """Tells each token how old its unit is, since attention is blind to order.

    The embedding is piecewise linear in the logarithm of the age.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(0.02 * torch.randn(width, AGE_KNOTS))

    def forward(self, tokens: Tensor, ages: Tensor, unit_offsets: Tensor) -> Tensor:
        place = (ages.log1p() / math.log(OLDEST_SECONDS)).clamp(max=1) * (AGE_KNOTS - 1)
        nearness = (1 - (place[:, None] - torch.arange(AGE_KNOTS, device=ages.device)).abs()).relu()
        units = segment_ids(unit_offsets, tokens.shape[0])
        return tokens + F.linear(nearness[units].to(self.weight.dtype), self.weight)
