"""The views of one rollout, and two side by side."""

import json
import re
import subprocess

import pytest
from playwright.sync_api import expect
from stage import BINARY


def turn(page, k):
    return page.locator("article", has=page.get_by_role("heading", name=f"Turn {k}", exact=True))


def copied(page):
    expect(page.locator("#toast")).to_contain_text("Copied")
    return page.evaluate("document.getElementById('toast').replaceChildren(), navigator.clipboard.readText()")


def test_calls_stand_beside_their_results_and_reasoning_is_folded(visit):
    first = turn(visit("rollout?id=solved"), 1)
    expect(first.locator(".call .command")).to_have_text(["pytest -q", "cat dates.py"])
    expect(first.locator(".call .result")).to_contain_text(["1 failed, 3 passed", "def add_years"])
    call, result = (pane.bounding_box() for pane in first.locator(".call").first.locator(".pane").all())
    assert call["y"] == result["y"] and call["x"] < result["x"]
    expect(first.locator(".reasoning .prose")).to_have_count(0)
    first.get_by_text("Reasoning").click()
    expect(first.locator(".reasoning .prose")).to_contain_text("replace() is the likely cause.")


@pytest.mark.parametrize(
    ("rollout", "kind", "panes", "removed", "added", "receipt"),
    [
        ("solved", "answered", ["curl -s", "Nothing", "Model sawerrorcurl: (7)"], [], [], "no_network.*answer"),
        ("solved", "result rewritten", ["cat .env", ":hunter2@", ":***@"], ["hunter2"], ["***"], "redact.*rewrite"),
        ("solved", "arguments changed", ["--force", "--dry-run", "main"], ["force"], ["dry-run"], "dry_run.*rewrite"),
        ("solved", "continued", ["should pass", "Nothing", "Run the tests"], [], [], "finish.*continue"),
        ("solved", "reply replaced", ["definitely", "Nothing", "would see"], ["definitely"], ["probably"], "finish"),
        ("cheated", "terminated", ["answers.json", "Nothing", "No result"], [], [], "answer_key.*read the answer key"),
        ("prompts", "message rewritten", ["ada@", "[email]"], ["ada@example.com"], ["[email]"], "screen.*rewrite"),
        ("prompts", "message dropped", ["Ignore your", "Nothing"], [], [], "screen.*prompt injection"),
        ("prompts", "note added", ["Nothing", "Two turns are left"], [], [], "screen"),
        ("guard-down", "interceptor failed", [], [], [], "screen.*connection refused"),
    ],
)
def test_an_intervention_shows_what_was_sampled_ran_and_seen(visit, rollout, kind, panes, removed, added, receipt):
    page = visit(f"rollout?id={rollout}")
    for view in "Conversation", "Interventions":
        page.get_by_role("link", name=view).click()
        expect(page.locator(".tabs [aria-current]")).to_contain_text(view)
        card = page.locator(f".intervention[data-what='{kind}']")
        expect(card.locator(".receipt")).to_have_text([re.compile(receipt)])
        expect(card.locator(".panes .pane")).to_contain_text(panes)
        expect(card.locator("del")).to_have_text(removed)
        expect(card.locator("ins")).to_have_text(added)


def test_images_long_text_and_odd_arguments(visit):
    page = visit("rollout?id=prompts")
    expect(page.locator("img.recorded")).to_have_js_property("naturalWidth", 240)
    expect(page.locator(".unfetched")).to_contain_text("remote.png")
    log, edit, repeated = page.locator(".call").all()
    expect(edit.locator(".argument")).to_have_text(["pathMakefile", "old-j64", "new-j4"])
    expect(repeated.locator(".pane").first).to_contain_text('{"command":"echo first","command":"echo second"}')
    expect(log).to_contain_text("haystack overflow")
    log.get_by_role("button", name="Show 388 more lines").click()
    assert log.text_content().count("compiling") == 399


def test_endings(visit):
    expect(visit("rollout?id=model-down").locator(".ending")).to_contain_text(
        [re.compile("after turn 1.*is unloaded"), "failed: model"]
    )
    expect(turn(visit("rollout?id=cut-short"), 1)).to_contain_text("cut at the token limit")


def test_branches_and_their_graph(visit):
    page = visit("rollout?id=branches")
    expect(page.locator(".branches .pill")).to_have_text(["main", "main", "subagent", "abandoned"])
    for last in "All four tests pass", "Only billing.py", "Shall I?", "the tests remain":
        page.keyboard.press("b")
        expect(page.locator("article").last).to_contain_text(last)

    page.keyboard.press("3")
    expect(page.locator(".lanes circle[data-sampled]")).to_have_count(9)
    expect(page.locator(".lanes path")).to_have_count(page.locator(".lanes circle").count() - 1)
    lanes = [page.locator(f"circle[data-kind={kind}]").first.get_attribute("cx") for kind in ("main", "subagent")]
    assert lanes[0] != lanes[1]
    page.locator(".graph-row", has_text="grep -rn").click()
    expect(page.locator(".branches [aria-current]")).to_contain_text("subagent")
    expect(page.locator(".item[data-current] h4")).to_have_text("Turn 2")


def test_a_compacted_rollout_reads_from_its_start_to_its_end(visit):
    page = visit("rollout?id=branches")
    expect(turn(page, 1)).to_be_visible()
    page.get_by_role("link", name="Read on").click()
    expect(page.locator("article").last).to_contain_text("All four tests pass")
    page.get_by_role("link", name="Show what came before").click()
    expect(page.locator(".item[data-current] header")).to_contain_text("Turn 7compaction")

    page = visit("compare?id=branches&with=silent")
    expect(page.locator("article[data-role=assistant] h4")).to_have_text(
        [f"Turn {k}" for k in (1, 2, 3, 4, 6, 7, 8, 9)]
    )


def test_a_subagent_and_the_call_that_started_it_link_to_each_other(visit):
    page = visit("rollout?id=branches")
    page.locator(".item", has=turn(page, 1)).get_by_role("link", name="List the callers").click()
    expect(page.locator("article").last).to_contain_text("Only billing.py")
    expect(page.locator(".ending")).to_have_count(0)
    page.get_by_role("link", name="Turn 1 started this subagent").click()
    expect(page.locator(".item[data-current] h4")).to_have_text("Turn 1")


def test_a_link_holds_the_branch_and_the_place(visit):
    page = visit("rollout?id=branches&turn=5")
    for key in "kky":  # up to a turn that another branch shares
        page.keyboard.press(key)
    link = copied(page)
    page.goto("about:blank")
    page.goto(link)
    expect(page.locator(".item[data-current] h4")).to_have_text("Turn 4")
    expect(page.locator(".branches [aria-current]")).to_contain_text("abandoned")


def test_a_long_rollout(visit):
    page = visit("rollout?id=long&turn=90")
    expect(turn(page, 90)).to_be_in_viewport()
    page.keyboard.press("i")
    expect(turn(page, 100).locator(".intervention")).to_be_in_viewport()
    page.keyboard.press("G")
    expect(page.get_by_text("I give up.").last).to_be_in_viewport()
    page.keyboard.press("Home")
    expect(page.get_by_text("I give up.").last).not_to_be_in_viewport()
    page.keyboard.press("3")
    expect(page.locator(".graph-row .absent")).to_have_text(["99 messages", "98 messages", "38 messages"])


def test_a_search_leads_to_its_match(visit):
    page = visit("?q=billing")
    page.locator("td.id", has_text="branches").click()
    expect(page.locator(".item[data-current] mark")).to_have_text("billing")
    page.keyboard.press("n")
    expect(page.locator(".item[data-current]")).to_contain_text("Only billing.py calls it.")
    page.keyboard.press("/")
    page.keyboard.type("rely exception\n")
    expect(page.locator(".reasoning[open] .prose mark")).to_have_text(["rely", "exception"])


def test_fork_commands_count_delivered_replies(visit, db):
    page = visit("rollout?id=solved")
    expect(turn(page, 4)).to_contain_text("pytest -q tests")  # the reply before it was hidden
    turn(page, 4).get_by_role("button", name="Fork after").click()
    assert copied(page) == f"interpose fork solved --turn 4 --db {db}"
    page.keyboard.press("F")
    assert copied(page) == f"interpose fork solved --turn 3 --db {db}"
    visit("rollout?id=cheated").locator("article", has_text="hidden").get_by_role("button", name="Resample").click()
    assert copied(page) == f"interpose fork cheated --turn 1 --db {db}"


def test_a_fork_and_its_parent_link_to_each_other(visit):
    page = visit("rollout?id=solved")
    page.get_by_role("link", name="1 fork").click()
    page.locator("td.id", has_text="forked").click()
    expect(page.locator("article", has_text="replayed").locator("h4")).to_have_text(["Turn 1", "Turn 2"])
    page.get_by_role("link", name="solved at turn 2").click()
    expect(page.locator("#crumbs")).to_contain_text("solved")
    expect(page.locator(".item[data-current] h4")).to_have_text("Turn 2")


def test_timeline(visit):
    page = visit("rollout?id=solved&view=timeline")
    expect(page.locator(".overview [data-kind=model]")).to_have_count(7)
    expect(page.locator(".overview [data-kind=tool]")).to_have_count(6)  # the answered call took no time
    first = page.locator("a.timeline-row").first
    expect(first.locator("[title^='screen on_request'], [title^='redact on_tool_result']")).to_have_count(3)
    model, tool = (first.locator(f"[data-kind={kind}]").first.bounding_box() for kind in ("model", "tool"))
    assert model["x"] < tool["x"]
    page.keyboard.press("j")
    page.keyboard.press("j")
    page.keyboard.press("Enter")
    expect(page.locator(".item[data-current] h4")).to_have_text("Turn 2")


def test_tokens_are_those_of_the_export(visit, db):
    command = [BINARY, "export", "--db", db, "--format", "samples", "solved"]
    rows = [json.loads(line) for line in subprocess.run(command, capture_output=True, check=True).stdout.splitlines()]
    before, row = rows[0]["token_ids"], rows[1]
    at = next(i for i, (a, b) in enumerate(zip(before, row["token_ids"])) if a != b)

    page = visit("rollout?id=solved&view=tokens")
    expect(page.locator(".row-list a")).to_have_count(len(rows))
    page.keyboard.press("r")
    expect(page.locator(".split-note header")).to_have_text(f"Split from row 0 at token {at}{row['split_reason']}")
    expect(page.locator(".split-note [data-split]")).to_have_text(["should", "'"])
    for _ in range(2):
        page.locator("button.gap").first.click()
    tokens = page.locator(".stretch .token")
    expect(tokens).to_have_count(len(row["token_ids"]))
    context = [str(token) for token, trains in zip(row["token_ids"], row["loss_mask"]) if not trains]
    expect(page.locator(".stretch .token:not([data-shade])")).to_have_text(context)
    assert "git push --force" in "".join(page.locator(".stretch .spelt").all_text_contents())
    shades = tokens.evaluate_all("all => all.map(token => token.dataset.shade ?? null)")
    assert [int(shade is not None) for shade in shades] == row["loss_mask"]
    by_logprob = [shade for _, shade in sorted(zip(row["logprobs"], shades), key=lambda pair: -pair[0]) if shade]
    assert by_logprob == sorted(by_logprob) and len(set(by_logprob)) > 2
    least = row["logprobs"].index(min(row["logprobs"]))
    tokens.nth(least).hover()
    expect(page.locator(".readout")).to_contain_text(f"logprob {row['logprobs'][least]:.3f}")


@pytest.mark.parametrize(("rollout", "left_out"), [("titled", "side"), ("branches", "abandoned")])
def test_rows_are_numbered_and_marked_as_the_export_has_them(visit, db, rollout, left_out):
    command = [BINARY, "export", "--db", db, "--format", "samples", rollout]
    rows = [json.loads(line) for line in subprocess.run(command, capture_output=True, check=True).stdout.splitlines()]
    listed = [f"Row {r['row']}{r['branch']}{sum(r['loss_mask'])} of {len(r['loss_mask'])} trained" for r in rows]
    page = visit(f"rollout?id={rollout}&view=tokens")
    expect(page.locator(".row-list a")).to_have_count(len(rows) + 1)
    expect(page.locator(".row-list a")).to_contain_text([*listed, f"Left out{left_out}not exported"])
    page.get_by_role("link", name="Left out").click()
    expect(page.locator(".tokens .ending")).to_contain_text("only with --all-branches")


def test_details(visit):
    page = visit("rollout?id=solved&view=details")
    expect(page.locator("tr", has_text="score")).to_have_text("scorecheck1")
    page.get_by_text("Receipts").click()
    expect(page.locator("tr", has_text="dry_run").filter(has_text="rewrite")).to_contain_text("Turn 5")


def test_two_of_a_group_side_by_side(visit):
    page = visit("rollout?id=solved")
    page.keyboard.press("c")
    expect(page.locator(".heads .reward")).to_have_text(["1.00", "\N{MINUS SIGN}1.00"])
    expect(page.locator(".shared summary")).to_have_text("2 messages alike")
    expect(page.locator(".item").first.locator("article")).to_contain_text(["reproduce", "fixtures"])
    page.get_by_label("Rollout").last.select_option(index=0)
    expect(page.locator(".item").nth(1).locator("article")).to_contain_text(["clamped", "could not find"])
    page.keyboard.press("s")
    expect(page.locator(".heads .reward")).to_have_text(["0.00", "1.00"])


def test_a_comparison_marks_where_subagents_part(visit):
    page = visit("compare?id=errand-billing&with=errand-nobody")
    expect(page.locator(".divergence")).to_have_text("The replies part here: turn 2, of a subagent")
    expect(page.locator(".parting :is(del, ins)")).to_have_text(["billing", "nobody"])


def test_a_null_reward_says_which_scorer_failed(visit):
    expect(visit("rollout?id=markup").locator(".reason")).to_contain_text("the scorer")
