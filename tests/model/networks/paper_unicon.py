"""UniCon's equations as the paper states them: padded, masked, and computing every token.

It borrows a network's weights and its feature embeddings, and none of its packed code.
"""

import math
from fractions import Fraction
from itertools import pairwise

import torch
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from ctxunits.model.networks.unicon.tokenizer import AGE_KNOTS, OLDEST_SECONDS


def paper_unicon(network, batch):
    """Each candidate's click logits at positions 1 to P, and its exposure and position logits."""
    examples = [range(*bounds) for bounds in pairwise(batch.example_offsets.tolist())]
    units = tokenize(network.tokenizer, batch, targets=[example[-1] for example in examples])
    x = pad_sequence([torch.cat([units[u] for u in example]) for example in examples], True)
    unit_ids = [[u for u in example for _ in units[u]] for example in examples]
    padded_unit_ids = pad_sequence([torch.tensor(o) for o in unit_ids], True, -1).to(x.device)

    alive, log_gate = padded_unit_ids >= 0, x.new_zeros(padded_unit_ids.shape)
    histories = [list(example[:-1]) for example in examples]
    # A target's candidates count as `rivals` keys in all, and every other token as one.
    counts, weight = batch.labels.offsets.diff().tolist(), torch.ones_like(log_gate)
    for e, example in enumerate(examples):
        first = unit_ids[e].index(example[-1])
        weight[e, first : first + counts[e]] = network.rivals / counts[e]
    same_unit = padded_unit_ids[:, :, None] == padded_unit_ids[:, None, :]
    for block, (intra, inter) in enumerate(
        zip(network.intra, [*network.inter, network.last], strict=True)
    ):
        x, _, _ = transformer(intra, x, same_unit, weight.log())
        if block == 0:
            x = x + age_embedding(network.age.weight, batch.units.ages[padded_unit_ids])
        x, q, k = transformer(inter, x, alive[:, None, :], log_gate + weight.log())
        if inter is network.last:
            break

        # Equations 9 to 11. A dropped unit stays in the tensor, but is no one's key again.
        for e, (example, history) in enumerate(zip(examples, histories, strict=True)):
            if not history:
                continue
            of_target = weight[e] * (padded_unit_ids[e] == example[-1])
            query = of_target @ q[e] / of_target.sum()
            scores = torch.stack([k[e, padded_unit_ids[e] == u].mean(0) @ query for u in history])
            scores = scores / math.sqrt(len(query))
            count = math.ceil(Fraction(str(inter.keep_ratio)) * len(history))
            relaxed = count * (scores / network.config.temperature).softmax(0)
            gates = 1 + relaxed - relaxed.detach()
            for u, gate in zip(history, gates, strict=True):
                log_gate = log_gate + (padded_unit_ids == u) * gate.log()
            histories[e] = [history[i] for i in sorted(scores.topk(count).indices.tolist())]
            for u in set(history) - set(histories[e]):
                alive = alive & (padded_unit_ids != u)

    candidates = [
        x[e, padded_unit_ids[e] == example[-1]][: counts[e]] for e, example in enumerate(examples)
    ]
    return heads(network.heads, torch.cat(candidates))


def tokenize(tokenizer, batch, targets):
    """Equations 1 and 2."""
    fields, units = tokenizer.embeddings(batch), []
    candidate_fields = iter(fields.candidate)
    for u, bounds in enumerate(pairwise(batch.units.item_offsets.tolist())):
        tokens = []
        for i in range(*bounds):
            if u in targets:
                rest = [tokenizer.placeholders, next(candidate_fields).flatten()]
            else:
                linear = tokenizer.feedback
                bits = [batch.items.feedback[i].item() >> a & 1 for a in range(linear.in_features)]
                rest = [
                    F.linear(fields.item.new_tensor(bits), linear.weight, linear.bias),
                    tokenizer.position.weight[batch.items.positions[i].item()],
                    fields.item.new_zeros(tokenizer.embeddings.candidate.width),
                ]
            tokens.append(tokenizer.item(torch.cat([fields.item[i].flatten(), *rest])))
        for linear, group in zip(tokenizer.contexts, tokenizer.groups, strict=True):
            tokens.append(linear(fields.context[u, group].flatten()))
        user = tokenizer.user.weight
        tokens.append(F.linear(fields.user[u].flatten(), user[:, :-1], user[:, -1]))
        units.append(torch.stack(tokens))
    return units


def age_embedding(weight, ages):
    place = (ages.log1p() / math.log(OLDEST_SECONDS) * (AGE_KNOTS - 1)).clamp(max=AGE_KNOTS - 1)
    below, above = weight.T[place.floor().long()], weight.T[place.ceil().long()]
    return below + place.frac()[..., None] * (above - below)


def transformer(layer, x, mask, key_bias):
    """Equations 15 and 18. Also returns the queries and keys."""
    normed = rms_norm(x, layer.attention_norm.weight)
    q, (k, v) = normed @ layer.query.T, (normed @ layer.key_value.T).chunk(2, -1)
    attended = []
    for qh, kh, vh in zip(
        *(p.chunk(layer.config.attention_heads, -1) for p in (q, k, v)), strict=True
    ):
        logits = qh @ kh.mT / math.sqrt(qh.shape[-1]) + key_bias[:, None, :]
        attended.append(logits.masked_fill(~mask, -math.inf).softmax(-1) @ vh)
    u = x + torch.cat(attended, -1) @ layer.output.T

    normed, moe = rms_norm(u, layer.moe_norm.weight), layer.moe
    router = (normed @ moe.router.T).softmax(-1)
    count = len(moe.router)
    experts = zip(
        moe.gate_up.unflatten(0, (2, -1)).chunk(count, 1), moe.down.chunk(count, 1), strict=True
    )
    for e, (gate_up, down) in enumerate(experts):
        expert = (F.silu(normed @ gate_up[0].T) * (normed @ gate_up[1].T)) @ down.T
        u = u + router[..., e, None] * expert
    return u, q, k


def rms_norm(x, weight):
    return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt() * weight


def heads(module, candidates):
    """Equation 6, over MMoE."""
    normed, experts = module.norm(candidates), []
    for hidden, out in zip(
        module.experts_in(normed).chunk(len(module.experts_out), 1), module.experts_out, strict=True
    ):
        gate, up = hidden.chunk(2, 1)
        experts.append((F.silu(gate) * up) @ out)
    click, exposure, position = (
        sum(
            weight[:, None] * expert
            for weight, expert in zip(gate.softmax(1).T, experts, strict=True)
        )
        for gate in module.gates(normed).chunk(3, 1)
    )
    clicks = [
        module.click_out(F.silu(module.click_in(click) + p)) for p in module.position_embedding[1:]
    ]
    return torch.cat(clicks, 1), module.exposure(exposure)[:, 0], module.position(position)
