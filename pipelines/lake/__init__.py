"""Storage: the lake's files, the units table, the record of each day, and their one publisher."""
