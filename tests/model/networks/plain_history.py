"""Each candidate's fields and padded sequences, found one example and one item at a time."""

import math
from itertools import pairwise

import torch
from torch.nn import functional as F

from ctxunits.model.networks.sequences import AGE_BUCKETS, OLDEST_SECONDS


def plain_inputs(reader, batch):
    """Request fields and own fields [C, F, e]; for each sequence, events [C, L, F, e] and a mask.

    Also each candidate's unit and item.
    """
    fields, bounds = reader.embeddings(batch), batch.units.item_offsets.tolist()
    units, items, histories = [], [], []
    for first, end in pairwise(batch.example_offsets.tolist()):
        events = [
            (batch.units.features["domain"][u], event_fields(reader, batch, fields, u, i))
            for u in range(first, end - 1)
            for i in range(bounds[u], bounds[u + 1])
            if batch.items.feedback[i] or not reader.acted_only
        ]
        sequences = [
            [event for domain, event in events if wanted is None or domain == wanted][-cap:]
            for wanted, cap in reader.caps
        ]
        for item in range(bounds[end - 1], bounds[end]):
            units.append(end - 1)
            items.append(item)
            histories.append(sequences)

    padded, blank = [], fields.item.new_zeros(reader.event_fields, fields.item.shape[2])
    for lists in zip(*histories, strict=True):
        longest = max(1, *map(len, lists))
        events = [torch.stack(own + [blank] * (longest - len(own))) for own in lists]
        mask = [[place < len(own) for place in range(longest)] for own in lists]
        padded.append((torch.stack(events), torch.tensor(mask, device=blank.device)))
    request = torch.cat([fields.context, fields.user], 1)[units]
    return request, torch.cat([fields.item[items], fields.candidate], 1), padded, units, items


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
