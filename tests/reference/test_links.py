"""Logs with anonymous ids against the reference, and against themselves without their future."""

from dataclasses import replace
from random import Random

import pytest

from ctxunits.jobs.build import build
from ctxunits.jobs.engines.embedded import EmbeddedEngine
from tests.reference.awkward import DAYS, MINUTE
from tests.reference.devices import linked_case
from tests.reference.examples import World, expect
from tests.reference.rows import midnight
from tests.reference.test_engines import (
    assert_all_agrees,
    assert_examples_agree,
    prepare,
    shuffle_in_small_pieces,
)
from tests.reference.test_invariance import (
    assert_days_and_buckets_change_nothing,
    assert_the_future_changes_no_input,
    fuller_case,
)

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("seed", range(4))
def test_a_range_build(seed, tmp_path):
    case = linked_case(seed)
    config, expected = prepare(case, tmp_path, order=seed)
    world = World(case.records, config, case.as_of)
    assert world.adopted
    assert expected.ledger["clicks", "user differs"]
    build(config, as_of=case.as_of_time, buckets=[1, 2, 3, 7][seed % 4])
    assert_all_agrees(config, expected)


def test_a_flood_goes_through_in_pieces(tmp_path, monkeypatch):
    shuffle_in_small_pieces(monkeypatch)
    case = linked_case(4, visits=20)
    config, expected = prepare(case, tmp_path, order=4)
    build(config, engine=EmbeddedEngine(memory=0), as_of=case.as_of_time, buckets=2)
    assert_all_agrees(config, expected)


@pytest.mark.parametrize("engine", ["local", pytest.param("spark", marks=pytest.mark.spark)])
def test_days_built_singly_in_any_order(engine, tmp_path, request):
    if engine == "spark":
        request.getfixturevalue("spark")
    case = linked_case(9, visits=25)
    config, expected = prepare(case, tmp_path, order=9)
    for turn, day in enumerate(Random(1).sample(expected.days, len(expected.days))):
        on = engine if turn % 2 else "local"
        build(config, [day], engine=on, as_of=case.as_of_time, buckets=2 - turn % 2)
    assert_examples_agree(config, expected)


def test_builds_as_time_passes_end_where_one_build_does(tmp_path):
    case = linked_case(18, visits=30)
    config, expected = prepare(case, tmp_path, order=18)
    for day in DAYS[1:]:
        then = replace(case, as_of=midnight(day, config.timezone) + MINUTE)
        build(config, as_of=then.as_of_time)
        assert_all_agrees(config, expect(case.records, config, then.as_of))
    build(config, as_of=case.as_of_time)
    assert_all_agrees(config, expected)


def test_layers_give_every_array_that_a_backfill_does(tmp_path):
    assert_days_and_buckets_change_nothing(fuller_case(linked_case(0), 0), tmp_path)


def test_deleting_the_future_changes_no_input(tmp_path):
    assert_the_future_changes_no_input(fuller_case(linked_case(7), 7), 7, tmp_path)
