"""Two adjustments to TensorBoard's own Python loader, which feeds the stock dashboards.

That loader is the one used for s3://, `--logdir_spec` and `--load_fast=false`. If TensorBoard
is not as expected, each adjustment leaves it as it is.
"""

import argparse
import importlib
import logging

_logger = logging.getLogger(__name__)

_STUB_READER = "tensorboard.compat.tensorflow_stub.pywrap_tensorflow"


def fix_flags(flags: argparse.Namespace) -> None:
    """Makes TensorBoard follow every file of a run, unless the user has said otherwise.

    By default it follows only the file whose name sorts last, and so misses what other hosts and
    forked children write, and any segment that arrives after a later one.
    """
    if getattr(flags, "reload_multifile", False) is None:
        flags.reload_multifile = True


def speed_up_checksum() -> bool:
    """Swaps the loader's pure-Python CRC-32C for a native one, and says whether it did."""
    try:
        from crc32c import crc32c

        reader = importlib.import_module(_STUB_READER)
        sample = bytes(range(256))
        if reader.crc32c(sample) != crc32c(sample):
            raise ValueError("its checksum is no longer plain CRC-32C")
    except Exception as error:
        _logger.warning("TensorBoard keeps its own checksum, so large logs load slowly: %s", error)
        return False
    vars(reader)["crc32c"] = crc32c
    return True
