"""The geometry of a small chart. `base.html` draws it as SVG."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import ceil, floor, log10
from typing import ClassVar, Literal

_MOST_LABELS = 7


@dataclass(frozen=True)
class Mark:
    """A bar, or with no size a point of a line."""

    x: float
    y: float
    width: float
    height: float
    tip: str


@dataclass(frozen=True)
class Chart:
    """Series over shared labels, as stacked bars or as lines. A value of None is a gap."""

    title: str
    labels: Sequence[str]
    series: Mapping[str, Sequence[float | None]]
    kind: Literal["bars", "lines"] = "bars"
    percent: bool = False

    LEFT: ClassVar = 52
    RIGHT: ClassVar = 480
    TOP: ClassVar = 10
    BOTTOM: ClassVar = 160

    def __bool__(self) -> bool:
        return any(value is not None for values in self.series.values() for value in values)

    def _written(self, value: float) -> str:
        return f"{100 * value:.3g}%" if self.percent else f"{value:,.0f}"

    def _ticks(self) -> list[float]:
        """Returns round steps from zero to the first at or above the tallest mark."""
        combine = sum if self.kind == "bars" else max
        columns = zip(*self.series.values(), strict=True)
        tallest = max(combine([value or 0.0 for value in column]) for column in columns)
        rough = max(tallest / 4, 1e-6 if self.percent else 1)
        power = 10 ** floor(log10(rough))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
        return [step * tick for tick in range(max(ceil(tallest / step), 1) + 1)]

    def _x(self, index: int) -> float:
        return self.LEFT + (index + 0.5) * (self.RIGHT - self.LEFT) / len(self.labels)

    def grid(self) -> Iterator[tuple[float, str]]:
        ticks = self._ticks()
        for tick in ticks:
            text = f"{tick / 1e6:g}M" if tick >= 1e6 else self._written(tick)
            yield round(self.BOTTOM - tick / ticks[-1] * (self.BOTTOM - self.TOP), 1), text

    def axis(self) -> Iterator[tuple[float, str]]:
        longest = max(map(len, self.labels))
        stride = ceil(len(self.labels) / (2 * _MOST_LABELS if longest < 4 else _MOST_LABELS))
        for index in range(0, len(self.labels), stride):
            yield round(self._x(index), 1), self.labels[index]

    def marks(self) -> Iterator[list[Mark]]:
        """Yields each series' marks."""
        scale = (self.BOTTOM - self.TOP) / self._ticks()[-1]
        bars = self.kind == "bars"
        width = min(0.8 * (self.RIGHT - self.LEFT) / len(self.labels), 48) if bars else 0
        below = [0.0] * len(self.labels)
        for name, values in self.series.items():
            marks = []
            for index, value in enumerate(values):
                if value is None or (bars and not value):
                    continue
                height = value * scale
                place = self._x(index) - width / 2, self.BOTTOM - below[index] - height
                below[index] += height * bars
                tip = f"{name} at {self.labels[index]}: {self._written(value)}"
                x, y, w, h = (round(number, 1) for number in (*place, width, height * bars))
                marks.append(Mark(x, y, w, h, tip))
            yield marks
