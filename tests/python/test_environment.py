import json
import subprocess
import threading

import pytest
from interpose import Server, ServerError, group_reward, reward, user
from interpose._embedded import binary
from test_client import ask


@user
def customer(reply, rollout):
    rollout.state["heard"] = [*rollout.state.get("heard", []), reply]
    if rollout.task.get("large"):
        rollout.state["large"] = bytes(1 << 20)
    return "and?" if len(rollout.state["heard"]) < 3 else None


@reward
def heard(rollout):
    return len(rollout.state["heard"])


@pytest.fixture
def server(settings):
    with Server.start(environment=[customer, heard], **settings) as server:
        yield server


def test_a_trainers_own_agent_meets_the_environment(server):
    with server.rollout() as rollout:
        ask(rollout, "hi")
        assert rollout.seal(reward=0.5).scores == {"reward": 0.5, "heard": 3}
    (row,) = rollout.rows()
    assert bytes(t for t, trained in zip(row.token_ids, row.loss_mask) if trained) == b"ok.ok.ok."
    assert (row.reward, bytes(row.token_ids).count(b"and?")) == (3.5, 2)


def test_a_fork_has_the_state_or_is_refused(server):
    small, large = sorted(server.run(["hi", {"prompt": "hi", "large": True}], harness="chat"), key=lambda e: e.index)
    (fork,) = server.fork(small.id, turn=2)
    assert (small.reward, large.reward, fork.reward, fork.turns) == (3, 3, 3, 1)
    with pytest.raises(ServerError, match=r"rollout\.state was not saved there: it is over 256 KiB"):
        server.fork(large.id, turn=2)


@group_reward
def longest(traces):
    return [trace["turns"] == max(other["turns"] for other in traces) for trace in traces]


def advantages():
    lines = subprocess.check_output([binary(), "export", "--format", "samples", "--advantages"]).splitlines()
    return sorted(round(json.loads(line)["advantage"], 2) for line in lines)


def test_a_trainers_own_group_waits_until_it_is_scored(settings):
    with Server.start(environment=[longest], allow_runs=False, **settings) as server:
        with server.rollout(group="g") as short, server.rollout(group="g") as long:
            ask(short, "a")
            ask(long, "a", ask(long, "a"), "b")
            with pytest.raises(ServerError, match="still open"):
                server.score_group([short.id, long.id])
            assert [each.seal(reward=1).reward for each in (short, long)] == [None, None]
        assert advantages() == []
        assert [each.reward for each in server.score_group([short.id, long.id])] == [1, 2]
        assert advantages() == [-0.71, 0.71]


def test_a_resume_scores_the_group_that_a_stop_left_waiting(settings):
    judging, go_on = threading.Event(), threading.Event()

    @group_reward
    def slow(traces):
        judging.set()
        go_on.wait()
        return range(len(traces))

    with Server.start(environment=[slow], **settings) as server:
        run = server.run(["hi"], n=2, harness="chat", name="night")
        judging.wait()
        run.cancel()
        stopped = list(run)
        go_on.set()
        resumed = list(server.run(["hi"], resume="night"))
    assert [each.reward for each in stopped] == [None, None]
    assert {each.id for each in resumed} == {each.id for each in stopped}
    assert sorted(each.rows[0].reward for each in resumed) == [0, 1]
