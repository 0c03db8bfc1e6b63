"""Two real `jax.distributed` processes on loopback, with two devices each."""

import textwrap

import numpy as np
import pytest

import summarystore as ss
from support import ways
from support.hosts import merged, run_job

_JOB = """
    def in_shard_map(writer, step, x):
        body = lambda step, x: writer.write(step, {"x": ss.Sharded(x, P("hosts"))})
        jax.shard_map(body, mesh=mesh, in_specs=(P(), P("hosts")), out_specs=None)(step, x)

    writes = {
        "inferred": lambda writer, step, x: writer.write(step, {"x": ss.Sharded(x)}),
        "spec": lambda writer, step, x: writer.write(step, {"x": ss.Sharded(x, P("hosts"))}),
        "shard_map": in_shard_map,
    }
    rows = place(X, P("hosts"))
    for run, write in writes.items():
        with opened(run) as writer:
            f = jit(functools.partial(write, writer)).lower(0, rows).compile()
            assert "all-gather" not in f.as_text(), run
            f(0, rows)
    with opened("eager") as writer:
        writer.write(0, {"x": x})

    with ss.Writer(f"{logdir}/once") as writer:
        replicated = place(X[0], P())
        writer.write(0, {"eager": replicated})
        f = jit(lambda w, x, r: w.write(0, {"gathered": x, "jit": r, "marked": ss.Sharded(r)}))
        f(writer, x, replicated)
        jax.grad(lambda x: writer.tap(0, "unjitted", ss.Sharded(x)).sum())(x)
        jax.pmap(lambda v: writer.tap(0, "pmap", v))(np.array([2 * rank, 2 * rank + 1]))
        local = jax.sharding.Mesh(jax.local_devices(), "d")
        body = lambda v: writer.write(0, {"local": v[0]})
        jit(jax.shard_map(body, mesh=local, in_specs=P("d"), out_specs=None))(np.full(2, rank))

    with ss.Writer(f"{logdir}/images") as writer:
        pixels = place(np.arange(48, dtype=np.uint8).reshape(4, 2, 2, 3), P("hosts", "local"))
        ids = place(np.array([3, -1, 1, 0]), P("hosts"))
        jit(writer.write)(0, {"x": ss.Sharded(ss.Image(pixels, names=list("abcd"), ids=ids))})
        writer.write(1, {"x": ss.Image(pixels, names=list("abcd"), ids=ids)})
        writer.write(2, {"x": ss.Image(pixels, names=list("abcd"))})

    with ss.Writer(f"{logdir}/histogram") as writer:
        jit(writer.write)(0, {"x": ss.Histogram(x, buckets=4)})
        writer.write(1, {"x": ss.Histogram(x, buckets=4)})

    with ss.Writer(f"{logdir}/nan", max_nonfinite=1) as writer:
        watch = {"every": 100, "on_nonfinite": True}

        @jit
        def f(step, x):
            x = writer.tap(step, "clean", ss.Sharded(x), **watch)
            x = jnp.where((step >= 3) & (x == X[400, 7]), jnp.nan, x)
            x = writer.tap(step, "z", ss.Sharded(x), **watch)
            writer.write(step, {"loss": x.sum()}, **watch)
            return x

        for step in range(1, 6):
            if rank == 0:
                for _ in range(10):  # The processes need not count alike.
                    writer.write(step, {"rate": 0.1})
            writer.write(step, {"eager": f(step, x)}, **watch)

    with ss.Writer(f"{logdir}/uneven") as writer:
        def train(step, x):
            x = jax.lax.fori_loop(0, 25, lambda _, x: jnp.cos(x), x)
            return step + 1, x, x.mean()

        train, step, y = jit(train), place(np.array(0, np.int32), P()), x
        for _ in range(4):
            step, y, loss = train(step, y)
            if rank == 0:  # Only here is the step ready when it is written.
                assert abs(float(loss) - 0.739085) < 1e-3
            values = {"y": y, "buckets": ss.Histogram(y), "rank": 1.0 * rank}
            writer.write(step, values, every=2, stats_every=1, on_nonfinite=True)

    with ss.Writer(f"{logdir}/layers") as writer:
        def layers(step, x):
            layer = lambda x, _: (writer.tap(step, "x", x + 1, every=2, stats_every=1), None)
            jax.lax.scan(layer, x, length=2)

        layers = jit(layers)
        for step in range(2):
            layers(step, x)
        by_row = lambda x: writer.write(0, {"rows": x}, every=None, stats_every=1, stats_axis=0)
        jit(by_row)(x)
        by_row(x)
        f = jax.pmap(ss.collect(lambda v: writer.tap(0, "pmap", v)))
        f(np.array([2 * rank, 2 * rank + 1]))[1].store()
"""

_ATTEMPT = """
    for attempt in range(2):
        with opened(f"retried/{attempt}") as writer:
            jit(lambda x: writer.write(0, {"jit": ss.Sharded(x)}))(x + attempt)
            writer.write(0, {"eager": x + attempt})
"""

_LEAD_HOST_ONLY = """
    import pytest
    backwards = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[::-1], "d"), P())
    row = jax.make_array_from_callback((8,), backwards, X[0, :8].__getitem__)
    with ss.MetricWriter(f"{logdir}/lead", just_logging=rank != 0) as writer:
        writer.write_scalars(0, {"loss": row.mean(), "last": row[-1:]})
        writer.write_histograms(0, {"buckets": row}, {"buckets": 2})
        writer.write_summaries(0, {"tree": {"row": row, "list": [ss.Sharded(row)]}})
        for name, refused in {
            "sharded": lambda: writer.write_histograms(0, {"weights": x}),
            "jit": lambda: jit(lambda x: writer.write_scalars(0, {"sum": x.sum()}))(x),
        }.items():
            try:
                refused()
            except ValueError as error:
                with open(f"{logdir}/{name}{rank}.txt", "w") as file:
                    file.write(str(error))
        assert float(x.max()) == X.max()  # The hosts' collectives still pair up.

    loss, last, step = row.mean(), row[-1:], row[3].astype(int)
    if rank == 0:
        with ss.Writer(f"{logdir}/guarded/writer") as writer:
            writer.write(0, {"loss": loss, "row": row})
        with ss.SummaryWriter(f"{logdir}/guarded/torch") as writer:
            writer.add_scalar("loss", loss, 0)
            writer.add_histogram("row", row, 0, bins=2)
            with pytest.raises(ValueError, match="'weights' is sharded over several hosts"):
                writer.add_histogram("weights", x, 0)
        with ss.SummaryWriter(f"{logdir}/own_runs") as writer:
            writer.add_scalars("curves", {"last": last}, step)
            writer.add_hparams({"rate": loss}, {"last": last}, run_name="trial", global_step=step)
            with pytest.raises(ValueError, match="'curves/all' is sharded over several hosts"):
                writer.add_scalars("curves", {"all": x}, 0)
"""

X = np.arange(512 * 512, dtype=np.float32).reshape(512, 512)


pytestmark = pytest.mark.slow


def run_in_both_ways(script, logdir):
    """Starts the hosts once. They run `script` with a `logdir` and a `jit` for each way."""
    loop = f"""
    {ways.SOURCE}
    for way in {ways.WAYS}:
        os.environ["WAY"], logdir = way, f"{{sys.argv[1]}}/{{way}}"
    """
    run_job(loop + textwrap.indent(script, "    "), logdir)
    return logdir


@pytest.fixture(scope="module")
def first_jobs(tmp_path_factory):
    return run_in_both_ways(_JOB + _ATTEMPT + _LEAD_HOST_ONLY, tmp_path_factory.mktemp("hosts"))


@pytest.fixture(scope="module")
def restarted_jobs(tmp_path_factory):
    return run_in_both_ways(_ATTEMPT, tmp_path_factory.mktemp("restarted"))


@pytest.fixture
def job(first_jobs, way):
    return first_jobs / way


@pytest.mark.parametrize("run", ["inferred", "spec", "shard_map", "eager"])
def test_each_host_writes_half_of_a_sharded_array(job, tmp_path, run):
    reader = merged(tmp_path, job / run)

    (summary,) = reader.summaries()
    np.testing.assert_array_equal(summary.read(), X)
    assert reader.losses == []
    for host in ("host0", "host1"):
        size = sum(path.stat().st_size for path in (job / run / host).iterdir())
        assert 0.5 <= size / X.nbytes < 0.52


def test_global_values_are_stored_once_and_local_ones_by_each_host(job):
    reader = ss.Reader(job / "once")
    found = {tag: [s.read().tolist() for s in reader.summaries(tag=tag)] for tag in reader.tags()}

    assert found["eager"] == found["jit"] == found["marked"] == [X[0].tolist()]
    assert found["gathered"] == found["unjitted"] == [X.tolist()]
    assert found["pmap"] == [[0, 1, 2, 3]]
    assert sorted(found["local"]) == [[0, 0], [1, 1]]
    assert reader.losses == []


def test_images_keep_their_names_across_hosts(job):
    summaries = ss.Reader(job / "images").summaries()
    pixels = np.arange(48, dtype=np.uint8).reshape(4, 2, 2, 3)

    assert ["".join(summary.names) for summary in summaries] == ["dba", "dba", "abcd"]
    for summary, rows in zip(summaries, [[0, 2, 3], [0, 2, 3], [0, 1, 2, 3]], strict=True):
        np.testing.assert_array_equal(summary.read(), pixels[rows])


def test_a_nan_on_one_host_is_recorded_by_both(job):
    reader = ss.Reader(job / "nan")

    (first,) = reader.first_nonfinite()
    assert (first.tag, first.step, first.stats.first_nonfinite) == ("z", 3, (400, 7))
    assert reader.steps("z").tolist() == reader.steps("eager").tolist() == [3]
    assert reader.losses == []


@pytest.mark.parametrize("other_attempt", ["none", "same job", "restarted job"])
def test_a_missing_host_is_damage_that_no_other_attempt_fills(
    job, restarted_jobs, way, tmp_path, other_attempt
):
    kept = [job / "retried" / "0" / "host0"]
    if other_attempt == "same job":
        kept.append(job / "retried" / "1" / "host1")
    elif other_attempt == "restarted job":
        kept.append(restarted_jobs / way / "retried" / "0" / "host1")

    reader = merged(tmp_path / "kept", *kept)
    assert {(loss.tag, loss.step) for loss in reader.losses} == {("jit", 0), ("eager", 0)}
    assert len(reader.summaries()) == 2 * len(kept)
    for summary in reader.summaries():
        assert not summary.complete
        with pytest.raises(ss.CorruptDataError):
            summary.read()


def test_a_histogram_counts_the_shards_of_both_hosts_once(job):
    summaries = ss.Reader(job / "histogram").summaries()
    assert [summary.read()[:, 2].tolist() for summary in summaries] == [[X.size / 4] * 4] * 2


def test_a_host_that_has_waited_for_its_step_dispatches_what_the_other_does(job):
    reader = ss.Reader(job / "uneven")

    assert reader.statistics("y")["step"].tolist() == [1, 2, 3, 4]
    for step in (2, 4):
        found = reader.summaries(steps=step)
        assert sorted(summary.tag for summary in found) == ["buckets", "rank", "rank", "y"]
        assert len({(summary.job, summary.call) for summary in found}) == 1
    assert sorted(reader.scalars("rank")["value"]) == [0, 0, 1, 1]
    assert reader.losses == []


def test_sharded_layers_and_their_statistics_are_stored_once(job):
    reader = ss.Reader(job / "layers")

    first, second = reader.summaries(tag="x")
    np.testing.assert_array_equal([first.read(), second.read()], [X + 1, X + 2])
    assert reader.statistics("x")["min"].tolist() == [1, 2, 1, 2]
    assert reader.statistics("rows")["max"].tolist() == X[:, -1].tolist() * 2
    assert reader.get("pmap", 0).read().tolist() == [0, 1, 2, 3]
    assert reader.losses == []


def test_a_metric_writer_on_the_lead_host_alone_stores_replicated_values_whole(job):
    reader = ss.Reader(job / "lead")
    found = {summary.tag: summary.read().tolist() for summary in reader.summaries()}

    assert len(reader.summaries()) == 5
    assert found == {
        "loss": 3.5,
        "last": 7,
        "buckets": [[0, 3.5, 4], [3.5, 7, 4]],
        "tree/row": list(range(8)),
        "tree/list/0": list(range(8)),
    }


def test_replicated_values_are_stored_if_only_the_first_host_writes(job):
    for run, row in {"writer": list(range(8)), "torch": [[0, 3.5, 4], [3.5, 7, 4]]}.items():
        summaries = ss.Reader(job / "guarded" / run).summaries()
        assert [(s.tag, s.read().tolist()) for s in summaries] == [("loss", 3.5), ("row", row)]


def test_curves_and_trials_are_stored_if_only_the_first_host_writes(job):
    found = {(s.run, s.tag, s.step): s for s in ss.Reader(job / "own_runs").summaries()}
    assert found["curves_last", "curves", 3].read() == found["trial", "last", 3].read() == 7


def test_a_metric_writer_refuses_on_every_host_what_needs_them_all(job):
    for rank in (0, 1):
        assert "'weights' is sharded over several hosts" in (job / f"sharded{rank}.txt").read_text()
        assert "Writer on every host" in (job / f"jit{rank}.txt").read_text()


@ways.once
def test_hosts_without_a_coordinator_are_told_to_initialize_one(tmp_path):
    script = """
        import pytest
        # As on a TPU pod, the backend knows the other host and Python has no client.
        state = jax._src.distributed.global_state
        client, state.client = state.client, None
        with ss.Writer(logdir) as writer:
            writer.write(0, {"local": jnp.ones(2)})
            marked = lambda x: writer.write(0, {"x": ss.Sharded(x)})
            for write in (marked, ss.jit(marked), jax.jit(marked)):
                with pytest.raises(ss.SummaryStoreError, match=r"distributed.initialize\\(\\)"):
                    write(x)
        state.client = client
    """
    run_job(script, tmp_path)

    reader = ss.Reader(tmp_path)
    assert (reader.tags(), reader.losses) == (["local"], [])
