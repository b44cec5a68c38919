"""With default settings, each model finds a plain signal, however many candidates it is sent."""

import pytest

from ctxunits.model.networks.catalog import FAMILIES
from ctxunits.model.training import Training, train
from tests.model.training import planted

OF_ONE_ITEM = planted.query, planted.synonym, planted.words, planted.favourite, planted.reorder
OF_ONE_ITEM += planted.hobby, planted.follow_up, planted.lookalike
SLOWER_TO_FIND = planted.paraphrase, planted.local, planted.affordable, planted.habit
OF_THE_LIST = planted.odd, planted.cheapest


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return planted.plant(tmp_path_factory.mktemp("planted"), OF_ONE_ITEM, requests=1200)


def assert_finds_signals(log, run, **settings):
    config, best = log
    metrics = train(config.output, run, Training(max_tokens=2048, device="cpu", **settings))
    found = {name: part["auc"] for name, part in metrics["test"]["by_domain"].items()}
    assert found == pytest.approx(best, abs=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("model", FAMILIES)
def test_a_model_finds_what_links_an_item_to_its_request_or_history(log, tmp_path, model):
    assert_finds_signals(log, tmp_path, model=model, epochs=2)


@pytest.fixture(scope="module")
def log_of_lists(tmp_path_factory):
    return planted.plant(tmp_path_factory.mktemp("lists"), OF_THE_LIST, requests=1200)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("unicon", {}),
        ("onetrans", {"cim": True}),
        ("rankmixer", {"dsin": True, "cim": True}),
        ("hyformer", {"dsin": True, "cim": True}),
    ],
)
def test_a_model_compares_an_item_with_the_rest_of_its_list(log_of_lists, tmp_path, model, options):
    assert_finds_signals(log_of_lists, tmp_path, model=model, options=options)


@pytest.mark.slow
def test_unicon_learns_crosses_of_words_of_many_ids_and_of_numbers(tmp_path):
    log = planted.plant(tmp_path, SLOWER_TO_FIND, requests=1200)
    assert_finds_signals(log, tmp_path / "run")
