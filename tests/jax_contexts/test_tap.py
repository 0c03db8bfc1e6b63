"""`tap` returns its value, and records it and the gradient that flows through it."""

import jax
import jax.numpy as jnp
import numpy as np

import summarystore as ss
from support import ways
from support.ways import jit

X = np.array([1.0, 2.0, 3.0], np.float32)

COMPILED = {
    "jit of grad": lambda f: jit(jax.grad(f)),
    "remat": lambda f: jit(jax.grad(jax.checkpoint(f))),
    "grad of jvp": lambda f: jit(jax.grad(lambda x: jax.jvp(f, (x,), (x,))[0])),
    "grad of jit": lambda f: jax.grad(jit(f)),
}
EAGER = {
    "grad": jax.grad,
    "vjp": lambda f: lambda x: jax.vjp(f, x)[1](1.0)[0],
    "hessian": lambda f: lambda x: jax.jacfwd(jax.grad(f))(x) @ x,
}


@ways.cases("gradient", both=COMPILED, once=EAGER)
def test_the_value_and_its_gradient_are_each_stored_once(writer, stored, gradient):
    result = gradient(lambda x: jnp.sum(writer.tap(4, "h", 2 * x, grad=True) ** 2))(X)

    assert result.tolist() == [8, 16, 24]
    assert stored("h") == [(4, [2, 4, 6])]
    assert stored("h/grad") == [(4, [4, 8, 12])]


def test_without_a_backward_pass_only_the_value_is_stored(writer, read):
    def f(x):
        return writer.tap(0, "h", x, grad=True)

    assert f(X) is X
    assert jit(f)(X).tolist() == X.tolist()
    assert jax.jvp(f, (X,), (2 * X,))[1].tolist() == [2, 4, 6]
    assert [summary.tag for summary in read().summaries()] == ["h"] * 3


def test_the_gradient_has_a_schedule_and_a_nan_check_of_its_own(writer, read):
    def loss(x, step):
        return jnp.sqrt(writer.tap(step, "h", x, every=4, on_nonfinite=True, grad=True))

    f = jit(jax.grad(loss))
    for step in range(5):
        f(0.0 if step == 3 else 1.0, step)

    assert read().steps("h").tolist() == [0, 4]
    assert read().steps("h/grad").tolist() == [0, 3, 4]


def test_each_float_array_of_a_tree_gets_its_own_gradient(writer, read, stored):
    def loss(x):
        tree = {"z": x, "a": x, "unused": x + 1, "count": jnp.arange(2), "note": "hi"}
        tree = writer.tap(0, "t", tree, grad=True)
        assert tree["note"] == "hi"
        return jnp.sum(2 * tree["z"] + 3 * tree["a"])

    assert jit(jax.grad(loss))(X).tolist() == [5, 5, 5]
    assert [tag for tag in read().tags() if "grad" in tag] == [
        "t/grad/a",
        "t/grad/unused",
        "t/grad/z",
    ]
    assert stored("t/grad/z") == [(0, [2, 2, 2])]
    assert stored("t/grad/a") == [(0, [3, 3, 3])]
    assert stored("t/grad/unused") == [(0, [0, 0, 0])]


def test_grad_of_vmap_stacks_or_splits_the_gradient_like_the_value(writer, stored):
    def f(step, x):
        return writer.tap(step, "each", writer.tap(0, "stack", x, grad=True), grad=True) ** 2

    jit(jax.grad(lambda x: jax.vmap(f)(jnp.arange(3), x).sum()))(X)

    assert stored("stack/grad") == [(0, [2, 4, 6])]
    assert stored("each/grad") == [(0, 2), (1, 4), (2, 6)]


@ways.once
def test_the_gradient_of_an_image_is_a_tensor(writer, read):
    jax.grad(lambda x: writer.tap(0, "x", ss.Image(x), grad=True).data.sum())(jnp.ones((2, 2)))

    assert [(s.tag, s.kind) for s in read().summaries()] == [("x", "image"), ("x/grad", "tensor")]
