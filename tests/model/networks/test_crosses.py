"""A candidate's products with its request and its history."""

from itertools import pairwise

import torch

from ctxunits.model.networks.crosses import HISTORY_GAIN, PRODUCT_GAIN
from ctxunits.model.networks.embeddings import EmbeddingConfig, Embeddings
from tests.model.networks.samples import RICH, rich_batch


def plain_crosses(crosses, fields, feedback, history, target, candidate):
    acted = [[[i for i in unit if feedback[i] >> a & 1] for unit in history] for a in range(2)]
    kinds = [[i for unit in kind for i in unit] for kind in (history, *acted)]
    kinds += [next(filter(None, reversed(kind)), []) for kind in acted]
    means = [fields.item[kind].sum(0) / (len(kind) + 1) for kind in kinds]
    contexts = fields.context[target - len(history) : target].sum(0) / (len(history) + 1)
    past = [crosses.of_items(mean.flatten()) for mean in means]
    past = torch.cat([*past, crosses.of_contexts(contexts.flatten())])
    request = torch.cat([fields.context[target], fields.user[target]]).flatten()
    wanted = HISTORY_GAIN * crosses.of_history(past) + crosses.of_request(request)
    own = fields.item[candidate]
    offered = crosses.of_candidate(own.flatten())
    products = wanted * offered * len(wanted) / wanted.norm() / offered.norm()
    dots = torch.cat([(mean * own).sum(1) for mean in means])
    return PRODUCT_GAIN * crosses.of_products(products) + crosses.of_dots(dots)


@torch.no_grad()
def test_crosses_are_those_of_one_candidate_at_a_time():
    torch.manual_seed(0)
    embeddings, batch = Embeddings(RICH, EmbeddingConfig(item_rows=101, rows=31)), rich_batch()
    for weight in embeddings.parameters():
        weight.normal_(std=0.3)
    fields, (*_, crosses) = embeddings(batch), embeddings.candidate.encoders.values()
    units = [range(*bounds) for bounds in pairwise(batch.units.item_offsets.tolist())]
    expected = [
        plain_crosses(crosses, fields, batch.items.feedback, units[first : end - 1], end - 1, item)
        for first, end in pairwise(batch.example_offsets.tolist())
        for item in units[end - 1]
    ]
    torch.testing.assert_close(fields.candidate[:, -1], torch.stack(expected), atol=1e-4, rtol=0)
