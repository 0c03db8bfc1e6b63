"""A number under vmap, pmap or shard_map, or of shape (1,), makes curves."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P
from tensorboard.backend.event_processing import plugin_event_accumulator

from support.ways import jit


@pytest.fixture
def curves(read, tmp_path):
    """Each curve that stock TensorBoard has, which the reader must have too."""

    def curves():
        reader, stock = read(), plugin_event_accumulator.EventAccumulator(str(tmp_path))
        stock.Reload()
        found = {}
        for tag in (
            stock.PluginTagToContent("scalars") if "scalars" in stock.ActivePlugins() else ()
        ):
            (event,) = stock.Tensors(tag)
            found[tag] = np.frombuffer(event.tensor_proto.tensor_content, np.float32).item()
            assert reader.scalars(tag)["value"].tolist() == [found[tag]]
        return found

    return curves


def test_lanes_get_a_curve_each_and_stay_a_tensor(writer, read, curves):
    def f(x):
        writer.write(0, {"loss": x, "one": x[None], "two": jnp.stack([x, x])})

    jit(jax.vmap(f))(jnp.array([5.0, 6.0]))
    writer.write(0, {"eager": np.array([7]), "vector": np.array([1.0, 2.0])})

    assert curves() == {"loss/0": 5, "loss/1": 6, "one/0": 5, "one/1": 6, "eager": 7}
    summary = read().get("loss", 0)
    assert (summary.kind, summary.read().tolist()) == ("tensor", [5, 6])


@pytest.mark.parametrize("check_vma", [True, False])
def test_replicas_get_one_curve_where_their_type_says_so(writer, curves, mesh, check_vma):
    axes = ("data", "model")

    def body(x):
        writer.write(0, {"mean": lax.pmean(x[0], axes), "own": x[0]})

    options = {"in_specs": P(axes), "out_specs": None, "check_vma": check_vma}
    jit(jax.shard_map(body, mesh=mesh, **options))(jnp.arange(8.0))

    means = {"mean": 3.5} if check_vma else {f"mean/{i}": 3.5 for i in range(8)}
    assert curves() == means | {f"own/{i}": i for i in range(8)}


@pytest.mark.parametrize("lanes", [1, 64, 65])
def test_every_lane_makes_a_curve(writer, curves, lanes):
    jit(jax.vmap(lambda x: writer.write(0, {"x": x})))(jnp.ones(lanes))

    assert sorted(curves()) == sorted(["x"] if lanes == 1 else [f"x/{i}" for i in range(lanes)])
