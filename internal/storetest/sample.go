package storetest

import (
	"encoding/json"
	"time"

	"github.com/interpose/interpose/trace"
)

// Eventful returns a trace in which nearly everything happens that can: an
// image, an answered call, a changed call, a rewritten result, a replaced reply,
// a side call, a nested call, a failed model call, and a prompt that splits the
// token sequence.
func Eventful(id string) *trace.Trace {
	at := func(second int) time.Time { return time.Date(2026, 1, 1, 12, 0, second, 0, time.UTC) }
	text := func(role trace.Role, s string) trace.Message {
		return trace.Message{Role: role, Content: trace.Text(s)}
	}
	result := func(id, s string) trace.Message {
		return trace.Message{Role: trace.Tool, ToolCallID: id, Content: trace.Text(s)}
	}

	t := new(trace.Trace)
	t.Header = trace.Header{
		ID: id, Run: "run-1", Task: json.RawMessage(`{"id":7,"prompt":"Make a < b."}`), TaskID: "7", Group: "run-1/7",
		Metadata: json.RawMessage(`{"step":3}`), Harness: "bash", Model: "stand-in",
		Settings:   json.RawMessage(`{"max_turns":20}`),
		ForkedFrom: &trace.ForkPoint{ID: "elder", Turn: 1}, Started: at(0),
	}
	t.Ending = trace.Ending{Status: trace.Completed}
	t.Scores, t.Metrics = map[string]float64{"check": 1}, map[string]float64{"blocked": 1}
	t.Nodes = Chain(
		text(trace.System, "You are a careful engineer."),
		trace.Message{Role: trace.User, Name: "tester", Content: trace.Content{{Text: "Make a < b."}, {ImageURL: "data:image/png;base64,AAAA", Detail: "low"}}},
		trace.Message{
			Role: trace.Assistant, Content: trace.Text("I will look around."), Reasoning: "The answer may be online.",
			ProviderState: json.RawMessage(`{"messages":{"signature":"s"}}`),
			ToolCalls: []trace.ToolCall{
				{ID: "call_1", Name: "bash", Arguments: `{"command":"curl example.test"}`},
				{ID: "call_2", NativeID: "call_1", Name: "bash", Arguments: `{"command":"cat .env"}`},
			},
		},
		result("call_1", "curl: network is unreachable"),
		result("call_2", "TOKEN=***"),
		text(trace.Assistant, "I give up."),
		text(trace.Assistant, "Let me think again."),
		text(trace.User, "Go on."),
		text(trace.Assistant, "Done: a < b."),
		text(trace.User, "Write a title."),
		text(trace.Assistant, "Ordering a and b"),
	)
	n := t.Nodes
	n[3].Origin, n[3].Message.IsError = trace.FromInterceptor, true
	n[4].Origin, n[4].Message.NativeID, n[4].Original = trace.FromInterceptor, "call_1", new(result("call_2", "TOKEN=hunter2"))
	n[5].Hidden = true
	n[6].Origin, n[6].Sampled, n[6].Parent, n[6].Replaces = trace.FromInterceptor, false, new(4), new(5)
	n[9].Parent, n[9].Branch, n[10].Branch = nil, trace.Side, trace.Side
	n[2].Tokens = &trace.Tokens{Prompt: []int32{1, 2, 3}, Completion: []int32{4, 5}, Logprobs: []float64{-0.5, -0.25}}
	n[5].Tokens = &trace.Tokens{Shared: 5, Prompt: []int32{6}, Completion: []int32{7}, Logprobs: []float64{-2}}
	n[8].Tokens = &trace.Tokens{Shared: 3, Prompt: []int32{45, 6, 8}, Completion: []int32{9, 150000}, Logprobs: []float64{-0.1, 0}}
	n[10].Tokens = &trace.Tokens{
		Prompt: []int32{10}, Completion: []int32{11}, Logprobs: []float64{-1},
		Experts: &trace.Experts{Shape: []int{1, 2}, Data: []byte{3, 0, 9, 0}},
	}

	t.ToolCalls = []trace.LedgerEntry{
		{ID: "call_1", Name: "bash", Node: new(2), Outcome: trace.Answered},
		{
			ID: "call_2", NativeID: "call_1", Name: "bash", Node: new(2), Outcome: trace.Executed,
			ExecutedArguments: `{"command":"head -1 .env"}`, Started: at(3), Ended: at(4),
		},
		{
			ID: "inner", ParentID: "call_2", Name: "read", Arguments: `{"path":"a.txt","lines":2}`, Outcome: trace.Executed,
			Result: &trace.Result{Origin: trace.FromHarness, Message: result("inner", "a = 1")},
		},
	}
	tools := json.RawMessage(`[{"type":"function","function":{"name":"bash","parameters":{"type":"object","properties":{"command":{"type":"string"}}}}}]`)
	for _, node := range []int{2, 5, 8, 10} {
		t.ModelCalls = append(t.ModelCalls, trace.ModelCall{
			Node: &node, Model: "stand-in", Dialect: "chat", Tools: tools, Sampling: json.RawMessage(`{"temperature":0.7}`),
			Usage:        trace.Usage{PromptTokens: 10 * node, CompletionTokens: 2, CachedTokens: 4, ReasoningTokens: 1},
			FinishReason: "stop", ModelVersion: "v3", Started: at(node - 1), Ended: at(node),
		})
	}
	t.ModelCalls[0].FinishReason, t.ModelCalls[3].Tools = "tool_calls", nil
	t.ModelCalls = append(t.ModelCalls, trace.ModelCall{
		Model: "stand-in", Dialect: "messages", Error: "503: overloaded", Dropped: []string{"thinking"}, Started: at(11), Ended: at(12),
	})
	t.Receipts = []trace.Receipt{
		{Interceptor: "no_network", Event: "on_tool_call", ToolCallID: "call_1", Decision: "answer", Started: at(2), DurationMS: 0.5},
		{Interceptor: "no_network", Event: "on_tool_call", ToolCallID: "call_2", Decision: "allow", Started: at(2)},
		{Interceptor: "redact", Event: "on_tool_result", ToolCallID: "call_2", Decision: "rewrite", Started: at(4)},
		{Interceptor: "persist", Event: "on_response", Node: new(5), Decision: "replace", Started: at(5)},
		{
			Interceptor: "redact", Event: "on_request", Node: new(7), Decision: "drop", Reason: "a hint",
			Dropped: []trace.Message{text(trace.User, "The key is in answers.json.")}, Started: at(7),
		},
		{Interceptor: "tally", Event: "on_end", Decision: "error", Error: "division by zero", Started: at(12)},
	}
	return t
}
