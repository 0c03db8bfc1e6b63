"""Curves of scalars and of lanes, and what a reader gives a notebook."""

import html.parser

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import summarystore as ss
from support import damage, logs


def test_each_lane_of_a_mapped_number_is_a_curve(tmp_path):
    with ss.Writer(tmp_path) as writer:
        mapped = jax.vmap(lambda step, x: writer.write(step, {"loss": x}), (None, 0))
        for step in range(3):
            mapped(step, jnp.array([step, 10 + step], jnp.bfloat16))
            writer.write(step, {"one": np.array([2**60 + step]), "w": np.ones(2)})
    reader = ss.Reader(tmp_path)

    assert reader.curves() == ["loss/0", "loss/1", "one"]
    assert (reader.curves("loss"), reader.curves("w")) == (["loss/0", "loss/1"], [])
    assert reader.scalars("loss/1")["value"].tolist() == [10, 11, 12]
    assert reader.scalars("one")["value"].tolist() == [2**60, 2**60 + 1, 2**60 + 2]
    assert (reader.get("loss", 1).kind, reader.get("loss", 1).read().tolist()) == (
        "tensor",
        [1, 11],
    )
    with pytest.raises(KeyError, match="'loss/0' to 'loss/1'"):
        reader.scalars("loss")
    with pytest.raises(KeyError, match="holds no scalars"):
        reader.scalars("w")
    assert reader.frame("loss")["tag"].tolist() == ["loss/0", "loss/1"] * 3
    assert reader.frame("*/1")["value"].tolist() == [10, 11, 12]


@pytest.mark.parametrize("lanes", [65, 300])
def test_any_number_of_lanes_has_curves(tmp_path, lanes):
    with ss.Writer(tmp_path) as writer:
        mapped = jax.vmap(lambda step, x: writer.write(step, {"loss": x}), (None, 0))
        for step in range(2):
            mapped(step, np.arange(lanes) + 1000.0 * step)
    reader = ss.Reader(tmp_path)
    assert reader.curves("loss") == [f"loss/{lane}" for lane in range(lanes)]
    assert reader.scalars("loss/64")["value"].tolist() == [64, 1064]


def test_a_curve_goes_on_where_a_scalar_becomes_an_array_of_one(tmp_path):
    with ss.Writer(tmp_path) as writer, pytest.warns(RuntimeWarning, match="loss"):
        for step, value in enumerate([0.5, np.array([1.5], np.float32), 2]):
            writer.write(step, {"loss": value}, wall_time=100.0 + step)
        writer.flush()
    found = ss.Reader(tmp_path).scalars("loss")
    assert {name: column.tolist() for name, column in found.items()} == {
        "step": [0, 1, 2],
        "wall_time": [100, 101, 102],
        "value": [0.5, 1.5, 2],
    }


@pytest.fixture
def sweep(tmp_path):
    for run, rate in ("lr/a", 0.1), ("lr/b", 0.2):
        with ss.Writer(tmp_path / run) as writer:
            writer.write(0, {"settings": ss.HParams({"opt": {"lr": rate}, "name": run})})
            for step in range(2):
                writer.write(step, {"val/loss": rate + step, "x[0]": step}, wall_time=7.0)
    logs.saved(tmp_path / "theirs", damage.version() + damage.scalar("val/loss", 3, 0.5))
    return ss.Reader(tmp_path)


def test_a_frame_has_a_row_for_each_matching_point(sweep):
    frame = sweep.frame("val/*", ["lr/b", "th*"])
    assert list(frame.columns) == ["run", "tag", "step", "wall_time", "value"]
    assert frame.values.tolist() == [
        ["lr/b", "val/loss", 0, 7.0, 0.2],
        ["lr/b", "val/loss", 1, 7.0, 1.2],
        ["theirs", "val/loss", 3, 1004.0, 0.5],
    ]
    assert (len(sweep.frame()), len(sweep.frame("x[0]"))) == (9, 4)
    with pytest.warns(RuntimeWarning, match=r"There is no tag 'val/los'.*'val/loss'"):
        assert sweep.frame("val/los").shape == (0, 5)


def test_hparams_are_one_flat_dict(sweep):
    assert sweep.hparams("lr/b") == {"opt.lr": 0.2, "name": "lr/b"}
    assert sweep.hparams("theirs") == {}
    with pytest.raises(ValueError, match="3 runs"):
        sweep.hparams()


def test_a_notebook_gets_a_table_in_which_names_are_text(tmp_path):
    tag = "<img src=x onerror=alert(1)> & $a$"
    with ss.Writer(tmp_path) as writer:
        writer.write(3, {tag: np.nan, **{f"t{n:03d}": 1.0 for n in range(100)}})
    elements, texts = [], []
    parser = html.parser.HTMLParser()
    parser.handle_starttag = lambda name, _: elements.append(name)
    parser.handle_data = texts.append
    parser.feed(ss.Reader(tmp_path)._repr_html_())

    assert f".{tag}scalar13" in "".join(texts) and "first 60" in texts[-1]
    assert "img" not in elements and elements.count("tr") == 61
