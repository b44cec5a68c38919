"""Which ids start with large vectors."""

import pytest
import torch

from ctxunits.model.export.samples import random_batch
from ctxunits.model.networks.common_ids import common_rows
from ctxunits.model.networks.embeddings import table_rows
from ctxunits.model.networks.layout import target_units
from ctxunits.model.training.id_tables import place_network
from ctxunits.model.training.ranks import Ranks
from ctxunits.schemas.batch import Lists
from ctxunits.schemas.features import DOMAIN, ITEM_ID, Feature, FeatureSchema
from tests.model.networks.samples import make_network

SCHEMA = FeatureSchema((ITEM_ID, DOMAIN, Feature("city", "user", "categorical")), ("click",))


@pytest.mark.parametrize("shared", [[], ["city"]])
def test_only_an_id_that_many_targets_hold_starts_large(shared):
    batch = random_batch([[2] * 15] * 12, SCHEMA)
    batch.items.features["item_id"].fill_(7)
    cities = batch.units.features["city"]
    cities.fill_(5)  # In all the history, but in only two targets.
    cities[target_units(batch.example_offsets)[2:]] = 9
    embeddings = {"size": 64, "shared": shared, "shared_rows": 31}
    network = make_network("unicon", SCHEMA, embeddings=embeddings, paths={"count": 2})
    tables = place_network(network, Ranks(torch.device("cpu")), sharded=False)
    common = common_rows(network, [batch])
    for table in tables:
        table.draw(0.01, 0, common.get(table.module))

    fields = network.first.tokenizer.embeddings
    city = fields.user.encoders["of_city"]
    large = city.table(torch.arange(31)).std(1) > 0.1
    assert large.nonzero().tolist() == [[table_rows(torch.tensor(9), 31, city.salt).item()]]
    assert fields.item.encoders["of_item_id"].table.weight.std(1).max() < 0.1


def test_a_frequent_word_starts_larger_than_the_many_others():
    schema = FeatureSchema((ITEM_ID, DOMAIN, Feature("title", "item", "text")), ("click",))
    batch, network = random_batch([[2000]], schema), make_network("unicon", schema)
    words = torch.cat([torch.full((200,), 1), torch.arange(2, 182).repeat(10)])
    batch.items.features["title"] = Lists(words, torch.arange(2001, dtype=torch.int32))
    table = network.tokenizer.embeddings.item.encoders["of_title"].table
    frequent, *others = common_rows(network, [batch])[table].scales.tolist()
    assert frequent == pytest.approx(0.3)
    assert others == pytest.approx([0.3 * 16 * (0.1**2 + 180 * 0.005**2)] * 180)
