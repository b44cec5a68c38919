"""DSIN and CIM, one example at a time, with torch's own LSTM."""

import torch
from torch.nn import functional as F

from tests.model.networks.plain_history import (
    full_attention,
    mapped_events,
    module_attention,
    plain_examples,
)
from tests.model.networks.samples import SHAPE, rich_batch


def session_batch():
    """A batch with too many sessions, one of them too long, and gaps on both sides of the limit."""
    batch = rich_batch([[3, 1, 2, 2, 4, 2, 9, 8, 2, 6], *SHAPE[1:]])
    ages = [50_000, 40_000, 30_000, 20_000, 10_000, 8_199, 3_800, 2_000, 100]
    batch.units.ages[:9] = torch.tensor(ages)
    return batch


def added_fields(network, reader, batch):
    """The fields of each add-on that the network has: [C, F, e]."""
    examples, size = list(plain_examples(reader, batch)), reader.embeddings.item.size
    added = []
    if network.dsin:
        added.append([dsin(network.dsin, own, s[-1], batch.units.ages) for _, own, s in examples])
    if network.cim:
        added.append([cim(network.cim, request, own)[0] for request, own, _ in examples])
    return [torch.cat(parts).unflatten(1, (-1, size)) for parts in added]


def dsin(module, candidates, stream, ages):
    sessions = []
    for event in stream:
        if not sessions or ages[sessions[-1][-1][0]] - ages[event[0]] > 1800:
            sessions.append([])
        sessions[-1].append(event)
    queries = module.query(candidates.flatten(1))
    if not sessions:
        return 0 * queries

    interests = []
    for k, session in enumerate(sessions[-5:], start=max(5 - len(sessions), 0)):
        x = mapped_events(module.event, session[-10:])
        x = x + module.session_bias[k] + module.place_bias[: len(x)].flip(0)[:, None]
        x = module.attention_norm(x + module_attention(module.attention, x, x))
        interests.append(module.ffn_norm(x + module.ffn(x)).mean(0))
    interests = torch.stack(interests)
    states = (lstm(module.lstm, 0, interests) + lstm(module.lstm, 1, interests.flip(0)).flip(0)) / 2
    pairs = zip(queries.chunk(2, 1), (interests, states), strict=True)
    return torch.cat([full_attention(query, keys, keys, 1) for query, keys in pairs], 1)


def lstm(module, direction, inputs):
    """Torch orders the gates as input, forget, cell and output. The network has the cell's last."""
    weight, bias = (
        part.chunk(2)[direction].unflatten(0, (4, -1))[[0, 1, 3, 2]].flatten(0, 1)
        for part in module.gates.parameters()
    )
    states = [(inputs.new_zeros(1, inputs.shape[1]),) * 2]
    for x in inputs:
        states.append(torch.lstm_cell(x[None], states[-1], *weight.chunk(2, 1), bias, 0 * bias))
    return torch.cat([state for state, _ in states[1:]])


def cim(module, request, candidates):
    """Each candidate's z, and the chance that it is shown."""
    c = candidates.flatten(1)
    weight = torch.cat([module.of_request.weight, module.of_candidate.weight], 1)
    joined = torch.cat([request.flatten().expand(len(c), -1), c], 1)
    hidden, y = F.linear(joined, weight, module.of_candidate.bias).split([64, 32], 1)
    w = module.select(hidden).sigmoid()

    def layer(weights, y, z):
        k, v = F.relu(weights.key_value(z)).chunk(2, 1)
        return weights.norm(
            y + full_attention(F.relu(weights.query(y)), k, module.trust * w * v, 2)
        )

    c = module.member(c)
    return layer(module.readout, y, layer(module.within, c, c)), w[:, 0]
