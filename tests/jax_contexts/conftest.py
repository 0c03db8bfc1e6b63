import threading

import jax
import numpy as np
import pytest
from jax.sharding import Mesh

from support.ways import WAYS, devices


@pytest.fixture(autouse=True, params=WAYS)
def way(request, monkeypatch):
    """Runs a test with `jax.jit` and with `summarystore.jit`, unless `support.ways` marks it."""
    monkeypatch.setenv("WAY", request.param)
    return request.param


@pytest.fixture
def programs(caplog):
    """Gives the number of programs that jax has compiled for the functions of a name."""
    with jax.log_compiles():
        yield lambda name: sum(m.startswith(f"Compiling jit({name})") for m in caplog.messages)


@pytest.fixture
def mesh():
    return Mesh(np.array(devices(8)).reshape(4, 2), ("data", "model"))


class Hold:
    """Keeps two devices busy until released. On one CPU device, dispatch itself would wait."""

    def __init__(self):
        self.mesh = Mesh(np.array(devices(2)), ("data",))
        self.released = threading.Event()
        self.timed_out = False

    def place(self, array):
        return jax.device_put(array, jax.NamedSharding(self.mesh, jax.P("data")))

    def add_one(self, x):
        def wait():
            self.timed_out |= not self.released.wait(30)
            return np.float32(1)

        def body(x):
            return x + jax.pure_callback(wait, jax.ShapeDtypeStruct((), np.float32))

        return jax.shard_map(body, mesh=self.mesh, in_specs=jax.P("data"), out_specs=jax.P("data"))(
            x
        )


@pytest.fixture
def hold():
    """Fails the test if anything waits for the devices before `hold.released` is set."""
    hold = Hold()
    yield hold
    hold.released.set()
    assert not hold.timed_out
