"""Installed as a user would, away from the checkout, all three parts work without TensorFlow."""

import os
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest

from support import missing
from support.docs import ROOT
from support.tensorboard import tensorboard

pytestmark = pytest.mark.slow

PROGRAM = """
import importlib.util, sys
import jax, jax.numpy as jnp
import summarystore as ss

assert ss.__file__.startswith(sys.prefix) and not importlib.util.find_spec("tensorflow")
with ss.Writer("log") as writer:
    jax.jit(lambda step, x: writer.write(step, {"x": 2 * x}))(3, jnp.arange(4))
"""


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def copy_of_the_checkout(folder):
    if not (ROOT / ".git").exists():
        missing("a git checkout")
    for name in run("git", "ls-files", "-z", cwd=ROOT).split("\0")[:-1]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    run("git", "init", "-q", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run("git", "-c", "user.name=test", "-c", "user.email=", "commit", "-qm", "Copy", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def uv():
    return shutil.which("uv", path=os.path.dirname(sys.executable)) or missing("uv")


@pytest.fixture(scope="module")
def wheel(uv, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    source = copy_of_the_checkout(folder / "source")
    run(uv, "build", "--wheel", "--out-dir", folder, cwd=source)
    shutil.rmtree(source)
    (wheel,) = folder.glob("*.whl")
    return wheel


def test_installing_from_git_gives_the_files_of_the_wheel(uv, wheel, tmp_path):
    source = copy_of_the_checkout(tmp_path / "source")
    install = uv, "pip", "install", "--python", sys.executable, "--no-deps", "--target", "site"
    run(*install, f"summarystore @ git+{source.as_uri()}", cwd=tmp_path)

    with zipfile.ZipFile(wheel) as files:
        for name in files.namelist():
            if not name.endswith(".dist-info/RECORD"):  # An installer adds to it.
                assert (tmp_path / "site" / name).read_bytes() == files.read(name), name


def test_writing_browsing_and_extracting_work(uv, wheel, tmp_path, monkeypatch):
    monkeypatch.delenv("XLA_FLAGS")  # They suit the tests' jax, and a user's may be another.
    commands = tmp_path / "venv/bin"
    run(uv, "venv", "--python", sys.executable, "venv", cwd=tmp_path)
    run(uv, "pip", "install", "--python", commands / "python", wheel, cwd=tmp_path)

    run(commands / "python", "-c", PROGRAM, cwd=tmp_path)
    run(commands / "summarystore", "extract", "log", "out", cwd=tmp_path)
    assert np.load(tmp_path / "out/x/00000003.npy").tolist() == [0, 2, 4, 6]

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "executable", str(commands / "python"))
    with tensorboard("log") as board:
        listing = board.wait_for("data/plugins_listing", lambda x: x["summarystore"]["enabled"])
        module = listing["summarystore"]["loading_mechanism"]["module_path"]
        assert b"export" in board.read(module.lstrip("/"))
    static = next(tmp_path.glob("venv/lib/*/site-packages/summarystore_tensorboard/static"))
    shipped = ROOT / "plugins/summarystore_tensorboard/static"
    assert {p.name for p in static.rglob("*")} == {p.name for p in shipped.rglob("*")}
    shutil.rmtree(tmp_path / "venv")
