"""A long or wide data frame as values, masks and covariates."""

from numpyro_nac.workflow.frames._data import FrameData
from numpyro_nac.workflow.frames._read import from_frame

__all__ = ["FrameData", "from_frame"]
