"""From the states of the days to what a job does about them. These functions touch no file."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from datetime import date, timedelta

from ctxunits.pipelines.planning.fingerprints import is_of_source, needs_every_day
from ctxunits.pipelines.planning.provenance import history_start
from ctxunits.pipelines.planning.states import DayState, States
from ctxunits.pipelines.quality.baseline import lead_in
from ctxunits.pipelines.stages.days import day_of, describe_days
from ctxunits.schemas.config import Config

Reasons = dict[date, str]
"""Some days in order, each with why."""

NOT_BUILT = "not built yet"
NEW_BASELINE = "the days that the gate compares it with have changed"
_LOST = "the logs cannot give its units again; restore that file, or give the day up with"


@dataclass(frozen=True)
class BuildRequest:
    """What the caller of `build` asked for."""

    as_of: int
    days: frozenset[date] | None = None
    since: date | None = None
    """With no `days`: the first day to build."""
    override: str | None = None
    rebuild: bool = False
    refresh: bool = False
    same_meaning: bool = False
    allow_loss: bool = False


@dataclass(frozen=True)
class Plan:
    """What a build does, in the order of its steps."""

    asked: list[date]
    wanted: list[date]
    """The days that are to be published: those asked for, and earlier ones that already are."""
    needed: list[date]
    """Those, and the days that they need as history or for the gate to compare with."""
    refusal: str = ""
    """Why nothing may be done."""
    must_rebuild: Collection[date] = ()
    """The days that cannot keep their old meaning."""
    make: Reasons = field(default_factory=dict)
    """The days whose units are made from the logs."""
    judge: Reasons = field(default_factory=dict)
    """The days that go before the gate again as they are."""
    pack: Reasons = field(default_factory=dict)
    """The most that is packed. Units that come out the same are not published again."""
    blocked: Reasons = field(default_factory=dict)
    """The days that cannot be built, since their logs are unfinished or cannot be read."""
    lost: Reasons = field(default_factory=dict)
    """The days with lost or damaged units, or copies of tables, that cannot be made again."""


def choose_days(states: States, request: BuildRequest, config: Config) -> Plan:
    """Returns a plan that says only which days a request is about."""
    today = day_of(request.as_of, config.timezone)
    asked = request.days
    if asked is None:
        asked = frozenset(day for day in states if (request.since or day) <= day <= today)
    last = today if request.refresh or request.days is None else max(asked, default=today)
    # An earlier as-of time takes back only the days that were asked for.
    wanted = asked | {
        day
        for day, state in states.items()
        if state.is_published and day <= last and state.published_as_of <= request.as_of
    }
    known, needed = list(states), set(wanted)
    for day in wanted:
        first = history_start(config, day)
        # A link holds until the next, however old it is.
        first = date.min if config.has_links else min([first, *lead_in(first, config.quality)])
        needed.update(known[bisect_left(known, first) : bisect_left(known, day)])
    return Plan(sorted(asked), sorted(wanted), sorted(needed))


def plan_build(states: States, request: BuildRequest, config: Config) -> Plan:
    """Returns what a build does. `states` has every day that the request names."""
    plan = choose_days(states, request, config)
    asked, follows_change = set(plan.asked), False
    for state in (states[day] for day in plan.needed):
        day, is_asked = state.day, state.day in asked
        why = _why_forced(state, request) if is_asked else ""
        why = why or why_units_are_stale(state, follows_change)
        if not why and plan.make and config.has_links and not state.is_frozen:
            why = "the links of an earlier day may change"
        if (obstacle := state.waiting or state.unreadable) and (why or not state.is_frozen):
            plan.blocked[day] = obstacle
        elif state.lost_copy and not (is_asked and request.allow_loss):
            if why or state.damaged_units or not state.is_frozen:
                plan.lost[day] = state.lost_copy
        elif why:
            plan.make[day] = why
        elif state.damaged_units:
            plan.lost[day] = state.damaged_units
        elif state.has_new_baseline and may_be_judged_again(state):
            plan.judge[day] = NEW_BASELINE
        follows_change |= day in plan.make or day in plan.judge
    forced = asked if request.rebuild else ()
    plan.pack.update(plan_packing(states, plan.wanted, config, forced, changing=plan.make))
    old = _days_to_rebuild(states, forced)
    refusal = "" if set(old) <= set(forced) else _refuse_meaning(states, old, config)
    if request.rebuild and not request.allow_loss:
        refusal = refusal or _refuse_losing_days(states[day] for day in plan.asked)
    if config.has_links:
        refusal = refusal or _refuse_lost_links(states, plan)
    return replace(plan, refusal=refusal, must_rebuild=old)


def why_units_are_stale(state: DayState, follows_change: bool = False) -> str:
    """Returns why the day's units must be made, or nothing.

    A stopped day has kept no units, so it is made whenever its verdict might change: also if it
    `follows_change`, an earlier day that is about to be judged.
    """
    if not state.is_built:
        return state.damaged_record or ("its record is lost" if state.is_published else NOT_BUILT)
    if (damage := state.damaged_units or state.damaged_extras) and state.can_be_built_again:
        return damage
    if state.is_frozen:
        return ""
    may_pass_now = state.stopped and (follows_change or state.has_new_baseline)
    return state.changed or (NEW_BASELINE if may_pass_now else "")


def may_be_judged_again(state: DayState) -> bool:
    """Whether a new baseline could stop a day that has passed. A frozen day stays as published."""
    is_settled = state.is_frozen and (state.is_published or not state.can_be_built_again)
    return state.is_committed and not state.stopped and not is_settled


def plan_packing(
    states: States,
    wanted: Iterable[date],
    config: Config,
    forced: Collection[date] = (),
    changing: Collection[date] = (),
) -> Reasons:
    """Returns those of these days that must be packed, or may have to be if others change."""
    reasons, changing = Reasons(), sorted(changing)
    for state in (states[day] for day in wanted if day in states):
        day = state.day
        earlier = _within_reach(day, changing, config)
        if day in changing:
            reasons[day] = "its units may change"
        elif not state.targets:
            continue
        elif not state.is_published:
            reasons[day] = "" if state.stopped else "not published yet"
        elif state.outdated:
            reasons[day] = state.outdated
        elif state.has_new_features and not (state.is_frozen or state.stopped):
            reasons[day] = "the features changed"
        elif day in forced and not state.stopped:
            reasons[day] = "asked to rebuild"
        elif earlier:
            reasons[day] = f"its history may change with {describe_days(earlier)}"
    return {day: why for day, why in reasons.items() if why}


def stopped_days(
    states: States, plan: Plan, request: BuildRequest, judged: Collection[date]
) -> Reasons:
    """Returns the days that a build answers for and does not publish, each with the cause.

    A day that was not asked for counts only in the build that stops it, unless its units are lost.
    One with no request is at fault only if it was named, or if no day has any. One that waits for
    its logs is at fault only if it was named.
    """
    asked, wanted = set(plan.asked), set(plan.wanted)
    told = [states[day] for day in plan.wanted if day in asked or day in judged]
    needs_requests = request.days is not None or not any(states[day].targets for day in wanted)
    stopped = {day: f"{why}; {_LOST} --day {day} --allow-loss" for day, why in plan.lost.items()}
    for state in told:
        if state.day in plan.blocked:
            if request.days is not None or not state.waiting:
                stopped[state.day] = plan.blocked[state.day]
        elif state.stopped and (state.day in judged or not state.is_kept):
            stopped[state.day] = state.stopped
        elif needs_requests and state.is_built and not state.targets and not request.allow_loss:
            stopped[state.day] = state.why_empty
    return dict(sorted(stopped.items()))


def waiting_days(states: States, plan: Plan) -> Reasons:
    """Returns the days that were asked for and wait for their logs, each with what it lacks."""
    return {d: states[d].waiting for d in plan.asked if d in plan.blocked and states[d].waiting}


def days_to_read(
    states: States, named: Collection[date], request: BuildRequest, config: Config
) -> list[date]:
    """Returns the days whose logs a build looks at. Files may be `named` for further days."""
    states = dict(sorted(({day: DayState(day) for day in named} | states).items()))
    plan = choose_days(states, request, config)
    forced = plan.asked if request.rebuild or request.allow_loss else ()
    return [day for day in plan.needed if day in forced or states[day].needs_logs]


def days_reached(days: Iterable[date], by: Collection[date], config: Config) -> list[date]:
    """Returns those of some days whose examples the units of others can reach."""
    return [day for day in days if day in by or _within_reach(day, sorted(by), config)]


def plan_mending(states: States) -> Reasons:
    """Returns the days whose record and counts every job first makes again from their units."""
    return {
        d: s.damaged_record for d, s in states.items() if s.damaged_record and not s.damaged_units
    }


def plan_compaction(states: States, config: Config, running_month: bool = True) -> list[list[date]]:
    """Returns the days of each month that is split among sets, but for those that would change."""
    unsound = [
        day
        for day, s in states.items()
        if s.damaged_units or any(map(needs_every_day, s.old_meaning))
    ]
    affected = plan_packing(states, states, config, changing=unsound)
    months: dict[date, list[DayState]] = defaultdict(list)
    for day, state in states.items():
        if state.sets and state.targets and day not in affected and not state.has_new_features:
            months[day.replace(day=1)].append(state)
    published = sorted({day.replace(day=1) for day, state in states.items() if state.sets})
    if not running_month and len(published) > 1:
        months.pop(published[-1], None)
    split = (month for month in months.values() if len({s for one in month for s in one.sets}) > 1)
    return [[state.day for state in month] for month in split]


def plan_forgetting(states: States, tainted: Collection[str]) -> list[date]:
    """Returns the days to pack again, so that no day needs a set that held or counted the users."""
    return [
        day for day, s in states.items() if s.targets and any(name in tainted for name in s.sets)
    ]


def refuse_other_shape(states: States, config: Config) -> str:
    """Returns why the lake's days cannot be packed under this config, or nothing."""
    days = [day for day, state in states.items() if any(map(needs_every_day, state.old_meaning))]
    return _refuse_meaning(states, days, config) if days else ""


def _within_reach(day: date, others: list[date], config: Config) -> list[date]:
    """Those of some sorted days whose units can be in a later day's histories."""
    return others[bisect_left(others, history_start(config, day)) : bisect_left(others, day)]


def _days_to_rebuild(states: States, rebuilt: Collection[date]) -> list[date]:
    """Returns the days that cannot keep their old meaning.

    A change stands from the first day that is built under it, and earlier days keep theirs. Only a
    change that the table or the shards cannot hold both ways needs every day.
    """
    tried = (day for day, state in states.items() if state.was_tried_as_configured)
    starts = max(max(tried, default=date.min) + timedelta(1), min(rebuilt, default=date.min))
    return [
        day
        for day, state in states.items()
        if any(day >= starts or needs_every_day(key) for key in state.old_meaning)
    ]


def _refuse_meaning(states: States, days: list[date], config: Config) -> str:
    old = {day: states[day].old_meaning for day in days}
    every = sorted({key for keys in old.values() for key in keys if needs_every_day(key)})
    keys = every or sorted({key for day in days for key in old[day]})
    advice = "build those days together with --rebuild, or choose another output"
    if not every:
        advice = (
            "build them with --rebuild, or start the change on a date with --rebuild --from DAY"
        )
    elif all(key.count(".") == 1 and key.startswith("features.") for key in every):
        advice = "build those days together with --rebuild, or declare the feature by a new name"
    if all(map(is_of_source, keys)):
        advice += "; if only the layout of the logs changed, say so with --same-meaning"
    change = f"{', '.join(keys)}: this changes the meaning of {describe_days(days)}"
    return f"{config.file}: {change}; {advice}"


def _refuse_lost_links(states: States, plan: Plan) -> str:
    """Returns why later days cannot be built: a device's rows could go to the wrong user."""
    last = max(plan.make, default=date.min)
    for day, state in states.items():
        if (
            state.damaged_links
            and day < last
            and not (state.can_be_built_again or day in plan.make)
        ):
            remedy = "--rebuild --allow-loss" if state.old_meaning else "--allow-loss"
            return (
                f"{state.damaged_links}; later days need those links, and the logs cannot give "
                f"them again; restore that file, or give the day up with --day {day} {remedy}"
            )
    return ""


def _why_forced(state: DayState, request: BuildRequest) -> str:
    if request.rebuild:
        return "asked to rebuild"
    # A frozen day whose logs or copies of tables are gone is given up only by name.
    is_gone = state.expired or state.lost_copy
    is_given_up = is_gone and request.days is not None and not state.old_meaning
    is_held_back = (state.stopped or state.lost_copy) and not state.is_frozen
    if request.allow_loss and (is_given_up or is_held_back or state.damaged_units):
        return "asked to allow a loss, so it may shrink or be withdrawn"
    is_mendable = state.stopped and not state.expired
    return "asked to override the gate" if request.override and is_mendable else ""


def _refuse_losing_days(rebuilt: Iterable[DayState]) -> str:
    lost = [state for state in rebuilt if state.expired]
    if not lost:
        return ""
    return (
        f"--rebuild: logs of {describe_days(state.day for state in lost)} are gone "
        f"({lost[0].expired}); add --from {lost[-1].day + timedelta(1)} to keep those days as they "
        "are, or --allow-loss to build them from what is left"
    )
