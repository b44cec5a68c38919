"""When a run validates and stops, and how much of it is left."""

import math
from collections.abc import Mapping

from ctxunits.model.loader.plan import Totals
from ctxunits.model.training.checkpoints import Run

USUAL_EPOCHS, _MOST_EPOCHS = 4, 16
_ENOUGH_STEPS = 200
"""New weights get more epochs until then. Four over 4,000 lists ended within the warm-up."""
_SCORING_COST = 1 / 4
"""Scoring a token takes about this share of the time of training on it."""


def is_due_to_validate(run: Run) -> bool:
    """Whether the step just taken is to be validated, apart from the end of an epoch."""
    every = run.training.validate_every
    return _is_out_of_steps(run) or bool(every and run.progress.step % every == 0)


def is_validated(run: Run) -> bool:
    return any(entry["step"] == run.progress.step for entry in run.progress.validations)


def is_done(run: Run) -> bool:
    """Whether to stop. A run stops only at a validation, so it always has a best checkpoint."""
    progress = run.progress
    return is_validated(run) and (
        progress.epoch >= _most_epochs(run, progress.step / max(progress.epoch, 1))
        or progress.validations_since_best >= run.training.patience
        or _is_out_of_steps(run)
    )


def steps_left(
    run: Run, per_epoch: int, share_of_epoch: float, parts: Mapping[str, Totals]
) -> float:
    """Estimates the work left if the run does not stop early. Scoring counts as steps too."""
    training, progress = run.training, run.progress
    steps = (_most_epochs(run, per_epoch) - progress.epoch - share_of_epoch) * per_epoch
    steps = max(min(steps, (training.max_steps or math.inf) - progress.step), 0)
    validations = 1 + steps // per_epoch + steps // (training.validate_every or math.inf)
    scored = validations * parts["valid"].tokens + parts["test"].tokens
    return steps + _SCORING_COST * per_epoch * scored / parts["train"].tokens


def _most_epochs(run: Run, steps_in_each: float) -> int:
    if run.training.epochs or run.asked["start_from"]:
        return run.training.epochs or USUAL_EPOCHS
    enough = math.ceil(_ENOUGH_STEPS / max(steps_in_each, 1))
    return min(max(enough, USUAL_EPOCHS), _MOST_EPOCHS)


def _is_out_of_steps(run: Run) -> bool:
    return run.training.max_steps is not None and run.progress.step >= run.training.max_steps
