"""A `Writer` behind other libraries' interfaces, without importing those libraries."""

from summarystore._adapters.metric_writer import MetricWriter

__all__ = ["MetricWriter"]
