package dialects

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
	"testing"

	ic "github.com/interpose/interpose/interception"
	dt "github.com/interpose/interpose/internal/dialect/dialecttest"
	"github.com/interpose/interpose/trace"
)

func TestEveryDialectGivesTheSameGraph(t *testing.T) {
	everyMode(t, func(t *testing.T, m mode) {
		cfg := noCurl("No network.")
		cfg.Interceptors[0].OnToolResult = func(_ context.Context, r *ic.Result) ([]ic.Action, error) {
			if r.Call.ID != "d" {
				return nil, nil
			}
			return []ic.Action{ic.Replace{Content: trace.Text("***")}, ic.Note{Text: "Careful."}}, nil
		}
		r := open(t, m, cfg, ic.Options{})
		got := r.turn(
			dt.Turn{Reasoning: "Fetch.", Calls: []trace.ToolCall{bash("a", "curl")}},
			dt.Turn{Reasoning: "Look.", Text: "Looking.", Calls: []trace.ToolCall{bash("b", "ls"), bash("c", "curl"), bash("d", "env")}})
		equal(t, "delivered", got.Calls, []trace.ToolCall{bash("b", "ls"), bash("d", "env")})
		r.agent.Report(dt.Result{ID: "d", Text: "hunter2"}, dt.Result{ID: "b", Text: "main.go"})
		r.turn(dt.Turn{Text: "Done."})
		r.agent.Say("Thanks.")
		r.turn(dt.Turn{Text: "Bye."})

		r.extends()
		last := r.sent(-1)
		equal(t, "sent", []int{count(last, "No network."), count(last, "***"), count(last, "Careful."), count(last, dt.Secret), count(last, "hunter2")}, []int{2, 1, 1, 2, 0})
		equal(t, "graph", chain(t, r.seal()), []string{
			"harness|system|Be brief.",
			"harness|user|Fix it.",
			`model|assistant|Fetch.|a|bash|{"command":"curl"}`,
			"interceptor|tool|a|No network.",
			`model|assistant|Look.|Looking.|b|bash|{"command":"ls"}|c|bash|{"command":"curl"}|d|bash|{"command":"env"}`,
			"harness|tool|b|main.go",
			"interceptor|tool|c|No network.",
			"interceptor|tool|d|***",
			"interceptor|user|Careful.",
			"model|assistant|Done.",
			"harness|user|Thanks.",
			"model|assistant|Bye.",
		})
	})
}

func TestRepeatedCallIDGoesUpstreamAsTheModelWroteIt(t *testing.T) {
	everyMode(t, func(t *testing.T, m mode) {
		r := open(t, m, ic.Config{}, ic.Options{})
		delivered := map[string]bool{}
		for range 3 {
			id := r.turn(calling(bash("functions.bash:0", "ls"))).Calls[0].ID
			r.agent.Report(dt.Result{ID: id, Text: "ok"})
			delivered[id] = true
		}
		r.turn(dt.Turn{Text: "Done."})
		equal(t, "distinct IDs delivered", len(delivered), 3)
		equal(t, "calls and results with the model's ID", count(r.sent(-1), "functions.bash:0"), 6)
		equal(t, "nodes", len(chain(t, r.seal())), 9)
	})
}

func TestBillingNonceDoesNotBreakThePrefix(t *testing.T) {
	everyMode(t, func(t *testing.T, m mode) {
		r := open(t, m, ic.Config{}, ic.Options{})
		for n := range 3 {
			billing := fmt.Sprintf("x-anthropic-billing-header: cc_version=1; cch=%d;", n)
			r.agent.Members["system"] = []any{dt.Object{"type": "text", "text": billing}, dt.Object{"type": "text", "text": "Be brief."}}
			r.turn(calling(bash(fmt.Sprint(n), "ls")))
			r.agent.Report(dt.Result{ID: fmt.Sprint(n), Text: "ok"})
			if m.native {
				equal(t, "billing line", dt.Text(r.sent(n), "system", 0, "text"), billing)
			} else {
				equal(t, "system text", dt.Text(r.sent(n), "messages", 0, "content"), "Be brief.")
			}
		}
		r.extends()
		equal(t, "root", chain(t, r.seal())[0], "harness|system|Be brief.")
	}, dt.Messages)
}

func TestMovingCacheMarkerKeepsOneChain(t *testing.T) {
	everyMode(t, func(t *testing.T, m mode) {
		r := open(t, m, ic.Config{}, ic.Options{})
		for n := range 4 {
			text := fmt.Sprint("Step ", n)
			marked := dt.Object{"role": "user", "content": []any{dt.Object{"type": "text", "text": text, "cache_control": dt.Object{"type": "ephemeral"}}}}
			r.agent.Elements = append(r.agent.Elements, marked)
			r.turn(dt.Turn{Text: "Yes."})
			marked["content"] = text
			equal(t, "markers sent", count(r.sent(n), "ephemeral"), map[bool]int{true: 1}[m.native])
		}
		if !m.native {
			r.extends()
		}
		equal(t, "nodes", len(chain(t, r.seal())), 10)
	}, dt.Messages, dt.Chat)
}

func TestSystemMessageMidHistoryLeavesThePrefixAlone(t *testing.T) {
	everyMode(t, func(t *testing.T, m mode) {
		r := open(t, m, ic.Config{}, ic.Options{})
		role := map[bool]string{true: "system", false: "developer"}[m.api == dt.Messages]
		r.turn(dt.Turn{Text: "Done."})
		r.agent.Elements = append(r.agent.Elements, dt.Object{"role": role, "content": "Now in French."})
		r.turn(dt.Turn{Text: "Fini."})
		r.extends()
		if m.upstream() == dt.Chat {
			role = "user"
		}
		equal(t, "last message", dt.At(r.sent(-1), m.upstream().History, -1), any(dt.Object{"role": role, "content": "Now in French."}))
	}, dt.Chat, dt.Messages, dt.Responses)
}

func TestTitleCallIsKeptAsASideBranch(t *testing.T) {
	everyMode(t, func(t *testing.T, m mode) {
		r := open(t, m, ic.Config{}, ic.Options{})
		arrived, finish := make(chan struct{}), make(chan struct{})
		r.setModel(func(w http.ResponseWriter, _ dt.Object) {
			close(arrived)
			<-finish
			r.say(w, dt.Turn{Text: "A title"})
		})
		title := m.api.NewAgent("Write a title.", "Fix it.", m.stream)
		delete(title.Members, "tools")
		var wg sync.WaitGroup
		wg.Go(func() { r.ask(title) })
		<-arrived
		r.turn(calling(bash("a", "ls")))
		r.agent.Report(dt.Result{ID: "a", Text: "ok"})
		r.turn(dt.Turn{Text: "Done."})
		close(finish)
		wg.Wait()

		var replies []string
		for _, n := range r.seal().Nodes {
			if n.Sampled {
				replies = append(replies, fmt.Sprint(n.Branch, ":", n.Message.Text()))
			}
		}
		equal(t, "replies", replies, []string{"main:", "main:Done.", "side:A title"})
	}, dt.Messages)
}

func TestSubagentsDoNotWaitForEachOther(t *testing.T) {
	everyMode(t, func(t *testing.T, m mode) {
		r := open(t, m, ic.Config{}, ic.Options{})
		r.turn(dt.Turn{Text: "Delegating."})
		// No reply comes until all three have asked, and then only in reverse order.
		var asking sync.WaitGroup
		asking.Add(3)
		done := []chan struct{}{make(chan struct{}), make(chan struct{}), make(chan struct{}), make(chan struct{})}
		close(done[3])
		r.setModel(func(w http.ResponseWriter, request dt.Object) {
			for n := range 3 {
				switch name := fmt.Sprint("job", n); {
				case count(request, name) == 1:
					asking.Done()
					asking.Wait()
					<-done[n+1]
					r.say(w, calling(bash("call_"+name, "ls")))
				case count(request, name) == 2:
					r.say(w, dt.Turn{Text: name})
				}
			}
		})
		for n := range 3 {
			go func() {
				defer close(done[n])
				name := fmt.Sprint("job", n)
				header := []string{"X-Claude-Code-Agent-Id", name}
				if m.api == dt.Responses {
					header = []string{"Thread-Id", name, "X-Codex-Parent-Thread-Id", "main"}
				}
				a := m.api.NewAgent("You are a subagent.", name, m.stream)
				a.Report(dt.Result{ID: a.Accept(r.ask(a, header...)).Calls[0].ID, Text: name})
				r.ask(a, header...)
			}()
		}
		<-done[0]

		tr := r.seal()
		var ends []string
		for _, n := range tr.Nodes {
			if path := tr.Path(n.ID); n.Sampled && len(path) == 5 {
				ends = append(ends, fmt.Sprintln(n.Branch, path[1].Message.Text(), path[2].Message.ToolCalls[0].ID, n.Message.Text()))
			}
		}
		equal(t, "chains", strings.Join(ends, ""), "subagent job2 call_job2 job2\nsubagent job1 call_job1 job1\nsubagent job0 call_job0 job0\n")
		equal(t, "sampled turns", tr.Turns, 7)
	}, dt.Messages, dt.Responses)
}

func TestCodexToolsRoundTrip(t *testing.T) {
	const patch = "*** Begin Patch\n*** End Patch\n"
	schema := dt.Object{"type": "object", "properties": dt.Object{"id": dt.Object{"type": "string", "minLength": 1.0}}, "additionalProperties": false}
	for _, declared := range []string{"tools", "additional_tools"} {
		r := open(t, mode{api: dt.Responses, stream: true}, ic.Config{}, ic.Options{})
		tools := []any{
			dt.Object{"type": "custom", "name": "apply_patch", "format": dt.Object{"type": "grammar", "syntax": "lark", "definition": "start: patch"}},
			dt.Object{"type": "namespace", "name": "collaboration", "tools": []any{dt.Object{"type": "function", "name": "wait", "parameters": schema}}},
		}
		if r.agent.Members["tools"] = tools; declared != "tools" {
			delete(r.agent.Members, "tools")
			r.agent.Elements = append([]any{dt.Object{"type": declared, "role": "developer", "tools": tools}}, r.agent.Elements...)
		}
		calls := []trace.ToolCall{
			{ID: "p", Name: "apply_patch", Arguments: `{"input": ` + string(dt.JSON(patch)) + `}`},
			{ID: "w", Name: "collaboration__wait", Arguments: `{"id": "x"}`},
		}
		r.turn(calling(calls...))
		offered := dt.List(r.sent(0), "tools")
		equal(t, "custom tool", dt.Text(offered, 0, "function", "parameters", "properties", "input", "type"), "string")
		equal(t, "grammar shown", strings.Contains(string(dt.JSON(offered[0])), "start: patch"), true)
		equal(t, "namespaced tool", dt.At(offered, 1, "function"), any(dt.Object{"name": "collaboration__wait", "parameters": schema}))
		item := func(i int, keys ...string) (values []string) {
			for _, key := range keys {
				values = append(values, dt.Text(r.agent.Elements, i, key))
			}
			return values
		}
		equal(t, "custom call", item(-2, "type", "call_id", "name", "input"), []string{"custom_tool_call", "p", "apply_patch", patch})
		equal(t, "namespaced call", item(-1, "type", "call_id", "namespace", "name"), []string{"function_call", "w", "collaboration", "wait"})

		parts := []any{dt.Object{"type": "input_text", "text": "one"}, dt.Object{"type": "input_text", "text": "two"}}
		r.agent.Elements = append(r.agent.Elements,
			dt.Object{"type": "custom_tool_call_output", "call_id": "p", "output": "Patched."},
			dt.Object{"type": "function_call_output", "call_id": "w", "output": parts},
			dt.Object{"type": "agent_message", "author": "/root/a", "recipient": "/root", "content": parts})
		r.turn(dt.Turn{Text: "Done."})
		equal(t, "the model's own arguments", count(r.sent(1), calls[0].Arguments), 1)
		equal(t, "graph", chain(t, r.seal())[3:], []string{"harness|tool|p|Patched.", "harness|tool|w|one\ntwo", "harness|user|one\ntwo", "model|assistant|Done."})
	}
}

func TestCallIsWithheldWhenTheHookIsGone(t *testing.T) {
	everyMode(t, func(t *testing.T, m mode) {
		r := open(t, m, noCurl("No."), ic.Options{Enforce: ic.HookOnceSeen})
		got := r.turn(calling(bash("a", "curl")), dt.Turn{Text: "Stuck."})
		equal(t, "delivered", dt.Turn{Text: got.Text, Calls: got.Calls}, dt.Turn{Text: "Stuck."})
		equal(t, "outcome", r.seal().ToolCalls[0].Outcome, trace.Answered)
	})
}

func TestModelSeesTheSyntheticResultAndNotTheAgentsDenial(t *testing.T) {
	const answer = "  curl: no route to host. \n."
	everyMode(t, func(t *testing.T, m mode) {
		r := open(t, m, noCurl(answer), ic.Options{Enforce: ic.Hook})
		r.turn(calling(bash("a", "curl")))
		route := map[bool]string{true: "/tool/codex", false: "/tool/claude-code"}[m.api == dt.Responses]
		decision := must(io.ReadAll(r.send(route, dt.JSON(dt.Object{
			"hook_event_name": "PreToolUse", "tool_use_id": "a", "tool_name": "Bash", "tool_input": dt.Object{"command": "curl"},
		})).Body))
		equal(t, "decision", dt.Text(dt.Parse(decision), "hookSpecificOutput", "permissionDecision"), "deny")
		r.agent.Report(dt.Result{ID: "a", Text: "Blocked by a hook: curl"})
		for range 3 {
			r.turn(dt.Turn{Text: "Stuck."})
			r.agent.Say("Go on.")
			equal(t, "answers and denials sent", []int{count(r.sent(-1), answer), count(r.sent(-1), "Blocked by a hook: curl")}, []int{1, 0})
		}
	}, dt.Messages, dt.Responses)
}
