"""The public `diff`."""

import os
from collections.abc import Mapping
from typing import Any

from summarystore._analysis.comparison import Comparison
from summarystore._analysis.results import Difference, Differences
from summarystore._analysis.tolerance import Tolerance
from summarystore._read import LogReader, Reader, log_of
from summarystore._read.selection import Patterns, Selection, Steps
from summarystore._read.source import open_log

Log = str | os.PathLike[str] | Reader


def diff(
    a: Log,
    b: Log,
    *,
    tags: Patterns = None,
    steps: Steps = None,
    rtol: float = 0,
    atol: float = 0,
    runs: Patterns = None,
    kinds: Patterns = None,
    exclude: Patterns = None,
    latest: bool = False,
    current: bool = False,
    run_a: str | None = None,
    run_b: str | None = None,
    limit: int | None = None,
    live: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> Differences:
    """Lists where two logs differ, in execution order, reading a chunk at a time.

    Writes are matched by run, tag, step and `at`. Repeats pair in order of writing, as do a step's
    writes of a tag where one side has no `at`. Values are compared whatever their dtypes, and NaN
    equals NaN. Where a side kept only statistics, those are compared.

    Args:
        a, b: A path, a URL or an open `Reader`.
        tags, steps, runs, kinds, exclude, latest, current: The filters of `extract`.
        rtol, atol: A value of `a` may be `atol + rtol * abs(b)` away, as in `numpy.isclose`.
        run_a, run_b: Compares these two runs, whatever their names.
        limit: Stops after this many differences.

    Returns:
        A list of `Difference`, with the attributes `only_a`, `only_b`, `compared` and `losses`.

    Raises:
        SummaryStoreError: A log is not there, or a filter matches nothing in either.
    """
    tolerance = Tolerance(rtol, atol)
    selection = Selection.of(
        runs=runs,
        tags=tags,
        kinds=kinds,
        steps=steps,
        latest=latest,
        exclude=exclude,
        current=current,
    )
    pair = None if run_a is None or run_b is None else (run_a, run_b)
    if (run_a, run_b) != (None, None) and (not pair or runs is not None):
        raise ValueError("Pass run_a and run_b together, and then leave out runs.")
    if limit is not None and limit < 1:
        raise ValueError(f"limit is {limit}. Pass 1 or more, or None for every difference.")

    def opened(log: Log) -> LogReader:
        if isinstance(log, Reader):
            return log_of(log)
        return open_log(log, storage_options=storage_options, live=live)

    comparison, found = (
        Comparison((opened(a), opened(b)), selection, tolerance, pair),
        Differences(),
    )
    for finding in comparison.findings():
        if isinstance(finding, Difference):
            found.append(finding)
            if len(found) == limit:
                break
        else:
            (found.only_a, found.only_b)[finding[0]].append(finding[1])
    found.compared, found.losses = comparison.compared, comparison.losses
    return found
