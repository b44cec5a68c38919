"""Training and evaluation on a lake's shards. It needs no data engine, and no pydantic."""

from ctxunits.model.training.evaluation import TrainedNetwork, evaluate, load_network
from ctxunits.model.training.splits import SplitRule
from ctxunits.model.training.trainer import train
from ctxunits.schemas.training import Training

__all__ = ["SplitRule", "TrainedNetwork", "Training", "evaluate", "load_network", "train"]
