"""`capture` agrees with the libraries' tools for intermediate values, and leaves them working."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from numpy.testing import assert_allclose

import summarystore as ss

KEY = jax.random.key(0)
X = np.linspace(-1, 1, 8, dtype=np.float32).reshape(2, 4)


class Sowing(nn.Module):
    @nn.compact
    def __call__(self, x):
        self.sow("intermediates", "input", x)
        return jnp.tanh(self.perturb("probe", nn.Dense(4, name="dense")(x)))


def test_it_records_what_linen_captures_and_the_gradient_that_perturb_gives(writer, recorded):
    model = nn.Sequential([Sowing(), Sowing()])
    variables = model.init(KEY, X)

    def loss(variables, model):
        y, state = model.apply(variables, X, capture_intermediates=True, mutable="intermediates")
        return y.sum(), state["intermediates"]

    expected = jax.grad(loss, has_aux=True)(variables, model)
    found = jax.grad(lambda v: loss(v, writer.capture(0, model, grad=True)), has_aux=True)(
        variables
    )

    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-6), found, expected)
    (gradients, sown), ours = expected, recorded()
    for name in ("layers_0", "layers_1"):
        assert_allclose(ours[f"act/{name}"], sown[name]["__call__"], atol=1e-6)
        probe = gradients["perturbations"][name]["probe"]
        assert_allclose(ours[f"act/{name}/dense/grad"], [probe], atol=1e-6)


def test_another_linen_model_that_the_model_applies_has_paths_of_its_own(writer, recorded):
    teacher = Sowing()
    frozen = teacher.init(KEY, X)

    class Student(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(3, name="dense")(teacher.apply(frozen, x))

    writer.capture(0, Student()).apply(Student().init(KEY, X), X)

    shapes = {tag: np.shape(arrays) for tag, arrays in recorded().items()}
    assert shapes == {"act/dense": (1, 2, 3), "act/Sowing/dense": (1, 2, 4)}


class Remembering(nnx.Module):
    def __init__(self):
        self.linear, self.calls, self.last = nnx.Linear(4, 4, rngs=nnx.Rngs(0)), 0, nnx.data(None)

    def __call__(self, x):
        self.calls, self.last = self.calls + 1, self.linear(x)
        return self.last


def test_an_nnx_model_keeps_what_it_assigns_to_plain_attributes(writer, recorded):
    model = Remembering()
    for step in range(2):
        writer.capture(step, model)(X * step)

    assert model.calls == 2
    assert_allclose(model.last, recorded()["act/linear"][1])


@pytest.mark.skipif(not hasattr(nnx, "capture"), reason="This flax has no nnx.capture.")
def test_it_works_inside_the_capture_of_nnx(writer, recorded):
    model = Remembering()
    options = {"method_outputs": nnx.Intermediate}
    watched = nnx.capture(lambda model: writer.capture(0, model)(X), nnx.Intermediate, **options)

    y, sown = watched(model)

    assert_allclose(y, model(X), atol=1e-6)
    assert_allclose(recorded()["act/linear"], jax.tree.leaves(sown["linear"]))


def test_changing_an_nnx_model_that_was_not_passed_is_explained(writer):
    model = Remembering()

    with pytest.raises(Exception, match="pass it to the function as an argument"):
        writer.capture(0, lambda x: ss.tap("y", model(x)))(X)


def test_a_gradient_that_a_custom_derivative_hides_is_warned_of(writer, recorded):
    f = jax.custom_jvp(lambda x: ss.tap("inside", 2 * x))
    f.defjvps(lambda tangent, *_: tangent)

    with pytest.warns(RuntimeWarning, match="no gradient of inside"):
        assert jax.grad(writer.capture(0, f, grad=True))(1.0) == 1

    assert recorded() == {"act/inside": [2]}
