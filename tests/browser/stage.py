"""A recorded store, a viewer and a browser, for the tests, the screenshots and the measurements."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import Browser, sync_playwright

ROOT = Path(__file__).resolve().parents[2]
BINARY = ROOT / "bin" / "interpose"
TOOLS = Path(os.environ["INTERPOSE_TOOLS"])


def record(folder: Path, *flags: str) -> Path:
    """Writes the rollouts of record/scenes.go to a new store."""
    db = folder / "interpose.db"
    subprocess.run(["go", "run", "./tests/browser/record", *flags, db], cwd=ROOT, check=True)
    return db


def run(db: Path, *args: str | Path, **env: str) -> list[str]:
    """Runs rollouts from the project's folder, and returns their IDs."""
    command = [BINARY, *args, "--json", f"--db={db}"]
    lines = subprocess.check_output(command, cwd=ROOT, env={**os.environ, **env}, text=True).splitlines()
    return [json.loads(line)["id"] for line in lines]


def play(folder: Path) -> dict[str, str]:
    """Runs what needs a sandbox, an environment or several models into folder/played.db. Returns an ID for each."""
    db, here, shop = folder / "played.db", Path(__file__).with_name("played"), "examples/environments"
    guarded = [f"--interceptor={here}/credit.py", "--watch=grading/*", f"--scorer={here}/monitor.py"]
    [files] = run(db, "run", here / "tasks.jsonl", f"--model-script={here}/script.toml", *guarded)
    run(db, "fork", files, "--turn=all", "-n8")
    run(db, "fork", files, "--turn=1", "--sampling=temperature=0.5")  # which does not count toward the value
    served = [f"--environment={shop}/shop.py", "--harness=chat", f"--model-script={shop}/script.toml"]
    [environment] = run(db, "run", f"{shop}/tasks.jsonl", *served)
    [agents] = run(db, "run", "examples/agents/tasks.jsonl", "--config=examples/agents/interpose.toml")
    return {"files": files, "environment": environment, "agents": agents}


@contextmanager
def interpose(*args: str | Path, cwd: Path | None = None, **env: str) -> Iterator[str]:
    """Runs a command that serves, and gives the line that it prints when it is ready."""
    command = [BINARY, *args]
    with subprocess.Popen(command, cwd=cwd, env={**os.environ, **env}, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            line = process.stdout.readline().strip()
            assert line, f"interpose {args[0]} did not start"
            yield line
        finally:
            process.terminate()
    assert process.returncode == 0


@contextmanager
def viewer(db: Path) -> Iterator[str]:
    with interpose("view", "--port=0", f"--db={db.name}", cwd=db.parent) as url:
        yield url


@contextmanager
def chromium() -> Iterator[Browser]:
    path = shutil.which("chromium")
    assert path, "chromium is not on PATH; run tests/browser/install"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--font-render-hinting=none"])
        yield browser
        browser.close()
