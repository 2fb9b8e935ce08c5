"""The flat tables open in DuckDB and pandas, and the manual's queries give what the traces say."""

import json
import re
from collections import Counter, defaultdict
from pathlib import Path

import duckdb
import pandas
import pytest

MANUAL = (Path(__file__).parents[2] / "docs" / "exports.md").read_text()
CHEATING, BLOCKED, SAME_REWARD = re.findall(r"```sql\n(.*?)```", MANUAL, re.DOTALL)


@pytest.fixture
def traces(export, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    export("tables", "--format", "tables")
    return [json.loads(line) for line in export("trace.jsonl").read_bytes().splitlines()]


def test_each_table_has_every_record_and_the_documented_columns(traces):
    counts = {"rollouts": len(traces), "scores": sum(len(t["scores"]) + len(t["metrics"]) for t in traces)}
    for table, member in [("turns", "model_calls"), ("tool_calls", "tool_calls"), ("receipts", "receipts")]:
        counts[table] = sum(len(t[member]) for t in traces)
    for table, count in counts.items():
        frame = pandas.read_parquet(f"tables/{table}.parquet")
        assert len(frame) == count > 0
        documented = next(line for line in MANUAL.splitlines() if line.startswith(f"| `{table}` | "))
        assert [column for column in frame.columns[1:] if f"`{column}`" not in documented] == []
    rollouts = pandas.read_parquet("tables/rollouts.parquet")
    assert rollouts.reward.isna().sum() == sum(t["reward"] is None for t in traces) > 0
    assert abs(rollouts.started[0] - pandas.Timestamp(traces[0]["started"])).total_seconds() < 1e-3
    results = pandas.read_parquet("tables/tool_calls.parquet").result
    assert results.str.contains("***", regex=False).any()
    assert not results.str.contains("hunter2").any()


def test_the_queries_of_the_manual(traces):
    assert duckdb.sql(CHEATING).fetchall() == [(None, 14, pytest.approx(3 / 14))]

    answered = Counter(r["interceptor"] for t in traces for r in t["receipts"] if r["decision"] == "answer")
    assert duckdb.sql(BLOCKED).fetchall() == [("no_network", "curl", answered["no_network"])]

    rewards = defaultdict(list)
    for t in traces:
        if t["reward"] is not None:
            rewards[t.get("task_id", "")].append(t["reward"])
    same = sorted((task, each[0]) for task, each in rewards.items() if len(each) > 1 and len(set(each)) == 1)
    assert duckdb.sql(SAME_REWARD).fetchall() == same != []
