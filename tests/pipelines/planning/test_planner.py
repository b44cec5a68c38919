"""The planner as a table of states. No file is read or written."""

from dataclasses import replace

import pytest

from ctxunits.jobs.config import parse_config
from ctxunits.pipelines.planning.planner import (
    BuildRequest,
    days_to_read,
    plan_build,
    plan_compaction,
    plan_forgetting,
    plan_mending,
    stopped_days,
    why_units_are_stale,
)
from ctxunits.pipelines.planning.states import DayState
from tests.jobs.shop import COLUMNS, at, days, march

CONFIG = parse_config({"sources": {"s": {"role": "exposures", "path": "s", "columns": COLUMNS}}})
NOW = int(at(20).timestamp() * 1000)

PUBLISHED = dict(is_built=True, is_committed=True, has_units=True, targets=9, is_published=True)
PUBLISHED |= dict(sets=("a",), was_tried_as_configured=True)
UNPUBLISHED = PUBLISHED | dict(is_published=False, sets=())
FROZEN = PUBLISHED | dict(is_old=True)
EXPIRED = PUBLISHED | dict(expired="x is gone", changed="x is gone")
STOPPED = dict(is_built=True, stopped="too few", was_tried_as_configured=True)
OLD_WINDOW = PUBLISHED | dict(old_meaning=("actions.click",), was_tried_as_configured=False)
OLD_KIND = OLD_WINDOW | dict(old_meaning=("features.price",))
LATE = dict(changed="x changed")


def states_of(*rows):
    return {march(n): DayState(march(n), **row) for n, row in enumerate(rows, 1)}


def request_of(named=None, **options):
    return BuildRequest(NOW, named and frozenset(map(march, named)), **options)


def steps(rows, **options):
    """What a build does with each day, in words."""
    states = states_of(*rows)
    plan = plan_build(states, request_of(**options), CONFIG)
    if plan.refusal:
        return plan.refusal
    names = ("make", "judge", "pack", "blocked", "lost")
    return [" ".join(name for name in names if day in getattr(plan, name)) for day in states]


@pytest.mark.parametrize(
    ("state", "options", "expected"),
    [
        ({}, {}, "make pack"),
        (PUBLISHED, {}, ""),
        (PUBLISHED, dict(rebuild=True), "make pack"),
        (PUBLISHED, dict(override="why"), ""),
        (PUBLISHED | LATE, {}, "make pack"),
        (PUBLISHED | dict(outdated="its units changed"), {}, "pack"),
        (PUBLISHED | dict(has_new_features=True), {}, "pack"),
        (PUBLISHED | dict(has_new_baseline=True), {}, "judge"),
        (PUBLISHED | dict(unreadable="cut short"), {}, "blocked"),
        (UNPUBLISHED, {}, "pack"),
        (UNPUBLISHED | dict(targets=0), {}, ""),
        (FROZEN | LATE, {}, ""),
        (FROZEN | LATE | dict(open_labels=1), {}, "make pack"),
        (FROZEN | dict(has_new_features=True, has_new_baseline=True, unreadable="cut"), {}, ""),
        (FROZEN | dict(outdated="its history changed"), {}, "pack"),
        (FROZEN | dict(damaged_units="a: missing"), {}, "make pack"),
        (FROZEN | dict(damaged_extras="a: missing"), {}, "make pack"),
        (EXPIRED, {}, ""),
        (EXPIRED | dict(open_labels=1), dict(override="why"), ""),
        (EXPIRED | dict(damaged_units="a: missing"), {}, "lost"),
        (EXPIRED | dict(damaged_units="a: missing"), dict(allow_loss=True), "make pack"),
        (EXPIRED, dict(rebuild=True, allow_loss=True), "make pack"),
        (STOPPED, {}, ""),
        (STOPPED | LATE, {}, "make pack"),
        (STOPPED | dict(has_new_baseline=True), {}, "make pack"),
        (STOPPED, dict(override="why"), "make pack"),
        (PUBLISHED | STOPPED | dict(outdated="the config of examples changed"), {}, "pack"),
    ],
)
def test_one_day(state, options, expected):
    assert steps([state], **options) == [expected]


@pytest.mark.parametrize(
    ("rows", "options", "expected"),
    [
        ([PUBLISHED | LATE, FROZEN], {}, ["make pack", "pack"]),
        ([PUBLISHED, PUBLISHED | LATE], {}, ["", "make pack"]),
        ([{}, STOPPED], {}, ["make pack", "make pack"]),
        ([{}, {}, {}], dict(named=[2]), ["make", "make pack", ""]),
        ([PUBLISHED | LATE, {}], dict(named=[2]), ["make pack", "make pack"]),
        ([{}, PUBLISHED], dict(named=[1]), ["make pack", ""]),
        ([{}, PUBLISHED], dict(named=[1], refresh=True), ["make pack", "pack"]),
        ([EXPIRED, PUBLISHED], dict(since=march(2), rebuild=True), ["", "make pack"]),
        (3 * [OLD_WINDOW], dict(since=march(2), rebuild=True), ["", "make pack", "make pack"]),
        ([OLD_WINDOW, {}], dict(named=[2], rebuild=True), ["", "make pack"]),
        ([OLD_WINDOW | LATE, PUBLISHED, {}], {}, ["", "", "make pack"]),
    ],
)
def test_days_together(rows, options, expected):
    assert steps(rows, **options) == expected


@pytest.mark.parametrize(
    ("rows", "options", "refusal"),
    [
        ([EXPIRED, PUBLISHED], dict(rebuild=True, override="why"), "add --from 2026-03-02"),
        ([OLD_WINDOW, {}], {}, "meaning of 2026-03-01; build them"),
        (3 * [OLD_WINDOW], dict(named=[2], rebuild=True), "2026-03-02 to 2026-03-03"),
        ([OLD_WINDOW, PUBLISHED, OLD_WINDOW], {}, "meaning of 2026-03-03;"),
        (2 * [OLD_KIND], dict(since=march(2), rebuild=True), "by a new name"),
    ],
)
def test_refusals(rows, options, refusal):
    assert refusal in steps(rows, **options)


def test_only_the_days_that_could_change_have_their_logs_read():
    states = states_of(FROZEN, FROZEN | dict(damaged_units="a: missing"), OLD_WINDOW, PUBLISHED)
    assert days_to_read(states, [march(5)], request_of(), CONFIG) == [march(2), *days(4, 5)]


def test_a_stopped_day_counts_if_it_is_asked_for_or_was_just_judged():
    states = states_of(FROZEN | STOPPED, PUBLISHED | STOPPED, PUBLISHED)

    def told(request, judged=()):
        return list(stopped_days(states, plan_build(states, request, CONFIG), request, judged))

    assert (told(request_of()), told(request_of([3]))) == ([march(2)], [])
    assert told(request_of([3]), [march(2)]) == [march(2)]


def test_upkeep():
    rows = [PUBLISHED | dict(sets=(name,)) for name in "abcd"]
    rows[2] |= dict(outdated="its history changed", damaged_record="counts/x: missing")
    states = states_of(*rows)
    assert plan_compaction(states, CONFIG) == [[march(1), march(2), march(4)]]
    assert plan_compaction(states_of(PUBLISHED, PUBLISHED), CONFIG) == []
    later = states | {march(n): DayState(march(n), **PUBLISHED | dict(sets=(n,))) for n in (32, 33)}
    assert len(plan_compaction(later, CONFIG)) == 2
    assert plan_compaction(later, CONFIG, running_month=False) == plan_compaction(states, CONFIG)
    assert (plan_forgetting(states, {"b", "z"}), [*plan_mending(states)]) == (
        [march(2)],
        [march(3)],
    )
    states[march(2)] = replace(states[march(2)], damaged_units="x: missing")
    assert plan_compaction(states, CONFIG) == []


def test_a_published_day_with_no_record_is_not_called_new():
    assert why_units_are_stale(DayState(march(1))) == "not built yet"
    assert why_units_are_stale(DayState(march(1), is_published=True)) == "its record is lost"
