"""Runs the default agent of the OpenHands SDK on the prompt."""

import os
import sys

from openhands.sdk import LLM, Conversation
from openhands.tools.preset.default import get_default_agent

llm = LLM(
    model="openai/" + os.environ["INTERPOSE_MODEL"],
    base_url=os.environ["OPENAI_BASE_URL"],
    api_key=os.environ["OPENAI_API_KEY"],
    max_input_tokens=int(os.environ["INTERPOSE_CONTEXT_WINDOW"]),
    usage_id="agent",
)
conversation = Conversation(get_default_agent(llm, cli_mode=True), workspace=os.getcwd(), visualizer=None)
conversation.send_message(sys.stdin.read())
conversation.run()
