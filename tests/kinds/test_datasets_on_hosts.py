"""Fields, sizes and masks of a batch that two `jax.distributed` processes hold between them."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import summarystore as ss
from support import hosts

pytestmark = pytest.mark.slow

_JOB = """
    pixels = np.arange(4 * 4 * 6 * 3).reshape(4, 4, 6, 3).astype(np.uint8)
    sizes, ids = np.int32([[4, 6], [1, 1], [3, 2], [1, 5]]), np.int32([3, -1, 1, 0])
    batch = [place(x, P("hosts")) for x in (pixels, sizes, ids, np.float32(ids) / 2)]

    def write(writer, pixels, sizes, ids, scores):
        items = {"names": list("abcd"), "ids": ids}
        fields = {"place": list("wxyz"), "score": scores}
        masks, boxes = {"m": pixels[..., 0]}, {"b": jnp.tile(sizes, 2)[:, None]}
        image = ss.Image(pixels, sizes=sizes, masks=masks, boxes=boxes, fields=fields, **items)
        writer.write(0, {"image": image, "table": ss.Table(fields, **items)})

    for run, way in {"eager": write, "jax.jit": jax.jit(write), "ss.jit": ss.jit(write)}.items():
        with ss.Writer(f"{logdir}/{run}") as writer:
            way(writer, *batch)
"""

PIXELS = np.arange(4 * 4 * 6 * 3).reshape(4, 4, 6, 3).astype(np.uint8)


@pytest.fixture(scope="module")
def logdir(tmp_path_factory):
    logdir = tmp_path_factory.mktemp("hosts")
    hosts.run_job(_JOB, logdir)
    return logdir


@pytest.mark.parametrize("run", ["eager", "jax.jit", "ss.jit"])
def test_each_item_is_stored_once_with_all_that_is_its_own(logdir, run):
    reader = ss.Reader(logdir / run)
    for tag in ("image", "table"):
        table = {name: column.tolist() for name, column in reader.table(tag).items()}
        assert (table["name"], table["place"]) == (["d", "b", "a"], ["w", "y", "z"])
        assert table["score"] == [1.5, 0.5, 0]
    image = reader.get("image", 0)
    assert_array_equal(image.read(1), PIXELS[2, :3, :2], strict=True)
    assert_array_equal(image.arrays.read("masks/m", 2), PIXELS[3, :1, :5, 0], strict=True)
    assert image.arrays["boxes/b"][:, 0, 2:].tolist() == [[4, 6], [3, 2], [1, 5]]
    assert (reader.losses, reader.done("image")) == ([], {"a", "b", "d"})
