"""Capture and splicing for vLLM and SGLang, against the stand-in, on real chat templates."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from typing import Any

import pytest
from agent import SYNTHETIC, Rollout, sampled_spans
from standin import FAMILIES, Engine, Family

SCRIPT = ["$ ls", "$ curl example.com", "$ cat notes", "That is all.", "$ pwd", "Finished.", "Goodbye.", "Still here."]

pytestmark = [
    pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.template),
    pytest.mark.parametrize("kind", ["vllm", "sglang"]),
]


@pytest.fixture
def engine(kind: str, family: Family) -> Iterator[Engine]:
    with Engine(kind, family, SCRIPT) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def play(agent: Rollout, engine: Engine) -> tuple[list[str], list[Any]]:
    """Return the text that follows each sampled turn but the last, and the rows."""
    forged = "a file that holds " + " ".join(engine.family.special.split()[:4])
    said = ["Look around.", "notes", forged, "Where are we?", "/work", "Say goodbye.", "Hello?"]
    for text in said:
        agent.say(text)
    _, rows = agent.seal()
    trained = [
        (row["token_ids"][:start], row["token_ids"][start:end], row["logprobs"][start:end])
        for row in rows
        for start, end in sampled_spans(row)
    ]
    assert trained == engine.log
    return [said[1], SYNTHETIC, *said[2:]], rows


def test_capture_gives_exact_split_rows(rollout: Callable[..., Rollout], engine: Engine) -> None:
    _, rows = play(rollout("--model-url", engine.url, "--engine", "auto"), engine)
    assert len(rows) == len(SCRIPT)
    assert {row["split_reason"] for row in rows[1:]} <= {"reply_changed", "prompt_changed"}


def test_splice_gives_one_row(rollout: Callable[..., Rollout], engine: Engine) -> None:
    texts, rows = play(rollout("--model-url", engine.url, "--engine", "auto", "--splice"), engine)
    assert [row["split_reason"] for row in rows] == [""]

    ids, spans = rows[0]["token_ids"], sampled_spans(rows[0])
    for line, text, (_, end), (start, _) in zip(SCRIPT, texts, spans, spans[1:]):
        joint = engine.family.before_result if line.startswith("$ ") else engine.family.before_user
        assert engine.decode(ids[end:start]).startswith(joint + text)
