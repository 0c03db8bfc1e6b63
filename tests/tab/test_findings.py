import time

import numpy as np
import pytest
from playwright.sync_api import expect

import summarystore as ss
from support.browser import NAN, where
from support.tensorboard import API, TabRoutes

slow = pytest.mark.slow


def write_layers(writer, steps, spike_at=None):
    """Three stacked layers. The spike of layer 1 stays far below the usual size of layer 2."""
    for step in steps:
        random = np.random.default_rng(step)
        x = random.uniform(0.9, 1.1, (3, 8)) * [[1], [1], [1e4]]
        x[1] *= 100 if step == spike_at else 1
        writer.write(step, {"act": x}, stats_every=1, every=50, stats_axis=0)
        writer.write(step, {"loss": random.uniform(1, 1.1) * (50 if step == spike_at else 1)})


def write_run(folder, steps, spike_at=None):
    with ss.Writer(folder) as writer:
        write_layers(writer, range(steps), spike_at)


def test_the_findings_are_those_of_check_and_each_run_has_a_count(tmp_path):
    write_run(tmp_path / "spiked", 100, spike_at=60)
    write_run(tmp_path / "healthy", 100)
    write_run(tmp_path / "short", 5)
    routes = TabRoutes(tmp_path)
    (finding,) = routes.json("findings", run="spiked")["findings"]
    (expected,) = ss.Reader(tmp_path).check("spiked")
    assert finding["message"] == expected.message
    assert [finding[key] for key in ("tag", "layer", "step")] == ["act", "1", "60"]
    verdicts = routes.json("verdicts", runs=["spiked", "healthy", "short"])
    assert [(v["count"], v["tooShort"]) for v in verdicts] == [(1, False), (0, False), (0, True)]


def test_a_growing_run_rests_between_checks_unless_a_nan_comes(tmp_path, monkeypatch):
    routes, now = TabRoutes(tmp_path), [time.monotonic()]

    def checked_after(secs):
        writer.flush()
        now[0] += secs
        with monkeypatch.context() as patched:
            patched.setattr(time, "monotonic", lambda: now[0])
            routes.json("runs")
            answer = routes.json("findings", run="run")
        return int(answer["lastStep"]), list(answer["rules"])

    with ss.Writer(tmp_path / "run") as writer:
        write_layers(writer, range(50))
        assert checked_after(100) == (49, [])
        write_layers(writer, range(50, 100), spike_at=60)
        assert checked_after(2) == (49, [])
        assert checked_after(4) == (99, ["spike"])
        writer.write(200, {"loss": np.nan})
        assert checked_after(1) == (200, ["spike", "nonfinite"])


def test_a_bar_of_the_grid_rises_with_a_small_layers_spike(tmp_path):
    write_run(tmp_path, 100, spike_at=63)
    routes = TabRoutes(tmp_path)
    (cells,) = routes.json("health", run=".", tags=["act"], columns=10, rise="")["rows"]
    assert [round(cell["rise"]["factor"], -2) for cell in cells] == [0] * 6 + [100] + [0] * 3
    assert (cells[6]["rise"]["step"], cells[6]["rise"]["layer"]) == ("63", "1")


@slow
def test_a_spike_in_one_layer_is_listed_and_marked_and_one_click_opens_it(runs):
    write_run(runs.path / "run", 100, spike_at=60)
    tab = runs.open()
    finding = tab.labelled("Findings").locator(".finding-link")
    expect(finding).to_contain_text("spikestep 60")
    expect(finding).to_contain_text("act at layer 1")

    def step_under(mark, grid):
        mark, grid = (tab.frame.locator(each).bounding_box() for each in (mark, grid))
        return int((mark["x"] + mark["width"] / 2 - grid["x"]) / grid["width"] * 100)

    act = ".health-row:has-text('act')"
    assert step_under(f"{act} .finding-mark", f"{act} canvas") == 60
    expect(tab.frame.locator(".health-row:has-text('loss') .finding-mark")).to_have_count(1)

    finding.click()
    expect(tab.frame.locator(".facts")).to_contain_text("step 60layer 1")
    tab.settle()
    assert step_under(".layer-map .finding-mark", ".layer-map canvas") == 60
    expect(tab.frame.locator(".chart .finding-mark")).to_have_text("#1 spike")
    expect(tab.change(run="run", tag="loss").frame.locator(".chart .finding-mark")).to_have_count(1)


@slow
def test_a_short_run_is_not_called_healthy_and_the_table_of_runs_has_the_counts(runs):
    write_run(runs.path / "healthy", 100)
    write_run(runs.path / "short", 5)
    write_run(runs.path / "spiked", 100, spike_at=60)
    tab = runs.open("short")
    expect(tab.labelled("Findings")).to_contain_text("Too short to judge")
    expect(tab.change(run="healthy").labelled("Findings")).to_contain_text("No findings")
    tab.click("button", "Compare runs")
    expect(tab.frame.locator(".finding-count")).to_have_text(["none", "too short", "1spike"])


@slow
def test_the_grid_does_not_wait_for_the_findings_and_they_follow_a_live_run(runs, tab):
    held = []
    tab.page.route("**/api/findings?*", lambda route: held.append(route))
    with runs.writer() as writer:
        write_layers(writer, range(50))
        writer.flush()
        tab.page.goto(f"{runs.server.url}data/plugin_entry.html?name=summarystore#summarystore")
        tab.frame = tab.page.main_frame
        expect(tab.frame.locator(".health-row canvas")).to_have_count(2)
        expect(tab.labelled("Findings")).to_contain_text("Checking this run")
        tab.page.unroute("**/api/findings?*")
        expect(tab.labelled("Findings")).to_contain_text("No findings")

        write_layers(writer, range(50, 100), spike_at=60)
        writer.flush()
        expect(tab.labelled("Findings")).to_contain_text("spikestep 60")


@slow
@pytest.mark.parametrize("as_tuple", [True, False])
def test_the_offered_python_loads_the_kept_inputs_and_names_the_operation(runs, capsys, as_tuple):
    import jax.numpy as jnp

    def loss_of(params, batch):
        return jnp.sum(params["w"] * batch / jnp.sum(batch))

    params = {"w": jnp.ones(3)}
    with runs.writer() as writer:
        for step in range(4):
            batch = jnp.full(3, 3.0 - step)
            loss = loss_of(params, batch)
            writer.write(step, {"loss": loss})
            writer.write(step, {"act": batch / batch}, every=None, on_nonfinite=True)
            kept = {"inputs": (params, batch)} if as_tuple else {"batch": batch, "params": params}
            writer.write(step, kept, every=None, keep=~jnp.isfinite(loss))
    exec(runs.open().copy("Python that explains it"), {"loss_of": loss_of})
    assert "div made the first NaN" in capsys.readouterr().out


@slow
def test_the_banner_names_the_current_jobs_nan_and_mentions_an_abandoned_one(runs):
    def job(steps, bad_tag, bad_from):
        for step in steps:
            values = {"first/w": np.ones(3), "second/w": np.ones(3)}
            values[bad_tag][1] = np.nan if step >= bad_from else 1
            yield step, values

    runs.write(job(range(0, 70, 10), "first/w", 60))
    runs.write(job(range(50, 160, 10), "second/w", 140))
    tab = runs.open(tag="first/w")
    banner = tab.frame.get_by_role("alert")
    tags = runs.server.json(API + "tags", run="run")
    assert [(tag["name"], tag["nonfinite"]) for tag in tags] == [("first/w", 0), ("second/w", 2)]
    expect(banner).to_contain_text("began in second/w at step 140, index [1]")
    expect(banner).to_contain_text("Before a restart, a job had NaN or Inf in first/w at step 60")

    tab.change(run="run", step=0, range="0:10").frame.locator(".finding-link").click()
    expect(tab.labelled("Marked cell")).to_have_text("[1] = NaN")
    tab.settle().click("button", "Overview")
    assert "140" in tab.frame.locator(".ruler span").all_inner_texts()
    tab.click("button", "first/w at step 60")
    expect(tab.frame.locator(".facts")).to_contain_text("abandoned by a restart")
    assert len(where(tab.pixels(".heatmap"), NAN))


@slow
def test_the_link_of_a_zoomed_live_overview_opens_at_the_same_steps(runs):
    runs.write({step: {"loss": 1.0} for step in range(40)})
    tab = runs.open().press("+", "+")
    ticks = tab.frame.locator(".ruler span").all_inner_texts()
    link = tab.copy("link")
    runs.write({step: {"loss": 1.0} for step in range(40, 90)})
    expect(tab.labelled("Go to step")).to_have_value("89")
    assert ticks[0] != "0"
    assert tab.follow(link).frame.locator(".ruler span").all_inner_texts() == ticks


@slow
def test_a_loss_scalers_overflow_raises_no_banner(runs):
    grad = np.ones(3)
    runs.write({n: {"loss": 1.0, "grad/w": grad * (np.inf if n == 7 else 1)} for n in range(40)})
    tab = runs.open()
    expect(tab.labelled("Findings")).to_contain_text("No findings")
    expect(tab.labelled("Findings")).to_contain_text("The first is in grad/w at step 7")
    expect(tab.change(run="run", tag="loss").frame.get_by_role("alert")).to_have_count(0)


@slow
def test_the_rows_of_stats_axis_are_layers_also_at_a_step_whose_array_was_kept(runs):
    with runs.writer() as writer:
        for step in range(5):
            x = np.arange(1.0, 4)[:, None] * np.ones(4)
            writer.write(step, {"w": x}, stats_every=1, every=2, stats_axis=0)
    tab = runs.open(tag="w")
    expect(tab.frame.locator(".band-labels span")).to_have_text(["layer 0", "layer 1", "layer 2"])
    expect(tab.labelled("Statistics")).to_have_text("min 3 · max 3 · mean 3")
    expect(tab.press("ArrowUp").labelled("Statistics")).to_have_text("min 2 · max 2 · mean 2")
    assert tab.labelled("Layer").get_attribute("max") == "2"

    tab.click("button", "Show as array")
    assert np.array_equal(tab.evaluate_python(), x)
    expect(tab.frame.locator(".facts .warn")).to_have_count(0)
