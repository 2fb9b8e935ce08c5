import itertools
import json

import pytest
from interpose import GroupStream

TASK = {"prompt": "Go.", "check": "true"}


def test_it_keeps_groups_in_flight_and_yields_them_whole(server):
    taken = []
    tasks = (taken.append(i) or {**TASK, "id": str(i)} for i in range(5))
    with GroupStream(server, tasks, n=2, in_flight=2) as groups:
        first = next(groups)
        assert len(taken) == 3
        everything = [first, *groups]
    assert sorted([episode.task_id for episode in group] for group in everything) == [[str(i)] * 2 for i in range(5)]
    assert not groups.dropped


def test_it_drops_and_counts_what_is_stale_or_has_no_reward(server):
    server.set_version(0)
    with GroupStream(server, ["Unscored.", TASK, TASK, TASK], n=1, in_flight=1, max_staleness=1) as groups:
        with pytest.warns(match="untrainable"):
            next(groups)
        while len([each for each in server.summaries() if each.sealed]) < 3:  # the next group is sampled at 0
            pass
        server.set_version(2)
        with pytest.warns(match="stale"):
            [[episode]] = list(groups)
    assert set(episode.rows[0].model_versions) == {"2"}
    assert groups.dropped == {"untrainable": 1, "stale": 1}


def test_closing_cancels_what_is_running(server):
    slow = itertools.repeat({**TASK, "setup": "sleep 600"})
    with GroupStream(server, itertools.chain([TASK], slow), n=1, in_flight=3) as groups:
        next(groups)
    while list(server.summaries(status="open")):
        pass
    assert {each.status for each in server.summaries()} <= {"completed", "interrupted"} and list(groups) == []


def test_tasks_keep_the_ids_that_one_run_would_give_them(server, tmp_path):
    file = tmp_path / "tasks.jsonl"
    file.write_text((json.dumps(TASK) + "\n") * 3)
    assert [episode.task_id for [episode] in GroupStream(server, [TASK] * 3, n=1, in_flight=1)] == ["1", "2", "3"]
    assert [episode.task_id for [episode] in GroupStream(server, file, n=1, in_flight=1, skip="2")] == ["1", "3"]


@pytest.mark.parametrize("tasks, options", [("tasks.jsonl", {}), (TASK, {}), ([TASK], {"limit": 1})])
def test_what_would_be_misread_is_refused(server, tasks, options):
    with pytest.raises(TypeError, match="file"):
        GroupStream(server, tasks, n=1, in_flight=1, **options)


def test_staleness_needs_numbers(server):
    with pytest.raises(ValueError, match="set_version"):
        GroupStream(server, [], n=1, in_flight=1, max_staleness=1)
