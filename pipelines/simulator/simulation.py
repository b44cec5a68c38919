"""What to simulate."""

from dataclasses import dataclass
from datetime import date
from typing import Literal

from ctxunits.schemas.errors import ConfigError


@dataclass(frozen=True)
class Simulation:
    days: int = 7
    start: date = date(2026, 3, 1)
    requests: int = 2_000
    """Requests a day."""
    users: int = 1_000
    items: int = 600
    min_shown: int = 4
    max_shown: int = 10
    pool: int = 20
    """The candidates from which each list is chosen."""
    log_candidates: bool = True
    user_table: bool = True
    max_units: int = 32
    """The length of history that the written config asks for."""
    anonymous: float = 0.02
    """The share of requests with no user id."""
    orders: float = 0.1
    """The share of clicks that lead to an order."""
    late_clicks: float = 0.03
    """The share of clicks that come after 5 to 60 minutes, so that some miss their window."""
    duplicates: float = 0.005
    """The share of rows that are logged twice."""
    lost_exposures: float = 0.0
    """The share of shown items that never reach the exposure log."""
    seed: int = 0
    world: Literal["shop", "cafes"] = "shop"
    """Whose rules decide what is shown and clicked."""

    def __post_init__(self) -> None:
        for name in ("days", "requests", "users", "min_shown", "max_units"):
            if getattr(self, name) < 1:
                raise ConfigError(f"{name} must be at least 1, not {getattr(self, name)}")
        for name in ("anonymous", "orders", "late_clicks", "duplicates", "lost_exposures"):
            if not 0 <= getattr(self, name) <= 1:
                raise ConfigError(f"{name} is a share from 0 to 1, not {getattr(self, name)}")
        if not self.min_shown <= self.max_shown <= self.pool <= self.items:
            raise ConfigError(
                f"min_shown ({self.min_shown}), max_shown ({self.max_shown}), pool ({self.pool}) "
                f"and items ({self.items}) must each be no larger than the next"
            )
        if self.world not in ("shop", "cafes"):
            raise ConfigError(f"world must be shop or cafes, not {self.world!r}")
        if self.seed < 0:
            raise ConfigError(f"seed must be at least 0, not {self.seed}")


WORKLOADS = {
    "small": Simulation(),
    "cafes": Simulation(world="cafes", user_table=False),
    "standard": Simulation(
        days=30,
        requests=50_000,
        users=20_000,
        items=50_000,
        log_candidates=False,
        user_table=False,
        max_units=256,
        anonymous=0.0,
    ),
}
"""The first two train in a minute or two. The pipeline's benchmarks build `standard`."""
