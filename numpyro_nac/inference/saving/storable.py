"""The base class through which every fit is saved or pickled."""

from __future__ import annotations

import copy
import os
from typing import Any, Self


class StorableFit:
    """A fit that can be saved to a netCDF file or pickled. Neither keeps any of the data's rows."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fit to one netCDF file, which ``numpyro_nac.load`` reads.

        The file has everything that the fit's tables need, and the settings that the model was
        called with. It has neither the model's code nor any of the data's rows. If saving fails,
        an older file at the same path is left as it was.

        Args:
            path: The file's name, such as "fit.nc". An existing file is replaced.

        Raises:
            OSError: If the file cannot be written.
            TypeError: If a ``param`` site holds something other than arrays, dicts and lists.

        Example:
            >>> import pathlib, tempfile
            >>> import numpy as np, numpyro, numpyro.distributions as dist
            >>> import numpyro_nac as nac
            >>> def model(y):
            ...     numpyro.sample("y", dist.Normal(numpyro.sample("mean", dist.Normal())), obs=y)
            >>> fit = nac.fit_mle(model, np.array([1.0, 2.0, 6.0]))
            >>> with tempfile.TemporaryDirectory() as folder:
            ...     fit.save(pathlib.Path(folder, "fit.nc"))
            ...     nac.load(pathlib.Path(folder, "fit.nc")).table().equals(fit.table())
            True
        """
        # That module needs parts of the mle package, which imports this module for its result.
        from numpyro_nac.inference.saving.writing import save_fit

        save_fit(self, path)

    def __getstate__(self) -> dict[str, Any]:
        from numpyro_nac.inference.saving.without_rows import attributes_for_pickle

        return attributes_for_pickle(vars(self))

    # By default a copy is made through __getstate__, and so it would lose the data.
    def __copy__(self) -> Self:
        duplicate = object.__new__(type(self))
        vars(duplicate).update(vars(self))
        return duplicate

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        duplicate = object.__new__(type(self))
        vars(duplicate).update(copy.deepcopy(vars(self), memo))
        return duplicate


def require_model(fit: object) -> None:
    """Raise a ValueError if this is a fit that was stored without its model and still has none."""
    if isinstance(fit, StorableFit) and vars(fit)["model"] is None:
        raise ValueError(
            "This needs the fit's model, which a saved fit does not hold. Give it back with "
            "nac.load(path, model=model). A pickle leaves out a model that holds data, so for a "
            "pickled fit use dataclasses.replace(fit, model=model). The tables need no model."
        )
