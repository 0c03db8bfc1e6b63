"""Interrupts, forks and slips of the caller cost nothing, or are told."""

import pickle
import warnings

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import summarystore as ss
from support import scripts


@pytest.mark.parametrize(
    "number", [float, np.float32, np.float64, np.array, ml_dtypes.bfloat16, jnp.array]
)
def test_a_whole_float_is_a_step_and_no_other_float_is(tmp_path, number):
    with ss.Writer(tmp_path) as writer:
        writer.write(number(4096.0), {"loss": 1.0})
        for step in (1.5, np.nan, np.inf):
            with pytest.raises(TypeError, match=r"step for 'loss'.*Pass one integer"):
                writer.write(number(step), {"loss": 1.0})

    assert ss.Reader(tmp_path).steps().tolist() == [4096]


def test_a_tag_that_changes_kind_is_warned_of_once_and_stored(tmp_path):
    values = [1.0, ss.Histogram(np.arange(9.0)), 2.0, "text"]
    with pytest.warns(RuntimeWarning) as caught, ss.Writer(tmp_path) as writer:
        for step, value in enumerate(values):
            writer.write(step, {"a": value, "steady": 1.0})

    (warning,) = caught
    assert "'a' was written as scalar and now as histogram" in str(warning.message)
    kinds = [summary.kind for summary in ss.Reader(tmp_path).summaries(tag="a")]
    assert kinds == ["scalar", "histogram", "scalar", "text"]


def test_another_dtype_or_shape_is_no_other_kind(tmp_path):
    with warnings.catch_warnings(record=True) as caught, ss.Writer(tmp_path) as writer:
        for value in (1.0, 2, np.longdouble(3)):
            writer.write(0, {"number": value, "array": np.full(int(value) + 1, value)})

    assert caught == []


def test_an_interrupt_at_any_call_of_a_write_leaks_no_room(tmp_path):
    script = """
    def interrupt_after(calls):
        def trace(frame, event, _):
            nonlocal calls
            # Python runs signal handlers where a call returns.
            if event == "return" and "summarystore" in frame.f_code.co_filename:
                if (calls := calls - 1) < 0:
                    raise KeyboardInterrupt
            return trace
        sys.settrace(trace)

    with ss.Writer(logdir, max_queue_bytes=1 << 16) as writer:
        for value in (np.ones(100), 1.0):
            for calls in range(10**6):
                try:
                    interrupt_after(calls)
                    writer.write(0, {type(value).__name__: value})
                    break
                except KeyboardInterrupt:
                    pass
                finally:
                    sys.settrace(None)
                writer.write(calls, {"larger than the queue": np.ones(1 << 14)})
            say(calls)
    """
    output, _ = scripts.run(script, tmp_path)

    interrupts = list(map(int, output.split()))
    assert min(interrupts) > 3
    assert len(ss.Reader(tmp_path).summaries(tag="larger than the queue")) == sum(interrupts)


def test_children_forked_beside_a_busy_writer_store_their_writes(tmp_path):
    script = """
    sys.setswitchinterval(1e-5)
    with ss.Writer(logdir) as writer:
        for step in range(20):
            writer.write(step, {"parent": [np.ones(8)] * 100})
            if (child := os.fork()) == 0:
                signal.alarm(60)
                writer.write(step, {"child": np.ones(4)}, stats_every=1)
                writer.flush()
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
    """
    scripts.run(script, tmp_path)

    assert ss.Reader(tmp_path).steps("child").tolist() == list(range(20))


def test_a_pickled_writer_writes_from_another_process(tmp_path):
    with ss.Writer(tmp_path / "run") as writer:
        (tmp_path / "pickle").write_bytes(pickle.dumps(writer))
        writer.write(0, {"x": 1.0})
    script = """
    import pickle
    writer = pickle.load(open(logdir + "/pickle", "rb"))
    assert len(os.listdir(logdir + "/run")) == 1
    writer.write(1, {"x": 2.0})
    """
    scripts.run(script, tmp_path)

    assert ss.Reader(tmp_path).scalars("x")["value"].tolist() == [1, 2]


def test_only_those_who_need_them_get_tricks_on_the_whole_process(tmp_path):
    script = """
    finders = list(sys.meta_path)
    ss.Writer, ss.Image, ss.Reader
    assert sys.meta_path == finders
    import jax
    from jax._src.dispatch import RuntimeTokenSet as tokens
    methods = dict(vars(tokens))
    with ss.Writer(logdir, handle_signals=False) as writer:
        ss.jit(lambda x: writer.write(0, {"x": x}))(1.0)
        writer.write(jax.numpy.int32(1), {"x": jax.numpy.ones(()) + 1})
        assert "summarystore-signals" not in [thread.name for thread in threading.enumerate()]
    assert dict(vars(tokens)) == methods
    assert not any("summarystore._" in repr(finder) for finder in sys.meta_path)
    """
    scripts.run(script, tmp_path)

    assert ss.Reader(tmp_path).steps().tolist() == [0, 1]
