"""Gets a write's arrays to the host: eagerly, by a callback, or as a function's outputs.

Importing this package does not import jax, and neither do `pending` and `order`. Import its other
modules only once a jax value or trace has turned up.
"""

# TEMPORARY: use summarystore._arrays
from summarystore._arrays import (
    Sharded,
    children,
    is_array,
    is_tracer,
    key_data,
    register,
    register_now,
    register_wrapper,
    tracing,
    without_marks,
)
from summarystore._jax.arrays import barrier

__all__ = [
    "Sharded",
    "barrier",
    "children",
    "is_array",
    "is_tracer",
    "key_data",
    "register",
    "register_now",
    "register_wrapper",
    "tracing",
    "without_marks",
]
