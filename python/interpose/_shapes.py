"""A row, whose response starts `at` some place, as the fields of verl and of slime."""

from __future__ import annotations

from itertools import accumulate, chain
from typing import Any

from . import _rows
from .records import Row


def verl(row: Row, at: int) -> dict[str, Any]:
    steps = _rows.steps(row)
    if not steps:
        _rows.warn_once("verl needs a step for each row, and is given 0: call server.set_version(step) at each step")
        steps = [0]
    fields = {
        "prompt_ids": row.token_ids[:at],
        "response_ids": row.token_ids[at:],
        "response_mask": row.loss_mask[at:],
        "response_logprobs": row.logprobs[at:],
        "reward_score": row.reward,
        "num_turns": 2 * len(row.model_versions),  # verl counts what leads up to each reply as a turn too
        "metrics": {},
        "extra_fields": {
            "rollout_id": row.rollout_id,
            "status": row.status,
            "reward_extra_info": {},
            "min_global_steps": min(steps),
            "max_global_steps": max(steps),
        },
    }
    if row.routed_experts:
        fields["routed_experts"] = _rows.experts(row)
    if pictures := _rows.pictures(row):
        fields["multi_modal_data"] = {"images": pictures}
    return fields


def slime(row: Row, at: int, sample: Any) -> dict[str, Any]:
    status = {"completed": "completed", "terminated": "completed", "truncated": "truncated", "timeout": "truncated"}
    fields: dict[str, Any] = {
        "tokens": row.token_ids,
        "response_length": len(row.token_ids) - at,
        "loss_mask": row.loss_mask[at:],
        "rollout_log_probs": row.logprobs[at:],
        "reward": row.reward or 0.0,
        "remove_sample": row.reward is None,
        "weight_versions": _rows.versions(row),
        "status": status.get(row.status, "failed" if row.status == "failed" else "aborted"),
        "metadata": {**getattr(sample, "metadata", {}), "interpose_id": row.rollout_id},
    }
    if row.routed_experts:
        fields["rollout_routed_experts"] = _rows.experts(row)
    if kept := getattr(row, "kept_sets", [])[at:]:
        fields["rollout_top_p_token_ids"] = list(chain.from_iterable(kept))
        fields["rollout_top_p_token_offsets"] = list(accumulate(map(len, kept), initial=0))
    if pictures := _rows.pictures(row):
        _rows.warn_once("a row has pictures: make `multimodal_train_inputs` of its `multimodal_inputs`, for slime")
        fields["multimodal_inputs"] = {"images": pictures}
    if sample is not None:
        fields["status"] = sample.Status(fields["status"])
        if getattr(sample, "rollout_id", "absent in older releases") is None:
            fields["rollout_id"] = sample.index
    return fields
