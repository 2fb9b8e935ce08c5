import json
import os
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import ray
from interpose import Ask, Note, ServerError, group_reward, on_request, on_tool_call, reward, tool, user
from interpose.ray import Cluster, _rescored
from interpose.records import Episode, Row, Summary
from local import add_node, local_ray
from stand_in import Engine, until

TASKS = [{"prompt": f"task {i}", "check": f"test {i} = 1"} for i in range(3)]


@pytest.fixture(scope="module")
def machines(tmp_path_factory):
    os.chdir(tmp_path_factory.mktemp("nodes"))  # where the workers then start
    with local_ray(nodes=2) as machines:
        yield machines


@pytest.fixture
def engine():
    with Engine() as engine:
        yield engine


@pytest.fixture
def settings(machines, engine, tmp_path):
    return {"model_url": engine.url, "model": "m", "engine": "vllm", "sandbox": "none", "db_dir": str(tmp_path)}


def interpose(*args):
    return subprocess.check_output([os.environ["INTERPOSE_BIN"], *args])


def traces(db):
    return [json.loads(line) for line in interpose("export", "--db", db, "--format", "trace").splitlines()]


def test_pause_and_version_reach_every_node_and_outlast_a_restart(settings):
    @on_request
    def hint(request):
        return Note("from the driver's function")

    with Cluster(concurrency=2, interceptors=[hint], **settings) as cluster, ThreadPoolExecutor() as pool:
        cluster.set_version(1)
        cluster.pause()
        running = pool.submit(list, cluster.run(TASKS, n=2, traces=True))
        try:
            until(lambda: running.done() or cluster.pause().waiting == 4)
            actor = next(iter(cluster._actors.values()))
            kill = actor.__ray_call__.options(concurrency_group="control")
            ray.wait([kill.remote(lambda node: node._server._embedded.process.kill())])
            # The new server has found the old one's rollouts, and is paused too.
            until(lambda: any(t["status"] == "interrupted" for db in cluster.stores.values() for t in traces(db)))
            until(lambda: running.done() or cluster.pause().waiting == 4)
        finally:
            cluster.resume(version=2)
        episodes = running.result()

        assert Counter((e.index, e.reward) for e in episodes) == {(0, 0): 2, (1, 1): 2, (2, 0): 2}
        assert len({(e.index, e.group) for e in episodes}) == len({e.group for e in episodes}) == 3
        assert {version for e in episodes for version in e.rows[0].model_versions} == {"2"}
        assert all(e.trace.messages()[-2]["content"] == "from the driver's function" for e in episodes)
        assert all(any(t["status"] == "completed" for t in traces(db)) for db in cluster.stores.values())

        with pytest.raises(ServerError, match=r"^tasks\[1\].*prompt"):
            list(cluster.run(["fine", {"promt": "typo"}]))
        for _ in cluster.run([{"prompt": "never starts", "setup": "sleep 600"}, "quick"]):
            break
        until(lambda: all(t["sealed"] for db in cluster.stores.values() for t in traces(db)))
    with pytest.raises(ServerError, match="closed"):
        next(cluster.run(TASKS))


def test_task_file_is_hidden_and_a_run_is_stopped_resumed_and_forked(settings, tmp_path):
    repo, mended = tmp_path / "repo", tmp_path / "mended"
    repo.mkdir()
    tasks = repo / "tasks.jsonl"
    setups = ["true", *[f"test -e {mended}"] * 4]
    tasks.write_text("\n".join(json.dumps({"q": "a", "setup": s, "check": "test ! -e tasks.jsonl"}) for s in setups))
    options = {"n": 2, "prompt_field": "q", "sampling": {"temperature": 0.25, "seed": 7}}
    with Cluster(concurrency=1, workspace=repo, **settings) as cluster:
        first = []
        with pytest.raises(ServerError, match="in a row failed in the same way: sandbox"):
            first.extend(cluster.run(tasks, name="eval", stop_after=2, **options))
        mended.touch()
        episodes = list(cluster.run(tasks, resume="eval", **options))
        assert Counter((e.index, e.reward) for e in episodes) == {(i, 1): 2 for i in range(5)}
        assert len({(e.index, e.group) for e in episodes}) == len({e.group for e in episodes}) == 5
        stored = {t["id"]: t for db in cluster.stores.values() for t in traces(db)}
        assert len({stored[e.id]["model_calls"][0]["sampling"]["seed"] for e in episodes}) == 10
        assert {e.id for e in first if e.reward} <= {e.id for e in episodes}
        assert {e.id for e in cluster.run(tasks, resume="eval", **options)} == {e.id for e in episodes}
        with pytest.raises(ServerError, match="no node has run"):
            next(cluster.run(tasks, resume="other", **options))

        forks = list(cluster.fork(episodes[0].id, turn=0, n=2, traces=True))
        assert [(f.reward, f.trace.model_calls[0].sampling["temperature"]) for f in forks] == [(1, 0.25)] * 2
        assert [(e.reward, e.turns) for e in cluster.replay(forks[0].id)] == [(1, 0)]

        forks = list(cluster.fork(episodes[1].id, turn="all", n=2))
        assert Counter(f.forked_from["turn"] for f in forks) == Counter(f.index for f in forks) == {0: 2, 1: 2}
        assert [(v.forks, v.change) for v in cluster.credit(episodes[1].id).values] == [(2, None), (2, 0)]


def test_named_models_and_stragglers(settings, tmp_path):
    script = tmp_path / "script.toml"
    script.write_text(f'[[conversation]]\nsteps = [{{shell = ["touch half {tmp_path}/begun; sleep 600"]}}]')
    with Cluster(models={"slow": {"script": script}}, **settings) as cluster, ThreadPoolExecutor() as pool:
        with pytest.raises(ServerError, match="no model"):
            cluster.pause(model="slo")
        cluster.pause()
        cluster.set_version(4, model="slow")
        run = pool.submit(list, cluster.run([{"prompt": "a", "check": "test -e half"}], model="slow", name="r"))
        until((tmp_path / "begun").exists)
        (straggler,) = cluster.summaries(run="r", status="open")
        cluster.end(straggler.id)
        assert [(e.status, e.reward, e.model_version) for e in run.result()] == [("truncated", 1, "4")]


def test_rows_are_shaped_and_chosen_once_for_all_nodes(settings, tmp_path):
    rows = [{"q": [{"type": "video"}]}, {"q": "a"}, {"q": "b"}, {"q": "c"}, {"q": "d"}]
    file = tmp_path / "rows.jsonl"
    file.write_text("\n".join(map(json.dumps, rows)))
    options = {"harness": "chat", "prompt_field": "q", "check": "true", "skip": "2", "limit": 2}
    with Cluster(**settings) as cluster:
        for tasks in (rows, file):
            with pytest.warns(UserWarning, match="skipped: .*video"):
                episodes = list(cluster.run(tasks, skip_unsupported=True, **options))
            assert sorted((e.index, e.task["prompt"], e.reward) for e in episodes) == [(2, "b", 1), (3, "c", 1)]
    assert sorted(e.task_id for e in episodes) == ["3", "4"]


def test_bad_setting_is_raised_on_the_driver(settings):
    with pytest.raises(ServerError, match="unknown flag: --max-turn"):
        Cluster(max_turn=3, **settings)


def test_example(machines, engine):
    example = Path(__file__).parents[2] / "examples/client/on_ray.py"
    env = {**os.environ, "RAY_ADDRESS": machines.address}
    assert subprocess.check_output([sys.executable, example, engine.url], env=env).count(b"0 completed 0 1\n") == 4


def test_each_task_has_exactly_n_results_although_a_node_is_killed(machines, engine, settings, tmp_path):
    merged = str(tmp_path / "all.db")
    merge = partial(interpose, "merge", "--recover", "--db", merged)
    with Cluster(concurrency=2, **settings) as cluster, ThreadPoolExecutor() as pool:
        engine.open.clear()
        running = pool.submit(list, cluster.run(TASKS, n=4))
        try:
            for _ in range(4):  # Both nodes are now in the middle of two rollouts.
                assert engine.arrived.acquire(timeout=120)
            machines.remove_node(next(iter(machines.worker_nodes)), allow_graceful=False)
            (lost,) = until(lambda: cluster.pause(wait=False) and cluster._lost)
            # Its server may outlive it by a moment, and must not finish anything.
            store = cluster.stores[lost]
            until(lambda: merge(store) and all(t["sealed"] for t in traces(store)))
        finally:
            engine.open.set()
            cluster.resume()
        episodes = running.result()
    assert Counter((e.index, e.status) for e in episodes) == {(i, "completed"): 4 for i in range(3)}

    for _ in range(2):
        merge(*cluster.stores.values())
    assert sorted(t["id"] for t in traces(merged) if t["status"] == "completed") == sorted(e.id for e in episodes)


def test_rollout_whose_check_is_cut_short_by_a_stop_is_run_again(settings, tmp_path):
    began, answered = tmp_path / "began", tmp_path / "answered"
    task = {"prompt": "a", "check": f"test -e {began} || {{ touch {began}; sleep 600; }}"}

    def on_end(end):
        if end.rollout.task == "slow to seal":  # which keeps the stopping server up
            until(answered.exists)

    def stop(node):
        if node._runs:
            node._server.rollout("slow to seal")
            node._server._embedded.process.terminate()
            until(lambda: not node._runs)
            answered.touch()

    with Cluster(interceptors=[on_end], **settings) as cluster, ThreadPoolExecutor() as pool:
        running = pool.submit(list, cluster.run([task]))
        until(began.exists)
        for actor in cluster._actors.values():
            actor.__ray_call__.remote(stop)
        assert [episode.reward for episode in running.result()] == [1]


def test_node_that_joins_takes_work(machines, settings):
    with Cluster(concurrency=1, **settings) as cluster, ThreadPoolExecutor() as pool:
        nodes = len(cluster.stores)
        cluster.pause()
        running = pool.submit(list, cluster.run(["a"], n=nodes + 1))
        try:
            add_node(machines)
            until(lambda: running.done() or cluster.pause().waiting == nodes + 1)
        finally:
            cluster.resume(version=5)
        assert [e.model_version for e in running.result()] == ["5"] * (nodes + 1)


def test_a_person_answers_for_calls_on_every_node(machines, tmp_path):
    script = tmp_path / "script.toml"
    script.write_text('[[conversation]]\nsteps = [{ shell = ["touch made"] }, { say = "Done." }]')

    @on_tool_call
    def careful(call):
        return Ask("Sure?")

    settings = {"model_script": str(script), "approvals": "api", "sandbox": "none", "db_dir": str(tmp_path)}
    with Cluster(concurrency=1, interceptors=[careful], **settings) as cluster, ThreadPoolExecutor() as pool:
        running = pool.submit(list, cluster.run([{"prompt": "go", "check": "test -e made"}], n=2))
        until(lambda: running.done() or len(cluster.approvals()) == 2)
        yes, no = cluster.approvals()
        cluster.answer(yes.id, allow=True)
        cluster.answer(no.id, allow=False)
        assert {e.id: e.reward for e in running.result()} == {yes.rollout_id: 1, no.rollout_id: 0}
        with pytest.raises(ServerError, match="no question"):
            cluster.answer(no.id, allow=True)


def test_a_profile_file_reaches_the_nodes(settings, tmp_path):
    profile = tmp_path / "agent.toml"
    profile.write_text("command = 'exit 7'")
    with Cluster(**settings) as cluster:
        (episode,) = cluster.run(["go"], harness=profile)
    assert f"{profile}: exit code 7" in episode.reason


def test_an_environment_and_its_group_reward_span_the_nodes(settings):
    @tool
    def refund(order: int):
        """Pay back."""

    @user
    def customer(rollout):
        rollout.state["turns"] = rollout.state.get("turns", 0) + 1
        return "and?" if rollout.state["turns"] < 2 else None

    @reward(weight=10)
    def turns(rollout):
        return rollout.state["turns"]

    @reward(agent="critic")
    def verdict():
        return 5

    @group_reward
    def rank(traces, task):
        if task["prompt"] == "broken":
            raise ValueError("no ranking")
        return [sorted(other["id"] for other in traces).index(trace["id"]) for trace in traces]

    with Cluster(concurrency=1, environment=[refund, customer, turns, verdict, rank], **settings) as cluster:
        episodes = list(cluster.run(["fine", "broken"], n=3, harness="chat", name="night", traces=True))
        assert all(traces(db) for db in cluster.stores.values())
        stored = {t["id"]: t["reward"] for db in cluster.stores.values() for t in traces(db)}
        resumed = list(cluster.run(["fine"], n=4, resume="night"))
    assert Counter((e.index, e.reward) for e in episodes) == {(0, 20): 1, (0, 21): 1, (0, 22): 1, (1, None): 3}
    assert all(e.reward == e.rows[0].reward == e.trace.reward == stored[e.id] for e in episodes)
    assert all(e.agent_rewards == e.trace.agent_rewards == {"critic": 5} for e in episodes if e.index == 0)
    assert all("no ranking" in e.score_errors["rank"] for e in episodes if e.index == 1)
    assert episodes[0].trace.model_calls[0].tools[0]["function"]["name"] == "refund"
    assert sorted(e.reward for e in resumed) == [20, 21, 22, 23]


def test_a_group_reward_leaves_an_agents_rows_their_own_reward():
    rows = [Row("r", "completed", [], [], [], agent=agent) for agent in ("solver", "critic")]
    scored = _rescored(Episode("r", "completed", rows=rows), Summary("r", "completed", 1, agent_rewards={"critic": 5}))
    assert [row.reward for row in scored.rows] == [1, 5]
