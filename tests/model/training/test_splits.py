from datetime import UTC, datetime

import pytest

from ctxunits.jobs.build import build
from ctxunits.model.training.lineage import Learned, continued, extended
from ctxunits.model.training.splits import Part, SplitRule, split_lake
from ctxunits.schemas.errors import InputError


def days(*numbers):
    return [f"2026-03-0{number}" for number in numbers]


def times(lake, part):
    return sorted(time for batch in part.loader(lake) for time in batch.times.tolist())


def test_the_last_day_tests_and_the_one_before_validates(lake):
    split = split_lake(lake, SplitRule())
    assert (split.train.days, split.valid.days, split.test.days) == (
        days(1, 2, 3),
        days(4),
        days(5),
    )


def test_with_two_days_the_last_tenths_of_requests_are_held_out(lake):
    split = split_lake(lake, SplitRule(), (None, "2026-03-02"))
    train, valid, test = (times(lake, part) for part in (split.train, split.valid, split.test))
    assert (len(train), len(valid), len(test)) == (240, 30, 30)
    assert train[-1] < valid[0] <= valid[-1] < test[0]


def test_days_whose_labels_are_masked_are_left_out(config, tmp_path):
    click = config.actions["click"].model_copy(update={"window": 36 * 3_600_000})
    slow = config.model_copy(update={"output": str(tmp_path / "lake"), "actions": {"click": click}})
    build(slow, as_of=datetime(2026, 3, 6, 8, tzinfo=UTC))
    assert split_lake(slow.output, SplitRule()).test.days == days(4)
    with pytest.raises(InputError, match="click labels are still masked"):
        split_lake(slow.output, SplitRule(), ("2026-03-05", None))


def test_a_later_run_takes_up_exactly_where_an_earlier_one_stopped(lake):
    whole = split_lake(lake, SplitRule())
    for last in days(2, 4):
        earlier = split_lake(lake, SplitRule(), (None, last))
        # The second is what a checkpoint of release 0.1.0 says.
        for lineage in (
            extended({}, (), earlier.train, *days(1)),
            {"": Learned.up_to(earlier.train)},
        ):
            rest = continued(lake, whole, lineage).train
            assert times(lake, earlier.train) + times(lake, rest) == times(lake, whole.train)
            assert continued(lake, earlier, lineage) is None


@pytest.mark.parametrize(
    ("trained", "since", "left"),
    [((1, 3), None, [2]), ((2,), None, [1, 3]), ((2,), "2026-03-02", [3])],
)
def test_a_later_run_returns_to_days_that_came_late_and_not_to_those_left_out(
    lake, trained, since, left
):
    whole = split_lake(lake, SplitRule())
    part = Part({day: whole.versions[day] for day in days(*trained)})
    lineage = extended({}, (), part, part.days[0], since)
    rest = continued(lake, whole, lineage).train
    assert rest.days == days(*left)
    assert continued(lake, whole, extended(lineage, (), rest, *days(1))) is None


@pytest.mark.parametrize(("since", "left"), [(None, [2, 3]), ("2026-03-03", [3])])
def test_days_that_came_late_between_two_runs_are_not_taken_as_learned(since, left):
    lineage = extended({}, (), Part(dict.fromkeys(days(1), "")), *days(1))
    [learned] = extended(lineage, (), Part(dict.fromkeys(days(4), "")), *days(4), since).values()
    assert list(filter(learned.unseen, days(1, 2, 3, 4))) == days(*left)
