"""A reader's fields sorted into groups, and examples sorted into those that have the same context.

Shapes are as in `networks.sequences`.
"""

from typing import NamedTuple

from torch import Tensor

from ctxunits.model.networks.layout import Requests, follows_its_request, requests_of
from ctxunits.model.networks.sequences import Inputs, SequenceReader
from ctxunits.schemas.batch import Batch

OBSERVED = 3
"""An event's last fields are its feedback, its position and its age."""


class FieldGroups(NamedTuple):
    """The number of fields in each group. Only the user's may be 0."""

    item: int
    context: int
    user: int
    cross: int
    """A candidate's last fields, which history lacks. With none, its item fields stand in."""

    @classmethod
    def of(cls, reader: SequenceReader) -> "FieldGroups":
        groups = reader.embeddings
        parts = groups.item, groups.context, groups.user, groups.candidate
        item, context, user, cross = (len(part.features) for part in parts)
        return cls(item, context, user, cross or item)


class Contexts(NamedTuple):
    """R runs of examples that have the same events and the same request fields."""

    requests: Requests
    fields: Tensor  # [F, R, e]
    segments: Tensor  # [R]: each one's events, among the sequences


def shared_contexts(inputs: Inputs, batch: Batch[Tensor]) -> Contexts:
    """Joins the parts of a request, but not its pages if their fields differ, as a clock may."""
    is_same = (inputs.request == inputs.request.roll(1, 1)).all(2).all(0)
    requests = requests_of(batch, follows_its_request(batch.request_keys) & is_same)
    segments = inputs.sequences.segments[0][requests.offsets[:-1]]
    return Contexts(requests, inputs.request.index_select(1, requests.leaders), segments)
