"""The `lake` section: how long days stay open to change, and how long old files stay."""

from ctxunits.schemas.config.base import DAY, Duration, Section


class Upkeep(Section):
    """The ages at which days and files stop changing or go."""

    freeze_after: Duration = 30 * DAY
    """A day this much older than the newest day of the logs is rebuilt only with `--rebuild`."""
    retention: Duration = 7 * DAY
    """`clean` removes a file once nothing has named it for this long. Outlast your longest run."""
