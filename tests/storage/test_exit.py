"""However a process ends, short of SIGKILL, what it wrote is stored."""

import signal
import threading

import pytest

import summarystore as ss
from support import scripts, servers
from support.buckets import slow

WRITE = """
writer = ss.Writer(logdir, flush_secs=1e9)
for step in range(50):
    writer.write(step, {"loss": 1.0 * step, "x": np.full(50_000, step)})
"""


def assert_all_stored(logdir, count=50):
    reader = ss.Reader(logdir)
    assert reader.scalars("loss")["value"].tolist() == list(range(count))
    assert [summary.read()[-1] for summary in reader.summaries(tag="x")] == list(range(50))
    assert reader.verify() == []


@pytest.fixture(params=["disk", slow("s3"), slow("gcs")])
def logdir(request, tmp_path, monkeypatch):
    if request.param == "disk":
        return tmp_path
    bucket = request.getfixturevalue(request.param)
    for name, endpoint in bucket.environment.items():
        # A name must be resolved, on a thread, which is what fails in a plain exit handler.
        monkeypatch.setenv(name, endpoint.replace("127.0.0.1", "localhost"))
    return f"{bucket.url}/run"


ENDINGS = {
    "return": ("pass", 0),
    "exception": ("raise KeyError", 1),
    "ctrl-c": ("os.kill(os.getpid(), signal.SIGINT); time.sleep(99)", -signal.SIGINT),
    "sigterm": ("os.kill(os.getpid(), signal.SIGTERM); time.sleep(99)", -signal.SIGTERM),
}


@pytest.mark.parametrize(
    ("logdir", "way"),
    [
        *[("disk", way) for way in ENDINGS],
        slow("s3", "exception"),
        slow("s3", "sigterm"),
        slow("gcs", "ctrl-c"),
        slow("gcs", "sigterm"),
    ],
    indirect=["logdir"],
)
def test_the_queue_is_drained_and_the_exit_status_kept(logdir, way):
    ending, status = ENDINGS[way]
    script = "signal.signal(signal.SIGINT, signal.default_int_handler)" + WRITE + ending
    _, errors = scripts.run(script, logdir, status=status)
    assert "summarystore" not in errors
    assert_all_stored(logdir)


EAGER_BESIDE_COMPILED = """
import jax, jax.numpy as jnp
writer = ss.Writer(logdir, flush_secs=1e9)
jax.jit(lambda: writer.write(0, {"compiled": 1.0}))()
slow = jax.jit(lambda x: jax.lax.fori_loop(0, 20, lambda _, y: jnp.tanh(y @ y), x))
x = jnp.eye(512)
for step in range(5):
    x = slow(x)
    writer.write(step, {"eager": x})
"""


@pytest.mark.slow
@pytest.mark.parametrize("way", ["return", "sigterm"])
def test_eager_writes_that_still_wait_for_the_device_are_drained(tmp_path, way):
    ending, status = ENDINGS[way]
    scripts.run(EAGER_BESIDE_COMPILED + ending, tmp_path, status=status)
    assert ss.Reader(tmp_path).steps("eager").tolist() == list(range(5))


def test_threads_and_exit_handlers_can_write_after_the_main_thread_ends(logdir):
    script = f"""
import atexit
ss.Writer
atexit.register(lambda: writer.write(51, {{"loss": 51.0}}))
{WRITE}
def late():
    threading.main_thread().join()
    writer.write(50, {{"loss": 50.0}})
threading.Thread(target=late).start()
"""
    assert scripts.run(script, logdir) == ("", "")
    assert_all_stored(logdir, 52)


def test_an_exit_handler_that_runs_after_ours_can_write(logdir):
    script = """
import atexit
atexit.register(lambda: [writer.write(step, {"loss": 1.0 * step}) for step in (50, 51)])
"""
    assert scripts.run(script + WRITE, logdir) == ("", "")
    assert_all_stored(logdir, 52)


@pytest.mark.parametrize("round", [0, 1, slow(2), slow(3)])
def test_sigterm_drains_wherever_it_interrupts_a_write(tmp_path, round):
    script = """
    def stop(number, frame):
        say(step)
        os._exit(7)
    signal.signal(signal.SIGTERM, stop)
    writer = ss.Writer(logdir, flush_secs=1e9, max_queue_bytes=int(sys.argv[2]))
    for step in range(10**9):
        writer.write(step, {"loss": 1.0})
        if step == 1000:
            say("writing")
    """
    with scripts.started(script, tmp_path, [1 << 14, 1 << 28][round % 2]) as process:
        assert process.stdout.readline() == "writing\n"
        process.terminate()
        output, errors = scripts.finish(process, 7)
    assert errors == ""
    assert ss.Reader(tmp_path).steps()[: int(output)].tolist() == list(range(int(output)))


def test_sigterm_drains_wherever_it_interrupts_a_flush(tmp_path):
    script = """
    signal.signal(signal.SIGTERM, lambda *_: None)
    def signal_after(returns):
        def trace(frame, event, _):
            nonlocal returns
            if event == "return" and (returns := returns - 1) == 0:
                signal.raise_signal(signal.SIGTERM)
            return trace
        sys.settrace(trace)
    with ss.Writer(logdir) as writer:
        for step in range(1, 40):
            writer.write(step, {"loss": 1.0})
            signal_after(step)
            writer.flush()
            sys.settrace(None)
    """
    assert scripts.run(script, tmp_path) == ("", "")


@pytest.mark.slow
def test_sigterm_drains_and_ends_a_process_whose_main_thread_is_stuck_in_c(s3):
    script = """
import ctypes
libc, mutex = ctypes.CDLL(None), (ctypes.c_char * 128)()
libc.pthread_mutex_init(mutex, None)
libc.pthread_mutex_lock(mutex)
threading.Timer(0.5, say, ["stuck"]).start()
libc.pthread_mutex_lock(mutex)
"""
    with scripts.started(WRITE + script, s3.url) as process:
        assert process.stdout.readline() == "stuck\n"
        process.terminate()
        scripts.finish(process, -signal.SIGTERM)
    assert_all_stored(s3.url)


def test_a_job_that_survives_its_own_handler_goes_on_writing(tmp_path):
    script = f"""
signal.signal(signal.SIGTERM, lambda *_: say(len(ss.Reader(logdir).steps())))
{WRITE}
signal.raise_signal(signal.SIGTERM)
writer.write(50, {{"loss": 50.0}})
signal.raise_signal(signal.SIGTERM)
"""
    assert scripts.run(script, tmp_path) == ("50\n51\n", "")
    assert_all_stored(tmp_path, 51)


def test_a_handler_installed_between_two_writers_runs_after_the_drain(tmp_path):
    script = """
first = ss.Writer(logdir)
signal.signal(signal.SIGTERM, lambda *_: os._exit(7))
first.close()
"""
    scripts.run(script + WRITE + "signal.raise_signal(signal.SIGTERM)", tmp_path, status=7)
    assert_all_stored(tmp_path)


def test_an_event_loop_keeps_its_signal_handler(tmp_path):
    script = """
    import asyncio
    async def main():
        stop = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
        ss.Writer(logdir).write(0, {"loss": 1.0})
        os.kill(os.getpid(), signal.SIGTERM)
        await stop.wait()
        os._exit(0)
    asyncio.run(main())
    """
    scripts.run(script, tmp_path)
    assert ss.Reader(tmp_path).steps().tolist() == [0]


def test_a_later_handler_that_calls_ours_drains_and_ends_the_process(tmp_path):
    script = """
earlier = signal.signal(signal.SIGTERM, lambda *signal: (say("mine"), earlier(*signal)))
ss.Writer(logdir)
signal.raise_signal(signal.SIGTERM)
"""
    assert scripts.run(WRITE + script, tmp_path, status=-signal.SIGTERM) == ("mine\n", "")
    assert_all_stored(tmp_path)


@pytest.mark.parametrize("order", ["{handler}{write}", "{write}{handler}"], ids=["first", "later"])
def test_a_handler_in_c_still_runs(tmp_path, order):
    handler = "\nimport faulthandler; faulthandler.register(signal.SIGTERM, chain=True)\n"
    script = order.format(handler=handler, write=WRITE)
    script += "signal.raise_signal(signal.SIGTERM); time.sleep(99)"
    _, errors = scripts.run(script, tmp_path, status=-signal.SIGTERM)
    assert "most recent call first" in errors
    assert_all_stored(tmp_path)


@pytest.mark.slow
def test_sigterm_ends_the_process_during_an_outage_and_says_what_is_safe(s3, proxied):
    proxy = proxied(s3)
    script = """
    ss.Writer(logdir).write(0, {"loss": 1.0})
    say("written")
    time.sleep(99)
    """
    with scripts.started(script, s3.url) as process:
        assert process.stdout.readline() == "written\n"
        proxy.outage = "silent"
        process.terminate()
        _, errors = scripts.finish(process, -signal.SIGTERM)
    assert "What flush() acknowledged is safe" in errors


OFF_THE_MAIN_THREAD = f"""
def train():
    exec({WRITE!r}, globals())
    if "then on the main thread" in sys.argv:
        return
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(99)
thread = threading.Thread(target=train)
thread.start(), thread.join()
second = ss.Writer(logdir)
os.kill(os.getpid(), signal.SIGTERM)
time.sleep(99)
"""


@pytest.mark.parametrize("how", ["alone", "then on the main thread"])
def test_sigterm_drains_a_writer_that_was_opened_on_another_thread(tmp_path, how):
    assert scripts.run(OFF_THE_MAIN_THREAD, tmp_path, how, status=-signal.SIGTERM) == ("", "")
    assert_all_stored(tmp_path)


@pytest.mark.slow
def test_sigterm_waits_for_the_steps_that_have_been_dispatched(tmp_path):
    script = """
    import jax, jax.numpy as jnp
    writer = ss.Writer(logdir)
    @jax.jit
    def train(step, x):
        x = jax.lax.fori_loop(0, 4, lambda _, y: jnp.tanh(y @ y), x)
        writer.write(step, {"loss": x.mean()})
        return x
    both = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:2], "d"), jax.P())
    x = train(0, jax.device_put(jnp.ones((400, 400)), both)).block_until_ready()
    for step in range(1, 8):
        x = train(step, x)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(99)
    """
    scripts.run(script, tmp_path, status=-signal.SIGTERM)
    assert ss.Reader(tmp_path).steps().tolist() == list(range(8))


LOSE_A_WRITE = """
import resource
os.environ["SUMMARYSTORE_RETRY_SECS"] = "0.1"
def lose_a_write():
    writer = ss.Writer(logdir)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
    writer.write(0, {"x": np.ones(10_000)})
    return writer
"""


def test_a_failed_drain_fails_the_process_and_spares_its_other_exit_handlers(tmp_path):
    script = "import atexit; atexit.register(print, 'tidied up')" + LOSE_A_WRITE + "lose_a_write()"
    output, errors = scripts.run(script, tmp_path, status=120)
    assert output == "tidied up\n"
    assert "data is missing" in errors
    assert "File too large" in errors
    assert "Traceback" not in errors


def test_a_failed_write_of_a_late_exit_handler_fails_the_process(tmp_path):
    script = """
import atexit
atexit.register(lambda: writer.write(0, {"x": np.ones(10_000)}))
writer = ss.Writer(logdir)
import resource
resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
"""
    assert "data is missing" in scripts.run(script, tmp_path, status=120)[1]


def test_a_failed_drain_fails_a_child_of_multiprocessing(tmp_path):
    script = """
import multiprocessing
child = multiprocessing.get_context("fork").Process(target=lose_a_write)
child.start(), child.join()
say(child.exitcode)
"""
    assert scripts.run(LOSE_A_WRITE + script, tmp_path)[0] == "120\n"


@pytest.mark.slow
def test_a_compiled_write_to_a_closed_writer_fails_the_process(tmp_path):
    script = """
    with ss.Writer(logdir) as writer:
        step = ss.jit(lambda x: writer.write(0, {"x": x}))
        step(1.0)
    step(2.0)
    """
    assert "wrote 'x' to a closed writer" in scripts.run(script, tmp_path, status=120)[1]


def test_sigterm_is_left_alone_on_request_and_after_the_last_close(tmp_path):
    script = """
    def is_default():
        return signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    with ss.Writer(logdir, handle_signals=False):
        assert is_default()
    thread = threading.Thread(target=lambda: ss.Writer(logdir).close())
    thread.start(), thread.join()
    assert is_default()
    with ss.Writer(logdir):
        ss.Writer(logdir).close()
        assert not is_default()
    assert is_default() and signal.set_wakeup_fd(-1) == -1
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with ss.Writer(logdir):
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_IGN
    """
    assert scripts.run(script, tmp_path) == ("", "")


PREEMPTED = """
import jax
from jax.experimental.multihost_utils import reached_preemption_sync_point
import ctypes
def handler():
    action = (ctypes.c_size_t * 64)()
    ctypes.CDLL(None).sigaction(signal.SIGTERM, None, action)
    return action[0]
order, address, index = sys.argv[2:]
def distribute():
    jax.distributed.initialize(address, 2, int(index), coordinator_bind_address=address)
if order.startswith("jax first"):
    distribute()
writer = ss.Writer(logdir, flush_secs=1e9)
ours = handler()
if not order.startswith("jax first"):
    distribute()
if order.endswith("then C"):
    import faulthandler
    faulthandler.register(signal.SIGTERM, chain=True)
while order in ("writer first", "closed") and handler() != ours:
    time.sleep(0.01)  # Until the watcher has seen that jax took the signal.
writer.write(0, {"host" + index: 1.0})
if order == "closed":
    writer.close()
say("ready")
for step in range(10**6):
    if reached_preemption_sync_point(step):
        break
    time.sleep(0.02)
say("checkpoint", step)
sys.stdin.read()
os._exit(0)
"""


@pytest.mark.slow
@pytest.mark.parametrize("order", ["jax first", "jax first, then C", "writer first", "closed"])
def test_jax_reaches_its_preemption_checkpoint_and_the_queue_is_drained(s3, order, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    arguments = (PREEMPTED, s3.url, order, f"127.0.0.1:{servers.free_port()}")
    with scripts.started(*arguments, 0) as first, scripts.started(*arguments, 1) as second:
        watchdog = threading.Timer(180, lambda: (first.kill(), second.kill()))
        watchdog.daemon = True
        watchdog.start()
        assert [first.stdout.readline(), second.stdout.readline()] == ["ready\n"] * 2
        second.terminate()
        checkpoint = first.stdout.readline()
        assert checkpoint.startswith("checkpoint")
        assert second.stdout.readline() == checkpoint
        watchdog.cancel()
        scripts.eventually(lambda: "host1" in ss.Reader(s3.url).tags())


@pytest.mark.slow
def test_collected_writes_that_are_left_at_exit_fail_the_process(tmp_path):
    script = """
    with ss.Writer(logdir) as writer:
        _, pending = ss.collect(lambda: writer.write(0, {"x": 1.0}))()
    """
    assert "never stored: 'x'" in scripts.run(script, tmp_path, status=120)[1]
