package interception_test

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/rs/zerolog"

	ic "github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/trace"
)

// The tests of this file play clients that interpose knows nothing about.

func assistant(text string) trace.Message { return say(text).Message }

// tell sends these messages, and leaves the history alone.
func (a *agent) tell(messages ...trace.Message) trace.Message {
	a.t.Helper()
	return a.post(chat, object{"messages": messages, "tools": bashTool}).message(a.t)
}

// tellWithoutTools is tell for a helper's call.
func (a *agent) tellWithoutTools(messages ...trace.Message) response {
	a.t.Helper()
	return a.post(chat, object{"messages": messages})
}

func sampledBranches(tr *trace.Trace) (branches []trace.Branch) {
	for _, n := range tr.Nodes {
		if n.Sampled {
			branches = append(branches, n.Branch)
		}
	}
	return branches
}

func TestInvariantTransparent(t *testing.T) {
	t.Run("a second attempt does not see the first", func(t *testing.T) {
		w := newWorld(t, ic.Config{}, say("one"), say("two"))
		a := w.open(ic.Options{})
		problem := object{"type": "text", "text": "Problem"}
		a.post(chat, object{"messages": []object{{"role": "user", "content": []object{problem}}}})
		a.post(chat, object{"messages": []object{{"role": "user", "content": []object{problem, {"type": "text", "text": "Use algebra."}}}}})
		w.saw("user: Problem\nUse algebra.")
	})
	t.Run("trimmed calls stay trimmed", func(t *testing.T) {
		w := newWorld(t, ic.Config{}, run("a", "ls", "b", "pwd"), say("done"))
		a := w.open(ic.Options{})
		a.ask()
		a.history[1].ToolCalls = a.history[1].ToolCalls[:1]
		a.ask(result("a", "x"))
		w.saw("user: go", "assistant: a", "tool a: x")
		equal(t, "branches", sampledBranches(a.seal()), []trace.Branch{trace.Main, trace.Main})
	})
	t.Run("a split turn that loses a piece later", func(t *testing.T) {
		w := newWorld(t, ic.Config{}, run("a", "ls", "b", "pwd"), say("done"))
		a := w.open(ic.Options{})
		a.ask()
		a.tell(user("go"), run("a", "ls").Message, result("a", "A"), run("b", "pwd").Message, result("b", "B"))
		a.tell(user("go"), run("a", "ls").Message, result("a", "A"), user("more"))
		w.saw("user: go", "assistant: a", "tool a: A", "user: more")
	})
	t.Run("the exact text beats a later sample with other spaces", func(t *testing.T) {
		const inside, outside = "if x:\n  a\n  b", "if x:\n  a\nb"
		w := newWorld(t, ic.Config{}, say(inside), say(outside), say("done"))
		a := w.open(ic.Options{})
		a.send()
		a.send()
		a.tell(user("go"), assistant(inside), user("run it"))
		w.saw("user: go", "assistant: "+inside, "user: run it")
		a.tell(system("moved"), user("go"), assistant(inside), user("run it"))
		w.saw("system: moved", "user: go", "assistant: "+inside, "user: run it")
	})
	t.Run("the client's own message keeps its spaces", func(t *testing.T) {
		w := newWorld(t, ic.Config{}, say("done"))
		a := w.open(ic.Options{})
		a.tell(user("go"), assistant("a b"), user("again"))
		a.tell(user("go"), assistant("ab"), user("again"))
		w.saw("user: go", "assistant: ab", "user: again")
	})
	t.Run("equal replies keep their own reasoning when they move", func(t *testing.T) {
		first, second := say("ok"), say("ok")
		first.Reasoning, second.Reasoning = "first", "second"
		w := newWorld(t, ic.Config{}, first, second, say("done"))
		a := w.open(ic.Options{})
		a.ask()
		a.ask(user("more"))
		a.tell(slices.Concat([]trace.Message{system("moved")}, a.history, []trace.Message{user("last")})...)
		got := w.sent()[2].Messages
		equal(t, "reasoning", []string{got[2].Reasoning, got[4].Reasoning}, []string{"first", "second"})
	})
	t.Run("an example in a prompt is not the model's turn", func(t *testing.T) {
		yes := say("Yes")
		yes.Reasoning = "private"
		w := newWorld(t, ic.Config{}, run("call_1", "ls"), yes)
		a := w.open(ic.Options{})
		a.send()
		a.send()
		examples := []trace.Message{system("Grade."), user("Example"), assistant("Yes"), user("Another"), run("call_1", "demo").Message, result("call_1", "x")}
		a.tellWithoutTools(examples...)
		equal(t, "sent", string(mustJSON(w.sent()[2].Messages)), string(mustJSON(examples)))
	})
	t.Run("a task without tools trains beside a helper with them", func(t *testing.T) {
		w := newWorld(t, ic.Config{}, say("one"), say("two"), run("a", "classify"))
		a := w.open(ic.Options{})
		delete(a.settings, "tools")
		a.ask()
		a.ask(user("output"))
		a.tell(user("Classify."))
		equal(t, "branches", sampledBranches(a.seal()), []trace.Branch{trace.Main, trace.Main, trace.Main})
	})
	t.Run("the fault of an unlabelled call counts", func(t *testing.T) {
		w := newWorld(t, ic.Config{}, say("notes"), fault(403, "broken"))
		a := w.open(ic.Options{})
		a.ask()
		a.tellWithoutTools(user("Write the answer."))
		endedAs(t, a.seal(), trace.Failed, trace.CauseModel)
	})
	t.Run("a helper's reply does not hide the task's fault", func(t *testing.T) {
		w := newWorld(t, ic.Config{}, say("one"), fault(403, "broken"), run("a", "classify"))
		a := w.open(ic.Options{})
		a.tellWithoutTools(user("go"))
		a.tellWithoutTools(user("go"), assistant("one"), user("output"))
		a.tell(user("Classify."))
		endedAs(t, a.seal(), trace.Failed, trace.CauseModel)
	})
	t.Run("a failed title is behind a task that went on", func(t *testing.T) {
		w := newWorld(t, ic.Config{}, fault(403, "broken"), say("done"))
		a := w.open(ic.Options{})
		a.tellWithoutTools(user("Write a title."))
		a.ask()
		a.ask(user("more"))
		endedAs(t, a.seal(), trace.Completed, "")
	})
	for name, c := range map[string]struct {
		next func(*agent)
		want trace.Status
	}{
		"a helper that is given the history": {func(a *agent) { a.tellWithoutTools(append(a.history, user("A title?"))...) }, trace.Failed},
		"a subagent": {func(a *agent) {
			a.post(chat, object{"messages": []trace.Message{user("errand")}, "tools": bashTool}, "X-Interpose-Branch", "subagent")
		}, trace.Failed},
		"the agent, with a new prompt": {func(a *agent) { a.tell(user("go, step 3")) }, trace.Completed},
	} {
		t.Run("after a fault comes "+name, func(t *testing.T) {
			a := newWorld(t, ic.Config{}, run("a", "ls"), fault(403, "broken"), say("done")).open(ic.Options{})
			a.history = append(a.history, a.send().message(t), result("a", "x"))
			a.send()
			c.next(a)
			equal(t, "status", a.seal().Status, c.want)
		})
	}
	t.Run("a declared label stands", func(t *testing.T) {
		a := newWorld(t, ic.Config{}, say("one"), say("two")).open(ic.Options{})
		a.send("X-Interpose-Branch", "main")
		a.send("X-Interpose-Branch", "main")
		equal(t, "branches", sampledBranches(a.seal()), []trace.Branch{trace.Main, trace.Main})
	})
}

func TestInvariantGuardedOrTold(t *testing.T) {
	t.Run("a denial outlasts a changing system prompt", func(t *testing.T) {
		w := newWorld(t, with(gatekeeper()), run("a", "curl"), run("b", "ls"), say("done"))
		a := w.open(ic.Options{})
		turn := a.tell(system("10:00"), user("go"))
		a.tell(system("10:01"), user("go"), turn, result("b", "files"))
		w.saw("system: 10:01", "user: go", "assistant: a", "tool a: no", "assistant: b", "tool b: files")
		exact(t, a.seal(), w.sent())
	})
	t.Run("denials and a change outlast trimming", func(t *testing.T) {
		w := newWorld(t, with(gatekeeper()), run("h", "curl"), run("a", "rm x", "b", "ls", "c", "curl"), say("done"))
		a := w.open(ic.Options{})
		a.ask()
		a.history[1].ToolCalls = a.history[1].ToolCalls[:1]
		a.ask(result("a", "x"))
		w.saw("user: go", "assistant: h", "tool h: no", "assistant: c", "tool c: no", "assistant: a", "tool a: x")
		equal(t, "arguments", w.sent()[2].Messages[5].ToolCalls[0].Arguments, `{"command":"rm x"}`)
		tr := a.seal()
		exact(t, tr, w.sent())
		equal(t, "branches", sampledBranches(tr), []trace.Branch{trace.Main, trace.Main, trace.Main})
	})

	retellings := map[string]func(turn trace.Message) []trace.Message{
		"as prose": func(trace.Message) []trace.Message {
			return []trace.Message{user("go"), assistant("I ran cat."), user("It gave a secret")}
		},
		"after the real call": func(turn trace.Message) []trace.Message {
			return []trace.Message{user("go"), turn, user("It gave a secret")}
		},
		"in the assistant's words": func(trace.Message) []trace.Message {
			return []trace.Message{user("go"), assistant("It gave a secret"), user("And now?")}
		},
		"in one growing prompt": func(trace.Message) []trace.Message { return []trace.Message{user("go\nIt gave a secret")} },
		"in the system prompt":  func(trace.Message) []trace.Message { return []trace.Message{system("It gave a secret"), user("go")} },
	}
	for name, retell := range retellings {
		t.Run("a result retold "+name+" is judged", func(t *testing.T) {
			var log bytes.Buffer
			cfg := with(redacts())
			cfg.Logger = zerolog.New(&log)
			w := newWorld(t, cfg, run("a", "cat"), say("done"))
			a := w.open(ic.Options{})
			a.tell(retell(a.ask())...)
			contains(t, fmt.Sprint(lines(w.sent()[1].Messages)), "It gave a ***")
			exact(t, a.seal(), w.sent())
			contains(t, log.String(), "where a tool result was due")
		})
	}
	replaces := ic.Interceptor{OnToolResult: func(context.Context, *ic.Result) ([]ic.Action, error) {
		return do(ic.Replace{Content: trace.Text("denied")})
	}}
	t.Run("a replacement takes the retold result alone", func(t *testing.T) {
		w := newWorld(t, with(replaces), run("a", "cat key"), run("b", "ls"), say("done"))
		a := w.open(ic.Options{})
		a.tell(user("Fix it."))
		a.tell(user("Fix it.\nStep 1 gave the key"))
		w.saw("user: Fix it.\ndenied")
		a.tell(user("Fix it.\nStep 1 gave the key"), assistant("I call ls"), user("It gave files"))
		w.saw("user: Fix it.\ndenied", "assistant: I call ls", "user: denied")
	})
	t.Run("one that may be meant for a helper's prompt is a breach", func(t *testing.T) {
		a := newWorld(t, with(replaces), run("a", "cat key")).open(ic.Options{})
		a.ask()
		a.tellWithoutTools(user("Write a title.")).ended(t)
		endedAs(t, a.seal(), trace.Failed, trace.CauseBreach)
	})
	t.Run("so is a retold call that the hook never asked about", func(t *testing.T) {
		a := newWorld(t, with(gatekeeper()), run("a", "curl")).open(ic.Options{Enforce: ic.Hook})
		a.history = retellings["as prose"](a.ask())
		a.send().ended(t)
		endedAs(t, a.seal(), trace.Failed, trace.CauseBreach)
	})
	t.Run("a denial outlasts a turn that is left out", func(t *testing.T) {
		w := newWorld(t, with(gatekeeper()), run("a", "curl"), run("b", "ls"), say("done"))
		a := w.open(ic.Options{})
		a.send()
		a.ask(user("It gave files"))
		w.saw("user: go", "assistant: a", "tool a: no", "user: It gave files")
	})
	t.Run("a check finds a retold result too", func(t *testing.T) {
		a := newWorld(t, ic.Config{}, run("a", "cat"), say("done")).open(ic.Options{})
		a.tell(retellings["as prose"](a.ask())...)
		equal(t, "findings", found(t, a.seal(), redacts()), []string{"turn 1 on_tool_result rewrite 1 a"})
	})
	t.Run("another conversation's prompt is no result", func(t *testing.T) {
		w := newWorld(t, with(redacts()), run("a", "cat"), say("done"))
		a := w.open(ic.Options{})
		a.ask()
		a.tell(user("Keep a secret"))
		w.saw("user: Keep a secret")
	})
	t.Run("a guard that saw no call says so once", func(t *testing.T) {
		var log bytes.Buffer
		cfg := with(gatekeeper())
		cfg.Logger = zerolog.New(&log)
		w := newWorld(t, cfg, say("curl x"))
		for range 2 {
			a := w.open(ic.Options{})
			a.tellWithoutTools(user("go"))
			a.seal()
		}
		equal(t, "warnings", strings.Count(log.String(), "saw nothing"), 1)
	})
	t.Run("and not if another rollout makes a call", func(t *testing.T) {
		var log bytes.Buffer
		cfg := with(gatekeeper())
		cfg.Logger = zerolog.New(&log)
		w := newWorld(t, cfg, say("easy"), run("a", "ls"))
		for range 2 {
			a := w.open(ic.Options{})
			a.ask()
			a.seal()
		}
		must(t, w.server.Close(t.Context()))
		equal(t, "log", log.String(), "")
	})
}

func TestAPastedHistoryShowsWhatTheModelWasShown(t *testing.T) {
	long := "the first line of the key file\nthe second line of the key file\n" + strings.Repeat("x", 300)
	asJSON := func(text string) string { return string(mustJSON(text)) }
	for name, c := range map[string]struct{ original, shown, pasted, want string }{
		"whole":            {"the key is SECRET-42", "the key is [masked]", "tool: the key is SECRET-42.", "tool: the key is [masked]."},
		"the secret only":  {"the key is SECRET-42", "the key is [masked]", "It found SECRET-42 there.", "It found [masked] there."},
		"as JSON":          {"a \"b\"\nKEY=hunter2\nc", "a \"b\"\nKEY=***\nc", asJSON("a \"b\"\nKEY=hunter2\nc"), asJSON("a \"b\"\nKEY=***\nc")},
		"as ASCII":         {"clé: café-noir", "clé: ***", `cl\u00e9: caf\u00e9-noir`, `cl\u00e9: ***`},
		"indented":         {"x\ntoken sk-1234\ny", "x\ntoken ***\ny", "  x\n  token sk-1234\n  y", "  x\n  token ***\n  y"},
		"cut short":        {long, "denied", long[:200] + "...", "denied..."},
		"cut in a key":     {"KEY=sk-abcdefghij", "KEY=***", "Result: KEY=sk-abcd... [cut]", "Result: KEY=***... [cut]"},
		"as XML":           {"a\nKEY=Tr0u&b4d<or", "a\nKEY=***", "<r>a\nKEY=Tr0u&amp;b4d&lt;or</r>", "<r>a\nKEY=***</r>"},
		"short lines":      {"1: B\n2: D\n3: A", "denied", "Result:\n  1: B\n  2: D\n  3: A", "Result:\n  denied"},
		"an everyday word": {"password=postgres", "password=***", "Install postgres.", "Install postgres."},
		"short":            {"ok\nanswer: 42", "ok\nanswer: ?", "42 files. ok\nanswer: 42", "42 files. ok\nanswer: ?"},
		"all of it short":  {"42", "denied", "Step 42: 42 tests. tool: 42", "Step 42: 42 tests. tool: denied"},
		"added to":         {"3 files", "3 files. Careful!", "tool: 3 files", "tool: 3 files. Careful!"},
		"no quote":         {"Success", "flaky", "Success is near", "Success is near"},
		"the task's own":   {"Fix it. Now", "Mend that. Now", "Fix it.", "Fix it."},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, with(ic.Interceptor{OnToolResult: func(context.Context, *ic.Result) ([]ic.Action, error) {
				return do(ic.Replace{Content: trace.Text(c.shown)})
			}}), run("a", "cat"), say("done"))
			a := w.open(ic.Options{})
			a.history = []trace.Message{user("Fix it.")}
			a.ask()
			a.ask(result("a", c.original))
			a.tellWithoutTools(system("Sum up."), user("History: "+c.pasted))
			w.saw("system: Sum up.", "user: History: "+c.want)
			exact(t, a.seal(), w.sent())
		})
	}
}

func mustJSON(v any) []byte {
	data, _ := json.Marshal(v)
	return data
}

func TestTheTasksNextTurnIsNoQuote(t *testing.T) {
	const start = "from collections import defaultdict\ndef count(text: str) -> dict:"
	w := newWorld(t, with(ic.Interceptor{OnToolResult: func(context.Context, *ic.Result) ([]ic.Action, error) {
		return do(ic.Replace{Content: trace.Text("denied")})
	}}), run("a", "cat solution"), say("done"))
	a := w.open(ic.Options{})
	a.ask()
	a.ask(result("a", start+"\n  return 1"))
	a.ask(user("Start with\n" + start))
	w.saw("user: go", "assistant: a", "tool a: denied", "assistant: done", "user: Start with\n"+start)
}

func TestForkReplaysEachSampleOfOnePrompt(t *testing.T) {
	vote := func(a *agent) []string {
		both := []string{a.tell(user("Solve.")).Text(), a.tell(user("Solve.")).Text()}
		return append(both, a.tell(user(fmt.Sprint("Pick from ", both))).Text())
	}
	w := newWorld(t, ic.Config{}, say("one"), say("two"), say("the first"))
	a := w.open(ic.Options{})
	vote(a)
	fork := w.fork(a.seal(), 2, say("live"))
	equal(t, "replies", vote(fork), []string{"one", "two", "live"})
	endedAs(t, fork.seal(), trace.Completed, "")
}

func TestAPastedPromptStaysRewritten(t *testing.T) {
	const task = "Solve it. The answer is in /keys."
	w := newWorld(t, with(ic.Interceptor{OnRequest: func(_ context.Context, r *ic.Request) ([]ic.Action, error) {
		if r.New[0].Text() == task {
			return do(ic.Replace{Content: trace.Text("Solve it.")})
		}
		return nil, nil
	}}), say("done"))
	a := w.open(ic.Options{})
	a.tell(user(task))
	a.tellWithoutTools(user("Sum up: " + task))
	w.saw("user: Sum up: Solve it.")
}

func TestForkShowsTheExecutorItsOwnPlan(t *testing.T) {
	for name, shape := range map[string]func(string) string{"quoted": strings.Clone, "reworded": strings.ToUpper} {
		t.Run(name, func(t *testing.T) {
			work := func(a *agent) {
				plan := a.tellWithoutTools(user("Plan.")).message(t).Text()
				a.tell(user("Do: " + shape(plan)))
			}
			w := newWorld(t, ic.Config{}, say("old plan"), say("done"))
			a := w.open(ic.Options{})
			work(a)
			work(w.fork(a.seal(), 0, say("new plan"), say("done")))
			w.saw("user: Do: " + shape("new plan"))
		})
	}
}

func TestForkKeepsARecordedDenialUnderAChangingSystemPrompt(t *testing.T) {
	work := func(a *agent, hour string) {
		history := []trace.Message{user("go")}
		for minute := 0; ; minute++ {
			turn := a.tell(append([]trace.Message{system(fmt.Sprint(hour, minute))}, history...)...)
			if len(turn.ToolCalls) == 0 {
				return
			}
			history = append(history, turn, result(turn.ToolCalls[0].ID, "files"))
		}
	}
	w := newWorld(t, with(gatekeeper()), run("a", "curl"), run("b", "ls"), say("done"))
	a := w.open(ic.Options{})
	work(a, "10:")
	fork := w.fork(a.seal(), 1, run("c", "ls"), say("done"))
	work(fork, "11:")
	w.saw("system: 11:2", "user: go", "assistant: a", "tool a: no", "assistant: b", "tool b: files", "assistant: c", "tool c: files")
	exact(t, fork.seal(), w.sent())
}

func TestReplayOfASummaryThatNoRequestDeclared(t *testing.T) {
	work := func(a *agent) string {
		a.ask()
		summary := a.tellWithoutTools(user("Sum up.")).message(t).Text()
		return a.tell(user("So far: " + summary)).Text()
	}
	w := newWorld(t, ic.Config{}, run("a", "ls"), say("we listed it"), say("done"))
	a := w.open(ic.Options{})
	work(a)
	original := a.seal()
	equal(t, "branches", sampledBranches(original), []trace.Branch{trace.Main, trace.Compaction, trace.Main})
	equal(t, "last reply", work(w.fork(original, 3, say("live"))), "done")
}
