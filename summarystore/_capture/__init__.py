"""Records what happens inside a model that knows nothing of a writer.

The model is traced once, with a mark on each submodule's output and at each `tap`. Then its jaxpr
is evaluated, with a write in place of each chosen mark. Marks have no effect and close over
nothing, so the model's own `scan`, `jit` and remat, and their libraries' checks, never meet a
writer or a step.

Importing this package does not import jax.
"""

from collections.abc import Sequence
from typing import Any

from summarystore._capture.tapping import Recorder, tap

__all__ = ["stand_in", "tap"]


def stand_in(
    model: Any,
    record: Recorder,
    *,
    include: str | Sequence[str] = "*",
    exclude: str | Sequence[str] | None = None,
    grad: bool = False,
) -> Any:
    """What is used as `model` is, and calls `record(path, x)` where the globs match the path.

    With `grad`, a gradient that the model itself takes of such a value goes by `<path>/grad`.
    """
    from summarystore._capture import captured, choice

    return captured.Captured(model, record, choice.Choice.of(include, exclude, grad))
