"""Runs Harbor's Terminus-2 on the prompt, in the sandbox that this script is in."""

import asyncio
import os
import subprocess
import sys
from pathlib import Path

from harbor.agents.terminus_2 import Terminus2
from harbor.environments.base import ExecResult
from harbor.models.agent.context import AgentContext


class Here:
    """As much of a Harbor environment as Terminus-2 uses."""

    session_id = "here"
    default_user = None

    async def exec(self, command: str, **_: object) -> ExecResult:
        done = subprocess.run(["bash", "-c", command], capture_output=True, text=True, errors="replace")
        return ExecResult(stdout=done.stdout, stderr=done.stderr, return_code=done.returncode)


async def main() -> None:
    prompt = sys.stdin.read()
    agent = Terminus2(
        logs_dir=Path(os.environ["INTERPOSE_HOME"]),
        model_name="openai/" + os.environ["INTERPOSE_MODEL"],
        api_base=os.environ["OPENAI_BASE_URL"],
        model_info={"max_input_tokens": int(os.environ["INTERPOSE_CONTEXT_WINDOW"]), "max_output_tokens": 8192},
        record_terminal_session=False,
    )
    await agent.setup(Here())
    await agent.run(prompt, Here(), AgentContext())


asyncio.run(main())
