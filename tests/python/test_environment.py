import pytest
from interpose import Server, ServerError, reward, user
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
