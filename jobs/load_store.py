"""`load-store`: brings the history store of a server up to date with the lake."""

import os
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from ctxunits.pipelines.history_store.key_values import default_store, open_store
from ctxunits.schemas.config import Config

if TYPE_CHECKING:
    from ctxunits.pipelines.history_store.loading import Loaded

STORE_VARIABLE = "CTXUNITS_STORE"


def named_store(lake: str, config: Config | None, store: str | None = None) -> str:
    """Returns the store that is given, else the environment's, the config's or the lake's own."""
    configured = config and config.serving.store
    return store or os.environ.get(STORE_VARIABLE) or configured or default_store(lake)


def load_store(config: Config, store: str | None = None) -> "Loaded":
    """Loads the days that have changed into a store, which is made if need be."""
    from ctxunits.pipelines.history_store.loading import load

    with closing(open_store(named_store(config.output, config, store))) as opened:
        return load(opened, config.output, config)


def load_stores(config: Config, store: str | None = None) -> "list[Loaded]":
    """Loads each store that is named anywhere, and the lake's own if a server has made it."""
    embedded = default_store(config.output)
    named = [embedded if Path(embedded).exists() else None]
    named += store, os.environ.get(STORE_VARIABLE), config.serving.store
    return [load_store(config, address) for address in dict.fromkeys(filter(None, named))]
