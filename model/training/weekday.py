"""Keeps a network from learning the weekday until one has come twice.

In a week or less, a weekday only names a day. A network then uses it to explain whatever drifts,
such as the counts of a young lake, and is lost on the next day: after five days of simulated logs,
RankMixer predicted 22% too many clicks with the weekday, and 5% without.
"""

from datetime import date

from torch import nn

from ctxunits.model.networks.embeddings import FieldEmbeddings
from ctxunits.model.training.lineage import Learned, Lineage
from ctxunits.schemas.derived import WEEKDAY

WEEK = 7


def resting_tables(network: nn.Module, lineage: Lineage) -> set[nn.Module]:
    """Returns the network's tables of weekdays if they are to stay at zero, and otherwise none."""
    if any(map(_repeats_a_weekday, lineage.values())):
        return set()
    return {
        encoder.get_submodule("table")
        for fields in network.modules()
        if isinstance(fields, FieldEmbeddings)
        for feature, encoder in zip(fields.features, fields.encoders.values(), strict=True)
        if feature == WEEKDAY
    }


def _repeats_a_weekday(learned: Learned) -> bool:
    if not (learned.first_day and learned.last_day):
        # A checkpoint of format 1 keeps no first day, and an untrained action has no last one.
        return bool(learned.last_day)
    first, last = map(date.fromisoformat, (learned.first_day, learned.last_day))
    return (last - first).days >= WEEK
