"""The summarystore tab for TensorBoard.

TensorBoard imports this module at every start and will not start if that fails, so it imports
nothing of ours until asked, and then turns any failure into a warning.
"""

import argparse
import logging

from tensorboard.plugins import base_plugin

__all__ = ["Loader"]

_logger = logging.getLogger(__name__)


class Loader(base_plugin.TBLoader):
    """The target of the `tensorboard_plugins` entry point."""

    def fix_flags(self, flags: argparse.Namespace) -> None:
        try:
            from summarystore_tensorboard import stock

            stock.fix_flags(flags)
            stock.speed_up_checksum()
        except Exception:
            _logger.warning("summarystore left TensorBoard's own loader as it is.", exc_info=True)

    def load(self, context: base_plugin.TBContext) -> base_plugin.TBPlugin:
        # If this raises, TensorBoard logs it and goes on without the tab.
        from summarystore_tensorboard.plugin import Plugin

        return Plugin(context)
