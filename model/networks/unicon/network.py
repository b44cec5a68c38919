"""Equations 3 to 6: tokens, a stack of blocks, and the heads."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from ctxunits.model.kernels.segments import lengths_of, ranges
from ctxunits.model.networks.heads import Heads
from ctxunits.model.networks.layout import candidate_examples, mean_rivals, target_units
from ctxunits.model.networks.network import Network
from ctxunits.model.networks.unicon.config import UniConConfig
from ctxunits.model.networks.unicon.flops import forward_flops
from ctxunits.model.networks.unicon.layers import (
    CandidateWeights,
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

    thread_safe = True
    rivals: Tensor | None
    """How many other candidates a candidate had in training, on average."""

    def __init__(self, config: UniConConfig, schema: FeatureSchema) -> None:
        super().__init__()
        self.config, self.extra_tokens = config, schema.extra_tokens
        self.tokenizer = Tokenizer(schema, config)
        self.age = AgeEmbedding(config.width)
        self.intra = nn.ModuleList(IntraLayer(config) for _ in range(config.blocks))
        self.inter = nn.ModuleList(InterLayer(config, ratio) for ratio in config.keep_ratios)
        self.last = LastLayer(config)
        self.add_heads(Heads(config.width, config.heads, schema))
        self.register_buffer("rivals", torch.ones(()) if config.weigh_candidates else None)

    def fit_scalers(self, batches: Iterable[Batch[Tensor]]) -> None:
        sample = list(batches)
        super().fit_scalers(sample)
        if self.rivals is not None:
            self.rivals.copy_(mean_rivals(sample))

    def candidate_weights(self, batch: Batch[Tensor]) -> CandidateWeights | None:
        """Shares the weight of `rivals` keys among each target's candidates.

        Unweighted, hundreds of candidates would drown the context, the user and the history,
        which had a far larger share of attention in training.
        """
        if self.rivals is None:
            return None
        offsets, examples = batch.labels.offsets, candidate_examples(batch)
        weights = self.rivals / lengths_of(offsets)[examples]
        return CandidateWeights(TargetPrefix(offsets, examples.shape[0]), weights)

    def represent(self, batch: Batch[Tensor]) -> Tensor:
        candidates = TargetPrefix(batch.labels.offsets, batch.labels.exposed.shape[0])
        weights = self.candidate_weights(batch)
        tokens = self.age(self._first_layer(batch, weights), batch.units.ages, batch.unit_offsets)
        stream = Stream(tokens, batch.unit_offsets, batch.example_offsets, weights=weights)
        for inter, intra in zip(self.inter, list(self.intra)[1:], strict=True):
            stream = inter(stream)
            tokens = intra(stream.tokens, stream.unit_offsets, stream.candidate_bias)
            stream = stream.with_tokens(tokens)
        represented: Tensor = self.last(stream, candidates)
        return represented

    def _first_layer(self, batch: Batch[Tensor], weights: CandidateWeights | None) -> Tensor:
        """The tokenizer and the first intra-context layer, once for each distinct unit."""
        items, context, user = self.tokenizer.embed(batch)
        distinct, targets = distinct_units(batch), target_units(batch.example_offsets)

        def attend(tokens: Tensor, offsets: Tensor, targets: Tensor) -> Tensor:
            bias = None if weights is None else weights.key_bias(offsets[targets], tokens.shape[0])
            attended: Tensor = self.intra[0](tokens, offsets, bias)
            return attended

        if distinct is None:
            tokens, offsets = self.tokenizer(items, context, user, batch.units.item_offsets)
            return attend(tokens, offsets, targets)

        tokens, offsets = self.tokenizer(
            items.index_select(0, distinct.items),
            context.index_select(0, distinct.units),
            user.index_select(0, distinct.units),
            distinct.item_offsets,
        )
        total = items.shape[0] + self.extra_tokens * context.shape[0]
        rows = ranges(offsets[distinct.stand_ins], batch.unit_offsets, total)
        return attend(tokens, offsets, distinct.stand_ins[targets]).index_select(0, rows)

    def regions(self) -> list[nn.Module]:
        return [self.tokenizer, self.age, *self.intra, *self.inter, self.last, self.heads]

    def flops(self, batch: Batch[Tensor]) -> float:
        sizes = lengths_of(batch.units.item_offsets).numpy() + self.extra_tokens
        return forward_flops(self.config, sizes, batch.example_offsets.numpy(), self.extra_tokens)
