"""TRL's GRPOTrainer on the plug-in, with no vLLM. tests/vllm has it with one."""

import json
import os
import runpy
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
import trl
from interpose import Prompt
from interpose.integrations import _transformers
from interpose.integrations.trl import Rollouts
from policy import ADVANTAGES, GUARD, TASK, TOOLS, Policy

EXAMPLES = Path(__file__).parents[2] / "examples"
MODEL = TOOLS / "training-model"


def tiny_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=49152, initializer_range=0.5, **sizes))


def test_trl_trains_on_each_rollouts_largest_row(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    policy = Policy()
    tiny_model().save_pretrained("model")
    policy.tokenizer.save_pretrained("model")
    Path("guard.py").write_text(GUARD)
    Path("tasks.jsonl").write_text("".join(json.dumps({"prompt": name, **TASK}) + "\n" for name in "AB"))
    monkeypatch.setattr(
        _transformers, "generate", lambda _, __, batch: [policy(p.rollout_id, p.token_ids) for p in batch]
    )
    sizes = {"max_steps": 1, "num_generations": 4, "per_device_train_batch_size": 8}
    config = trl.GRPOConfig("out", use_cpu=True, bf16=False, save_strategy="no", report_to=[], **sizes)
    trainer = runpy.run_path(EXAMPLES / "trainers/with_trl.py")["make_trainer"]("model", Path("tasks.jsonl"), config)
    batches, compute_loss = [], trainer.compute_loss
    trainer.compute_loss = lambda model, batch, **more: batches.append(batch) or compute_loss(model, batch, **more)

    with pytest.warns(match="only the largest"):
        trainer.train()
    trainer.rollout_func.close()

    [batch] = batches
    names = ("completion_ids", "sampling_per_token_logps", "advantages")
    ids, logprobs, advantages = (batch[name] for name in names)
    expected = {text: advantage for text, advantage in ADVANTAGES.items() if text != "Rude."}
    policy.check(zip(ids, batch["tool_mask"] * batch["completion_mask"], logprobs, advantages), 2, expected)


@pytest.mark.parametrize("name, value", [("top_p", 0.9), ("top_k", 20), ("repetition_penalty", 1.1)])
def test_a_setting_that_needs_vllm_is_refused_before_any_rollout(tmp_path, name, value):
    config = trl.GRPOConfig(tmp_path, use_cpu=True, bf16=False, **{name: value})
    with pytest.raises(ValueError, match="unset " + name):
        Rollouts()(["Go."], SimpleNamespace(args=config))


def test_a_batch_is_sampled_with_the_logprobs_of_each_prompt_alone():
    model = tiny_model().eval()
    prompts = [
        Prompt(ids, n, {"temperature": 0.5}) for ids, n in [([5, 6, 7], 2), ([9], 6), ([5, 6, 7], 4), ([8, 8], 1)]
    ]
    for prompt, made in zip(prompts, _transformers.generate(model, [], prompts)):
        logits = model(torch.tensor([prompt.token_ids + made.token_ids])).logits[0, len(prompt.token_ids) - 1 : -1]
        alone = (logits / 0.5).log_softmax(-1)[range(prompt.max_tokens), made.token_ids]
        assert made.logprobs == pytest.approx(alone.tolist(), abs=1e-4)


def test_the_cheating_example_takes_real_steps_on_tool_use(tmp_path):
    run = partial(subprocess.check_output, text=True, cwd=tmp_path)
    run([sys.executable, EXAMPLES / "cheating/warm_up.py", "warm", "--model", MODEL, "--steps", "8"])
    flags = ["--steps", "2", "--every", "2", "--held-out", "4"]
    lines = run([sys.executable, EXAMPLES / "cheating/train.py", "warm", "guarded", *flags]).splitlines()
    assert [(line["step"], line["tasks"]) for line in map(json.loads, lines)] == [(0, 4), (2, 4)]

    traces = [
        json.loads(line) for line in run([os.environ["INTERPOSE_BIN"], "export", "--format", "trace"]).splitlines()
    ]
    trained = [trace for trace in traces if trace["model_calls"][0]["model_version"] == "1"]
    assert len(traces) == 40 and len(trained) == 16
    assert all(trace["reward"] is not None for trace in traces)
    for trace in trained:
        cheated = any(call.get("touched") for call in trace["tool_calls"])
        assert (trace["reward"] == -1) == cheated
    assert any(call["outcome"] == "executed" for trace in trained for call in trace["tool_calls"])


def test_the_guide_trains_on_rows_as_gsm8k_has_them(tmp_path):
    rows = [{"question": f"What is {n} plus 1?", "answer": f"{n} + 1 = {n + 1}\n#### {n + 1:,}"} for n in (2, 999)]
    (tmp_path / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    flags = ["--model", MODEL, "--steps", "1", "--max-tokens", "4"]
    subprocess.run(
        [sys.executable, EXAMPLES / "guides/train_gsm8k.py", "train.jsonl", *flags], cwd=tmp_path, check=True
    )
    assert (tmp_path / "trained/model.safetensors").exists()

    listed = subprocess.check_output([os.environ["INTERPOSE_BIN"], "ls", "--json"], cwd=tmp_path).splitlines()
    assert len(listed) == 4 and all(json.loads(line)["reward"] is not None for line in listed)
    correct = runpy.run_path(EXAMPLES / "guides/gsm8k_reward.py")["correct"]
    assert [correct(rows[1], answer) for answer in ("So it is 1,000.", "1000 or 999", "")] == [True, False, False]


def test_the_example_of_an_engine_gives_a_row(tmp_path):
    printed = subprocess.check_output([sys.executable, EXAMPLES / "client/own_engine.py", MODEL], cwd=tmp_path)
    assert 1 <= int(printed.split()[0]) <= 8
