"""``likelihood_ratio_test``, which decides how many of the tested parameters are on a boundary.

For independence and "child equals parent", that follows from the two models' copulas. For any other
parameter it follows from the alternative's best log-likelihood on that parameter's boundary.
"""

from __future__ import annotations

import math
import textwrap
from dataclasses import dataclass

import numpy as np

from numpyro_nac.inference.mle.ratio_test.chi_bar import chi_bar_tail, chi_bar_weights
from numpyro_nac.inference.mle.ratio_test.copula_outline import distinct_directions
from numpyro_nac.inference.mle.ratio_test.fit_outline import Outline
from numpyro_nac.inference.mle.ratio_test.restrictions import (
    NOT_NESTED,
    Restrictions,
    find_restrictions,
)
from numpyro_nac.inference.mle.result import MLEFit, outline_of
from numpyro_nac.inference.regression_fits import description_of

# Two searches that end at the same maximum may differ by this much in the log-likelihood: a little
# if they end inside the support, and more if one only approaches a boundary.
_ROUNDING, _SAME_ON_BOUNDARY = 1e-6, 1e-3
_SIMULATE = "Test one parameter at a time, or simulate the statistic from the null fit."


@dataclass(frozen=True, repr=False)
class LikelihoodRatioTest:
    """The result of ``likelihood_ratio_test``.

    Attributes:
        statistic: Twice the alternative's gain in log-likelihood.
        df: How many more parameters the alternative has, those on a boundary included.
        p_value: The large-sample probability, under the null, of a statistic at least as large.
        mixture: The statistic's null distribution: the weight of each chi-square, by its degrees of
            freedom. It is ``{df: 1.0}`` if no tested parameter is on a boundary.
    """

    statistic: float
    df: int
    p_value: float
    mixture: dict[int, float]

    def __repr__(self) -> str:
        terms = [f"{weight:.3g} chi2({df})" for df, weight in self.mixture.items() if weight]
        law = f"chi2({self.df})" if len(self.mixture) == 1 else " + ".join(terms)
        return (
            f"Likelihood-ratio test: statistic {self.statistic:.4f}, df {self.df}, "
            f"p-value {self.p_value:.4g}\n"
        ) + textwrap.fill(
            f"Null distribution: {law}; {len(self.mixture) - 1} of the tested parameters on a "
            "boundary",
            100,
        )


def likelihood_ratio_test(null: MLEFit, alternative: MLEFit) -> LikelihoodRatioTest:
    """Test a model against a larger one that contains it, allowing for a null on a boundary.

    Independence and "child equals parent" usually lie on the boundary of the larger model, where
    the chi-square p-value is too large. The test finds such parameters by comparing the two models,
    and then uses the right mixture of chi-squares. Pickled and loaded fits can be tested too.

    The null must be a special case of the alternative. The test checks that of the copulas, and of
    two ``Regression`` models' margins and formulas, but it cannot see whether hand-written margins
    are nested. Parameters that both models estimate are taken to lie inside their range. Whole
    weights count repeated rows.

    Args:
        null: The result of ``fit_mle`` for the smaller model.
        alternative: The result of ``fit_mle`` for the larger model, on the same rows.

    Returns:
        A result with ``statistic``, ``df``, ``p_value`` and ``mixture``, which gives the weight of
        each chi-square in the null distribution by its degrees of freedom.

    Raises:
        TypeError: If either is not a result of ``fit_mle``.
        ValueError: If the fits are to different rows, are in the wrong order or are evidently not
            nested; if either has not converged or has sampling weights; or if the statistic's null
            distribution cannot be determined.

    Example:
        >>> import numpy as np, numpyro, numpyro.distributions as dist
        >>> import numpyro_nac as nac
        >>> def model(y, has_shift):
        ...     shift = numpyro.sample("shift", dist.HalfNormal()) if has_shift else 0.0
        ...     numpyro.sample("y", dist.Normal(shift), obs=y)
        >>> y = np.array([0.2, 1.9, 0.8, 1.1])
        >>> nac.likelihood_ratio_test(nac.fit_mle(model, y, False), nac.fit_mle(model, y, True))
        Likelihood-ratio test: statistic 4.0000, df 1, p-value 0.02275
        Null distribution: 0.5 chi2(0) + 0.5 chi2(1); 1 of the tested parameters on a boundary
    """
    simple, full = _testable_outline(null, "null"), _testable_outline(alternative, "alternative")
    df = alternative.num_params - null.num_params
    if df < 0:
        raise ValueError(
            f"The null has {null.num_params} parameters, and the alternative only "
            f"{alternative.num_params}, so they are in the wrong order. Pass the smaller one first."
        )
    restrictions = find_restrictions(simple, full)
    if df == 0:
        raise ValueError(NOT_NESTED.format(f"both have {null.num_params} parameters"))
    own, other = description_of(null.model), description_of(alternative.model)
    if own and other and (cause := own.why_not_nested_in(other)):
        raise ValueError(NOT_NESTED.format(cause))
    gain = alternative.log_likelihood - null.log_likelihood
    if gain < -_SAME_ON_BOUNDARY:
        raise ValueError(
            f"The alternative's log-likelihood is {-gain:.4g} below the null's. Either the models "
            "are not nested, or the alternative stopped at a local maximum: fit it again, with "
            "init_values near the null's estimates."
        )
    is_on_another = _is_on_another_boundary(null, alternative, simple, full, restrictions)
    if df == 1:
        weights = chi_bar_weights(np.eye(int(is_on_another or bool(restrictions.steps))))
    else:
        weights = chi_bar_weights(_covariance_of_steps(restrictions, full, df))
    mixture = dict(enumerate(weights.tolist(), start=df + 1 - len(weights)))
    statistic = 2 * gain if gain > _ROUNDING else 0.0
    return LikelihoodRatioTest(statistic, df, chi_bar_tail(statistic, mixture), mixture)


def _testable_outline(fit: MLEFit, role: str) -> Outline:
    """Return the outline of the null or the alternative, or raise if that fit cannot be tested."""
    if not isinstance(fit, MLEFit):
        raise TypeError(
            f"{role} is a {type(fit).__name__}. Pass a result of fit_mle. To compare posteriors, "
            "use az.compare on their to_arviz results."
        )
    if not fit.converged:
        raise ValueError(
            f"The {role} fit has not converged to a maximum that the data determine, so it cannot "
            f"be tested. {' '.join(fit.problems)}"
        )
    if isinstance(outline := outline_of(fit), str):
        raise ValueError(f"The {role} fit cannot be tested: {outline}")
    return outline.get()


def _is_on_another_boundary(
    null: MLEFit, alternative: MLEFit, simple: Outline, full: Outline, restrictions: Restrictions
) -> bool:
    """Whether the one tested parameter is on a boundary that the copulas' steps do not show.

    A cure fraction of 0 is such a boundary, and so is Clayton as the limit of BB1. If several
    parameters are tested and the null may lie on such a boundary, this raises.
    """
    df = alternative.num_params - null.num_params
    if df == 1 and restrictions.steps and not restrictions.other_family:
        return False
    are_copulas_in_doubt = simple["copulas"] is None or restrictions.other_family is not None
    for copula in (copula for site in simple["copulas"] or () for copula in site):
        has_several = any(count > 1 for _, count in copula["families"].values())
        are_copulas_in_doubt |= copula["has_constants"] and (df == 1 or has_several)
    shared = {
        n for n, x in null.params.items() if x.shape == np.shape(alternative.params.get(n, ()))
    }
    gaps = [
        (site, best - null.log_likelihood)
        for site, moves_copula, best in full["boundaries"]
        if site not in shared and (are_copulas_in_doubt or not moves_copula)
    ]
    if df == 1 and any(abs(gap) < _SAME_ON_BOUNDARY for _, gap in gaps):
        return True
    if restrictions.other_family:
        raise ValueError(
            "The null has {} in place of {}. Either the models are not nested, or the test cannot "
            "tell how: it recognises one family as the limit of another only if the models differ "
            "in nothing else. Compare them by AIC instead.".format(*restrictions.other_family)
        )
    for site, gap in gaps:
        if math.isnan(gap) or (df > 1 and gap > -_SAME_ON_BOUNDARY):
            raise ValueError(
                f"The test cannot tell whether the null model holds {site!r} on a boundary of its "
                f"range, and the p-value depends on that. {_SIMULATE}"
            )
    return False


def _covariance_of_steps(restrictions: Restrictions, full: Outline, df: int) -> np.ndarray:
    """Return the covariance of the one-sided parameters that the null sets to zero."""
    if not restrictions.steps:
        return np.eye(0)
    is_by_row = any(isinstance(step, str) for step in restrictions.steps)
    gradients = None if is_by_row else distinct_directions(np.concatenate(restrictions.steps))
    if gradients is None:
        raise ValueError(
            "The null has independence, or a child equal to its parent, where the alternative's "
            "dependence varies with covariates or shares its parameters. Those have no effect "
            "under the null, so the statistic has no chi-square limit. Test constant dependence "
            "against the null first, and then the covariates against constant dependence."
        )
    if len(gradients) > df:
        cause = (
            f"it has {len(gradients)} fewer parameters of dependence, but only {df} fewer in all"
        )
        raise ValueError(NOT_NESTED.format(cause))
    if len(gradients) <= 1:
        return np.eye(len(gradients))
    if full["covariance"] is None:
        raise ValueError(
            "Several tested parameters are on a boundary, and the correlation of their estimates "
            f"needs a finite gradient for each of several rows, in a plate. {_SIMULATE}"
        )
    return gradients @ full["covariance"] @ gradients.T
