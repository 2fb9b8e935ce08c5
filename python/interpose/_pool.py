"""Gives jobs their turns, and counts for each the time that is its own.

Jobs begin in order, on one thread for as long as they are quick. A watcher adds a thread when jobs are
waiting and the interpreter has room, as it has while the running handlers sleep or wait for a reply. So
handlers that wait all run at once, and handlers that compute take turns.

The watcher tells how much room there is by how late it wakes from a short sleep: it queues for the
interpreter's lock like any handler, and each thread that computes holds that for one slice.
"""

from __future__ import annotations

import contextlib
import queue
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from . import _process, _wire

if TYPE_CHECKING:
    from ._job import Job
    from ._loop import Loop

# Seconds: the watcher's short sleep, and the time between its reports.
PROBE = 0.001
REPORT = 0.1
# There is room while fewer threads than this compute.
CROWD = 2.5
# With no room, a job begins all the same once none has for this many probes.
PATIENCE = 20
# Seconds that a stopped handler gets to wind up.
GRACE = 1.0


class Pool:
    def __init__(self, send: Callable[[bytes], None], own_process: bool) -> None:
        self._send, self._own_process = send, own_process
        self._lock = threading.Lock()
        self._closed = False
        # The jobs that have no answer yet.
        self._waiting: deque[Job] = deque()
        self._jobs: dict[int, Job] = {}
        self._running: dict[int, Job] = {}
        self._most_running = 0  # since the last report
        # The threads that take jobs, and the means to wake each of those that are idle.
        self._takers: set[int | None] = set()
        self._idle: list[tuple[int, queue.SimpleQueue[bool]]] = []
        self._probes = 0  # since a job last began
        # Jobs that were stopped: those whose grace is running, and those that have outlasted it.
        self._stopping: deque[Job] = deque()
        self._lingering: list[Job] = []
        self._retired = False

        self._dormant = True
        self._wake = threading.Event()
        threading.Thread(target=self._watch, name="interpose-watch", daemon=True).start()

    def add(self, job: Job) -> None:
        with self._lock:
            self._jobs[job.id] = job
            self._waiting.append(job)
            if not self._takers:
                self._add_taker()
            needs_watcher = self._dormant or not self._begins_unaided()
        if needs_watcher and not self._wake.is_set():
            self._wake.set()

    def _begins_unaided(self) -> bool:
        """Whether the only waiting job is about to be taken. So it is with quick handlers, which spares the watcher."""
        if len(self._waiting) > 1:
            return False
        return not self._running or all(job.over for job in self._running.values())

    def remove(self, job: Job) -> None:
        """Forget a job that has been answered."""
        with self._lock:
            del self._jobs[job.id]
            self._running.pop(job.id, None)

    def cancel(self, job_id: int, seconds_left: float) -> None:
        """Answer a job at once. Its handler is stopped, or else has what is left of its time to end."""
        job = self._jobs.get(job_id)
        if job:
            self._stop(job, {"error": "cancelled"}, seconds_left)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._waiting.clear()
            for _, inbox in self._idle:
                inbox.put(False)
        self._wake.set()

    def _stop(self, job: Job, answer: dict[str, object], seconds_left: float) -> None:
        now = time.monotonic()
        job.give_up, job.stopped = now + seconds_left + GRACE, now
        if job.finish(answer, stop=True) and job.began <= time.monotonic():
            with self._lock:
                self._takers.discard(job.thread)
                self._stopping.append(job)
            self._wake.set()

    # The threads that run handlers.

    def _add_taker(self) -> None:
        if self._idle:
            ident, inbox = self._idle.pop()
            inbox.put(True)
            self._takers.add(ident)
        else:
            thread = threading.Thread(target=self._serve, name="interpose-handler", daemon=True)
            thread.start()
            self._takers.add(thread.ident)

    def _serve(self) -> None:
        inbox: queue.SimpleQueue[bool] = queue.SimpleQueue()
        with contextlib.suppress(_process.Cancelled):
            while self._run_next(inbox):
                pass
        with self._lock:
            self._takers.discard(threading.get_ident())
        self._wake.set()  # a job may have counted on this thread

    def _run_next(self, inbox: queue.SimpleQueue[bool]) -> bool:
        """Run a job, or else wait to be needed. False if this thread is to end."""
        with self._lock:
            job = self._waiting.popleft() if self._waiting else None
            if self._closed:
                return False
            if job is None:
                self._takers.discard(threading.get_ident())
                self._idle.append((threading.get_ident(), inbox))
            elif job.over:
                return True
            else:
                job.began = job.counted = time.monotonic()
                job.cpu_before = time.thread_time()
                self._running[job.id] = job
                running = len(self._running)
                self._most_running, self._probes = max(self._most_running, running), 0
        if job is None:
            return inbox.get()
        if running > 1:  # or else interpose knows: its oldest open event has always begun
            self._send(b'{"began":%d}\n' % job.id)
        return job.run()

    # The watcher.

    def _watch(self) -> None:
        crowd = 0.0
        woke = reported = time.monotonic()
        while not self._closed:
            if not self._waiting and self._rest():
                woke = reported = time.monotonic()
            before = time.monotonic()
            time.sleep(PROBE)
            now = time.monotonic()
            late, woke = max(now - before, now - woke - REPORT) - PROBE, now
            # The lock goes round at random, so one low reading means little.
            computing = late / sys.getswitchinterval()
            crowd = (3 * crowd + min(computing, len(self._running))) / 4
            self._admit(max(crowd, computing))
            if now - reported >= REPORT:
                reported = now
                self._report(max(crowd, computing))
                self._check_loops()
                self._check_stopped()

    def _rest(self) -> bool:
        """Wait until a job has to wait or a report is due. True if there was nothing to watch meanwhile."""
        with self._lock:
            self._dormant = not (self._jobs or self._most_running or self._stopping or self._lingering)
        dormant = self._dormant
        self._wake.wait(None if dormant else REPORT)
        self._wake.clear()
        self._dormant = False
        return dormant

    def _admit(self, computing: float) -> None:
        with self._lock:
            self._probes += 1
            if self._waiting and (computing < CROWD or self._probes > PATIENCE):
                self._probes = 0
                with contextlib.suppress(RuntimeError):  # the system has no more threads, so the job waits on
                    self._add_taker()

    def _report(self, computing: float) -> None:
        """Tell interpose for how long each running job has had its turn since the last report."""
        with self._lock:
            running = list(self._running.values())
            rivals, self._most_running = self._most_running, len(running)
        ran = {}
        for job in running:
            passed = _count(job)
            if rivals > 1:
                # Far more than REPORT has passed if one handler has held the interpreter, and which is not known.
                passed = min(passed / max(1, min(computing, rivals)), 2 * REPORT)
            seconds = max(passed, job.own_time() - job.reported)
            job.reported += seconds
            ran[job.id] = round(seconds, 4)
        if self._jobs:
            self._send(_wire.dumps({"ran": ran}))

    def _check_loops(self) -> None:
        """Free the jobs that wait on a blocked event loop."""
        with self._lock:
            running, stopped = list(self._running.values()), [*self._stopping, *self._lingering]
        loops: set[Loop] = {job.loop for job in (*running, *stopped) if job.loop}
        for loop in loops:
            loop.check(may_interrupt=self._own_process)
        for job in running:
            if job.loop and job.loop.blocked():
                job.find_loop()
            if job.loop and job.loop.given_up:
                self._retire("an async handler has blocked the event loop")
                if job.kept.state.only_here:  # so what it has done to the state cannot be undone
                    self._stop(job, {"error": "another handler has blocked the event loop", "bystander": True}, 0)
                else:
                    self._stop(job, {"again": True}, 0)

    def _check_stopped(self) -> None:
        """Have the process replaced if a stopped handler has left anything behind."""
        now, due = time.monotonic(), []
        while self._stopping and now > self._stopping[0].stopped + GRACE:
            due.append(self._stopping.popleft())
        may_retire = self._own_process and not self._retired
        if due and may_retire and _process.has_child_from(min(job.began for job in due), due[-1].stopped):
            self._retire(f"{due[0].mark.name} was stopped, and has left a process running")
        alive = [job for job in self._lingering + due if job.alive()]
        self._lingering = [job for job in alive if now <= job.give_up]
        for job in alive:
            if now > job.give_up:
                self._retire(f"{job.mark.name} is stuck")

    def _retire(self, why: str) -> None:
        if self._retired:
            return
        self._retired = True
        if self._own_process:
            self._send(_wire.dumps({"retire": why}))
        else:
            print(f"interpose: {why}, and holds its thread for good; in a file it would not", file=sys.stderr)


def _count(job: Job) -> float:
    """Return the seconds since the job was last counted, less those in which others have held its event loop."""
    now = time.monotonic()
    passed, job.counted = now - job.counted, now
    if job.loop:
        others = job.loop.held_by_others(job)
        passed, job.others_counted = passed - (others - job.others_counted), others
    return max(0, passed)
