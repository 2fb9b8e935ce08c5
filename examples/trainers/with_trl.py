"""with_trl.py MODEL TASKS: GRPO with TRL, on rollouts that interpose runs and guards."""

from __future__ import annotations

import sys
from pathlib import Path

import trl
from interpose.integrations.trl import Rollouts, dataset, reward


def make_trainer(model: str, tasks: Path, config: trl.GRPOConfig) -> trl.GRPOTrainer:
    return trl.GRPOTrainer(
        model,
        args=config,
        train_dataset=dataset(tasks),
        rollout_func=Rollouts(harness="bash", interceptors=["guard.py"], max_turns=20),
        reward_funcs=reward,
    )


if __name__ == "__main__":
    make_trainer(sys.argv[1], Path(sys.argv[2]), trl.GRPOConfig("out", use_vllm=True)).train()
