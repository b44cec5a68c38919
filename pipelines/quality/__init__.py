"""The quality gate and its reports.

`metrics` counts in the pass that builds units, `day` sums a day's counts, `baseline` chooses the
days to compare it with, `checks` reads the values (with `volumes`, `rates` and `freshness`), and
`gate` has Great Expectations judge those. `results` lists them, and `report` draws them.
"""
