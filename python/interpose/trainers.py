"""Training rows in the shapes that TRL, verl and slime take. None of those is imported.

These are for a loop of your own. `interpose.integrations` does all the work for each trainer.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from . import _rows, _shapes
from .records import Row

__all__ = ["slime", "trl", "verl"]


def trl(rollouts: Iterable[Sequence[Row]], *, pad_token_id: int | None = None) -> dict[str, list[Any]]:
    """Return what a GRPOTrainer's `rollout_func` returns, given each rollout's rows in the order of its prompts.

    TRL takes exactly one sequence for each rollout. Of several rows, that is the one with the most trained tokens,
    the main branch first; `rows_left_out` counts the others. A rollout without rows is an error, unless `pad_token_id`
    is given: then it is one masked token with no reward. The reward functions get `reward` and `rollout_id`.
    """
    names = ("prompt_ids", "completion_ids", "logprobs", "env_mask", "reward", "rollout_id", "rows_left_out")
    batch: dict[str, list[Any]] = {name: [] for name in names}
    for place, rows in enumerate(rollouts):
        values: tuple[Any, ...]
        if rows:
            row = _rows.largest(rows)
            if getattr(row, "images", None):
                _rows.warn_once("a row has pictures, and TRL trains on those of the dataset's `images` column only")
            if getattr(row, "kept_sets", None):
                _rows.warn_once("TRL takes no kept sets from a rollout_func: sample without top_p and top_k")
            at = _rows.response_start(row)
            # Without a reward TRL still computes an advantage, so such a rollout must have nothing to apply it to.
            mask = row.loss_mask[at:] if row.reward is not None else [0] * (len(row.token_ids) - at)
            ids = row.token_ids
            values = (ids[:at], ids[at:], row.logprobs[at:], mask, row.reward, row.rollout_id, len(rows) - 1)
        elif pad_token_id is not None:
            values = ([pad_token_id], [pad_token_id], [0.0], [0], None, None, 0)
        else:
            raise ValueError(f"rollout {place} has no rows: run it again, or pass pad_token_id to mask it out")
        for name, value in zip(names, values):
            batch[name].append(value)
    return batch


def verl(row: Row) -> dict[str, Any]:
    """Return the arguments of verl's `AgentLoopOutput`. Model versions that are numbers become its global steps.

    verl scores a row without a reward itself. That of a rollout which failed or was interrupted is masked.
    """
    fields = _shapes.verl(row, _rows.response_start(row))
    if row.reward is None and row.status in ("failed", "interrupted"):
        fields["response_mask"] = [0] * len(fields["response_mask"])
    elif row.reward is None:
        _rows.warn_once("verl will score a row that has no reward itself: leave the row out if your scorer failed")
    if getattr(row, "kept_sets", None):
        _rows.warn_once("verl takes no kept sets, so its logprobs are not those of top_p or top_k")
    return fields


def slime(row: Row, sample: Any = None) -> dict[str, Any]:
    """Return fields of slime's `Sample`, for `dataclasses.replace(sample, **fields)`.

    With the sample that slime passed in, `status` is of its own enum, its metadata is kept, and the rows of one
    rollout share a `rollout_id`. Without it, `status` is that enum's value. A row without a reward is marked removed,
    with a reward of 0, since slime needs a number.

    slime's own advantages are wrong for removed rows, and for several rows of a rollout. Start it with
    `--custom-reward-post-process-path interpose.integrations.slime.advantages`.
    """
    if row.rows > 1 or row.reward is None:
        _rows.warn_once(
            "slime's advantages are wrong for a rollout with several rows or no reward, unless it is started with "
            "--custom-reward-post-process-path interpose.integrations.slime.advantages"
        )
    return _shapes.slime(row, _rows.response_start(row), sample)
