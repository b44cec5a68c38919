from dataclasses import replace

import pytest
import torch

from benchmarks.unidot import PaddedUniDot
from ctxunits.model.export.samples import random_batch
from ctxunits.model.networks.catalog import build_network, network_config
from ctxunits.model.networks.sequences import SequenceConfig
from ctxunits.schemas.features import Feature
from tests.model.networks.paper_unidot import paper_unidot
from tests.model.networks.samples import (
    RICH,
    SHAPE,
    assert_transcribed,
    make_network,
    rich_batch,
    take,
)

# Short enough that the caps, the window and the kernel all bite.
WHOLE = {
    "sequences": {"length": 9, "domain_length": 5, "domains": {"feed": 3}},
    "window": 4,
    "event_tokens": 2,
    "attention_heads": 2,
    "candidate_aware": ["words"],
    "embeddings": {"shared": ["type", "category"], "shared_rows": 53},
}
PARTS = (
    "convolution",
    "gate",
    "mixing_bus",
    "pooling",
    "cross_attention",
    "fusion",
    "cross_bus_dots",
    "highway",
)
ABLATIONS = {part: {part: False} for part in PARTS} | {
    "merged": {"sequences": WHOLE["sequences"] | {"merged": False}}
}


def size_of(network):
    return sum(weight.numel() for weight in network.parameters())


def test_outputs_and_gradients_match_the_papers_equations(target):
    assert_transcribed(make_network("unidot", **WHOLE), paper_unidot, target.device)


@pytest.mark.parametrize("part", ABLATIONS)
def test_an_ablation_removes_its_part_and_leaves_the_rest(part):
    network = make_network("unidot", **WHOLE | ABLATIONS[part])
    assert size_of(network) < size_of(make_network("unidot", **WHOLE))
    assert_transcribed(network, paper_unidot)


def test_each_domain_and_the_merged_stream_have_their_own_cap():
    def caps(domains, **options):
        return SequenceConfig(length=9, domain_length=5, **options).caps(domains)

    assert caps(("a", "b")) == {"a": 5, "b": 5, None: 9}
    assert caps(("a",)) == {None: 9}
    assert caps(("a",), merged=False) == {"a": 5}
    assert SequenceConfig(domains={"a": 0, "b": 3}).caps(("a", "b")) == {"b": 3, None: 32}


def test_all_shown_items_can_be_events_and_a_users_vector_adds_two_tokens():
    schema = replace(RICH, features=(*RICH.features, Feature("taste", "user", "vector", width=3)))
    network = make_network("unidot", schema, sequences={"events": "shown"}).double()
    batch = random_batch(SHAPE, schema).map(lambda a: a.double() if a.is_floating_point() else a)
    assert network.tokenizer(batch).events.shape[0] >= 29 + 1 + 14
    assert network.tokenizer.user_tokens == network.config.user_tokens + 2
    torch.testing.assert_close(network(batch).exposure, paper_unidot(network, batch)[1])


def test_a_requests_events_are_tokenized_and_convolved_once():
    network, rows = make_network("unidot"), []
    network.tokenizer.event.register_forward_pre_hook(lambda _, x: rows.append(x[0].shape[1]))
    network.trunk.convolution.register_forward_pre_hook(lambda _, x: rows.append(len(x[0])))
    batch = rich_batch([[4, 5, 8]])
    network(take(batch, [0, 0, 0]))
    acted = int(batch.items.feedback.count_nonzero())
    assert rows == [acted, 2 * acted]


def test_fusion_starts_as_the_identity_with_its_gates_half_open():
    fusion = build_network("unidot", network_config("unidot", "tiny"), RICH).layers[0].fusion
    changes = fusion(torch.randn(fusion.mix[0].in_features, 3, 16))
    assert not torch.cat(changes).any()
    assert fusion.gates.sigmoid().tolist() == [0.5, 0.5]


def test_logits_are_clamped():
    network = make_network("unidot")
    network.heads.click_out.bias.data.fill_(50)
    assert network(rich_batch()).click[:, 1:].unique().tolist() == [20]


def test_the_benchmarks_padded_form_computes_the_same_function():
    options = {key: WHOLE[key] for key in ("sequences", "window", "attention_heads")}
    network, batch = make_network("unidot", **options), rich_batch()
    padded = PaddedUniDot(network.config, RICH)
    padded.load_state_dict(network.state_dict())
    torch.testing.assert_close(padded(batch), network(batch))
