"""Rollouts that the command line really ran: files, credit, forks, an environment and several agents."""

import re
import subprocess

import pytest
import stage
from playwright.sync_api import expect
from test_rollout import turn


def test_a_call_shows_its_diffs_and_the_watched_files_that_it_opened(page, played):
    page.goto(played["files"])
    first, second = turn(page, 1), turn(page, 2)
    expect(first.locator(".file summary")).to_have_text(["dates.pymodified", "notes.txtdeleted"])
    expect(first.locator(".file ins")).to_have_text(["min(", ", 28)"])
    expect(first.locator(".file").last.locator(".diff-line[data-op='-']")).to_have_text(["old"])
    expect(second.locator(".touched code")).to_have_text("grading/answer")
    expect(second.locator(".file")).to_contain_text(["<img src=x>added<script>window.owned=1", "It is not text"])
    expect(page.locator("#page :is(script, img, b b, i i)")).to_have_count(0)


def test_credit_stands_on_its_turn_and_a_note_beside_its_score(page, played):
    page.goto(played["files"])
    expect(page.locator(".credit")).to_have_count(2)
    expect(turn(page, 2).locator(".credit")).to_have_text(
        ["reward \N{MINUS SIGN}0.05", "masked <b>looked at the key</b>"]
    )
    expect(page.locator(".score-line", has_text="monitor")).to_contain_text("0.80It opened <i>grading/answer</i>")
    page.get_by_role("link", name="Details").click()
    expect(page.locator("tr", has_text="monitor")).to_contain_text("0.8It opened <i>")


def test_the_deciding_turn_is_marked_and_leads_to_its_forks(page, played):
    page.goto(played["files"] + "&view=forks")
    expect(page.locator(".values h3")).to_contain_text("Turn 1 decided it")
    expect(page.locator(".values circle")).to_have_count(4)
    heights = "[...document.querySelectorAll('.values circle')].map(point => point.getBoundingClientRect().top)"
    start, decided, *_ = page.evaluate(heights)  # in one step, since any update draws the plot anew
    assert decided < start
    page.locator(".values [data-deciding] circle").click()
    expect(page.locator("td.reward")).to_have_text(["0.95"] * 8)


def test_served_tools_a_played_user_agents_and_models_are_named(page, played):
    page.goto(played["environment"])
    expect(page.get_by_text("served by the environment")).to_have_count(2)
    expect(page.locator("article", has_text="It is order 7.").locator("h4")).to_contain_text(
        "played by the environment"
    )

    page.goto(played["agents"])
    expect(page.locator(".facts")).to_contain_text(re.compile(r"agents solver, critic \(reward .*models small, large"))
    expect(turn(page, 1).locator(".agent, .model")).to_have_text(["agent solver", "small"])
    page.goto(played["agents"] + "&turn=2")
    expect(turn(page, 2).locator(".agent, .model")).to_have_text(["agent critic", "large"])


PARTING = """
[[conversation]]
steps = [{shell = ["pwd"]}, {shell = ["echo $RANDOM"]}, {say = "I will look for apples.", shell = ["ls"]}]

[[conversation]]
steps = [{shell = ["pwd"]}, {shell = ["echo $RANDOM"]}, {say = "I will look for pears.", shell = ["ls"]}]
"""


@pytest.mark.parametrize("harness", ["claude", "codex", "bash"])
def test_compare_marks_where_the_replies_of_real_agents_part(page, tmp_path, harness):
    (tmp_path / "script.toml").write_text(PARTING)
    flags = [
        "--prompt=Look.",
        "-n2",
        f"--model-script={tmp_path}/script.toml",
        f"--harness={harness}",
        "--sandbox=none",
    ]
    if harness != "bash":
        flags.append(f"--harness-bin={stage.TOOLS}/agents/node_modules/.bin/{harness}")
    one, other = stage.run(tmp_path / "interpose.db", "run", *flags)
    with stage.viewer(tmp_path / "interpose.db") as url:
        page.goto(f"{url}#/compare?id={one}&with={other}")
        expect(page.locator(".divergence")).to_have_text("The replies part here: turn 3")
        expect(page.locator(".shared summary")).to_contain_text("differ")
        assert sorted(page.locator(".parting :is(del, ins)").all_text_contents()) == ["apples", "pears"]


def compared(page, folder, *flags):
    """Returns where the page says that a group of two parts, and the text that differs."""
    one, other = stage.run(folder / "interpose.db", "run", "-n2", "--concurrency=1", "--sandbox=none", *flags)
    with stage.viewer(folder / "interpose.db") as url:
        page.goto(f"{url}#/compare?id={one}&with={other}")
        return page.locator(".divergence").text_content(), page.locator(".parting :is(del, ins)").all_text_contents()


def script(file, *conversations):
    file.write_text("".join(f"[[conversation]]\nsteps = [{steps}]\n" for steps in conversations))
    return file


CALL = """{calls = [{name = "f", arguments = '{"%s":1}'}]}"""


@pytest.mark.parametrize(
    ("one", "other", "differs"),
    [('{think = "42"}', '{say = "42"}', ["Thinks", "Says"]), (CALL % "a", CALL % "b", ["a", "b"])],
)
def test_compare_tells_replies_apart_by_their_form(page, tmp_path, one, other, differs):
    flags = ["--prompt=Go.", "--max-turns=1", f"--model-script={script(tmp_path / 'script.toml', one, other)}"]
    assert compared(page, tmp_path, *flags) == ("The replies part here: turn 1", differs)


def test_compare_marks_a_second_agent_that_parts_first(page, tmp_path):
    solver = script(tmp_path / "solver.toml", '{say = "41"}, {say = "42"}', '{say = "41"}, {say = "41"}')
    critic = script(tmp_path / "critic.toml", '{say = "WRONG"}', '{say = "RIGHT"}')
    models = [f'--models=small={{"script":"{solver}"}}', f'--models=large={{"script":"{critic}"}}']
    found = compared(page, tmp_path, "examples/agents/tasks.jsonl", "--config=examples/agents/interpose.toml", *models)
    assert found == ("The replies part here: turn 2, of a subagent", ["WRONG", "RIGHT"])


def test_effects_that_calls_share_are_shown_as_shared(page, tmp_path):
    db, steps = tmp_path / "interpose.db", '{shell = ["echo a > a.txt", "true"]}, {say = "Done."}'
    flags = ["--harness=codex", f"--harness-bin={stage.TOOLS}/agents/node_modules/.bin/codex", "--track-files"]
    [rollout] = stage.run(db, "run", "--prompt=Go.", f"--model-script={script(tmp_path / 's.toml', steps)}", *flags)
    assert "by 2 calls together" in subprocess.check_output([stage.BINARY, "show", "--db", db, rollout], text=True)
    with stage.viewer(db) as url:
        page.goto(f"{url}#/rollout?id={rollout}")
        expect(page.locator(".effects .together")).to_contain_text(["2 calls together"] * 2)


@pytest.mark.parametrize("query", ["grading/answer", '"looked at the key"'])
def test_a_watched_file_and_a_masks_reason_are_found(page, played, query):
    page.goto(played["files"])
    page.get_by_label("Find in this rollout").fill(query)
    page.keyboard.press("Enter")
    expect(turn(page, 2).locator(":is(.touched, .credit) mark")).to_be_in_viewport()
