"""The names of the derived features. A declared feature cannot take one."""

from ctxunits.schemas.features import Feature

HOUR_OF_DAY = Feature("local_hour", "context", "categorical")
WEEKDAY = Feature("local_weekday", "context", "categorical")
CLOCK = (HOUR_OF_DAY, WEEKDAY)
ACTIVITY = "user_activity"
ITEM_STATISTICS = "item_statistics"
HISTORY_COUNTS_PREFIX = "history_of_"
"""With a feature's name after it, it names a candidate's counts in the example's own history."""
