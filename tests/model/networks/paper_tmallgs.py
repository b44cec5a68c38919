"""Our equations for TMallGS, as one masked sequence for each example."""

import torch

from tests.model.networks.paper_unicon import heads
from tests.model.networks.plain_history import full_attention, plain_examples

ANCHOR, QUERY, EVENT, CANDIDATE = range(4)


def paper_tmallgs(network, batch):
    return heads(network.heads, run(network, batch)[0])


def paper_depth_loss(network, batch):
    clicked, judged = batch.labels.actions[:, 0], batch.labels.actions_known[:, 0]
    losses, error = [], 0
    for head, state in zip(network.depth_heads, run(network, batch)[1:], strict=True):
        p = head(state)[:, 0].sigmoid()
        likelihood = torch.where(clicked, p, 1 - p)
        losses.append(-(1 + error) * likelihood.log())
        error = 1 - likelihood.detach()
    return {"depth": (sum(losses) / len(losses))[judged]}


def run(network, batch):
    """The candidates' vectors, and then their states after each layer."""
    groups, results = network.groups, []
    for request, own, [events] in plain_examples(network.reader, batch):
        inputs = [(ANCHOR, request), (QUERY, request[: groups.context])]
        inputs += [(EVENT, fields) for _, fields in events]
        context = len(inputs)
        inputs += [(CANDIDATE, fields[: groups.item]) for fields in own]
        kinds, states = [kind for kind, _ in inputs], []
        x = [token(network.tokenizers[kind], fields) for kind, fields in inputs]
        for layer in network.layers:
            weights = [layer.kinds[kind] for kind in kinds]
            read = [weights[t].key_value(weights[t].norm(x[t])) for t in range(context)]
            k, v = torch.stack(read).chunk(2, 1)
            for t, w in enumerate(weights):
                if w.reads:
                    q, gate = w.query_gate(w.norm(x[t])).chunk(2)
                    x[t] = x[t] + w.output(gate.sigmoid() * full_attention(q, k, v, layer.heads))
                    x[t] = x[t] + w.ffn(x[t])
            states.append(torch.stack(x[context:]))
        scale, shift = network.fusion(own[:, groups.item :].flatten(1)).chunk(2, 1)
        fused = (1 + scale) * network.norm(states[-1]) + shift
        bias = network.request_bias(x[0]).expand(len(own), 1)
        results.append([torch.cat([fused, bias], 1), *states])
    return [torch.cat(parts) for parts in zip(*results, strict=True)]


def token(tokenizer, fields):
    weighted = [
        2 * w.sigmoid() * field for w, field in zip(tokenizer.importance, fields, strict=True)
    ]
    return tokenizer.project(torch.cat(weighted))
