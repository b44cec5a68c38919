"""A made-up request that loads, or on a new install compiles, the kernels that real ones need."""

import polars as pl

from ctxunits.pipelines.online.encoder import Encoded, Encoder, Target
from ctxunits.pipelines.online.request_reader import Candidates
from ctxunits.pipelines.online.user_timeline import Timeline
from ctxunits.schemas.config.sources import DEFAULT_DOMAIN

_NOBODY = " warm-up"
"""No logged id begins with a space."""


def warm_up(encoder: Encoder, time: int) -> Encoded:
    """Encodes two candidates at this time, after rows of each source of behaviour."""
    config = encoder.config
    rows = pl.DataFrame({"item_id": ["1", "2"], "time": time}, schema_overrides={"time": pl.Int64})
    logged = rows.with_columns(
        pl.col("time") - config.matching.known_delay - 1,
        user_id=pl.lit(_NOBODY),
        request_id=pl.lit(_NOBODY),
    )
    acted = logged.with_columns(action=pl.lit(config.action_names[0]))
    recent = dict.fromkeys(config.sources_of("exposures"), logged)
    recent |= dict.fromkeys(config.sources_of("actions", "events"), acted)
    target = Target(Candidates(None, _NOBODY, DEFAULT_DOMAIN, time, rows), recent, [], [])
    return encoder.gather(target, Timeline(config, _NOBODY))
