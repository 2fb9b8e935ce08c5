package adapter

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/internal/ending"
	"github.com/interpose/interpose/internal/timelimit"
	"github.com/interpose/interpose/internal/upstream"
	"github.com/interpose/interpose/trace"
)

// obedient runs each call's command as Python, and answers with what that leaves in `out`.
// An async one awaits what it leaves in `wait`.
const obedient = `
import ctypes, re, socket, tempfile
hold_interpreter = ctypes.PyDLL(None).usleep  # as computing does, without the CPU
def obey(call):
    names = {**globals(), "state": call.rollout.state, "rollout": call.rollout, "out": "", "wait": None}
    exec(call.command, names)
    return names
@on_tool_call
def plain(call):
    return ToolMessage(call.id, str(obey(call)["out"]))
@on_tool_call
async def awaiting(call):
    names = obey(call)
    if names["wait"]: await names["wait"]
    return ToolMessage(call.id, str(names["out"]))
`

const (
	count     = `state["n"] = out = state.get("n", 0) + 1`
	pid       = `out = os.getpid()`
	pin       = `state["lock"] = threading.Lock()` // which cannot be copied
	crash     = "os._exit(7)"
	backtrack = `re.match("(a+)+$", "a" * 99 + "b")`
	// ample is a timeout that no handler of these tests should reach.
	ample = 30 * time.Second
)

// shared is an obedient worker.
type shared struct {
	t               *testing.T
	log             *logged
	plain, awaiting interception.Interceptor
}

func share(t *testing.T, options string) *shared {
	t.Helper()
	log, host := newLog()
	host.grace = time.Millisecond
	file := write(t, "guard.py", "import asyncio, os, subprocess, threading, time; from interpose import *"+obedient)
	loaded := mustLoad(t, host, options+" "+file)
	must(t, os.Remove(file)) // a new worker runs what was loaded
	return &shared{t, log, loaded[0], loaded[1]}
}

type reply struct {
	text string
	err  error
}

// send puts a command to a handler under a timeout, as the chain does.
func send(ctx context.Context, in interception.Interceptor, r *interception.Rollout, timeout time.Duration, command string) <-chan reply {
	replies := make(chan reply, 1)
	go func() {
		ctx, cancel := timelimit.With(ctx, timeout)
		defer cancel()
		got, err := in.OnToolCall(ctx, shellCall(r, command))
		if len(got) == 0 {
			replies <- reply{"", err}
			return
		}
		replies <- reply{got[0].(interception.ToolMessage).Content.Text(), err}
	}()
	return replies
}

// start returns once the command is running.
func (s *shared) start(in interception.Interceptor, r *interception.Rollout, timeout time.Duration, command string) <-chan reply {
	s.t.Helper()
	mark := fmt.Sprintf("running for %p.", r)
	replies := send(s.t.Context(), in, r, timeout, fmt.Sprintf("print(%q)\n%s", mark, command))
	s.log.await(s.t, mark)
	return replies
}

// do runs a command that must succeed.
func (s *shared) do(r *interception.Rollout, command string) string {
	s.t.Helper()
	got := <-send(s.t.Context(), s.plain, r, ample, command)
	must(s.t, got.err)
	return got.text
}

func isOwnFault(t *testing.T, got reply, parts ...string) {
	t.Helper()
	wantError(t, got.err, parts...)
	if ending.IsBystander(got.err) {
		t.Errorf("the culprit passes for a bystander: %v", got.err)
	}
}

func isBystander(t *testing.T, got reply, parts ...string) {
	t.Helper()
	wantError(t, got.err, parts...)
	if !ending.IsBystander(got.err) {
		t.Errorf("a bystander is blamed: %v", got.err)
	}
}

// untilReplaced is a command that lasts for as long as the worker with this ID does.
func untilReplaced(id string) string { return "\nwhile os.getpid() == " + id + ": time.sleep(0.01)" }

// deed is a command for the plain handler or the async one.
type deed struct {
	async   bool
	command string
}

// together tests each deed on a worker of its own. They mostly wait, so all run at once, however few cores there are.
func together(t *testing.T, deeds map[string]deed, test func(t *testing.T, s *shared, in interception.Interceptor, command string)) {
	var tests sync.WaitGroup
	for name, d := range deeds {
		tests.Go(func() {
			t.Run(name, func(t *testing.T) {
				s := share(t, "")
				in := s.plain
				if d.async {
					in = s.awaiting
				}
				test(t, s, in, d.command)
			})
		})
	}
	tests.Wait()
}

func TestWaitingForATurnDoesNotCountAgainstATimeout(t *testing.T) {
	t.Parallel()
	const computes = "for _ in range(20): hold_interpreter(5000)"
	together(t, map[string]deed{
		"in slices":          {false, computes},
		"in one piece":       {false, "hold_interpreter(100_000)"},
		"after a wait":       {false, "time.sleep(0.1)\n" + computes},
		"on the event loop":  {true, computes},
		"asleep on the loop": {true, "time.sleep(0.1)"},
	}, func(t *testing.T, s *shared, in interception.Interceptor, command string) {
		var all []<-chan reply
		for range 25 { // 2.5 seconds in all
			all = append(all, send(t.Context(), in, &interception.Rollout{}, 1500*time.Millisecond, command))
		}
		for _, replies := range all {
			must(t, (<-replies).err)
		}
	})
}

func TestHandlersThatWaitAllRunAtOnce(t *testing.T) {
	t.Parallel()
	s := share(t, "")
	s.do(&interception.Rollout{}, "os.barrier = threading.Barrier(100)")
	var all []<-chan reply
	for range 50 {
		all = append(all,
			send(t.Context(), s.plain, &interception.Rollout{}, ample, "os.barrier.wait()"),
			send(t.Context(), s.awaiting, &interception.Rollout{}, ample, "wait = asyncio.to_thread(os.barrier.wait)"))
	}
	for _, replies := range all {
		must(t, (<-replies).err)
	}
}

func TestQueuedRewardsUseNeitherTheirOwnTimeNorTheScorers(t *testing.T) {
	t.Parallel()
	rewards, err := LoadRewards(t.Context(), write(t, "rewards.py", `import ctypes, interpose
@interpose.reward(timeout=1.5)
def slow():
    for _ in range(20): ctypes.PyDLL(None).usleep(5000)
    return 1`), Host{})
	must(t, err)
	defer rewards.Close()
	var scoring sync.WaitGroup
	for range 25 {
		scoring.Go(func() {
			ctx, cancel := timelimit.With(t.Context(), 1500*time.Millisecond)
			defer cancel()
			score := rewards.Score(ctx, &trace.Trace{}, "")[0]
			same(t, fmt.Sprint(score.Value, score.Error), "1")
		})
	}
	scoring.Wait()
}

// One bystander is idle, one is in the middle of a handler, and one comes later. Each has state.
func TestWhoeverLosesTheWorkerPaysAlone(t *testing.T) {
	t.Parallel()
	together(t, map[string]deed{
		"regular expression":       {false, backtrack},
		"async regular expression": {true, backtrack},
		"freeze after a wait":      {false, "time.sleep(0.3); hold_interpreter(600_000_000)"},
		"crash":                    {false, crash},
	}, func(t *testing.T, s *shared, in interception.Interceptor, command string) {
		idle, busy, late := &interception.Rollout{}, &interception.Rollout{}, &interception.Rollout{}
		for _, r := range []*interception.Rollout{idle, busy, late} {
			s.do(r, count)
		}
		interrupted := s.start(s.plain, busy, 2*time.Second, count+untilReplaced(s.do(idle, pid)))
		culprit := s.start(in, &interception.Rollout{}, 700*time.Millisecond, command)

		same(t, <-send(t.Context(), s.plain, late, 500*time.Millisecond, count), reply{"2", nil})
		failure := "timed out after 700ms"
		if command == crash {
			failure = "exited with code 7"
		}
		isOwnFault(t, <-culprit, failure)
		same(t, <-interrupted, reply{"2", nil})
		same(t, s.do(idle, count), "2")
		s.log.await(t, "fresh globals")
	})
}

func TestStateThatCannotBeCopiedIsNeverSilentlyEmpty(t *testing.T) {
	t.Parallel()
	s := share(t, "")
	var bystanders []*interception.Rollout
	for _, command := range []string{
		pin, `state["big"] = "x" * 300_000`, `state["folder"] = tempfile.TemporaryDirectory(dir=os.path.dirname(__file__))`,
		// This one can be copied, but not read back.
		`state["e"] = subprocess.CalledProcessError(returncode=1, cmd="x")`,
	} {
		bystanders = append(bystanders, &interception.Rollout{})
		s.do(bystanders[len(bystanders)-1], command)
	}
	culprit := &interception.Rollout{}
	s.do(culprit, pin)
	isOwnFault(t, <-send(t.Context(), s.plain, culprit, ample, crash), "code 7")
	isOwnFault(t, <-send(t.Context(), s.plain, culprit, ample, count), "state was lost", "code 7")
	for _, r := range slices.Concat(bystanders, bystanders) {
		isBystander(t, <-send(t.Context(), s.plain, r, ample, count), "state was lost")
	}
	same(t, s.do(&interception.Rollout{}, count), "1")
}

func TestAStuckHandlerIsFreedWithItsProcess(t *testing.T) {
	t.Parallel()
	together(t, map[string]deed{
		"system call":     {false, "a, b = socket.socketpair(); a.recv(1)"},
		"child":           {false, "subprocess.Popen(['sleep', '600'], start_new_session=True)\nwhile True: time.sleep(0.01)"},
		"orphan":          {true, "os.system('sleep 600 &'); wait = asyncio.sleep(600)"},
		"helper thread":   {true, "wait = asyncio.to_thread(time.sleep, 600)"},
		"the loop itself": {true, "time.sleep(600)"},
	}, func(t *testing.T, s *shared, in interception.Interceptor, command string) {
		port, workers := lifeline(t)
		mover, stayer, culprit := &interception.Rollout{}, &interception.Rollout{}, &interception.Rollout{}
		s.do(mover, fmt.Sprintf("os.lifeline = socket.create_connection(('127.0.0.1', %d)); os.lifeline.send(b'!')\n%s", port, count))
		old := s.do(stayer, pin+"\n"+pid)

		isOwnFault(t, <-s.start(in, culprit, 300*time.Millisecond, count+"\n"+command), "timed out after 300ms")
		s.log.await(t, "a new worker takes over")
		same(t, s.do(mover, count), "2")
		same(t, s.do(culprit, count), "2") // as with on_failure=ignore
		if s.do(mover, pid) == old {
			t.Error("the rollout is still on the old worker")
		}
		// The old worker serves the state that cannot leave it, and goes when that does.
		same(t, <-send(t.Context(), in, stayer, ample, pid), reply{old, nil})
		s.do(stayer, "state.clear()")
		awaitDeath(t, <-workers)
	})
}

func TestAHandlerThatCanBeStoppedLeavesItsWorkerInPlace(t *testing.T) {
	t.Parallel()
	s := share(t, "")
	before := s.do(&interception.Rollout{}, pid)
	const spin = "try:\n  while True: time.sleep(0.001)\nfinally: print('%s has stopped')"
	stuck := []<-chan reply{
		s.start(s.plain, &interception.Rollout{}, 200*time.Millisecond, fmt.Sprintf(spin, "plain")),
		s.start(s.awaiting, &interception.Rollout{}, 200*time.Millisecond, "wait = asyncio.sleep(600)"),
		s.start(s.awaiting, &interception.Rollout{}, 200*time.Millisecond, fmt.Sprintf(spin, "async")),
	}
	for _, replies := range stuck {
		isOwnFault(t, <-replies, "timed out")
	}
	s.log.await(t, "plain has stopped")
	s.log.await(t, "async has stopped")
	s.do(&interception.Rollout{}, "time.sleep(1.5)") // past their grace
	same(t, s.do(&interception.Rollout{}, pid), before)
}

func TestThoseThatAwaitOnABlockedLoopAreNotBlamed(t *testing.T) {
	t.Parallel()
	s := share(t, "")
	mover, stayer := &interception.Rollout{}, &interception.Rollout{}
	old := s.do(stayer, pin+"\n"+pid)
	waits := count + "\nwait = asyncio.sleep(600 if os.getpid() == " + old + " else 0)"
	moved, stayed := s.start(s.awaiting, mover, time.Second, waits), s.start(s.awaiting, stayer, time.Second, waits)
	isOwnFault(t, <-s.start(s.awaiting, &interception.Rollout{}, 1200*time.Millisecond, "time.sleep(600)"), "timed out")
	same(t, <-moved, reply{"1", nil})
	isBystander(t, <-stayed, "blocked the event loop")
}

func TestEachRolloutKeepsToOneOfSeveralWorkers(t *testing.T) {
	t.Parallel()
	s := share(t, "workers=3")
	homes, load := map[*interception.Rollout]string{}, map[string]int{}
	var last *interception.Rollout
	for range 6 {
		last = &interception.Rollout{}
		homes[last] = s.do(last, pid)
		load[homes[last]]++
	}
	for _, n := range load {
		same(t, n, 2)
	}

	// A frozen worker holds up none of the others' rollouts.
	s.start(s.plain, last, ample, "hold_interpreter(600_000_000)")
	for r, home := range homes {
		if home != homes[last] {
			same(t, s.do(r, pid), home)
		}
	}
}

// The process takes one event at a time, and has nothing of the Python worker's protocol.
func TestAPlainProcessCostsNoBystanderEither(t *testing.T) {
	t.Parallel()
	script := write(t, "serial.py", `import json, sys, time
print(json.dumps({"format": "interpose.event.v1", "handlers": [{"event": "on_tool_call"}]}), flush=True)
for line in sys.stdin:
    event = json.loads(line)
    print("sleeps for", event["call"]["command"], file=sys.stderr, flush=True)
    time.sleep(float(event["call"]["command"]))
    print(json.dumps({"id": event["id"]}), flush=True)`)
	log, host := newLog()
	host.grace = 500 * time.Millisecond
	in := mustLoad(t, host, "process:python3 "+script)[0]
	var queued []<-chan reply
	for range 15 {
		queued = append(queued, send(t.Context(), in, &interception.Rollout{}, time.Second, "0.1"))
	}
	for _, replies := range queued {
		must(t, (<-replies).err)
	}

	culprit := send(t.Context(), in, &interception.Rollout{}, time.Second, "600")
	log.await(t, "sleeps for 600")
	behind := send(t.Context(), in, &interception.Rollout{}, 200*time.Millisecond, "0")
	isOwnFault(t, <-culprit, "timed out after 1s")
	if got := <-behind; got.err != nil { // on a busy machine it may be sent only after the kill
		isBystander(t, got, "stopped answering")
	}
}

func TestAJudgeWaitsOutAPauseAndTheHandlerLosesNoTime(t *testing.T) {
	t.Parallel()
	judge, other := judgeModel(t, "yes"), judgeModel(t, "elsewhere")
	ctx := upstream.SharePause(t.Context(), []string{strings.Replace(judge.URL, "127.0.0.1", "localhost", 1) + "/v1"})
	model, err := upstream.Connect(ctx, upstream.Config{URLs: []string{judge.URL}}, Host{}.Log)
	must(t, err)
	defer model.Close()
	load := func(j Judge) interception.Interceptor {
		loaded, stop, err := Load(ctx, []string{write(t, "guard.py", "import os; from interpose import *"+obedient)}, Host{Judge: j})
		must(t, err)
		t.Cleanup(stop)
		return loaded[0]
	}
	own, separate := load(judge), load(other)

	model.Update(nil, new(true))
	held := send(ctx, own, &interception.Rollout{}, time.Second, `out = rollout.judge("?")`)
	same(t, <-send(ctx, separate, &interception.Rollout{}, ample, `out = rollout.judge("?")`), reply{"elsewhere", nil})
	// More than the held handler's timeout passes here.
	wantError(t, (<-send(ctx, own, &interception.Rollout{}, 1200*time.Millisecond, "import time\nwhile True: time.sleep(0.01)")).err, "timed out")
	same(t, model.Update(nil, nil), upstream.State{Paused: true, Waiting: 1})
	model.Update(nil, new(false))
	same(t, <-held, reply{"yes", nil})
}

func TestOnlyARefusalOfItsOwnTextIsARolloutsFaultAtTheJudge(t *testing.T) {
	t.Parallel()
	for status, check := range map[int]func(*testing.T, reply, ...string){400: isOwnFault, 401: isBystander} {
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { http.Error(w, "no", status) }))
		defer server.Close()
		in := python(t, Host{Judge: Judge{URL: server.URL}}, obedient)[0]
		check(t, <-send(t.Context(), in, &interception.Rollout{}, ample, `rollout.judge("?")`), "judge: ")
	}
}
