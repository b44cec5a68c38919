from datetime import date
from fnmatch import fnmatchcase

import pytest

from ctxunits.schemas.config.day_paths import check_day_formats, day_in, with_any_day, with_day

DAY = date(2026, 3, 7)


@pytest.mark.parametrize(
    ("pattern", "path"),
    [
        ("/l/{day}.csv", "/l/2026-03-07.csv"),
        ("/l/{day:%Y%m%d}.csv", "/l/20260307.csv"),
        ("s3://b/{day:%Y/%m/%d}", "s3://b/2026/03/07"),
        ("/l/y={day:%Y}/m={day:%-m}/d={day:%-d}", "/l/y=2026/m=3/d=7"),
        ("/l/{day:%Y-%m}/eu/{day:%d}.csv", "/l/2026-03/eu/07.csv"),
        ("/l/{day:%Y}/{day:%F}", "/l/2026/2026-03-07"),
        ("/l/{day:%d.%m.%y}.csv", "/l/07.03.26.csv"),
        ("/l/{day:%Y%j}", "/l/2026066"),
        ("/l [old]/[x] {day:%d%b%Y}", "/l [old]/[x] 07Mar2026"),
    ],
)
def test_a_day_is_written_found_and_read_back(pattern, path):
    check_day_formats(pattern)
    assert with_day(pattern, DAY) == path
    assert day_in([pattern], path) == DAY
    assert "[" in pattern or fnmatchcase(path, with_any_day(pattern))


def test_other_digits_are_not_taken_for_the_day():
    assert day_in(["/l/*{day:%Y%m%d}.csv"], "/l/11112233_20260307.csv") == DAY
    assert day_in(["/l/{day:%Y%m%d}*.csv"], "/l/2026030723.csv") == DAY
    assert day_in(["/l/{day:%Y/%-m/%-d}"], "/l/2026/3/7_backup/a.csv") is None


def test_each_path_of_a_source_has_its_own_format():
    patterns = ["/us/{day:%m-%d-%Y}.csv", "/eu/{day:%d-%m-%Y}.csv"]
    assert day_in(patterns, "/us/03-07-2026.csv") == day_in(patterns, "/eu/07-03-2026.csv") == DAY


@pytest.mark.parametrize(
    ("pattern", "problem"),
    [
        ("{day:%Y-%m}", "year, month and day"),
        ("{day:yyyyMMdd}", "year, month and day"),
        ("{day:}", "year, month and day"),
        ("{day:%Y%m%d%H}", "%H cannot stand"),
        ("{day:%Y%-m%-d}", "separator"),
        ("{day:%Y%m%d", "never closed"),
    ],
)
def test_a_format_must_name_one_day(pattern, problem):
    with pytest.raises(ValueError, match=problem):
        check_day_formats(pattern)
