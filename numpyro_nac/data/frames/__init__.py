"""A long, wide or clustered data frame as values, masks and covariates.

``_read`` runs the steps. ``_table`` finds a column by name, and ``_columns`` reads it as numbers
or as a factor. ``_layout`` arranges columns as ``(n, d)`` cells, from which ``_events`` and
``_censoring`` make the masks, which ``_blanks`` checks. ``_covariates`` and ``_ties`` come last.
``_data`` is the result, and ``_ordered`` is the array for an ordered covariate.
"""

from numpyro_nac.data.frames.read import from_frame
from numpyro_nac.data.frames.result_arrays import FrameData

__all__ = ["FrameData", "from_frame"]
