package interception_test

import (
	"context"
	"errors"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	ic "github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/storage"
	"github.com/interpose/interpose/toolhook"
	"github.com/interpose/interpose/trace"
)

func onCall(f func(*ic.Call) ic.Action) ic.Interceptor {
	return ic.Interceptor{OnToolCall: func(_ context.Context, c *ic.Call) ([]ic.Action, error) {
		if action := f(c); action != nil {
			return do(action)
		}
		return nil, nil
	}}
}

func asks() ic.Interceptor {
	return onCall(func(*ic.Call) ic.Action { return ic.Ask{Question: "Sure?"} })
}

func TestPersonAnswersForTheCallAsItWouldRun(t *testing.T) {
	eachMode(t, func(t *testing.T, mode ic.Enforce) {
		cfg := with(asks(), onCall(func(c *ic.Call) ic.Action {
			return map[string]ic.Action{
				"changed": ic.Arguments{JSON: `{"command":"yes"}`},
				"blocked": ic.ToolMessage{ID: c.ID, Content: trace.Text("never")},
			}[c.Command()]
		}))
		var asked []string
		cfg.Approve = func(_ context.Context, q ic.Question) (ic.Approval, error) {
			asked = append(asked, q.Interceptor+" "+q.Text+" "+q.Call.Command())
			if q.Call.Command() == "broken" {
				return ic.Approval{Allow: true}, errors.New("the pager is down")
			}
			return ic.Approval{Allow: q.Call.Command() == "yes", Reason: "I said " + q.Call.Command()}, nil
		}
		w := newWorld(t, cfg, run("a", "changed", "b", "no", "c", "blocked", "d", "broken"), say("done"))
		a := w.open(ic.Options{Enforce: mode})
		var results []trace.Message
		for _, call := range a.ask().ToolCalls {
			text := "ran"
			if mode == ic.Hook && a.before(call.ID).Action != toolhook.Allow {
				text = "denied"
			}
			results = append(results, result(call.ID, text))
		}
		a.ask(results...)
		w.saw("user: go", "assistant: a b c d", "tool a: ran", "tool b: I said no", "tool c: never", "tool d: Nobody approved this call, so it was not run.")
		equal(t, "questions", asked, []string{"guard0 Sure? yes", "guard0 Sure? no", "guard0 Sure? broken"})

		var kept []string
		for _, r := range a.seal().Receipts {
			if r.Approval != nil {
				kept = append(kept, strings.Join([]string{r.Decision, r.Approval.Question, r.Approval.Answer, r.Reason}, "|"))
			}
		}
		equal(t, "receipts", kept, []string{"ask|Sure?|allowed|I said yes", "ask|Sure?|denied|I said no", "ask|Sure?|none|", "ask|Sure?|none|"})
	})
}

func TestAskWithNobodyToAskDenies(t *testing.T) {
	w := newWorld(t, with(asks()), run("a", "ls"), say("done"))
	a := w.open(ic.Options{})
	equal(t, "reply", a.ask().Text(), "done")
	w.saw("user: go", "assistant: a", "tool a: Sure?")
	equal(t, "decision", a.seal().Receipts[0].Decision, "answer")
}

// The times are those of synctest's clock, which jumps.
func TestWaitForAPersonStopsOnlyThatRolloutsClock(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cfg := with(asks())
		cfg.ApprovalTimeout = time.Hour
		cfg.Approve = func(ctx context.Context, _ ic.Question) (ic.Approval, error) {
			<-ctx.Done()
			return ic.Approval{}, ctx.Err()
		}
		var err error
		cfg.Store, err = storage.Open(filepath.Join(t.TempDir(), "t.db"), storage.Options{})
		must(t, err)
		defer cfg.Store.Close()
		server, err := ic.NewServer(t.Context(), cfg)
		must(t, err)
		defer server.Close(t.Context())
		open := func() (*ic.Session, chan string) {
			session, err := server.Open(t.Context(), ic.Options{Timeout: time.Minute})
			must(t, err)
			return session, make(chan string, 1)
		}
		askAbout := func(s *ic.Session, reply chan<- string) {
			req := httptest.NewRequest(http.MethodPost, s.Path()+"/tool", strings.NewReader(`{"phase":"before","tool_call_id":"a","name":"bash","arguments":{}}`))
			req.Header.Set("X-Api-Key", s.Key())
			rec := httptest.NewRecorder()
			server.ServeHTTP(rec, req)
			reply <- rec.Body.String()
		}
		began := time.Now()
		held, heldReply := open()
		stopped, stoppedReply := open()
		other, _ := open()
		part, done := held.Part(t.Context(), 30*time.Second)
		defer done()
		go askAbout(held, heldReply)
		go askAbout(stopped, stoppedReply)

		<-other.Done()
		equal(t, "the deadline of a rollout that asks nothing", time.Since(began), time.Minute)
		stopped.End(trace.Ending{Status: trace.Interrupted})
		equal(t, "an ending frees the call, unrun", strings.Contains(<-stoppedReply, `"terminate"`), true)

		equal(t, "silence denies", strings.Contains(<-heldReply, "Nobody approved"), true)
		<-part.Done()
		equal(t, "the end of the part", time.Since(began), time.Hour+30*time.Second)
		<-held.Done()
		equal(t, "the deadline", time.Since(began), time.Hour+time.Minute)
		equal(t, "status", held.Ending().Status, trace.Timeout)
	})
}
