import numpy as np
import pytest
from playwright.sync_api import expect

import summarystore as ss
from support.tensorboard import TabRoutes

slow = pytest.mark.slow


def write_port(folder):
    """An unrolled model, and a scanned one with rounding and a wrong "down" at layer 1."""
    random = np.random.default_rng(0)
    with ss.Writer(folder / "old") as old, ss.Writer(folder / "new") as new:
        old.write(0, {"config": ss.HParams({"library": "torch", "width": 8})})
        new.write(0, {"config": ss.HParams({"library": "flax", "width": 8})})
        for layer in range(3):
            for name in ("up", "down"):
                x = random.uniform(1, 2, (4, 8)).astype(np.float32)
                ported = np.nextafter(x, np.float32(3))
                if (layer, name) == (1, "down"):
                    x[2, 3], ported[2, 3] = 1.5, 1
                old.write(0, {f"h/{layer}/{name}": x})
                new.write(0, {f"blocks/{name}": ported}, at=layer)


def write_pair(folder):
    """Two runs whose speeds always differ, and whose losses and statistics do at steps 3 and 17."""
    for run, factor in ("a", 1), ("b", 2):
        with ss.Writer(folder / run) as writer:
            for step in range(30):
                scale = factor if step in (3, 17) else 1
                writer.write(step, {"speed": 100.0 * factor})
                writer.write(step, {"act": np.full(4, 3.0 * scale)}, stats_every=1, every=None)
                writer.write(step, {"loss": 0.25 * scale})


def test_the_next_and_previous_difference_pass_over_equal_steps_and_excluded_tags(tmp_path):
    write_pair(tmp_path)
    routes = TabRoutes(tmp_path)

    def step(**query):
        first = routes.json("difference", run="a", vs_run="b", exclude=["speed"], **query)["first"]
        return first and int(first["step"])

    assert [step(), step(after=3), step(after=17), step(after=99)] == [3, 17, None, None]
    assert [step(before=n) for n in (99, 18, 17, 4, 3)] == [17, 17, 3, 3, None]
    assert step(rtol=0.5) is None


def test_a_search_passes_over_steps_at_which_nothing_pairs(tmp_path):
    for run, value, last in ("a", 1.0, "x"), ("b", 2.0, "y"):
        with ss.Writer(tmp_path / run) as writer:
            writer.write(0, {"loss": value})
            writer.write(1, {last: value})
    routes = TabRoutes(tmp_path)
    assert routes.json("difference", run="a", vs_run="b", after=0)["first"] is None
    assert routes.json("difference", run="a", vs_run="b", before=2)["first"]["step"] == "0"


def test_the_errors_of_a_step_are_those_of_diff_and_tell_repeats_apart(tmp_path):
    for run, second in ("a", 3.0), ("b", 2.0):
        with ss.Writer(tmp_path / run) as writer:
            for value in 1.0, second, np.inf if run == "a" else 1.0:
                writer.write(5, {"x[0]": np.full(2, value), run: "only here"})
    routes = TabRoutes(tmp_path)
    errors = routes.json("errors", run="a", vs_run="b", step=7)
    assert errors["step"] == "5"
    assert [(w["relative"], w["count"], w["repeats"][0]) for w in errors["writes"]] == [
        ("0.0", 0, 0),
        ("0.5", 2, 1),
        ("Inf", 2, 2),
    ]
    assert errors["onlyA"] == {"tags": ["a"], "count": 1}
    assert len(routes.json("errors", run="a", vs_run="b", step=5, tags=["x[0]"])["writes"]) == 3


@pytest.mark.parametrize("query", [{"rtol": -1}, {"atol": "nan"}, {"rename": ["one"]}])
def test_a_malformed_comparison_is_refused(routes, query):
    assert routes.get("jump", run="a", vs_run="b", **query).status_code == 400


@slow
def test_a_rename_pairs_a_port_and_a_click_on_its_jump_opens_the_difference(runs, tmp_path):
    write_port(runs.path)
    tab = runs.open("old", view="difference", vs_run="new")
    verdict = tab.frame.locator(".pair-verdict")
    expect(verdict).to_contain_text("Nothing was compared, because the logs have no tag in common")

    tab.fill("Tag in A", "h/{at}/*").fill("Tag in B", "blocks/*").click("button", "Add the rename")
    expect(verdict).to_contain_text("The error jumps at step 0, in blocks/down at layer 1")
    settings = tab.labelled("Settings that differ").locator("tbody tr")
    expect(settings).to_have_text(['library"torch""flax"'])
    rows = tab.frame.locator("button.error-row")
    shown = [row.split() for row in rows.all_inner_texts()]
    copied = tab.evaluate_python()
    assert [(tag, int(layer)) for tag, layer, *_ in shown] == [(e.tag, *e.at) for e in copied]
    assert [float(row[2]) for row in shown] == [float(f"{e.relative:.1e}") for e in copied]
    assert [row[3:] for row in shown] == [[], [], [], ["jump"], [], []]
    assert "The error jumps at step 0: blocks/down at layer 1" in tab.run_command(tmp_path, 4)

    bars = [bar.bounding_box()["width"] for bar in tab.frame.locator(".error-bar i").all()]
    decades = np.log10([error.relative for error in copied])
    assert np.corrcoef(bars, decades)[0, 1] > 0.9999

    rows.nth(3).click()
    expect(tab.labelled("Marked cell")).to_have_text("[2, 3] = 0.5")
    assert tab.settle().evaluate_python()[2, 3] == 0.5
    tab.page.go_back()
    expect(tab.frame.locator(".error-row[aria-current=true]")).to_contain_text("jump")


@slow
def test_differences_can_be_walked_filtered_and_tolerated_and_show_both_runs(runs):
    write_pair(runs.path)
    tab = runs.open("a", view="runs").click("button", "First difference")
    chosen, step = tab.labelled("Chosen write"), tab.labelled("Compared step")
    expect(chosen.get_by_role("heading").first).to_have_text("speed")

    tab.click("button", "Leave this tag out")
    expect(step).to_have_value("3")
    expect(chosen).to_contain_text("actRelative error at least 5.0e-1")
    expect(chosen.get_by_role("row", name="max")).to_have_text("max36")
    tab.click("button", "Next difference")
    expect(chosen.get_by_role("row", name="value")).to_have_text("value0.250.5")
    expect(chosen).to_contain_text("by up to 0.25")
    expect(chosen.locator("path.line")).to_have_count(2)
    expect(tab.press("ArrowDown").labelled("Compared step")).to_have_value("17")
    tab.click("button", "Previous difference")
    expect(step).to_have_value("3")
    expect(chosen.get_by_role("heading").first).to_have_text("loss")

    tab.fill("Filter tags", "^lo")
    expect(tab.frame.locator("button.error-row .name")).to_have_text(["loss"])
    assert [error.tag for error in tab.evaluate_python()] == ["loss"]
    tab.fill("atol", 0.3)
    expect(tab.frame.locator(".pair-verdict")).to_contain_text(
        "no difference beyond the tolerance in the 30 writes"
    )


@slow
def test_a_restart_is_left_out_and_new_data_is_compared_only_when_asked(runs):
    runs.write({step: {"loss": 1.0} for step in range(9)}, "a")
    runs.write({step: {"loss": 1.0 + (step > 3)} for step in range(6)}, "b")
    runs.write({step: {"loss": 1.0} for step in range(3, 6)}, "b")
    tab = runs.open("a", view="difference")
    verdict = tab.frame.locator(".pair-verdict")
    expect(verdict).to_contain_text("There is no difference in the 6 writes")

    runs.write({6: {"loss": 1.0}, 7: {"loss": 4.0}}, "b")
    tab.click("button", "There is new data: compare again")
    expect(verdict).to_contain_text("The error jumps at step 7, in loss")
    assert [error.relative for error in tab.settle().evaluate_python()] == [0.75]
