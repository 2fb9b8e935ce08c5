"""The shapes alone. tests/training and tests/trainers give them to the trainers' own code."""

import enum
from dataclasses import dataclass, field, replace

import pytest
from interpose import Row, trainers

ROW = Row(
    "r",
    "truncated",
    token_ids=[1, 2, 3, 4, 5],
    loss_mask=[0, 0, 1, 0, 1],
    logprobs=[0, 0, -0.5, 0, -0.25],
    reward=1,
    model_versions=["9", "10"],
)


def test_trl_gets_one_sequence_for_each_rollout():
    short, subagent = replace(ROW, loss_mask=[0, 0, 0, 0, 1]), replace(ROW, branch="subagent", loss_mask=[0] + [1] * 4)
    with pytest.warns(match="only the largest"):
        batch = trainers.trl([[short, subagent, ROW], [replace(ROW, reward=None)], []], pad_token_id=0)
    assert batch == {
        "prompt_ids": [[1, 2], [1, 2], [0]],
        "completion_ids": [[3, 4, 5], [3, 4, 5], [0]],
        "logprobs": [[-0.5, 0, -0.25], [-0.5, 0, -0.25], [0]],
        "env_mask": [[1, 0, 1], [0, 0, 0], [0]],
        "reward": [1, None, None],
        "rollout_id": ["r", "r", None],
        "rows_left_out": [2, 0, 0],
    }
    with pytest.raises(ValueError, match="rollout 1 has no rows"):
        trainers.trl([[ROW], []])


def test_verl_gets_versions_as_steps_only_if_they_are_numbers():
    out = trainers.verl(ROW)
    assert (out["prompt_ids"], out["response_ids"], out["response_mask"]) == ([1, 2], [3, 4, 5], [1, 0, 1])
    assert (out["extra_fields"]["min_global_steps"], out["extra_fields"]["max_global_steps"]) == (9, 10)
    spans = [{"start": 2, "end": 3, "version": "9"}, {"start": 4, "end": 5, "version": "12"}]
    assert trainers.verl(replace(ROW, version_spans=spans))["extra_fields"]["max_global_steps"] == 12
    with pytest.warns(match="set_version") as warned:
        for _ in range(2):
            assert trainers.verl(replace(ROW, model_versions=["9", "best"]))["extra_fields"]["min_global_steps"] == 0
    assert len(warned) == 1


def test_a_row_with_pictures_does_not_reach_trl_in_silence():
    with pytest.warns(match="pictures"):
        trainers.trl([[replace(ROW, images=["data:image/png;base64,AA=="])]])


def test_slime_fields_fit_a_sample():
    @dataclass
    class Sample:
        Status = enum.Enum("Status", {name: name for name in ("completed", "truncated", "aborted", "failed")})
        index: int = 4
        rollout_id: object = None
        metadata: dict = field(default_factory=lambda: {"kept": 1})

    out = trainers.slime(ROW, Sample())
    assert (out["tokens"], out["response_length"], out["loss_mask"]) == ([1, 2, 3, 4, 5], 3, [1, 0, 1])
    assert (out["status"], out["rollout_id"], out["metadata"]["kept"]) == (Sample.Status.truncated, 4, 1)
    kept = trainers.slime(replace(ROW, kept_sets=[[], [], [3, 7], [], [5]]))
    assert (kept["rollout_top_p_token_ids"], kept["rollout_top_p_token_offsets"]) == ([3, 7, 5], [0, 2, 2, 3])
    with pytest.warns(match="custom-reward-post-process-path"):
        failed = trainers.slime(replace(ROW, status="failed", reward=None))
    assert (failed["status"], failed["remove_sample"], failed["reward"]) == ("failed", True, 0)
