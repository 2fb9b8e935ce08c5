import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
INSTALLS = Path(os.environ["INTERPOSE_TOOLS"], "python-installs")


def output(*command, **env):
    done = subprocess.run(command, env={**os.environ, **env}, text=True, stdout=subprocess.PIPE)
    assert done.returncode == 0, done.stdout
    return done.stdout


@pytest.mark.parametrize("way", ["clone", "git", "wheel"])
def test_install_gives_the_command_and_the_module(way):
    programs = INSTALLS / way / "bin"
    assert not (programs / "interpose").read_bytes().startswith(b"#!"), "the command is a wrapper"
    code = """
import importlib.metadata as m, interpose
assert all("extra ==" in requirement for requirement in m.requires("interpose"))
with interpose.Server.start() as server:
    print(m.version("interpose"), interpose.__file__, server._embedded.process.args[0])
"""
    version, module, program = output(programs / "python", "-c", code, PYTHONPATH="").split()
    assert Path(module).is_relative_to(INSTALLS / way) and Path(program) == programs / "interpose"
    assert output(programs / "interpose", "version").split()[1] == version

    shutil.copytree(EXAMPLES, "examples")
    demo = output("examples/demo/run", PATH=f"{programs}:{os.environ['PATH']}", PYTHONPATH="")
    assert "terminated" in demo and "completed" in demo


def test_interceptors_do_not_pay_for_the_client():
    assert output(sys.executable, "-c", "import interpose, sys; print('http.client' in sys.modules)") == "False\n"


def test_types_reach_a_users_checker():
    Path("user.py").write_text("""
import interpose

async def main(blocking: interpose.Server) -> None:
    async with interpose.AsyncServer.start(max_turns=1) as server, server.rollout(group="g") as rollout:
        reveal_type(await rollout.rows())
        async for episode in server.run(["a"], n=2):
            reveal_type(episode.reward)
        server.rollout(max_turns="many")
    reveal_type(blocking.trace("id").nodes[0].parent)
""")
    report = subprocess.run([sys.executable, "-m", "mypy", "--strict", "user.py"], text=True, stdout=subprocess.PIPE)
    for expected in ("interpose.records.Row]", "float | None", '"max_turns"', "int | None", "Found 1 error"):
        assert expected in report.stdout


def test_examples(engine, server):
    examples = EXAMPLES / "client"
    assert output(sys.executable, examples / "own_agent.py", engine.url) == "completed 1 I am ***\n"
    rows = [(0, 3)] * 4
    assert output(sys.executable, examples / "run_tasks.py", engine.url) == f"0 {rows}\n1 {rows}\n"
    assert output(sys.executable, examples / "stream_groups.py", engine.url).count("[0, 0]") == 3
    followed = output(sys.executable, examples / "run_async.py", server.url, INTERPOSE_ADMIN_KEY=server.admin_key)
    assert followed == "completed 1\n" * 2
