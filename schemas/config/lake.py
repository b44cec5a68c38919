"""The `lake` section: how long days stay open to change, and how their shards are kept."""

from ctxunits.schemas.config.base import DAY, Duration, Section


class Upkeep(Section):
    """When days stop changing, when files go, and which kind of shard sets a build writes."""

    freeze_after: Duration = 30 * DAY
    """A day this much older than the newest day of the logs is rebuilt only with `--rebuild`."""
    retention: Duration = 7 * DAY
    """`clean` removes a file once nothing has named it for this long. Outlast your longest run."""
    standalone: bool = False
    """Every build writes blocks that hold their own histories, in place of a layer for each day."""
