"""HSTU's equations, as one masked sequence for each example."""

import torch
from torch.nn import functional as F

from tests.model.networks.paper_unicon import heads
from tests.model.networks.plain_history import plain_examples, tokenwise


def paper_hstu(network, batch):
    tokenizer, config, outputs = network.tokenizer, network.config, []
    items, contexts, scale = tokenizer.groups.item, tokenizer.groups.context, config.width**0.5
    for request, own, [events] in plain_examples(network.reader, batch):
        rows = list(scale * tokenwise(tokenizer.request, request[None])[0])
        for place, (_, fields) in enumerate(events, start=1):
            token = tokenizer.item(fields[:-3].flatten()) + tokenizer.actions(
                fields[-3:-1].flatten()
            )
            distance = tokenizer.distance.weight[len(events) - place]
            rows.append(scale * token + distance + tokenizer.age(fields[-1]))
        context = len(rows)
        for fields in own:
            token = tokenizer.item(torch.cat([fields[:items], request[:contexts]]).flatten())
            rows.append(scale * (token + tokenizer.cross(fields[items:].flatten())))

        x, places = torch.stack(rows), torch.arange(len(rows))
        is_earlier_context = (places < places[:, None]) & (places < context)
        mask = is_earlier_context | (places == places[:, None])
        n = len(request) + config.sequences.length + 1
        for layer in network.layers:
            u, q = layer.gate_query(layer.norm(x)).chunk(2, 1)
            k, v = layer.key_value(layer.norm(x)).chunk(2, 1)
            parts = zip(*(part.chunk(config.attention_heads, 1) for part in (q, k, v)), strict=True)
            a = torch.cat(
                [mask * F.silu(q @ k.T / q.shape[1] ** 0.5) / n @ v for q, k, v in parts], 1
            )
            u = F.silu(u)
            x = x + layer.output(torch.cat([u, a, u * layer.attention_norm(a)], 1))
        outputs.append(network.norm(x[context:]) * network.item_norm(network.item(own.flatten(1))))
    return heads(network.heads, torch.cat(outputs))
