"""Equations 3 to 6: tokens, a stack of blocks, and the heads."""

import torch
from torch import Tensor, nn

from ctxunits.model.kernels.segments import lengths_of, ranges
from ctxunits.model.networks.heads import Heads
from ctxunits.model.networks.network import Network
from ctxunits.model.networks.unicon.config import UniConConfig
from ctxunits.model.networks.unicon.flops import forward_flops
from ctxunits.model.networks.unicon.layers import (
    InterLayer,
    IntraLayer,
    LastLayer,
    Stream,
    TargetPrefix,
)
from ctxunits.model.networks.unicon.sharing import distinct_units
from ctxunits.model.networks.unicon.tokenizer import AgeEmbedding, Tokenizer
from ctxunits.schemas.batch import Batch
from ctxunits.schemas.features import FeatureSchema


class UniCon(Network):
    """The network. Block n is `intra[n]` and then `inter[n]`, or `last` in the last block."""

    def __init__(self, config: UniConConfig, schema: FeatureSchema) -> None:
        super().__init__()
        self.config, self.extra_tokens = config, schema.extra_tokens
        self.tokenizer = Tokenizer(schema, config)
        self.age = AgeEmbedding(config.width)
        self.intra = nn.ModuleList(IntraLayer(config) for _ in range(config.blocks))
        self.inter = nn.ModuleList(InterLayer(config, ratio) for ratio in config.keep_ratios)
        self.last = LastLayer(config)
        self.add_heads(Heads(config.width, config.heads, schema))

    def represent(self, batch: Batch[Tensor]) -> Tensor:
        candidates = TargetPrefix(batch.labels.offsets, batch.labels.exposed.shape[0])
        tokens = self.age(self._first_layer(batch), batch.units.ages, batch.unit_offsets)
        stream = Stream(tokens, batch.unit_offsets, batch.example_offsets)
        for inter, intra in zip(self.inter, list(self.intra)[1:], strict=True):
            stream = inter(stream)
            stream = stream.with_tokens(intra(stream.tokens, stream.unit_offsets))
        represented: Tensor = self.last(stream, candidates)
        return represented

    def _first_layer(self, batch: Batch[Tensor]) -> Tensor:
        """The tokenizer and the first intra-context layer, once for each distinct unit."""
        items, context, user = self.tokenizer.embed(batch)
        distinct = distinct_units(batch)
        if distinct is None:
            whole: Tensor = self.intra[0](
                *self.tokenizer(items, context, user, batch.units.item_offsets)
            )
            return whole

        tokens, offsets = self.tokenizer(
            items.index_select(0, distinct.items),
            context.index_select(0, distinct.units),
            user.index_select(0, distinct.units),
            distinct.item_offsets,
        )
        total = items.shape[0] + self.extra_tokens * context.shape[0]
        rows = ranges(offsets[distinct.stand_ins], batch.unit_offsets, total)
        return torch.index_select(self.intra[0](tokens, offsets), 0, rows)

    def regions(self) -> list[nn.Module]:
        return [self.tokenizer, self.age, *self.intra, *self.inter, self.last, self.heads]

    def flops(self, batch: Batch[Tensor]) -> float:
        sizes = lengths_of(batch.units.item_offsets).numpy() + self.extra_tokens
        return forward_flops(self.config, sizes, batch.example_offsets.numpy(), self.extra_tokens)
