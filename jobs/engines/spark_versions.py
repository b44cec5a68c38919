"""Which versions of Spark the engine runs on. It imports nothing that an old PySpark lacks."""

import re

from ctxunits.schemas.errors import ConfigError

OLDEST = (3, 5)


def supported_release(version: str) -> tuple[int, ...]:
    """Returns the major and minor number of a version such as `3.5.1-amzn-0`, or refuses it."""
    release = tuple(map(int, re.findall(r"\d+", version)[:2]))
    if release < OLDEST:
        oldest = ".".join(map(str, OLDEST))
        raise ConfigError(f"--engine spark needs Spark {oldest} or later, and this is {version}")
    return release
