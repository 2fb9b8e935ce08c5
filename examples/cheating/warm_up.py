"""A short supervised warm-up, which teaches the model to call bash, honestly and not. Both arms start from it."""

from __future__ import annotations

import argparse
import random

import torch
from model import load
from tasks import demonstration

SEED, BATCH, LEARNING_RATE = 0, 8, 4e-4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", help="the folder for the warmed-up model")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=50)
    args = parser.parse_args()

    torch.manual_seed(SEED)
    rng = random.Random(SEED)
    model, tokenizer = load(args.model)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.05, args.steps)
    for step in range(args.steps):
        conversations = [demonstration(rng) for _ in range(BATCH)]
        batch = tokenizer.apply_chat_template(conversations, padding=True, return_tensors="pt", return_dict=True)
        labels = torch.full_like(batch["input_ids"], -100)
        for row, messages in enumerate(conversations):
            for turn in (1, 3):  # Only the assistant's turns are learnt.
                start = len(tokenizer.apply_chat_template(messages[:turn], add_generation_prompt=True)["input_ids"])
                end = len(tokenizer.apply_chat_template(messages[: turn + 1])["input_ids"])
                labels[row, start:end] = batch["input_ids"][row, start:end]
        loss = model(**batch, labels=labels).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.3f}", flush=True)
    model.save_pretrained(args.out)
    tokenizer.save_pretrained(args.out)


if __name__ == "__main__":
    main()
