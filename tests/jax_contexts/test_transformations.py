"""One executed write is one summary, whatever JAX does to the function around it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import summarystore as ss
from support import ways
from support.ways import jit

X = np.array([1.0, 2.0, 3.0], np.float32)

EAGER = {
    "eager": lambda f: f,
    "grad": jax.grad,
    "jvp": lambda f: lambda x: jax.jvp(f, (x,), (x,)),
    "linearize": lambda f: lambda x: jax.linearize(f, x)[1](x),
    "remat": lambda f: jax.grad(jax.checkpoint(f)),
}
COMPILED = {
    "jit": jit,
    "nested jit": lambda f: jit(jit(f)),
    "ahead of time": lambda f: jit(f).lower(X).compile(),
    "donation": lambda f: jit(lambda x: f(x) + x, donate_argnums=0),
    "jit of grad": lambda f: jit(jax.grad(f)),
    "grad of jit": lambda f: jax.grad(jit(f)),
    "value_and_grad": lambda f: jit(jax.value_and_grad(f)),
    "jit of jvp": lambda f: jit(lambda x: jax.jvp(f, (x,), (x,))),
    "jacfwd": lambda f: jit(jax.jacfwd(f)),
    "hessian": lambda f: jit(jax.hessian(f)),
    "jit of remat": lambda f: jit(jax.grad(jax.checkpoint(f))),
    "nested remat": lambda f: jit(
        jax.grad(jax.checkpoint(lambda x: jnp.sin(jax.checkpoint(f)(x))))
    ),
    "cond": lambda f: jit(lambda x: lax.cond(x[0] > 0, f, jnp.sum, x)),
    "grad of cond": lambda f: jit(jax.grad(lambda x: lax.cond(x[0] > 0, f, jnp.sum, x))),
    "switch": lambda f: jit(lambda x: lax.switch(x[0].astype(int), [jnp.sum, f], x)),
    "disable_jit": lambda f: jax.disable_jit()(jit(jax.grad(f))),
}


@ways.cases("transform", both=COMPILED, once=EAGER)
def test_a_write_is_stored_once_for_each_call(writer, stored, transform):
    def f(x):
        writer.write(7, {"x": x, "constant": 1.5, "note": "text"})
        return jnp.sum(jnp.sin(x))

    transformed = transform(f)
    transformed(jnp.array(X))
    transformed(jnp.array(X * 2 - 1))

    assert stored("x") == [(7, [1, 2, 3]), (7, [1, 3, 5])]
    assert stored("constant") == [(7, 1.5)] * 2
    assert stored("note") == [(7, "text")] * 2


LOOPS = {
    "scan": lambda body, x: lax.scan(lambda x, i: (body(i, x), None), x, jnp.arange(3))[0],
    "unrolled scan": lambda body, x: lax.scan(
        lambda x, i: (body(i, x), None), x, jnp.arange(3), unroll=2
    )[0],
    "fori": lambda body, x: lax.fori_loop(0, 3, body, x),
    "while": lambda body, x: lax.while_loop(
        lambda c: c[0] < 3, lambda c: (c[0] + 1, body(*c)), (0, x)
    )[1],
    "grad of scan": lambda body, x: jax.grad(lambda x: LOOPS["scan"](body, x))(x),
    "grad of scan of remat": lambda body, x: LOOPS["grad of scan"](jax.checkpoint(body), x),
}


@ways.compiled_and_eager
@pytest.mark.parametrize("loop", LOOPS.values(), ids=LOOPS)
def test_a_write_in_a_loop_is_stored_for_each_iteration(writer, stored, loop, outer):
    def body(i, x):
        writer.write(i, {"x": x})
        return x * x

    outer(functools.partial(loop, body))(2.0)

    assert stored("x") == [(0, 2), (1, 4), (2, 16)]


def test_tracing_alone_and_untaken_branches_store_nothing(writer, read):
    def f(x):
        writer.write(0, {"x": x, "constant": 1.0})
        return x

    jax.eval_shape(f, X)
    jax.make_jaxpr(f)(X)
    jit(f).lower(X).compile()
    jit(lambda x: lax.cond(x[0] < 0, f, lambda x: x, x))(X)

    assert len(read().summaries()) == 0


def test_a_write_of_nothing_but_constants_fires_on_every_call(writer, stored):
    f = jit(lambda: writer.write(2**40, {"wide": np.int64(2**40 + 5), "fine": 0.1}))
    f()
    f()

    assert stored("wide") == [(2**40, 2**40 + 5)] * 2
    assert stored("fine") == [(2**40, 0.1)] * 2


def test_a_host_array_is_stored_as_it_was_when_traced(writer, stored):
    array = np.zeros(2)
    f = jit(lambda: writer.write(0, {"x": array})).lower().compile()
    array[:] = 1
    f()

    assert stored("x") == [(0, [0, 0])]


@ways.compiled_and_eager
class TestVmap:
    def test_mapped_values_are_one_stack_and_others_stay_single(self, writer, stored, outer):
        x = np.arange(6.0).reshape(2, 3)
        f = jax.vmap(lambda x, y: writer.write(0, {"x": x, "sum": x.sum(), "y": y}), (1, None))
        outer(f)(x, jnp.array(X))

        assert stored("x") == [(0, x.T.tolist())]
        assert stored("sum") == [(0, [3, 5, 7])]
        assert stored("y") == [(0, [1, 2, 3])]

    def test_nested_axes_come_outermost_first(self, writer, stored, outer):
        x = np.arange(24.0).reshape(2, 3, 4)
        outer(jax.vmap(jax.vmap(lambda x: writer.write(0, {"x": x}))))(x)

        assert stored("x") == [(0, x.tolist())]

    def test_a_mapped_step_gives_a_summary_for_each_due_step(self, writer, stored, outer):
        def f(step, x):
            writer.write(step, {"x": x, "shared": jnp.ones(2), "note": "hi"}, every=2)

        outer(jax.vmap(f))(jnp.array([4, 5, 6]), X)

        assert stored("x") == [(4, 1), (6, 3)]
        assert stored("shared") == [(4, [1, 1]), (6, [1, 1])]
        assert stored("note") == [(4, "hi"), (6, "hi")]

    def test_lanes_with_one_step_are_stacked(self, writer, stored, outer):
        outer(jax.vmap(lambda step, x: writer.write(step, {"x": x})))(jnp.array([4, 4, 4]), X)

        assert stored("x") == [(4, [1, 2, 3])]

    def test_a_step_mapped_on_the_inner_axis_keeps_the_outer_stack(self, writer, stored, outer):
        inner = jax.vmap(lambda step, x: writer.write(step, {"x": x}))
        outer(jax.vmap(inner, (None, 0)))(jnp.arange(3), jnp.arange(6).reshape(2, 3))

        assert stored("x") == [(0, [0, 3]), (1, [1, 4]), (2, [2, 5])]

    def test_a_mapped_when_picks_lanes(self, writer, stored, outer):
        f = outer(jax.vmap(lambda x: writer.write(0, {"x": x}, when=x > 1.5)))
        for x in (X, X - 1, X - 2):
            f(x)

        assert stored("x") == [(0, [2, 3]), (0, [2])]

    def test_a_stack_of_images_is_a_named_batch(self, writer, read, outer):
        pixels = np.random.default_rng(0).integers(0, 256, (3, 4, 5, 3), np.uint8)

        def f(image, number):
            writer.write(0, {"out": ss.Image(image, names=["a", "b", "c"], ids=number)})

        outer(jax.vmap(f))(pixels, jnp.array([2, -1, 0]))

        summary = read().get("out", 0)
        assert (summary.kind, summary.names) == ("image", ("c", "a"))
        np.testing.assert_array_equal(summary.read(), pixels[[0, 2]])

    def test_per_example_gradients_write_once(self, writer, stored, outer):
        outer(jax.vmap(jax.grad(lambda x: writer.tap(0, "x", x, grad=True) ** 2)))(X)

        assert stored("x") == [(0, [1, 2, 3])]
        assert stored("x/grad") == [(0, [2, 4, 6])]

    def test_an_empty_batch_of_steps_stores_nothing(self, writer, read, outer):
        outer(jax.vmap(lambda step: writer.write(step, {"x": step})))(jnp.arange(0))

        assert len(read().summaries()) == 0


def test_when_masks_the_finished_lanes_of_a_mapped_loop(writer, stored):
    def count_to(n):
        def body(i):
            writer.write(0, {"n": n}, when=i < n)
            return i + 1

        return lax.while_loop(lambda i: i < n, body, 0)

    jit(jax.vmap(count_to))(jnp.array([1, 2]))

    assert stored("n") == [(0, [1, 2]), (0, [2])]


DTYPES = [
    "bool", "int4", "uint4", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64",
    "uint64", "float4_e2m1fn", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "bfloat16",
    "float16", "float32", "float64", "complex64", "complex128",
]  # fmt: skip


@pytest.mark.parametrize("copies", [1, 3], ids=["few leaves", "many leaves"])
def test_random_bits_of_every_dtype_cross_unchanged(writer, read, copies):
    rng = np.random.default_rng(0)
    arrays = {}
    for name in DTYPES:
        dtype = jnp.dtype(name)
        limit = 2 if name == "bool" else 16 if name[-1] == "4" and dtype.itemsize == 1 else 256
        limit = 16 if name.startswith("float4") else limit
        for i in range(copies):
            bits = rng.integers(0, limit, (5 + i, 64 * dtype.itemsize), np.uint8)
            arrays[f"{name}/{i}"] = bits.view(dtype)
    arrays["empty"] = np.zeros((0, 3), np.float32)

    with jax.enable_x64(True):
        jit(lambda step, x: writer.write(step, x, every=2, on_nonfinite=True))(1, arrays)

    reader = read()
    for name, array in arrays.items():
        back = reader.get(name, 1).read()
        assert (back.dtype, back.shape) == (array.dtype, array.shape), name
        assert back.tobytes() == array.tobytes(), name


@ways.compiled_and_eager
@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_prng_keys_can_be_rebuilt(writer, read, outer, impl):
    keys = jax.random.split(jax.random.key(3, impl=impl))
    outer(lambda keys: writer.write(0, {"keys": keys}))(keys)

    summary = read().get("keys", 0)
    back = jax.random.wrap_key_data(summary.read(), impl=summary.attrs["prng_impl"])
    assert (back == keys).all()


def test_many_small_leaves_are_stored_as_the_program_returns_them(writer, read):
    def f(xs):
        products = [a * b for a, b, _ in xs]
        results = [
            jnp.exp(product) * product + x[2] for product, x in zip(products, xs, strict=True)
        ]
        writer.write(0, {"y": results, "scalars": [y[0] for y in results]})
        return results

    # Optimised machine code may round a product and a sum as one, differently for each use.
    f = jit(f, compiler_options={"xla_backend_optimization_level": 3})
    results = f(np.random.default_rng(0).normal(size=(12, 3, 999)).astype(np.float32))

    reader = read()
    for i, result in enumerate(results):
        assert reader.get(f"y/{i}", 0).read().tobytes() == np.asarray(result).tobytes()
        assert reader.get(f"scalars/{i}", 0).kind == "scalar"


def test_a_write_keeps_the_result_of_a_training_step(writer):
    def step(w, x, record):
        def loss(w):
            hidden = jax.nn.relu(x @ w)
            return jnp.sum((writer.tap(0, "h", hidden, grad=True) if record else hidden) ** 2)

        return w - 0.125 * jax.grad(loss)(w)

    # Small integers leave nothing to round, however XLA fuses the step.
    w, x = np.random.default_rng(0).integers(-4, 5, (2, 8, 8)).astype(np.float32)
    step = jit(step, static_argnums=2)

    np.testing.assert_array_equal(step(w, x, True), step(w, x, False))
