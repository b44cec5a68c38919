"""The shuffles that settle whose each row is, on any engine."""

from collections.abc import Iterable
from functools import partial
from typing import cast

import numpy as np

from ctxunits.jobs.engines.base import Dataset
from ctxunits.pipelines.planning.file_facts import FileFacts
from ctxunits.pipelines.stages.adoption import follow_pieces, lend_pieces
from ctxunits.pipelines.stages.grouping import Ints
from ctxunits.pipelines.stages.links import AssignOwners
from ctxunits.pipelines.stages.logins import foreign_requests, may_have_logins
from ctxunits.pipelines.stages.users import rate_pieces, resolve_pieces
from ctxunits.schemas.config import Config

_MOST_FOREIGN = 2**23
"""The most keys of requests that pass through the driver. Past it, all rows are shuffled."""


def shuffle_to_users(
    rows: Dataset,
    config: Config,
    files: Iterable[FileFacts],
    buckets: int,
    forgotten: frozenset[int],
    owners: AssignOwners | None = None,
) -> Dataset:
    """Runs the shuffles that come before the one by user. Most logs need none.

    `owners` settles whose a device's rows are. By default it knows only the links in these rows.
    """
    if not config.has_links:
        return _shuffle_by_request(rows, config, files, buckets, forgotten)
    rows = rows.regroup("user", buckets, owners or AssignOwners(config, forgotten=forgotten))
    rows = _shuffle_by_request(rows, config, files, buckets, forgotten)
    rows = rows.regroup("user", buckets, partial(lend_pieces, config=config, forgotten=forgotten))
    if not config.sources_of("actions"):
        return rows
    return rows.regroup("user", buckets, partial(follow_pieces, config=config))


def _shuffle_by_request(
    rows: Dataset,
    config: Config,
    files: Iterable[FileFacts],
    buckets: int,
    forgotten: frozenset[int],
) -> Dataset:
    lacking = {(config.sources[f.source].role, name) for f in files for name in f.lacking}
    has_actions, assign = (
        bool(config.sources_of("actions")),
        partial(resolve_pieces, config=config, forgotten=forgotten),
    )
    if has_actions and {("exposures", "request_id"), ("exposures", "user_id")} <= lacking:
        rows = rows.regroup("user", buckets, partial(rate_pieces, config=config))
    if config.sources_of("requests") or (
        (has_actions or forgotten) and lacking & {("exposures", "user_id"), ("actions", "user_id")}
    ):
        return rows.regroup("request", buckets, assign)
    if not may_have_logins(config):
        return rows
    # Few actions lack a request of their own user, so only their requests are shuffled.
    task = partial(foreign_requests, config, _MOST_FOREIGN // buckets)
    found = rows.heads().reduce(buckets, task)
    if any(keys is None for keys in found):
        return rows.regroup("request", buckets, assign)
    requests = np.unique(np.concatenate([np.empty(0, np.int64), *cast(list[Ints], found)]))
    return rows.regroup("request", buckets, assign, requests) if len(requests) else rows
