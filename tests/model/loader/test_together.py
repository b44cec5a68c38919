"""A user's requests stay together, and the units that they then share are computed once."""

from dataclasses import replace
from itertools import chain, islice

import numpy as np
import pytest
import torch

from ctxunits.model.loader import ShardLoader
from ctxunits.model.training.importance import shuffled
from ctxunits.pipelines.shards.gather import Gatherer
from ctxunits.schemas.errors import ConfigError
from tests.model.networks.samples import make_network
from tests.pipelines.shards.made import RULES, SCHEMA, make_units, publish, to_timelines, unpack

TIMELINES = to_timelines(make_units(1, users=20))


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lake")
    publish(folder, TIMELINES, block_bytes=25_000)
    return folder


def ids(batches):
    return [batch.example_ids.tolist() for batch in batches]


@pytest.mark.parametrize("caps", [{}, {"search": 2}])
def test_a_unit_shares_an_original_only_if_nothing_more_of_it_has_become_known(caps):
    gatherer = Gatherer(TIMELINES, SCHEMA, replace(RULES, domain_caps=caps))
    batch = gatherer.batch(originals=True)
    originals, targets = batch.units.originals, batch.example_offsets[1:] - 1
    units = (unit for own in unpack(batch) for unit in (*own["history"], own["target"]))
    shown = [repr(unit | {"age": None}) for unit in units]
    assert [shown[original] for original in originals] == shown
    assert (originals[originals] == originals).all()
    assert (np.bincount(originals)[targets] == 1).all()

    rows = gatherer.select(range(len(batch))).units.row_numbers()
    history = np.delete(np.arange(len(rows)), targets)
    states = {(rows[unit], shown[unit]) for unit in history}
    assert len(set(rows[history])) + 20 < len(states), "these units must change as time passes"
    assert len(set(originals[history])) < 1.1 * len(states)


def test_sharing_changes_no_score_and_no_gradient(lake):
    batch = next(iter(ShardLoader(lake, max_tokens=1500, together=4)))
    network, tokens = make_network("unicon", SCHEMA, gumbel_scale=0).double(), []
    network.intra[0].register_forward_pre_hook(lambda _, inputs: tokens.append(len(inputs[0])))

    def outcome(batch):
        clicks = network(batch.map(lambda a: a.double() if a.is_floating_point() else a)).click
        gradients = torch.autograd.grad(clicks.sum(), [*network.parameters()], allow_unused=True)
        return clicks, [gradient.to_dense() for gradient in gradients if gradient is not None]

    apart = replace(batch, units=replace(batch.units, originals=None))
    torch.testing.assert_close(outcome(batch), outcome(apart))
    assert tokens[0] < 0.85 * tokens[1]
    assert next(shuffled([batch], SCHEMA.features[1])).units.originals is None


@pytest.mark.parametrize("together", [3, 1000])
def test_each_example_still_comes_once_on_any_number_of_ranks_and_across_a_resume(lake, together):
    def loader(**options):
        return ShardLoader(lake, **{"max_tokens": 600, "together": together} | options)

    whole = ids(loader())
    assert sorted(chain(*whole)) == sorted(Gatherer(TIMELINES, SCHEMA, RULES).examples.ids)
    assert loader().totals.tokens == sum(int(batch.instance_offsets[-1]) for batch in loader())
    first, second = loader(), loader(rank=1, world_size=2)
    assert ids(islice(first, 4)) == whole[:4]
    second.load_state_dict(first.state_dict())
    assert [*filter(None, ids(second))] == whole[5::2]
    with pytest.raises(ConfigError, match=f"together: the state was saved with {together}"):
        loader(together=1).load_state_dict(first.state_dict())
