"""Errors that a user can act on. The command line prints one line and exits with the code."""


class CtxunitsError(Exception):
    """The base of every error whose message is meant for the user."""

    exit_code = 1


class ConfigError(CtxunitsError):
    """A config or option is wrong. The message names the file and key."""

    exit_code = 2


class InputError(CtxunitsError):
    """A log, shard, checkpoint or request is unusable. The message names the file and cause."""

    exit_code = 2


class QualityError(CtxunitsError):
    """The quality gate stopped a day."""

    exit_code = 3
