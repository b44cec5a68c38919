"""Each candidate's fields and padded sequences, found one example and one item at a time."""

import math
from itertools import pairwise

import torch
from torch.nn import functional as F

from ctxunits.model.networks.layout import candidate_items, target_units
from ctxunits.model.networks.sequences import AGE_BUCKETS, OLDEST_SECONDS


def plain_inputs(reader, batch):
    """Request fields and own fields [C, F, e]; for each sequence, events [C, L, F, e] and a mask.

    Also each candidate's unit and item.
    """
    requests, own, histories = [], [], []
    for request, candidates, sequences in plain_examples(reader, batch):
        own.append(candidates)
        requests += [request] * len(candidates)
        histories += [[[event for _, event in events] for events in sequences]] * len(candidates)
    units = target_units(batch.example_offsets).repeat_interleave(batch.labels.offsets.diff())

    padded, blank = [], request.new_zeros(reader.event_fields, request.shape[1])
    for lists in zip(*histories, strict=True):
        longest = max(1, *map(len, lists))
        events = [torch.stack(own + [blank] * (longest - len(own))) for own in lists]
        mask = [[place < len(own) for place in range(longest)] for own in lists]
        padded.append((torch.stack(events), torch.tensor(mask, device=blank.device)))
    items = candidate_items(batch).tolist()
    return torch.stack(requests), torch.cat(own), padded, units.tolist(), items


def plain_examples(reader, batch):
    """Yields each example's request fields [F, e], candidates' fields [C, F, e] and sequences.

    A sequence is a list of events, and an event is its unit and its fields [F, e].
    """
    fields, bounds = reader.embeddings(batch), batch.units.item_offsets.tolist()
    own = fields.candidate.split(batch.labels.offsets.diff().tolist())
    for (first, end), candidates in zip(pairwise(batch.example_offsets.tolist()), own, strict=True):
        events = [
            (u, event_fields(reader, batch, fields, u, i))
            for u in range(first, end - 1)
            for i in range(bounds[u], bounds[u + 1])
            if batch.items.feedback[i] or not reader.acted_only
        ]
        domains = batch.units.features["domain"]
        sequences = [
            [event for event in events if wanted is None or domains[event[0]] == wanted][-cap:]
            for wanted, cap in reader.caps
        ]
        request = torch.cat([fields.context[end - 1], fields.user[end - 1]])
        items = fields.item[bounds[end - 1] : bounds[end]]
        yield request, torch.cat([items, candidates], 1), sequences


def mapped_events(linear, sequence):
    """The linear map of each event's joined fields: [events, d]."""
    rows = [linear(fields.flatten()) for _, fields in sequence]
    return torch.stack(rows) if rows else linear.weight.new_zeros(0, linear.out_features)


def event_fields(reader, batch, fields, unit, item):
    bits = [batch.items.feedback[item].item() >> a & 1 for a in range(reader.feedback.in_features)]
    bucket = AGE_BUCKETS * math.log(max(batch.units.ages[unit].item(), 1), OLDEST_SECONDS)
    observed = [
        F.linear(fields.item.new_tensor(bits), *reader.feedback.parameters()),
        reader.position.weight[batch.items.positions[item].item()],
        reader.age.weight[min(int(bucket), AGE_BUCKETS - 1)],
    ]
    return torch.cat([fields.item[item], fields.context[unit], torch.stack(observed)])


def masked_softmax(logits, mask):
    """Zeros where nothing is visible."""
    return logits.masked_fill(~mask, -1e30).softmax(-1) * mask


def attention(q, k, v, mask, heads):
    """Queries [C, Q, d] against keys and values [C, K, d], with a mask [C, Q, K]."""
    parts = zip(*(x.chunk(heads, -1) for x in (q, k, v)), strict=True)
    return torch.cat(
        [masked_softmax(q @ k.mT / q.shape[-1] ** 0.5, mask) @ v for q, k, v in parts], -1
    )


def full_attention(q, k, v, heads):
    """Queries [..., Q, d] against all keys and values [..., K, d]."""
    return attention(q, k, v, torch.ones((), dtype=torch.bool, device=q.device), heads)


def module_attention(module, queries, keys):
    """An `Attention` on queries [..., Q, d] and keys [..., K, d]."""
    k, v = module.key_value(keys).chunk(2, -1)
    return module.output(full_attention(module.query(queries), k, v, module.heads))


def nth_map(linear, n, x):
    """Map n of a `TokenwiseLinear`."""
    return F.linear(x, linear.weight.chunk(linear.tokens)[n], linear.bias.chunk(linear.tokens)[n])


def din(module, query, keys, mask):
    """One layer on [k; q; k - q; k * q], whose block for k - q is here the identity."""
    query, eye = query[:, None].expand_as(keys), torch.eye(keys.shape[2]).to(keys)
    blocks = module.of_key.weight - eye, module.of_query.weight + eye, eye, module.of_product.weight
    joined = torch.cat([keys, query, keys - query, keys * query], 2)
    scores = module.score[1](F.gelu(F.linear(joined, torch.cat(blocks, 1), module.of_key.bias)))[
        ..., 0
    ]
    return (masked_softmax(scores, mask)[..., None] * keys).sum(1)


def tokenwise(linear, x):
    """A `TokenwiseLinear` on [C, T, d]."""
    own = zip(
        x.unbind(1), linear.weight.chunk(x.shape[1]), linear.bias.chunk(x.shape[1]), strict=True
    )
    return torch.stack([F.linear(*parts) for parts in own], 1)


def tokenwise_mlp(module, x):
    return tokenwise(module[2], F.gelu(tokenwise(module[0], x)))
