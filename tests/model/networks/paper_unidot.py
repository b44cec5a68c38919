"""UniDot's equations, padded and for each candidate apart. Tokens are [C, T, d].

It borrows a network's weights and its feature embeddings, and none of its packed code.
"""

import torch
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from tests.model.networks.paper_unicon import heads
from tests.model.networks.plain_history import attention, din, plain_inputs, tokenwise_mlp


def paper_unidot(network, batch):
    config, tokenizer = network.config, network.tokenizer
    request, own, sequences, units, items = plain_inputs(tokenizer.reader, batch)
    retrieval = compress(tokenizer.retrieval, own)
    mixing = mixing_bus(tokenizer, batch, request, own, retrieval, units, items)
    condition = config.gate and compress(network.condition, torch.cat([mixing, retrieval], 1))
    encoded = [
        (trunk(network, compress(tokenizer.event, events).flatten(2), s, condition), mask)
        for s, (events, mask) in enumerate(sequences)
    ]
    highway = []
    for module in network.layers:
        mixing, retrieval, dots = layer(module, config, mixing, retrieval, encoded)
        highway += dots + config.cross_bus_dots * [
            gram(mixing[:, : tokenizer.user_tokens], retrieval)
        ]

    readout, features = (
        network.readout,
        tokenizer.reader.request_features + tokenizer.reader.candidate_features,
    )
    parts = [compress(readout.compress, torch.cat([mixing, retrieval], 1)).flatten(1)]
    if hashed := [i for i, f in enumerate(features) if f.name in config.embeddings.shared]:
        parts.append(torch.cat([request, own], 1)[:, hashed].mean(1))
    if config.cross_bus_dots:
        parts.append(gram(mixing, retrieval))
    if config.highway:
        parts.append(readout.highway_norm(torch.cat(highway, 1)))
    return heads(network.heads, F.gelu(readout.hidden(torch.cat(parts, 1))))


def over_tokens(linear, x):
    return F.linear(x.mT, linear.weight, linear.bias).mT


def compress(block, x):
    """An LCB or an NCB."""
    x = over_tokens(block[0], x)
    return block[-1](x if len(block) == 2 else over_tokens(block[2], F.gelu(x)))


def mlp(module, x):
    return module[2](F.gelu(module[0](x)))


def gram(a, b):
    return (a @ b.mT).flatten(1) / a.shape[-1] ** 0.5


def mixing_bus(tokenizer, batch, request, own, retrieval, units, items):
    groups, fields = tokenizer.reader.embeddings, list(request.unbind(1))
    encoders = [*groups.context.encoders.values(), *groups.user.encoders.values()]
    for index, fafe in zip(tokenizer.aware, tokenizer.fafe, strict=True):
        lists = batch.units.features[tokenizer.reader.request_features[index].name]
        members = encoders[index].members(lists).split(lists.offsets.diff().tolist())
        keys = pad_sequence([members[u] for u in units], True)
        mask = torch.arange(keys.shape[1], device=keys.device) < lists.offsets.diff()[units, None]
        fields[index] = din(fafe, retrieval.mean(1), keys, mask)

    def whole(group, part, rows):
        return group(part.features, max(rows) + 1, own.device)[rows]

    item = [whole(tokenizer.item_fields, batch.items, items), own[:, len(groups.item.features) :]]
    tokens = [
        compress(tokenizer.user, torch.stack(fields, 1)),
        *whole(tokenizer.user_vectors, batch.units, units).chunk(2, 2),
        compress(tokenizer.item, torch.cat(item, 1)),
        *whole(tokenizer.item_vectors, batch.items, items).chunk(2, 2),
    ]
    return torch.cat(tokens, 1)


def trunk(network, h, sequence, condition):
    config, module = network.config, network.trunk
    h = h + module.kinds.weight[sequence]
    if config.convolution:
        kernel = module.convolution.taps.flip(0).permute(2, 1, 0)
        h = h + F.conv1d(F.pad(h.mT, (config.kernel - 1, 0)), kernel, groups=h.shape[2]).mT
    if config.gate:
        gate, n, c = module.gate, module.gate.norm(h), condition.flatten(1)[:, None].expand_as(h)
        weight = torch.cat(
            [gate.of_member.weight, gate.of_condition.weight, gate.of_product.weight], 1
        )
        opened = F.silu(F.linear(torch.cat([n, c, n * c], 2), weight, gate.of_member.bias))
        h = h + gate.down(gate.value(n) * opened)

    causal, places = module.causal, torch.arange(h.shape[1], device=h.device)
    q, k, v = causal.projections(causal.attention_norm(h)).chunk(3, 2)
    lag, count = places[:, None] - places, config.attention_heads
    visible = (lag >= 0) & (lag < config.window)
    h = h + causal.output(attention(rope(q, count), rope(k, count), v, visible, count))
    return h + mlp(causal.ffn, causal.ffn_norm(h))


def rope(x, count):
    z = torch.complex(*x.unflatten(2, (count, 2, -1)).unbind(3))
    places, pairs = (torch.arange(z.shape[axis]).to(x) for axis in (1, 3))
    z = z * torch.exp(1j * places[:, None, None] / 10_000 ** (pairs / len(pairs)))
    return torch.cat([z.real, z.imag], 3).flatten(2)


def layer(module, config, mixing, retrieval, encoded):
    bus, found, dots = mixing, [], []
    views = [(F.gelu(module.view[1](module.view[0](h))), mask) for h, mask in encoded]
    if config.pooling:
        pool = module.pooling
        summaries = pool.of_summary(mixing.mean(1, keepdim=True)).chunk(len(views), 2)
        for (view, mask), summary in zip(views, summaries, strict=True):
            weights = pool.score[1](F.gelu(pool.of_view(view) + summary)).sigmoid()
            sums = (weights * mask[..., None]).mT @ view
            bus = torch.cat([bus, pool.norm(F.normalize(sums, dim=2, eps=1e-6))], 1)
    for block in module.blocks:
        dotted = mlp(block.mlp, block.dots_norm(gram(bus, over_tokens(block.low_rank, bus))))
        bus = block.norm(bus + compress(block.linear, bus) + dotted.view_as(bus))

    if config.cross_attention:
        cross = module.attention
        for view, mask in views:
            keys, values = cross.key_value(view).chunk(2, 2)
            found.append(
                attention(
                    cross.query(retrieval), keys, values, mask[:, None], config.attention_heads
                )
            )
        if config.highway:
            fused = compress(cross.fused, torch.stack(found, 2))[:, :, 0]
            dots = [(retrieval * result).sum(2) / config.width**0.5 for result in (*found, fused)]
            dots.append(gram(retrieval, compress(cross.aggregate, torch.cat(found, 1))))
    retrieval = module.norm(
        retrieval + tokenwise_mlp(module.ffn, torch.cat([retrieval, *found], 2))
    )

    count = mixing.shape[1]
    mixing = bus[:, :count]
    if config.fusion:
        fusion, gates = module.fusion, module.fusion.gates.sigmoid()
        gate, up = fusion.gate_up(compress(fusion.mix, torch.cat([bus, retrieval], 1))).chunk(2, 2)
        change = fusion.down(F.silu(gate) * up)
        mixing = mixing + gates[0] * fusion.projections[0](change[:, :count])
        retrieval = retrieval + gates[1] * fusion.projections[1](change[:, count:])
    return mixing, retrieval, dots
