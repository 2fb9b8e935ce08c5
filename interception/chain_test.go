package interception_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/rs/zerolog"

	ic "github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/trace"
)

func TestEachInterceptorSeesTheOneBefore(t *testing.T) {
	var all [][]string
	tags := func(name string, priority int) ic.Interceptor {
		return ic.Interceptor{
			Name: name, Priority: priority,
			OnRequest: func(_ context.Context, r *ic.Request) ([]ic.Action, error) {
				var messages []trace.Message
				for _, m := range r.Messages() {
					messages = append(messages, *m)
				}
				all = append(all, lines(messages))
				return do(ic.Replace{Content: trace.Text(r.New[0].Text() + " " + name)})
			},
			OnToolCall: func(_ context.Context, c *ic.Call) ([]ic.Action, error) {
				if name == "b" {
					return do(ic.ToolMessage{ID: c.ID, Content: trace.Text("b saw " + c.Command())})
				}
				change, err := c.ReplaceCommand(c.Command() + " " + name)
				return []ic.Action{change}, err
			},
		}
	}
	w := newWorld(t, with(tags("b", 1), tags("c", 1), tags("a", 0)), run("x", "ls"))
	a := w.open(ic.Options{Enforce: ic.Hook})
	a.ask()
	w.saw("user: go a b c")
	equal(t, "conversations shown", all, [][]string{{"user: go"}, {"user: go a"}, {"user: go a b"}})
	equal(t, "answer", a.before("x").Content.Text(), "b saw ls a")
	tr := a.seal()
	equal(t, "original", tr.Nodes[0].Original.Text(), "go")
	var receipts []string
	for _, r := range tr.Receipts {
		receipts = append(receipts, fmt.Sprint(r.Interceptor, " ", r.Decision, " ", r.Node != nil, r.ToolCallID))
	}
	equal(t, "receipts", receipts, []string{"a rewrite true", "b rewrite true", "c rewrite true", "a rewrite falsex", "b answer falsex"})
}

func TestContinueIsHiddenAndBounded(t *testing.T) {
	cfg := with(ic.Interceptor{OnResponse: func(context.Context, *ic.Response) ([]ic.Action, error) {
		return do(ic.Continue{Text: "keep going"})
	}})
	var log strings.Builder
	cfg.Logger = zerolog.New(&log)
	w := newWorld(t, cfg)
	w.model(func(r received) sample { return say(fmt.Sprint("stop ", len(r.Messages)/2)) })
	a := w.open(ic.Options{})
	equal(t, "reply", a.ask().Text(), "stop 8")
	equal(t, "reply to the next prompt", a.ask(user("more")).Text(), "stop 17")
	tr := a.seal()
	exact(t, tr, w.sent())
	oneBranch(t, tr)
	equal(t, "replies delivered", len(tr.Replies()), 2)
	equal(t, "decisions at the limit", []string{tr.Receipts[7].Decision, tr.Receipts[8].Decision}, []string{"continue", "allow"})
	contains(t, tr.Receipts[8].Reason, "Continue had no effect", "8")
	contains(t, log.String(), `"level":"warn"`, "Continue had no effect")
}

func TestModelAndSamplingAreImposed(t *testing.T) {
	cfg := with(ic.Interceptor{OnRequest: func(_ context.Context, r *ic.Request) ([]ic.Action, error) {
		if len(r.Messages()) == 1 {
			return do(ic.Sampling{"temperature": 0.25})
		}
		return nil, nil
	}})
	cfg.Model.Name = "policy"
	w := newWorld(t, cfg, say("ok"))
	a := w.open(ic.Options{Sampling: ic.Sampling{"temperature": 1, "top_p": nil}})
	a.settings["temperature"], a.settings["top_p"], a.settings["seed"] = 0, 0.1, 7
	a.ask()
	a.ask(user("more"))
	for i, temperature := range []float64{0.25, 1} {
		body := w.sent()[i].body
		equal(t, "settings", []any{body["model"], body["temperature"], body["top_p"], body["seed"]}, []any{"policy", temperature, nil, 7.0})
	}
	call := a.seal().ModelCalls[0]
	equal(t, "recorded", []string{call.Model, string(call.Sampling)}, []string{"policy", `{"seed":7,"temperature":0.25}`})
}

func TestFailureModes(t *testing.T) {
	const notice = "Blocked: this could not be checked."
	boom := errors.New("boom")
	for name, c := range map[string]struct {
		guard ic.Interceptor
		saw   string
	}{
		"block a reply's calls": {ic.Interceptor{OnFailure: ic.Block, OnResponse: func(_ context.Context, r *ic.Response) ([]ic.Action, error) {
			return nil, map[bool]error{false: boom}[r.Stopping]
		}}, notice},
		"block a call":   {ic.Interceptor{OnFailure: ic.Block, OnToolCall: func(context.Context, *ic.Call) ([]ic.Action, error) { return nil, boom }}, notice},
		"block a result": {ic.Interceptor{OnFailure: ic.Block, OnToolResult: func(context.Context, *ic.Result) ([]ic.Action, error) { return nil, boom }}, notice},
		"block a message": {ic.Interceptor{OnFailure: ic.Block, OnRequest: func(_ context.Context, r *ic.Request) ([]ic.Action, error) {
			return nil, map[trace.Role]error{trace.Tool: boom}[r.New[0].Role]
		}}, notice},
		"ignore, and apply no part": {ic.Interceptor{OnFailure: ic.Ignore, OnToolResult: func(context.Context, *ic.Result) ([]ic.Action, error) {
			return do(ic.Replace{Content: trace.Text("half")}, ic.Continue{})
		}}, "real"},
	} {
		t.Run(name, func(t *testing.T) {
			var failures []string
			w := newWorld(t, with(c.guard, ic.Interceptor{OnError: func(_ context.Context, f *ic.Failure) error {
				failures = append(failures, f.Interceptor)
				return boom
			}}), run("a", "ls"), say("done"))
			a := w.open(ic.Options{})
			if m := a.ask(); len(m.ToolCalls) > 0 {
				a.ask(result("a", "real"))
			}
			w.saw("user: go", "assistant: a", "tool a: "+c.saw)
			equal(t, "failures observed", failures, []string{"guard0"})
			endedAs(t, a.seal(), trace.Completed, "")
		})
	}
}

func TestStartAndEnd(t *testing.T) {
	var rollout *ic.Rollout
	var a *agent
	w := newWorld(t, with(ic.Interceptor{
		OnStart: func(_ context.Context, r *ic.Rollout) error {
			if rollout = r; r.Group == "no start" {
				return errors.New("boom")
			}
			return nil
		},
		OnEnd: func(_ context.Context, e *ic.End) error {
			e.Rollout.Metric(string(e.Status), 1)
			if e.Rollout.Group == "no end" {
				return errors.New("leaked " + a.Key())
			}
			return e.Rollout.Context().Err()
		},
	}), say("ok"))

	a = w.open(ic.Options{})
	equal(t, "metrics", a.seal().Metrics, map[string]float64{"completed": 1})
	<-rollout.Context().Done()

	a = w.open(ic.Options{Header: trace.Header{Group: "no start"}})
	a.send().ended(t)
	endedAs(t, a.seal(), trace.Failed, trace.CauseInterceptor)

	a = w.open(ic.Options{Header: trace.Header{Group: "no end"}})
	tr := a.seal()
	endedAs(t, tr, trace.Failed, trace.CauseInterceptor)
	if want := "interceptor guard0 failed in on_end: leaked " + a.Key(); tr.Reason == want || len(tr.Reason) < 40 {
		t.Errorf("reason: %q", tr.Reason)
	}
}
