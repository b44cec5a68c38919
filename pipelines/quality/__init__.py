"""The quality gate and its reports.

`metrics` counts in the pass that builds units, `day` sums a day's counts, `checks` turns them into
rates and drift, and `gate` has Great Expectations judge those. `report` draws the result.
"""
