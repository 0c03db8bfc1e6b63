"""Threads, writers, processes and forked children share a run."""

import concurrent.futures
import contextlib
import gc
import time
import uuid

import fsspec
import numpy as np
import pytest

import summarystore as ss
from support import scripts


@pytest.fixture(params=["disk", *[pytest.param(x, marks=pytest.mark.slow) for x in ("s3", "gcs")]])
def logdir(request, tmp_path):
    return tmp_path if request.param == "disk" else request.getfixturevalue(request.param).url


def steps_by_tag(logdir):
    reader = ss.Reader(logdir)
    assert reader.verify() == []
    return {tag: [each.step for each in reader.summaries(tag=tag)] for tag in reader.tags()}


def test_threads_and_writers_lose_and_double_nothing(logdir):
    def work(number):
        writer = writers[number % 3]
        for step in range(300):
            writer.write(step, {f"t{number}": np.full(300, step) if step % 3 else 1.0})
            if step % 100 == number:
                writer.flush()

    with contextlib.ExitStack() as stack, concurrent.futures.ThreadPoolExecutor(9) as threads:
        writers = [stack.enter_context(ss.Writer(logdir, max_queue_bytes=9000)) for _ in range(3)]
        list(threads.map(work, range(9)))
    assert steps_by_tag(logdir) == {f"t{number}": list(range(300)) for number in range(9)}


def test_a_forked_child_writes_its_own_file_and_none_of_its_parents_queue(logdir):
    script = """
    with ss.Writer(logdir, flush_secs=1e9) as writer:
        children = []
        for number in range(4):
            for step in range(100 * number, 100 * number + 100):
                writer.write(step, {"parent": np.full(1000, step)})
            if (child := os.fork()) == 0:
                for step in range(100 if number else 0):
                    writer.write(step, {f"child{number}": 1.0})
                sys.exit()
            children.append(child)
        assert [os.waitpid(child, 0)[1] for child in children] == [0] * 4
        writer.write(400, {"parent": np.zeros(2)})
    """
    _, errors = scripts.run(script, logdir)
    assert "Traceback" not in errors
    children = {f"child{number}": list(range(100)) for number in (1, 2, 3)}
    assert steps_by_tag(logdir) == {"parent": list(range(401)), **children}


def test_multiprocessing_children_need_not_flush(logdir):
    script = """
    import concurrent.futures, multiprocessing
    context = multiprocessing.get_context("fork")
    writer = ss.Writer(logdir, flush_secs=1e9)
    def write(step, tag="pool"):
        writer.write(step, {tag: 1.0})
    def with_a_late_thread():
        write(0, "process")
        threading.Timer(0.5, write, [1, "process"]).start()

    process = context.Process(target=with_a_late_thread)
    process.start(), process.join()
    with context.Pool(2) as pool:  # Leaving the block sends SIGTERM.
        pool.map(write, range(20))
    with concurrent.futures.ProcessPoolExecutor(2, context) as pool:
        list(pool.map(write, range(20), ["executor"] * 20))
    write(0, "parent")
    """
    _, errors = scripts.run(script, logdir)
    assert "Traceback" not in errors
    twenty = list(range(20))
    expected = {"process": [0, 1], "pool": twenty, "executor": twenty, "parent": [0]}
    assert steps_by_tag(logdir) == expected, errors


def test_ending_a_child_at_once_does_not_end_its_parent(tmp_path):
    script = """
    with ss.Writer(logdir) as writer:
        for step in range(50):
            if (child := os.fork()) == 0:
                time.sleep(99)
            os.kill(child, signal.SIGTERM)
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGTERM
            writer.write(step, {"parent": 1.0})
    """
    scripts.run(script, tmp_path)
    assert steps_by_tag(tmp_path) == {"parent": list(range(50))}


def test_processes_that_start_at_the_same_instant_keep_everything(logdir):
    script = """
    time.time = lambda: 1.7e9
    with ss.Writer(logdir) as writer:
        for step in range(100):
            writer.write(step, {sys.argv[2]: 1.0})
    """
    with (
        scripts.started(script, logdir, "a") as first,
        scripts.started(script, logdir, "b") as second,
    ):
        scripts.finish(first), scripts.finish(second)
    assert steps_by_tag(logdir) == {"a": list(range(100)), "b": list(range(100))}


@pytest.mark.slow
def test_writers_and_readers_in_memory_do_not_disturb_each_others_listings():
    """A collection that starts during a listing lets other threads run, as jax's callback does."""
    root = f"memory://{uuid.uuid4().hex}"
    fsspec.filesystem("memory").pipe({f"{root}/other/{number}": b"x" for number in range(3000)})

    def work(number):
        with ss.Writer(f"{root}/{number}") as writer:
            for step in range(10):
                writer.write(step, {"x": 1.0})
                writer.flush()
                assert len(ss.Reader(f"{root}/{number}").summaries()) == step + 1

    def let_others_run(phase, info):
        time.sleep(1e-4)

    with contextlib.ExitStack() as stack, concurrent.futures.ThreadPoolExecutor(4) as threads:
        stack.callback(fsspec.filesystem("memory").rm, root, recursive=True)
        gc.callbacks.append(let_others_run)
        stack.callback(gc.callbacks.remove, let_others_run)
        list(threads.map(work, range(4)))


def test_a_callback_does_not_wait_behind_a_write_that_waits_for_its_device(tmp_path):
    """The eager write fills the queue, and is ready only after the step's callbacks."""
    script = """
    import jax, jax.numpy as jnp
    jax.config.update("jax_num_cpu_devices", 2)  # With one, dispatch would wait for the step.
    with ss.Writer(logdir, max_queue_bytes=1000) as writer:
        @jax.jit
        def step(x):
            def body(i, x):
                writer.write(i, {"callback": x[0]})
                return jnp.tanh(x @ x)
            return jax.lax.fori_loop(0, 20, body, x)
        everywhere = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "all"), jax.P())
        x = jax.device_put(jnp.eye(512), everywhere)
        for number in range(2):
            writer.write(number, {"eager": step(x)})
    """
    scripts.run(script, tmp_path)
    assert steps_by_tag(tmp_path) == {"callback": sorted([*range(20)] * 2), "eager": [0, 1]}
