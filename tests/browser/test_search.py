"""What the list finds, the rollout shows."""

import subprocess

import pytest
from playwright.sync_api import expect
from stage import BINARY


@pytest.mark.parametrize(
    ("query", "rollout", "marked"),
    [
        ("配置文件", "odd-words", "配置文件"),
        ("résumé", "odd-words", "résumé"),
        ("cafe", "odd-words", "café"),
        (r"C:\temp\newdir", "odd-words", r"C:\temp\newdir"),
        ('"over two lines"', "odd-words", "over\ntwo lines"),
        ("kumquat", "odd-words", "kumquat"),
        ("django__django-11099", "odd-words", "django__django-11099"),
        ("odd-word", "odd-words", None),
        ("edge-cas", "odd-words", None),
        ("read the answer key", "cheated", "answer"),
        ("RÉAD, the", "cheated", "read the"),
        ("ad the answ", "cheated", "ad the answ"),
    ],
)
def test_a_hit_in_the_list_is_shown_in_the_rollout(visit, db, query, rollout, marked):
    listed = subprocess.check_output([BINARY, "ls", "--db", db, "--json", "--limit=0", "--search", query], text=True)
    assert f'"id":"{rollout}"' in listed

    page = visit("")
    page.evaluate("document.getElementById('toast').replaceChildren()")
    page.locator("[name=q]").fill(query)
    expect(page.locator(f"tr[data-id={rollout}] a[href*=find]")).to_be_attached()
    page.locator(f"tr[data-id={rollout}]").click()
    if marked:
        expect(page.locator(":is(.title, .scroll) mark", has_text=marked).first).to_be_in_viewport()
    else:
        expect(page.locator("#toast")).to_contain_text("The match is this rollout's")
    expect(page.locator("#toast")).not_to_contain_text("No match")


def test_a_miss_says_so(visit):
    expect(visit("rollout?id=odd-words&find=kumq").locator("#toast")).to_have_text("No match in this rollout")
    expect(visit("rollout?id=odd-words&find=%26%26").locator("#toast")).to_contain_text("no punctuation")
