"""own_engine.py MODEL: rollouts from a function of tokens to tokens. Here transformers samples them."""

from __future__ import annotations

import sys

import torch
from interpose import Engine, Generation, Prompt, Server
from transformers import AutoModelForCausalLM, AutoTokenizer

model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
SAMPLING = {"do_sample": True, "top_k": 0, "output_scores": True, "return_dict_in_generate": True}


def generate(prompt: Prompt) -> Generation:
    made = model.generate(torch.tensor([prompt.token_ids]), max_new_tokens=prompt.max_tokens, **SAMPLING)
    ids = made.sequences[0, len(prompt.token_ids) :].tolist()
    logprobs = [scores[0].log_softmax(-1)[token].item() for scores, token in zip(made.scores, ids)]
    return Generation(ids, logprobs, "stop" if ids[-1] == tokenizer.eos_token_id else "length")


with Engine(generate, tokenizer) as engine, Server.start(model_url=engine.url, engine="vllm", splice=True) as server:
    for episode in server.run(["Say hi."], harness="chat", sampling={"max_tokens": 8}):
        print(sum(episode.rows[0].loss_mask), "tokens to train on")
