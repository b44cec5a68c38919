"""The `serving` section: where live histories are kept. Nothing here changes an example."""

from ctxunits.schemas.config.base import Section
from ctxunits.schemas.config.sources import Name


class Serving(Section):
    """What the jobs that keep a server's history store up to date must know."""

    store: Name | None = None
    """A redis:// URL with no password, or a file. By default the embedded store of the lake."""
