import asyncio
import json
import pickle
import socket
import subprocess
import sys
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import pytest
from interpose import Ask, AsyncServer, AsyncSession, Server, ServerError, Session, on_request, on_tool_call
from stand_in import until

STUCK = {"prompt": "never starts", "setup": "sleep 600"}
SCORED = [{"prompt": "a", "check": "false"}, {"prompt": "b", "check": "true"}]


def ask(rollout, *texts):
    messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]
    request = urllib.request.Request(
        rollout.env["OPENAI_BASE_URL"] + "/chat/completions",
        json.dumps({"model": "m", "messages": messages}).encode(),
        {"Authorization": f"Bearer {rollout.api_key}"},
    )
    with urllib.request.urlopen(request) as reply:
        return json.load(reply)["choices"][0]["message"]["content"]


def stored():
    """Return the statuses in the store, as the program reports them."""
    from interpose._embedded import binary

    lines = subprocess.check_output([binary(), "export", "--format", "trace"]).splitlines()
    return sorted(json.loads(line)["status"] for line in lines)


def test_rollout_gives_a_typed_trace_and_rows(server):
    server.set_version(3)
    with server.rollout({"id": "t"}, group="g", sampling={"temperature": 0.25}) as rollout:
        ask(rollout, "é", ask(rollout, "é"), "more")
        rollout.score("tests", True, weight=0.5)
    trace = rollout.trace()
    assert (trace.status, trace.reward, trace.task_id, trace.group, trace.turns) == ("completed", 0.5, "t", "g", 2)
    assert [m["content"] for m in trace.messages()] == ["é", "ok", "more", "ok"]
    assert [node.sampled for node in trace.nodes] == [False, True, False, True]
    assert trace.model_calls[0].sampling["temperature"] == 0.25
    (row,) = rollout.rows()
    assert bytes(t for t, trained in zip(row.token_ids, row.loss_mask) if trained) == b"ok.ok."
    assert (row.reward, row.model_versions, sum(row.logprobs)) == (0.5, ["3", "3"], -3)
    assert pickle.loads(pickle.dumps(trace)) == trace


@pytest.mark.parametrize(
    ("error", "ending"),
    [
        (ValueError("no luck"), ("failed", "harness", "ValueError: no luck")),
        (KeyboardInterrupt(), ("interrupted", "", "KeyboardInterrupt")),
    ],
)
def test_exception_seals_without_a_reward(server, error, ending):
    with pytest.raises(type(error)), server.rollout() as rollout:
        rollout.score("partial", 1)
        raise error
    trace = rollout.trace()
    assert (trace.status, trace.cause, trace.reason, trace.sealed, trace.reward) == (*ending, True, None)


def test_seal_inside_the_block_stands(server):
    with pytest.raises(RuntimeError), server.rollout() as rollout:
        assert rollout.seal(reward=2).reward == 2
        raise RuntimeError
    assert rollout.seal(reward=5).reward == 2


def test_functions_and_files_intercept_in_the_order_given(settings):
    Path("second.py").write_text(
        "from interpose import on_request\n"
        "@on_request\n"
        "def second(request):\n"
        "    return [m.replace(m.text + ' 2') for m in request.new]\n"
    )
    seen = []

    @on_request
    def first(request):
        return [m.replace(m.text + " 1") for m in request.new]

    def on_end(end):
        seen.append(end.rollout.task)

    interceptors = [first, Path("second.py"), on_end]
    with Server.start(interceptors=interceptors, **settings) as server:
        with server.rollout({"x": 1}) as rollout:
            ask(rollout, "0")
        assert rollout.trace().nodes[0].message["content"] == "0 1 2"
    assert seen == [{"x": 1}]


def test_settings_become_flags(settings):
    more = {"sampling": {"stop": ["a,b"], "user": "7"}, "failure_reward": {"harness": -1}, "sync": True}
    with Server.start(timeout=timedelta(hours=1), max_turns=None, db=Path("x.db"), **more, **settings) as server:
        with server.rollout() as rollout:
            ask(rollout, "hi")
            assert rollout.seal(status="failed").reward == -1
        assert more["sampling"].items() <= rollout.trace().model_calls[0].sampling.items()
    assert Path("x.db").exists()


def test_pause_waits_for_calls_in_flight_and_holds_new_ones(server, engine):
    engine.open.clear()
    with ThreadPoolExecutor() as pool, server.rollout() as early, server.rollout() as late:
        server.set_version("old")
        calls = [pool.submit(ask, early, "hi")]
        engine.arrived.acquire()
        assert server.pause(wait=False).in_flight == 1
        paused = pool.submit(server.pause)
        calls.append(pool.submit(ask, late, "hi"))
        until(lambda: server.model().waiting)
        engine.open.set()
        assert paused.result().in_flight == 0
        server.resume(version="new")
        assert [call.result() for call in calls] == ["ok", "ok"]
    assert [r.rows()[0].model_versions for r in (early, late)] == [["old"], ["new"]]


def test_run_yields_each_task_n_times_with_rows(server):
    Path("tasks.jsonl").write_text("\r\n\r\n".join(map(json.dumps, SCORED)), encoding="utf-16")
    episodes = list(server.run(Path("tasks.jsonl"), harness="bash", n=2, name="step-0", traces=True))
    assert sorted((e.index, e.reward) for e in episodes) == [(0, 0), (0, 0), (1, 1), (1, 1)]
    assert len({e.group for e in episodes}) == 2
    for episode in episodes:
        assert (episode.run, episode.rows[0].reward) == ("step-0", episode.reward)
        assert episode.trace.messages()[-1]["content"] == "ok"


def test_task_file_may_have_any_form_and_a_bad_one_is_refused_by_line(server):
    tasks = Path("tasks.json")
    tasks.write_text(json.dumps(SCORED, indent=1), encoding="utf-8-sig")
    assert sorted((e.task_id, e.reward) for e in server.run(tasks)) == [("1", 0), ("2", 1)]
    tasks.write_text('{"id": 1, "q": "a"}\n{"id": 1, "q": "b"}')
    assert sorted(e.task["prompt"] for e in server.run(tasks, prompt_field="q")) == ["a", "b"]
    for data, message in ((b'{"prompt": "a"}\n\n{', "tasks.json:3: not JSON"), (b"PAR1\xff", "unreadable Parquet")):
        tasks.write_bytes(data)
        with pytest.raises(ValueError, match=message):
            server.run(tasks)
    with pytest.raises(FileNotFoundError):
        server.run(Path("missing"))
    with pytest.raises(ServerError, match="a Harbor task needs /tests"):  # It was read, and there is no sandbox here.
        server.run(Path(__file__).parents[2] / "examples/tasks/harbor")


def test_rows_are_shaped_and_chosen_in_a_list_as_in_shards(server):
    rows = [{"q": "a"}, {"q": "b"}, {"q": "c", "tools": ["add"]}, {"q": "d"}]
    for shard in (0, 1):
        Path(f"rows-{shard}.jsonl").write_text("\n".join(map(json.dumps, rows[2 * shard : 2 * shard + 2])))
    options = {"harness": "chat", "prompt_template": "Say {q}.", "check": "true", "skip": "1", "limit": 2}
    for tasks in (rows, Path("rows-*.jsonl")):
        with pytest.warns(UserWarning, match="tools are not offered") as warned:
            episodes = sorted(server.run(tasks, **options), key=lambda e: e.index)
        assert [(e.index, e.task["prompt"], e.reward) for e in episodes] == [(1, "Say b.", 1), (2, "Say c.", 1)]
        assert len(warned) == 1
    assert [e.task_id for e in episodes] == ["2", "3"]


def test_task_file_is_kept_from_the_agent_and_from_its_forks(settings, monkeypatch):
    Path("repo").mkdir()
    check = "test -e shown && test ! -e tasks.jsonl && test ! -e key"
    for name in ("tasks.jsonl", "key", "shown"):
        Path("repo", name).write_text(json.dumps({"prompt": "a", "check": check}))
    with Server.start(workspace="repo", **settings) as server:
        monkeypatch.chdir("repo")
        client = Server.connect(server.url, server.admin_key)
        (parent,) = client.run(Path("tasks.jsonl"), hide=["key"])
        (fork,) = client.fork(parent.id, turn=0)
        (replay,) = client.replay(fork.id)
    assert [e.reward for e in (parent, fork, replay)] == [1, 1, 1]


def test_run_stops_after_a_streak_and_is_resumed(server):
    mended = Path("mended").absolute()
    tasks = [{"prompt": str(i), "setup": f"test -e {mended}"} for i in range(20)]
    (kept,) = server.run(["fine"], name="eval", timeout=timedelta(hours=1))
    with pytest.raises(ServerError, match="in a row failed in the same way"):
        list(server.run(tasks, name="eval", stop_after=3))
    mended.touch()
    episodes = list(server.run(["fine", *tasks[:2]], resume="eval"))
    assert sorted((e.index, e.status) for e in episodes) == [(i, "completed") for i in range(3)]
    assert (episodes[0].id, episodes[0].rows) == (kept.id, kept.rows)


def test_replay_says_what_differed_and_what_never_came(settings):
    slow = Path("slow").absolute()
    steps = f'[{{shell = ["head -c 9 /dev/urandom | base64; test ! -e {slow} || sleep 600"]}}, {{say = "Done."}}]'
    Path("script.toml").write_text(f"[[conversation]]\nsteps = {steps}")
    with Server.start(model_script="script.toml", sandbox="none") as server:
        (parent,) = server.run(["Go."])
        server.pause()
        (replay,) = server.replay(parent.id)
        assert (replay.status, replay.metrics["replay_differences"], replay.missing_results) == ("completed", 1, 0)
        slow.touch()
        server.resume()
        assert [(e.status, e.missing_results) for e in server.replay(parent.id, timeout=0.1)] == [("timeout", 1)]


def test_fork_for_an_agent_of_ones_own(server):
    with server.rollout({"id": "t"}) as parent:
        ask(parent, "a", ask(parent, "a"), "b")
    with server.rollout(fork=(parent.id, 1)) as fork:
        ask(fork, "a", ask(fork, "a"), "b")
    trace, (row,) = fork.trace(), fork.rows()
    assert (trace.forked_from, trace.task_id, trace.task) == ({"id": parent.id, "turn": 1}, "t", {"id": "t"})
    assert (row.token_ids, sum(row.loss_mask)) == (parent.rows()[0].token_ids, 3)


def test_forks_of_a_run_rebuild_the_workspace(settings):
    Path("script.toml").write_text('[[conversation]]\nsteps = [{shell = ["touch made"]}, {say = "Made."}]')
    with Server.start(model_script="script.toml", sandbox="none") as server:
        (parent,) = server.run([{"prompt": "Make it.", "check": "test -e made"}])
    with Server.start(**settings) as server:  # whose model calls no tool
        forks = list(server.fork(parent.id, turn=1, n=2, traces=True))
        assert [(f.reward, f.turns, f.trace.messages()[-1]["content"]) for f in forks] == [(1, 1, "ok")] * 2
        assert [f.reward for f in server.fork(parent.id, turn=0)] == [0]


def test_forks_at_every_turn_give_credit(settings):
    Path("script.toml").write_text('[[conversation]]\nsteps = [{shell = ["touch made"]}, {say = "Made."}]')
    with Server.start(model_script="script.toml", sandbox="none") as server:
        (parent,) = server.run([{"prompt": "Make it.", "check": "test -e made"}])
    with Server.start(**settings) as server:  # whose model calls no tool
        forks = list(server.fork(parent.id, turn="all", n=6))
        assert sorted({(f.index, f.reward) for f in forks}) == [(0, 0), (1, 1), (2, 1)]
        credit = server.credit(parent.id)
        assert (credit.deciding_turn, [v.change for v in credit.values]) == (1, [None, 1, 0])

        (talker,) = server.run(SCORED[1:])
        assert server.rows(talker.id, turn_advantages=True)[0].turn_advantages == [None]
        list(server.fork(talker.id, turn=range(2)))
        assert server.rows(talker.id, turn_advantages=True)[0].turn_advantages == [0]


def test_named_models_and_an_agents_score(settings, engine):
    models = {"big": {"url": engine.url, "engine": "vllm", "timeout": timedelta(minutes=1)}}
    with Server.start(models=models, **settings) as server:
        server.pause()
        assert not server.set_version(5, model="big").paused
        (episode,) = server.run(["a"], model="big")
        assert [(row.model, row.model_versions) for row in episode.rows] == [("big", ["5"])]
        with server.rollout(agent_models={"critic": "big"}, model="big") as rollout:
            ask(rollout, "a")
            rollout.score("fair", 2, agent="critic")
            assert server.end(rollout.id).status == "truncated"
        trace = rollout.trace()
        assert (trace.reward, trace.agent_rewards, trace.model_calls[0].named_model) == (None, {"critic": 2}, "big")


def test_leaving_the_loop_cancels_the_run(server):
    for episode in server.run([STUCK, "quick"]):
        assert episode.index == 1
        break
    until(lambda: "open" not in stored())


def test_run_outlasts_a_broken_connection(server):
    links = []

    def pump(source, sink):
        with suppress(OSError):
            while data := source.recv(65536):
                sink.sendall(data)

    def relay(listener):
        with suppress(OSError):
            while True:
                ends = listener.accept()[0], socket.create_connection(("127.0.0.1", int(server.url.split(":")[2])))
                links.append(ends[0])
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=pump, args=pair, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=relay, args=(listener,), daemon=True).start()
        remote = Server.connect(f"http://127.0.0.1:{listener.getsockname()[1]}", server.admin_key)
        gate = Path("gate").absolute()
        episodes = iter(remote.run(["quick", {"prompt": "b", "setup": f"until [ -e {gate} ]; do sleep 0.05; done"}]))
        first = next(episodes)
        for link in links[:]:
            link.shutdown(socket.SHUT_RDWR)
        gate.touch()
        assert [first.index, *(e.index for e in episodes)] == [0, 1]


def test_errors_say_what_is_wrong(server, settings):
    with pytest.raises(ServerError, match="admin key") as refused:
        Server.connect(server.url, "wrong")
    assert pickle.loads(pickle.dumps(refused.value)).status == 401
    with pytest.raises(ServerError, match=r"tasks\[1\].*prompt"):
        server.run(["fine", {"promt": "typo"}])
    with pytest.raises(TypeError, match="list"):
        server.run("one prompt")
    with pytest.raises(ServerError, match="unknown flag: --max-turn"):
        Server.start(max_turn=3)
    with Server.start(allow_runs=False, **settings) as closed, pytest.raises(ServerError, match="--allow-runs"):
        closed.run(["a"])
    with pytest.raises(ServerError, match="no answer"):
        closed.model()


def test_embedded_server_does_not_outlive_a_killed_parent():
    code = "import interpose, os; s = interpose.Server.start(); s.rollout(); os.kill(os.getpid(), 9)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == -9
    until(lambda: stored() == ["interrupted"])


def test_async_client_has_every_method():
    for blocking, twin in ((Server, AsyncServer), (Session, AsyncSession)):
        assert {n for n in dir(blocking) if n[0] != "_"} == {n for n in dir(twin) if n[0] != "_"}


def test_async_rollouts_and_runs(settings):
    async def play(server, reward):
        async with server.rollout() as rollout:
            await asyncio.to_thread(ask, rollout, "hi")
            await rollout.score("r", reward)
        return (await rollout.rows())[0].reward

    async def collect(server):
        return sorted([e.reward async for e in server.run(SCORED)])

    async def main():
        async with AsyncServer.start(**settings) as started:
            server = await AsyncServer.connect(started.url, started.admin_key)
            assert await asyncio.gather(*(play(server, i) for i in range(20))) == list(range(20))
            await server.pause()
            collecting = asyncio.create_task(collect(server))
            await asyncio.to_thread(until, lambda: server._blocking.model().waiting == 2)
            await server.resume(version=1)
            assert await collecting == [0, 1]

    asyncio.run(main())


def test_async_cancellation_seals_and_cancels(settings):
    async def wait_in_rollout(server):
        async with server.rollout():
            await asyncio.Event().wait()

    async def wait_in_run(server):
        async for _ in server.run(["held by the pause"]):
            pass

    async def main():
        async with AsyncServer.start(**settings) as server:
            await server.pause()
            tasks = [asyncio.create_task(wait(server)) for wait in (wait_in_rollout, wait_in_run)]
            await asyncio.to_thread(until, lambda: stored() == ["open", "open"])
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            assert all(task.cancelled() for task in tasks)
            await asyncio.to_thread(until, lambda: stored() == ["interrupted", "interrupted"])

    asyncio.run(main())


def test_a_file_can_have_several_workers(settings):
    Path("guard.py").write_text("import os, interpose\ninterpose.on_start(lambda r: r.metric('pid', os.getpid()))")
    with Server.start(**settings, interceptors=["workers=2 guard.py"]) as server:
        with server.rollout() as first, server.rollout() as second:
            pass
        assert first.trace().metrics["pid"] != second.trace().metrics["pid"]


def test_a_person_answers_for_a_call(tmp_path):
    script = tmp_path / "script.toml"
    script.write_text('[[conversation]]\nsteps = [{ shell = ["touch made"] }, { say = "Done." }]')

    @on_tool_call
    def careful(call):
        return Ask("Sure?")

    with Server.start(model_script=script, interceptors=[careful], approvals="api", sandbox="none") as server:
        for allow in True, False:
            run = server.run([{"prompt": "go", "check": "test -e made"}])
            until(server.approvals)
            [question] = server.approvals()
            assert (question.question, question.command) == ("Sure?", "touch made")
            server.answer(question.id, allow=allow, reason="I looked")
            [episode] = run
            assert episode.reward == allow
            [receipt] = server.trace(episode.id).receipts
            assert (receipt.reason, receipt.approval["answer"]) == ("I looked", "allowed" if allow else "denied")


def test_a_profile_file_describes_an_agent(settings, tmp_path):
    profile = tmp_path / "agent.toml"
    profile.write_text("command = 'exit 7'\n[calls]\npattern = '(ok)'")
    with Server.start(**settings) as server:
        (episode,) = server.run(["go"], harness=profile)
        assert f"{profile}: exit" in episode.reason
        with server.rollout(harness=profile) as named, server.rollout() as plain:
            ask(named, "go"), ask(plain, "go")
        assert (len(named.trace().tool_calls), len(plain.trace().tool_calls)) == (1, 0)
        with pytest.raises(ServerError, match=r"none\.toml"):
            server.rollout(harness="none.toml")
    with Server.start(**settings, harness=profile) as server:
        with server.rollout() as rollout:
            ask(rollout, "go")
        assert len(rollout.trace().tool_calls) == 1


def test_rows_and_summaries_come_one_at_a_time(server):
    for monitor in (0.1, 0.9):
        with server.rollout(group="g") as rollout:
            ask(rollout, "a")
            ask(rollout, "b")
            rollout.score("monitor", monitor, weight=0)
    rows = rollout.iter_rows(all_branches=True)
    assert [next(rows), *rows] == rollout.rows(all_branches=True)
    assert [s.id for s in server.summaries(group="g", score=["monitor>0.5", "monitor<=1"])] == [rollout.id]

    async def gather():
        twin = AsyncServer(server)
        return [row async for row in twin.iter_rows(rollout.id)], [s.id async for s in twin.summaries(group="none")]

    assert asyncio.run(gather()) == (rollout.rows(), [])


def test_a_prune_does_not_end_a_loop_that_is_behind(server):
    from interpose._embedded import binary

    run = server.run(SCORED, n=2)
    while len([each for each in server.summaries() if each.reward is not None]) < 4:
        pass
    episodes = iter(run)
    assert next(episodes).rows
    subprocess.run([binary(), "prune", "--status", "completed"], check=True)
    assert [bool(episode.tombstone) for episode in episodes] == [True] * 3


def test_a_pruned_episode_keeps_its_reward_and_is_not_run_again(server):
    from interpose._embedded import binary

    assert len(list(server.run(SCORED, name="eval"))) == 2
    subprocess.run([binary(), "prune", "--max-reward", "0"], check=True)
    episodes = sorted(server.run(SCORED, resume="eval", traces=True), key=lambda e: e.index)
    assert [(e.reward, bool(e.tombstone), bool(e.rows)) for e in episodes] == [(0, True, False), (1, False, True)]
    assert stored() == ["completed"]
