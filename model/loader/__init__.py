"""Streams published shards into training."""

from ctxunits.model.loader.layouts import PaddedBatch, to_jagged, to_padded
from ctxunits.model.loader.shard_loader import ShardLoader

__all__ = ["PaddedBatch", "ShardLoader", "to_jagged", "to_padded"]
