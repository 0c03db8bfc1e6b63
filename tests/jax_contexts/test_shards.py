"""Sharded, replicated and per-device values, on eight virtual devices."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.interpreters import mlir
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import summarystore as ss
from support import ways
from support.ways import as_outputs, jit

X = np.arange(8 * 6, dtype=np.float32).reshape(8, 6)
PIXELS = np.random.default_rng(0).integers(0, 256, (8, 4, 6, 3), np.uint8)
SPECS = [P(), P("data"), P(None, "model"), P("data", "model"), P(("model", "data"))]


def place(array, mesh, spec):
    return jax.device_put(array, NamedSharding(mesh, spec))


@ways.cases(
    "how",
    both={how: how for how in ["bare", "inferred", "spec", "sharding", "explicit"]},
    once={"eager": "eager"},
)
def test_an_array_reads_back_whole_and_is_stored_once(writer, read, mesh, how):
    if how == "explicit":
        mesh = jax.sharding.Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Explicit,) * 2)
    big = np.arange(256 * 256, dtype=np.float32).reshape(256, 256)

    for spec in SPECS:

        def f(step, x, spec=spec):
            given = {"spec": spec, "sharding": NamedSharding(mesh, spec)}.get(how)
            value = x + 1 if how == "bare" else ss.Sharded(x + 1, given)
            writer.write(step, {str(spec): value}, every=2, on_nonfinite=True)

        x = place(big, mesh, spec)
        if how != "eager":
            f = jit(f).lower(0, x).compile()
            assert how == "bare" or "all-gather" not in f.as_text()
        f(1, x)
        f(2, x)
        writer.flush()

    reader = read()
    for spec in SPECS:
        (summary,) = reader.summaries(tag=str(spec))
        assert summary.step == 2
        np.testing.assert_array_equal(summary.read(), big + 1)
    assert max(info.size_bytes for info in reader.describe()) < 1.1 * big.nbytes


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_shards_are_written_under_set_mesh(writer, stored, axis_type):
    types = axis_type, AxisType.Auto
    with jax.set_mesh(jax.make_mesh((4, 2), ("data", "model"), types, devices=ways.devices(8))):

        def f(step, x):
            values = {"a": ss.Sharded(x), "b": x, "c": ss.Sharded(x, P("data"))}
            writer.write(step, values, every=2, on_nonfinite=True)

        x = jax.device_put(X, P("data", "model"))
        jit(f)(0, x)
        f(2, x)
        f(3, x)

    assert stored("a") == stored("b") == stored("c") == [(0, X.tolist()), (2, X.tolist())]


def test_an_array_that_the_compiler_pads_comes_back_without_padding(writer, stored, mesh):
    def f(x):
        uneven = lax.with_sharding_constraint(x[:5, :5], NamedSharding(mesh, P("data", "model")))
        writer.write(0, {"a": ss.Sharded(uneven), "b": ss.Sharded(uneven, P("data", "model"))})

    jit(f)(place(X, mesh, P("data")))

    assert stored("a") == stored("b") == [(0, X[:5, :5].tolist())]


def test_one_function_follows_each_sharding_it_is_called_with(writer, stored, mesh):
    f = jit(lambda x: writer.write(0, {"x": ss.Sharded(x)}))
    for x in [X, *[place(X, mesh, spec) for spec in SPECS], X]:
        f(x)

    assert stored("x") == [(0, X.tolist())] * 7


def test_a_sharded_tree_keeps_its_tags_kinds_and_one_place_in_the_order(writer, read, mesh):
    def f(x):
        tree = {"w": x, "loss": x.sum(), "none": x[:0], "key": jax.random.key(1), "note": "hi"}
        specs = {"w": P("data"), "more": P(None, "model")}
        others = ss.Sharded({"w": x, "more": [x, None]}, specs)
        writer.write(0, {"a": ss.Sharded(tree), "b": others, "c": x[0]})

    jit(f)(place(X, mesh, P("data", "model")))

    summaries = {summary.tag: summary for summary in read().summaries()}
    assert {tag: summary.kind for tag, summary in summaries.items()} == {
        "a/loss": "scalar",
        "a/note": "text",
        **dict.fromkeys(["a/w", "a/none", "a/key", "b/w", "b/more/0", "c"], "tensor"),
    }
    assert len(read().summaries()) == 8
    assert len({summary.order for summary in summaries.values()}) == 1
    assert summaries["a/none"].shape == (0, 6)
    np.testing.assert_array_equal(summaries["b/more/0"].read(), X)


IDS = np.array([7, 6, 5, -1, 3, 2, -1, -1])
NAMES = [f"photo {i}" for i in range(8)]
IMAGES = {
    "outside": lambda x, ids: ss.Sharded(ss.Image(x, names=NAMES, ids=ids)),
    "inside": lambda x, ids: ss.Image(ss.Sharded(x), names=NAMES, ids=ids),
    "with a spec": lambda x, ids: ss.Image(ss.Sharded(x, P("data")), names=NAMES, ids=ids),
    "ids on the host": lambda x, _: ss.Image(ss.Sharded(x), names=NAMES, ids=IDS),
}


@pytest.mark.parametrize("image", IMAGES.values(), ids=IMAGES)
def test_a_sharded_batch_of_images_keeps_its_names(writer, read, mesh, image):
    arguments = place(PIXELS, mesh, P("data")), place(IDS, mesh, P("data"))
    f = jit(lambda x, ids: writer.write(0, {"out": image(x, ids)})).lower(*arguments).compile()
    f(*arguments)

    summary = read().get("out", 0)
    assert "all-gather" not in f.as_text()
    assert summary.names == tuple(NAMES[i] for i in IDS if i >= 0)
    np.testing.assert_array_equal(summary.read(), PIXELS[IDS >= 0])


def test_sharded_values_stack_under_vmap_and_split_by_mapped_step(writer, read, stored, mesh):
    def f(step, x, pixels):
        writer.write(0, {"stack": ss.Sharded(x), "images": ss.Sharded(ss.Image(pixels), P("data"))})
        writer.write(step, {"each": ss.Sharded(x)})

    x = place(np.stack([X, -X]), mesh, P(None, "data"))
    pixels = place(np.stack([PIXELS, ~PIXELS]), mesh, P(None, "data"))
    jit(jax.vmap(f))(jnp.arange(2), x, pixels)

    assert stored("stack") == [(0, [X.tolist(), (-X).tolist()])]
    assert stored("each") == [(0, X.tolist()), (1, (-X).tolist())]
    np.testing.assert_array_equal(read().get("images", 0).read(), [*PIXELS, *~PIXELS])


def test_repeats_of_a_step_are_never_mixed(writer, stored, mesh):
    def body(x, _):
        writer.write(0, {"x": ss.Sharded(x)})
        jax.shard_map(
            lambda x: writer.write(0, {"y": ss.Sharded(x, P("data", "model"))}),
            mesh=mesh,
            in_specs=P("data", "model"),
            out_specs=None,
        )(x)
        return x + 1, None

    f = jit(lambda x: lax.scan(body, x, length=5)[0])
    f(f(place(X, mesh, P("data", "model"))))

    assert stored("x") == stored("y") == [(0, (X + i).tolist()) for i in range(10)]


@pytest.mark.parametrize("check_vma", [True, False])
class TestShardMap:
    @pytest.fixture
    def run(self, mesh, check_vma):
        def run(body, *arguments, in_specs=P("data", "model"), outer=jit, **options):  # noqa: B008
            options |= {"in_specs": in_specs, "out_specs": None, "check_vma": check_vma}
            outer(jax.shard_map(body, mesh=mesh, **options))(*arguments)

        return run

    @ways.compiled_and_eager
    def test_sharded_is_global_and_a_bare_array_stacks_by_device(self, writer, stored, run, outer):
        def body(x):
            total = ss.Sharded(lax.psum(x.sum(), ("data", "model")), P())
            whole = ss.Sharded(x, P("data", "model"))
            writer.write(0, {"whole": whole, "total": total, "corner": x[0, 0], "note": "hi"})

        run(body, X, outer=outer)

        assert stored("whole") == [(0, X.tolist())]
        assert stored("total") == [(0, X.sum())]
        assert stored("corner") == [(0, X[::2, ::3].ravel().tolist())]
        assert stored("note") == [(0, "hi")]

    def test_a_nan_on_one_device_records_all_of_them(self, writer, read, run):
        def body(step, x):
            values = {"whole": ss.Sharded(x, P("data", "model")), "stack": x}
            writer.write(step, values, every=100, on_nonfinite=True)

        dirty = X.copy()
        dirty[5, 4] = np.nan
        run(body, 1, X, in_specs=(P(), P("data", "model")))
        run(body, 2, dirty, in_specs=(P(), P("data", "model")))

        assert read().steps().tolist() == [2]
        assert read().get("whole", 2).stats.first_nonfinite == (5, 4)
        assert read().get("stack", 2).stats.first_nonfinite == (5, 1, 1)

    def test_when_picks_devices(self, writer, stored, run):
        def body(x):
            values = {"whole": ss.Sharded(x, P("data", "model")), "corner": x[0, 0], "note": "hi"}
            writer.write(0, values, when=lax.axis_index("data") == 2)

        run(body, X)

        assert stored("corner") == [(0, [X[4, 0], X[4, 3]])]
        assert stored("whole") == [(0, X.tolist())]
        assert stored("note") == [(0, "hi")]

    def test_lanes_picked_differently_on_each_device_make_one_stack(self, writer, stored, run):
        body = jax.vmap(lambda x: writer.write(0, {"x": x}, when=x % 5 == 0))
        run(body, X.ravel(), in_specs=P(("data", "model")))

        assert stored("x") == [(0, list(range(0, 48, 5)))]

    def test_some_axes_can_stay_with_the_compiler(self, writer, stored, run):
        def body(step, x):
            values = {"a": ss.Sharded(x, P("data")), "b": ss.Sharded(x, P("data", "model")), "c": x}
            writer.write(step, values, every=2, on_nonfinite=True)

        for step, x in [(0, X), (1, X), (3, X + np.inf)]:
            run(body, step, x, in_specs=(P(), P("data")), axis_names={"data"})

        assert stored("a") == stored("b") == [(0, X.tolist()), (3, (X + np.inf).tolist())]
        assert stored("c")[0] == (0, X.reshape(4, 2, 6).tolist())

    def test_shard_maps_can_nest(self, writer, stored, run, check_vma):
        def inner(x):
            writer.write(0, {"whole": ss.Sharded(x, P("data", "model")), "corner": x[0, 0]})

        options = {"in_specs": P(None, "model"), "out_specs": None, "check_vma": check_vma}
        body = jax.shard_map(inner, axis_names={"model"}, **options)
        run(body, X, in_specs=P("data"), axis_names={"data"})

        assert stored("whole") == [(0, X.tolist())]
        assert stored("corner") == [(0, X[::2, ::3].ravel().tolist())]

    def test_a_gradient_is_written_in_shards(self, writer, stored, mesh, check_vma):
        def body(x):
            return writer.tap(0, "x", ss.Sharded(x, P("data")), grad=True) ** 2

        specs = {"in_specs": P("data"), "out_specs": P("data"), "check_vma": check_vma}
        line = jax.sharding.Mesh(mesh.devices.ravel(), ("data",))
        jit(jax.grad(lambda x: jax.shard_map(body, mesh=line, **specs)(x).sum()))(X)

        assert stored("x") == [(0, X.tolist())]
        assert stored("x/grad") == [(0, (2 * X).tolist())]

    def test_vmap_over_a_mesh_axis_keeps_every_lane(self, writer, stored, run):
        def outer(f):
            return jit(jax.vmap(f, spmd_axis_name="data"))

        def body(x):
            writer.write(0, {"x": ss.Sharded(x, P("model"))})

        run(body, X, in_specs=P("model"), outer=outer)

        assert stored("x") == [(0, X.tolist())]

    @ways.once
    def test_sharded_without_a_spec_raises(self, writer, run):
        with pytest.raises(ValueError, match=r"'x' is inside shard_map.*Sharded\(x, P\("):
            run(lambda x: writer.write(0, {"x": ss.Sharded(x)}), X)


@pytest.mark.parametrize("check_vma", [True, False])
def test_a_step_that_differs_by_device_gives_a_summary_for_each(writer, stored, mesh, check_vma):
    def body(step, x):
        writer.write(step[0], {"x": x[0]}, every=4)

    specs = {"in_specs": P(("data", "model")), "out_specs": None, "check_vma": check_vma}
    jit(jax.shard_map(body, mesh=mesh, **specs))(jnp.arange(8), X)

    assert stored("x") == [(0, X[0].tolist()), (4, X[4].tolist())]


@ways.once
def test_devices_of_a_pmap_may_each_have_a_step(writer, stored):
    f = jax.pmap(lambda step, x: writer.write(step, {"x": x}), devices=ways.devices(2))
    f(jnp.array([3, 4]), jnp.array([30, 40]))

    assert stored("x") == [(3, 30), (4, 40)]


@pytest.mark.parametrize("check_vma", [True, False])
def test_a_cond_that_some_devices_take_is_stored_or_refused(writer, stored, mesh, check_vma):
    write = jax.jit(lambda x: writer.write(0, {"x": x[0, 0]}, stats_every=1))

    def body(x):
        lax.cond(x[0, 0] > 20, write, lambda _: None, x)

    f = jit(jax.shard_map(body, mesh=mesh, in_specs=P("data"), out_specs=None, check_vma=check_vma))
    if as_outputs():
        f(X)
        assert stored("x") == [(0, [24, 24, 36, 36])]
    else:
        with pytest.raises(ValueError, match=r"'x'.*test_shards.py.*inside a cond.*`when`"):
            f(X)


def test_a_loop_whose_length_differs_by_device_is_refused(writer, mesh):
    def body(x):
        lax.while_loop(lambda x: x < 30, lambda x: writer.tap(0, "x", x + 1), x[0, 0])

    with pytest.raises(ValueError, match=r"'x'.*inside a while_loop whose predicate differs"):
        jit(jax.shard_map(body, mesh=mesh, in_specs=P("data"), out_specs=None))(X)


def test_a_cond_and_a_loop_that_all_devices_share_are_stored(writer, stored, mesh):
    def body(steps, x):
        def once(step, _):
            write = lambda: writer.write(step, {"x": x[0, 0]}, stats_every=1)  # noqa: E731
            lax.cond(step % 2 == 0, write, lambda: None)

        lax.fori_loop(0, steps, once, None)

    jit(jax.shard_map(body, mesh=mesh, in_specs=(P(), P("data")), out_specs=None))(3, X)

    assert stored("x") == [(step, X[::2, 0].repeat(2).tolist()) for step in (0, 2)]


@ways.once
def test_large_shards_of_one_host_are_stored_without_being_joined(writer, read, mesh):
    data = np.arange(8 << 20, dtype=np.float32).reshape(2048, -1)
    x = place(data, mesh, P("data", "model"))
    f = ss.jit(lambda step, x: writer.write(step, {"x": x + 1}))
    f(0, x)
    writer.flush()

    tracemalloc.start()  # It sees numpy's memory, and not the devices'.
    try:
        f(1, x)
        writer.flush()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert peak < data.nbytes / 2
    np.testing.assert_array_equal(read().get("x", 1).read(), data + 1)


@pytest.mark.parametrize("pixel_spec", [P("data"), P(None, "data")], ids=["batch", "rows"])
@pytest.mark.parametrize("id_spec", [P("data"), P()], ids=["ids-cut", "ids-whole"])
@ways.once
def test_large_sharded_images_stay_whole_and_named(writer, read, mesh, pixel_spec, id_spec):
    pixels = np.broadcast_to(np.arange(8, dtype=np.uint8)[:, None, None, None], (8, 512, 512, 3))
    x, ids = place(pixels, mesh, pixel_spec), place(IDS, mesh, id_spec)
    writer.write(0, {"x": ss.Image(x, names=NAMES, ids=ids)})

    summary = read().get("x", 0)
    assert summary.names == tuple(NAMES[i] for i in IDS if i >= 0)
    np.testing.assert_array_equal(summary.read(), pixels[IDS >= 0])


@pytest.mark.parametrize(
    ("value", "error", "message"),
    [
        (lambda x: ss.Sharded(x, P("data")), ValueError, r"differs along the mesh axes \['model'"),
        (lambda x: ss.Sharded(x, P("typo")), ValueError, "Name only axes of the mesh"),
        (lambda x: ss.Sharded(x, P(None, None, "data")), ValueError, "only 2 axes"),
        (lambda x: ss.Sharded(x, "data"), TypeError, "expected a PartitionSpec"),
        (lambda x: ss.Sharded(ss.Image(x), P("data", "model")), ValueError, "through its items"),
    ],
)
@ways.once
def test_a_spec_that_would_lose_data_raises_at_trace_time(writer, mesh, value, error, message):
    f = jax.shard_map(
        lambda x: writer.write(0, {"x": value(x)}),
        mesh=mesh,
        in_specs=P("data", "model"),
        out_specs=None,
    )
    with pytest.raises(error, match=f"'x'.*{message}"):
        jax.eval_shape(f, X)


@pytest.mark.parametrize("devices", [1, 8])
@ways.once
def test_pmap_stacks_by_device(writer, read, stored, devices):
    def f(step, x, pixels, ids):
        values = {"x": x, "mean": ss.Sharded(lax.pmean(x[0], "i"), P())}
        values["out"] = ss.Image(pixels, names=NAMES, ids=ids)
        writer.write(step, values, every=2, on_nonfinite=True)

    f = jax.pmap(f, "i", devices=ways.devices(devices))
    batches = PIXELS.reshape(devices, -1, 4, 6, 3), IDS.reshape(devices, -1)
    for step in (1, 2):
        f(np.full(devices, step), X[:devices], *batches)

    assert stored("x") == [(2, X[:devices].tolist())]
    assert stored("mean") == [(2, X[:devices, 0].mean())]
    assert read().get("out", 2).names == tuple(NAMES[i] for i in IDS if i >= 0)
    np.testing.assert_array_equal(read().get("out", 2).read(), PIXELS[IDS >= 0])


@ways.once
def test_the_route_that_a_tpu_takes_in_a_partly_manual_shard_map_stores_the_same(
    writer, stored, mesh, monkeypatch
):
    asked, initialise = [], mlir.ModuleContext.__init__

    class AlsoTpu(tuple):
        """The platforms of a program that is lowered for the CPU, but says that a TPU is one."""

        def __contains__(self, platform):
            asked.append(platform)
            return platform == "tpu" or super().__contains__(platform)

    def initialise_as_tpu(context, /, *args, **kwargs):
        initialise(context, *args, **kwargs)
        context.platforms = AlsoTpu(context.platforms)

    monkeypatch.setattr(mlir.ModuleContext, "__init__", initialise_as_tpu)

    def body(x):
        writer.write(
            0, {"x": ss.Sharded(x, P("data", "model")), "one": ss.Sharded(jnp.ones(2), P())}
        )

    options = {"in_specs": P("data"), "out_specs": None, "axis_names": {"data"}}
    jax.jit(jax.shard_map(body, mesh=mesh, **options))(X)

    assert "tpu" in asked
    assert (stored("x"), stored("one")) == ([(0, X.tolist())], [(0, [1, 1])])
