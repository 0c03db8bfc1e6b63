"""`capture` records an unedited torch module."""

import copy
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import summarystore as ss

pytestmark = pytest.mark.peers

X = torch.randn(2, 3, 4, generator=torch.Generator().manual_seed(0))


class Model(nn.Module):
    """Has these submodules, and `function(self, x)` as its forward pass."""

    def __init__(self, function, **modules):
        super().__init__()
        self.function = function
        for name, module in modules.items():
            self.add_module(name, module)

    def forward(self, x):
        return self.function(self, x)

    def encode(self, x):
        return self(2 * x)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def recorded(read):
    """Gives the last array of each tag, in execution order."""
    return lambda: {s.tag: s.read() for s in sorted(read().summaries(), key=lambda s: s.order)}


def mlp(*, inplace=False):
    return nn.Sequential(nn.Sequential(nn.Linear(4, 5), nn.ReLU(inplace)), nn.Linear(5, 2))


def hooks(model):
    return [hook for module in model.modules() for hook in module._forward_hooks.values()]


@pytest.mark.parametrize("inplace", [False, True])
def test_outputs_and_gradients_are_recorded_in_order_and_training_is_unchanged(
    writer, recorded, inplace
):
    model = mlp(inplace=inplace)
    plain = copy.deepcopy(model)
    before = plain[0][0](X)
    after = before.relu()
    result = plain[1](after)
    gradients = torch.autograd.grad(result.square().sum(), [before, after, *plain.parameters()])

    output = writer.capture(0, model, grad=True)(X)
    assert hooks(model) == []
    output.square().sum().backward()

    assert torch.equal(output, result)
    assert all(map(torch.equal, [p.grad for p in model.parameters()], gradients[2:]))
    expected = {"0/0": before, "0/1": after, "0": after, "1": result, "1/grad": 2 * result}
    expected |= {"0/grad": gradients[1], "0/1/grad": gradients[1], "0/0/grad": gradients[0]}
    found = recorded()
    assert list(found) == [f"act/{path}" for path in expected]
    assert all(np.array_equal(found[f"act/{path}"], x.detach()) for path, x in expected.items())


def test_no_hook_is_left_by_an_error_or_on_a_parameter(writer, recorded):
    table = Model(lambda self, x: self.linear.bias, linear=nn.Linear(4, 4))
    model = Model(lambda self, x: x + self.table(x), table=table)
    own = table.register_forward_hook(lambda *_: None)
    with pytest.raises(RuntimeError):
        writer.capture(0, model, prefix="failed")(X[..., :3])
    writer.capture(0, model, grad=True)(X)
    assert len(hooks(model)) == 1
    own.remove()

    model(X).sum().backward()
    assert list(recorded()) == ["failed/table", "act/table"]


def test_a_module_that_hands_its_input_on_gets_only_its_own_gradient(writer, recorded):
    model = Model(lambda self, x: 3 * x + self.skip(x), skip=nn.Identity())
    writer.capture(0, model, grad=True)(X.clone().requires_grad_()).sum().backward()
    assert np.array_equal(recorded()["act/skip/grad"], np.ones(X.shape))


def test_a_change_in_place_still_reaches_the_input_and_is_warned_of(writer):
    model = Model(lambda self, x: self.skip(x).relu_() + x, skip=nn.Identity())
    with pytest.warns(RuntimeWarning, match="skip/grad"):
        output = writer.capture(0, model, grad=True)(X.clone().requires_grad_() + 0)
    assert torch.equal(output, 2 * X.relu())


def test_several_outputs_and_taps_are_named_as_in_jax(writer, recorded):
    def forward(self, x):
        x, _ = self.attention(x, x, x, need_weights=False)
        x, (_, cell) = self.lstm(ss.tap("mixed", x))
        return self.named(x)["y"].sum() + cell.sum()

    named = Model(lambda self, x: {"y": x + 1, "n": 3})
    model = Model(forward, attention=nn.MultiheadAttention(4, 2), lstm=nn.LSTM(4, 4), named=named)
    writer.capture(0, model, prefix="", grad=True)(X).backward()
    assert set(recorded()) == {
        *["attention", "mixed", "lstm/0", "lstm/1/0", "lstm/1/1", "named/y"],
        *["attention/grad", "mixed/grad", "lstm/grad/0", "lstm/grad/1/1", "named/grad/y"],
    }


def test_globs_and_the_options_of_write_apply(writer, recorded):
    model = mlp().to(torch.bfloat16)
    for step, prefix in enumerate(["due", "skipped"]):
        options = {"include": "0/*", "exclude": "*/1", "every": 2, "grad": True}
        with torch.no_grad():
            writer.capture(step, model, prefix=prefix, **options)(X.bfloat16())
    assert {tag: x.dtype.name for tag, x in recorded().items()} == {"due/0/0": "bfloat16"}
    with pytest.raises(ValueError, match=r"matches no path.*0, 0/0, 0/1, 1"):
        writer.capture(0, model, include="0.1")(X.bfloat16())


def test_a_choice_that_is_never_called_is_warned_of(writer):
    with pytest.warns(RuntimeWarning, match="recorded nothing"):
        writer.capture(0, Model(lambda self, x: x, unused=nn.ReLU()))(X)


def test_methods_are_captured_and_attributes_are_the_models(writer, recorded):
    model = Model(lambda self, x: self.relu(x), relu=nn.ReLU())
    writer.capture(0, model, prefix="chained").eval().encode(X)
    writer.capture(0, model.encode, prefix="bound")(X)
    assert writer.capture(0, model).training is model.training is False
    assert list(recorded()) == ["chained/relu", "bound/relu"]


@pytest.mark.slow
def test_a_checkpointed_block_is_recorded_once(writer, recorded, tmp_path):
    model = Model(lambda self, x: checkpoint(self.mlp, x, use_reentrant=False), mlp=mlp())
    writer.capture(0, model, grad=True)(X).sum().backward()
    assert len(recorded()) == len(ss.Reader(tmp_path, live=True).summaries()) == 10


def test_another_threads_call_of_the_model_is_not_recorded(writer, recorded):
    def forward(self, x):
        thread = threading.Thread(target=self.theirs, args=[x])
        thread.start()
        thread.join()
        return self.ours(x)

    writer.capture(0, Model(forward, ours=nn.ReLU(), theirs=nn.ReLU()))(X)
    assert list(recorded()) == ["act/ours"]
