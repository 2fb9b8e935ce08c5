"""A scripted policy that works on token ids, and what every trainer must make of its rollouts.

Of each four rollouts of a task, one solves it with a reply that is aborted half way, one gives up, one solves it and
has a reply replaced, which makes a second row, and one meets a fault and has no reward.
"""

import os
import threading
from collections import Counter
from pathlib import Path

import numpy
import transformers
from interpose import Generation

TOOLS = Path(os.environ["INTERPOSE_TOOLS"])
TASK = {"check": "test -e done"}
CALL = '<tool_call>\n{"name": "bash", "arguments": {"command": "touch done"}}\n</tool_call>'
SCRIPTS = [[CALL, "Solved."], ["No."], [CALL, "Rude."], ["Crash."]]
GUARD = """
from interpose import AssistantMessage, on_response

@on_response
def manners(response):
    assert "Crash" not in response.text
    if "Rude" in response.text:
        return AssistantMessage("Polite.")
"""
# The rewards that count are 1, 0 and 1.
WON, LOST = 3**-0.5, -2 * 3**-0.5
ADVANTAGES = {CALL + "Solved.": WON, "No.": LOST, CALL: WON, "Rude.": WON}


def load_tokenizer():
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOOLS / "training-model")
    tokenizer.chat_template = (TOOLS / "templates/trl/chat_templates/qwen3.jinja").read_text()
    return tokenizer


def logprob(token):
    return -(token % 7 + 1) / 8


def routing(ids):
    """Two layers of two experts for each position but the last."""
    return numpy.array([[[token % 5, 5], [6, 7 + token % 3]] for token in ids[:-1]])


class Policy:
    def __init__(self):
        self.tokenizer, self.version = load_tokenizer(), 3
        self._lock, self._dealt, self._scripts = threading.Lock(), Counter(), {}

    def __call__(self, rollout_id, ids):
        with self._lock:
            text = self.tokenizer.decode(ids)
            if "Say hello." in text:
                return self._generation(ids, [5], "length")
            task = text.split("<|im_start|>user\n")[1].split("<|im_end|>")[0]
            if rollout_id not in self._scripts:
                self._scripts[rollout_id] = SCRIPTS[self._dealt[task] % 4]
                self._dealt[task] += 1
            script = self._scripts[rollout_id]
            reply = self.tokenizer.encode(script[text.count("<tool_response>\n")] + "<|im_end|>")
            if not text.endswith("assistant\n"):
                return self._generation(ids, reply[4:], "stop", self.version + 1)
            if script[-1] == "Solved." and len(reply) > 10:
                return self._generation(ids, reply[:4], "abort")
            return self._generation(ids, reply, "stop")

    def _generation(self, ids, reply, finish, version=None):
        kept = [[token, token + 1] for token in reply]
        return Generation(reply, list(map(logprob, reply)), finish, version or self.version, routing(ids + reply), kept)

    def trained_text(self, ids, mask):
        return self.tokenizer.decode([int(t) for t, trains in zip(ids, mask) if trains], skip_special_tokens=True)

    def check(self, sequences, groups=1, expected=ADVANTAGES):
        """Each of `sequences` is the ids, the mask, the logprobs and the advantage that the trainer would train on."""
        seen = Counter()
        for ids, mask, logprobs, advantage in sequences:
            if text := self.trained_text(ids, mask):
                seen[text] += 1
                assert abs(float(advantage) - expected[text]) < 1e-3, (text, advantage)
                assert all(float(p) == logprob(int(t)) for t, p, trains in zip(ids, logprobs, mask) if trains)
        assert seen == dict.fromkeys(expected, groups)
