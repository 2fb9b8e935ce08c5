"""Each export is read by the program that it is meant for."""

import json
import os
import statistics
import subprocess
from pathlib import Path

import datasets
import jsonschema
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from verifiers.v1.trace import WireTrace
from verifiers.v1.utils.trace_store import read_episodes

ROOT = Path(__file__).parent.parent.parent
BRANCH_FLAGS = pytest.mark.parametrize("flags", [[], ["--all-branches"]], ids=["default", "all branches"])


def read(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def load(path, kind="json", **options):
    return datasets.load_dataset(kind, data_files=str(path), split="train", cache_dir=path.parent / "cache", **options)


@pytest.fixture
def traces(export):
    return {trace["id"]: trace for trace in read(export("trace.jsonl"))}


def test_traces_fit_the_schema(traces):
    schema = json.loads((ROOT / "docs" / "trace.schema.json").read_text())
    jsonschema.Draft202012Validator.check_schema(schema)
    assert len(traces) == 14
    for trace in traces.values():
        jsonschema.validate(trace, schema)
    decisions = {receipt["decision"] for trace in traces.values() for receipt in trace["receipts"]}
    assert decisions >= {"answer", "rewrite", "replace", "terminate"}


def test_rows_are_what_the_engine_sampled(export, engine, traces):
    rows = read(export("rows.jsonl", "--format", "samples"))
    turns = 0
    for row in rows:
        mask = [0, *row["loss_mask"], 0]
        edges = [i for i in range(len(mask) - 1) if mask[i] != mask[i + 1]]
        for start, end in zip(edges[::2], edges[1::2]):
            assert (tuple(row["token_ids"][:end]), tuple(row["logprobs"][start:end])) in engine.sampled
            turns += 1
    assert turns == sum(trace["turns"] for trace in traces.values() if "run" in trace)
    assert {row["rows"] for row in rows} == {1, 3}


def test_pyarrow_and_datasets_read_the_same_rows(export):
    flags = ["--format", "samples", "--advantages"]
    lines, table = export("rows.jsonl", *flags), export("rows.parquet", *flags)
    rows = read(lines)
    # Where the names of scores differ, datasets writes each line anew, with ten decimals.
    rounded = [json.loads(json.dumps(row), parse_float=lambda text: round(float(text), 10)) for row in rows]
    assert load(lines).to_list() == rounded
    for row in rows:
        scores = [{"name": name, "value": value} for name, value in sorted(row["scores"].items())]
        row.update(routed_experts=None, scores=scores)
        for name in ("turn_advantages", "version_spans", "kept_sets", "images"):  # A line leaves out what is empty.
            row.setdefault(name, [])
    assert pq.read_table(table).to_pylist() == rows
    assert load(table, "parquet").to_list() == rows
    schema = pq.read_schema(table)
    types = [schema.field(name).type.value_type for name in ("token_ids", "loss_mask", "logprobs")]
    assert types == [pa.int32(), pa.int8(), pa.float64()]
    assert pq.read_table(export("none.parquet", *flags, "--min-reward", "9")).num_rows == 0


def test_advantages_are_per_rollout(export):
    rows = read(export("rows.jsonl", "--format", "samples", "--advantages", "--task", "0"))
    rewards = list({row["rollout_id"]: row["reward"] for row in rows}.values())
    assert sorted(rewards) == [0, 1, 1] and len(rows) == 5
    for row in rows:
        expected = (row["reward"] - statistics.mean(rewards)) / statistics.stdev(rewards)
        assert row["advantage"] == pytest.approx(expected, abs=1e-5)


def without_nulls(value):
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


@BRANCH_FLAGS
def test_datasets_reads_messages(export, flags):
    path = export("sft.jsonl", "--format", "messages", *flags)
    chats = read(path)
    assert without_nulls(load(path).to_list()) == without_nulls(chats)
    assert all(chat["messages"][-1]["role"] == "assistant" for chat in chats)
    assert ("Something rude." in path.read_text()) == bool(flags)
    best = read(export("best.jsonl", "--format", "messages", "--min-reward", "1"))
    assert [chat["messages"][-3]["tool_calls"][0]["function"]["arguments"] for chat in best] == [
        {"command": "touch done"}
    ] * 2


VALIDATE = """
import sys
from harbor.utils.trajectory_validator import TrajectoryValidator
for path in sys.argv[1:]:
    validator = TrajectoryValidator()
    print(validator.validate(path), *validator.get_errors())
"""


def test_harbor_validates_trajectories(export, tmp_path):
    trajectories = read(export("a.jsonl", "--format", "atif")) + read(
        export("b.jsonl", "--format", "atif", "--all-branches")
    )
    assert any("subagent_trajectories" in trajectory for trajectory in trajectories)
    files = [tmp_path / f"{i}.json" for i in range(len(trajectories) + 1)]
    for file, trajectory in zip(files, [*trajectories, {**trajectories[0], "reward": 1}]):
        file.write_text(json.dumps(trajectory))
    python = Path(os.environ["INTERPOSE_TOOLS"]) / "harbor" / "bin" / "python"
    verdicts = subprocess.check_output([python, "-c", VALIDATE, *files], text=True, timeout=300).splitlines()
    assert verdicts[:-1] == ["True"] * 26
    assert verdicts[-1].startswith("False"), "the validator must be able to refuse"


@BRANCH_FLAGS
def test_verifiers_rebuilds_the_rows(export, traces, flags):
    rows = read(export("rows.jsonl", "--format", "samples", *flags))
    episodes = read_episodes(export("traces.jsonl", "--format", "verifiers", *flags).parent, WireTrace)
    assert [episode.id for episode in episodes] == list(traces)
    for episode in episodes:
        (theirs,), ours = episode.traces, traces[episode.id]
        assert theirs.reward == (ours["reward"] or 0)
        assert theirs.ok == (ours["status"] != "failed")
        kept = [node for node in ours["nodes"] if flags or node["branch"] != "side"]
        assert theirs.num_turns == sum(node["sampled"] for node in kept)
        if ours["reward"] in (0.5, 1):
            assert theirs.messages[-1].content == "Done."
            assert "bash" in [tool.name for tool in theirs.branches[-1].tools]
        if ours["turns"] and flags:
            assert theirs.usage.input_tokens == ours["usage"]["prompt_tokens"]
        assert sorted((b.token_ids, b.sampled_mask, b.logprobs) for b in theirs.branches if b.token_ids) == sorted(
            (row["token_ids"], row["loss_mask"], row["logprobs"]) for row in rows if row["rollout_id"] == episode.id
        )
