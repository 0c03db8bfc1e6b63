"""Something that a log should hold and does not."""

import dataclasses

from summarystore._errors import CorruptDataError

INCOMPLETE = "part of the array is missing"
TORN = "some values of one write are missing"


@dataclasses.dataclass(frozen=True)
class Loss:
    """Damaged or missing data. What is not known about it is None.

    `file` is relative to the reader's path, and `start` to `end` are bytes of it.
    """

    run: str
    file: str | None
    start: int | None
    end: int | None
    reason: str
    tag: str | None = None
    step: int | None = None

    def __str__(self) -> str:
        where = [self.file or f"run {self.run}"]
        if self.start is not None:
            where.append(f"bytes {self.start}-{self.end}")
        if self.tag is not None:
            where.append(f"tag {self.tag!r}")
        if self.step is not None:
            where.append(f"step {self.step}")
        return f"{', '.join(where)}: {self.reason}"


def error_for(loss: Loss) -> CorruptDataError:
    """What reading the lost value raises."""
    error = CorruptDataError(f"{loss}. `summarystore extract` saves all that is intact.")
    error.loss = loss
    return error
