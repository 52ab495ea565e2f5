"""The two methods that every kind of fit has for a ``Regression``, and how one is stored.

``Regression`` lives above this folder, and does the work. A fit reaches it through the model's
``description``, which is everything about the model except its rows.
"""

from __future__ import annotations

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    import pandas as pd
    from narwhals.typing import IntoDataFrame
    from numpy.typing import ArrayLike


class ModelDescription(ABC):
    """What a model offers to its fits, if it knows its own coefficients and can read new rows."""

    @abstractmethod
    def coefficients(self, fit: Any, level: float, exponentiate: bool) -> pd.DataFrame:
        """Return the result of ``fit.coefficients``."""

    @abstractmethod
    def predict(self, fit: Any, frame: Any, times: Any, **options: Any) -> pd.DataFrame:
        """Return the result of ``fit.predict``."""

    @abstractmethod
    def why_not_nested_in(self, other: Any) -> str | None:
        """Return why this model is not a special case of another one's description, or None."""

    @abstractmethod
    def stored(self, can_store: Callable[[Any], bool]) -> dict[str, Any]:
        """Return the description in built-in containers, less what ``can_store`` rejects."""

    @abstractmethod
    def matches(self, stored: dict[str, Any], can_store: Callable[[Any], bool]) -> bool:
        """Return whether ``stored`` describes the same model, built from the same table."""


def description_of(model: object) -> ModelDescription | None:
    """Return the description of a ``Regression``, or None for any other model."""
    description = getattr(model, "description", None)
    return description if isinstance(description, ModelDescription) else None


def restore_regression(stored: dict[str, Any], *, is_from_file: bool) -> Any:
    """Return a ``Regression`` with no rows, from the result of ``ModelDescription.stored``.

    The class is found by its public name, as pickle finds one. If the description comes from a
    file, its formulas are not trusted, whatever the file says.
    """
    model = object.__new__(pkgutil.resolve_name("numpyro_nac:Regression"))
    description = stored | {"is_trusted": False} if is_from_file else stored
    model.__setstate__({"description": description, "rows": None})
    return model


class RegressionMethods:
    """The methods of a fit that work if its model is a ``Regression``."""

    def coefficients(self, level: float = 0.95, exponentiate: bool = False) -> pd.DataFrame:
        """Return a `Regression`'s coefficients, with a line for each term and outcome.

        Terms have formulaic's names and the covariates' own units. Baselines and intercepts are
        left out. Maximum likelihood gives Wald's intervals and tests, from `std_errors`. A
        posterior gives its mean, its standard deviation and its central interval.

        Args:
            level: The intervals' level, between 0 and 1.
            exponentiate: Whether to give ratios, such as hazard ratios. The estimate and the
                limits are exponentiated, and the standard error follows by the delta method.

        Returns:
            A frame with the columns `term`, `outcome`, `estimate`, `std_error`, `lower` and
            `upper`, and `p_value` for maximum likelihood. The outcome is `"all"` for a shared term,
            and `"dependence"`, with the node if there are several, for a term of that formula.

        Raises:
            TypeError: If the model is not a `Regression`.
            ValueError: If `level` is not between 0 and 1.

        Example:
            >>> import pandas as pd
            >>> import numpyro_nac as nac
            >>> table = pd.DataFrame({"days": [1.0, 3.0, 2.0, 6.0], "dose": [0, 0, 1, 1]})
            >>> model = nac.Regression(table, "dose", time={"death": "days"}, margin="exponential")
            >>> print(nac.fit_mle(model).coefficients(exponentiate=True).round(2))
               term outcome  estimate  std_error  lower  upper  p_value
            0  dose   death       0.5        0.5   0.07   3.55     0.49
        """
        return _description(self, "coefficients").coefficients(self, level, exponentiate)

    def predict(
        self,
        frame: IntoDataFrame,
        times: ArrayLike,
        kind: Literal["survival", "incidence", "restricted_mean"] = "survival",
        outcome: Hashable | Sequence[Hashable] | None = None,
        terminal: Hashable | Sequence[Hashable] | None = None,
        level: float = 0.95,
    ) -> pd.DataFrame:
        """Predict from a `Regression` for new rows, which are coded as the fitted ones were.

        The estimate is the posterior mean, or the value at the maximum-likelihood estimates. The
        interval is the central one over at most 1,000 draws of the parameters, which are the same
        on every call. Progress is shown on standard error.

        Args:
            frame: A table that is laid out as the fitted one was. If it has no time columns,
                nothing has happened yet. If it has, each prediction is given all that its id's
                rows say, and a blank time says nothing.
            times: One time or several, on the fitted clock and in the fitted unit.
            kind: `"survival"` is the probability that the outcome exceeds each time. `"incidence"`
                is the probability that it has happened by then, and before any terminal outcome.
                `"restricted_mean"` is the mean of the lesser of the outcome and the time.
            outcome: One outcome or several, to predict for every id. By default each row of the
                table gets its own outcome, or all of them if the table is wide.
            terminal: For incidence, the outcomes that prevent the others, such as death.
            level: The intervals' level, between 0 and 1.

        Returns:
            A frame with the columns `id`, `outcome`, `time`, `estimate`, `lower` and `upper`, in
            the order of the table's rows, and then of `times`.

        Raises:
            TypeError: If the model is not a `Regression`.
            ValueError: If a column is absent, a covariate is blank or has a level that the fit
                never saw, a history is impossible, or a maximum-likelihood fit has not converged.

        Example:
            >>> import pandas as pd
            >>> import numpyro_nac as nac
            >>> table = pd.DataFrame({"days": [1.0, 3.0, 2.0, 6.0], "dose": [0, 0, 1, 1]})
            >>> model = nac.Regression(table, "dose", time={"death": "days"}, margin="exponential")
            >>> curves = nac.fit_mle(model).predict(pd.DataFrame({"dose": [0, 1]}), times=[2])
            >>> curves["estimate"].round(3).tolist()
            [0.368, 0.607]
        """
        options = {"kind": kind, "outcome": outcome, "terminal": terminal, "level": level}
        return _description(self, "predict").predict(self, frame, times, **options)


def _description(fit: Any, method: str) -> ModelDescription:
    """Return the description of a fit's model, or raise if that is no ``Regression``."""
    if (description := description_of(fit.model)) is None:
        raise TypeError(
            f"{method} needs a fit of a Regression, with no handler around it. For a model of your "
            "own, use fit.table() for its parameters, and posterior_joint for predictions."
        )
    return description
