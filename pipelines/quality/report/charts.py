"""Small charts, drawn as SVG. Every build draws them, and Python is far quicker than a template."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from html import escape
from itertools import zip_longest
from math import ceil, floor, log10
from typing import Literal

from markupsafe import Markup

Values = Sequence[float | None]

TOTAL = ""
"""In place of a series' name, this stands for the whole of a stack of bars."""
COLOURS = 6

_LEFT, _RIGHT, _TOP, _BOTTOM = 48, 384, 8, 148
_LETTER = 7.5
"""About the width of one letter of a label."""
_WIDEST_BAR = 40


@dataclass(frozen=True)
class Chart:
    """Series over shared labels, as lines or as bars. A value of None is a gap."""

    title: str
    labels: Sequence[str]
    series: Mapping[str, Values]
    kind: Literal["lines", "stacks", "groups"]
    percent: bool = False
    usual: Mapping[str, Values] = field(default_factory=dict)
    """A dashed line for each series that has one, or for the `TOTAL`."""
    shaded: Collection[int] = ()
    """The places of the labels whose background is to stand out."""

    def __bool__(self) -> bool:
        return _has_values(self.series)

    @property
    def has_usual(self) -> bool:
        return _has_values(self.usual)

    def svg(self) -> Markup:
        """Returns the drawing. Names, labels and the title may be a log's text, and are escaped."""
        title = f'role="img" aria-label="{escape(self.title)}"'
        parts = [f'<svg viewBox="0 0 400 170" {title}>']
        parts += self._background()
        draw = self._lines if self.kind == "lines" else self._bars
        for number, (name, marks) in enumerate(zip(self.series, draw(), strict=True)):
            usual = self._path(self.usual.get(name, ()), "usual") if self.kind == "lines" else ""
            parts.append(f'<g class="series{number % COLOURS}">{usual}{marks}</g>')
        if self.kind == "stacks":
            parts.append(self._path(self.usual.get(TOTAL, ()), "usual total"))
        return Markup("\n".join([*parts, "</svg>"]))

    @cached_property
    def ticks(self) -> list[float]:
        """Round steps from zero to the first at or above the tallest mark."""
        drawn = list(self.series.values())
        if self.kind == "stacks":
            drawn = [[sum(filter(None, column)) for column in zip(*drawn, strict=True)]]
        tallest = max(max(filter(None, one), default=0) for one in (*drawn, *self.usual.values()))
        rough = max(tallest / 4, 1e-6) if self.percent and tallest else max(tallest / 4, 1)
        power = 10 ** floor(log10(rough))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
        return [step * tick for tick in range(max(ceil(tallest / step), 1) + 1)]

    @cached_property
    def _scale(self) -> float:
        return (_BOTTOM - _TOP) / self.ticks[-1]

    @cached_property
    def _slot(self) -> float:
        return (_RIGHT - _LEFT) / len(self.labels)

    @cached_property
    def _xs(self) -> list[float]:
        return [round(_LEFT + (place + 0.5) * self._slot, 1) for place in range(len(self.labels))]

    @cached_property
    def _escaped_labels(self) -> list[str]:
        return list(map(escape, self.labels))

    def _background(self) -> Iterator[str]:
        for place in self.shaded:
            box = f'width="{self._slot:.1f}" height="100%"'
            yield f'<rect class="shaded" x="{_LEFT + place * self._slot:.1f}" {box}/>'
        for tick in self.ticks:
            y = _BOTTOM - tick * self._scale
            text = f"{100 * tick:.3g}%" if self.percent else abbreviated(tick)
            yield f'<line x1="{_LEFT}" x2="{_RIGHT}" y1="{y:.1f}" y2="{y:.1f}"/>'
            yield f'<text x="{_LEFT - 5}" y="{y + 4:.1f}" text-anchor="end">{text}</text>'
        stride = ceil((max(map(len, self.labels)) + 1.5) * _LETTER / self._slot)
        for x, label in zip(self._xs[::stride], self._escaped_labels[::stride], strict=True):
            yield f'<text x="{x}" y="{_BOTTOM + 16}" text-anchor="middle">{label}</text>'

    def _tips(self, name: str, values: Values) -> list[str]:
        name, form = escape(name), ".2%" if self.percent else ",.10g"
        return [
            "" if value is None else f"<title>{name} at {label}: {value:{form}}</title>"
            for label, value in zip(self._escaped_labels, values, strict=True)
        ]

    def _path(self, values: Values, style: str) -> str:
        """Returns a line that breaks at each gap. A value between two gaps is a short dash."""
        steps, is_begun = [], False
        for x, value in zip_longest(self._xs, values):
            if value is not None:
                point = f"{x},{_BOTTOM - value * self._scale:.1f}"
                steps.append(f"L{point}" if is_begun else f"M{point}h-2h4h-2")
            is_begun = value is not None
        return f'<path class="{style}" d="{"".join(steps)}"/>' if steps else ""

    def _lines(self) -> Iterator[str]:
        for name, values in self.series.items():
            points = [
                f'<circle cx="{x}" cy="{_BOTTOM - value * self._scale:.1f}" r="2">{tip}</circle>'
                for x, value, tip in zip(self._xs, values, self._tips(name, values), strict=True)
                if value is not None
            ]
            yield self._path(values, "own") + "".join(points)

    def _bars(self) -> Iterator[str]:
        abreast = len(self.series) if self.kind == "groups" else 1
        whole = min(0.8 * self._slot, _WIDEST_BAR)
        width, floors = whole / abreast, [float(_BOTTOM)] * len(self.labels)
        for number, (name, values) in enumerate(self.series.items()):
            shift, tips, bars = number % abreast * width - whole / 2, self._tips(name, values), []
            for place, value in enumerate(values):
                if value:
                    height = value * self._scale
                    x, y = self._xs[place] + shift, floors[place] - height
                    box = f'x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}"'
                    bars.append(f"<rect {box}>{tips[place]}</rect>")
                    if self.kind == "stacks":
                        floors[place] = y
            yield "".join(bars)


def abbreviated(number: float) -> str:
    """Writes a number in a few letters, as 0.25, 512 or 1.5M."""
    for size, letter in ((1e12, None), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if abs(number) >= size:
            return f"{number / size:.3g}{letter}" if letter else f"{number:.0e}"
    return f"{number:.3g}"


def _has_values(series: Mapping[str, Values]) -> bool:
    return any(value is not None for values in series.values() for value in values)
