"""verl's own configuration, worker, queue and advantage step. Only its inference server is a stand-in."""

import asyncio
import base64
import io
from dataclasses import replace
from types import SimpleNamespace

import hydra
import numpy
import pytest
import ray
import transfer_queue as tq
from interpose import Row, trainers
from PIL import Image
from policy import ADVANTAGES, CALL, TASK, routing
from verl.experimental.agent_loop.agent_loop import AgentLoopOutput, AgentLoopWorker
from verl.protocol import DataProto
from verl.trainer.ppo.v1.agent_loop_tq import AgentLoopWorkerTQ
from verl.trainer.ppo.v1.trainer_base import PPOTrainer
from verl.utils import tensordict_utils
from verl.workers.rollout.llm_server import LLMServerClient
from verl.workers.rollout.replica import TokenOutput


@pytest.fixture(scope="module")
def loop():
    with asyncio.Runner() as runner:
        yield runner


@pytest.fixture(scope="module")
def config(model, examples):
    with hydra.initialize_config_module("verl.trainer.config", version_base=None):
        overrides = [
            f"actor_rollout_ref.rollout.agent.agent_loop_config_path={examples / 'verl.yaml'}",
            f"actor_rollout_ref.model.path={model}",
            "actor_rollout_ref.rollout.name=vllm",
            "actor_rollout_ref.rollout.n=4",
            "algorithm.adv_estimator=grpo",
            "transfer_queue.backend.SimpleStorage.num_data_storage_units=1",
            "algorithm.rollout_correction.bypass_mode=true",  # which needs no forward pass
            "data.max_prompt_length=400",
            "data.max_response_length=300",
        ]
        return hydra.compose("ppo_trainer", overrides)


@pytest.fixture(scope="module")
def client(config, policy):
    class Client(LLMServerClient):
        async def _acquire_server(self, rollout_id, **_):
            async def generate(prompt_ids, sampling_params, **_):
                made = policy(rollout_id, prompt_ids)
                return TokenOutput(
                    token_ids=made.token_ids,
                    log_probs=made.logprobs if sampling_params["logprobs"] else None,
                    routed_experts=made.routed_experts,
                    stop_reason="aborted" if made.finish_reason == "abort" else "completed",
                    extra_fields={"global_steps": made.version},
                )

            return "server", SimpleNamespace(generate=SimpleNamespace(remote=generate))

        def _release_server(self, *_, **__):
            pass

    return Client(config)


def prompt(text):
    return [{"role": "user", "content": text}]


def test_the_default_trainer_gets_every_row_and_the_right_advantages(loop, config, client, policy):
    ray.init(num_cpus=8, include_dashboard=False)
    tq.init(config.transfer_queue)
    columns = {
        "uid": ["a", "b"],
        "index": [0, 1],
        "raw_prompt": [prompt("A"), prompt("B")],
        "check": [TASK["check"]] * 2,
    }
    batch = tensordict_utils.get_tensordict(columns, {"global_steps": 4})

    async def roll_out():
        worker = AgentLoopWorkerTQ.__ray_actor_class__(config, client)
        await worker.generate_sequences(batch)
        await asyncio.gather(*worker.background_tasks)

    try:
        loop.run(roll_out())
        tags = tq.kv_list("train")["train"]
        assert [tags.pop(uid)["status"] for uid in "ab"] == ["finished"] * 2
        keys = list(tags)
        meta = tq.KVBatchMeta(keys=keys, tags=list(tags.values()), partition_id="train")
        PPOTrainer._compute_advantage(SimpleNamespace(config=config), meta, {})
        names = ["responses", "response_mask", "rollout_log_probs", "advantages", "input_ids", "routed_experts"]
        data = tq.kv_batch_get(keys=keys, partition_id="train", select_fields=names)
        rows = list(zip(*(data[name].unbind() for name in names)))
    finally:
        ray.shutdown()

    assert len(rows) == 8
    policy.check([(ids, mask, logprobs, advantages[0]) for ids, mask, logprobs, advantages, *_ in rows], groups=2)
    for (ids, mask, _, _, whole, experts), tag in zip(rows, tags.values()):
        assert experts[:-1].tolist() == routing(whole.tolist()).tolist()
        was_aborted = policy.trained_text(ids, mask).endswith("Solved.")
        assert (tag["min_global_steps"], tag["max_global_steps"]) == (3, 4 if was_aborted else 3)


def test_the_older_trainer_gets_one_bounded_row_of_each_rollout(loop, config, client, policy):
    columns = {"uid": ["c"] * 4, "raw_prompt": [prompt("C")] * 4, "check": [TASK["check"]] * 4}
    batch = DataProto(non_tensor_batch={name: numpy.fromiter(values, object) for name, values in columns.items()})

    async def roll_out():
        return await AgentLoopWorker(config, client).generate_sequences(batch)

    with pytest.warns(match="only the largest"):
        out = loop.run(roll_out()).batch
    assert out["input_ids"].shape == (4, 700)
    rewards = out["rm_scores"].sum(-1)
    assert sorted(rewards.tolist()) == pytest.approx([0, 2 / 3, 1, 1])
    expected = {text: float(ADVANTAGES[text] > 0) for text in (CALL + "Solved.", "No.", CALL)}
    policy.check(zip(out["responses"], out["response_mask"], out["rollout_log_probs"], rewards), expected=expected)


def test_the_helper_gives_verl_pictures_and_masks_a_fault():
    file = io.BytesIO()
    Image.new("RGB", (3, 2)).save(file, "PNG")
    images = ["data:image/png;base64," + base64.b64encode(file.getvalue()).decode()]
    row = Row("r", "completed", [1, 2, 3], [0, 1, 1], [0, -1, -1], reward=2, model_versions=["3"], images=images)
    output = AgentLoopOutput(**trainers.verl(row))
    assert [picture.size for picture in output.multi_modal_data["images"]] == [(3, 2)]
    assert output.as_dict()["rm_scores"].tolist() == [0, 2]
    assert trainers.verl(replace(row, status="failed", reward=None))["response_mask"] == [0, 0]
