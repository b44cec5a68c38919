"""From shards to scores: the loader, kernels, networks, trainer and export."""
