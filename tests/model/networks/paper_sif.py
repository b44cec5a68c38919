"""SIF's equations, with a grid for each candidate and one code at a time."""

import torch
from torch.nn import functional as F

from tests.model.networks.paper_unicon import heads
from tests.model.networks.plain_history import attention, module_attention, plain_examples


def paper_sif(network, batch):
    outputs = []
    for events, targets in samples(network, batch):
        rows = []
        for place, (logged, observed) in enumerate(events, start=1):
            coded = quantise(network, slots(network, network.slots, logged))[0]
            outcome = network.last_norm(network.outcome(observed.flatten()))
            rows.append(
                torch.stack([*coded, outcome]) + network.recency.weight[len(events) - place]
            )
        grids = []
        for logged, crosses in targets:
            cross = network.last_norm(network.cross(crosses.flatten()))
            target = torch.stack([*slots(network, network.target_slots, logged), cross])
            grids.append(torch.stack([*rows, target]))

        x, mask = torch.stack(grids), torch.ones(len(rows) + 1, len(rows) + 1, dtype=torch.bool)
        mask[:-1, -1] = network.config.history_sees_target
        for block in network.blocks:  # x is [C, L + 1, T, d].
            x = x + module_attention(block.over_slots, block.slot_norm(x), block.slot_norm(x))
            weights, by_slot = block.over_samples, block.sample_norm(x).transpose(1, 2)
            k, v = weights.key_value(by_slot).chunk(2, 3)
            attended = attention(weights.query(by_slot), k, v, mask, weights.heads)
            x = x + weights.output(attended).transpose(1, 2)
            x = x + block.ffn(x)
        outputs.append(x[:, -1].mean(1))
    return heads(network.heads, torch.cat(outputs))


def paper_sif_losses(network, batch):
    quantising, alignment, clicks = [], [], []
    for events, targets in samples(network, batch):
        quantising += [quantise(network, slots(network, network.slots, e))[1] for e, _ in events]
        for logged, _ in targets:
            coded, loss = quantise(network, slots(network, network.slots, logged))
            pairs = zip(slots(network, network.target_slots, logged), coded, strict=True)
            quantising.append(loss)
            alignment.append(sum(F.mse_loss(slot, code.detach()) for slot, code in pairs))
            clicks.append(network.code_head(torch.cat(coded)).sigmoid())
    p, labels = torch.cat(clicks), batch.labels
    likelihoods = torch.where(labels.actions[:, 0], p, 1 - p)[labels.actions_known[:, 0]]
    losses = {"quantising": torch.stack(quantising), "alignment": torch.stack(alignment)}
    return losses | {"code_click": -likelihoods.log()}


def samples(network, batch):
    """Each example's past samples and targets: their three groups of fields, and their others."""
    users, (items, contexts, *_) = network.reader.embeddings(batch).user, network.groups
    for request, own, [events] in plain_examples(network.reader, batch):
        past = [([f[:items], f[items:-3], users[unit]], f[-3:]) for unit, f in events]
        yield past, [([f[:items], request[:contexts], request[contexts:]], f[items:]) for f in own]


def slots(network, module, groups):
    parts = [part for group in groups for part in group.split(network.config.slot_fields)]
    mapped = [linear(part.flatten()) for linear, part in zip(module.maps, parts, strict=True)]
    return [F.layer_norm(slot, slot.shape) for slot in mapped]


def quantise(network, slots):
    """One sample's quantised slots, and its mean loss over the slots and stages."""
    coded, losses = [], []
    for slot, stages in zip(slots, network.quantiser.codebooks.unbind(1), strict=True):
        total = torch.zeros_like(slot)
        for codes in stages:
            left = slot - total
            distances = (codes - left.detach()).square().mean(1)
            code = codes[distances.argmin()].detach()
            losses.append(distances.min() + 0.25 * F.mse_loss(left, code) + 0.01 * distances.mean())
            total = total + code
        coded.append(slot + (total - slot).detach())
    return coded, sum(losses) / len(losses)
