"""A Gaussian process over a fixed set of configs. It learns by how much the estimate is wrong, and where."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fmhatune.catalog.space import Point, Space, is_ordered, knob_distance

Vector = NDArray[np.float64]

# All in the logarithm of time.
_SPREAD = 0.06  # of the estimate's errors
_BLIND_SPREAD = 0.3  # with no estimate
_SLOPE = 0.25  # how far the estimate's differences may be out of proportion
_NOISE = 0.005
_REACH = 3.0  # Errors of configs that differ in this many knobs correlate by 1/e.
_KINSHIP = 0.8  # between the errors on two shapes


class Surrogate:
    """A Gaussian process of the estimate's error.

    Observations are added one at a time, each as a row of a Cholesky factor, and their values may come later.
    """

    def __init__(self, space: Space, points: Sequence[Point], prior: Vector) -> None:
        self.prior = prior
        self._spread = _SPREAD if np.ptp(prior) else _BLIND_SPREAD
        self._slope = _SLOPE * np.minimum(prior - prior.min(), 0.5)
        self._tables, self._places = [], []
        for column, values in enumerate(space.knobs.values()):
            weight = 0.6 if is_ordered(values) else 1.0
            self._tables.append(np.array([[weight * knob_distance(a, b) for a in values] for b in values]) / _REACH)
            self._places.append(np.array([values.index(point[column]) for point in points]))
        self._variance = self._spread**2 + self._slope**2 + 1
        self._rows = np.empty((16, len(points)))
        self._factor: list[Vector] = []
        self._seen: list[tuple[int, bool]] = []

    def __len__(self) -> int:
        return len(self._seen)

    def _alike(self, index: int) -> Vector:
        apart = sum(table[places[index]][places] for table, places in zip(self._tables, self._places, strict=True))
        alike: Vector = self._spread**2 * np.exp(-apart) + self._slope * self._slope[index]
        return alike

    def add(self, index: int, hint: bool = False) -> None:
        """Adds an observation of a config.

        A `hint` is from another shape. Each shape has a level of its own, which is the 1 in the covariances.
        """
        alike, count = self._alike(index), len(self)
        across = _KINSHIP * alike if hint else alike + 1
        if hint:
            row = np.zeros(count)
            for at, (other, _) in enumerate(self._seen):  # Hints come before all else.
                row[at] = (alike[other] + 1 - self._factor[at][:at] @ row[:at]) / self._factor[at][at]
        else:
            row = self._rows[:count, index]
        pivot = np.sqrt(max(alike[index] + 1 + _NOISE**2 - row @ row, _NOISE**2))
        if count == len(self._rows):
            self._rows = np.concatenate([self._rows, np.empty_like(self._rows)])
        self._rows[count] = (across - row @ self._rows[:count]) / pivot
        self._variance = self._variance - self._rows[count] ** 2
        self._factor.append(np.append(row, pivot))
        self._seen.append((index, hint))

    def predict(self, errors: Sequence[float | None]) -> tuple[Vector, Vector]:
        """Each config's mean and deviation, given each observation's error. One not yet known is as expected."""
        surprises = np.zeros(len(self))
        for at, (error, row) in enumerate(zip(errors, self._factor, strict=True)):
            if error is not None:
                surprises[at] = (error - row[:at] @ surprises[:at]) / row[at]
        return self.prior + surprises @ self._rows[: len(self)], np.sqrt(np.maximum(self._variance, 0))
