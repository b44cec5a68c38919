import numpy as np
import pytest

from ctxunits.pipelines.features.activity import count_activity
from ctxunits.pipelines.stages.days import timeline_reach
from ctxunits.schemas.config.features import Activity
from tests.pipelines.features.drawn import (
    ACTIONS,
    MINUTE,
    START,
    as_timelines,
    config_with,
    draw_units,
    shown_rows,
)

ACTIVITY = Activity(windows=("3h", "10m", "1d"), domains=("orders", "unseen", "搜索"))


def slow_activity(unit, units):
    now = unit["time"]
    same_user = [u for u in units if u["user_id"] == unit["user_id"] and u["user_id"]]
    row = []
    for domain in (None, unit["domain"], *ACTIVITY.domains):
        for window in ACTIVITY.windows:
            inside = [
                u
                for u in same_user
                if now - window <= u["known"] < now and domain in (None, u["domain"])
            ]
            row.append(
                sum(r["time"] < now for u in inside if not u["event"] for r in shown_rows(u))
            )
            for action in ACTIONS:
                stamps = [r[f"action.{action}"] for u in inside for r in shown_rows(u)]
                row.append(sum(stamp is not None and stamp < now for stamp in stamps))
    gap = min((now - u["known"] for u in same_user if u["known"] < now), default=np.inf)
    return [*row, gap // 1000 if gap <= max(ACTIVITY.windows) else -1]


@pytest.mark.parametrize("seed", range(25))
def test_activity_matches_counting_each_unit_afresh(seed):
    units = draw_units(seed)
    counts = count_activity(as_timelines(units), ACTIONS, ACTIVITY)
    assert counts.tolist() == [slow_activity(unit, units) for unit in units]
    assert counts[:, :-1].any()


@pytest.mark.parametrize("seed", range(10))
def test_units_beyond_the_reach_change_no_unit_of_a_history(seed):
    config = config_with(
        {"derived": {"activity": {"windows": ["2h"]}}},
        history={"lookback": "3h"},
        units={"max_span": "1h"},
    )
    units, now = draw_units(seed, 150), START + 20 * 60 * MINUTE

    def of_history(kept):
        counts = count_activity(as_timelines(kept), ACTIONS, config.features.derived.activity)
        return counts[[unit["known"] >= now - config.history.lookback for unit in kept]].tolist()

    within = [unit for unit in units if unit["known"] >= now - timeline_reach(config)]
    assert of_history(within or units) == of_history(units)
