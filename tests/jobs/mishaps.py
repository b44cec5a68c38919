"""Runs one command on each of many lakes, in a process that meets a mishap at a chosen write.

    python -m tests.jobs.mishaps '[["kill", 3, "build", "a/pipeline.yaml"], ...]'

prints each exit status. The processes are forks of this one, which spares each the imports.
"""

import json
import os
import resource
import signal
import sys
from itertools import count

import ctxunits.jobs.build
import ctxunits.jobs.compact
import ctxunits.jobs.forget  # noqa: F401
from ctxunits.jobs.cli import lake, main
from ctxunits.jobs.steps import read_logs
from ctxunits.pipelines.quality import gate
from ctxunits.pipelines.quality.validator import Validator


def meet(mishap, write):
    """Every file is synced just before it takes its name, so that is where the mishap comes."""
    writes, fsync = count(1), os.fsync

    def hook(file):
        if next(writes) == write:
            if mishap == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        fsync(file)

    os.fsync = hook


def run(mishap, write, *arguments):
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    status = 99
    try:
        meet(mishap, write)
        sys.argv[1:], sys.stdout = arguments, sys.stderr
        main()
    except SystemExit as stop:
        status = stop.code
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(status)


if __name__ == "__main__":
    validator = Validator(in_worker=False)
    validator.validate("loaded before the forks", {"x": [1]}, [])
    for module in (gate, lake, read_logs):
        module.shared_validator = lambda: validator
    print(json.dumps([run(*case) for case in json.loads(sys.argv[1])]))
