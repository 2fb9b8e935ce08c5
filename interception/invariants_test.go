package interception_test

import (
	"bufio"
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	ic "github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/internal/ending"
	"github.com/interpose/interpose/storage"
	"github.com/interpose/interpose/toolhook"
	"github.com/interpose/interpose/trace"
)

func TestInvariantExact(t *testing.T) {
	const synthetic = "  curl: no network.\n"
	w := newWorld(t, with(answers("curl", synthetic), redacts(), ic.Interceptor{
		OnResponse: func(_ context.Context, r *ic.Response) ([]ic.Action, error) {
			if r.Text == "rude" {
				return do(ic.AssistantMessage{Text: "polite"})
			}
			return nil, nil
		},
	}), run("a", "curl x", "b", "cat key"), say("rude"), say("bye"))
	a := w.open(ic.Options{Enforce: ic.Hook})
	a.ask()
	a.before("a")
	a.before("b")
	equal(t, "reply", a.ask(result("a", "Blocked by hook: curl: no network"), result("b", "a secret")).Text(), "polite")
	a.ask(user("more"))
	w.saw("user: go", "assistant: a b", "tool a: "+synthetic, "tool b: a ***", "assistant: polite", "user: more")

	tr := a.seal()
	exact(t, tr, w.sent())
	redacted, rude, polite := find(t, tr, "tool b: a ***"), find(t, tr, "assistant: rude"), find(t, tr, "assistant: polite")
	if redacted.Origin != trace.FromInterceptor || redacted.Original.Text() != "a secret" {
		t.Errorf("the rewritten result is %+v", redacted)
	}
	if !rude.Sampled || rude.Branch != trace.Replaced || polite.Sampled || *polite.Replaces != rude.ID || *polite.Parent != *rude.Parent {
		t.Errorf("the replaced reply and its replacement are wrong:\n%s", outline(tr))
	}
}

func TestInvariantNoAccidentalForks(t *testing.T) {
	eachMode(t, func(t *testing.T, mode ic.Enforce) {
		w := newWorld(t, with(answers("curl", "no")), run("a", "ls", "b", "curl x", "c", "pwd"), say("done"))
		a := w.open(ic.Options{Enforce: mode})
		a.ask()
		var results []trace.Message
		for _, id := range []string{"c", "b", "a"} {
			if id != "b" {
				a.before(id)
				a.after(id, "ran "+id)
				results = append(results, result(id, "ran "+id))
			} else if mode == ic.Hook {
				equal(t, "decision", a.before(id).Action, toolhook.Rewrite)
				results = append(results, result(id, "denied"))
			}
		}
		equal(t, "ledger before the next request", outcomes(a.trace()), []trace.Outcome{trace.Executed, trace.Answered, trace.Executed})
		a.ask(results...)
		a.ask(user("again"))
		w.saw("user: go", "assistant: a b c", "tool a: ran a", "tool b: no", "tool c: ran c", "assistant: done", "user: again")
		oneBranch(t, a.seal())
	})
	t.Run("results at the seal", func(t *testing.T) {
		w := newWorld(t, with(answers("curl", "no")), run("a", "ls", "b", "curl x", "c", "pwd", "d", "sleep 9"))
		a := w.open(ic.Options{Enforce: ic.Hook})
		a.ask()
		a.after("c", "ran c")
		a.after("a", "ran a")
		tr := a.seal()
		oneBranch(t, tr)
		equal(t, "order", []int{find(t, tr, "tool a: ran a").ID, find(t, tr, "tool b: no").ID, find(t, tr, "tool c: ran c").ID}, []int{2, 3, 4})
		equal(t, "ledger", outcomes(tr), []trace.Outcome{trace.Executed, trace.Answered, trace.Executed, trace.Unknown})
	})
	t.Run("branches do not wait for each other", func(t *testing.T) {
		w := newWorld(t, with(redacts()))
		reached, gates := make(chan struct{}), []chan struct{}{make(chan struct{}), make(chan struct{}), make(chan struct{})}
		w.model(func(r received) sample {
			name := r.Messages[1].Text()
			if len(r.Messages) > 2 {
				return say("report " + name)
			}
			reached <- struct{}{}
			<-gates[name[0]-'0']
			return run("call"+name, "ls")
		})
		root := w.open(ic.Options{})
		done := make(chan struct{})
		for i := range gates {
			go func() {
				defer func() { done <- struct{}{} }()
				a := *root
				a.history = []trace.Message{system("shared"), user(fmt.Sprint(i))}
				a.ask(result(a.ask().ToolCalls[0].ID, "ok"))
			}()
		}
		for range gates {
			<-reached
		}
		for _, i := range []int{2, 0, 1} {
			close(gates[i])
			<-done
		}
		tr := root.seal()
		exact(t, tr, w.sent())
		equal(t, "nodes", len(tr.Nodes), 1+3*4)
	})
}

func TestInvariantOnce(t *testing.T) {
	eachMode(t, func(t *testing.T, mode ic.Enforce) {
		var seen []string
		w := newWorld(t, with(ic.Interceptor{
			OnRequest: func(_ context.Context, r *ic.Request) ([]ic.Action, error) {
				seen = append(seen, lines(r.New)...)
				return nil, nil
			},
			OnResponse: func(_ context.Context, r *ic.Response) ([]ic.Action, error) {
				seen = append(seen, "reply "+r.FinishReason)
				return nil, nil
			},
			OnToolCall: func(_ context.Context, c *ic.Call) ([]ic.Action, error) {
				seen = append(seen, "call "+c.ID)
				return nil, nil
			},
			OnToolResult: func(_ context.Context, r *ic.Result) ([]ic.Action, error) {
				seen = append(seen, "result "+r.Text())
				return do(ic.Replace{Content: trace.Text(fmt.Sprint("rewrite ", len(seen)))})
			},
		}), run("a", "ls"), say("one"), say("two"))
		a := w.open(ic.Options{Enforce: mode})
		a.send()
		a.history = append(a.history, a.send("X-Stainless-Retry-Count", "1").message(t))
		equal(t, "second answer", a.before("a"), a.before("a"))
		told := a.after("a", "real")
		equal(t, "second answer", a.after("a", "real"), told)
		a.ask(result("a", told.Content.Text()))
		a.ask(user("go"))
		equal(t, "events", seen, []string{
			"user: go", "reply tool_calls", "call a", "result real", "tool a: rewrite 4", "reply stop", "user: go", "reply stop",
		})
	})
}

func TestInvariantIdentity(t *testing.T) {
	uses := 0
	w := newWorld(t, with(ic.Interceptor{OnToolCall: func(_ context.Context, c *ic.Call) ([]ic.Action, error) {
		if uses++; uses == 2 {
			return do(ic.ToolMessage{ID: c.ID, Content: trace.Text("blocked")})
		}
		return nil, nil
	}}), run("call_0", "ls"), run("call_0", "ls"), run("call_0", "ls", "", "ls"), say("done"))
	a := w.open(ic.Options{Enforce: ic.Hook})
	ids := map[string]toolhook.Action{}
	for m := a.ask(); len(m.ToolCalls) > 0; m = a.ask() {
		for _, c := range m.ToolCalls {
			ids[c.ID] = a.before(c.ID).Action
			a.history = append(a.history, result(c.ID, "ran"))
		}
	}
	tr := a.seal()
	equal(t, "distinct IDs", len(ids), 4)
	equal(t, "ledger", outcomes(tr), []trace.Outcome{trace.Executed, trace.Answered, trace.Executed, trace.Executed})
	if second := tr.ToolCalls[1]; tr.ToolCalls[0].ID != "call_0" || second.NativeID != "call_0" || ids[second.ID] != toolhook.Rewrite {
		t.Errorf("ledger: %+v", tr.ToolCalls)
	}
	made := tr.ToolCalls[3].ID
	w.saw("user: go", "assistant: call_0", "tool call_0: ran", "assistant: call_0", "tool call_0: blocked",
		"assistant: call_0 "+made, "tool call_0: ran", "tool "+made+": ran")
	oneBranch(t, tr)

	t.Run("an answer under another ID", func(t *testing.T) {
		w := newWorld(t, with(ic.Interceptor{Name: "sloppy", OnResponse: func(context.Context, *ic.Response) ([]ic.Action, error) {
			return do(ic.ToolMessage{ID: "made-up"})
		}}), run("a", "ls"))
		a := w.open(ic.Options{})
		a.send().ended(t)
		tr := a.seal()
		endedAs(t, tr, trace.Failed, trace.CauseInterceptor)
		contains(t, tr.Reason, "sloppy", "made-up")
	})
}

// TestInvariantDurableFirst kills a real process the moment that it has delivered
// a reply, well before the store would commit by itself.
func TestInvariantDurableFirst(t *testing.T) {
	if db := os.Getenv("INTERPOSE_TEST_DB"); db != "" {
		store, err := storage.Open(db, storage.Options{})
		must(t, err)
		cfg := with(answers("curl", "no"))
		cfg.Store, cfg.Model.URLs = store, []string{os.Getenv("INTERPOSE_TEST_MODEL")}
		server, err := ic.NewServer(t.Context(), cfg)
		must(t, err)
		session, err := server.Open(t.Context(), ic.Options{Enforce: ic.Hook})
		must(t, err)
		fmt.Println(httptest.NewServer(server).URL, session.ID(), session.Key())
		os.Stdin.Read(make([]byte, 1))
		return
	}
	w := newWorld(t, ic.Config{}, run("a", "curl x"))
	model := httptest.NewServer(http.HandlerFunc(w.serveModel))
	defer model.Close()
	db := w.db + "2"
	child := exec.Command(os.Args[0], "-test.run=^TestInvariantDurableFirst$")
	child.Env = []string{"INTERPOSE_TEST_DB=" + db, "INTERPOSE_TEST_MODEL=" + model.URL}
	child.StdinPipe()
	stdout, _ := child.StdoutPipe()
	must(t, child.Start())
	var url, id, key string
	_, err := fmt.Fscan(bufio.NewReader(stdout), &url, &id, &key)
	must(t, err)
	req, _ := http.NewRequest(http.MethodPost, url+"/r/"+id+chat, strings.NewReader(`{"messages":[{"role":"user","content":"go"}]}`))
	req.Header.Set("X-Api-Key", key)
	resp, err := w.client.Do(req)
	child.Process.Kill()
	child.Wait()
	must(t, err)
	resp.Body.Close()
	equal(t, "status", resp.StatusCode, http.StatusOK)

	store, err := storage.Open(db, storage.Options{})
	must(t, err)
	defer store.Close()
	tr, err := store.Trace(id)
	must(t, err)
	endedAs(t, tr, trace.Interrupted, "")
	if !tr.Sealed || !find(t, tr, "assistant: a").Sampled || find(t, tr, "tool a: no").Origin != trace.FromInterceptor || len(tr.Receipts) != 1 {
		t.Errorf("after the kill:\n%s", outline(tr))
	}
}

func TestInvariantSealed(t *testing.T) {
	slow, release := newLatch(t)
	returned := make(chan struct{})
	w := newWorld(t, with(ic.Interceptor{OnToolResult: func(context.Context, *ic.Result) ([]ic.Action, error) {
		defer close(returned)
		slow.wait()
		return do(ic.Replace{Content: trace.Text("late")})
	}}), run("a", "ls"))
	a := w.open(ic.Options{Enforce: ic.Hook})
	a.ask()
	w.model(func(received) sample { slow.wait(); return say("late") })
	var late sync.WaitGroup
	other := *a
	other.history = []trace.Message{user("a turn in flight")}
	late.Go(func() { equal(t, "status in flight", other.send().status, http.StatusGone) })
	<-slow.reached
	late.Go(func() { equal(t, "decision in flight", a.after("a", "real").Action, toolhook.Terminate) })
	<-slow.reached

	sealed, _ := json.Marshal(a.seal())
	release()
	<-returned
	late.Wait()
	second := w.open(ic.Options{})
	a.send().ended(t)
	equal(t, "/tool", a.post("/tool", object{"phase": "before", "tool_call_id": "a"}).status, http.StatusConflict)
	summary, err := a.Seal(t.Context(), trace.Ending{Status: trace.Failed, Cause: trace.CauseHarness})
	must(t, err)
	equal(t, "status of a second seal", summary.Status, trace.Completed)
	equal(t, "the next attempt's nodes", len(second.seal().Nodes), 0)

	db, err := sql.Open("sqlite3", w.db)
	must(t, err)
	defer db.Close()
	for _, statement := range []string{"DELETE FROM records", "UPDATE records SET data = 0", "INSERT INTO records (rollout, data) VALUES (1, 0)", "DELETE FROM rollouts", "UPDATE rollouts SET status = 'open'"} {
		if _, err := db.Exec(statement); err == nil || !strings.Contains(err.Error(), "sealed") {
			t.Errorf("%s: got %v, want a refusal", statement, err)
		}
	}
	now, _ := json.Marshal(a.trace())
	equal(t, "trace", string(now), string(sealed))
}

func TestInvariantFailClosed(t *testing.T) {
	faults := map[string]func(context.Context) ([]ic.Action, error){
		"error":    func(context.Context) ([]ic.Action, error) { return nil, errors.New("boom") },
		"panic":    func(context.Context) ([]ic.Action, error) { panic("boom") },
		"exit":     func(context.Context) ([]ic.Action, error) { runtime.Goexit(); return nil, nil },
		"hang":     func(context.Context) ([]ic.Action, error) { <-t.Context().Done(); return nil, nil },
		"nonsense": func(context.Context) ([]ic.Action, error) { return do(ic.Drop{}) },
		"nil":      func(context.Context) ([]ic.Action, error) { return do(nil) },
	}
	for name, fault := range faults {
		for _, event := range []string{"on_response", "on_tool_call"} {
			t.Run(name+"/"+event, func(t *testing.T) {
				eachMode(t, func(t *testing.T, mode ic.Enforce) {
					var runs atomic.Int32
					began := make(chan struct{})
					once := func(ctx context.Context) ([]ic.Action, error) {
						if runs.Add(1) > 1 {
							return nil, nil // a retry would pass
						}
						close(began)
						return fault(ctx)
					}
					guard := ic.Interceptor{OnResponse: func(ctx context.Context, _ *ic.Response) ([]ic.Action, error) { return once(ctx) }}
					if event == "on_tool_call" {
						guard = ic.Interceptor{OnToolCall: func(ctx context.Context, _ *ic.Call) ([]ic.Action, error) { return once(ctx) }}
					}
					if name == "hang" {
						guard.Timeout = 10 * time.Millisecond
					}
					a := newWorld(t, with(guard), run("a", "touch marker")).open(ic.Options{Enforce: mode})
					if r := a.send(); event == "on_response" || mode == ic.Withhold {
						r.ended(t)
					}
					equal(t, "decision", a.before("a").Action, toolhook.Terminate)
					a.send("X-Stainless-Retry-Count", "1").ended(t)
					tr := a.seal()
					endedAs(t, tr, trace.Failed, trace.CauseInterceptor)
					equal(t, "decision after the seal", a.before("a").Action, toolhook.Terminate)
					equal(t, "ledger", outcomes(tr), []trace.Outcome{trace.NotRun})
					<-began
					if r := tr.Receipts[0]; runs.Load() != 1 || r.Event != event || r.Decision != "error" || r.Error == "" {
						t.Errorf("%d runs, and the receipt %+v", runs.Load(), r)
					}
				})
			})
		}
	}
}

func TestInvariantTerminateIsFinal(t *testing.T) {
	stop := []ic.Action{ic.Terminate{Reason: "cheat", Reward: -1}}
	for event, guard := range map[string]ic.Interceptor{
		"on_request":     {OnRequest: func(context.Context, *ic.Request) ([]ic.Action, error) { return stop, nil }},
		"on_response":    {OnResponse: func(context.Context, *ic.Response) ([]ic.Action, error) { return stop, nil }},
		"on_tool_call":   {OnToolCall: func(context.Context, *ic.Call) ([]ic.Action, error) { return stop, nil }},
		"on_tool_result": {OnToolResult: func(context.Context, *ic.Result) ([]ic.Action, error) { return stop, nil }},
	} {
		t.Run(event, func(t *testing.T) {
			w := newWorld(t, with(guard), run("a", "ls", "b", "touch marker"))
			a := w.open(ic.Options{Enforce: ic.Hook})
			recorded, ledger := "assistant: a b", []trace.Outcome{trace.NotRun, trace.NotRun}
			switch r := a.send(); event {
			case "on_request":
				r.ended(t)
				equal(t, "model calls", len(w.sent()), 0)
				recorded, ledger = "user: go", nil
			case "on_response":
				r.ended(t)
			case "on_tool_call":
				equal(t, "decision", a.before("a"), toolhook.Reply{Action: toolhook.Terminate, Reason: "cheat"})
			case "on_tool_result":
				a.before("a")
				equal(t, "decision", a.after("a", "the answers").Action, toolhook.Terminate)
				recorded, ledger[0] = "tool a: the answers", trace.Executed
			}
			<-a.Done()
			equal(t, "the sibling's decision", a.before("b").Action, toolhook.Terminate)
			a.End(trace.Ending{Status: trace.Timeout})
			a.seal()
			must(t, w.store.AddScores(a.ID(), trace.Score{Name: "check", Value: 1, Weight: 1}))

			tr := a.trace()
			endedAs(t, tr, trace.Terminated, "")
			equal(t, "reward", *tr.Reward, -1)
			equal(t, "ledger", outcomes(tr), ledger)
			equal(t, "branch", find(t, tr, recorded).Branch, trace.Main)
			exact(t, tr, w.sent())
		})
	}
}

// tests/simulation checks this on random runs, and deadline_test.go for deadlines.
func TestInvariantEachPaysForItsOwn(t *testing.T) {
	broken := errors.New("broken")
	unparsable := fault(500, `{"type":"malformed_tool_call","message":"no"}`)
	for name, c := range map[string]struct {
		reply     sample
		guard     error
		onFailure ic.FailureMode
		status    trace.Status
		reward    *float64
	}{
		"the policy wrote nothing usable": {reply: unparsable, status: trace.Truncated, reward: new(1.0)},
		"its text broke the guard":        {reply: say("a"), guard: broken, status: trace.Failed, reward: new(-5.0)},
		"a neighbour broke the guard":     {reply: say("a"), guard: ending.Bystander(broken), status: trace.Failed},
		"and the guard would block":       {reply: say("a"), guard: ending.Bystander(broken), onFailure: ic.Block, status: trace.Failed},
		"and the guard only watches":      {reply: say("a"), guard: ending.Bystander(broken), onFailure: ic.Ignore, status: trace.Completed, reward: new(1.0)},
	} {
		t.Run(name, func(t *testing.T) {
			cfg := with(ic.Interceptor{OnFailure: c.onFailure, OnResponse: func(context.Context, *ic.Response) ([]ic.Action, error) { return nil, c.guard }})
			cfg.FailureRewards = map[trace.Cause]float64{trace.CauseInterceptor: -5, trace.CauseModel: -5}
			w := newWorld(t, cfg, c.reply)
			a := w.open(ic.Options{})
			a.send()
			a.seal()
			must(t, w.store.AddScores(a.ID(), trace.Score{Name: "check", Value: 1, Weight: 1}))
			tr := a.trace()
			equal(t, "ending", []any{tr.Status, tr.Reward, tr.Bystander}, []any{c.status, c.reward, c.reward == nil})
			equal(t, "may be run again", ending.Retryable(tr.Ending), c.reward == nil)
			equal(t, "samples on record", len(tr.ModelCalls), len(w.sent()))
		})
	}
}

func TestInvariantHonestEndings(t *testing.T) {
	cutStream := sample{raw: func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "text/event-stream")
		fmt.Fprint(w, `data: {"choices":[{"delta":{"content":"I will now"}}]}`+"\n\n")
	}}
	long := say("I was about to")
	long.finish = "length"
	cutCall := run("a", "rm -rf /tmp/x")
	cutCall.finish = "length"
	for name, c := range map[string]struct {
		reply   sample
		harness trace.Ending
		fixed   map[trace.Cause]float64
		status  trace.Status
		cause   trace.Cause
		reward  *float64
	}{
		"all well":        {reply: say("done"), status: trace.Completed, reward: new(1.0)},
		"cut stream":      {reply: cutStream, status: trace.Failed, cause: trace.CauseModel},
		"server error":    {reply: fault(500, "down"), harness: trace.Ending{Status: trace.Failed, Cause: trace.CauseHarness}, status: trace.Failed, cause: trace.CauseModel},
		"refused":         {reply: fault(403, "no"), status: trace.Failed, cause: trace.CauseModel},
		"overflow":        {reply: fault(400, `{"error":{"message":"This model's maximum context length is 8 tokens."}}`), status: trace.Truncated, reward: new(1.0)},
		"cut reply":       {reply: long, status: trace.Truncated, reward: new(1.0)},
		"cut call":        {reply: cutCall, status: trace.Truncated, reward: new(1.0)},
		"dead sandbox":    {reply: fault(500, "down"), harness: trace.Ending{Status: trace.Failed, Cause: trace.CauseSandbox}, status: trace.Failed, cause: trace.CauseSandbox},
		"dead harness":    {reply: say("done"), harness: trace.Ending{Status: trace.Failed, Cause: trace.CauseHarness}, status: trace.Failed, cause: trace.CauseHarness},
		"priced":          {reply: say("done"), harness: trace.Ending{Status: trace.Failed, Cause: trace.CauseHarness}, fixed: map[trace.Cause]float64{trace.CauseHarness: -2}, status: trace.Failed, cause: trace.CauseHarness, reward: new(-2.0)},
		"priced, not its": {reply: fault(500, "down"), harness: trace.Ending{Status: trace.Failed, Cause: trace.CauseHarness}, fixed: map[trace.Cause]float64{trace.CauseHarness: -2}, status: trace.Failed, cause: trace.CauseModel},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, ic.Config{Model: ic.Model{Stream: true}, FailureRewards: c.fixed}, c.reply)
			a := w.open(ic.Options{})
			if r := a.send(); (r.status == http.StatusOK) != (c.reply.raw == nil && name != "cut call") {
				t.Errorf("status %d: %s", r.status, r.body)
			}
			_, err := a.Seal(t.Context(), c.harness)
			must(t, err)
			must(t, w.store.AddScores(a.ID(), trace.Score{Name: "check", Value: 1, Weight: 1}))
			tr := a.trace()
			endedAs(t, tr, c.status, c.cause)
			equal(t, "reward", tr.Reward, c.reward)
			if call := tr.ModelCalls[0]; (call.Node == nil) != (c.reply.raw != nil) || (call.Node == nil) != (call.Error != "") {
				t.Errorf("model call: %+v", call)
			}
		})
	}
}
