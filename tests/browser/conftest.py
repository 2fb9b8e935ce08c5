from __future__ import annotations

import random
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest
import stage
from playwright.sync_api import ConsoleMessage, Error, Page, expect

# Waits end as soon as the page is right. The limit only has to outlast a very busy machine.
PATIENCE_MS = 60_000
expect.set_options(timeout=PATIENCE_MS)

# Replies come late and in any order, and the page is always being updated, as beside a large run.
RESTLESS = """(latency => {
  const { fetch, setTimeout } = window;
  window.setTimeout = (call, ms) => setTimeout(call, call.name === "poll" ? latency / 10 : ms);
  window.fetch = async (url, options) => {
    const response = await fetch(url, options);
    await new Promise(done => setTimeout(done, latency * Math.random() ** 2));
    if (url.startsWith("api/state")) (await import(`${location.origin}/assets/api.js`)).store.revision = null;
    return response;
  };
})"""


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--latency", type=int, default=0, help="delay replies by up to these ms, and keep updating")


@pytest.fixture(scope="session")
def db(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return stage.record(tmp_path_factory.mktemp("store"))


@pytest.fixture(scope="session")
def url(db: Path) -> Iterator[str]:
    with stage.viewer(db) as link:
        yield link


@pytest.fixture(scope="session")
def played(tmp_path_factory: pytest.TempPathFactory) -> Iterator[dict[str, str]]:
    """The link to each rollout of stage.play."""
    folder = tmp_path_factory.mktemp("played")
    ids = stage.play(folder)
    with stage.viewer(folder / "played.db") as link:
        yield {name: f"{link}#/rollout?id={id}" for name, id in ids.items()}


@pytest.fixture(scope="session")
def tab(pytestconfig: pytest.Config) -> Iterator[Page]:
    """One tab serves all tests, since starting a renderer costs more than most of them."""
    with stage.chromium() as browser:
        permissions = ["clipboard-read", "clipboard-write"]
        context = browser.new_context(viewport={"width": 1440, "height": 900}, permissions=permissions)
        context.set_default_timeout(PATIENCE_MS)
        if latency := pytestconfig.getoption("latency"):
            context.add_init_script(f"{RESTLESS}({latency})")
        yield context.new_page()


@pytest.fixture
def page(tab: Page) -> Iterator[Page]:
    """The tab, which fails its test if a script throws or the content security policy has to step in."""
    faults: list[object] = []

    def threw(error: Error) -> None:
        faults.append(error)

    def logged(line: ConsoleMessage) -> None:
        if "Content Security Policy" in line.text:
            faults.append(line.text)

    tab.on("pageerror", threw)
    tab.on("console", logged)
    yield tab
    tab.set_viewport_size({"width": 1440, "height": 900})
    tab.emulate_media(color_scheme="light")
    tab.remove_listener("pageerror", threw)
    tab.remove_listener("console", logged)
    assert faults == []


@pytest.fixture
def visit(page: Page, url: str, pytestconfig: pytest.Config) -> Callable[[str], Page]:
    """Opens a place, such as "rollout?id=solved", with nothing kept from the place before."""

    def visit(place: str) -> Page:
        page.goto(f"{url}#/nowhere")
        expect(page.locator("#page")).to_contain_text("There is no such page")
        page.goto(f"{url}#/{place}")
        expect(page.locator("#page")).not_to_contain_text("There is no such page")
        if latency := pytestconfig.getoption("latency"):
            page.wait_for_timeout(2 * latency * random.random())  # so that the test begins at any point of an update
        return page

    return visit
