"""The checks' keyword ``weights``, whose name many models also use for the weights themselves."""

from typing import Any

from numpyro_nac.inference.model.keywords import UNSET


def take_weight_kind(weights: object, model_kwargs: dict[str, Any]) -> str | None:
    """Return ``weights`` if it is a string, and put anything else among the model's keywords."""
    if isinstance(weights, str):
        return weights
    if weights is not UNSET:
        model_kwargs["weights"] = weights
    return None
