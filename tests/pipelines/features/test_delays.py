import polars as pl
from hypothesis import given, settings
from hypothesis import strategies as st

from ctxunits.pipelines.features.delays import next_action_delays

ROWS = st.lists(
    st.tuples(st.integers(0, 2), st.integers(0, 20).map(lambda t: 500 * t)), max_size=15
)


@settings(derandomize=True, deadline=None, max_examples=80)
@given(shown=ROWS, actions=ROWS)
def test_delays_match_a_search_for_each_row(shown, actions):
    horizon, complete_until = 2_000, 8_000

    def slow(user, time):
        waits = [at - time for by, at in actions if by == user and 0 <= at - time <= horizon]
        return min(waits) / 1000 if waits and time + horizon <= complete_until else None

    schema = {"user": pl.Int64, "time": pl.Int64}
    frames = (pl.DataFrame(rows, schema, orient="row") for rows in (shown, actions))
    delays = next_action_delays(*frames, horizon, complete_until)
    assert delays.to_list() == [slow(*row) for row in shown]
