"""What TensorFlow, Keras, PyTorch, tensorboardX and their kin put in event files."""

from summarystore._format.foreign.describe import Dialect, Number, Refused, Value, parse
from summarystore._format.foreign.load import Loaded, load
from summarystore._format.foreign.scalars import ScalarSieve

__all__ = ["Dialect", "Loaded", "Number", "Refused", "ScalarSieve", "Value", "load", "parse"]
