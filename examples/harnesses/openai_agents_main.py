"""An agent of the OpenAI Agents SDK with one tool. Each run is one user turn."""

import os
import subprocess
import sys

from agents import Agent, Runner, SQLiteSession, function_tool


@function_tool
def run(script: str) -> str:
    """Run a shell script, and return its output."""
    done = subprocess.run(["bash", "-c", script], capture_output=True, text=True, errors="replace")
    return done.stdout + done.stderr


system = os.environ["INTERPOSE_SYSTEM"] or None
agent = Agent("coder", instructions=system, model=os.environ["INTERPOSE_MODEL"], tools=[run])
history = SQLiteSession("task", os.environ["INTERPOSE_HOME"] + "/history.db")
Runner.run_sync(agent, sys.stdin.read(), session=history, max_turns=1000)
