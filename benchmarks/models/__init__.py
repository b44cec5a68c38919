"""How well the models rank: on two public logs, and on simulated ones whose truth is known."""
