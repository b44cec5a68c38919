"""Which days' units reach a day's examples, and the stamp of them that its pointer keeps."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from datetime import date, timedelta
from math import ceil

from ctxunits.pipelines.features import counts_reach
from ctxunits.pipelines.lake.records import Records
from ctxunits.pipelines.planning import fingerprints
from ctxunits.pipelines.stages.days import timeline_reach
from ctxunits.schemas.config import Config
from ctxunits.schemas.config.base import DAY, HOUR


def history_start(config: Config, day: date) -> date:
    """Returns the first day whose units can reach this day's examples."""
    waits = max(config.units.max_span, config.matching.known_delay)
    reach = max(timeline_reach(config) + waits, counts_reach(config)) + HOUR
    return day - timedelta(min(ceil(reach / DAY), day.toordinal() - 400))


def provenance(
    config: Config, records: Records, days: Iterable[date]
) -> dict[date, dict[str, str]]:
    """Returns what the examples of these committed days would be made from now."""
    committed = sorted(records.committed)
    versions = [records.committed[day].version for day in committed]
    shape, features = fingerprints.shape(config), fingerprints.fingerprint(config.features)
    return {
        day: {
            "units": records.committed[day].version,
            "shape": shape,
            "features": features,
            "history": fingerprints.fingerprint(
                versions[
                    bisect_left(committed, history_start(config, day)) : bisect_right(
                        committed, day
                    )
                ]
            ),
        }
        for day in days
    }
