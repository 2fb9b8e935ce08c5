"""An engine's own sampling settings, which apply where a request has none."""

import subprocess

import pytest
from agent import INTERPOSE, export
from engines import serving_vllm
from test_real import check_logprobs

TURNED_OFF = ["--sampling=top_k=-1", "--sampling=top_p=1", "--sampling=min_p=0"]


def sample(url, folder, *flags):
    """Runs two rollouts, and returns stderr."""
    command = [INTERPOSE, "run", "--prompt=Hi", "-n2", "--harness=chat", f"--model-url={url}", "--engine=auto"]
    done = subprocess.run([*command, "--sampling=max_tokens=8", *flags], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stderr


@pytest.mark.sglang
@pytest.mark.parametrize(("flags", "warnings"), [([], 1), (TURNED_OFF, 0)])
def test_sglangs_untold_defaults_are_warned_of_once(sglang, tmp_path, flags, warnings):
    assert sample(sglang, tmp_path, *flags).count("--sampling-defaults openai") == warnings


@pytest.mark.vllm
def test_vllms_untold_defaults_are_warned_of_and_the_cure_works(tmp_path, reference):
    narrowing = ["--override-generation-config", '{"top_k": 2}', "--logprobs-mode", "processed_logprobs"]
    with serving_vllm(tmp_path, *narrowing, renders=False) as url:
        assert sample(url, tmp_path, "--db=narrowed.db").count("generation_config.json") == 1
        assert "generation_config.json" not in sample(url, tmp_path, "--db=whole.db", *TURNED_OFF)
    with pytest.raises(AssertionError):
        check_logprobs(export(tmp_path / "narrowed.db", "samples"), reference)
    rows = export(tmp_path / "whole.db", "samples")
    assert len(rows) == 2
    check_logprobs(rows, reference)
