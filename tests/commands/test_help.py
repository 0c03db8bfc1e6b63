"""Each command's help ends with examples, and the command accepts them."""

import shlex

import pytest

from support.command import run


@pytest.mark.parametrize(
    "command", ["extract", "ls", "verify", "repair", "check", "nans", "diff", "runs"]
)
def test_help_ends_with_examples_that_the_command_accepts(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = run(command, "--help").out.partition("\nexamples:\n")[2].splitlines()
    assert len(examples) in (2, 3)
    for example in examples:
        program, *words = shlex.split(example.replace("gs://", "").partition(" > ")[0])
        status, _, errors = run(*words)
        assert (program, words[0]) == ("summarystore", command)
        assert (status, "does not exist" in errors) == (1, True)
