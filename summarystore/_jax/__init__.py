"""Gets arrays from compiled code, or from a device, to a host function.

Importing this package does not import jax. Its modules `primitive`, `gradient` and `eager` do, so
import those only once a jax value or trace has turned up.
"""

from summarystore._jax.arrays import barrier, is_array, is_tracer, key_data, tracing
from summarystore._jax.order import next_dispatch
from summarystore._jax.sharded import Sharded, without_marks
from summarystore._jax.trees import children, register, register_wrapper

__all__ = [
    "Sharded",
    "barrier",
    "children",
    "is_array",
    "is_tracer",
    "key_data",
    "next_dispatch",
    "register",
    "register_wrapper",
    "tracing",
    "without_marks",
]
