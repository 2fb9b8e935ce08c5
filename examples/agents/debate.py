"""A solver answers, a critic looks for a mistake, and the solver answers again."""

import json
import os
import sys
import urllib.request


def ask(agent, branch, messages):
    headers = {"X-Interpose-Agent": agent, "X-Interpose-Branch": branch}
    headers["Authorization"] = "Bearer " + os.environ["OPENAI_API_KEY"]
    body = json.dumps({"model": "policy", "messages": messages}).encode()
    request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers)
    with urllib.request.urlopen(request) as reply:
        return json.load(reply)["choices"][0]["message"]


def user(text):
    return {"role": "user", "content": text}


question = sys.stdin.read()
draft = ask("solver", "main", [user(question)])
review = ask("critic", "subagent", [user(f"{question}\nIs this right? Say RIGHT or WRONG.\n{draft['content']}")])
ask("solver", "main", [user(question), draft, user(f"A critic says: {review['content']}\nGive your final answer.")])
