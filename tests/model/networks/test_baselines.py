"""Each baseline against its equations, padded and for each candidate apart."""

import copy

import pytest
import torch
from torch.nn import functional as F

from tests.model.networks.paper_add_ons import added_fields, cim, session_batch
from tests.model.networks.paper_hstu import paper_hstu
from tests.model.networks.paper_hyformer import paper_hyformer
from tests.model.networks.paper_sif import paper_sif, paper_sif_losses
from tests.model.networks.paper_tmallgs import paper_depth_loss, paper_tmallgs
from tests.model.networks.paper_unicon import heads
from tests.model.networks.plain_history import (
    attention,
    din,
    module_attention,
    plain_examples,
    plain_inputs,
    tokenwise,
    tokenwise_mlp,
)
from tests.model.networks.samples import assert_transcribed, gradients, make_network, rich_batch

SHORT = {"length": 7}


def pooled_fields(network, batch):
    module = network.fields
    request, own, [(events, mask)], *_ = plain_inputs(module.reader, batch)
    history = din(
        module.pooling, module.query(own.flatten(1)), module.event(events.flatten(2)), mask
    )
    added = added_fields(network, module.reader, batch)
    return torch.cat([request, own, history.unflatten(1, (2, -1)), *added], 1)


def paper_base(network, batch):
    fields, module = pooled_fields(network, batch), network.interaction
    x = x0 = (fields * 2 * module.excite(fields.mean(2)).sigmoid()[..., None]).flatten(1)
    for v, u in module.crosses:
        x = x0 * (x @ (u.weight @ v.weight).T + u.bias) + x
    return heads(network.heads, module.joined(torch.cat([x, module.deep(x0)], 1)))


def paper_rankmixer(network, batch):
    count = network.config.tokens
    x = torch.stack(network.tokenizer(pooled_fields(network, batch).flatten(1)).chunk(count, 1), 1)
    for layer in network.layers:
        x = layer.mixing_norm(torch.stack([part.flatten(1) for part in x.chunk(count, 2)], 1) + x)
        x = layer.ffn_norm(tokenwise_mlp(layer.ffn, x) + x)
    return heads(network.heads, x.mean(1))


def paper_onetrans(network, batch):
    """One causal sequence for each candidate. A pruned event stays, but is no one's key again."""
    config = network.config
    request, own, [(events, alive)], *_ = plain_inputs(network.reader, batch)
    fields = torch.cat([request, own, *added_fields(network, network.reader, batch)], 1)
    features = network.features(fields.flatten(1)).unflatten(1, (config.tokens, -1))
    x, count = torch.cat([network.event(events.flatten(2)), features], 1), events.shape[1]
    from_end = alive.sum(1, keepdim=True) - torch.arange(count, device=x.device)

    def mixed(layer, name, x):
        shared, private = getattr(layer.of_events, name, None), getattr(layer.of_features, name)
        if name.endswith("norm"):
            return torch.cat([(shared or private)(x[:, :count]), private(x[:, count:])], 1)
        tail = tokenwise(private, x[:, count:])
        if shared is None:  # The last layer's events are no queries.
            return F.pad(tail, (0, 0, count, 0))
        return torch.cat([F.linear(x[:, :count], shared.weight, shared.bias), tail], 1)

    for layer, tail in zip(network.layers, [5, 3, 0], strict=True):
        normed = mixed(layer, "attention_norm", x)
        keys, values = mixed(layer, "key_value", normed).chunk(2, 2)
        visible = (
            F.pad(alive, (0, config.tokens), value=True)[:, None].expand(-1, x.shape[1], -1).tril()
        )
        attended = attention(
            mixed(layer, "query", normed), keys, values, visible, config.attention_heads
        )
        x = x + mixed(layer, "output", attended)
        x = x + mixed(layer, "down", F.gelu(mixed(layer, "up", mixed(layer, "ffn_norm", x))))
        alive = alive & (from_end <= tail)
    return heads(network.heads, x[:, count:].flatten(1))


def paper_hubmixer(network, batch):
    # The sample schema has 3 context fields, 2 of the user, 5 of the item and 3 crosses.
    fields = pooled_fields(network, batch)
    groups = fields.tensor_split([3, 5, 10, 13], 1)
    maps = [*network.of_request, *network.of_candidate]
    x = torch.stack([mlp(group.flatten(1)) for mlp, group in zip(maps, groups, strict=True)], 1)
    for block in network.blocks:
        g, normed = torch.stack(block.hubs(x.mean(1)).chunk(3, 1), 1), block.token_norm(x)
        z = block.gather_norm(g + module_attention(block.gather, g, normed))
        z = block.mix_norm(z + module_attention(block.mix, z, z))
        x = x + block.scale * module_attention(block.write, normed, z)
    return heads(network.heads, x.flatten(1))


def paper_select_loss(network, batch):
    examples = plain_examples(network.reader, batch)
    shown = torch.cat([cim(network.cim, request, own)[1] for request, own, _ in examples])
    likelihoods = torch.where(batch.labels.exposed, shown, 1 - shown)
    return {"select": -likelihoods[batch.labels.exposure_known].log()}


def test_base_matches_its_equations():
    assert_transcribed(make_network("base", sequences=SHORT), paper_base)


def test_rankmixer_matches_its_equations():
    assert_transcribed(make_network("rankmixer", sequences=SHORT), paper_rankmixer)


def test_onetrans_matches_its_equations(target):
    network = make_network("onetrans", sequences=SHORT, layers=3)
    assert_transcribed(network, paper_onetrans, target.device)


def test_hyformer_matches_its_equations():
    network = make_network("hyformer", sequences=SHORT | {"domain_length": 4})
    assert_transcribed(network, paper_hyformer)


@pytest.mark.parametrize(
    ("model", "transcription", "options"),
    [
        ("base", paper_base, {"dsin": True}),
        ("rankmixer", paper_rankmixer, {"dsin": True, "cim": True}),
        ("onetrans", paper_onetrans, {"cim": True, "sequences": SHORT, "layers": 3}),
        ("hyformer", paper_hyformer, {"dsin": True, "cim": True}),
    ],
)
def test_a_backbone_with_add_ons_matches_its_equations(model, transcription, options):
    network, batch = make_network(model, **options), session_batch()
    network.fit_scalers([batch])
    assert_transcribed(network, transcription, batch=batch)


@pytest.mark.parametrize(
    ("model", "transcription", "options"),
    [
        ("hstu", paper_hstu, {}),
        ("hubmixer", paper_hubmixer, {"hubs": 3, "cim": True}),
        ("sif", paper_sif, {"slot_fields": 3, "attention_heads": 2}),
        ("sif", paper_sif, {"history_sees_target": True}),
        ("tmallgs", paper_tmallgs, {}),
    ],
)
def test_a_model_of_the_related_work_matches_its_equations(model, transcription, options):
    assert_transcribed(make_network(model, sequences=SHORT, **options), transcription)


@pytest.mark.parametrize(
    ("model", "transcription", "options"),
    [
        ("onetrans", paper_select_loss, {"cim": True}),
        ("sif", paper_sif_losses, {}),
        ("tmallgs", paper_depth_loss, {}),
    ],
)
def test_a_models_own_losses_match_their_equations(model, transcription, options):
    network = make_network(model, sequences=SHORT, **options).double()
    batch = rich_batch().map(lambda array: array.double() if array.is_floating_point() else array)
    batch.labels.exposure_known[:6] = False
    twin, (candidates, terms) = copy.deepcopy(network), network.represent_with_losses(batch)
    torch.testing.assert_close(candidates, network.represent(batch))

    by_row = transcription(twin, batch)
    assert network.own_loss_rows(batch) == {name: len(rows) for name, rows in by_row.items()}
    found, expected = [terms[name].total for name in by_row], [r.sum() for r in by_row.values()]
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(gradients(network, found), gradients(twin, expected))


def test_the_codes_of_sif_that_no_sample_chooses_come_back_into_use():
    torch.manual_seed(0)
    quantiser = make_network("sif", stages=1, codes=8).quantiser
    slots = torch.randn(200, 3, 32) / 10
    quantiser.codebooks.data[:, :, 1:] += 2
    optimizer, used = torch.optim.Adam(quantiser.parameters(), 0.05), []
    for _ in range(80):
        quantised, loss = quantiser(slots)
        used.append(len(quantised[:, 0, 0].round(decimals=5).unique()))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert used[0] <= 2 < 8 <= used[-1]


def test_of_many_domains_hyformer_gives_a_sequence_only_to_those_named():
    def lengths(**sequences):
        return [cap for _, cap in make_network("hyformer", sequences=sequences).reader.caps]

    assert lengths(most_domains=3) == [16, 16, 16, 32]
    assert lengths(most_domains=2, domains={"feed": 5}) == [5, 32]
