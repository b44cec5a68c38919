"""What every network promises, whatever its design."""

from dataclasses import asdict, replace

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.batches import standard_batch
from benchmarks.unidot import TAAC
from ctxunits.model.export.compiler import trace
from ctxunits.model.export.inputs import flatten_inputs
from ctxunits.model.export.samples import random_batch
from ctxunits.model.kernels import backend
from ctxunits.model.networks.catalog import FAMILIES, build_network, network_config
from ctxunits.model.networks.layout import candidate_items, target_units
from ctxunits.schemas.batch import Lists
from ctxunits.schemas.errors import ConfigError
from ctxunits.schemas.features import DOMAIN, ITEM_ID, FeatureSchema
from tests.model.networks.samples import (
    RICH,
    SCHEMA,
    SHAPE,
    make_network,
    rich_batch,
    take,
    with_candidates,
)

WHOLE_UNIDOT = {
    "candidate_aware": ["words"],
    "embeddings": {"shared": ["type", "category"], "shared_rows": 53},
}
VARIANTS = {model: (model, {}) for model in FAMILIES} | {
    "unidot-whole": ("unidot", WHOLE_UNIDOT),
    "hyformer-whole": ("hyformer", {"dsin": True, "cim": True}),
    "onetrans-cim": ("onetrans", {"cim": True}),
    "sif-per-candidate": ("sif", {"history_sees_target": True}),
    "two-paths": ("base", {"paths": {"count": 2}}),
    **{
        structure: ("unicon", {"structure": structure})
        for structure in ("no_intra", "no_organization", "no_target_unit", "flat")
    },
}


def variant(name):
    model, options = VARIANTS[name]
    return make_network(model, **options).eval()


@pytest.fixture(params=VARIANTS)
def network(request):
    return variant(request.param)


def test_an_example_scores_the_same_alone_and_in_a_batch(network):
    order, batch = [0, 0, 1, 2, 3, 3], rich_batch()
    alone = [network(take(batch, [example])) for example in order]
    joined = list(map(torch.cat, zip(*alone, strict=True)))
    torch.testing.assert_close(list(network(take(batch, order))), joined)


def test_pages_of_a_request_keep_their_own_context(network):
    batch = take(rich_batch(), [0, 0, 0, 3])
    batch.units.features["query"][target_units(batch.example_offsets)[1]] = 7
    apart = replace(batch, request_keys=torch.arange(4))
    torch.testing.assert_close(network(batch), network(apart))


def test_more_candidates_of_the_same_kinds_change_no_score(network):
    batch = rich_batch()
    network.fit_scalers([batch])
    few, many = (network(with_candidates(batch, 0, [torch.arange(10).repeat(n)])) for n in (1, 30))
    torch.testing.assert_close(many.click[:10], few.click, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["unicon", "hyformer-whole", "onetrans-cim"])
def test_after_training_on_lists_of_one_a_candidate_ignores_the_others(name):
    network, batch = variant(name), rich_batch()
    network.fit_scalers([rich_batch([[3, 1]] * 20)])
    alone = network(with_candidates(batch, 0, list(torch.arange(30).split(1))))
    together = network(with_candidates(batch, 0, [torch.arange(30)]))
    torch.testing.assert_close(together.click, alone.click, atol=0.01, rtol=0)


def test_a_thread_safe_pass_changes_no_state(network):
    before = {name: value.clone() for name, value in network.state_dict().items()}
    network.train().losses(rich_batch())
    assert network.thread_safe
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)


def test_history_reaches_the_predictions_and_labels_do_not(network):
    batch = rich_batch()
    expected = network(batch)
    batch.items.feedback[candidate_items(batch)] = 3
    batch.items.positions[candidate_items(batch)] = 2
    torch.testing.assert_close(network(replace(batch, labels=rich_batch(seed=1).labels)), expected)
    batch.items.feedback[:] = 1
    assert not torch.allclose(network(batch).click, expected.click, atol=1e-6, rtol=0)


@pytest.mark.parametrize("shape", [SHAPE, [[1]]], ids=["histories", "no-history"])
def test_every_weight_trains_under_autocast(network, shape):
    with torch.autocast("cpu", torch.bfloat16):
        losses = network.train().losses(rich_batch(shape))
    assert losses.keys() == network.loss_rows(rich_batch(shape)).keys()
    sum(term.total for term in losses.values()).backward()
    weights = dict(network.named_parameters())
    assert [name for name, weight in weights.items() if weight.grad is None] == []
    assert all(weight.grad.to_dense().isfinite().all() for weight in weights.values())


@pytest.mark.parametrize("model", FAMILIES)
def test_running_sums_go_along_the_last_axis(model):
    """Along any other, CUDA adds the batch's rows one after another."""
    are_last = []

    class Scans(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.Tensor.cumsum:
                are_last.append(args[1] in (-1, args[0].dim() - 1))
            return func(*args, **kwargs or {})

    network, batch = variant(model), rich_batch()
    with Scans():
        network(batch)
    assert set(are_last) == {True}


def least_batch():
    """One candidate, with no history and with every list empty."""
    batch = rich_batch([[1]])
    for columns in batch.items.features, batch.units.features:
        for name, column in columns.items():
            if isinstance(column, Lists):
                weights = None if column.weights is None else column.weights[:0]
                columns[name] = Lists(column.values[:0], 0 * column.offsets, weights)
    return batch


TRACED = "unidot-whole", "two-paths", "rankmixer", "onetrans", "hyformer-whole"
TRACED += "hstu", "hubmixer", "sif", "tmallgs"


@pytest.mark.parametrize("name", TRACED)
@pytest.mark.slow
def test_the_traced_program_scores_other_shapes(name):
    network = variant(name)
    program = trace(network, RICH, torch.device("cpu"))[0].module(check_guards=False)
    with torch.no_grad():
        for batch in take(rich_batch(), [0, 0, 1, 2, 3]), rich_batch([[6], [3]]), least_batch():
            found = program(list(flatten_inputs(batch, RICH).values()))
            torch.testing.assert_close(list(found), list(network(batch)))


@pytest.mark.parametrize("model", FAMILIES)
def test_ids_alone_are_enough(model):
    bare = FeatureSchema((ITEM_ID, DOMAIN), ("click",))
    assert make_network(model, bare)(random_batch(SHAPE, bare)).click.isfinite().all()


@pytest.mark.parametrize(
    ("model", "size", "millions"),
    [
        ("unicon", "small", 90),
        ("unicon", "mid", 170),
        ("unicon", "large", 330),
        ("unidot", "d64", 2 * 18.8),
        ("unidot", "d128", 2 * 60.3),
        ("rankmixer", "large", 400),
        ("onetrans", "large", 210),
    ],
)
def test_sizes_have_the_papers_dense_parameters(model, size, millions):
    with torch.device("meta"):
        schema = TAAC if model == "unidot" else SCHEMA
        network = build_network(model, network_config(model, size), schema)
    dense = sum(w.numel() for name, w in network.named_parameters() if ".table." not in name)
    assert dense == pytest.approx(millions * 1e6, rel=0.15)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("unicon", {"width": 64, "expert_size": 512}),
        ("unidot", {"embeddings": {"size": 64}}),
        ("base", {}),
        ("rankmixer", {}),
        ("onetrans", {}),
        ("hyformer", {}),
        ("hstu", {}),
        ("hubmixer", {}),
        ("sif", {}),
        ("sif", {"history_sees_target": True}),
        ("tmallgs", {}),
        ("rankmixer", {"dsin": True}),
        ("base", {"cim": True}),
    ],
)
def test_the_flop_estimate_is_near_the_count(model, options):
    network, batch = make_network(model, SCHEMA, **options).eval(), standard_batch(3, 10)
    counter = FlopCounterMode(display=False)
    with backend.chosen("torch"), sdpa_kernel(SDPBackend.MATH), counter:
        network(batch)
    assert network.flops(batch) == pytest.approx(counter.get_total_flops(), rel=0.1)


@pytest.mark.parametrize("model", FAMILIES)
def test_a_stored_config_comes_back_the_same(model):
    for size, config in FAMILIES[model].sizes.items():
        assert network_config(model, size, asdict(config)) == config


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("unidot", {"candidate_aware": ["tags"]}, "no id list of the user or context is named"),
        ("unidot", {"sequences": {"domains": {"fed": 4}}}, "choose from ads, feed, search"),
        ("unidot", {"sequences": {"merged": False, "domain_length": 0}}, "some domain needs"),
        ("unidot", {"pooling": False, "cross_attention": False}, "nothing would read history"),
        ("unidot", {"layers": 0}, "layers must be above 0"),
        ("base", {"embeddings": {"shared": ["price"]}}, "no feature of ids is named 'price'"),
        ("base", {"embeddings": {"weights": {"words": "counts"}}}, "no weighted list"),
        ("base", {"heads": {"action": "buy"}}, "heads.action: no action is named 'buy'"),
        ("base", {"heads": {"given": "click"}}, "is the action to be predicted"),
        ("base", {"paths": {"serve": "second"}}, "paths.serve: there is no second path"),
        ("unicon", {"experts": 0}, "experts must be above 0"),
        ("unicon", {"heads": {"exposure_weight": "inf"}}, "expected float, got 'inf'"),
        ("base", {"embeddings": {"number_bins": 0}}, "embeddings.number_bins must be above 0"),
        ("base", {"heads": {"action": "2"}}, "no action is named '2'"),
        ("rankmixer", {"tokens": 5}, "multiple of tokens"),
        ("onetrans", {"dsin": True}, "dsin: unknown option"),
        ("hstu", {"width": 33}, "into equal parts of up to 128, but they are 2 and 33"),
        ("base", {"cim": True, "embeddings": {"size": 130}}, "cim: embeddings.size must be at"),
        ("hyformer", {"width": 6}, "width: 6 is too small for 4 sequences and 3 tokens"),
        ("hyformer", {"dsin": True, "sequences": {"merged": False}}, "reads the merged stream"),
    ],
)
def test_a_wrong_option_is_named(model, options, message):
    with pytest.raises(ConfigError, match=message):
        make_network(model, **options)
