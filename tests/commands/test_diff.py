"""`diff` says where two logs first part."""

import io
import math
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from tensorboard.compat.proto.summary_pb2 import Summary

import summarystore as ss
from support import damage, logs
from support.command import run, run_json

INF = math.inf


@pytest.fixture
def pair(tmp_path):
    """Makes two logs from lists of `(step, values)` or `(step, values, options)`."""

    def make(*sides):
        for name, writes in zip("ab", sides, strict=True):
            with ss.Writer(tmp_path / name) as writer:
                for step, values, *options in writes:
                    writer.write(step, values, **dict(*options))
        return tmp_path / "a", tmp_path / "b"

    return make


def gaps(found):
    return [(d.count, d.max_abs, d.index, d.detail) for d in found]


def photos(**changes):
    options = {"names": ["a", "b"], "fields": {"psnr": [1.0, 2.0]}, **changes}
    return ss.Image(options.pop("pixels", np.zeros((2, 4, 4, 3), np.uint8)), **options)


def spot(shape, index, value=9):
    array = np.zeros(shape, np.uint8)
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        (np.array([np.nan, INF, -0.0]), np.array([np.nan, INF, 0.0], np.float16), None),
        (np.arange(4.0), np.arange(4).astype(ml_dtypes.bfloat16), None),
        (np.zeros((0, 3)), np.zeros((0, 3)), None),
        (math.nan, math.nan, None),
        (photos(), photos(), None),
        (np.array([[0, 1], [5, 3]]), np.array([[0, 2], [2, 3]]), (2, 3, (1, 0), "")),
        (np.uint8([0]), np.uint8([255]), (1, 255, (0,), "")),
        (np.int64(2**62), np.int64(2**62 + 1), (1, 1, (), "")),
        (np.array([2**53 + 1, 0]), np.array([2.0**53, 0]), (1, 1, (0,), "")),
        (np.array([1.0, np.nan]), np.array([9.0, 1.0]), (2, INF, (1,), "")),
        (np.array([INF, 0]), np.array([-INF, 0]), (1, INF, (0,), "")),
        (np.array([3j, 0]), np.array([4 + 0j, 0]), (1, 5, (0,), "")),
        (np.array([True, False]), np.array([True, True]), (1, 1, (1,), "")),
        (np.array([1.00390625, 0]), np.array([1, 0], ml_dtypes.bfloat16), (1, 2**-8, (0,), "")),
        (np.zeros((2, 3)), np.zeros(6), (6, INF, None, "shape [2, 3] against [6]")),
        ("yes", "no", (1, INF, (), "")),
        ("1", 1.0, (1, INF, (), "")),
        (photos(), photos(pixels=spot((2, 4, 4, 3), (1, 2, 3, 0))), (1, 9, (1, 2, 3, 0), "")),
        (photos(), photos(names=["a", "c"]), (1, INF, (1,), "names")),
        (photos(), photos(fields={"psnr": [1.0, 2.5]}), (1, 0.5, (1,), "fields/psnr")),
        (
            ss.Audio(np.zeros(8, np.float32), sample_rate=8000),
            ss.Audio(np.zeros(8, np.float32), sample_rate=16000),
            (1, INF, None, "attributes: sample_rate"),
        ),
        (photos(), photos(fields={}), (1, INF, None, "fields/psnr, which only one has")),
        (
            photos(sizes=[[4, 4], [2, 3]]),
            photos(sizes=[[4, 4], [2, 3]], pixels=spot((2, 5, 6, 3), (1, slice(1, 4), 2, 0))),
            (1, 9, (1, 1, 2, 0), ""),
        ),
    ],
)
def test_values_are_compared_whatever_their_dtype_and_kind(pair, a, b, expected):
    found = ss.diff(*pair([(0, {"x": a})], [(0, {"x": b})]))
    assert gaps(found) == ([expected] if expected else [])
    assert (found.compared, found.only_a, found.only_b, found.losses) == (1, [], [], [])


def test_tolerances_are_those_of_numpy(pair):
    rng = np.random.default_rng(0)
    a = rng.normal(size=500)
    b = a + rng.normal(size=500) * 0.05
    logs = pair([(0, {"x": a})], [(0, {"x": b})])
    for rtol, atol in [(0.05, 0), (0, 0.05), (0.02, 0.02)]:
        (found,) = ss.diff(*logs, rtol=rtol, atol=atol)
        assert found.count == np.count_nonzero(~np.isclose(a, b, rtol, atol))
    assert ss.diff(*logs, atol=1) == []
    with pytest.raises(ValueError, match="rtol is -1"):
        ss.diff(*logs, rtol=-1)


def layers(changed_from, *, at=True, order=range(3), **options):
    """Four steps, which differ from `changed_from` on: a step, layer and position in the layer."""
    return [
        (
            step,
            {tag: np.full(3, layer + 1.0 + ((step, layer, position) >= changed_from))},
            {"at": layer, **options} if at else options,
        )
        for step in range(4)
        for layer in order
        for position, tag in enumerate(["z/attention", "mlp"])
    ]


NEVER = (9, 0, 0)
ALONE = {"stats_every": 1, "every": None}


@pytest.mark.parametrize(
    "options", [{}, {"at": False}, {"order": [2, 1, 0]}, ALONE, {**ALONE, "at": False}], ids=str
)
def test_differences_come_in_execution_order_however_the_other_side_was_written(pair, options):
    found = ss.diff(*pair(layers(NEVER), layers((3, 1, 1), **options)))
    assert [(d.step, d.tag, d.at) for d in found] == [
        (3, "mlp", (1,)),
        (3, "z/attention", (2,)),
        (3, "mlp", (2,)),
    ]
    assert (found.compared, found.only_a, found.only_b) == (24, [], [])


def test_a_write_without_a_layer_is_not_paired_with_one_of_several_layers(pair):
    x = np.arange(12.0).reshape(3, 4)
    a = [(0, {"loss": 1.0, "x": x})]
    found = ss.diff(*pair(a, [(0, {"loss": 1.0}), (0, {"x": x}, {**ALONE, "stats_axis": 0})]))
    assert (found, found.compared, len(found.only_a), len(found.only_b)) == ([], 1, 1, 3)


def test_statistics_differ_only_where_the_arrays_must_have(pair):
    import jax.numpy as jnp

    x = np.random.default_rng(0).normal(size=100_000).astype(np.float32)
    x -= x.mean()
    with_nan = np.where(np.arange(len(x)) == 5, np.nan, x)
    sides = {"same": x, "rounded": x.astype(ml_dtypes.bfloat16), "scaled": 2 * x, "nan": with_nan}
    logs = pair(
        [(0, dict.fromkeys(sides, x))],
        [(0, {tag: jnp.asarray(array) for tag, array in sides.items()}, ALONE)],
    )
    assert {d.tag for d in ss.diff(*logs)} == {"rounded", "scaled", "nan"}
    assert {d.tag: d.detail for d in ss.diff(*logs, rtol=0.01)} == {
        "scaled": "statistics: min, max, rms",
        "nan": "statistics: nan_count",
    }


def test_repeats_pair_in_order_and_the_rest_is_one_sided(pair):
    a, b = pair(
        [(0, {"x": 1.0}), (0, {"x": 2.0}), (0, {"x": 3.0}), (1, {"old": 1.0})],
        [(0, {"x": 1.0}), (0, {"x": 3.0}), (5, {"x": 1.0}, {"at": 2})],
    )
    found = ss.diff(a, b)
    assert gaps(found) == [(1, 1, (), "")]
    assert found.only_a == [(".", "x", 0, ()), (".", "old", 1, ())]
    assert found.only_b == [(".", "x", 5, (2,))]
    assert ss.diff(a, b, latest=True) == []
    assert ss.diff(a, b, tags=["old", "x"], latest=True).only_a == [(".", "old", 1, ())]
    with pytest.raises(ss.SummaryStoreError, match="No tag matches 'odl'"):
        ss.diff(a, b, tags="odl")


def test_two_runs_of_an_open_reader_are_compared_up_to_a_limit(pair, tmp_path):
    pair(layers(NEVER), layers((1, 0, 0)))
    reader = ss.Reader(tmp_path)
    (first,) = ss.diff(reader, reader, run_a="a", run_b="b", steps=slice(2, None), limit=1)
    assert (first.run, first.step, first.tag) == ("a", 2, "z/attention")


def test_large_arrays_are_streamed(pair):
    a = np.zeros((4096, 4096), np.float32)
    b = a.astype(np.float16)
    b[4000, 7], b[9, 9] = 3, 1
    logs = pair([(0, {"x": a})], [(0, {"x": b})])
    tracemalloc.start()
    found, (_, peak) = ss.diff(*logs), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert gaps(found) == [(2, 3, (4000, 7), "")]
    assert peak < a.nbytes / 2


def test_another_writers_log_equals_itself(tmp_path):
    found = ss.diff(*[logs.saved(tmp_path / name, logs.foreign()) for name in "ab"])
    assert (found, found.compared) == ([], 140)


@pytest.mark.parametrize("kind", ["audio", "image"])
def test_media_that_cannot_be_decoded_are_compared_by_their_bytes(tmp_path, kind):
    def log(name, data):
        value = Summary.Value(tag="x", **{kind: {f"encoded_{kind}_string": data}})
        return logs.saved(tmp_path / name, damage.record(0, value))

    assert ss.diff(log("a", b"ID3 one"), log("b", b"ID3 one")) == []
    found = ss.diff(log("a", b"ID3 one"), log("b", b"ID3 two"))
    assert gaps(found) == [(1, INF, None, "encoded files")]


def test_an_image_over_the_decoding_limit_is_compared_by_its_bytes_and_is_no_damage(tmp_path):
    from PIL import Image

    def log(name, corner):
        # With a palette of colours, a pixel takes one byte to make and three bytes to decode.
        image, png = Image.new("P", (10_000, 10_000)), io.BytesIO()
        image.putpalette([0, 0, 0, 255, 0, 0])
        image.putpixel((0, 0), corner)
        image.save(png, "PNG", compress_level=1)
        value = Summary.Value(tag="x", image={"encoded_image_string": png.getvalue()})
        return logs.saved(tmp_path / name, damage.record(0, value))

    a, b = log("a", 0), log("b", 1)
    assert run("diff", a, a) == (0, "No difference in the 1 write that both have.\n", "")
    found = ss.diff(a, b)
    assert (gaps(found), found.losses) == ([(1, INF, None, "encoded files")], [])


def test_the_command_names_the_first_difference_and_exits_4(pair):
    a, b = pair(layers(NEVER), [*layers((3, 2, 0)), (4, {"mlp": np.ones(3)})])
    status, text, _ = run("diff", a, b)

    assert status == 4
    assert text.splitlines() == [
        "The error jumps at step 3: z/attention at layer 2",
        "  Relative error 2.5e-01, after none earlier in the step",
        "  3 values differ, by up to 1 at index [0]",
        "",
        "  STEP 3, IN ORDER  LAYER  RELATIVE",
        "  z/attention           0         0",
        "  mlp                   0         0",
        "  z/attention           1         0",
        "  mlp                   1         0",
        "> z/attention           2   2.5e-01  ###############",
        "  mlp                   2   2.5e-01  ###############",
        "",
        "First differs at step 3: z/attention at layer 2",
        "",
        f"Only in {b}: 1 write",
        "  mlp: 1 at step 4",
        "",
        "2 of the 24 writes that both have differ.",
    ]
    assert run("diff", a, b, "--atol", "1").status == 4
    assert run("diff", a, b, "--steps", ":3") == (
        0,
        "No difference in the 18 writes that both have.\n",
        "",
    )
    assert run("diff", a, b, "--rtol", "nan").status == 2


def test_a_difference_outranks_damage(pair):
    marked = np.full(64, 7, np.uint8)
    a, b = pair(
        [(0, {"x": marked, "y": 1.0, "z": 1.0})], [(0, {"x": marked, "y": np.nan, "z": 1.0})]
    )
    for log in (a, b):
        (file,) = log.iterdir()
        file.write_bytes(file.read_bytes().replace(marked.tobytes(), bytes(64)))

    assert run("diff", a, b).status == 4
    assert run("diff", a, b, "--exclude", "y")[:2] == (
        3,
        "No difference in the 1 write that both have.\n",
    )
    result = run_json("diff", a, b)
    assert [(d["tag"], d["at"], d["max_abs"]) for d in result["differences"]] == [("y", [], "inf")]
    assert [(x["tag"], x["reason"][-6:]) for x in result["losses"]] == [
        ("x", "(in A)"),
        ("x", "(in B)"),
    ]


def test_a_damaged_write_does_not_count_as_compared(pair):
    marked = np.full(64, 7, np.uint8)
    a, b = map(ss.Reader, logs := pair(*[[(0, {"x": marked, "y": 1.0})]] * 2))
    (file,) = logs[1].iterdir()
    file.write_bytes(file.read_bytes().replace(marked.tobytes(), bytes(64)))

    found = ss.diff(a, b)
    assert (found.compared, [write.tag for write in found.errors]) == (1, ["y"])
    assert [loss.tag for loss in found.losses] == ["x"]


def test_a_scanned_step_compares_across_both_jits_forwards_and_backwards(tmp_path):
    import jax
    import jax.numpy as jnp

    def train(jit, name, gains):
        with ss.Writer(tmp_path / name) as writer:

            def loss(x):
                def layer(h, gain):
                    return writer.tap(0, "h", h * gain, grad=True), None

                return jax.lax.scan(layer, x, jnp.array(gains))[0].sum()

            jit(jax.grad(loss))(jnp.ones(2))
        return tmp_path / name

    a = train(ss.jit, "a", [1.0, 2.0, 3.0])
    found = ss.diff(a, train(jax.jit, "b", [1.0, 4.0, 3.0]))
    assert [(d.tag, d.at) for d in found] == [("h", (1,)), ("h", (2,)), ("h/grad", (0,))]
    assert found.compared == 6


def test_abandoned_steps_are_left_out_unless_all_jobs_are_asked_for(tmp_path):
    for name, steps, bad in [("a", range(6), None), ("b", range(5), 4), ("b", range(3, 6), None)]:
        with ss.Writer(tmp_path / name) as writer:
            for step in steps:
                writer.write(step, {"loss": 9.0 if step == bad else 1.0})
    a, b = tmp_path / "a", tmp_path / "b"

    assert (ss.diff(a, b), ss.diff(a, b).only_b) == ([], [])
    assert [d.step for d in ss.diff(a, b, current=False)] == [4]
    status, text, _ = run("diff", a, b)
    assert (status, "--all-jobs includes them" in text) == (0, True)
    assert run("diff", a, b, "--all-jobs").status == 4


def test_logs_of_one_run_each_pair_whatever_the_runs_are_called(tmp_path):
    def write(folder, value):
        with ss.Writer(tmp_path / folder) as writer:
            writer.write(0, {"x": value})

    write("a/monday", 1.0)
    write("b/tuesday", 2.0)
    a, b = tmp_path / "a", tmp_path / "b"
    assert [(d.run, d.max_abs) for d in ss.diff(a, b)] == [("monday", 1)]
    assert "'monday' was compared with 'tuesday'" in run("diff", a, b).out

    write("b/friday", 1.0)
    with pytest.raises(ss.SummaryStoreError, match="Runs of B: 'friday', 'tuesday'"):
        ss.diff(a, b)
    assert run("diff", a, b, "--run", "monday", "--run", "friday").status == 0


@pytest.mark.parametrize(
    ("a", "b", "words"),
    [
        ([], [], "Nothing was compared"),
        ([(0, {"x": 1.0})], [], "B has no selected write"),
        ([(0, {"c": ss.HParams({"lr": 1})})], [(0, {"c": ss.HParams({"lr": 1})})], "neither log"),
        ([(0, {"h/0": 1.0})], [(0, {"blocks": 1.0})], "'h/0'\n.*'blocks'\n.*--rename OLD=NEW"),
        ([(0, {"x": 1.0})], [(1, {"x": 1.0}), (5, {"x": 1.0})], "of A: 0\n  Steps of B: 1 to 5"),
    ],
)
def test_comparing_nothing_is_an_error_that_says_why(pair, a, b, words):
    logs = pair(a, b)
    with pytest.raises(ss.SummaryStoreError, match=words):
        ss.diff(*logs)
    assert run("diff", *logs, "--common")[:2] == (1, "")


def test_settings_are_shown_apart_and_are_never_a_difference(pair):
    def log(settings, last):
        settings = ss.HParams({"same": [math.nan], **settings})
        return [(0, {"config": settings, "x": 1.0}), (1, {"x": last})]

    a, b = pair(
        log({"opt": {"lr": 0.1}, "n": 64}, 1.0), log({"opt": {"lr": 1}, "n": 64.0, "new": "y"}, 2.0)
    )
    found = ss.diff(a, b)
    assert ([(d.tag, d.step) for d in found], found.compared) == ([("x", 1)], 2)
    assert [(s.name, s.a, s.b) for s in found.settings] == [("new", None, "y"), ("opt.lr", 0.1, 1)]
    assert [s.name for s in ss.diff(a, b, common=True).settings] == ["opt.lr"]
    assert ss.diff(a, b, exclude="config").settings == []
    status, text, _ = run("diff", a, b, "--steps", "0")
    assert status == 0
    assert text.splitlines()[:4] == [
        "The runs' settings differ:",
        "  SETTING  A        B",
        '  new      not set  "y"',
        "  opt.lr   0.1      1",
    ]


def test_differences_over_several_steps_are_summed_up_by_tag(pair):
    assert (
        "  TAG                     FROM STEP  WRITES  MAX ABS  MAX RELATIVE\n"
        "  mlp at layer 2                  2       4        1       5.0e-01\n"
        "  z/attention at layer 0          3       3        1       5.0e-01\n"
    ) in run("diff", *pair(layers(NEVER), layers((2, 2, 1)))).out


def test_an_answer_from_statistics_alone_says_so(pair):
    logs = pair([(0, {"x": np.array([1.0, 2.0])})], [(0, {"x": np.array([2.0, 1.0])}, ALONE)])
    assert (ss.diff(*logs), ss.diff(*logs).by_statistics) == ([], 1)
    assert "1 write had only statistics to compare" in run("diff", *logs).out


# Relative errors and the jump

X = np.random.default_rng(0).normal(size=1000)
NOISE = np.random.default_rng(1).normal(size=1000)
NOISE *= np.linalg.norm(X) / np.linalg.norm(NOISE)


def with_errors(pair, *steps, dtype=np.float32, **options):
    """Two logs whose writes "0", "1" and so on have these relative errors, step by step."""

    def log(share):
        return [
            (step, {str(n): (X + share * error * NOISE).astype(dtype)}, options)
            for step, errors in enumerate(steps)
            for n, error in enumerate(errors)
        ]

    return pair(log(1), log(0))


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        (np.array([3.0, 5.0]), np.array([3.0, 4.0]), 0.2),
        (np.array([3e200, 5e200]), np.array([3e200, 4e200]), 0.2),
        (np.array([3e-200, 5e-200]), np.array([3e-200, 4e-200]), 0.2),
        (np.array([3, 5, -INF, np.nan]), np.array([3, 4, -INF, np.nan]), 0.2),
        (np.array([3j, 5]), np.array([3j, 4]), 0.2),
        (np.uint8([3, 3]), np.uint8([3, 4]), 0.2),
        (np.full(600_000, 1.25, np.float32), np.ones(600_000, ml_dtypes.bfloat16), 0.25),
        (5.0, 4.0, 0.25),
        (np.ones(2), np.zeros(2), INF),
        (np.array([1, np.nan]), np.ones(2), INF),
        (np.ones(2), np.ones(3), INF),
        ("yes", "no", None),
    ],
)
def test_the_relative_error_is_the_norm_of_the_difference_over_that_of_b(pair, a, b, expected):
    (found,) = ss.diff(*pair([(0, {"x": a})], [(0, {"x": b})]))
    assert found.relative == pytest.approx(expected)


@pytest.mark.parametrize(
    ("steps", "dtype", "expected"),
    [
        ([[0, 1e-7, 3e-7, 6e-4, 1e-1]], np.float32, (0, "3")),
        ([[0, 5e-7, 1e-6, 4e-6, 2e-5]], np.float32, None),
        ([[1e-3, 1e-3]], np.float32, (0, "0")),
        ([[0, 1e-7]], np.float64, (0, "1")),
        ([[0, 5e-3, 2e-2]], ml_dtypes.bfloat16, None),
        ([[0, 5e-3, 2e-1]], ml_dtypes.bfloat16, (0, "2")),
        ([[1e-6] * 2, [5e-6] * 2, [3e-5] * 2, [2e-4] * 2], np.float32, None),
        ([[1e-6] * 2, [5e-6] * 2, [3e-5, 1e-2]], np.float32, (2, "1")),
    ],
)
def test_the_jump_is_far_above_the_earlier_errors_and_rounding(pair, steps, dtype, expected):
    found = ss.diff(*with_errors(pair, *steps, dtype=dtype))
    assert (found.jump and (found.jump.step, found.jump.tag)) == expected
    assert found.jump is None or found.jump in found


def test_the_errors_are_those_of_one_step_in_order_whatever_the_tolerance(pair):
    logs = with_errors(pair, [0, 0, 0], [0, 1e-6, 1e-6], [0, 1e-6, 1e-2])

    def errors(**options):
        found = ss.diff(*logs, **options).errors
        assert [write.tag for write in found] == ["0", "1", "2"]
        return found[0].step, [round(write.relative, 7) for write in found]

    assert errors() == errors(atol=1e-3) == (2, [0, 1e-6, 1e-2])
    assert errors(steps=[0, 1]) == errors(steps=1, atol=1) == (1, [0, 1e-6, 1e-6])
    assert errors(steps=0) == (0, [0, 0, 0])
    assert ss.diff(*logs, atol=1).jump is None


def test_statistics_give_a_lower_bound_that_can_show_a_jump(pair):
    x = X.astype(np.float32)
    rounded = x.astype(ml_dtypes.bfloat16)
    a = [(0, {"rounded": rounded}, ALONE), (0, {"scaled": rounded * 2}, ALONE)]
    found = ss.diff(*pair(a, [(0, {"rounded": x}, ALONE), (0, {"scaled": x}, ALONE)]))
    assert 0 < found[0].relative <= np.linalg.norm(rounded - x) / np.linalg.norm(x)
    assert (found.jump.tag, found.jump.relative) == ("scaled", pytest.approx(1, abs=0.01))


def test_text_and_choices_that_rounding_flipped_are_no_jump(pair):
    def log(note, x):
        values = {"note": note, "x": x, "bins": ss.Histogram(x), "best": x.reshape(-1, 2).argmax(1)}
        return [(0, {tag: value}) for tag, value in values.items()]

    tied = np.append([1, 1.001] * 2, X).astype(np.float32)  # bfloat16 cannot tell these apart.
    found = ss.diff(*pair(log("old", tied.astype(ml_dtypes.bfloat16)), log("new", tied)))
    assert ([d.tag for d in found], found.jump) == (["note", "x", "bins", "best"], None)
    assert found[3].relative > 10 * found[1].relative


def test_the_command_cuts_a_long_step_to_a_screen_around_the_jump(pair):
    logs = with_errors(pair, [1e-7] * 30 + [1e-3] * 30)
    lines = run("diff", *logs).out.splitlines()
    assert lines[0] == "The error jumps at step 0: 30"
    assert {"  ... 21 earlier writes", "  ... 25 later writes, which --json lists"} < set(lines)
    assert [line.split()[1] for line in lines if line.startswith(">")] == ["30"]
    assert len(lines) < 30
    result = run_json("diff", *logs)
    assert (result["jump"]["tag"], len(result["errors"])) == ("30", 60)
    assert run("diff", *logs, "--tag", "?").out.startswith("There is no jump in the error.")
    assert "no jump in the error so far" in run("diff", *logs, "--limit", "3").out


# Renaming


@pytest.fixture
def unrolled_and_scanned(pair):
    """Twelve layers, which differ in the last one's mlp."""
    places = [(layer, part) for layer in range(12) for part in ("/norm", "/mlp", "")]
    a = [(0, {f"h/{layer}{part}": layer + 1.0}) for layer, part in places]
    b = [
        (0, {f"blocks{part}": layer + 1.0 + ((layer, part) == (11, "/mlp"))}, {"at": layer})
        for layer, part in places
    ]
    return pair([*a, (0, {"a=[b]": 1.0})], [*b, (0, {"c": 1.0})])


def test_a_number_in_a_tag_becomes_the_layer(unrolled_and_scanned):
    found = ss.diff(*unrolled_and_scanned, rename={"h/{at}*": "blocks*", "a=[b]": "c"})
    (jump,) = found
    assert (jump.tag, jump.at, jump.tag_a, jump.at_a) == ("blocks/mlp", (11,), "h/11/mlp", ())
    assert (found.jump, found.compared, found.only_a, found.only_b) == (jump, 37, [], [])


def test_filters_see_the_new_names_and_common_ignores_the_rest(unrolled_and_scanned):
    rule = "--rename", "h/{at}/norm=blocks/norm"
    status, text, _ = run("diff", *unrolled_and_scanned, *rule)
    assert (status, "pass --rename OLD=NEW" in text) == (4, True)
    assert run("diff", *unrolled_and_scanned, *rule, "--tag", "blocks/norm").status == 0
    assert run("diff", *unrolled_and_scanned, *rule, "--rename", "a=[b]=c", "--common")[:2] == (
        0,
        "No difference in the 13 writes that both have.\n",
    )
    assert run("diff", *unrolled_and_scanned, "--rename", "h").status == 2
    assert run("diff", *unrolled_and_scanned, *rule, "--rename", "h/{at}/norm=c").status == 2


def test_the_first_matching_rule_counts_and_a_number_can_stay_in_the_tag(pair):
    logs = pair([(0, {"h/3/fc": 1.0, "h/3/ln": 2.0})], [(0, {"L_3/Dense": 1.0, "L_3/ln": 2.0})])
    found = ss.diff(*logs, rename={"h/{at}/fc": "L_{at}/Dense", "h/{at}/*": "L_{at}/*"})
    assert [(e.tag, e.at, e.relative) for e in found.errors] == [
        ("L_3/Dense", (), 0),
        ("L_3/ln", (), 0),
    ]


@pytest.mark.parametrize(
    ("rename", "words"),
    [
        ({"layers/{at}": "blocks"}, "matches no tag of A.*\n.*'h/0/mlp'"),
        ({"h/*/mlp": "blocks/mlp"}, "For a layer's number use {at}"),
        ({"h/*": "h/{at}/*"}, "swap the two logs"),
        ({"h/{at}*": "blocks*", "h/{at}/mlp": "c"}, "put this one before them"),
    ],
)
def test_a_rule_that_cannot_work_is_refused(unrolled_and_scanned, rename, words):
    with pytest.raises(ss.SummaryStoreError, match=words):
        ss.diff(*unrolled_and_scanned, rename=rename)


@pytest.mark.parametrize("every", [None, 1])
def test_a_number_in_a_tag_goes_before_the_index_that_stats_axis_adds(tmp_path, every):
    options = {"every": every, "stats_every": 1, "stats_axis": 0}
    with ss.Writer(tmp_path / "a") as unrolled, ss.Writer(tmp_path / "b") as scanned:
        for layer, x in enumerate(np.arange(12.0).reshape(2, 2, 3)):
            unrolled.write(0, {f"h/{layer}": x}, **options)
            scanned.write(0, {"blocks": x}, at=layer, **options)
    found = ss.diff(tmp_path / "a", tmp_path / "b", rename={"h/{at}": "blocks"})
    assert (found, found.only_a, found.only_b, found.by_statistics) == ([], [], [], 4)
