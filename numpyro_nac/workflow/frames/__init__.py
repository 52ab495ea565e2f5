"""A long or wide data frame as values, masks and covariates."""

from numpyro_nac.workflow.frames._read import FrameData, from_frame

__all__ = ["FrameData", "from_frame"]
