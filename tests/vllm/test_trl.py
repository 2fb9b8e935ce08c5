"""TRL's GRPOTrainer on the plug-in and a real vLLM."""

import json
import os
import runpy
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest
from agent import MODEL, POLICY
from engines import TEMPLATE, VLLM_ENV, serving_vllm

os.environ.update(VLLM_ENV)


@pytest.mark.parametrize("mode", ["server", "colocate"])
def test_trl_takes_a_step_with_the_logprobs_of_its_own_model(mode, tmp_path, monkeypatch):
    import trl
    from trl.generation import vllm_generation
    from trl.generation.vllm_client import VLLMClient
    from vllm.model_executor.layers.linear import LinearBase

    monkeypatch.chdir(tmp_path)
    Path("guard.py").write_text(POLICY)
    Path("tasks.jsonl").write_text(json.dumps({"prompt": "Say hi.", "system": "Be brief.", "check": "true"}))
    Path("model").mkdir()
    for file in MODEL.glob("*.[js]*"):
        Path("model", file.name).symlink_to(file)
    Path("model/chat_template.jinja").write_text(TEMPLATE.read_text())
    settings = {"max_steps": 1, "num_generations": 2, "per_device_train_batch_size": 2, "max_completion_length": 6}
    settings |= {"use_vllm": True, "vllm_mode": mode, "vllm_max_model_length": 1024, "temperature": 0.7}
    settings |= {"model_init_kwargs": {"dtype": "float32"}, "logging_steps": 1}

    with ExitStack() as stack:
        if mode == "server":
            own_min_p = ["--override-generation-config", '{"min_p": 0.5}']  # which TRL does not set
            url = stack.enter_context(serving_vllm(tmp_path, "--logprobs-mode", "processed_logprobs", *own_min_p))
            settings["vllm_server_base_url"] = url
            for sends_weights in ("init_communicator", "update_named_params"):  # over NCCL, which needs a GPU
                monkeypatch.setattr(VLLMClient, sends_weights, lambda *_, **__: None)
        else:
            monkeypatch.setattr(vllm_generation, "LLM", partial(vllm_generation.LLM, enforce_eager=True))
            # On a CPU with bfloat16 instructions vLLM packs its weights, and TRL then cannot load new ones.
            monkeypatch.setattr(LinearBase, "_cpu_skip_gemm_dispatch", True, raising=False)
        config = trl.GRPOConfig("out", use_cpu=True, bf16=False, save_strategy="no", report_to=[], **settings)
        example = runpy.run_path(str(Path(__file__).parents[2] / "examples/trainers/with_trl.py"))
        trainer = example["make_trainer"]("model", Path("tasks.jsonl"), config)
        stack.callback(trainer.rollout_func.close)
        trainer.train()

    log = trainer.state.log_history[0]
    print(log)
    assert log["rewards/reward/mean"] == 1
    # Colocated, vLLM computes in the checkpoint's bfloat16.
    assert log["sampling/sampling_logp_difference/max"] < (1e-2 if mode == "server" else 0.5)
