"""HyFormer's equations, for one example and one sequence at a time."""

import torch
from torch.nn import functional as F

from tests.model.networks.paper_add_ons import added_fields
from tests.model.networks.paper_unicon import heads
from tests.model.networks.plain_history import (
    full_attention,
    mapped_events,
    nth_map,
    plain_examples,
    tokenwise,
    tokenwise_mlp,
)


def paper_hyformer(network, batch):
    added, done, outputs = added_fields(network, network.reader, batch), 0, []
    for request, own, sequences in plain_examples(network.reader, batch):
        extra = [part[done : done + len(own)] for part in added]
        fields = torch.cat([request.expand(len(own), -1, -1), own, *extra], 1)
        events = [mapped_events(network.event, sequence) for sequence in sequences]
        outputs.append(one_example(network, network.features(fields.flatten(1)), events))
        done += len(own)
    return heads(network.heads, network.readout(torch.cat(outputs).flatten(1)))


def one_example(network, features, sequences):
    width, count = network.config.width, network.config.attention_heads
    means = torch.cat([events.sum(0) / max(len(events), 1) for events in sequences])
    hidden = network.query_hidden(torch.cat([features, means.expand(len(features), -1)], 1))
    queries = tokenwise(network.query, F.gelu(hidden).unflatten(1, (-1, width)))
    x = torch.cat([queries, features.unflatten(1, (-1, width))], 1)

    for encoder, decoder in zip(network.encoders, network.decoders, strict=True):
        rows = list(x.unbind(1))
        for s, h in enumerate(sequences):
            k, v, q = nth_map(encoder.projection, s, encoder.attention_norm(h)).chunk(3, 1)
            h = h + nth_map(encoder.output, s, full_attention(q, k, v, count))
            h = h + nth_map(encoder.down, s, F.gelu(nth_map(encoder.up, s, encoder.ffn_norm(h))))
            k, v = nth_map(encoder.key_value, s, encoder.norm(h)).chunk(2, 1)
            q = nth_map(decoder.query, s, decoder.query_norm(rows[s]))
            rows[s] = rows[s] + nth_map(decoder.output, s, full_attention(q, k, v, count))
            sequences[s] = h
        x = torch.stack(rows, 1)
        mixed = torch.stack([part.flatten(1) for part in x.chunk(len(rows), 2)], 1)
        x = x + tokenwise_mlp(decoder.ffn, decoder.boosting_norm(mixed))
    return x
