"""Workers begin a pass in any order, and one that is ended early may never begin it."""

from itertools import permutations

import pytest

from ctxunits.model.loader.passes import Passes, Start


def epochs(passes, order, team, workers=3):
    return {passes.begin(worker, workers, team).epoch for worker in order}


@pytest.mark.parametrize("teams", [(7, 8, 9), (7, 7, 7)], ids=["new workers", "persistent"])
def test_the_workers_of_a_pass_agree_in_any_order(teams):
    for order in permutations(range(3)):
        passes = Passes(Start(4, 0, 0))
        assert [epochs(passes, order, team) for team in teams] == [{4}, {5}, {6}]


def test_a_worker_that_missed_a_pass_joins_the_next():
    for order in permutations(range(3)):
        passes = Passes(Start(0, 0, 0))
        assert epochs(passes, [0, 2], team=7) == {0}
        assert epochs(passes, order, team=8) == {1}
        assert epochs(passes, [1, 0], team=9, workers=2) == {2}


def test_a_persistent_worker_may_start_after_the_others_have_gone_on():
    passes = Passes(Start(0, 0, 0))
    begun = [passes.begin(worker, 2, team=7).epoch for worker in (0, 0, 1, 1)]
    assert (begun, passes.current.epoch) == ([0, 1, 0, 1], 1)
