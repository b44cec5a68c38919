"""How to train: the `training` section of a config, as a dataclass that needs no pydantic."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from ctxunits.schemas.errors import ConfigError

Kernels = Literal["auto", "triton", "torch"]


class OptionError(ConfigError, ValueError):
    """A training option is wrong. As a ValueError, it gets the file's name when a config loads."""


@dataclass(frozen=True)
class Training:
    """Which model to train, and how."""

    __pydantic_config__: ClassVar[Any] = {"extra": "forbid", "use_attribute_docstrings": True}

    model: str = "unicon"
    size: str = "tiny"
    options: dict[str, Any] = field(default_factory=dict)
    """Changes to the model's own settings at that size."""
    seed: int = 0

    epochs: int | None = None
    """The most passes over the training part. By default 4, or up to 16 if they are short."""
    max_steps: int | None = None
    """The most optimiser steps."""
    patience: int = 2
    """Training stops after this many validations in a row without a better log loss."""
    validate_every: int | None = None
    """Steps between validations, besides the one that ends each epoch."""
    max_tokens: int | None = None
    """Tokens in one batch of one rank. The default depends on the device and the data."""
    max_units: int | None = None
    """A shorter history than the shards hold."""
    accumulate: int | None = None
    """Batches of each rank in one step. By default 1, or up to 4 for a small model on a CPU."""
    together: int | None = None
    """Requests of one user that stay side by side. By default 1, or up to 4 in long histories."""

    optimizer: Literal["adamw", "muon"] = "muon"
    """What updates the dense matrices. Other dense weights always use AdamW."""
    learning_rate: float = 4e-3
    weight_decay: float = 0.01
    max_gradient_norm: float = 1.0
    warmup_steps: int = 50
    ema: float = 0.999
    """The decay of the average of dense weights that is validated and served; 0 for none."""
    embedding_learning_rate: float = 0.05
    """Adagrad's, for the id tables."""
    embedding_epsilon: float = 5e-3
    """Added to Adagrad's divisor. An id whose gradients stay below it moves only a little."""
    embedding_scale: float = 0.01
    """The standard deviation of the id tables' first values, but for the rows of common ids."""
    reset_embeddings: bool = False
    """Whether each later epoch starts the id tables afresh, and warms up again."""

    device: str = "auto"
    """`auto` takes CUDA where there is one."""
    kernels: Kernels = "auto"
    compile: bool | None = None
    """Whether the network's repeated regions are compiled. By default they are on CUDA."""
    recompute: bool = False
    """Activation checkpointing: the regions run again in the backward pass, to save memory."""
    shard_embeddings: bool = False
    """Whether each rank holds a slice of each id table, instead of a copy."""
    checkpoint_every: int = 2_000
    """Steps between checkpoints, besides the one at each validation."""
    log_every: int = 100

    @property
    def actions(self) -> tuple[str | None, ...]:
        """The actions whose labels the model needs. None stands for the config's first."""
        heads = self.options.get("heads")
        chosen = heads if isinstance(heads, dict) else {}
        predicted = _names(chosen.get("actions")) or _names(chosen.get("action"))
        named = tuple(dict.fromkeys(predicted + _names(chosen.get("given"))))
        return named if predicted else (None, *named)

    def __post_init__(self) -> None:
        for name in _POSITIVE:
            if (value := getattr(self, name)) is not None and not value > 0:
                raise OptionError(f"{name}: must be above 0, not {value}")
        for name in _NOT_NEGATIVE:
            if (value := getattr(self, name)) is not None and not value >= 0:
                raise OptionError(f"{name}: must be 0 or more, not {value}")
        if not 0 <= self.ema < 1:
            raise OptionError(f"ema: must be 0 or more and below 1, not {self.ema}")
        if self.optimizer not in ("adamw", "muon"):
            raise OptionError(f"optimizer: must be adamw or muon, not {self.optimizer}")


def _names(option: object) -> list[str]:
    """The names in an option that is one, a list of them or a mapping to them.

    Anything else is the network's to refuse.
    """
    values = list(option.values()) if isinstance(option, dict) else option
    listed = values if isinstance(values, list | tuple) else [values]
    return [name for name in listed if isinstance(name, str)]


_POSITIVE = (
    "epochs", "max_steps", "patience", "validate_every", "max_tokens", "accumulate", "together",
    "learning_rate", "max_gradient_norm", "embedding_epsilon", "checkpoint_every", "log_every",
)  # fmt: skip
_NOT_NEGATIVE = (
    "seed", "max_units", "weight_decay", "warmup_steps", "embedding_learning_rate",
    "embedding_scale",
)  # fmt: skip
