"""Read a long, wide or clustered data frame as values, masks and covariates.

``read`` holds ``from_frame``, which runs these steps:

1. ``table`` finds a column by its name, and ``typed_columns`` reads it as numbers or as labels.
2. ``table_layout`` and ``clusters`` decide which row of the table each cell of the result is from.
3. ``censoring_columns`` makes the masks, with ``events`` to decode the event column, and ``blanks``
   to refuse blanks that would bias a fit.
4. ``covariates`` reads the covariates, and ``ties`` warns of heavy ties.

``result_arrays`` and ``ordered`` define the objects that are returned.
"""

from numpyro_nac.data.frames.read import from_frame
from numpyro_nac.data.frames.result_arrays import FrameData

__all__ = ["FrameData", "from_frame"]
