"""The networks by name, with their sizes and options: ours, and any that can be imported."""

import pkgutil
import sys
from collections.abc import Callable, Mapping
from inspect import isabstract
from pathlib import Path
from typing import Any, NamedTuple

from ctxunits.model.networks import unicon, unidot
from ctxunits.model.networks.baselines import (
    base,
    hstu,
    hubmixer,
    hyformer,
    onetrans,
    rankmixer,
    sif,
    tmallgs,
)
from ctxunits.model.networks.network import Network, NetworkConfig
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
    "hyformer": Family(hyformer.HyFormer, hyformer.HyFormer.sizes),
    "hstu": Family(hstu.Hstu, hstu.Hstu.sizes),
    "hubmixer": Family(hubmixer.HubMixer, hubmixer.HubMixer.sizes),
    "sif": Family(sif.Sif, sif.Sif.sizes),
    "tmallgs": Family(tmallgs.TMallGs, tmallgs.TMallGs.sizes),
}


def network_config(model: str, size: str, options: Mapping[str, Any] | None = None) -> Any:
    """A size's config with some options changed. Given `asdict(config)`, it gives `config` back."""
    sizes = family_of(model).sizes
    if size not in sizes:
        raise ConfigError(f"{model} has no size {size!r}; choose from {', '.join(sizes)}")
    return with_options(sizes[size], options or {})


def build_network(model: str, config: Any, schema: FeatureSchema) -> Ranker:
    paths = [family_of(model).build(config, schema) for _ in range(config.paths.count)]
    if not hasattr(paths[0], "tasks"):
        raise ConfigError(f"{model} has no heads; call self.add_heads(...) in its __init__")
    return paths[0] if len(paths) == 1 else MutualPaths(paths[0], paths[1], config.paths)


def family_of(model: str) -> Family:
    """One of ours by its name, or the subclass of `Network` that `package.module:NAME` names."""
    if model in FAMILIES:
        return FAMILIES[model]
    if ":" not in model:
        raise ConfigError(
            f"no model is named {model!r}; choose from {', '.join(FAMILIES)}, or name your own "
            "as package.module:NAME"
        )
    network = _imported(model)
    if not (isinstance(network, type) and issubclass(network, Network)):
        raise ConfigError(f"model: {model} is not a subclass of {Network.__module__}.Network")
    if isabstract(network):
        raise ConfigError(f"model: {model} must define {min(network.__abstractmethods__)}")
    if not all(isinstance(config, NetworkConfig) for config in network.sizes.values()):
        raise ConfigError(f"model: each of {model}.sizes must be a NetworkConfig")
    return Family(network, network.sizes)


def _imported(model: str) -> Any:
    """Also looks in the working folder, last, which Python leaves out for an installed command."""
    sys.path.append(folder := str(Path.cwd()))
    try:
        return pkgutil.resolve_name(model)
    except ImportError as error:
        raise ConfigError(
            f"model: {model} cannot be imported ({error}); install its package, or put its "
            "folder on PYTHONPATH"
        ) from error
    except (AttributeError, ValueError) as error:
        raise ConfigError(f"model: {model} cannot be imported ({error})") from error
    finally:
        del sys.path[len(sys.path) - 1 - sys.path[::-1].index(folder)]
