"""A `Writer` behind other libraries' interfaces, so that a program moves by its import line.

`summary_writer` stands in for torch, tensorboardX and flax, and `metric_writer` for CLU. Neither
imports those libraries. `conventions` translates their arguments and imitates their previews, and
`ready_made` translates their protocol buffers. `run_folder` holds the open writers of a
`SummaryWriter`, and `embeddings` writes the projector's files.
"""

from summarystore._adapters.metric_writer import MetricWriter
from summarystore._adapters.summary_writer import SummaryWriter

__all__ = ["MetricWriter", "SummaryWriter"]
