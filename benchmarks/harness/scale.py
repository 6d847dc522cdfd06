"""How large a run is."""

from __future__ import annotations

from dataclasses import dataclass

SMALLEST = 0.01  # any less would leave blocks of a 64-shard graph empty


@dataclass(frozen=True)
class Scale:
    factor: float

    def of(self, full_size: int) -> int:
        return max(round(full_size * self.factor), 1)

    @property
    def window(self) -> float:
        """Seconds for one reading of a rate."""
        return self.factor

    @property
    def repeats(self) -> int:
        """Readings to take the median of."""
        return 3 if self.factor >= 0.1 else 1
