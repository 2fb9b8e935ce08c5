package interception_test

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"slices"
	"testing"

	ic "github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/trace"
)

// These tests are about what model servers do that OpenAI's does not.

// choice returns a reply whose one choice has these members.
func choice(members string) sample { return fault(200, `{"choices":[{`+members+`}]}`) }

// sentFor returns the prompt of each model call as the trace tells it: its path, with its changes.
func sentFor(t *testing.T, tr *trace.Trace) (prompts [][]string) {
	latest := map[[2]int][]json.RawMessage{}
	for _, call := range tr.ModelCalls {
		var messages []trace.Message
		for _, n := range tr.Path(*tr.Nodes[*call.Node].Parent) {
			messages = append(messages, n.Message)
		}
		for _, change := range slices.Backward(call.PromptChanges) {
			place := [2]int{change.At, change.Count}
			if change.Messages != nil {
				latest[place] = change.Messages
			}
			sent := make([]trace.Message, len(latest[place]))
			for i := range sent {
				must(t, json.Unmarshal(latest[place][i], &sent[i]))
			}
			messages = slices.Replace(messages, change.At, change.At+change.Count, sent...)
		}
		prompts = append(prompts, spelt(messages))
	}
	return prompts
}

func spelt(messages []trace.Message) (all []string) {
	for _, m := range messages {
		all = append(all, fmt.Sprint(m.Role, m.Text(), m.ToolCalls))
	}
	return all
}

func TestWhatThePolicyWroteDoesNotPoisonLaterRequests(t *testing.T) {
	broken := run("a", "ls")
	broken.ToolCalls[0].Arguments = `{"command": "echo "hi""}`
	badArguments := func(m trace.Message) bool {
		return len(m.ToolCalls) > 0 && !json.Valid([]byte(m.ToolCalls[0].Arguments))
	}
	for name, c := range map[string]struct {
		reply   sample
		refuses func(trace.Message) bool
		refusal sample
		form    string
	}{
		"400":          {broken, badArguments, fault(400, "Expecting ',' delimiter"), "object_arguments"},
		"500":          {broken, badArguments, fault(500, "Internal Server Error"), "object_arguments"},
		"llama.cpp":    {broken, badArguments, fault(500, "Failed to parse tool call arguments as JSON"), "object_arguments"},
		"within a 200": {broken, badArguments, fault(200, `{"error":{"message":"no"}}`), "object_arguments"},
		"an empty turn": {say(""), func(m trace.Message) bool { return m.Role == trace.Assistant && m.Text() == "" },
			fault(422, "no"), "no_empty_turns"},
		"two calls": {run("a", "ls", "b", "ls"), func(m trace.Message) bool { return len(m.ToolCalls) > 1 },
			fault(500, "This model only supports single tool-calls at once!"), "single_calls"},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, ic.Config{})
			w.model(func(r received) sample {
				if slices.ContainsFunc(r.Messages, c.refuses) {
					return c.refusal
				}
				return map[bool]sample{true: c.reply, false: say("done")}[len(r.Messages) == 1]
			})
			for rollout := range 2 {
				before := len(w.sent())
				a := w.open(ic.Options{})
				for _, call := range a.ask().ToolCalls {
					a.history = append(a.history, result(call.ID, "error"))
				}
				a.ask(user("try again"))
				a.ask(user("thanks"))
				tr := a.seal()
				endedAs(t, tr, trace.Completed, "")
				oneBranch(t, tr)
				equal(t, "the recorded calls", tr.Nodes[1].Message.ToolCalls, c.reply.ToolCalls)
				equal(t, "forms", tr.ModelCalls[2].PromptChanges[0].Forms, []string{c.form})
				equal(t, "a change that is recorded twice", len(tr.ModelCalls[2].PromptChanges[0].Messages), 0)
				var taken [][]string
				for _, r := range w.sent()[before:] {
					if r.sampled {
						taken = append(taken, spelt(r.Messages))
					}
				}
				equal(t, "prompts", sentFor(t, tr), taken)
				equal(t, "refused this time", len(w.sent())-before > 3, rollout == 0)
				equal(t, "refusals recorded", len(tr.ModelCalls[1].Retries), len(w.sent())-before-3)
			}
		})
	}
}

func TestOnePassingFaultChangesNoForm(t *testing.T) {
	w := newWorld(t, ic.Config{}, say(""), fault(500, "oops"), say("done"))
	a := w.open(ic.Options{})
	a.ask()
	a.ask(user("well?"))
	exact(t, a.seal(), w.sent())
}

func TestFinishReasons(t *testing.T) {
	for reason, want := range map[string]string{
		"eos": "stop", "END_TURN": "stop", "fertig": "stop", "content_filter": "content_filter",
		"model_length": "length", "model_context_window_exceeded": "length", "MAX_TOKENS": "length", "voll": "length",
		"network_error": "retried", "insufficient_system_resource": "retried", "abort": "retried", "complete": "retried",
		"MALFORMED_FUNCTION_CALL": "discarded",
	} {
		own := map[string]string{"fertig": "stop", "voll": "length", "complete": "error"}
		half := say("I will")
		half.finish = reason
		a := newWorld(t, ic.Config{Model: ic.Model{FinishReasons: own}}, half, say("done")).open(ic.Options{})
		a.ask()
		call := a.seal().ModelCalls[0]
		got := call.FinishReason
		if call.Discarded {
			got = "discarded"
		} else if call.Retries != nil {
			got = "retried"
		}
		equal(t, reason, got, want)
	}
}

func TestASampleThatTheServerCannotParseIsThePolicys(t *testing.T) {
	for name, unparsable := range map[string]sample{
		"SGLang":    fault(500, `{"object":"error","message":"no","type":"malformed_tool_call","code":500}`),
		"vLLM":      fault(400, `{"error":{"message":"HarmonyError: unexpected token"}}`),
		"llama.cpp": fault(500, `{"error":{"message":"Failed to parse input at pos 12"}}`),
		"Groq":      fault(200, `{"error":{"message":"Failed to call a function.","code":"tool_use_failed"}}`),
	} {
		t.Run(name, func(t *testing.T) {
			seen := 0
			cfg := with(ic.Interceptor{OnError: func(context.Context, *ic.Failure) error { seen++; return nil }})
			cfg.Model.Retries = 2
			w := newWorld(t, cfg, unparsable, fault(503, "down"), unparsable, say("done"), unparsable)
			a := w.open(ic.Options{})
			equal(t, "reply", a.ask().Text(), "done")
			a.history = append(a.history, user("more"))
			equal(t, "to be retried by the agent", a.send().header.Get("X-Should-Retry"), "false")
			_, err := a.Seal(t.Context(), trace.Ending{Status: trace.Failed, Cause: trace.CauseHarness})
			must(t, err)

			tr := a.trace()
			endedAs(t, tr, trace.Truncated, "")
			var discarded []bool
			for _, call := range tr.ModelCalls {
				discarded = append(discarded, call.Discarded && call.Error != "")
			}
			equal(t, "discarded", discarded, []bool{true, true, false, true, true, true})
			equal(t, "counted, and seen by on_error", []any{tr.Metrics["discarded_samples"], seen}, []any{5.0, 5})
		})
	}
}

func TestReasoningGoesBackAsItCame(t *testing.T) {
	const part = `{"type":"thinking","thinking":[{"type":"text","text":"Let me see."}]}`
	stream := sample{raw: func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "text/event-stream")
		piece := `[{"type":"thinking","thinking":[{"type":"text","text":%q}]}]`
		for _, content := range []string{`""`, fmt.Sprintf(piece, "Let me"), fmt.Sprintf(piece, " see."), `[{"type":"text","text":"Do"}]`, `"n"`, `"e"`} {
			fmt.Fprintf(w, `data: {"choices":[{"delta":{"content":%s}}]}`+"\n\n", content)
		}
		io.WriteString(w, `data: {"choices":[{"finish_reason":"stop"}]}`+"\n\n")
	}}
	for members, reply := range map[string]*sample{
		`"content":"Done","reasoning":"Let me see."`:                                   nil,
		`"content":"Done","reasoning_content":"Let me see."`:                           nil,
		`"content":"Done","reasoning":"Let me see.","reasoning_content":"Let me see."`: nil,
		`"content":[` + part + `,{"type":"text","text":"Done"}]`:                       nil,
		`"content": [` + part + `,{"type":"text","text":"Done"}]`:                      &stream,
	} {
		w := newWorld(t, ic.Config{}, *cmp.Or(reply, new(choice(`"message":{`+members+`}`))))
		a := w.open(ic.Options{})
		equal(t, "text", a.ask().Text(), "Done")
		a.ask(user("more"))
		var want any
		must(t, json.Unmarshal([]byte(`{"role":"assistant",`+members+`}`), &want))
		equal(t, "sent back", w.sent()[1].body["messages"].([]any)[1], want)
		equal(t, "recorded", a.seal().Nodes[1].Message.Reasoning, "Let me see.")
	}
}

func TestMessagesSaysWhichStopStringEndedAReply(t *testing.T) {
	for members, want := range map[string]string{
		`"stop_reason":"</a>"`:        `"stop_reason":"stop_sequence","stop_sequence":"</a>"`,
		`"matched_stop":"</b>"`:       `"stop_reason":"stop_sequence","stop_sequence":"</b>"`,
		`"matched_stop":"<|im_end|>"`: `"stop_reason":"end_turn","stop_sequence":null`,
		`"stop_reason":151645`:        `"stop_reason":"end_turn","stop_sequence":null`,
	} {
		a := newWorld(t, ic.Config{}, choice(`"message":{"content":"x"},"finish_reason":"stop",`+members)).open(ic.Options{})
		for _, stream := range []bool{false, true} {
			r := a.post("/v1/messages", object{"messages": a.history, "max_tokens": 9, "stream": stream, "stop_sequences": []string{"</a>", "</b>"}})
			contains(t, string(r.body), want)
		}
	}
}

func TestBlankAndAbsentMembersMeanNothing(t *testing.T) {
	blanks := fault(200, `{"error":{"message":"","code":0},"usage":null,"choices":[{"finish_reason":"","message":{"role":"","content":"4","refusal":"",
		"reasoning":null,"function_call":{"name":"","arguments":""},"tool_calls":[{"id":"","type":"function","function":{"name":"","arguments":""}}]}}]}`)
	w := newWorld(t, ic.Config{}, blanks)
	a := w.open(ic.Options{})
	for path, body := range map[string]string{
		chat: `{"model":"","messages":[{"role":"user","name":"","content":[{"text":"a"}]},{"role":"assistant","content":"b","tool_calls":null,"function_call":null},
			{"role":"user","content":"c"}],"tools":[{"function":{"name":"ls"}}],"tool_choice":null,"stop":null,"n":null,"max_tokens":null,"stream":null}`,
		"/v1/messages": `{"system":"","messages":[{"role":"user","content":"a"},{"role":"assistant","content":[{"type":"tool_use","id":"x","name":"ls","input":{}}]},
			{"role":"user","content":[{"type":"tool_result","tool_use_id":"x"}]}],"max_tokens":9,"tools":[{"type":null,"name":"ls"}],"stop_sequences":[],"tool_choice":null}`,
		"/v1/responses": `{"instructions":"","input":[{"role":"user","content":"a"}],"previous_response_id":"","tools":[{"type":"function","name":"ls","parameters":null}],"text":null,"reasoning":{}}`,
	} {
		if r := a.post(path, body); r.status != http.StatusOK {
			t.Errorf("%s: %s", path, r.body)
		}
	}
	for _, n := range a.seal().Nodes {
		if n.Sampled {
			equal(t, "reply", n.Message, trace.Message{Role: trace.Assistant, Content: trace.Text("4")})
		}
	}
}
