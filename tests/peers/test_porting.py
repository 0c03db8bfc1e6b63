"""The guide to porting does what it says, and `diff` finds other bugs in the same port."""

import contextlib
import re
import shlex

import pytest

import summarystore as ss
from support.command import run
from support.docs import ROOT

pytestmark = [pytest.mark.peers, pytest.mark.slow]

GUIDE = (ROOT / "docs/guides/porting.md").read_text(encoding="utf-8")
ORIGINAL, PORT, IN_A_TEST = re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL)
RENAME = {"act/h/{at}*": "act/blocks*"}

FIXED = "nn.gelu(hidden)", "nn.gelu(hidden, approximate=False)"
BFLOAT16 = "(loss))(params)", "(loss))(jax.tree.map(lambda x: x.astype('bfloat16'), params))"
EPSILON = 'epsilon=1e-5, name="norm2"', 'name="norm2"'
TRANSPOSED = "weight.T", '(weight if name == "h.1.proj" else weight.T)'
MASK = "is_causal=True", "mask=np.tri(16, k=1, dtype=bool)"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Where the original has been recorded."""
    with contextlib.chdir(folder := tmp_path_factory.mktemp("porting")):
        exec(ORIGINAL, {"__name__": __name__})
    return folder


def record_port(folder, logdir, *edits):
    program = PORT
    for old, new in [*edits, ('"runs/flax"', repr(str(logdir)))]:
        assert program.count(old) == 1
        program = program.replace(old, new)
    with contextlib.chdir(folder):
        exec(program, {"__name__": __name__})


def without_figures(text):
    """The last digits of a rounding error depend on the processor."""
    text = re.sub(r" +#+|(?<=at index) \[.*\]|[\d,]+(?= values)", "", text)
    return re.sub(r"\d\.[\d.]*(e-\d+)?", "N", text).splitlines()


def test_the_guide_finds_its_bug_in_three_commands(folder, monkeypatch):
    monkeypatch.chdir(folder)
    record_port(folder, "runs/flax")
    command, shown = re.search(r"\$ summarystore (.*?)\n(.*?)```", GUIDE, re.DOTALL).groups()

    status, text, _ = run(*shlex.split(command))
    assert status == 4
    assert without_figures(text) == without_figures(shown)
    exec(IN_A_TEST, {"ss": ss})


@pytest.mark.parametrize("edits", [[FIXED], [FIXED, BFLOAT16]], ids=["float32", "bfloat16"])
def test_a_faithful_port_has_no_jump(folder, tmp_path, edits):
    record_port(folder, tmp_path, *edits)
    found = ss.diff(folder / "runs/torch", tmp_path, rename=RENAME)

    assert (found.jump, found.compared, found.only_b) == (None, 46, [])
    assert {write.tag for write in found.only_a} == {"act/blocks/gelu", "act/blocks/gelu/grad"}
    assert len(found) > 40
    rule = "act/h/{at}*=act/blocks*"
    text = run("diff", folder / "runs/torch", tmp_path, "--rename", rule).out
    assert text.startswith("There is no jump in the error.")


@pytest.mark.parametrize(
    ("edits", "tag", "layer"),
    [
        pytest.param([EPSILON], "norm2", 0, id="epsilon"),
        pytest.param([TRANSPOSED], "proj", 1, id="transposed"),
        pytest.param([MASK], "proj", 0, id="mask"),
        pytest.param([TRANSPOSED, BFLOAT16], "proj", 1, id="transposed in bfloat16"),
        pytest.param([MASK, BFLOAT16], "proj", 0, id="mask in bfloat16"),
    ],
)
def test_the_jump_is_at_the_first_write_after_a_planted_bug(folder, tmp_path, edits, tag, layer):
    record_port(folder, tmp_path, FIXED, *edits)
    jump = ss.diff(folder / "runs/torch", tmp_path, rename=RENAME, common=True).jump
    assert (jump.tag, jump.at) == (f"act/blocks/{tag}", (layer,))
    assert jump.tag_a == f"act/h/{layer}/{tag}"
