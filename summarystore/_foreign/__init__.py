"""Translates what TensorFlow, Keras, PyTorch, tensorboardX and their kin put in event files.

The result is arrays, stored files and attributes, labelled with the TensorBoard dashboard that they
were meant for. Which kind that makes them is for `_kinds.dialects` to say.
"""

from summarystore._foreign.dialect import (
    BYTE_STRINGS,
    MESH_PARTS,
    Dashboard,
    Description,
    Dialect,
    Number,
    Plugin,
    Refused,
    Unpacked,
    is_restart,
    parse,
)
from summarystore._foreign.rewrite import Rewriter, file_version, renamed_value

__all__ = [
    "BYTE_STRINGS",
    "MESH_PARTS",
    "Dashboard",
    "Description",
    "Dialect",
    "Number",
    "Plugin",
    "Refused",
    "Rewriter",
    "Unpacked",
    "file_version",
    "is_restart",
    "parse",
    "renamed_value",
]
