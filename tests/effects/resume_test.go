//go:build linux

package effects

import (
	"bytes"
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/interpose/interpose/internal/scripted"
	"github.com/interpose/interpose/storage"
	"github.com/interpose/interpose/trace"
)

var kills = flag.Int("kills", 3, "how often to kill a run at a random moment")

// counter is a guard with state: what it does depends on all that it has seen.
const counter = `
from interpose import Note, Reward, ToolMessage, Undo, on_request, on_tool_call, on_tool_result

def count(event, name):
    event.rollout.state[name] = n = event.rollout.state.get(name, 0) + 1
    event.rollout.metric(name, n)
    return n

@on_request
def remind(request):
    return Note("Mind the time.") if count(request, "requests") == 3 else None

@on_tool_call
def ration(call):
    if count(call, "calls") % 4 == 0:
        return ToolMessage(call.id, "Not this one.")
    return Reward(0.125, name="calls")

@on_tool_result
def revert(result):
    if count(result, "results") == 2:
        return [Undo(), result.replace(f"Undone: {result.changes}")]
`

// appends is a task in which a command that ran twice, or not at all, would show.
func appends(name string) task {
	add := func(n int) string { return fmt.Sprintf("echo %s%d >> log; sleep 0.02; cat log", name, n) }
	return task{
		"prompt": promptOf([]string{add(1)}, []string{add(2), add(3)}, []string{add(4)}, []string{add(5)}, []string{add(6), add(7), add(8)}, []string{add(9)}),
		"check":  fmt.Sprintf(`test "$(xargs < log)" = "$(echo %s{1,3,5,6,7,9})"`, name),
	}
}

// withTokens returns the URL of the lab's model as vLLM would serve it, with two token ids to a message.
func (l *lab) withTokens() string {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		r.Body = io.NopCloser(bytes.NewReader(body))
		played := httptest.NewRecorder()
		l.model.ServeHTTP(played, r)
		var request struct{ Messages []any }
		var reply map[string]any
		json.Unmarshal(body, &request)
		json.Unmarshal(played.Body.Bytes(), &reply)
		if choices, ok := reply["choices"].([]any); ok {
			var ids []int
			for id := range 2*len(request.Messages) + 2 {
				ids = append(ids, id)
			}
			choice, prompt := choices[0].(map[string]any), len(ids)-2
			reply["prompt_token_ids"], choice["token_ids"] = ids[:prompt], ids[prompt:]
			reply["usage"] = map[string]int{"prompt_tokens": prompt, "completion_tokens": 2}
			choice["logprobs"] = map[string]any{"content": []map[string]int{{"logprob": -1}, {"logprob": -prompt}}}
		}
		w.Header().Set("Content-Type", "application/json")
		json.NewEncoder(w).Encode(reply)
	}))
	l.Cleanup(server.Close)
	return server.URL + "/v1"
}

// trained returns all that a trainer would get of a rollout, and what its guard did.
func trained(t *trace.Trace) string {
	var b strings.Builder
	for _, row := range t.Rows(trace.RowOptions{}) {
		fmt.Fprintln(&b, row.TokenIDs, row.LossMask, row.Logprobs, row.Nodes, row.TurnRewards)
	}
	for _, n := range t.Nodes {
		fmt.Fprintf(&b, "%v %v %s %q\n", n.Sampled, n.Hidden, n.Branch, n.Message.Text())
	}
	fmt.Fprintln(&b, outcome(t), t.Turns, t.Usage, t.Interventions, t.Metrics["requests"], t.Metrics["calls"], t.Metrics["results"], effects(t))
	return b.String()
}

// all returns the rollouts of the store, oldest first.
func (l *lab) all() (all []*trace.Trace) {
	store := l.store()
	defer store.Close()
	for summary, err := range store.List(storage.Filter{}) {
		t, _ := store.Trace(summary.ID)
		if err != nil || t == nil {
			l.Fatal(err)
		}
		all = append(all, t)
	}
	return all
}

// killer is a model that kills a process of interpose when it has been asked so often.
type killer struct {
	mu    sync.Mutex
	cmd   *exec.Cmd
	after int
	delay time.Duration
}

func (k *killer) next(r scripted.Request) scripted.Step {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.after--; k.after == 0 && k.delay == 0 {
		k.cmd.Process.Kill()
	} else if process := k.cmd; k.after == 0 {
		time.AfterFunc(k.delay, func() { process.Process.Kill() })
	}
	return obey(r)
}

const never = -1

// run kills the command so long after that many model calls, and reports whether it got to.
func (k *killer) run(l *lab, after int, delay time.Duration, args ...string) bool {
	var output bytes.Buffer
	k.mu.Lock()
	k.cmd, k.after, k.delay = l.command(args...), after, delay
	k.cmd.Stdout, k.cmd.Stderr, k.cmd.WaitDelay = &output, &output, time.Second
	k.cmd.Start()
	l.write("pid", fmt.Sprint(k.cmd.Process.Pid))
	if after == 0 {
		process := k.cmd.Process
		time.AfterFunc(delay, func() { process.Kill() })
	}
	k.mu.Unlock()
	k.cmd.Wait()
	if k.cmd.ProcessState.ExitCode() > 0 || strings.Contains(output.String(), "starting again") {
		l.Fatalf("%v: %s", args, &output)
	}
	return k.cmd.ProcessState.ExitCode() < 0
}

func TestKilledRunsComeToWhatAnUnkilledOneDoes(t *testing.T) {
	var k killer
	l := newLab(t, k.next)
	l.url = l.withTokens()
	flags := []string{"-n", "2", "--track-files", "--interceptor", l.write("counter.py", counter), "--engine", "vllm"}
	args := l.runArgs([]task{appends("a"), appends("b")}, flags...)
	k.run(l, never, 0, args...)
	want := map[string]string{}
	for _, unkilled := range l.all() {
		want[unkilled.TaskID] = trained(unkilled)
		l.equal("an unkilled rollout", []any{outcome(unkilled), len(unkilled.Rows(trace.RowOptions{})) > 0}, []any{"completed 1.875", true})
	}

	random, killed, successors := rand.New(rand.NewPCG(17, 0)), 0, 0
	delay := func(after int) time.Duration {
		if after == 0 {
			return time.Duration(1 + random.Int64N(int64(time.Second)))
		}
		return time.Duration(random.Int64N(int64(80 * time.Millisecond)))
	}
	for killed < *kills {
		before := len(l.all())
		next, after := args, 1+random.IntN(12)
		for k.run(l, after, delay(after), next...) {
			next, after = []string{"run", "--resume"}, random.IntN(12)
			if killed++; killed >= *kills {
				after = never
			}
		}
		run := l.all()[before:]
		var rewarded, continued []string
		for _, got := range run {
			if got.Reward == nil {
				l.equal("the rows of a rollout that was cut short", len(got.Rows(trace.RowOptions{})), 0)
				continue
			}
			rewarded = append(rewarded, got.Group)
			l.equal("a rollout of a killed run", trained(got), want[got.TaskID])
			for _, call := range got.ModelCalls {
				continued = append(continued, fmt.Sprint(got.TaskID, *call.Node, call.Started.UnixNano()))
			}
			if got.ResumedFrom != "" {
				successors++
			}
		}
		slices.Sort(rewarded)
		l.equal("the groups", rewarded, []string{run[0].Run + "/000", run[0].Run + "/000", run[0].Run + "/001", run[0].Run + "/001"})
		// Each turn that any rollout has committed is in just one that trains, as the very same model call.
		for _, got := range run {
			for _, call := range got.ModelCalls {
				same := func(other string) bool { return other == fmt.Sprint(got.TaskID, *call.Node, call.Started.UnixNano()) }
				if found := len(continued) - len(slices.DeleteFunc(slices.Clone(continued), same)); found != 1 {
					t.Fatalf("node %d of rollout %s trains %d times", *call.Node, got.ID, found)
				}
			}
		}
	}
	t.Logf("%d kills; %d of the rollouts that train are successors", killed, successors)
	l.equal("there were successors", successors > 0, true)
	l.interpose(0, "verify")
}

// saboteur kills the run once in each event of each handler, after the guard has had it.
const saboteur = `
import os, pathlib, signal
from interpose import on_request, on_response, on_tool_call, on_tool_result

@on_request
@on_response
@on_tool_call
@on_tool_result
def sabotage(event):
    kind = type(event).__name__
    event.rollout.state[kind] = n = event.rollout.state.get(kind, 0) + 1
    folder = pathlib.Path(__file__).parent
    mark = folder / f"killed-at-{kind}-{n}"
    if not mark.exists():
        mark.touch()
        os.kill(int((folder / "pid").read_text()), signal.SIGKILL)
        os._exit(0)
`

func TestAKillAtEachEventChangesNothing(t *testing.T) {
	var k killer
	l := newLab(t, k.next)
	l.url = l.withTokens()
	args := l.runArgs([]task{appends("a")}, "--track-files", "--interceptor", l.write("counter.py", counter), "--engine", "vllm")
	k.run(l, never, 0, args...)

	killed, next := 0, append(args, "--interceptor", l.write("saboteur.py", saboteur))
	for k.run(l, never, 0, next...) {
		killed, next = killed+1, []string{"run", "--resume"}
	}
	all := l.all()
	l.equal("the kills: 7 requests, 7 replies, and the 7 calls that ran with their results", killed, 28)
	l.equal("the last successor", trained(all[len(all)-1]), trained(all[0]))
}

// resumeContract kills a run while the model is asked, and again while a command runs.
func resumeContract(t *testing.T, harness string) {
	var k killer
	l := newLab(t, k.next)
	slow := "echo 3 >> log; sleep 2; echo 4 >> log"
	tasks := []task{{"prompt": prompt("echo 1 >> log; mkdir d", "echo 2 >> log", slow, "echo 5 >> log"), "check": `test "$(cat log)" = "$(seq 5)"`}}
	k.run(l, 2, 0, l.runArgs(tasks, "--harness", harness, "--track-files")...)
	k.run(l, 2, time.Second, "run", "--resume")
	k.run(l, never, 0, "run", "--resume")
	all := l.all()
	l.equal("the rollouts", []any{len(all), all[0].Status, all[1].Status}, []any{3, trace.Interrupted, trace.Interrupted})
	last := all[len(all)-1]
	l.equal("the last", []any{outcome(last), last.Turns, last.ResumedFrom, last.Group}, []any{"completed 1", 5, all[1].ID, all[0].Group})
	exported, _ := l.interpose(0, "export", "--format", "messages")
	l.equal("transcripts", strings.Count(exported, "\n"), 1)
	_, said := l.interpose(0, "export", "--format", "tables", "-o", "tables")
	l.equal("the tables have it once", strings.Contains(said, "left out 2 rollouts: cut short"), true)
	l.equal("model calls, with the one that was cut off", len(l.model.Requests()), 6)
}

func TestARolloutOutlivesACrash(t *testing.T) { resumeContract(t, "bash") }

func TestARolloutThatLacksOnlyItsScoreIsNotSampledAgain(t *testing.T) {
	l := newLab(t, obey)
	// The scorer kills the run the first time.
	scorer := `judge=if mkdir ` + l.dir + `/once 2>/dev/null; then kill -9 "$(cat ` + l.dir + `/pid)"; fi; test -e "$INTERPOSE_WORKSPACE/made" && echo 1`
	cmd := l.command(l.runArgs([]task{{"prompt": prompt("touch made", "true")}}, "--track-files", "--max-turns", "2", "--scorer", scorer)...)
	cmd.Start()
	l.write("pid", fmt.Sprint(cmd.Process.Pid))
	cmd.Wait()
	got := l.rollouts(0, "run", "--resume")[0]
	l.equal("the successor", []any{outcome(got), got.Turns, len(l.model.Requests()), effects(got)}, []any{"truncated 1", 2, 2, []string{"added made", ""}})
}

func TestARolloutWhoseGuardDecidesOtherwiseStartsAgain(t *testing.T) {
	var k killer
	l := newLab(t, k.next)
	note, _ := json.Marshal(map[string]any{"actions": []map[string]string{{"type": "note", "text": "Only once."}}})
	fickle := fmt.Sprintf("events=on_tool_result command:if mkdir %s/once 2>/dev/null; then echo '%s'; fi", l.dir, note)
	k.run(l, 3, 0, l.runArgs([]task{{"prompt": prompt("echo 1 >> log", "true"), "check": `test "$(cat log)" = 1`}}, "--track-files", "--interceptor", fickle)...)
	_, stderr := l.interpose(0, "run", "--resume")
	l.contains(stderr, "an interceptor's state was not rebuilt")
	all := l.all()
	l.equal("the fresh rollout", []any{outcome(all[2]), all[2].ResumedFrom, len(l.model.Requests())}, []any{"completed 1", "", 6})
}
