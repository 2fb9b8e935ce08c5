"""The model and its chat format. A call is written `<bash>COMMAND</bash>`, which keeps rollouts short on a CPU."""

from __future__ import annotations

from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

TRAINED_LAYERS = 10  # the top ones, of SmolLM2-135M's 30

CHAT_TEMPLATE = (
    "{% for m in messages if m.role != 'system' %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<bash>{{ call.function.arguments.command }}</bash>{% endfor %}<|im_end|>"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
RESPONSE_TEMPLATE = {
    "defaults": {"role": "assistant"},
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "tool_calls": {
            "open": "<bash>",
            "close": "</bash>",
            "repeats": True,
            "content": "text",
            "transform": {"type": "function", "function": {"name": "bash", "arguments": {"command": "{content}"}}},
        },
        "content": {"close": "<|im_end|>", "content": "text"},
    },
}


def load(name: str) -> tuple[Any, Any]:
    """Return the model, with only its top layers to train, and its tokenizer."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.chat_template, tokenizer.response_template = CHAT_TEMPLATE, RESPONSE_TEMPLATE
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model.requires_grad_(False)
    model.model.layers[-TRAINED_LAYERS:].requires_grad_(True)
    return model, tokenizer
