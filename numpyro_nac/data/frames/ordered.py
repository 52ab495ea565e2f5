"""The array that ``from_frame`` returns for a covariate with ordered categories."""

from __future__ import annotations

from typing import Any

import numpy as np

from numpyro_nac.arrays.categories import Categories


class OrderedLabels(np.ndarray):
    """An array of labels that compares and sorts by their categories' order, not the alphabet's.

    Attributes:
        categories: Every category of the table's column from the lowest, even if no row has it.
    """

    categories: Categories = ()

    @property
    def codes(self) -> np.ndarray:
        """Each label's position in ``categories``, for indexing one effect for each category."""
        return self._positions(self)

    def _positions(self, labels: Any) -> np.ndarray:
        """Return the position of each label among the categories, and raise if it is not one."""
        position = {category: index for index, category in enumerate(self.categories)}
        try:
            return np.vectorize(position.__getitem__, [int])(np.asarray(labels, object))
        except KeyError as error:
            raise ValueError(
                f"{error} is not one of the categories {list(self.categories)}, so it has no "
                "place in their order. Correct it, or fill it in if it is blank."
            ) from None

    def __lt__(self, other: Any) -> Any:
        return self.codes < self._positions(other)

    def __le__(self, other: Any) -> Any:
        return self.codes <= self._positions(other)

    def __gt__(self, other: Any) -> Any:
        return self.codes > self._positions(other)

    def __ge__(self, other: Any) -> Any:
        return self.codes >= self._positions(other)

    def argsort(self, *args: Any, **kwargs: Any) -> Any:
        return self.codes.argsort(*args, **kwargs)

    def sort(self, axis: Any = -1, *args: Any, **kwargs: Any) -> None:
        self[...] = np.take_along_axis(self, self.argsort(axis, *args, **kwargs), axis)

    def __array_finalize__(self, source: Any) -> None:
        self.categories = getattr(source, "categories", ())

    def astype(self, dtype: Any, *args: Any, **kwargs: Any) -> Any:
        return np.asarray(self).astype(dtype, *args, **kwargs)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        # The result of a calculation, such as labels == "high", no longer holds labels.
        return np.asarray(array)[()] if return_scalar else np.asarray(array)

    def __reduce__(self) -> Any:
        return in_order, (np.asarray(self), self.categories)


def in_order(labels: np.ndarray, categories: Categories) -> OrderedLabels:
    """Return a view of an array of labels as ``OrderedLabels`` with these categories."""
    view = labels.view(OrderedLabels)
    view.categories = categories
    return view
