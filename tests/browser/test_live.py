"""The page follows a store that `interpose serve` is writing, and outlives a restart of the viewer."""

import json
import re
import shlex
import shutil
import subprocess
import urllib.request
from contextlib import contextmanager
from urllib.parse import urlsplit

import pytest
import stage
from playwright.sync_api import expect

SCRIPT = """
[[conversation]]
steps = [{think = "Where am I?", say = "Looking.", shell = ["pwd"]}, {say = "A zebra lives here."}]
"""


def post(url, key, body):
    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
    with urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), headers)) as reply:
        return json.load(reply)


def test_a_run_appears_as_it_is_recorded(page, tmp_path):
    (tmp_path / "script.toml").write_text(SCRIPT)
    serve = stage.interpose("serve", "--listen=127.0.0.1:0", "--model-script=script.toml", cwd=tmp_path)
    with serve as ready, stage.viewer(tmp_path / "interpose.db") as url:
        server = json.loads(ready)
        page.goto(url)
        expect(page.locator(".empty")).to_contain_text("No rollouts yet")
        search = page.context.new_page()
        search.goto(f"{url}#/?q=zebra")
        expect(search.locator(".empty")).to_be_visible()

        rollout = post(f"{server['url']}/api/rollouts", server["admin_key"], {"task": {"id": "live"}})
        page.locator("tbody tr", has_text="open").click()
        expect(page.locator(".empty")).to_contain_text("No messages")

        messages = [{"role": "user", "content": "Look around."}]
        tools = [{"type": "function", "function": {"name": "bash"}}]

        def turn():
            body = {"model": "scripted", "messages": messages, "tools": tools}
            reply = post(f"{rollout['url']}/v1/chat/completions", rollout["api_key"], body)
            messages.append(reply["choices"][0]["message"])

        turn()
        expect(page.locator(".call .result")).to_contain_text("Waiting for the result")
        page.get_by_text("Reasoning").click()
        messages.append({"role": "tool", "tool_call_id": messages[-1]["tool_calls"][0]["id"], "content": "/savanna"})
        turn()
        expect(page.locator(".call .result")).to_contain_text("/savanna")
        expect(page.locator("article").last).to_contain_text("A zebra lives here.")
        expect(page.locator(".reasoning .prose")).to_be_visible()

        page.get_by_role("link", name="Details").click()
        page.get_by_text("Tool set 1").click()
        post(f"{server['url']}/api/rollouts/{rollout['id']}/seal", server["admin_key"], {"reward": 0.75})
        expect(page.locator(".title")).to_contain_text("completedreward 0.75")
        expect(page.locator(".section[open]")).to_contain_text(["0.75", "Tool set 1"])
        expect(search.locator("td.reward")).to_have_text("0.75")
        expect(search.locator(".rewards h3")).to_contain_text("mean 0.75")
        search.close()


def test_a_fixed_token_outlives_a_restart(page, db):
    def view(port):
        return stage.interpose("view", "sol", f"--port={port}", f"--db={db}", INTERPOSE_VIEW_TOKEN="0123456789abcdef")

    with view(0) as url:
        page.goto(url)
        expect(page.locator("h1")).to_have_text("leap-day")
        expect(page.get_by_role("button", name="Fork after").first).to_have_attribute(
            "title", re.compile(f"--db {db}\n")
        )
    expect(page.get_by_role("alert")).to_contain_text("Is `interpose view` still running?")
    expect(page.locator("h1")).to_have_text("leap-day")
    with view(urlsplit(url).port):
        expect(page.get_by_role("alert")).to_be_hidden()


@pytest.mark.parametrize(("arguments", "says"), [(["--db=absent.db"], "absent.db"), (["nothing"], "nothing")])
def test_view_refuses_what_is_not_there(db, arguments, says):
    result = subprocess.run([stage.BINARY, "view", *arguments], cwd=db.parent, capture_output=True, text=True)
    assert result.returncode == 2 and says in result.stderr
    assert not (db.parent / "absent.db").exists()


@pytest.mark.parametrize("name", ["interpose.db", "my runs.db"])
def test_a_copied_fork_command_runs_from_any_folder(page, tmp_path, name):
    (tmp_path / "script.toml").write_text(SCRIPT)
    run = ["run", f"--db={name}", "--prompt=Look around.", "--model-script=script.toml", "--sandbox=none"]
    subprocess.run([stage.BINARY, *run], cwd=tmp_path, check=True)
    with stage.viewer(tmp_path / name) as url:
        page.goto(url)
        page.locator("tbody tr").click()
        page.get_by_role("button", name="Resample").last.click()
        expect(page.locator("#toast")).to_contain_text("Copied")
        expect(page.locator("#toast p")).to_have_count(0)
        command = page.evaluate("navigator.clipboard.readText()")
        subprocess.run(f"PATH={shlex.quote(str(stage.BINARY.parent))}:$PATH; {command}", shell=True, check=True)
        page.get_by_role("link", name="1 fork").click()
        page.locator("tbody tr").click()
        expect(page.locator("article[data-role=assistant] > header")).to_contain_text(["Turn 1replayed", "Turn 2"])
        expect(page.locator("article", has_text="replayed")).to_have_count(1)


def test_a_fork_command_says_what_it_lacks(page, tmp_path):
    with serving(tmp_path) as (server, url):
        agent = Agent(server)
        agent.turn()
        agent.seal()
        flags = ["--prompt=Look.", f"--model-script={tmp_path}/script.toml", "--harness-env=A=b", "--sandbox=none"]
        [with_secret] = stage.run(tmp_path / "interpose.db", "run", *flags)
        [with_path] = stage.run(tmp_path / "interpose.db", "run", *flags, "--scorer=s=test -e ./go.mod; echo 1")
        hints = {agent.id: "add --harness, since", with_secret: "add --harness-env, which", with_path: "in the folder"}
        for rollout, lacks in hints.items():
            page.goto(f"{url}#/rollout?id={rollout}")
            expect(page.locator("#crumbs")).to_contain_text(rollout[:8])
            page.get_by_role("button", name="Resample").first.click()
            expect(page.locator("#toast p")).to_contain_text(lacks)


LONG = "[[conversation]]\nsteps = [" + '{think = "Hm.", say = "%s", shell = ["ls"]},' % ("A line.\\n" * 40) * 30 + "]"
REDACT = """
from interpose import on_tool_result

@on_tool_result
def redact(result):
    return result.replace(result.text + "!")
"""


@contextmanager
def serving(folder):
    (folder / "script.toml").write_text(LONG)
    (folder / "redact.py").write_text(REDACT)
    flags = ["--listen=127.0.0.1:0", "--model-script=script.toml", "--interceptor=redact.py", "--drain-timeout=0s"]
    with stage.interpose("serve", *flags, cwd=folder) as ready, stage.viewer(folder / "interpose.db") as url:
        yield json.loads(ready), url


class Agent:
    def __init__(self, server):
        self.server, self.messages = server, [{"role": "user", "content": "Go."}]
        self.opened = post(f"{server['url']}/api/rollouts", server["admin_key"], {})
        self.id = self.opened["id"]

    def turn(self):
        body = {"model": "m", "messages": self.messages, "tools": [{"type": "function", "function": {"name": "bash"}}]}
        reply = post(f"{self.opened['url']}/v1/chat/completions", self.opened["api_key"], body)["choices"][0]["message"]
        self.messages += [
            reply,
            {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": "out\n" * 50},
        ]

    def seal(self):
        post(f"{self.server['url']}/api/rollouts/{self.id}/seal", self.server["admin_key"], {"reward": 1})


def turns(page, n):
    expect(page.locator(".facts")).to_contain_text(f"turns {n}")


def test_a_reader_at_the_end_is_followed_and_one_above_is_left(page, tmp_path):
    with serving(tmp_path) as (server, url):
        agent = Agent(server)
        page.goto(f"{url}#/rollout?id={agent.id}")
        turns(page, 0)
        for n in range(2, 10, 2):
            agent.turn(), agent.turn()
            turns(page, n)
            expect(page.locator(".ending")).to_be_in_viewport()
        page.locator(".scroll").evaluate("scroller => scroller.scrollTop = 0")
        expect(page.locator("article").first).to_be_in_viewport()
        agent.turn()
        turns(page, 9)
        expect(page.locator("article").first).to_be_in_viewport()


def test_a_reader_is_followed_through_a_compaction(page, tmp_path):
    with serving(tmp_path) as (server, url):
        agent = Agent(server)
        page.goto(f"{url}#/rollout?id={agent.id}")
        turns(page, 0)
        agent.turn(), agent.turn()
        turns(page, 2)
        expect(page.locator(".ending")).to_be_in_viewport()
        agent.messages = [{"role": "user", "content": "A summary of what came before."}]
        for n in 3, 4:
            agent.turn()
            expect(page.get_by_role("heading", name=f"Turn {n}")).to_be_attached()
            expect(page.locator(".ending")).to_be_in_viewport()


@pytest.mark.parametrize("view", ["conversation", "interventions", "details"])
def test_an_update_keeps_what_is_unfolded_and_the_place(page, tmp_path, view):
    with serving(tmp_path) as (server, url):
        agent = Agent(server)
        for _ in range(8):
            agent.turn()
        page.goto(f"{url}#/rollout?id={agent.id}&view={view}")
        if view == "details":
            page.set_viewport_size({"width": 1440, "height": 270})
            page.get_by_text("Tool set 1").click()
            page.locator("summary", has_text="bash").click()
            read = page.locator(".text", has_text='"type": "function"')
        else:
            item = page.locator(".item").nth(8 if view == "conversation" else 4)
            if view == "conversation":
                item.get_by_role("button", name="JSON").click()
            item.get_by_role("button", name="more lines").first.click()
            read = item.locator("[data-fold]:not(details)").first
        read.evaluate("element => element.scrollIntoView()")
        settled = "element => new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"
        read.evaluate(settled)
        before, text = read.bounding_box(), read.text_content()

        agent.turn()
        turns(page, 9)
        read.evaluate(settled)
        assert read.text_content()[:200] == text[:200] and read.text_content().count("Show ") == text.count("Show ")
        assert abs(read.bounding_box()["y"] - before["y"]) < 2


def test_a_scrolled_list_stays_where_it_is(page, tmp_path):
    with serving(tmp_path) as (server, url):
        older = [Agent(server) for _ in range(60)]
        page.goto(url)
        row = page.locator(f"tr[data-id='{older[5].id}']")
        row.scroll_into_view_if_needed()
        before = row.bounding_box()["y"]
        newer = [Agent(server) for _ in range(70)]
        expect(page.locator(".statuses h3")).to_contain_text("130 rollouts")
        assert row.bounding_box()["y"] == before
        page.locator(".rows").evaluate("rows => rows.scrollTop = 0")
        expect(page.locator("tbody tr").first).to_have_attribute("data-id", newer[-1].id)


@contextmanager
def held(page, address):
    """Keeps the page's requests to an address waiting. Gives a function that returns once one waits."""
    page.evaluate(
        """address => {
          const { promise, resolve } = Promise.withResolvers(), { fetch } = window;
          const hold = (window.hold = { waits: false, release: () => ((window.fetch = fetch), resolve()) });
          window.fetch = async (url, options) => {
            if (new RegExp(address).test(url)) (hold.waits = true), await promise;
            return fetch(url, options);
          };
        }""",
        address,
    )
    try:
        yield lambda: page.wait_for_function("() => hold.waits")
    finally:
        page.evaluate("hold.release()")


def scroll_to(row):
    """Returns the row's height on the screen, once the page has heard of the scrolling."""
    row.evaluate(
        """row => new Promise(done => {
          row.closest(".rows").addEventListener("scroll", () => done(), { once: true });
          row.scrollIntoView({ block: "center" });
        })"""
    )
    return row.bounding_box()["y"]


@pytest.mark.parametrize("added", [0, 70])
def test_a_list_that_is_scrolled_during_an_update_keeps_its_place(page, tmp_path, added):
    with serving(tmp_path) as (server, url):
        older = [Agent(server) for _ in range(60)]
        page.goto(url)
        expect(page.locator(".statuses h3")).to_contain_text("60 rollouts")
        row = page.locator(f"tr[data-id='{older[20].id}']")
        with held(page, "api/rollouts") as asked:
            for _ in range(added):
                Agent(server)
            older[0].seal()
            asked()
            before = scroll_to(row)
        expect(page.locator(".statuses")).to_contain_text("completed")
        assert row.bounding_box()["y"] == before

        page.mouse.click(700, before + 10)
        expect(page.locator("#crumbs")).to_contain_text(older[20].id[:8])
        page.go_back()
        expect(row).to_be_in_viewport()
        assert row.bounding_box()["y"] == before


def test_a_list_that_is_scrolled_before_its_totals_come_keeps_its_place(page, visit):
    expect(visit("?run=edge-cases").locator(".pager")).to_contain_text("rollouts")
    with held(page, "api/stats"):
        page.locator(".runs a", has_text="training").click()
        row = page.locator("tbody tr").nth(60)
        before = scroll_to(row)
    expect(page.locator(".runs [aria-current]")).to_contain_text("training")
    assert row.bounding_box()["y"] == before


@pytest.mark.parametrize(
    "place", ["rollout?id={0}&node=0", "rollout?id={0}&node=0&view=graph", "compare?id={0}&with={1}"]
)
def test_a_step_that_is_taken_during_an_update_stands(page, tmp_path, place):
    with serving(tmp_path) as (server, url):
        agent, other = Agent(server), Agent(server)
        agent.turn(), agent.turn()
        page.goto(f"{url}#/{place.format(agent.id, other.id)}")
        expect(page.locator(".facts").first).to_contain_text("turns 2")
        current = page.locator(".scroll [data-current]")
        with held(page, "api/rollout[?]") as asked:
            agent.turn()
            asked()
            page.keyboard.press("j")
            expect(current).to_contain_text("Turn 1")
        expect(page.locator(".scroll")).to_contain_text("Turn 3")
        assert "Turn 1" in "".join(current.all_text_contents())


def test_a_step_stands_also_in_a_view_that_loads_more(page, played):
    page.goto(played["files"] + "&view=forks&turn=1")
    current = page.locator("tr[data-current]")
    expect(current).to_contain_text("Turn 1")
    with held(page, "api/credit") as asked:
        page.evaluate("import('./assets/api.js').then(({ store }) => (store.revision = null))")  # as if it had changed
        asked()
        page.keyboard.press("j")
        expect(current).to_contain_text("Turn 2")
        drawn = current.element_handle()
    drawn.wait_for_element_state("hidden")
    assert "Turn 2" in "".join(current.all_text_contents())


@pytest.mark.parametrize("removed", ["interpose.db", "interpose.db*"])
def test_a_store_that_is_made_anew_is_shown_anew(page, tmp_path, removed):
    (tmp_path / "script.toml").write_text(SCRIPT)
    db, flags = tmp_path / "interpose.db", [f"--model-script={tmp_path}/script.toml", "--sandbox=none"]
    stage.run(db, "run", "--prompt=First.", *flags)
    with stage.viewer(db) as url:
        page.goto(url)
        for prompt, waits in ("Second.", False), ("Third.", True):
            stage.run(db, "run", "--prompt=More.", *flags)  # which leaves a log that the viewer holds
            expect(page.locator("tbody tr")).to_have_count(2)
            for file in tmp_path.glob(removed):
                shutil.rmtree(file) if file.is_dir() else file.unlink(missing_ok=True)
            if waits:
                expect(page.locator(".empty")).to_contain_text("has been deleted")
            stage.run(db, "run", f"--prompt={prompt}", *flags)
            expect(page.locator("td.task .dim")).to_have_text([prompt])
            expect(page.locator("#live")).to_have_text("live")
    subprocess.run([stage.BINARY, "verify", f"--db={db}"], check=True)
