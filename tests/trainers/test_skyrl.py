"""SkyRL's own configuration, and its trainer from `generate` to the advantages. Only its engines are a stand-in."""

import asyncio
import sys
from itertools import chain
from types import SimpleNamespace

import numpy
import pytest
from interpose.integrations import skyrl as plug_in
from policy import TASK, routing
from skyrl.backends.skyrl_train.utils.sample_support import CompactSampleSupport
from skyrl.train.entrypoints import main_base
from skyrl.train.generators.utils import prepare_generator_input
from skyrl.train.trainer import RayPPOTrainer


class Client:
    weight_version = 3

    def __init__(self, policy):
        self.policy = policy

    async def generate(self, request, model):
        made = self.policy(request["session_ids"][0], request["prompt_token_ids"][0])
        kept = numpy.fromiter(chain(*made.kept_sets), numpy.int32)
        support = CompactSampleSupport.from_token_ids(kept, [2] * len(made.kept_sets), top_k=5)
        return {
            "response_ids": [made.token_ids],
            "response_logprobs": [made.logprobs],
            "stop_reasons": [made.finish_reason],
            "rollout_expert_indices": [made.routed_experts],
            "rollout_sample_support": [support] if request["return_sample_support"] else None,
        }


def test_skyrl_gets_every_row_and_the_right_advantages(model, policy, monkeypatch):
    line = f"""trainer.override_entrypoint=interpose.integrations.skyrl generator.interpose.interceptors=[guard.py]
        trainer.policy.model.path={model} trainer.logger=console trainer.train_batch_size=2
        trainer.policy_mini_batch_size=2 trainer.algorithm.use_kl_loss=false generator.sampling_params.top_k=5
        trainer.algorithm.grpo_norm_by_std=true generator.n_samples_per_prompt=4"""
    # SkyRL's own command line, up to where it would start Ray on GPUs.
    launched = []
    monkeypatch.setattr(sys, "argv", ["skyrl", *line.split()])
    monkeypatch.setattr(plug_in, "initialize_ray", lambda cfg: launched.append(cfg) or sys.exit())
    with pytest.raises(SystemExit):
        main_base.main()
    [cfg] = launched
    # These two need Megatron to pass validation.
    cfg.generator.inference_engine.enable_return_routed_experts = True
    cfg.trainer.algorithm.enable_sample_support_replay = True
    cfg.generator.inference_engine.enable_ray_prometheus_stats = cfg.trainer.enable_ray_gpu_monitor = False
    client = Client(policy)
    generator = plug_in.Experiment.get_generator(None, cfg, policy.tokenizer, client)
    trainer = RayPPOTrainer(cfg, None, policy.tokenizer, None, client, generator, None)
    trainer.dispatch = SimpleNamespace(get_lcm_dp_size=lambda: 1)

    rows = [
        {"prompt": [{"role": "user", "content": uid}], "env_class": None, "env_extras": TASK, "uid": uid}
        for uid in "AB"
    ]
    batch, _ = prepare_generator_input(rows, 4, None, "none", "train", 3)
    output = asyncio.run(trainer.generate(batch))
    output, uids = trainer.postprocess_generator_output(output, [each.instance_id for each in output["trajectory_ids"]])
    data = trainer.convert_to_training_input(output, uids)
    data["values"] = None
    data = trainer.compute_advantages_and_returns(data)

    responses = data["sequences"][:, -data["loss_mask"].shape[1] :]
    policy.check(zip(responses, data["loss_mask"], data["rollout_logprobs"], data["advantages"][:, -1]), groups=2)
    assert trainer.all_metrics["reward/avg_raw_reward"] == 2 / 3
    for place, response in enumerate(output["response_ids"]):
        whole = output["prompt_token_ids"][place] + response
        assert output["rollout_expert_indices"][place].tolist() == routing(whole).tolist()
        kept = output["rollout_sample_support"][place].contains(numpy.array(response))
        assert kept.tolist() == list(map(bool, output["loss_masks"][place]))
