"""What needs a process of its own: import order, one core, exit, and the public fallback."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import summarystore as ss
from support import missing, scripts, ways


def run(script, logdir):
    scripts.run(f"\n        {ways.SOURCE}{script}", logdir)


@ways.cases(
    "start",
    once={
        "jax first": "import jax; writer = ss.Writer(logdir)",
        "classes first": "ss.Writer, ss.Image; import jax; writer = ss.Writer(logdir)",
        "writer first": "writer = ss.Writer(logdir); "
        "writer.write(0, {'a': [np.ones(2)]}, on_nonfinite=True); "
        "writer.tap(0, 'b', 1, grad=True); writer.flush(); assert 'jax' not in sys.modules; "
        "import importlib.util; importlib.util.find_spec('jax'); import jax.numpy",
    },
)
def test_writers_and_wrappers_are_jit_arguments_whichever_is_imported_first(tmp_path, start):
    script = f"""
        {start}
        assert not any("summarystore._" in repr(x) for x in [*sys.meta_path, jax.__loader__])
        for step, library in enumerate([jax, ss]):
            f = library.jit(lambda writer, values: writer.write(step, values))
            f(writer, {{"x": ss.Sharded(ss.Image(np.ones((2, 2))))}})
    """
    run(script, tmp_path)

    assert [summary.kind for summary in ss.Reader(tmp_path).summaries(tag="x")] == ["image"] * 2


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.slow
def test_large_leaves_do_not_deadlock_on_one_core(tmp_path, devices):
    if not hasattr(os, "sched_setaffinity"):
        missing("os.sched_setaffinity")
    script = f"""
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        os.environ["XLA_FLAGS"] += " --xla_force_host_platform_device_count={devices}"
        import jax, jax.numpy as jnp
        sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "d"), jax.P("d"))
        x = jnp.zeros(16 << 20, device=sharding)
        with ss.Writer(logdir, max_queue_bytes=1 << 20) as writer:
            f = jit(lambda step, x: writer.tap(step, "jit", x + 1), donate_argnums=1)
            for step in range(2):
                x = f(step, x)
                writer.write(step, {{"eager": x}})
    """
    run(script, tmp_path)

    found = {(s.tag, s.step, s.stats.min, s.stats.max) for s in ss.Reader(tmp_path).summaries()}
    assert found == {(tag, i, i + 1, i + 1) for tag in ("jit", "eager") for i in range(2)}


@pytest.mark.slow
def test_steps_still_running_at_exit_are_stored_and_counted(tmp_path):
    script = """
        writer = ss.Writer(logdir, max_nonfinite=1)
        import jax, jax.numpy as jnp
        sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:2], "d"), jax.P("d"))

        @jit
        def f(step, x):
            x = jnp.tanh(x @ x)
            writer.write(step, {"x": x[0, 0] / 0}, every=9, on_nonfinite=True)
            return x

        x = jnp.ones((400, 400), device=sharding)
        for step in range(10):
            x = f(step, x)
    """
    run(script, tmp_path)

    assert ss.Reader(tmp_path).steps().tolist() == [0, 1, 9]
    command = [sys.executable, "-m", "summarystore", "nans", tmp_path]
    assert (
        "7 non-finite steps from 2 to 8"
        in subprocess.run(command, capture_output=True, text=True).stdout
    )


@pytest.mark.slow
@ways.once
def test_the_public_route_stores_the_same_data(tmp_path):
    """Runs other tests of this folder as if jax had moved an internal."""
    script = """
        import jax._src.callback, pytest
        internal = jax._src.callback._callback_op_sharding
        del jax._src.callback._callback_op_sharding
        with ss.Writer(logdir + "-first") as writer:
            jax.make_jaxpr(lambda x: writer.write(0, {"x": x}))(1.0)
        # summarystore has looked for it by now, and jax itself needs it to compile.
        jax._src.callback._callback_op_sharding = internal
        with ss.Writer(logdir + "-large") as writer:
            write = lambda x: writer.write(0, {"x": x})
            with pytest.raises(ss.SummaryStoreError, match="'x' has 262,144 bytes.*can deadlock"):
                jax.jit(write)(np.ones(1 << 16, np.float32))
            ss.jit(write)(np.ones(1 << 16, np.float32))
        assert ss.Reader(logdir + "-large").get("x", 0).read().sum() == 1 << 16
        sys.exit(pytest.main(["-q", "-x", "-p", "no:cacheprovider", "--basetemp", *sys.argv[1:]]))
    """
    here = Path(__file__).parent
    # Older jax, which never takes this route, refuses io_callback in a nested shard_map.
    nests = jax.__version_info__ >= (0, 10)
    _, errors = scripts.run(
        script,
        tmp_path / "inner",
        here / "test_tap.py",
        here / "test_transformations.py::TestVmap",
        here / "test_transformations.py::test_a_write_is_stored_once_for_each_call",
        here / "test_schedule.py::test_a_nonfinite_leaf_makes_the_whole_write_due",
        here / "test_shards.py::test_one_function_follows_each_sharding_it_is_called_with",
        here / "test_shards.py::test_shards_are_written_under_set_mesh",
        here / "test_shards.py::test_pmap_stacks_by_device",
        *[here / "test_order.py::test_writes_tie_where_their_order_cannot_be_known"] * nests,
    )

    assert "go through jax.experimental.io_callback" in errors


@ways.once
def test_only_one_module_imports_private_parts_of_jax():
    package = Path(ss.__file__).parent
    importers = [p.name for p in package.rglob("*.py") if "jax._src" in p.read_text("utf-8")]

    assert len(importers) == 1, importers
