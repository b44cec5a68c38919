"""DSIN (arXiv 1905.06482): attention within sessions, an LSTM across them, and pooling of both.

Only the pooling sees the candidate, and the rest runs once for each request. Sessions are cut from
the merged stream, and short ones are kept (ours), since most have few events that got an action.
Shapes: R requests, K sessions, N events in them, C candidates, e embedding size, w = 2e (ours).
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ctxunits.model.kernels.segments import (
    lengths_of,
    offsets_of,
    read_sizes,
    segment_ids,
    segment_sum,
)
from ctxunits.model.networks.layout import (
    Requests,
    candidate_examples,
    follows_its_request,
    requests_of,
    take_runs,
)
from ctxunits.model.networks.network import matrix_flops
from ctxunits.model.networks.options import require_head_size
from ctxunits.model.networks.parts import (
    Attention,
    TokenwiseLinear,
    mlp,
    side_by_side,
    token_axis_first,
)
from ctxunits.model.networks.sequences import Inputs, SequenceReader, Sequences
from ctxunits.schemas.batch import Batch
from ctxunits.schemas.errors import ConfigError

SESSIONS, SESSION_LENGTH, GAP_SECONDS = 5, 10, 1800
HEADS = 2


class Sessions(NamedTuple):
    """Each request's newest K sessions. Slot `r * K + k` is its k-th, with the newest last."""

    requests: Requests
    events: Tensor  # [N]
    slots: Tensor  # [N]
    later: Tensor  # [N]: how many events of its session follow each
    offsets: Tensor  # [R * K + 1]


def find_sessions(batch: Batch[Tensor], sequences: Sequences, units: Tensor) -> Sessions:
    """Cuts the merged stream, which is the last sequence, given each event's unit."""
    requests = requests_of(batch, follows_its_request(batch.request_keys))
    segments = sequences.segments[-1][requests.offsets[:-1]]
    stream = take_runs(sequences.offsets[segments], lengths_of(sequences.offsets)[segments])
    events = sequences.members[stream.rows]
    ages, rows = batch.units.ages[units[events]], torch.arange(events.shape[0], device=units.device)
    gaps = ages[(rows - 1).clamp(min=0)] - ages
    numbers = ((rows == stream.offsets[stream.run_ids]) | (gaps > GAP_SECONDS)).cumsum(0)
    newer = numbers[stream.offsets[stream.run_ids + 1] - 1] - numbers
    later = torch.searchsorted(numbers, numbers, right=True) - 1 - rows

    counts = offsets_of((newer < SESSIONS) & (later < SESSION_LENGTH))
    kept = segment_ids(counts, *read_sizes(counts[-1], least=0))
    slots = ((stream.run_ids + 1) * SESSIONS - 1 - newer)[kept]
    sizes = slots.new_zeros(segments.shape[0] * SESSIONS).index_add(
        0, slots, torch.ones_like(slots)
    )
    return Sessions(requests, events[kept], slots, later[kept], offsets_of(sizes))


class BidirectionalLstm(nn.Module):
    """Steps both directions at once, passes over empty slots, and averages the two."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gates = TokenwiseLinear(2, 2 * width, 4 * width)

    def forward(self, sessions: Tensor, present: Tensor) -> Tensor:
        """Turns sessions [K, R, w] into their states, given which are present [K, R, 1]."""
        sessions, present = (torch.stack([part, part.flip(0)], 1) for part in (sessions, present))
        state = cell = torch.zeros_like(sessions[0])
        states = []
        for session, is_present in zip(sessions.unbind(), present.unbind(), strict=True):
            gates = self.gates(torch.cat([session, state], 2))
            gates, news = gates.split(3 * state.shape[2], dim=2)
            write, keep, show = gates.sigmoid().chunk(3, 2)
            cell = (keep * cell + write * news.tanh()) * is_present
            state = show * cell.tanh()
            states.append(state)
        forward, backward = torch.stack(states).unbind(1)
        return (forward + backward.flip(0)) / 2


class Dsin(nn.Module):
    FIELDS = 4

    def __init__(self, reader: SequenceReader) -> None:
        super().__init__()
        if reader.caps[-1][0] is not None:
            raise ConfigError("dsin: it reads the merged stream, so sequences.merged must be true")
        size = reader.embeddings.item.size
        require_head_size("dsin", size)
        width = HEADS * size
        # This map's bias is the paper's third, which has a number for each element.
        self.event = nn.Linear(reader.event_fields * size, width)
        self.session_bias = nn.Parameter(torch.zeros(SESSIONS))
        self.place_bias = nn.Parameter(torch.zeros(SESSION_LENGTH))
        self.attention, self.ffn = Attention(width, HEADS), mlp(width, 4 * width, width)
        self.attention_norm, self.ffn_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.lstm = BidirectionalLstm(width)
        self.query = nn.Linear(len(reader.candidate_features) * size, 2 * width, bias=False)

    def forward(self, inputs: Inputs, batch: Batch[Tensor]) -> Tensor:
        """Each candidate's pooled sessions U_I and pooled states U_H, as fields: [4, C, e]."""
        found = find_sessions(batch, inputs.sequences, inputs.units)
        events = self.event(side_by_side(inputs.events.index_select(1, found.events)))
        bias = self.session_bias[found.slots % SESSIONS] + self.place_bias[found.later]
        events = events + bias[:, None]
        attended = self.attention(events, events, found.offsets, found.offsets)
        events = self.attention_norm(events + attended)
        events = self.ffn_norm(events + self.ffn(events))

        requests, width = found.requests.leaders.shape[0], events.shape[1]
        sizes = lengths_of(found.offsets).view(requests, SESSIONS, 1)
        sums = segment_sum(events, found.slots, requests * SESSIONS)
        sessions, present = sums.view(requests, SESSIONS, width) / sizes.clamp(min=1), sizes > 0
        states = self.lstm(sessions.transpose(0, 1), present.transpose(0, 1)).transpose(0, 1)

        readers = found.requests.of_candidates
        keys = torch.stack([sessions, states], 1).index_select(0, readers)  # [C, 2, K, w]
        queries = torch.unflatten(self.query(side_by_side(inputs.candidate)), 1, (2, 1, width))
        logits = (queries @ keys.mT * width**-0.5).masked_fill(~present[readers].mT[:, None], -1e4)
        # An empty slot holds zeros, so a candidate with no sessions gets zeros.
        return token_axis_first((logits.softmax(3) @ keys).flatten(1), self.FIELDS)

    def flops(self, reader: SequenceReader, batch: Batch[Tensor]) -> float:
        _, units, sequences = reader.find(batch, candidate_examples(batch))
        sizes = lengths_of(find_sessions(batch, sequences, units).offsets).double()
        width, per_event = (
            self.event.out_features,
            matrix_flops(self.event, self.attention, self.ffn),
        )
        within = per_event * sizes.sum() + 4 * width * sizes @ sizes
        pooling = (matrix_flops(self.query) + 8 * width * SESSIONS) * len(batch.labels.exposed)
        return float(within) + matrix_flops(self.lstm) * len(sizes) + pooling
