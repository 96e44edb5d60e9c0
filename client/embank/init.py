"""First values for a table's rows."""

from embank_kernels.init import Constant, Normal, Uniform

__all__ = ["Constant", "Normal", "Uniform"]
