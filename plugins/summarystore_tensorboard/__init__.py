"""The summarystore tab for TensorBoard.

The page is the ES modules in `static/`. It asks the routes for data, and they read the logs through
summarystore's public API alone. A request passes through these modules:

    plugin -> routes -> the route's own module -> library -> ss.Reader

`routes` lists each route with its module, and `web` parses their parameters and builds their
responses. The reader selects, checks and compares. What the routes add is the fitting of its
answers to a screen: `steps` divides steps into columns, `heatmap` shrinks arrays, and `media`
draws pictures.

TensorBoard imports this module at every start, and will not start if that fails. So it imports
nothing of ours until it is asked to, and then turns any failure into a warning.
"""

import argparse
import logging

from tensorboard.plugins import base_plugin

__all__ = ["Loader"]

_logger = logging.getLogger(__name__)


class Loader(base_plugin.TBLoader):
    """The target of the `tensorboard_plugins` entry point."""

    def fix_flags(self, flags: argparse.Namespace) -> None:
        """Adjust TensorBoard's own loader, before it starts to read."""
        try:
            from summarystore_tensorboard import stock

            stock.fix_flags(flags)
            stock.speed_up_checksum()
        except Exception:
            _logger.warning("summarystore left TensorBoard's own loader as it is.", exc_info=True)

    def load(self, context: base_plugin.TBContext) -> base_plugin.TBPlugin:
        """Make the plugin. If this raises, TensorBoard logs it and goes on without the tab."""
        from summarystore_tensorboard.plugin import Plugin

        return Plugin(context)
