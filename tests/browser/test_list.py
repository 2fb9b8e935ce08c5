"""The list of runs and rollouts."""

import json
import re
import subprocess

import pytest
from playwright.sync_api import expect
from stage import BINARY


@pytest.fixture(scope="module")
def traces(db):
    """What the store holds, read without the viewer."""
    exported = subprocess.run([BINARY, "export", "--db", db, "--format", "trace"], capture_output=True, check=True)
    return [json.loads(line) for line in exported.stdout.splitlines()]


def ids(page):
    return page.locator("td.id")


def total(page, n):
    expect(page.locator(".pager span")).to_have_text(re.compile(rf"(^|of ){n} rollouts?$"))


def test_pages_hold_every_rollout_once(visit, traces):
    page = visit("")
    total(page, len(traces))
    listed = page.locator("tbody tr").evaluate_all("rows => rows.map(row => row.dataset.id)")
    page.get_by_role("link", name="Next").click()
    expect(ids(page)).to_have_count(len(traces) - 100)
    listed += page.locator("tbody tr").evaluate_all("rows => rows.map(row => row.dataset.id)")
    assert listed == [t["id"] for t in reversed(traces)]


@pytest.mark.parametrize(
    ("control", "value", "selects"),
    [
        ("status", "failed", lambda t: t["status"] == "failed"),
        ("harness", "command", lambda t: t["harness"] == "command"),
        ("interceptor", "dry_run", lambda t: "dry_run" in t.get("interventions", {})),
        ("task", "leap-day", lambda t: t["task_id"] == "leap-day"),
        ("min", "0.9", lambda t: t["reward"] is not None and t["reward"] >= 0.9),
        ("score", "check>0", lambda t: t["scores"].get("check", 0) > 0),
        ("max", "0", lambda t: t["reward"] is not None and t["reward"] <= 0),
        ("q", "relativedelta", lambda t: t["id"] in ("solved", "forked")),
    ],
)
def test_a_filter_selects_and_its_link_keeps_it(visit, traces, control, value, selects):
    page = visit("")
    field = page.locator(f"[name={control}]")
    if control in ("status", "harness", "interceptor"):
        field.select_option(value)
    else:
        field.fill(value)
    if control == "score":
        field.press("Enter")
    wanted = sum(map(selects, traces))
    assert 0 < wanted < len(traces)
    total(page, wanted)
    page.reload()
    expect(field).to_have_value(value)
    total(page, wanted)
    expect(ids(page)).to_have_count(min(wanted, 100))  # a page of the list


def test_sorting(visit, traces):
    page = visit("?run=edge-cases")
    for title, cell, first, last in [
        ("Reward", "reward", "1.004", "0.00"),
        ("Status", "status", "completed", "truncated"),
        ("Turns", "turns", "120", "0"),
        ("Harness", "harness", re.compile("^</span>"), "bash"),
        ("Task", "task b", re.compile("^</span>"), "silent"),
        ("Interventions", "stepped", re.compile("finish"), ""),
    ]:
        for wanted in first, last:
            before = page.url
            page.locator("th").get_by_role("link", name=title).click()
            page.wait_for_url(lambda url, before=before: url != before)
            expect(page.locator("th[aria-sort]")).to_have_text(title)
            expect(page.locator(f"td.{cell}").first).to_have_text(wanted)


def test_charts_count_the_store_and_filter_the_list(visit, traces):
    training = [t for t in traces if t["run"] == "training"]
    page = visit("")
    page.locator(".runs a", has_text="training").click()
    total(page, len(training))
    mean = sum(t["reward"] for t in training) / len(training)
    expect(page.locator(".rewards h3")).to_contain_text(f"mean {mean:.4f}")
    answered = sum(t.get("interventions", {}).get("no_network", 0) for t in training)
    expect(page.locator(".interventions a", has_text="no_network").locator(".num")).to_have_text(str(answered))
    expect(page.locator(".versions title")).to_have_text([re.compile(f"^step-{10 * i}: ") for i in range(8)])

    page.locator(".histogram a").first.click()
    total(page, sum(t["reward"] == -1 for t in training))
    page.go_back()
    total(page, len(training))  # until then, the charts and their links are those of the page before
    page.locator(".versions a").nth(3).click()
    total(page, sum(t["model_version"] == "step-30" for t in training))


def test_keyboard(visit):
    page = visit("?task=leap-day")
    for key in "jjjk":
        page.keyboard.press(key)
    page.keyboard.press("Enter")
    expect(page.locator("#crumbs")).to_contain_text("cheated")
    page.keyboard.press("K")
    expect(page.locator("#crumbs")).to_contain_text("solved")
    page.keyboard.press("u")
    expect(page.locator("tr[data-current] td.id")).to_have_text("solved")
    total(page, 3)
    page.keyboard.press("/")
    page.keyboard.type("fixtures")  # its x, t and u are shortcuts outside a field
    expect(ids(page)).to_have_text(["cheated"])


def test_back_from_a_rollout_is_the_same_place_in_the_list(visit):
    page = visit("")
    row = page.locator("tbody tr").nth(60)
    row.scroll_into_view_if_needed()
    before = row.bounding_box()["y"]
    row.click()
    expect(page.locator(".tabs")).to_be_visible()
    page.go_back()
    expect(row).to_be_in_viewport()
    assert row.bounding_box()["y"] == before


def test_rewards_that_differ_read_differently(visit):
    rewards = visit("?min=0.999&run=edge-cases&sort=reward").locator("td.reward")
    expect(rewards).to_have_text(["0.9996", "1.00", "1.004"])


def test_a_narrow_window_has_whole_task_ids_and_the_side_lists(page, visit):
    page.set_viewport_size({"width": 800, "height": 900})
    task = visit("?run=edge-cases").get_by_text("django__django-11099")
    name, cell = task.bounding_box(), task.locator("../..").bounding_box()
    assert name["x"] + name["width"] <= cell["x"] + cell["width"] <= 800
    page.get_by_role("button", name="List").click()
    page.locator(".runs a", has_text="training").click()
    expect(page.locator("#crumbs")).to_contain_text("run training")
    expect(page.locator(".runs")).to_be_hidden()

    visit("rollout?id=branches").get_by_role("button", name="List").click()
    page.locator(".branches a", has_text="subagent").click()
    expect(page.locator("article").last).to_contain_text("Only billing.py")


def test_help_and_theme(visit):
    page = visit("")
    page.keyboard.press("?")
    expect(page.get_by_role("dialog")).to_contain_text("Next or previous rollout")
    page.keyboard.press("Escape")
    expect(page.get_by_role("dialog")).to_be_hidden()
    light, dark = "rgb(255, 255, 255)", "rgb(20, 22, 27)"
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", dark)
    page.keyboard.press("t")
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", light)
    page.evaluate("localStorage.clear()")


def test_a_link_from_another_viewer_can_be_pasted(visit):
    page = visit("")
    page.locator("[name=q]").fill("http://127.0.0.1:1/?token=theirs#/rollout?id=solved&turn=3")
    expect(page.locator(".item[data-current] h4")).to_have_text("Turn 3")


@pytest.mark.parametrize(
    ("place", "says"),
    [
        ("?task=unheard", "No rollout matches"),
        ("?min=high", "min must be a number"),
        ("rollout?id=nothing", "Not found"),
        ("rollout?id=silent", "The harness has not sent a request"),
        ("rollout?id=silent&view=graph", "The harness has not sent a request"),
        ("rollout?id=silent&view=timeline", "Nothing to time"),
        ("rollout?id=silent&view=tokens", "--engine auto"),
        ("rollout?id=branches&view=interventions", "allowed everything"),
    ],
)
def test_empty_and_error_states(visit, place, says):
    expect(visit(place).locator(".empty")).to_contain_text(says)
