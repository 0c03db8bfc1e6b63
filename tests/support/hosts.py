"""Two real `jax.distributed` processes on loopback, with two devices each."""

import contextlib
import shutil
import socket
import textwrap

import summarystore as ss
from support import scripts

_PRELUDE = """
    import functools
    os.environ["XLA_FLAGS"] += " --xla_force_host_platform_device_count=2"
    os.environ["JAX_PLATFORMS"] = "cpu"
    import jax, jax.numpy as jnp, jaxlib._jax
    from jax import P
    # Left alone, gloo listens on the address that the host name resolves to.
    jaxlib._jax.make_gloo_tcp_collectives = functools.partial(
        jaxlib._jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
    )
    address, rank = sys.argv[2], int(sys.argv[3])
    jax.distributed.initialize(
        address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    mesh = jax.sharding.Mesh(np.array(jax.devices()).reshape(2, 2), ("hosts", "local"))

    def place(array, spec):
        sharding = jax.NamedSharding(mesh, spec)
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

    def opened(run):
        # A folder for each host shows which files are whose. `merged` makes one run of them.
        return ss.Writer(f"{logdir}/{run}/host{rank}")

    X = np.arange(512 * 512, dtype=np.float32).reshape(512, 512)
    x = place(X, P("hosts", "local"))
"""


def run_job(script, logdir):
    """Runs `script` in both processes."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    script = textwrap.dedent(_PRELUDE) + textwrap.dedent(script)
    with contextlib.ExitStack() as stack:
        processes = [
            stack.enter_context(scripts.started(script, logdir, address, rank)) for rank in (0, 1)
        ]
        for process in processes:
            scripts.finish(process)


def merged(target, *folders):
    """A Reader of one run that holds the files below all the folders."""
    target.mkdir(exist_ok=True)
    for folder in folders:
        for path in folder.rglob("*tfevents*"):
            shutil.copy(path, target)
    return ss.Reader(target)
