"""Settings are stored as JSON, whatever sort of object holds them."""

import argparse
import collections
import dataclasses
import enum
import functools
import json
import math
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import summarystore as ss


class Schedule(enum.Enum):
    COSINE = 1


@dataclasses.dataclass
class Model:
    depth: int = 4


def stored(tmp_path, values):
    with ss.Writer(tmp_path) as writer:
        writer.write(0, {"config": ss.HParams(values)})
    return json.loads(ss.Reader(tmp_path).get("config", 0).read())


def test_plain_settings_come_back_equal_and_export_as_json(tmp_path):
    values = {"lr": 3e-4, "seed": 2**70, "é\udc80": None, "ema": True, "opt": {"betas": [0.9, 1]}}
    assert stored(tmp_path / "log", values) == values
    ss.extract(tmp_path / "log", tmp_path / "out")
    (file,) = (tmp_path / "out/config").iterdir()
    assert file.name == "00000000.json" and json.loads(file.read_bytes()) == values


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (Model(), {"depth": 4}),
        (argparse.Namespace(a=1), {"a": 1}),
        (collections.namedtuple("Pair", "a b")(1, 2), {"a": 1, "b": 2}),
        ((1, {3, 2}), [1, [2, 3]]),
        (Schedule.COSINE, "COSINE"),
        (pathlib.PurePosixPath("a/b"), "a/b"),
        ([math.inf, np.float32("nan"), np.float64("-inf")], ["inf", "nan", "-inf"]),
        ([np.float32(0.1), np.int64(3), np.True_, np.str_("a")], [0.1, 3, True, "a"]),
        ([jnp.array([1.5], jnp.bfloat16), np.array(["a"])], [[1.5], ["a"]]),
        (jax.random.key(7), [0, 7]),
        ([math.cos, Model, np.dtype("int8"), np.float32], ["cos", "Model", "int8", "float32"]),
        (jnp.bfloat16, "bfloat16"),
        (jax.nn.relu, "relu"),
    ],
)
def test_other_values_become_their_nearest_json(tmp_path, value, expected):
    assert stored(tmp_path, {"x": value}) == {"x": expected}


def test_settings_that_contain_themselves_are_refused(tmp_path):
    values = {}
    values["again"] = values
    with pytest.raises(ValueError, match=r"'config'.*cycles"):
        stored(tmp_path, values)


def test_a_secret_that_the_settings_hide_is_not_stored(tmp_path):
    @dataclasses.dataclass
    class TrainingArguments:  # As in Hugging Face's transformers.
        hub_token: str = "secret"

        def to_dict(self):
            return {"hub_token": "<HUB_TOKEN>"}

    assert stored(tmp_path, TrainingArguments()) == {"hub_token": "<HUB_TOKEN>"}


def test_equal_objects_are_equal_settings_wherever_they_lie_in_memory(tmp_path):
    values = {"a": object(), "f": functools.partial(stored, 1), "text": "<x at 0x1>"}
    assert stored(tmp_path, values) == {
        "a": "<object object>",
        "f": "functools.partial(<function stored>, 1)",
        "text": "<x at 0x1>",
    }


def test_a_sequence_of_a_config_library_is_a_list(tmp_path):
    layers = collections.UserList([1, collections.UserDict(width=2)])  # As Hydra's ListConfig.
    assert stored(tmp_path, {"layers": layers}) == {"layers": [1, {"width": 2}]}
