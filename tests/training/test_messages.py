"""The `messages` export, as transformers renders it with real chat templates."""

import json
import os
import subprocess

import pytest
from policy import TOOLS, load_tokenizer

SCRIPT = """
[[conversation]]
steps = [{think = "Where am I?", say = "Looking.", shell = ["echo he''re"]}, {think = "That will do.", say = "Done."}]
"""


@pytest.mark.parametrize("family", ["gptoss", "qwen3", "glm4moe"])
def test_a_turn_with_reasoning_text_and_a_call_is_rendered(tmp_path, family):
    def interpose(*args):
        command = [os.environ["INTERPOSE_BIN"], *args]
        return subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True)

    (tmp_path / "script.toml").write_text(SCRIPT)
    interpose("run", "--prompt=Go.", "--model-script=script.toml", "--sandbox=none")
    exported = interpose("export", "--format=messages")
    assert "gpt-oss and Llama 3 cannot show whole" in exported.stderr

    line, template = json.loads(exported.stdout), (TOOLS / f"templates/trl/chat_templates/{family}.jinja").read_text()
    text = load_tokenizer().apply_chat_template(line["messages"], line["tools"], chat_template=template, tokenize=False)
    assert all(said in text for said in ("echo he", "here", "That will do.", "Done."))
    assert ("Where am I?" in text) == (family != "gptoss")
