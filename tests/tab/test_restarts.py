"""What a restart abandoned never passes for the current job's."""

import numpy as np
import pytest
from playwright.sync_api import expect

import summarystore as ss

pytestmark = pytest.mark.slow


def test_steps_are_the_current_jobs_unless_the_abandoned_ones_are_asked_for(runs):
    runs.write({step: {"x": np.full(2, step)} for step in range(10)})
    runs.write({step: {"x": np.full(2, 100 * step)} for step in (2, 5)})
    tab = runs.open(tag="x", step=8)
    facts = tab.frame.locator(".facts")
    assert tab.statistics()["max"] == "500"
    expect(facts).to_contain_text("a restart abandoned step 8, so this is step 5")
    assert tab.choose("Subtract", "previous step").statistics()["max"] == "300"

    tab.choose("Subtract", "nothing").click("button", "Abandoned steps")
    assert tab.statistics()["max"] == "8"
    expect(facts).to_contain_text("abandoned by a restart")
    assert tab.click("button", "Follow live").statistics()["max"] == "500"
    expect(tab.labelled("Go to step")).to_have_value("5")
    assert tab.choose("Subtract", "previous step").statistics()["max"] == "300"

    tab.change(run="run", step=8, abandoned=1)
    expect(facts).to_contain_text("abandoned by a restart")


def test_a_gallery_leaves_out_the_items_that_a_restart_replaced(runs):
    def batch(names):
        return {"out": ss.Image(np.zeros((len(names), 2, 2, 3), np.uint8), names=list(names))}

    runs.write({0: batch("ab"), 1: batch("cd")})
    runs.write({1: batch("de")})
    tab = runs.open(tag="out")
    expect(tab.frame.locator(".caption")).to_have_text([*"abcde"])
    assert len(tab.evaluate_python()) == 5
    tab.click("button", "Abandoned steps")
    expect(tab.frame.locator(".caption")).to_have_text([*"abcdde"])
    expect(tab.frame.locator(".tile:has-text('abandoned') .caption")).to_have_text(["d"])
