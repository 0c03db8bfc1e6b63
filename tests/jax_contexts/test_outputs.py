"""What `summarystore.jit` and `collect` do that `jax.jit` cannot."""

import functools
import threading
import warnings

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training import train_state
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import summarystore as ss
from support import scripts, ways


@pytest.fixture
def way():
    """These tests say for themselves how they compile."""


def test_there_is_a_program_for_each_period_and_one_trace(writer, read, programs):
    traces, periods = [], (2, 3, 5, 7)

    @ss.jit
    def f(writer, step, x):
        traces.append(step)
        for every in periods:
            writer.write(step, {f"every {every}": x}, every=every)
        return x + 1

    x = jnp.zeros(2)
    for step in range(31):
        x = f(writer, np.int32(step), x)

    assert (len(traces), programs("f")) == (1, len(periods) + 1)
    for every in periods:
        found = read().summaries(tag=f"every {every}")
        assert [(s.step, s.read()[0]) for s in found] == [(i, i) for i in range(0, 31, every)]


@pytest.mark.parametrize(
    "call",
    [
        lambda f, step: f(step),
        lambda f, step: f(inputs=step),
        lambda f, step: f({"a": 0.5, "step": np.int64(step)}),
    ],
    ids=["position", "keyword", "in a pytree"],
)
def test_a_step_that_is_not_due_runs_no_part_of_its_writes(writer, stored, programs, call):
    measured = []

    def reduce(x):
        return jax.pure_callback(lambda x: measured.append(1) or x, jax.typeof(x), x)

    class Spy(ss.Kind):
        kind = "spy"

        def __init__(self, data):
            self.data = data

        def content(self, tag):
            return ss.Content(self.data, reduce=reduce)

    @ss.jit
    def f(inputs):
        step = inputs["step"] if isinstance(inputs, dict) else inputs
        layer = jax.jit(lambda step, x: writer.tap(step, "x", Spy(x), every=4).data + 1)
        return lax.fori_loop(0, 1, lambda _, x: jax.checkpoint(layer)(step, x), jnp.ones(1))

    results = [call(f, step).item() for step in range(1, 6)]

    assert (results, stored("x"), measured, programs("f")) == ([2] * 5, [(4, [1])], [1], 2)


def test_a_new_signature_may_bring_new_periods(writer, read):
    f = ss.jit(lambda step, x: writer.write(step, {str(x.size): x}, every=x.size))
    for step in range(1, 7):
        f(step, np.ones(2))
        f(step, np.ones(3))
    f(jnp.int32(8), np.ones(2))
    f(np.int64(2**40), np.ones(2))

    assert [read().steps(tag).tolist() for tag in "23"] == [[2, 4, 6, 8, 2**40], [3, 6]]


def test_it_takes_the_options_of_jit(writer, stored, mesh):
    rows, columns = (NamedSharding(mesh, spec) for spec in (P("data"), P(None, "model")))

    @ss.jit(
        static_argnames="power", donate_argnums=1, in_shardings=(None, rows), out_shardings=columns
    )
    def f(step, x, power):
        return writer.tap(step, "x", x) ** power

    x = jax.device_put(np.full((4, 2), 3.0), rows)
    compiled = f.trace(0, x, 2).lower().compile()
    assert f.eval_shape(0, x, 2).shape == compiled.out_info.shape == (4, 2)
    assert compiled.output_shardings == columns
    result = compiled(0, x)

    assert result.sharding == f(1, jax.device_put(result, rows), 1).sharding == columns
    assert stored("x") == [(0, [[3, 3]] * 4), (1, [[9, 9]] * 4)]


def test_a_written_argument_outlives_its_donation(writer, stored):
    f = ss.jit(lambda step, x: writer.tap(step, "x", x), donate_argnums=1)
    double, x = jax.jit(lambda x: 2 * x, donate_argnums=0), jnp.ones(2)
    for step in range(3):
        x = double(f(step, x))

    assert stored("x") == [(0, [1, 1]), (1, [2, 2]), (2, [4, 4])]


def test_it_can_be_a_method_and_is_plain_inside_another_trace(writer, stored):
    class Trainer:
        @functools.partial(ss.jit, static_argnums=0)
        def step(self, x):
            return writer.tap(0, "x", x, grad=True) ** 2

    assert jax.jit(jax.grad(Trainer().step))(3.0) == 6
    assert stored("x/grad") == [(0, 6)]


def test_writes_within_custom_derivatives_are_outputs(writer, stored):
    @jax.custom_vjp
    def clipped(x):
        return writer.tap(0, "primal", x)

    clipped.defvjp(lambda x: (x, None), lambda _, g: (writer.tap(0, "back", jnp.minimum(g, 1)),))
    f = ss.jit(lambda x: (clipped(x), jax.grad(lambda x: 5 * clipped(x))(x)))

    assert "callback" not in f.lower(2.0).as_text()
    assert f(2.0) == (2, 1)
    assert (stored("primal"), stored("back")) == ([(0, 2)], [(0, 1)])
    with pytest.raises(TypeError, match="collect outside grad"):
        jax.grad(lambda x: ss.collect(clipped)(x)[0])(1.0)


def test_a_kept_step_has_every_iteration(tmp_path):
    @ss.jit
    def f(step, scales):
        def layer(x, scale):
            return writer.tap(step, "h", x * scale, every=None, on_nonfinite=True), None

        lax.scan(layer, 1.0, scales)

    with ss.Writer(tmp_path, max_nonfinite=1) as writer:
        for step, scale in enumerate([1, 3e38, 3e38]):
            f(step, jnp.array([2, 1, scale]))

    found = [(s.step, s.at, s.read()) for s in ss.Reader(tmp_path).summaries()]
    assert found == [(1, (0,), 2), (1, (1,), 2), (1, (2,), np.inf)]


def test_a_write_in_a_while_loop_alone_is_a_callback_and_keeps_its_order(writer, read, caplog):
    @ss.jit
    def f(step, x):
        x = writer.tap(step, "before", x, every=2)
        x = lax.while_loop(lambda x: x < 2, lambda x: writer.tap(step, "inside", x + 1), x)
        return writer.tap(step, "after", x)

    for step in range(2):
        f(step, 0.0)

    ran = [summary.tag for summary in sorted(read().summaries(), key=lambda s: s.order)]
    assert ran == ["before", "inside", "inside", "after", "inside", "inside", "after"]
    (line,) = caplog.messages
    assert "'inside'" in line and __file__ in line and "while_loop" in line


def test_no_tracer_leaks_and_constants_can_be_written_in_a_branch(writer, stored, mesh):
    def layer(step, x, _):
        def taken(x):
            writer.write(step, {"x": x, "constant": constant}, stats_every=1)
            return x + 1

        return lax.cond(x[0] > 0, taken, jnp.negative, x), None

    def body(step, x):
        return lax.scan(functools.partial(layer, step), x, length=2)[0]

    constant, line = jnp.array([7]), jax.sharding.Mesh(jax.devices()[:1], "d")
    with jax.checking_leaks():
        ss.jit(body)(0, -jnp.ones(1))
        ss.jit(jax.shard_map(body, mesh=line, in_specs=P(), out_specs=P()))(1, -jnp.ones(1))

    assert (stored("x"), stored("constant")) == ([(0, [1]), (1, [[1]])], [(0, [7]), (1, [[7]])])


def test_a_cond_may_differ_by_device(writer, stored, mesh):
    def body(x):
        lax.cond(x[0] % 4 == 1, lambda: writer.write(0, {"x": x[0]}), lambda: None)

    spec = P(("data", "model"))
    ss.jit(jax.shard_map(body, mesh=mesh, in_specs=spec, out_specs=None))(jnp.arange(8))

    assert stored("x") == [(0, [1, 5])]


def test_reserving_more_than_the_queue_is_warned_of_at_trace_time(tmp_path):
    def f(writer, step, x, **options):
        lax.map(lambda row: writer.write(step, {"x": row}, every=9, **options), x)

    x = jnp.ones((4, 1000))
    with ss.Writer(tmp_path, max_queue_bytes=10_000) as writer:
        with warnings.catch_warnings(record=True) as caught:
            ss.jit(f)(writer, 0, x)
        assert caught == []
        with pytest.warns(RuntimeWarning, match="reserves 16,000 bytes.*stats_every"):
            ss.jit(functools.partial(f, on_nonfinite=True)).trace(writer, 0, x)


class Held(ss.Kind):
    """Stalls the background thread, as a slow bucket does."""

    kind, released = "held", threading.Event()

    def content(self, tag):
        return ss.Content(np.zeros(1), finish=lambda data: self.released.wait(60) * data)


@pytest.mark.parametrize("step_of", [int, jnp.int32], ids=["host step", "device step"])
def test_a_full_queue_holds_the_caller_back(tmp_path, step_of):
    done, stall = [], Held()
    stall.released = threading.Event()
    f = ss.jit(lambda step, x: writer.tap(step, "x", x) + 1)

    def train(x):
        for step in range(20):
            x = f(step_of(step), x)
            done.append(step)

    with ss.Writer(tmp_path, max_queue_bytes=14 << 20) as writer:
        writer.write(0, {"stall": stall})
        thread = threading.Thread(target=train, args=[jnp.zeros(1 << 20)])
        thread.start()
        scripts.eventually(lambda: len(done) >= 3)
        thread.join(0.3)
        held_at = len(done)
        stall.released.set()
        thread.join()

    assert held_at == 3
    assert [s.stats.max for s in ss.Reader(tmp_path).summaries(tag="x")] == list(range(20))


def test_a_full_queue_drops_and_counts_only_what_was_due(tmp_path, programs):
    stall = Held()
    stall.released = threading.Event()
    f = ss.jit(lambda step, x: writer.tap(step, "x", x, every=2) + 1)
    options = {"max_queue_bytes": 14 << 20, "on_full": "drop"}
    with pytest.warns(RuntimeWarning, match="dropped"), ss.Writer(tmp_path, **options) as writer:
        writer.write(0, {"stall": stall})
        x = jnp.zeros(1 << 20)
        # Three due steps fill the queue. One that is not due would give its room back at some time.
        for step in [0, 2, *range(4, 22)]:
            x = f(jnp.int32(step), x)
        stall.released.set()

    assert (x[0], programs("<lambda>"), writer.dropped) == (20, 1, 8)
    assert ss.Reader(tmp_path).steps("x").tolist() == [0, 2, 4]


def test_a_sharded_step_exports_for_a_tpu_with_no_host_call_or_gather(writer, stored, mesh):
    def f(step, x):
        writer.write(step, {"x": x, "loss": x.sum()}, every=2, stats_every=1, on_nonfinite=True)
        return 2 * x

    step = jax.device_put(np.int32(2), NamedSharding(mesh, P()))
    x = jax.device_put(np.ones((4, 2), np.float32), NamedSharding(mesh, P("data", "model")))
    exported = jax.export.export(jax.jit(ss.collect(f)), platforms=["cpu", "tpu"])(step, x)
    result, pending = exported.call(step, x)
    pending.store()

    texts = exported.mlir_module(), ss.jit(f).lower(step, x).compile().as_text()
    assert not [
        word for word in ("send", "callback", "all-gather") for t in texts if f"{word}(" in t
    ]
    assert not exported.ordered_effects and not exported.unordered_effects
    assert (result.sum(), stored("loss")) == (16, [(2, 8)])


@pytest.mark.slow
def test_a_second_process_finds_both_programs_in_the_persistent_cache(tmp_path):
    script = """
    import jax
    jax.config.update("jax_compilation_cache_dir", logdir + "/cache")
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_persistent_cache_min_entry_size_bytes", -1)
    events = []
    jax.monitoring.register_event_listener(lambda name, **_: events.append(name.split("/")[-1]))
    f = ss.jit(lambda writer, step, x: writer.tap(step, "x", x, every=2) + 1)
    with ss.Writer(f"{logdir}/{os.getpid()}") as writer:
        for step in range(2):
            f(writer, step, np.ones(3))
    say(events.count("cache_hits"), events.count("cache_misses"))
    """
    assert [scripts.run(script, tmp_path)[0] for _ in range(2)] == ["0 2\n", "2 0\n"]


def test_collect_stores_nothing_until_it_is_told_to(writer, read, stored):
    def f(step, x):
        writer.write(step, {"x": x, "shared": ss.Sharded(lax.pmean(x, "i"), P()), "note": "hi"})
        return x + 1

    result, pending = jax.pmap(ss.collect(f), "i", devices=ways.devices(4))(
        np.zeros(4, int), np.arange(4.0)
    )
    assert read().tags() == []
    pending.store()

    assert result.tolist() == [1, 2, 3, 4]
    assert [stored(tag) for tag in ("x", "shared", "note")] == [
        [(0, [0, 1, 2, 3])],
        [(0, 1.5)],
        [(0, "hi")],
    ]


def test_pending_writes_can_be_stacked_by_a_scan(writer, read, stored):
    step = ss.collect(lambda x, i: writer.tap(i, "x", x, every=2, stats_every=1) + 1)
    jax.jit(lambda: lax.scan(step, 0.0, jnp.arange(4)))()[1].store()

    assert stored("x") == [(0, 0), (2, 2)]
    assert read().statistics("x")["max"].tolist() == [0, 1, 2, 3]


X, SGD = jnp.ones((1, 2)), optax.sgd(0.125)


def linen_losses(writer):
    model = nn.Dense(1)
    params = model.init(jax.random.key(0), X)
    state = train_state.TrainState.create(apply_fn=model.apply, params=params, tx=SGD)

    @ss.jit(donate_argnums=1)
    def train_step(writer, state):
        loss, grads = jax.value_and_grad(lambda p: (state.apply_fn(p, X) ** 2).sum())(state.params)
        writer.write(state.step, {"loss": loss})
        return state.apply_gradients(grads=grads), loss

    for _ in range(3):
        state, loss = train_step(writer, state)
        yield loss


def nnx_losses(writer):
    model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
    optimiser = nnx.Optimizer(model, SGD, wrt=nnx.Param)

    @nnx.jit
    @ss.collect
    def train_step(writer, step, model, optimiser):
        loss, grads = nnx.value_and_grad(lambda model: (model(X) ** 2).sum())(model)
        optimiser.update(model, grads)
        writer.write(step, {"loss": loss})
        return loss

    for step in range(3):
        loss, pending = train_step(writer, step, model, optimiser)
        pending.store()
        yield loss


def equinox_losses(writer):
    model = eqx.nn.MLP(2, 1, 2, 0, key=jax.random.key(0))

    @eqx.filter_jit
    @ss.collect
    def train_step(writer, step, model):
        loss, grads = eqx.filter_value_and_grad(lambda model: (model(X[0]) ** 2).sum())(model)
        writer.write(step, {"loss": loss})
        return eqx.apply_updates(model, jax.tree.map(lambda g: -0.125 * g, grads)), loss

    for step in range(3):
        (model, loss), pending = train_step(writer, jnp.int32(step), model)
        pending.store()
        yield loss


@pytest.mark.parametrize("train", [linen_losses, nnx_losses, equinox_losses])
def test_each_librarys_recipe_trains_and_stores(writer, stored, train):
    losses = [loss.item() for loss in train(writer)]

    assert stored("loss") == list(enumerate(losses))
    np.testing.assert_allclose(losses, losses[0] / np.array([1, 16, 256]), 1e-4)


def _nested(rng, depth, tag, can_shard=True):
    """A random function of a writer, a step and a vector of four."""
    if not depth:
        options = {"every": int(rng.choice([1, 2, 3])), "grad": bool(rng.integers(2))}
        options |= {"stats_every": 1} if rng.integers(2) else {}
        return lambda writer, step, x: writer.tap(step, tag, x + 1, **options) * 2
    choice = rng.choice(
        ["both", "jit", "scan", "fori", "cond", "switch", "remat", "vmap", "grad", "shard"]
    )
    is_shard = choice == "shard" and can_shard
    inner = _nested(
        rng, depth - 1, tag + "a", can_shard and choice in ("both", "jit", "scan", "remat")
    )
    other, reverse = _nested(rng, depth - 1, tag + "b", False), bool(rng.integers(2))
    mesh = jax.sharding.Mesh(ways.devices(2), "d")

    def f(writer, step, x):
        g, h = (functools.partial(each, writer, step) for each in (inner, other))
        if is_shard:
            body = lambda w, step, x: inner(w, step, x[0])[None]  # noqa: E731
            specs = {"in_specs": (P(), P(), P("d")), "out_specs": P("d"), "check_vma": False}
            return jax.shard_map(body, mesh=mesh, **specs)(writer, step, jnp.stack([x, -x])).sum(0)
        return {
            "jit": lambda: jax.jit(inner)(writer, step, x),
            "scan": lambda: lax.scan(
                lambda x, k: (g(x + k), None), x, jnp.arange(2.0), reverse=reverse
            )[0],
            "fori": lambda: lax.fori_loop(0, 2, lambda _, x: g(x), x),
            "cond": lambda: lax.cond(step % 2 == 0, g, h, x),
            "switch": lambda: lax.switch(step, [h, jnp.negative, g], x),
            "remat": lambda: jax.checkpoint(g)(x),
            "vmap": lambda: jax.vmap(g)(jnp.stack([x, 2 * x])).sum(0),
            "grad": lambda: x + jax.grad(lambda x: (g(x) * x).sum())(x),
        }.get(choice, lambda: h(g(x)))()

    return f


@pytest.mark.parametrize(
    "seed", [*range(4), *[pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 24)]]
)
def test_random_nests_of_transformations_store_the_same_both_ways(tmp_path, seed):
    function, found = _nested(np.random.default_rng(seed), 3, "t"), []
    for name, jit in {"callbacks": jax.jit, "outputs": ss.jit}.items():
        with ss.Writer(tmp_path / name) as writer:
            f = jit(function)
            steps = range(4) if seed % 2 else jnp.arange(4)
            results = [f(writer, step, np.arange(4, dtype=np.float32)).tolist() for step in steps]
        reader = ss.Reader(tmp_path / name)
        ran = sorted(reader.summaries(), key=lambda s: s.order)
        rows = {tag: sorted(reader.statistics(tag)["rms"].round(2)) for tag in reader.tags()}
        assert ran and reader.losses == []
        found.append((results, [(s.tag, s.step, s.read().tolist()) for s in ran], rows))

    assert found[0] == found[1]


def test_an_accelerator_starts_copying_only_the_arrays_that_are_due(writer, stored, monkeypatch):
    array_type = type(jnp.zeros(2))
    started, start_copy = [], array_type.copy_to_host_async

    def spy(array):
        start_copy(array)
        started.append(array)

    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    monkeypatch.setattr(array_type, "copy_to_host_async", spy)
    f = ss.jit(lambda step: writer.write(step, {"x": jnp.full(2, step)}, every=2))
    for step in range(3):
        f(jnp.int32(step))

    assert stored("x") == [(0, [0, 0]), (2, [2, 2])]
    assert [array.tolist() for array in started if array.ndim] == [[0, 0], [2, 2]]
