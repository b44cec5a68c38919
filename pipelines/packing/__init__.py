"""From the units table to shard sets: those that stand alone, bases, and layers upon a base."""
