"""Takes the picture in the README, or one of every view. Run it through ./screenshot."""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path

from playwright.sync_api import Page
from stage import ROOT, chromium, play, record, viewer

VIEWS = {
    "list": "",
    "no-match": "?q=unheard",
    "conversation": "rollout?id=solved",
    "interventions": "rollout?id=solved&view=interventions",
    "prompts": "rollout?id=prompts",
    "terminated": "rollout?id=cheated",
    "branches": "rollout?id=branches",
    "graph": "rollout?id=branches&view=graph",
    "long-graph": "rollout?id=long&view=graph",
    "timeline": "rollout?id=solved&view=timeline",
    "tokens": "rollout?id=solved&view=tokens&row=1",
    "details": "rollout?id=solved&view=details",
    "compare": "compare?id=solved&with=cheated",
    "markup": "rollout?id=markup",
    "missing": "rollout?id=nothing",
}


def shoot(page: Page, link: str, path: Path) -> None:
    page.goto("about:blank")
    page.goto(link)
    page.wait_for_selector("#live:not(:empty)")
    page.wait_for_timeout(300)  # for what is drawn only once it is on the screen
    page.screenshot(path=path)


with tempfile.TemporaryDirectory() as folder, viewer(record(Path(folder))) as url, chromium() as browser:
    if len(sys.argv) == 1:
        page = browser.new_page(viewport={"width": 1320, "height": 1010}, device_scale_factor=1.25)
        shoot(page, f"{url}#/{VIEWS['conversation']}", ROOT / "docs" / "viewer.png")
    else:
        ids = play(Path(folder))
        with viewer(Path(folder, "played.db")) as second:
            links = {name: f"{url}#/{place}" for name, place in VIEWS.items()}
            links |= {name: f"{second}#/rollout?id={id}" for name, id in ids.items()}
            links["forks"] = links["files"] + "&view=forks"
            for look, (theme, width) in {
                "light": ("light", 1440),
                "dark": ("dark", 1440),
                "narrow": ("light", 800),
            }.items():
                page = browser.new_page(viewport={"width": width, "height": 900}, color_scheme=theme)
                for name, link in links.items():
                    shoot(page, link, Path(sys.argv[1], f"{name}-{look}.png"))
