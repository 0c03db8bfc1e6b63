"""What a comparison finds."""

import dataclasses
from typing import NamedTuple

from summarystore._read import Loss


@dataclasses.dataclass(frozen=True, slots=True)
class Difference:
    """A write that both logs have, with values that differ.

    Attributes:
        count: How many elements differ; of statistics, how many measures.
        max_abs: The largest difference. It is infinite where there is no distance to measure, as
            between NaN and a number, two texts or two shapes.
        index: Where the largest difference first is. None unless elements were compared.
        detail: What differs, if that is not the array's elements.
    """

    run: str
    tag: str
    step: int
    at: tuple[int, ...]
    count: int
    max_abs: float
    index: tuple[int, ...] | None
    detail: str = ""


class Gap(NamedTuple):
    """The members of a `Difference` that come from comparing its values."""

    elements: int
    max_abs: float
    where: tuple[int, ...] | None = None
    detail: str = ""


class Unmatched(NamedTuple):
    """A write that only one log has."""

    run: str
    tag: str
    step: int
    at: tuple[int, ...]


class Differences(list[Difference]):
    """The differences in execution order.

    Attributes:
        only_a, only_b: The writes that the other log lacks.
        compared: How many writes both have.
        losses: The damage in either log. What it took could not be compared.
    """

    def __init__(self) -> None:
        super().__init__()
        self.only_a: list[Unmatched] = []
        self.only_b: list[Unmatched] = []
        self.compared = 0
        self.losses: list[Loss] = []
