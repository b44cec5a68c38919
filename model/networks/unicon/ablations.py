"""UniCon without parts of its structure, as in the paper's ablations. Depth and width stay.

Shapes: T tokens, F context and user fields, d width; the rest as in `schemas.batch`.
"""

import torch
from torch import Tensor, nn

from ctxunits.model.kernels.segments import lengths_of, offsets_of, ranges, segment_ids
from ctxunits.model.networks.layout import target_units
from ctxunits.model.networks.parts import TokenwiseLinear
from ctxunits.model.networks.unicon.config import UniConConfig
from ctxunits.model.networks.unicon.layers import Layer, Stream, TargetPrefix
from ctxunits.model.networks.unicon.network import UniCon
from ctxunits.schemas.batch import Batch
from ctxunits.schemas.features import FeatureSchema


class GlobalLayer(Layer):
    """Attention across each example, in the place of attention within its units."""

    def forward(self, stream: Stream) -> Tensor:
        normed = self.attention_norm(stream.tokens)
        return self.attend_across(stream.tokens, stream.instance_offsets, normed, stream)


class WithoutIntra(UniCon):
    """Every layer attends across the example. Units matter only to compression, if that is on."""

    def __init__(self, config: UniConConfig, schema: FeatureSchema) -> None:
        super().__init__(config, schema)
        self.intra = nn.ModuleList(GlobalLayer(config) for _ in range(config.blocks))

    def represent(self, batch: Batch[Tensor]) -> Tensor:
        candidates = TargetPrefix(batch.labels.offsets, batch.labels.exposed.shape[0])
        tokens, offsets = self.tokenize(batch)
        tokens, weights = self.age(tokens, batch.units.ages, offsets), self.candidate_weights(batch)
        stream = Stream(tokens, offsets, batch.example_offsets, weights=weights)
        for block, inter in enumerate(self.inter):
            stream = inter(stream.with_tokens(self.intra[block](stream)))
        represented: Tensor = self.last(stream.with_tokens(self.intra[-1](stream)), candidates)
        return represented

    def tokenize(self, batch: Batch[Tensor]) -> tuple[Tensor, Tensor]:
        tokens, offsets = self.tokenizer(*self.tokenizer.embed(batch), batch.units.item_offsets)
        return tokens, offsets


class WithoutOrganization(WithoutIntra):
    """A unit's other tokens are added to each of its items, which then form one flat sequence."""

    def __init__(self, config: UniConConfig, schema: FeatureSchema) -> None:
        super().__init__(config, schema)
        self.added_tokens, self.extra_tokens = schema.extra_tokens, 0

    def tokenize(self, batch: Batch[Tensor]) -> tuple[Tensor, Tensor]:
        tokens, offsets = super().tokenize(batch)
        item_offsets, count = batch.units.item_offsets, batch.items.positions.shape[0]
        others = tokens[
            offsets[1:, None] + torch.arange(-self.added_tokens, 0, device=tokens.device)
        ]
        items = tokens.index_select(0, ranges(offsets[:-1], item_offsets, count))
        return items + others.sum(1).index_select(0, segment_ids(item_offsets, count)), item_offsets


class WithoutTargetUnit(UniCon):
    """The target is no unit: each of its context and user fields is a token with its own
    tokenizer, and in intra-context layers each of its tokens sees only itself.
    """

    def __init__(self, config: UniConConfig, schema: FeatureSchema) -> None:
        super().__init__(config, schema)
        self.extra_tokens = len(schema.of("context")) + len(schema.of("user"))
        self.fields = TokenwiseLinear(self.extra_tokens, config.embeddings.size, config.width)

    def represent(self, batch: Batch[Tensor]) -> Tensor:
        candidates = TargetPrefix(batch.labels.offsets, batch.labels.exposed.shape[0])
        targets = self._whole_targets(candidates)
        stream = self._tokenize(batch, targets)
        for block, intra in enumerate(self.intra):
            tokens = intra(stream.tokens, _loosened(stream, targets), None)
            if block == 0:
                tokens = self.age(tokens, batch.units.ages, stream.unit_offsets)
            stream = stream.with_tokens(tokens)
            if block < len(self.inter):
                stream = self.inter[block](stream)
        represented: Tensor = self.last(stream, candidates)
        return represented

    def _whole_targets(self, candidates: TargetPrefix) -> TargetPrefix:
        offsets, examples = candidates.offsets, candidates.offsets.shape[0] - 1
        before = torch.arange(examples + 1, dtype=offsets.dtype, device=offsets.device)
        extra = self.extra_tokens
        return TargetPrefix(offsets + extra * before, candidates.total + extra * examples)

    def _tokenize(self, batch: Batch[Tensor], targets: TargetPrefix) -> Stream:
        items, context, user = self.tokenizer.embed(batch)
        tokens, offsets = self.tokenizer(items, context, user, batch.units.item_offsets)
        last = target_units(batch.example_offsets)
        fields = torch.cat([context[last].flatten(1), user[last, :-1]], dim=1)
        own = self.fields(fields.unflatten(1, (self.extra_tokens, -1)).transpose(0, 1))

        # Each target grows to its new length, and the tokens after its candidates are replaced.
        new_offsets = offsets_of(
            lengths_of(offsets).index_copy(0, last, lengths_of(targets.offsets))
        )
        growth = self.extra_tokens - len(self.tokenizer.contexts) - 1
        rows = ranges(offsets[:-1], new_offsets, tokens.shape[0] + growth * last.shape[0])
        tokens = tokens.index_select(0, rows.clamp(max=tokens.shape[0] - 1))
        places = (
            new_offsets[last + 1] + torch.arange(-self.extra_tokens, 0, device=last.device)[:, None]
        )
        tokens = tokens.index_copy(0, places.flatten(), own.flatten(0, 1))
        weights = self.candidate_weights(batch)
        return Stream(tokens, new_offsets, batch.example_offsets, weights=weights)


def _loosened(stream: Stream, targets: TargetPrefix) -> Tensor:
    """The offsets of the history's units, and of each target token by itself."""
    starts = torch.cat([stream.unit_offsets.long(), stream.target_rows(targets)])
    is_start = starts.new_zeros(stream.tokens.shape[0] + 1).index_fill(0, starts, 1)
    examples = stream.example_offsets.shape[0] - 1
    return segment_ids(offsets_of(is_start), starts.shape[0] - examples).int()


def build_unicon(config: UniConConfig, schema: FeatureSchema) -> UniCon:
    variants = {
        "units": UniCon,
        "no_intra": WithoutIntra,
        "flat": WithoutIntra,
        "no_organization": WithoutOrganization,
        "no_target_unit": WithoutTargetUnit,
    }
    return variants[config.structure](config, schema)
