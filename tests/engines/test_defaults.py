"""An engine's own sampling settings, which apply where a request has none."""

import subprocess

import pytest
from agent import INTERPOSE

TURNED_OFF = ["--sampling=top_k=-1", "--sampling=top_p=1", "--sampling=min_p=0"]


@pytest.mark.sglang
@pytest.mark.parametrize(("flags", "warnings"), [([], 1), (TURNED_OFF, 0)])
def test_sglangs_untold_defaults_are_warned_of_once(sglang, tmp_path, flags, warnings):
    command = [INTERPOSE, "run", "--prompt=Hi", "-n2", "--harness=chat", f"--model-url={sglang}", "--engine=sglang"]
    done = subprocess.run([*command, "--sampling=max_tokens=4", *flags], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("--sampling-defaults openai") == warnings, done.stderr
