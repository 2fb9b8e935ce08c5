package interception_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"

	ic "github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/trace"
)

func total(r *ic.Rollout) int {
	n, _ := r.State.LoadOrStore("total", 0)
	return n.(int)
}

// till is an environment whose tool adds to a total, which is the reward. Its user
// wants the total to be at least wanted.
func till(wanted int) *ic.Environment {
	return &ic.Environment{
		Tools: []ic.Tool{{
			Name: "add", Parameters: json.RawMessage(`{"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}`),
			Run: func(_ context.Context, c *ic.Call) ([]ic.Action, error) {
				var args struct{ N int }
				_ = json.Unmarshal([]byte(c.RawArguments), &args)
				if args.N < 0 {
					return nil, errors.New("the till is broken")
				}
				c.Rollout.State.Store("total", total(c.Rollout)+args.N)
				return do(ic.ToolMessage{ID: c.ID, Content: trace.Text(fmt.Sprint("secret ", total(c.Rollout)))})
			},
		}},
		User: &ic.User{Reply: func(_ context.Context, r *ic.Response) ([]ic.Action, error) {
			if total(r.Rollout) >= wanted {
				return nil, nil
			}
			return do(ic.Continue{Text: "more than " + r.Text})
		}},
		ScoreName: "total",
		Score: func(_ context.Context, r *ic.Rollout, _ *trace.Trace) ([]trace.Score, error) {
			return []trace.Score{{Name: "total", Value: float64(total(r)), Weight: 1}}, r.Context().Err()
		},
		Save: func(r *ic.Rollout) (json.RawMessage, error) {
			if total(r) == 13 {
				return nil, errors.New("it is unlucky")
			}
			return json.Marshal(total(r))
		},
		Restore: func(r *ic.Rollout, state json.RawMessage) error {
			var n int
			err := json.Unmarshal(state, &n)
			r.State.Store("total", n)
			return err
		},
	}
}

func in(env *ic.Environment, interceptors ...ic.Interceptor) ic.Config {
	cfg := with(interceptors...)
	cfg.Environment = env
	return cfg
}

// and adds a call to a reply.
func (s sample) and(id, name, arguments string) sample {
	s.ToolCalls, s.finish = append(s.ToolCalls, trace.ToolCall{ID: id, Name: name, Arguments: arguments}), "tool_calls"
	return s
}

func add(id string, n int) sample { return run().and(id, "add", fmt.Sprintf(`{"n": %d}`, n)) }

func offered(r received) (names []string) {
	tools, _ := r.body["tools"].([]any)
	for _, tool := range tools {
		names = append(names, tool.(object)["function"].(object)["name"].(string))
	}
	return names
}

func TestServedCallsPassTheInterceptorsLikeAnyOther(t *testing.T) {
	eachMode(t, func(t *testing.T, mode ic.Enforce) {
		var fresh []trace.Message
		watcher := ic.Interceptor{OnRequest: func(_ context.Context, r *ic.Request) (actions []ic.Action, _ error) {
			contains(t, string(r.Tools), `"bash"`, `"add"`)
			fresh = append(fresh, r.New...)
			for i, m := range r.New {
				if m.Text() == "*** 1" || m.Text() == "*** 11" {
					actions = append(actions, ic.Replace{Index: i, Content: trace.Text(m.Text() + "!")})
				}
			}
			return actions, nil
		}}
		guard := onCall(func(c *ic.Call) ic.Action {
			return map[string]ic.Action{"c": ic.Arguments{JSON: `{"n": 10}`}, "d": ic.ToolMessage{ID: "d", Content: trace.Text("no")}}[c.ID]
		})
		notes := ic.Interceptor{OnToolResult: func(_ context.Context, r *ic.Result) ([]ic.Action, error) {
			return do(ic.Note{Text: "after " + r.Call.ID})
		}}
		w := newWorld(t, in(till(2), watcher, guard, redacts(), notes),
			add("a", 1), say("one"), run("b", "ls").and("c", "add", `{"n": 2}`).and("d", "add", `{"n": 100}`), say("done"))
		a := w.open(ic.Options{Enforce: mode})
		equal(t, "what the agent ran", work(a, "monday"), []string{`{"command":"ls"}`})
		w.saw("system: today is monday", "user: my secret task", "assistant: a", "tool a: *** 1!", "user: after a", "assistant: one", "user: more than one",
			"assistant: b c d", "tool b: *** output", "tool c: *** 11!", "tool d: no", "user: after b", "user: after c")
		equal(t, "what was new", lines(fresh)[2:], []string{"tool a: *** 1", "user: more than one", "tool c: *** 11", "tool b: *** output"})
		equal(t, "tools", offered(w.sent()[3]), []string{"bash", "add"})

		tr := a.seal()
		exact(t, tr, w.sent())
		oneBranch(t, tr)
		equal(t, "reward", tr.Reward, new(11.0))
		equal(t, "outcomes", outcomes(tr), []trace.Outcome{trace.Executed, trace.Executed, trace.Executed, trace.Answered})
		equal(t, "the user's origin", find(t, tr, "user: more than one").Origin, trace.FromEnvironment)
		equal(t, "interventions of the environment", tr.Interventions["add"]+tr.Interventions["user"], 0)
		equal(t, "the state is freed", a.Rollout().Context().Err(), context.Canceled)
	})
}

func TestBadArgumentsAreAResultAndAnErrorIsTheEnvironmentsFault(t *testing.T) {
	bad := run().and("a", "add", `{"n": "x"}`).and("b", "add", ``).and("c", "add", `{"n": 1`).and("d", "sub", `{}`)
	w := newWorld(t, in(till(0), pays()), bad, add("e", -1).and("f", "add", `{"n": 1}`))
	a := w.open(ic.Options{})
	delete(a.settings, "tools")
	a.send().ended(t)
	w.saw("user: go", "assistant: a b c d",
		"tool a: Invalid arguments for add: at '/n': got string, want integer",
		"tool b: Invalid arguments for add: missing property 'n'",
		"tool c: Invalid arguments for add: they are not valid JSON: unexpected end of JSON input",
		`tool d: There is no tool named "sub".`)
	tr := a.seal()
	endedAs(t, tr, trace.Failed, trace.CauseEnvironment)
	contains(t, tr.Reason, "tool add failed: the till is broken")
	equal(t, "reward", tr.Reward, nil)
	equal(t, "the last calls", outcomes(tr)[4:], []trace.Outcome{trace.Unknown, trace.NotRun})
}

func TestOnlyTheRolloutsLimitsCapTheUser(t *testing.T) {
	env := till(1)
	heard := 0
	env.User.Reply = func(context.Context, *ic.Response) ([]ic.Action, error) {
		if heard++; heard > 502 {
			return nil, nil
		}
		return do(ic.Continue{Text: "?"})
	}
	w := newWorld(t, in(env), say("!"))
	a := w.open(ic.Options{MaxTurns: 20})
	a.send().ended(t)
	tr := a.seal()
	endedAs(t, tr, trace.Truncated, "")
	equal(t, "turns and reward", fmt.Sprint(tr.Turns, *tr.Reward), "20 0")

	heard = 0
	w.skim = func(rw http.ResponseWriter, _ *http.Request) {
		fmt.Fprint(rw, `{"choices": [{"message": {"role": "assistant", "content": "!"}, "finish_reason": "stop"}]}`)
	}
	a = w.open(ic.Options{})
	a.ask()
	equal(t, "turns", a.seal().Turns, 503)
}

func TestHelpersDoNotMeetTheUser(t *testing.T) {
	w := newWorld(t, in(till(1)), run("a", "delegate"), say("helped"))
	a := w.open(ic.Options{})
	a.ask()
	helper := func(tools []string, body object, headers ...string) {
		t.Helper()
		body["messages"] = []trace.Message{user(fmt.Sprint("help ", len(w.sent())))}
		equal(t, "reply", a.post(chat, body, headers...).message(t).Text(), "helped")
		equal(t, "tools", offered(w.sent()[len(w.sent())-1]), tools)
	}
	helper(nil, object{})
	helper([]string{"bash"}, object{"tools": bashTool}, "X-Interpose-Branch", "side")
	helper([]string{"bash", "add"}, object{"tools": bashTool}, "X-Interpose-Agent", "second")
	helper([]string{"bash", "add"}, object{"tools": bashTool})

	w.play(say("none"), add("b", 1), say("done"))
	equal(t, "reply", a.ask(result("a", "helped")).Text(), "done")
}

func TestARolloutThatNeverMetItsEnvironmentHasNoReward(t *testing.T) {
	a := newWorld(t, in(till(1)), say("hi")).open(ic.Options{Profile: "claude"})
	a.tellWithoutTools(user("go"))
	endedAs(t, a.seal(), trace.Failed, trace.CauseEnvironment)
}

func TestAFullContextEndsTurnsThatTheAgentCannotCompact(t *testing.T) {
	a := newWorld(t, in(till(1)), add("a", 1), fault(400, `{"error": {"message": "This model's maximum context length is 8 tokens"}}`)).open(ic.Options{})
	a.send().ended(t)
	tr := a.seal()
	endedAs(t, tr, trace.Truncated, "")
	equal(t, "reward", tr.Reward, new(1.0))
}

func TestARetryDoesNotRunAToolAgain(t *testing.T) {
	cfg := in(till(1))
	cfg.Model.Retries = -1
	w := newWorld(t, cfg, add("a", 1), fault(500, "down"), say("done"))
	a := w.open(ic.Options{})
	a.send()
	a.ask()
	w.saw("user: go", "assistant: a", "tool a: secret 1")
	equal(t, "reward", a.seal().Reward, new(1.0))
}

func TestAClashOfNamesIsRefused(t *testing.T) {
	env := till(0)
	env.Tools[0].Name = "bash"
	w := newWorld(t, in(env), say("hi"))
	_, err := w.server.Open(t.Context(), ic.Options{Profile: "bash"})
	contains(t, fmt.Sprint(err), `the agent has a tool named "bash"`)

	a := w.open(ic.Options{}) // whose tools show only in its request
	a.send().ended(t)
	endedAs(t, a.seal(), trace.Failed, trace.CauseEnvironment)
	equal(t, "requests to the model", len(w.sent()), 0)
}

func TestAForkHasTheStateOfItsTurn(t *testing.T) {
	eachMode(t, func(t *testing.T, mode ic.Enforce) {
		// Every kind of event changes the total, so one that is lost or repeated shows.
		count := func(r *ic.Rollout, n int) ([]ic.Action, error) {
			r.State.Store("total", total(r)+n)
			return nil, nil
		}
		counter := ic.Interceptor{
			OnStart:      func(_ context.Context, r *ic.Rollout) error { _, err := count(r, 1e8); return err },
			OnRequest:    func(_ context.Context, r *ic.Request) ([]ic.Action, error) { return count(r.Rollout, 1e3) },
			OnResponse:   func(_ context.Context, r *ic.Response) ([]ic.Action, error) { return count(r.Rollout, 1e4) },
			OnToolCall:   func(_ context.Context, c *ic.Call) ([]ic.Action, error) { return count(c.Rollout, 1e5) },
			OnToolResult: func(_ context.Context, r *ic.Result) ([]ic.Action, error) { return count(r.Rollout, 1e6) },
		}
		replies := []sample{add("a", 1), say("one"), run("b", "ls").and("c", "add", `{"n": 2}`), run("d", "ls"), add("e", 4), say("done")}
		w := newWorld(t, in(till(104e6), counter, redacts()), replies...)
		a := w.open(ic.Options{Enforce: mode})
		work(a, "monday")
		original, prompts := a.seal(), w.sent()
		equal(t, "reward and turns", fmt.Sprint(int(*original.Reward), len(original.Replies())), "105566007 6")

		goOn := func(from *trace.Trace, turn int) *trace.Trace {
			w.calls = nil
			w.play(slices.Concat(replies[turn:], []sample{say("never")})...)
			fork := w.open(ic.Options{Enforce: mode, Replay: &ic.Replay{Trace: from, Turns: turn, Live: true}})
			work(fork, "monday")
			for i, sent := range w.sent() {
				equal(t, fmt.Sprint("prompt after turn ", turn+i), sent.body, prompts[turn+i].body)
			}
			tr := fork.seal()
			equal(t, fmt.Sprint("reward and samples after turn ", turn), fmt.Sprint(*tr.Reward, tr.Turns), fmt.Sprint(*original.Reward, 6-turn))
			return tr
		}
		for turn := range 7 {
			fork := goOn(original, turn)
			goOn(fork, max(0, turn-2))
			goOn(fork, turn)
			goOn(fork, min(6, turn+1))
		}
	})
}

func TestAForkWithoutItsStateIsRefused(t *testing.T) {
	w := newWorld(t, in(till(0)), add("a", 13), add("b", 1), say("done"))
	a := w.open(ic.Options{})
	a.ask()
	original := a.seal()
	refusal := func(w *world, turn int) string {
		_, err := w.server.Open(t.Context(), ic.Options{Replay: &ic.Replay{Trace: original, Turns: turn, Live: true}})
		return strings.TrimPrefix(fmt.Sprint(err), "<nil>")
	}
	contains(t, refusal(w, 1), "rollout.state was not saved there: it is unlucky")
	equal(t, "at other turns", refusal(w, 0)+refusal(w, 2), "")
	contains(t, refusal(newWorld(t, ic.Config{}, say("hi")), 2), "give --environment")
}
