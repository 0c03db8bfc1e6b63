"""Stock TensorBoard's dashboards stay readable when one tag holds two kinds."""

import numpy as np
import pytest
from tensorboard.backend.event_processing.data_provider import MultiplexerDataProvider
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.context import RequestContext

import summarystore as ss


def stock_steps(folder):
    """The steps of each tag in the Scalars dashboard, and in the Histograms dashboard."""
    runs = EventMultiplexer().AddRunsFromDirectory(str(folder)).Reload()
    provider = MultiplexerDataProvider(runs, str(folder))
    found = []
    for read, plugin in (provider.read_scalars, "scalars"), (provider.read_tensors, "histograms"):
        tags = read(RequestContext(), experiment_id="", plugin_name=plugin, downsample=9)["."]
        found.append({tag: [point.step for point in points] for tag, points in tags.items()})
    return found


@pytest.mark.parametrize(
    ("first_step", "scalars", "histograms"),
    [
        (0, {"x": [0, 2, 4], "y": [0, 1, 2, 3, 4]}, {"x (histogram)": [1, 3]}),
        (1, {"x (scalar)": [2, 4], "y": [1, 2, 3, 4]}, {"x": [1, 3]}),
    ],
    ids=["scalar first", "histogram first"],
)
def test_the_second_kind_is_shown_apart(tmp_path, first_step, scalars, histograms):
    with pytest.warns(RuntimeWarning, match=r"'x \("), ss.Writer(tmp_path) as writer:
        for step in range(first_step, 5):
            x = ss.Histogram(np.arange(5.0)) if step % 2 else step + 0.1
            writer.write(step, {"x": x, "y": 1.0})

    assert stock_steps(tmp_path) == [scalars, histograms]
    reader = ss.Reader(tmp_path)
    assert sorted(reader.tags()) == ["x", "y"] and reader.verify() == []
    assert (reader.get("x", 2).kind, reader.get("x", 2).read()) == ("scalar", 2.1)
    assert reader.get("x", 3).kind == "histogram"
    assert reader.scalars("x")["value"].tolist()[-2:] == [2.1, 4.1]
