"""Answers questions about whole logs, for the public API and the commands.

`comparison` finds where two logs differ, and `gaps` measures how far apart two writes are. `nans`
gathers what is known of a run's first NaN or Inf. `sweep` sets runs' settings beside their results.
"""

from summarystore._analysis.comparison import Comparison, Difference, Unmatched, diff
from summarystore._analysis.gaps import Tolerance
from summarystore._analysis.nans import Diagnosis, NonfiniteValue, diagnose
from summarystore._analysis.sweep import Sweep, tabulate_sweep

__all__ = [
    "Comparison",
    "Diagnosis",
    "Difference",
    "NonfiniteValue",
    "Sweep",
    "Tolerance",
    "Unmatched",
    "diagnose",
    "diff",
    "tabulate_sweep",
]
