"""Tries drafts on a sample with `check`'s own code, and keeps the one that joins best."""

from collections.abc import Callable
from typing import NamedTuple

from ctxunits.jobs.check import Findings, check
from ctxunits.jobs.check.findings import SUSPICIOUS_AUC
from ctxunits.jobs.init.draft import UNKNOWN, Choice, Draft, DraftSource
from ctxunits.jobs.init.hints import FEW
from ctxunits.jobs.init.roles import assign_roles, likely_starts
from ctxunits.jobs.init.sampling import Log
from ctxunits.jobs.init.streams import streams_of
from ctxunits.schemas.config import Config
from ctxunits.schemas.errors import CtxunitsError
from ctxunits.schemas.tables import KEPT, READ

_MOST_READ = 200_000
_SAMPLE_ROWS = 50_000


class Merit(NamedTuple):
    """How sound a draft proved. Shares are rounded, so that a likelier draft wins a near tie."""

    is_complete: bool = False
    fewer_mistakes: int = -100
    kept: float = 0
    joined: float = 0


_SOUND = Merit(True, 0, 1, 1)


def best_draft(logs: list[Log], config_of: Callable[[Draft], Config]) -> Draft:
    streams = streams_of(logs)
    tried: list[tuple[Merit, Draft]] = []
    for start in likely_starts(streams):
        parts = assign_roles(streams, start)
        if tried and start not in parts:
            continue  # The other logs show that these rows are no exposures.
        draft = Draft(parts, logs)
        tried.append((merit := _try(draft, config_of), draft))
        if merit >= _SOUND:
            break
    return max(tried, key=lambda one: one[0])[1]


def try_config(config: Config) -> Findings:
    return check(config, _SAMPLE_ROWS, _MOST_READ)


def has_labels(found: Findings) -> bool:
    """Whether some shown item got the main action, or the sample is too partial to tell."""
    main = found.config.action_names[0]
    return found.positives[main] > 0 or (_is_partial(found) and found.unit is not None)


def _is_partial(found: Findings) -> bool:
    return any(source.cut_short for source in found.sources.values())


def _try(draft: Draft, config_of: Callable[[Draft], Config]) -> Merit:
    """Runs `check` on the files that were sampled, and notes in the draft what it finds."""
    if draft.missing:
        return Merit(fewer_mistakes=-100 - len(draft.missing))
    if len(draft.sources[0].part.keys.view) < FEW:
        return _SOUND
    try:
        found = try_config(_of_sampled_files(config_of(draft), draft))
    except CtxunitsError as error:
        draft.missing.append(f"its trial stopped at {error}")
        return Merit()
    _learn(draft, found)
    first = found.ledger[draft.sources[0].name]
    main = found.config.action_names[0]
    joining = (one for one in found.config.sources.items() if not one[1].unmatched_domain)
    names = {name for name, source in joining if source.action == main}
    rates = [rate for name, rate in found.join_rates.items() if name in names]
    return Merit(
        not draft.missing,
        -len(found.mistakes),
        round(first.get(KEPT, 0) / first.get(READ, 1) * 5) / 5,
        1 if _is_partial(found) else round(max(rates, default=1) * 3) / 3,
    )


def _of_sampled_files(config: Config, draft: Draft) -> Config:
    sources = dict(config.sources)
    for drafted in (one for one in draft.sources if not sources[one.name].is_table):
        paths = tuple(dict.fromkeys(file.path for file in drafted.log.origins))
        changes = {"path": paths, "complete": drafted.role == "actions"}
        sources[drafted.name] = sources[drafted.name].model_copy(update=changes)
    return config.model_copy(update={"sources": sources})


def _count_logins(source: DraftSource, found: Findings) -> None:
    """Restates how well actions join by user. Only a build's own rules follow a device's login."""
    link, rate = source.part.link, found.join_rates.get(source.name)
    if link and link.by == "user_id" and rate is not None:
        evidence = f"{rate:.0%} follow an exposure of their item and user, or the user's device"
        source.columns[link.by] = source.columns[link.by]._replace(evidence=evidence)


def _learn(draft: Draft, found: Findings) -> None:
    for (name, label), auc in found.aucs.items():
        if auc >= SUSPICIOUS_AUC:
            for source in draft.sources:
                for feature in (one for one in source.features if one.name == name):
                    evidence = f"it alone predicts {label} with AUC {auc:.2f}"
                    feature.withhold(evidence, as_outcome=source.role == "exposures")
    draft.remarks += [f"{action}: {found.heads[action].basis}." for action in found.config.actions]
    if not _is_partial(found):
        draft.remarks += [
            f"{name}: {rate:.0%} found an exposure." for name, rate in found.join_rates.items()
        ]
        for source in draft.sources if found.config.has_links else ():
            _count_logins(source, found)
    draft.remarks += [f"Warning: {mistake}" for mistake in found.mistakes]
    if not has_labels(found):
        main, first = found.config.action_names[0], draft.sources[0]
        spoilt = [mistake for mistake in found.mistakes if "would join" in mistake]
        cause = spoilt[0] if spoilt else f"no shown item of the sample got {main}"
        first.open_keys["labels"] = Choice({main: UNKNOWN}, f"or mend the actions: {cause}")
        draft.missing.append(f"a label: {cause}")
