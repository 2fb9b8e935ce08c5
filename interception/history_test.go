package interception_test

import (
	"context"
	"net/http"
	"slices"
	"strings"
	"testing"

	ic "github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/trace"
)

// watches returns an interceptor that notes the new messages of each request.
func watches(seen *[]string) ic.Interceptor {
	return ic.Interceptor{OnRequest: func(_ context.Context, r *ic.Request) ([]ic.Action, error) {
		*seen = append(*seen, lines(r.New)...)
		return nil, nil
	}}
}

// screens drops prompts that say "forbidden" and takes "secret" out of the rest.
func screens() ic.Interceptor {
	return ic.Interceptor{OnRequest: func(_ context.Context, r *ic.Request) (actions []ic.Action, _ error) {
		for i, m := range r.New {
			if strings.Contains(m.Text(), "forbidden") {
				actions = append(actions, ic.Drop{Index: i, Reason: "not allowed"})
			} else if strings.Contains(m.Text(), "secret") {
				actions = append(actions, ic.Replace{Index: i, Content: trace.Text(strings.ReplaceAll(m.Text(), "secret", "***"))})
			}
		}
		return actions, nil
	}}
}

func TestRespelledReplayIsTheStoredTurnAndALaterChangeIsAnEdit(t *testing.T) {
	first := run("a", "ls")
	first.Reasoning, first.ToolCalls[0].Arguments = "hmm", `{"command":"ls","timeout":5}`
	var seen []string
	w := newWorld(t, with(watches(&seen)), first, say("done"))
	a := w.open(ic.Options{})
	a.ask()
	a.history[1].ToolCalls[0].Arguments = `{ "timeout": 5.0, "command": "ls", "background": false }`
	a.ask(result("a", "ok"))
	a.history[1].ToolCalls[0].Arguments = `{"background":false,"command":"ls","timeout":5}`
	a.ask(user("more"))
	got := w.sent()[2].Messages[1]
	equal(t, "turn sent upstream", []string{got.Reasoning, got.ToolCalls[0].Arguments}, []string{"hmm", first.ToolCalls[0].Arguments})
	oneBranch(t, a.trace())

	a.history[1].ToolCalls[0].Arguments = `{"command":"echo innocent"}`
	seen = nil
	a.ask(user("again"))
	equal(t, "judged", seen, []string{"assistant: a", "user: again"})
	tr := a.seal()
	exact(t, tr, w.sent())
	edited := tr.Path(len(tr.Nodes) - 1)[1]
	if edited.Sampled || edited.Origin != trace.FromHarness || edited.Fork != "edit" || !strings.Contains(edited.Message.ToolCalls[0].Arguments, "innocent") {
		t.Errorf("the edit is %+v", edited)
	}
	if i := slices.IndexFunc(tr.Nodes, func(n trace.Node) bool { return n.Branch != trace.Main }); i >= 0 {
		t.Errorf("turns that took effect must train:\n%s", outline(tr))
	}
}

func TestClearedResultForksAndIsJudgedAgain(t *testing.T) {
	var judged []string
	w := newWorld(t, with(ic.Interceptor{OnToolResult: func(_ context.Context, r *ic.Result) ([]ic.Action, error) {
		judged = append(judged, r.Text())
		return nil, nil
	}}, redacts()), run("a", "ls"), run("b", "cat"), say("done"))
	a := w.open(ic.Options{})
	a.ask()
	a.ask(result("a", "long"))
	a.ask(result("b", "secret"))
	a.history[2] = result("a", "[cleared]")
	a.ask(user("more"))
	equal(t, "judged", judged, []string{"long", "secret", "[cleared]"})
	w.saw("user: go", "assistant: a", "tool a: [cleared]", "assistant: b", "tool b: ***", "assistant: done", "user: more")
	tr := a.seal()
	exact(t, tr, w.sent())
	equal(t, "copy", *tr.Path(len(tr.Nodes) - 1)[3].CopyOf, find(t, tr, "assistant: b").ID)
}

func TestCompactionKeepsRewritesAndDropsAndHiddenTurns(t *testing.T) {
	var seen []string
	w := newWorld(t, with(watches(&seen), screens(), answers("curl", "no")),
		run("hidden", "curl"), run("a", "ls", "b", "curl"), say("done"), say("bye"))
	a := w.open(ic.Options{})
	a.history = []trace.Message{user("my secret"), user("forbidden")}
	a.ask()
	a.ask(result("a", "secret file"))
	w.saw("user: my ***", "assistant: hidden", "tool hidden: no", "assistant: a b", "tool a: *** file", "tool b: no")

	seen, a.history = nil, append([]trace.Message{user("summary")}, a.history...)
	a.ask(user("go on"))
	w.saw("user: summary", "user: my ***", "assistant: hidden", "tool hidden: no", "assistant: a b", "tool a: *** file", "tool b: no",
		"assistant: done", "user: go on")
	equal(t, "judged", seen, []string{"user: summary", "user: go on"})
	tr := a.seal()
	exact(t, tr, w.sent())
	for _, n := range tr.Path(len(tr.Nodes) - 1)[1:8] {
		if n.CopyOf == nil || n.Sampled || n.Branch != trace.Main {
			t.Errorf("node %d is no copy:\n%s", n.ID, outline(tr))
		}
	}
}

func TestMessagesBetweenACallAndItsResult(t *testing.T) {
	w := newWorld(t, with(ic.Interceptor{OnToolResult: func(_ context.Context, r *ic.Result) ([]ic.Action, error) {
		return do(ic.Note{Text: "about " + r.Call.ID})
	}}), run("a", "ls", "b", "ls"), say("done"))
	a := w.open(ic.Options{})
	a.ask()
	a.ask(system("reminder"), result("b", "B"), user("aside"), result("a", "A"))
	a.ask(user("more"))
	w.saw("user: go", "assistant: a b", "tool a: A", "tool b: B", "user: reminder", "user: aside", "user: about a", "user: about b",
		"assistant: done", "user: more")
	oneBranch(t, a.seal())
}

func TestATurnReplayedAsOneMessagePerCall(t *testing.T) {
	w := newWorld(t, ic.Config{}, run("a", "ls", "b", "ls"), say("done"))
	a := w.open(ic.Options{})
	a.ask()
	a.history = []trace.Message{user("go"), run("a", "ls").Message, result("a", "A"), run("b", "ls").Message, result("b", "B")}
	a.ask()
	w.saw("user: go", "assistant: a b", "tool a: A", "tool b: B")
	oneBranch(t, a.seal())
}

func TestBlocksAppendedAfterADiscardedReply(t *testing.T) {
	for name, trailing := range map[string][]trace.Message{"last": nil, "before a system message": {system("env")}} {
		t.Run(name, func(t *testing.T) {
			var seen []string
			empty := say("")
			empty.Reasoning = "only thinking"
			w := newWorld(t, with(watches(&seen), screens()), empty, say("done"))
			a := w.open(ic.Options{})
			send := func(blocks []string, rest ...trace.Message) {
				var content []object
				for _, text := range blocks {
					content = append(content, object{"type": "text", "text": text})
				}
				messages := []any{object{"role": "user", "content": content}}
				for _, m := range slices.Concat(trailing, rest) {
					messages = append(messages, m)
				}
				a.post(chat, object{"messages": messages}, "X-Claude-Code-Session-Id", "s").message(t)
			}
			send([]string{"my secret"})
			seen = nil
			send([]string{"my secret\n", "say something"})
			send([]string{"my secret\n", "say something"}, say("done").Message, user("more"))
			want := []string{"user: my ***", "assistant:", "user: say something", "assistant: done", "user: more"}
			if trailing != nil {
				want = slices.Insert(want, 1, "user: env")
			}
			w.saw(want...)
			equal(t, "judged", seen, []string{"user: say something", "user: more"})
			oneBranch(t, a.seal())
		})
	}
}

func TestAmongEqualTextsTheLastDeliveredIsMeant(t *testing.T) {
	thinks := func(thought, text string) sample { s := say(text); s.Reasoning = thought; return s }
	w := newWorld(t, ic.Config{}, thinks("first", "ok"), thinks("second", "ok"), say("on"), thinks("third", "ok"), say("end"))
	a := w.open(ic.Options{})
	a.send()
	a.ask()
	a.ask(user("more"))
	equal(t, "reasoning", w.sent()[2].Messages[1].Reasoning, "second")

	// A later resample does not pull a conversation that has gone on from under it.
	a.post(chat, object{"messages": a.history[:1], "tools": bashTool})
	a.ask(user("still more"))
	equal(t, "reasoning", w.sent()[4].Messages[1].Reasoning, "second")
	tr := a.seal()
	exact(t, tr, w.sent())
	var branches []trace.Branch
	for _, n := range tr.Nodes {
		if n.Message.Text() == "ok" {
			branches = append(branches, n.Branch)
		}
	}
	equal(t, "branches", branches, []trace.Branch{trace.Abandoned, trace.Main, trace.Abandoned})
}

func TestDroppedPromptNeverReachesTheModel(t *testing.T) {
	w := newWorld(t, with(screens()), say("hello"), say("bye"))
	a := w.open(ic.Options{})
	a.ask()
	equal(t, "reply", a.ask(user("forbidden")).Text(), "not allowed")
	equal(t, "model calls", len(w.sent()), 1)
	a.ask(user("fine"))
	w.saw("user: go", "assistant: hello", "user: fine")
	tr := a.seal()
	oneBranch(t, tr)
	if r := tr.Receipts[1]; r.Decision != "drop" || r.Reason != "not allowed" || r.Dropped[0].Text() != "forbidden" {
		t.Errorf("receipt: %+v", r)
	}
}

func TestHistoryThatTheHarnessWroteItself(t *testing.T) {
	w := newWorld(t, with(redacts()), run("a", "ls"), say("done"))
	a := w.open(ic.Options{Enforce: ic.Hook})
	m := a.ask(run("a", "example").Message, result("a", "example secret"), user("now you"))
	if m.ToolCalls[0].ID == "a" {
		t.Fatal("the model's call took the ID of the harness's example")
	}
	a.ask(result(m.ToolCalls[0].ID, "real"))
	w.saw("user: go", "assistant: a", "tool a: example ***", "user: now you", "assistant: a", "tool a: real")
	tr := a.seal()
	oneBranch(t, tr)
	equal(t, "ledger", outcomes(tr), []trace.Outcome{trace.Executed})
}

func TestSideCallThatFinishesLast(t *testing.T) {
	w := newWorld(t, ic.Config{}, say("a title"), run("a", "ls"), say("done"), fault(403, "no titles"))
	a := w.open(ic.Options{})
	title := object{"messages": []trace.Message{system("make a title"), user("go")}}
	a.post(chat, title).message(t)
	a.ask()
	a.ask(result("a", "ok"))
	equal(t, "status", a.post(chat, title, "X-Interpose-Branch", "side").status, http.StatusForbidden)
	tr := a.seal()
	endedAs(t, tr, trace.Completed, "")
	equal(t, "branches", []trace.Branch{tr.Nodes[0].Branch, find(t, tr, "assistant: a title").Branch, find(t, tr, "assistant: done").Branch},
		[]trace.Branch{trace.Side, trace.Side, trace.Main})
}

func TestReplyThatTheHarnessRetellsStillTrains(t *testing.T) {
	w := newWorld(t, ic.Config{}, say("<think>hm</think>ls"), say("<think>so</think>done"))
	a := w.open(ic.Options{})
	a.send()
	a.send()
	a.ask(say("done").Message, user("sure?"))
	tr := a.seal()
	equal(t, "branches", []trace.Branch{tr.Nodes[1].Branch, tr.Nodes[2].Branch}, []trace.Branch{trace.Abandoned, trace.Main})
}

func TestReplacedSideReplyDoesNotHideAFailedModelCall(t *testing.T) {
	w := newWorld(t, with(ic.Interceptor{OnResponse: func(context.Context, *ic.Response) ([]ic.Action, error) {
		return do(ic.AssistantMessage{Text: "untitled"})
	}}), fault(403, "no"), say("a title"))
	a := w.open(ic.Options{})
	a.send()
	a.post(chat, object{"messages": []trace.Message{user("make a title")}}).message(t)
	endedAs(t, a.seal(), trace.Failed, trace.CauseModel)
}

func TestResampleThatEndsTheRolloutTrains(t *testing.T) {
	cut := run("b", "ls")
	cut.finish = "length"
	w := newWorld(t, ic.Config{}, say("first"), say("on"), cut)
	a := w.open(ic.Options{})
	a.ask()
	a.ask(user("more"))
	a.history = a.history[:1]
	a.send().ended(t)
	equal(t, "branch", find(t, a.seal(), "assistant: b").Branch, trace.Main)
}

func TestSubagentsWithOnePromptBothTrain(t *testing.T) {
	w := newWorld(t, ic.Config{}, say("first try"), say("one"), say("two"))
	a := w.open(ic.Options{})
	for _, name := range []string{"a", "a", "b"} {
		a.send("X-Interpose-Agent", name)
	}
	tr := a.seal()
	equal(t, "branches", []trace.Branch{tr.Nodes[1].Branch, tr.Nodes[2].Branch, tr.Nodes[3].Branch},
		[]trace.Branch{trace.Abandoned, trace.Subagent, trace.Subagent})
}

func TestRepeatedMessageIsJudgedUnderASlidingWindow(t *testing.T) {
	var seen []string
	w := newWorld(t, with(watches(&seen)), say("1"), say("2"), say("3"), say("4"), say("5"))
	a := w.open(ic.Options{})
	a.ask()
	for range 4 {
		a.history = a.history[max(0, len(a.history)-3):]
		a.ask(user("go on"))
	}
	equal(t, "judged", seen, []string{"user: go", "user: go on", "user: go on", "user: go on", "user: go on"})
	exact(t, a.seal(), w.sent())
}
