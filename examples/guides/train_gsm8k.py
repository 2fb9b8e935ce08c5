"""docs/guide-train.md: GRPO on GSM8K, with TRL. It leaves the model in trained/, and the rollouts in interpose.db."""

from __future__ import annotations

import argparse
from pathlib import Path

import trl
from interpose.integrations.trl import Rollouts, dataset, reward

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("tasks", type=Path, help="GSM8K's train.jsonl, as published")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=3)
parser.add_argument("--max-tokens", type=int, default=128)
args = parser.parse_args()

config = trl.GRPOConfig(
    "trained",
    max_steps=args.steps,
    max_completion_length=args.max_tokens,
    num_generations=4,
    per_device_train_batch_size=4,
    logging_steps=1,
    save_strategy="no",
    use_cpu=True,  # with a GPU: leave out this line and the next, and add use_vllm=True
    bf16=False,
)
trainer = trl.GRPOTrainer(
    args.model,
    args=config,
    train_dataset=dataset(args.tasks, prompt_template="{question} End with the number."),
    rollout_func=Rollouts(harness="chat", scorer=Path(__file__).with_name("gsm8k_reward.py")),
    reward_funcs=reward,
)
trainer.train()
trainer.save_model()
