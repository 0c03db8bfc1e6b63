"""`explain` on the classic causes of a NaN, and through each transformation."""

import linecache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec

import summarystore as ss


def line_of(found):
    file, _, number = found.source.rpartition(":")
    return linecache.getline(file, int(number)).strip()


def normalised(x):
    return x / jnp.linalg.norm(x, axis=-1, keepdims=True)


def with_a_zero_row(dtype=jnp.float32):
    return jnp.ones((3, 4), dtype).at[1].set(0)


def test_a_finite_result_has_no_explanation():
    def f(x):
        scores = jnp.where(x > 0, x, -jnp.inf)
        return jax.nn.softmax(scores) + jnp.where(x > 0, jnp.log(x), 0)

    assert ss.explain(f, jnp.array([1.0, -1.0, 0.0])) is None


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_dividing_by_a_norm_of_zero_is_named_with_its_line_and_numbers(dtype):
    found = ss.explain(lambda x: normalised(x).sum(), with_a_zero_row(dtype))
    assert (found.op, found.at, found.backward, found.index) == ("div", (), False, (1, 0))
    said, where = str(found).splitlines()
    assert said == "div made the first NaN, in the forward pass, at index [1, 0]: 0.0 / 0.0"
    assert where.endswith("in normalised: return x / jnp.linalg.norm(x, axis=-1, keepdims=True)")


def test_the_gradient_of_a_norm_at_zero_is_in_the_backward_pass_of_its_own_line():
    def loss(x):
        harmless = jnp.linalg.norm(x + 1, axis=-1)
        guilty = jnp.linalg.norm(x, axis=-1)
        return (harmless + guilty).sum()

    assert ss.explain(loss, with_a_zero_row()) is None
    found = ss.explain(jax.grad(loss), with_a_zero_row())
    assert (found.backward, found.index) == (True, (1,))
    assert line_of(found).startswith("guilty =")
    assert "Keep its input away from zero" in str(found)


@pytest.mark.parametrize(
    ("function", "bad", "op", "backward"),
    [(jnp.sqrt, 0.0, "div", True), (jnp.log, 0.0, "div", True), (jnp.sqrt, -1.0, "sqrt", False)],
)
def test_what_a_where_hides_forwards_is_found_in_the_gradient(function, bad, op, backward):
    def loss(x):
        y = function(x)
        return jnp.where(x > 0, y, 0).sum()

    x = jnp.array([4.0, bad])
    assert ss.explain(loss, x) is None
    found = ss.explain(jax.grad(loss), x)
    assert (found.op, found.backward, found.index) == (op, backward, (1,))
    assert line_of(found) == "y = function(x)"


@pytest.mark.parametrize("as_argument", [False, True])
def test_a_wholly_masked_row_blames_the_softmax_and_not_the_mask(as_argument):
    def attend(scores, mask):
        scores = scores + mask if as_argument else jnp.where(mask == 0, scores, -jnp.inf)
        return jax.nn.softmax(scores) @ jnp.ones(3)

    mask = np.array([[0, -np.inf, -np.inf], [-np.inf] * 3], np.float32)
    found = ss.explain(attend, jnp.ones((2, 3)), mask)
    assert (found.op, found.index) == ("sub", (1, 0))
    assert line_of(found).startswith("return jax.nn.softmax")
    assert "-inf - -inf" in str(found) and "every entry of the row is masked" in str(found)


def test_an_overflow_in_float16_comes_before_the_nan_that_it_led_to():
    def attend(x):
        mask = jnp.log(jnp.tril(jnp.ones((3, 3), x.dtype)))  # A -inf that is made, and earlier.
        scores = x @ x.T
        return jax.nn.softmax(scores + mask)

    found = ss.explain(attend, jnp.ones((3, 4), jnp.float16).at[1].set(200))
    assert (found.op, found.index, line_of(found)) == ("dot_general", (1, 1), "scores = x @ x.T")
    assert "float16 ends at 65504" in str(found)
    assert "sub then made a NaN of it, in the forward pass: inf - inf" in str(found)


def test_a_nan_in_the_batch_is_named_as_an_argument():
    def loss(params, batch):
        return (batch["x"] @ params).mean()

    x = np.ones((4, 3), np.float32)
    x[2, 1] = np.nan
    for found in (
        ss.explain(jax.grad(loss), jnp.ones(3), {"x": x}),
        ss.explain(loss, jnp.ones(3), batch={"x": x}),
    ):
        assert (found.op, found.source, found.index) == ("argument", None, (2, 1))
        said = str(found).splitlines()[0]
        assert said == "The argument batch['x'] already held nan, at index [2, 1]"


def test_a_harmless_nan_in_the_same_array_is_not_blamed():
    def f(x, y, wanted):
        logs = jnp.log(x)
        ratios = logs / y
        return jnp.where(wanted, ratios, 0).sum()

    x, y = jnp.array([-1.0, 1, 1, 2, 1, 1]), jnp.array([1.0, 0, 0, 1, 0, 0])
    found = ss.explain(f, x, y, np.array([0, 0, 0, 1, 1, 1], bool))
    assert (found.op, found.index) == ("div", (4,))


def test_a_sort_only_hands_on_an_infinity():
    found = ss.explain(lambda x: jnp.sort(jnp.log(x))[0], jnp.array([3.0, 0.0, 2.0]))
    assert (found.op, found.index) == ("log", (1,))


def test_an_index_out_of_bounds_is_said_to_be_one():
    found = ss.explain(lambda table, i: jnp.take(table, i), jnp.ones(3), jnp.array([1, 7]))
    assert (found.op, found.index) == ("gather", (1,))
    assert "out of bounds" in str(found)


def test_a_nan_that_the_function_closes_over_is_a_constant():
    weights = np.array([1, np.nan], np.float32)
    found = ss.explain(lambda x: x * weights, jnp.ones(2))
    assert (found.op, found.index) == ("constant", (1,))


def layer(x, scale):
    return normalised(x * scale)


@jax.custom_vjp
def layer_with_own_gradient(x, scale):
    return layer(x, scale)


layer_with_own_gradient.defvjp(lambda x, scale: (layer(x, scale), None), lambda _, g: (g, None))
layer_with_own_tangent = jax.custom_jvp(layer)
layer_with_own_tangent.defjvp(lambda primals, tangents: (layer(*primals), tangents[0]))


def scanned(body, **options):
    return lambda x, scales: lax.scan(lambda x, s: (body(x, s), x), x, scales, **options)[0]


def looped(x, scales, count=4):
    def body(state):
        return state[0] + 1, layer(state[1], scales[state[0]])

    return lax.while_loop(lambda state: state[0] < count, body, (0, x))[1]


def summed(f):
    return jax.grad(lambda x, scales: f(x, scales).sum())


MODELS = {
    "jit": jax.jit(scanned(jax.jit(layer)), donate_argnums=0),
    "ss.jit": ss.jit(scanned(layer)),
    "reverse": scanned(layer, reverse=True),
    "while": looped,
    "cond": scanned(lambda x, s: lax.cond(s < 1, layer, lambda x, _: x, x, s)),
    "custom_vjp": scanned(layer_with_own_gradient),
    "custom_jvp": scanned(layer_with_own_tangent),
    "grad": summed(scanned(layer)),
    "grad of remat": summed(scanned(jax.checkpoint(layer))),
}


@pytest.mark.parametrize("name", MODELS)
def test_it_looks_inside_each_transformation(name):
    x = jnp.ones(4)
    found = ss.explain(MODELS[name], x, jnp.array([1.0, 1, 0, 1]))
    assert (found.op, found.at, found.backward) == ("div", (2,), False)
    assert line_of(found).startswith("return x / jnp.linalg.norm")
    assert not x.is_deleted()


def test_a_lane_whose_loop_has_ended_is_not_blamed():
    lanes = jax.vmap(looped, (None, None, 0))
    x, scales = jnp.ones(4), jnp.array([1.0, 1, 0, 1])
    assert ss.explain(jax.vmap(looped), jnp.ones((2, 4)), jnp.ones((2, 4))) is None
    found = ss.explain(lanes, x, scales, jnp.array([1, 4]))
    assert (found.op, found.at, found.index) == ("div", (2,), (1, 0))


def test_a_custom_gradient_that_divides_by_zero_is_in_the_backward_pass():
    @jax.custom_vjp
    def clipped(x):
        return x

    clipped.defvjp(lambda x: (x, None), lambda _, g: (normalised(g),))
    found = ss.explain(jax.grad(lambda x: (clipped(x) * 0).sum()), jnp.ones(2))
    assert (found.op, found.backward) == ("div", True)


def test_another_call_is_named_as_a_whole_and_no_write_is_stored(tmp_path):
    mesh = jax.make_mesh((2,), ("data",), axis_types=(jax.sharding.AxisType.Auto,))

    @ss.jit
    def step(writer, x):
        writer.write(0, {"before": x, "constant": 1.0})

        def on_shard(x):
            writer.write(0, {"inside": x})
            return jnp.log(x)

        spec = PartitionSpec("data")
        logs = jax.shard_map(on_shard, mesh=mesh, in_specs=spec, out_specs=spec)(x)
        return jax.grad(lambda y: (writer.tap(0, "y", y, grad=True) ** 2).sum())(logs)

    with ss.Writer(tmp_path) as writer:
        found = ss.explain(step, writer, jnp.array([1.0, -1.0]))
        writer.write(1, {"after": 1.0})
    assert (found.op, found.index) == ("shard_map", (1,))
    assert line_of(found).startswith("logs = jax.shard_map")
    assert [summary.tag for summary in ss.Reader(tmp_path).summaries()] == ["after"]


def test_python_values_and_keys_are_passed_through():
    def f(key, x, *, train, name):
        noise = jax.random.normal(key, x.shape) if train else 0
        return {"name": name, "y": jnp.log(x) + noise}

    with jax.debug_nans(True):
        found = ss.explain(f, jax.random.key(0), -jnp.ones(2), train=True, name="a")
    assert str(found).startswith(
        "log made the first NaN, in the forward pass, at index [0]: log(-1"
    )


def test_a_wrong_call_names_the_right_one():
    with pytest.raises(TypeError, match=r"not explain\(loss\(params, batch\)\)"):
        ss.explain(jnp.ones(2))
    with pytest.raises(TypeError, match="Call it from outside"):
        jax.jit(lambda x: ss.explain(jnp.log, x))(1.0)


@pytest.mark.parametrize(
    ("f", "x", "said"),
    [
        (jnp.fft.fft, np.complex64([3e38, 3e38]), "its operands are as large as 3e+38"),
        (jnp.exp, np.complex64([100.1 + 1j]), "exp((100.1+1j))"),
        (jnp.linalg.cholesky, -np.eye(2), "the matrix is not positive definite"),
        (lambda a: lax.linalg.triangular_solve(a, a + 1), np.zeros((2, 2)), "is singular"),
        (lambda x: x.astype(jnp.float8_e4m3fn), np.float32([1e4]), "float8_e4m3fn ends at 448"),
        (lambda rate: jnp.ones(2) * rate, float("nan"), "The argument rate already held nan"),
        (lambda b: jnp.log(b["x"]), {"x": np.zeros(1), "file": np.array(["a"])}, "log(0.0)"),
    ],
    ids=["fft", "complex", "cholesky", "solve", "float8", "python nan", "names in a batch"],
)
def test_the_reason_suits_the_operation_and_its_operands(f, x, said):
    assert said in str(ss.explain(f, x))
