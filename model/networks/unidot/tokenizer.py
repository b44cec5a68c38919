"""Compression over the token axis, and the tokens with which the buses and the trunk start.

Shapes: M mixing tokens, R retrieval tokens, V events, d width, w trunk width; the rest as in
`schemas.batch`. An axis of tokens comes first.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ctxunits.model.kernels.segments import lengths_of
from ctxunits.model.networks.embeddings import (
    FieldEmbeddings,
    ListEmbedding,
    column_of,
    require_features,
)
from ctxunits.model.networks.layout import candidate_items, take_runs, target_units
from ctxunits.model.networks.parts import DinPooling, side_by_side
from ctxunits.model.networks.sequences import Inputs, SequenceReader, Sequences
from ctxunits.model.networks.unidot.config import UniDotConfig
from ctxunits.schemas.batch import Batch
from ctxunits.schemas.features import FeatureSchema

VECTOR_TOKENS = 2


class TokenMap(nn.Linear):
    """A linear map over the first axis. Before a LayerNorm, a bias would have no effect."""

    def forward(self, input: Tensor) -> Tensor:
        mapped = self.weight @ input.flatten(1)
        if self.bias is not None:
            mapped = mapped + self.bias[:, None]
        return mapped.view(self.out_features, *input.shape[1:])


def lcb(inputs: int, outputs: int, config: UniDotConfig) -> nn.Module:
    return nn.Sequential(TokenMap(inputs, outputs, bias=False), nn.LayerNorm(config.width))


def ncb(inputs: int, outputs: int, config: UniDotConfig) -> nn.Module:
    hidden = config.compression_size
    return nn.Sequential(
        TokenMap(inputs, hidden),
        nn.GELU(),
        TokenMap(hidden, outputs, bias=False),
        nn.LayerNorm(config.width),
    )


class Tokens(NamedTuple):
    mixing: Tensor  # [M, C, d]: the user's tokens, then the item's
    retrieval: Tensor  # [R, C, d]
    events: Tensor  # [V, w]
    hashed: Tensor  # [C, d], or [C, 0] if no feature is in the shared table
    sequences: Sequences


class Tokenizer(nn.Module):
    """Makes the first tokens of the two buses, and the events that the trunk reads.

    Events and the retrieval bus read the same tables. The mixing bus has its own for items.
    """

    def __init__(self, schema: FeatureSchema, config: UniDotConfig) -> None:
        super().__init__()
        embeddings = config.embeddings
        self.reader = reader = SequenceReader(schema, embeddings, config.sequences)
        request, groups = reader.request_features, reader.embeddings
        lists = [f for f in request if f.kind in ("ids", "text")]
        require_features(
            "candidate_aware", config.candidate_aware, lists, "id list of the user or context"
        )
        self.aware = [i for i, f in enumerate(request) if f.name in config.candidate_aware]
        self.fafe = nn.ModuleList(DinPooling(config.width) for _ in self.aware)
        self.hashed = [
            i
            for i, f in enumerate(request + reader.candidate_features)
            if f.name in embeddings.shared
        ]

        plain = [f for f in groups.item.features if f.kind != "vector"]
        self.item_fields = FieldEmbeddings(plain, embeddings, groups.shared)
        wide = replace(embeddings, size=VECTOR_TOKENS * config.width)
        self.user_vectors = FieldEmbeddings([f for f in request if f.kind == "vector"], wide)
        self.item_vectors = FieldEmbeddings(
            [f for f in groups.item.features if f.kind == "vector"], wide
        )

        self.user = ncb(len(request), config.user_tokens, config)
        self.item = ncb(len(plain) + len(groups.candidate.features), config.item_tokens, config)
        self.retrieval = ncb(len(reader.candidate_features), config.retrieval_tokens, config)
        self.event = ncb(reader.event_fields, config.event_tokens, config)
        self.user_tokens = config.user_tokens + VECTOR_TOKENS * len(self.user_vectors.features)
        item_tokens = config.item_tokens + VECTOR_TOKENS * len(self.item_vectors.features)
        self.mixing_tokens = self.user_tokens + item_tokens

    def forward(self, batch: Batch[Tensor]) -> Tokens:
        return self.tokenize(batch, self.reader(batch))

    def tokenize(self, batch: Batch[Tensor], inputs: Inputs) -> Tokens:
        targets, candidates = target_units(batch.example_offsets), candidate_items(batch)
        retrieval = self.retrieval(inputs.candidate)
        if self.aware:
            user = self.user(self._aware_fields(batch, inputs, retrieval.mean(0)))
        else:
            user = self.user(inputs.request).index_select(1, inputs.examples)
        own = inputs.candidate[len(self.reader.embeddings.item.features) :]
        mixing = [
            user,
            _cut(self.user_vectors.at(batch, targets)).index_select(1, inputs.examples),
            self.item(torch.cat([self.item_fields.at(batch, candidates), own])),
            _cut(self.item_vectors.at(batch, candidates)),
        ]
        events = side_by_side(self.event(inputs.events))
        return Tokens(torch.cat(mixing), retrieval, events, self._hashed(inputs), inputs.sequences)

    def _aware_fields(self, batch: Batch[Tensor], inputs: Inputs, queries: Tensor) -> Tensor:
        """The request's fields for each candidate, with FAFE in place of some lists' means."""
        groups = self.reader.embeddings
        encoders = [*groups.context.encoders.values(), *groups.user.encoders.values()]
        fields = list(inputs.request.index_select(1, inputs.examples).unbind())
        units = target_units(batch.example_offsets)[inputs.examples]
        for index, pool in zip(self.aware, self.fafe, strict=True):
            lists, encoder = column_of(batch, self.reader.request_features[index]), encoders[index]
            assert isinstance(encoder, ListEmbedding)
            runs = take_runs(lists.offsets[units], lengths_of(lists.offsets)[units])
            fields[index] = pool(queries, encoder.members(lists), runs)
        return torch.stack(fields)

    def _hashed(self, inputs: Inputs) -> Tensor:
        if not self.hashed:
            return inputs.candidate.new_zeros(inputs.examples.shape[0], 0)
        fields = torch.cat([inputs.request.index_select(1, inputs.examples), inputs.candidate])
        return torch.stack([fields[index] for index in self.hashed]).mean(0)


def _cut(vectors: Tensor) -> Tensor:
    """Each vector's embedding as tokens: [K, N, 2 * d] gives [2 * K, N, d]."""
    return torch.cat(vectors.chunk(VECTOR_TOKENS, dim=2))
