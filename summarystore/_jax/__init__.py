"""Getting arrays from compiled code to a host function."""

import itertools
from typing import Any

next_dispatch = itertools.count().__next__


def tracing() -> bool:
    return False


def children(node: Any) -> list[tuple[Any, Any]] | None:
    return None
