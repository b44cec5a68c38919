"""The networks by name, with their sizes and options."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ctxunits.model.networks import unicon, unidot
from ctxunits.model.networks.baselines import base, onetrans, rankmixer
from ctxunits.model.networks.network import Network
from ctxunits.model.networks.options import with_options
from ctxunits.model.networks.paths import MutualPaths
from ctxunits.model.networks.ranker import Ranker
from ctxunits.schemas.errors import ConfigError
from ctxunits.schemas.features import FeatureSchema


class Family(NamedTuple):
    build: Callable[[Any, FeatureSchema], Network]
    sizes: Mapping[str, Any]


FAMILIES = {
    "unicon": Family(unicon.build_unicon, unicon.SIZES),
    "unidot": Family(unidot.UniDot, unidot.SIZES),
    "base": Family(base.Base, base.SIZES),
    "rankmixer": Family(rankmixer.RankMixer, rankmixer.SIZES),
    "onetrans": Family(onetrans.OneTrans, onetrans.SIZES),
}


def network_config(model: str, size: str, options: Mapping[str, Any] | None = None) -> Any:
    """A size's config with some options changed. Given `asdict(config)`, it gives `config` back."""
    if model not in FAMILIES:
        raise ConfigError(f"no model is named {model!r}; choose from {', '.join(FAMILIES)}")
    sizes = FAMILIES[model].sizes
    if size not in sizes:
        raise ConfigError(f"{model} has no size {size!r}; choose from {', '.join(sizes)}")
    return with_options(sizes[size], options or {})


def build_network(model: str, config: Any, schema: FeatureSchema) -> Ranker:
    paths = [FAMILIES[model].build(config, schema) for _ in range(config.paths.count)]
    return paths[0] if len(paths) == 1 else MutualPaths(paths[0], paths[1], config.paths)
