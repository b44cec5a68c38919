import pytest

from ctxunits.pipelines.planning.file_facts import FileFacts
from ctxunits.pipelines.planning.strays import find_strays
from tests.jobs.shop import march


def file(name, rows, day=None):
    rows = {march(number): count for number, count in rows.items()}
    named = day and march(day)
    return FileFacts(source="s", path=name, version="", mapping="", path_day=named, rows=rows)


@pytest.mark.parametrize(
    ("rows", "day", "built", "strays"),
    [
        ({50: 1000, 1: 4, 900: 6}, 50, [], [1, 900]),
        ({1: 4, 2: 4, 3: 4, 60: 1}, None, [], [60]),
        ({1: 4, 60: 1}, None, [], []),
        ({50: 1000, 56: 1, 49: 2}, 50, [], [56]),
        ({50: 1000, 44: 2}, 50, [44], []),
        ({1: 1}, 300, [], [1]),
        ({50: 1000, 1: 11}, 50, [], []),
        ({1: 3, 20: 1, 40: 1, 60: 2}, None, [], []),
        ({50: 1000, 35: 1}, 50, [35], []),
        ({50: 1000, 5: 1}, 50, [5], [5]),
        ({1: 50, 60: 1}, None, [60], []),
    ],
)
def test_a_few_far_rows_are_strays_unless_they_are_merely_late(rows, day, built, strays):
    found = find_strays([file("a", rows, day)], set(map(march, built)))
    assert found.get("s: a", set()) == set(map(march, strays))


def test_the_strays_of_one_file_do_not_vouch_for_those_of_another():
    files = [file(name, {50: 1000, 35: 1}, 50) for name in "ab"]
    assert len(find_strays(files, ())) == 2
    assert not find_strays([*files, file("c", {35: 1000}, 35)], ())
