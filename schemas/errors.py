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


class MissingColumn(InputError):
    """A log lacks a column that the config maps. Unlike a torn file, it does not mend itself."""


class StoreError(CtxunitsError):
    """A disk or a store failed to answer, which says nothing of the file. Another try may work."""


class AccessDenied(StoreError, InputError):
    """A disk or a store answered that a file may not be read."""


class QualityError(CtxunitsError):
    """The quality gate stopped a day."""

    exit_code = 3


class DamagedFile(InputError):
    """A file of the lake is lost, or is not as it was written. `path` is relative to the lake."""

    def __init__(self, lake: str, path: str, cause: str) -> None:
        super().__init__(lake, path, " ".join(cause.split()))
        self.path, self.cause = self.args[1:]

    def __str__(self) -> str:
        return "{}/{}: {}".format(*self.args)
