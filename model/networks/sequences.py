"""A timeline as networks without units read it: fields of the target, and sequences of events.

An event is a history item. Each request's events are found and embedded once, however many
candidates, examples and sequences read them. Only the crosses embed each example's whole history.

Shapes: S sequences, V events, N members of sequences, F fields, e embedding size; the rest as in
`schemas.batch`. The axis of fields, like any axis of tokens, comes first: a map over it is then
one matrix product, with no transposing.
"""

import math
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ctxunits.model.kernels.segments import lengths_of, offsets_of, read_sizes, segment_ids
from ctxunits.model.networks.embeddings import (
    OLDEST_SECONDS,
    EmbeddingConfig,
    Embeddings,
    FeedbackEmbedding,
)
from ctxunits.model.networks.layout import (
    Runs,
    candidate_examples,
    candidate_items,
    follows_its_request,
    request_leaders,
    take_runs,
    target_units,
)
from ctxunits.model.networks.network import matrix_flops
from ctxunits.model.networks.options import require_positive
from ctxunits.pipelines.shards.hashing import hash_id
from ctxunits.schemas.batch import Batch
from ctxunits.schemas.errors import ConfigError
from ctxunits.schemas.features import DOMAIN, FeatureSchema

AGE_BUCKETS = 64
POSITIONS = 32


@dataclass(frozen=True)
class StreamConfig:
    events: Literal["acted", "shown"] = "acted"
    """The history items that count: those with any known action, or all."""
    length: int = 32
    """The newest this many events are kept, in the stream that merges all domains by time."""

    def __post_init__(self) -> None:
        require_positive(self, "length")

    def caps(self, domains: tuple[str, ...]) -> dict[str | None, int]:
        """The length of each sequence, by its domain. That of the merged stream is None."""
        return {None: self.length}


@dataclass(frozen=True)
class SequenceConfig(StreamConfig):
    merged: bool = True
    domain_length: int = 16
    domains: dict[str, int] = field(default_factory=dict)
    """Other lengths for single domains, by name. At 0 a domain has no sequence of its own."""

    def caps(self, domains: tuple[str, ...]) -> dict[str | None, int]:
        if unknown := self.domains.keys() - set(domains):
            known = ", ".join(domains)
            raise ConfigError(
                f"sequences.domains: no domain is named {min(unknown)!r}; choose from {known}"
            )
        # A lone domain's sequence would repeat the merged stream.
        default = 0 if self.merged and len(domains) == 1 else self.domain_length
        caps: dict[str | None, int] = {name: self.domains.get(name, default) for name in domains}
        caps[None] = self.length * self.merged
        if not any(caps.values()):
            raise ConfigError("sequences: without the merged stream, some domain needs a length")
        return {name: cap for name, cap in caps.items() if cap}


class Sequences(NamedTuple):
    """The examples' event sequences. Segment `s * E + e` is example e's sequence s, oldest first.

    Those of an example that follows another of its request are empty: it reads its leader's.
    """

    members: Tensor  # [N]: each one's event
    offsets: Tensor  # [S * E + 1]
    segments: Tensor  # [S, C]: what each candidate reads

    def of_candidates(self) -> Runs:
        """The members that each candidate reads. Run `s * C + c` is candidate c's sequence s."""
        segments = self.segments.flatten()
        return take_runs(self.offsets[segments], lengths_of(self.offsets)[segments])

    def newer(self) -> Tensor:
        """How many members of its segment follow each member: [N]."""
        count = self.members.shape[0]
        ends = self.offsets[segment_ids(self.offsets, count) + 1]
        return ends - 1 - torch.arange(count, device=ends.device)

    def reader_offsets(self) -> Tensor:
        """The readers of each segment, among runs as in `of_candidates`: [S * E + 1]."""
        bounds = torch.arange(self.offsets.shape[0], device=self.offsets.device)
        return torch.searchsorted(self.segments.flatten(), bounds).int()


class Inputs(NamedTuple):
    request: Tensor  # [F, E, e]: the target's context fields, then its user fields
    candidate: Tensor  # [F, C, e]: item fields, then those that only candidates have
    events: Tensor  # [F, V, e]: item fields, context fields, feedback, position and age
    examples: Tensor  # [C]
    sequences: Sequences
    units: Tensor  # [V]: each event's unit

    def of_targets(self) -> Tensor:
        """Each candidate's request fields, and then its own: [F, C, e]."""
        return torch.cat([self.request.index_select(1, self.examples), self.candidate])


class SequenceReader(nn.Module):
    def __init__(
        self, schema: FeatureSchema, embeddings: EmbeddingConfig, config: StreamConfig
    ) -> None:
        super().__init__()
        caps = config.caps(schema.domains)
        self.caps = [(None if name is None else hash_id(name), cap) for name, cap in caps.items()]
        self.acted_only = config.events == "acted"
        self.embeddings = groups = Embeddings(schema, embeddings)
        self.feedback = FeedbackEmbedding(len(schema.actions), embeddings.size)
        self.position = nn.Embedding(1 + POSITIONS, embeddings.size)
        self.age = nn.Embedding(AGE_BUCKETS, embeddings.size)
        for lookup in (self.position, self.age):
            nn.init.normal_(lookup.weight, std=0.1)

        self.request_features = groups.context.features + groups.user.features
        self.candidate_features = groups.item.features + groups.candidate.features
        self.target_fields = len(self.request_features) + len(self.candidate_features)
        self.event_fields = len(groups.item.features) + len(groups.context.features) + 3

    def forward(self, batch: Batch[Tensor]) -> Inputs:
        groups, examples = self.embeddings, candidate_examples(batch)
        targets, candidates = target_units(batch.example_offsets), candidate_items(batch)
        events, units, sequences = self.find(batch, examples)

        # One lookup for both kinds of row, since a list feature is embedded whole each time.
        items = groups.item.at(batch, torch.cat([candidates, events]))
        context = groups.context.at(batch, torch.cat([targets, units]))
        items, event_items = items.split([candidates.shape[0], events.shape[0]], dim=1)
        context, event_context = context.split([targets.shape[0], events.shape[0]], dim=1)
        return Inputs(
            request=torch.cat([context, groups.user.at(batch, targets)]),
            candidate=torch.cat([items, groups.of_candidates(batch).transpose(0, 1)]),
            events=torch.cat([event_items, event_context, self._observed(batch, events, units)]),
            examples=examples,
            sequences=sequences,
            units=units,
        )

    def find(self, batch: Batch[Tensor], readers: Tensor) -> tuple[Tensor, Tensor, Sequences]:
        """Each event's item [V] and unit [V], and the sequences, given each candidate's example."""
        count, device = batch.items.feedback.shape[0], readers.device
        units = segment_ids(batch.units.item_offsets, count)
        examples = segment_ids(batch.example_offsets, batch.units.ages.shape[0])[units]
        leaders = request_leaders(follows_its_request(batch.request_keys))
        is_event = (units + 1 < batch.example_offsets[examples + 1]) & (
            leaders[examples] == examples
        )
        if self.acted_only:
            is_event = is_event & (batch.items.feedback != 0)

        domains: Tensor = batch.units.features[DOMAIN.name][units]  # type: ignore[index]
        bounds = batch.units.item_offsets[batch.example_offsets]
        belongs = torch.stack(
            [is_event if d is None else is_event & (domains == d) for d, _ in self.caps]
        )
        so_far = F.pad(belongs.cumsum(1), (1, 0))
        newer = so_far[:, bounds[examples + 1]] - so_far[:, 1:]
        kept = belongs & torch.stack([newer[s] < cap for s, (_, cap) in enumerate(self.caps)])

        event_slots, member_slots = offsets_of(kept.any(0)), offsets_of(kept.flatten())
        event_count, member_count = read_sizes(event_slots[-1], member_slots[-1], least=0)
        events, order = (
            segment_ids(event_slots, event_count),
            torch.arange(len(self.caps), device=device),
        )
        firsts = (order[:, None] * count + bounds[:-1]).flatten()
        sequences = Sequences(
            members=event_slots[:-1].repeat(len(self.caps))[
                segment_ids(member_slots, member_count)
            ],
            offsets=torch.cat([member_slots[firsts], member_slots[-1:]]),
            segments=order[:, None] * leaders.shape[0] + leaders[readers],
        )
        return events, units[events], sequences

    def lengths(self, batch: Batch[Tensor]) -> tuple[Tensor, Tensor]:
        """The lengths of the distinct sequences, and of each candidate's, for counting FLOPs."""
        sequences = self.find(batch, candidate_examples(batch))[2]
        lengths = lengths_of(sequences.offsets).double()
        return lengths, lengths[sequences.segments.flatten()]

    def flops(self, batch: Batch[Tensor]) -> int:
        """Estimates the FLOPs of embedding, as if every item and unit were read."""
        groups = self.embeddings
        return (
            matrix_flops(groups.item) * len(batch.items.feedback)
            + matrix_flops(groups.context, groups.user) * len(batch.units.ages)
            + matrix_flops(groups.candidate) * len(batch.labels.exposed)
        )

    def _observed(self, batch: Batch[Tensor], events: Tensor, units: Tensor) -> Tensor:
        share = batch.units.ages[units].clamp(min=1).log() / math.log(OLDEST_SECONDS)
        fields = [
            self.feedback(batch.items.feedback[events]),
            self.position(batch.items.positions[events].long().clamp(max=POSITIONS)),
            self.age((share * AGE_BUCKETS).long().clamp(max=AGE_BUCKETS - 1)),
        ]
        return torch.stack(fields)
