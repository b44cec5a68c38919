"""Reads times, however they were logged, as integer milliseconds in UTC."""

import re
from dataclasses import dataclass, replace

import polars as pl

from ctxunits.pipelines.sources import zones
from ctxunits.pipelines.sources.values import (
    AmbiguousError,
    each_run,
    is_text,
    lie_within,
    null_where,
    to_text,
    within,
)
from ctxunits.schemas.config.base import DAY, HOUR
from ctxunits.schemas.config.sources import TimeUnit

_PER_SECOND: dict[TimeUnit, int] = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
# In seconds, 1990 to 2199. The range is narrow enough that a number fits it in one unit at most,
# and that 20260301 and 20260301120000 fit it in none.
_EARLIEST, _LATEST = 631_152_000, 7_258_118_400
_YEAR_9999 = 253_370_764_800_000
_YEAR_1, _YEAR_1000 = -62_135_596_800_000, -30_610_224_000_000

_ISO = "%Y-%m-%dT%H:%M:%S%.f"
_USUAL = {
    r"\d+": "epoch",
    r"\d{4}-.{5}T[\d:.]+Z": f"{_ISO}Z",
    r"\d{4}-.{5}T[\d:.]+[+-][\d:]+": f"{_ISO}%#z",
    r"\d{4}-.{5}T[\d:.]+": _ISO,
    r"\d{4}-.{5} [\d:.]+": _ISO.replace("T", " "),
    r"\d{4}-.{5} [\d:.]+[+-][\d:]+": _ISO.replace("T", " ") + "%#z",
}
_DATES = ("%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%d %B %Y", "%d-%B-%Y", "%B %d %Y", "%Y%m%d")
_CLOCKS = (" %H:%M:%S%.f", " %H:%M", " %I:%M:%S%.f %p", " %I:%M %p", " %H%M%S%.f")
_DAY_OR_MONTH_FIRST = r"^\d{1,2}[/-]\d{1,2}[/-]\d{2,4}\b|^\d{1,2}\.\d{1,2}\.\d{2}\b"
_ROUNDED = r"^\d[.,]\d{1,5}E\+\d+$"
_HAS_CLOCK = re.compile(r"%[-_0]?[HIklRTXcrs+]")
_HAS_MINUTES = re.compile(r"%[-_0]?[MRTXcrs+]")
_HAS_ZONE = re.compile(r"%[:#]*z|%[s+]")


@dataclass(frozen=True)
class Clock:
    """How one source writes its times."""

    zone: str
    format: str | None = None
    unit: TimeUnit | None = None
    time_of_day: int = 0
    """The milliseconds after midnight that a bare date stands for."""
    any_year: bool = False
    """Whether times such as 1900-01-01 and 9999-12-31 count, as a table's "always" and "never"."""

    def read(self, values: pl.Series, strict: bool = True) -> pl.Series:
        """Returns the times, or null for none. If `strict`, an ambiguous one is an error."""
        if isinstance(values.dtype, pl.Datetime | pl.Date):
            times = self._of_stamps(values)
        elif self.format:
            times = self._of_stated(to_text(values, typeless=True), self.format, strict)
            if strict and times.is_null().all() and (example := to_text(values).max()):
                raise AmbiguousError(f"{example!r} does not fit time_format {self.format!r}")
        elif is_text(values):
            times = self._of_any_text(values.cast(pl.String), strict)
        elif values.dtype.is_numeric() or values.dtype == pl.Null:
            times = self._of_numbers(values, strict)
        else:
            raise TypeError(f"it holds {values.dtype}, where a time is needed")
        if self.any_year:
            times = null_where(times, ~self._are_likely(times))
            return times.clip(_YEAR_1 + 2 * DAY, _YEAR_9999)  # Each is a date in every zone.
        return within(times, 0, _YEAR_9999)

    def read_or_zero(self, values: pl.Series) -> pl.Series:
        """Reads like `read`, but gives 0 for 0, 0001-01-01 and the like, which mean no time."""
        zero = to_text(values, typeless=True) == "0"
        times = replace(self, any_year=True).read(null_where(values, zero))
        return times.set((zero | (times < 0) | (times == _YEAR_9999)).fill_null(False), 0)

    def _are_likely(self, times: pl.Series) -> pl.Series:
        """Whether each time may be meant. The year 26 is a misread 2026, and no "always"."""
        if not self.any_year:
            return times > 0
        is_first_day = times.is_between(_YEAR_1 - DAY, _YEAR_1 + 2 * DAY)
        return is_first_day | times.is_between(_YEAR_1000, _YEAR_9999 + 367 * DAY)

    def _of_stamps(self, stamps: pl.Series) -> pl.Series:
        if stamps.dtype == pl.Date:
            stamps = (stamps.dt.epoch("ms") + self.time_of_day).cast(pl.Datetime("ms"))
        if self.zone == "UTC" or getattr(stamps.dtype, "time_zone", None):
            return stamps.dt.epoch("ms")
        times = self._of_local(stamps)
        if times.null_count() > stamps.null_count():
            # A clock that was not yet put forward shows an hour that does not exist.
            later = (stamps.dt.epoch("ms") + HOUR).cast(pl.Datetime("ms"))
            times = times.fill_null(self._of_local(later))
        return times

    def _of_local(self, stamps: pl.Series) -> pl.Series:
        zoned = stamps.dt.replace_time_zone(self.zone, ambiguous="earliest", non_existent="null")
        return zoned.dt.epoch("ms")

    def _of_numbers(self, numbers: pl.Series, strict: bool) -> pl.Series:
        exact = numbers.dtype.is_integer()
        if numbers.dtype == pl.Float32 and numbers.is_not_null().any():
            raise TypeError("it holds 32-bit floats, which round a time to minutes")
        numbers = numbers.cast(pl.Int64 if exact else pl.Float64, strict=False)
        if self.unit:
            return _in_milliseconds(numbers, _PER_SECOND[self.unit])
        for per_second in _PER_SECOND.values():
            if lie_within(numbers, _EARLIEST * per_second, _LATEST * per_second):
                return _in_milliseconds(numbers, per_second)
        times = pl.Series(dtype=pl.Int64).clear(len(numbers))
        for per_second in _PER_SECOND.values():
            fits = numbers.is_between(_EARLIEST * per_second, _LATEST * per_second)
            if fits.any():
                times = _in_milliseconds(numbers, per_second).zip_with(fits, times)
        if self.any_year:
            # These are 1970 or before in any unit. A small negative number means "unknown".
            times = times.set(((numbers == 0) | (numbers < -(10**6))).fill_null(False), 0)
        if strict and times.is_null().all() and (numbers.fill_nan(None) > 0).any():
            raise AmbiguousError(
                f"{numbers.max()!s} is no epoch time from 1990 to 2199; set time_unit (s, ms, us "
                'or ns), or a time_format such as "%Y%m%d"'
            )
        return times

    def _of_stated(self, text: pl.Series, form: str, strict: bool) -> pl.Series:
        """Reads by `time_format`, also where Polars would drop a part of it or refuse it."""
        if re.search("[.,:]%f", form):  # Python's fraction, which Polars takes for nanoseconds.
            form = re.sub("[.,:]%f", "%.f", form)
            text = text.str.replace(r"(\d\d:\d\d:\d\d)[,:](\d)", "${1}.${2}")
        form, late = re.sub("%:*z", "%#z", form), 0
        if _HAS_CLOCK.search(form) and not _HAS_MINUTES.search(form):
            # Like a bare date, a bare hour stands for its end where its start would be foresight.
            late = max(0, self.time_of_day - DAY + HOUR)
            form, text = f"%M {form}", "00 " + text
        if _HAS_ZONE.search(form) or not zones.is_named_in(form):
            return self._of_text(text, form) + late
        text, form, names = zones.split_off(text, form)
        shown = replace(self, zone="UTC")._of_text(text, form)
        times = shown.clear(len(shown))
        for name in names.filter(shown.is_not_null()).drop_nulls().unique().sort():
            rows = (names == name).fill_null(False)
            stamps = null_where(shown, ~rows).cast(pl.Datetime("ms"))
            times = times.fill_null(self._in_named_zone(stamps, name, strict))
        return times + late

    def _in_named_zone(self, stamps: pl.Series, name: str, strict: bool) -> pl.Series:
        if (offset := zones.offset_of(name)) is not None:
            return stamps.dt.epoch("ms") - offset
        if zones.is_place(name):
            return replace(self, zone=name)._of_stamps(stamps)
        times = zones.under_abbreviation(stamps, name, self.zone)
        if strict and times.count() < stamps.count():
            raise AmbiguousError(
                f"the zone {name} may stand for several places, and {self.zone} does not use it "
                "at that time; set this source's timezone to the place that does"
            )
        return times

    def _of_text(self, text: pl.Series, form: str) -> pl.Series:
        if not _HAS_CLOCK.search(form):
            return self._of_stamps(text.str.to_date(form, strict=False, cache=False))
        stamps = text.str.to_datetime(form, time_unit="ms", strict=False, cache=False)
        return stamps.dt.epoch("ms") if _HAS_ZONE.search(form) else self._of_stamps(stamps)

    def _of_any_text(self, text: pl.Series, strict: bool) -> pl.Series:
        """Reads each value by the form that fits it, so one file may mix them."""
        first = str((text.drop_nulls() if text.has_nulls() else text).first())
        # Most logs hold one form throughout, and then one pass is enough.
        for form in (form for shape, form in _USUAL.items() if re.fullmatch(shape, first)):
            times = self._of_usual(text, form)
            if times.null_count() == text.null_count():
                return times
        return self._of_mixed_text(text.str.normalize("NFKC").str.strip_chars(), strict)

    def _of_usual(self, text: pl.Series, form: str) -> pl.Series:
        if form == "epoch":
            return self._of_numbers(text.cast(pl.Int64, strict=False), strict=False)
        clock = replace(self, zone="UTC") if form.endswith("Z") else self
        return each_run(text, lambda distinct: clock._of_text(distinct, form))

    def _of_mixed_text(self, text: pl.Series, strict: bool) -> pl.Series:
        unsure = text.str.contains(_DAY_OR_MONTH_FIRST)
        if strict and unsure.any():
            raise AmbiguousError(
                f"{text.filter(unsure)[0]!r} may have the day or the month first; "
                'set time_format, such as "%d/%m/%Y %H:%M:%S" or "%m/%d/%Y %H:%M:%S"'
            )
        rounded = text.str.contains(_ROUNDED)
        if strict and rounded.any() and rounded.all():
            raise ValueError(f"a spreadsheet has rounded its times, as in {text.max()!s}")
        text = null_where(text, rounded)
        digits = text.str.replace_all(r"[,\s]([0-9]{3})\b", "${1}").str.replace(r"\.0*$", "")
        numbers = digits.cast(pl.Float64, strict=False)
        times = self._of_numbers(digits.cast(pl.Int64, strict=False), False)
        times = times.fill_null(self._of_numbers(numbers, False))
        rows = (
            times.is_null() & numbers.is_null() & ~unsure & text.str.contains(r"\d{4}")
        ).arg_true()
        pending = _tidy(text.gather(rows))
        for form in (date + clock for date in _DATES for clock in _zoned_clocks()):
            if pending.is_empty():
                break
            parsed = self._of_text(pending, form)
            fits = self._are_likely(parsed)
            if fits.any():
                times = times.scatter(rows.filter(fits), parsed.filter(fits))
                rest = ~fits.fill_null(False)
                rows, pending = rows.filter(rest), pending.filter(rest)
        if strict and times.is_null().all():
            self._of_numbers(numbers, strict)
            if len(rows):
                raise AmbiguousError(f"{text[rows[0]]!r} is in no known form; set time_format")
        return times


def _zoned_clocks() -> list[str]:
    return ["", *(clock + zone for clock in _CLOCKS for zone in ("", "%#z"))]


def _tidy(text: pl.Series) -> pl.Series:
    """Removes what tells the known forms apart without changing their meaning."""
    return (
        text.str.replace(r"(?i)^(mon|tue|wed|thu|fri|sat|sun)[a-z]*,?\s+", "")
        .str.replace(r"(\d)[Tt](\d)", "${1} ${2}")
        .str.replace(r"(:\d\d),(\d+)", "${1}.${2}")
        .str.replace(r"(?i)\s*(z|utc|gmt)$", "+00:00")
        .str.replace(r"(?i)\s*(?:utc|gmt)?([+-]\d\d:?\d\d)(\[[\w/+-]+\])?$", "${1}")
        .str.replace_all(r"[,\s]+", " ")
    )


def _in_milliseconds(numbers: pl.Series, per_second: int) -> pl.Series:
    if numbers.dtype.is_float():
        # By way of microseconds, since 1772359200.123 is stored as a little less than that.
        return (numbers * (10**6 / per_second)).round().cast(pl.Int64, strict=False) // 1000
    if per_second == 1:
        return numbers.clip(-_YEAR_9999, _YEAR_9999) * 1000
    return numbers if per_second == 1000 else numbers // (per_second // 1000)
