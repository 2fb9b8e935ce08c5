package export

import (
	"cmp"
	"encoding/json"
	"maps"
	"slices"
	"time"

	"github.com/interpose/interpose/internal/ending"
	"github.com/interpose/interpose/trace"
)

// verifiersNode is a node of a verifiers trace. There, the TokenIDs along a path
// must add up to what the model saw, and Logprobs has one value for each true of Mask.
type verifiersNode struct {
	Parent    *int      `json:"parent"`
	Tools     []object  `json:"tools,omitempty"` // on a root
	Message   object    `json:"message"`
	Sampled   bool      `json:"sampled"`
	Timestamp float64   `json:"timestamp"`
	TokenIDs  []int32   `json:"token_ids,omitempty"`
	Mask      []bool    `json:"mask,omitempty"`
	Logprobs  []float64 `json:"logprobs,omitempty"`
}

// episode yields the rollout as a line of verifiers' traces.jsonl.
func (e *exporter) episode(yield func(any) bool) {
	t := e.trace
	g := e.verifiersGraph()
	data := object{"id": t.TaskID}
	var known struct{ Prompt string }
	if json.Unmarshal(t.Task, &known) == nil && known.Prompt != "" {
		data["prompt"] = known.Prompt
	}
	task := object{"type": "interpose", "data": data}

	// verifiers adds its rewards up, which would undo a Terminate's. So it gets
	// the one that counts, and the scores as metrics.
	rewards := object{"reward": nil}
	if t.Reward != nil {
		rewards["reward"] = object{"score": *t.Reward, "weight": 1}
	} else {
		e.note("rollout", "kept %s with a null reward, which verifiers adds up to 0; ", "--min-reward=-inf leaves such out")
	}
	metrics := maps.Clone(t.Metrics)
	maps.Copy(metrics, t.Scores)
	faults := []object{}
	if t.Status == trace.Failed || t.Status == trace.Interrupted {
		faults = append(faults, object{"type": cmp.Or(string(t.Cause), string(t.Status)), "message": t.Reason})
	}
	for _, name := range slices.Sorted(maps.Keys(t.ScoreErrors)) {
		faults = append(faults, object{"type": "scorer", "message": name + ": " + t.ScoreErrors[name]})
	}
	sound := len(faults) == 0 || ending.ScoresStand(t.Summary)
	ok, timedOut := t.Sealed && sound, t.Status == trace.Timeout

	inner := object{
		"version": 1, "id": t.ID, "task": task, "nodes": g.nodes, "tools": g.tools, "calls": g.modelCalls(),
		"agent":   object{"name": cmp.Or(t.Harness, "agent"), "config": object{"model": t.Model}},
		"rewards": rewards, "metrics": metrics, "info": object{"rollout": t.Summary},
		"is_completed": t.Sealed, "ok": ok, "is_timeout": timedOut, "stop_condition": t.Status, "errors": faults,
		"timing": object{"start": seconds(t.Started), "agent": timeSpan(t.Started, t.Ended)},
	}
	episode := object{"id": t.ID, "env": object{"id": "interpose"}, "task": task, "ok": ok, "is_timeout": timedOut, "traces": []object{inner}}
	if t.Group != "" {
		episode["group"] = object{"id": t.Group}
	}
	yield(episode)
}

// verifiersGraph lays out a trace so that each training row is one path. A row
// that does not extend an earlier one cannot share its nodes, so each has a root
// of its own, and repeats what came before as messages that were not sampled.
type verifiersGraph struct {
	*exporter
	calls   map[int]trace.ModelCall
	trained map[int]bool
	// ends and sampled say where a node of ours went: the copy that others may
	// hang from, and the copy that counts as sampled.
	ends, sampled map[int]int
	nodes         []verifiersNode
	tools         []object
}

func (e *exporter) verifiersGraph() *verifiersGraph {
	t := e.trace
	outlines := t.Rows(trace.RowOptions{AllBranches: e.AllBranches, OnlyOutlines: true})
	conversations := e.conversations(trace.Side, trace.Abandoned)
	g := &verifiersGraph{e, modelCalls(t), trainedNodes(outlines), map[int]int{}, map[int]int{}, []verifiersNode{}, []object{}}
	for node, credit := range t.Credits() {
		if credit.Mask != "" {
			g.trained[node] = true // so that no copy of it counts as sampled
		}
	}
	// verifiers takes the last leaf for the final conversation.
	for _, main := range []bool{false, true} {
		for row := range t.EachRow(trace.RowOptions{AllBranches: e.AllBranches}) {
			if (row.Branch == trace.Main) == main {
				g.addRow(row)
			}
		}
		for _, c := range conversations {
			if (c.last().Branch == trace.Main) == main {
				g.addRest(c)
			}
		}
	}
	return g
}

func (g *verifiersGraph) addRow(row trace.Row) {
	c := conversation(g.trace.Path(row.Nodes[len(row.Nodes)-1]))
	var at *int
	from := 0
	for _, n := range c {
		own := slices.Contains(row.Nodes, n.ID)
		if at = g.add(c, n, at, own); !own {
			continue
		}
		to := n.Tokens.Shared + len(n.Tokens.Prompt) + len(n.Tokens.Completion)
		out := &g.nodes[*at]
		out.TokenIDs, out.Logprobs = row.TokenIDs[from:to], n.Tokens.Logprobs
		for _, mask := range row.LossMask[from:to] {
			out.Mask = append(out.Mask, mask == 1)
		}
		from = to
	}
	g.ends[c.last().ID] = *at
}

// addRest adds, without tokens, the end of c that no row reaches.
func (g *verifiersGraph) addRest(c conversation) {
	var at *int
	rest := c
	for i, n := range c {
		if index, ok := g.ends[n.ID]; ok {
			at, rest = &index, c[i+1:]
		}
	}
	for _, n := range rest {
		at = g.add(c, n, at, false)
		g.ends[n.ID] = *at
	}
}

func (g *verifiersGraph) add(c conversation, n trace.Node, parent *int, trains bool) *int {
	index := len(g.nodes)
	out := verifiersNode{Parent: parent, Message: g.message(n.Message), Timestamp: seconds(g.trace.Started)}
	if parent == nil {
		out.Tools = verifiersTools(c.tools(g.calls))
		g.tools = out.Tools
	} else {
		out.Timestamp = g.nodes[*parent].Timestamp
	}
	if call, ok := g.calls[n.ID]; ok {
		out.Timestamp = seconds(call.Ended)
	}
	if _, taken := g.sampled[n.ID]; trains || n.Sampled && !g.trained[n.ID] && !taken {
		out.Sampled, g.sampled[n.ID] = true, index
		if why := g.calls[n.ID].Untrainable; why != "" && !trains {
			g.note("turn", "kept %s without token ids: ", why)
		}
	}
	g.nodes = append(g.nodes, out)
	return &index
}

func (g *verifiersGraph) message(m trace.Message) object {
	out := object{"role": m.Role, "content": m.Text()}
	// verifiers knows text and images, and images not from an assistant.
	parts := slices.DeleteFunc(slices.Clone(m.Content), func(p trace.Part) bool {
		unknown := p.Opaque != nil || m.Role == trace.Assistant && !p.IsText()
		if unknown {
			g.leaveOut("content part", "verifiers has no type for it")
		}
		return unknown
	})
	if !parts.IsText() {
		out["content"] = parts
	}
	if m.Role == trace.Tool {
		out["tool_call_id"] = m.ToolCallID
	}
	if m.Reasoning != "" {
		out["reasoning_content"] = m.Reasoning
	}
	var calls []object
	for _, call := range m.ToolCalls {
		calls = append(calls, object{"id": call.ID, "name": call.Name, "arguments": call.Arguments})
	}
	if calls != nil {
		out["tool_calls"] = calls
	}
	return out
}

func verifiersTools(chatTools []json.RawMessage) []object {
	tools := []object{}
	for _, raw := range chatTools {
		var tool struct{ Function map[string]json.RawMessage }
		if json.Unmarshal(raw, &tool) != nil || tool.Function["name"] == nil {
			continue
		}
		flat := object{"description": ""}
		for key, value := range tool.Function {
			if string(value) != "null" {
				flat[key] = value
			}
		}
		tools = append(tools, flat)
	}
	return tools
}

var endpoints = map[string]string{"chat": "/chat/completions", "messages": "/messages", "responses": "/responses", "gemini": ":generateContent"}

func (g *verifiersGraph) modelCalls() []object {
	calls := []object{}
	for _, call := range g.trace.ModelCalls {
		out := object{"model": call.Model, "endpoint": endpoints[call.Dialect], "sampling": call.Sampling, "time": timeSpan(call.Started, call.Ended)}
		if call.Node == nil {
			out["error"] = object{"type": "model", "message": call.Error}
		} else if index, ok := g.sampled[*call.Node]; ok {
			out["node"] = index
		} else {
			continue
		}
		if slices.Contains([]string{"stop", "length", "tool_calls"}, call.FinishReason) {
			out["finish_reason"] = call.FinishReason
		}
		// There, prompt_tokens leaves out the cached ones.
		u := call.Usage
		out["usage"] = object{
			"prompt_tokens": u.PromptTokens - u.CachedTokens, "cached_input_tokens": u.CachedTokens,
			"completion_tokens": u.CompletionTokens, "reasoning_tokens": u.ReasoningTokens,
		}
		calls = append(calls, out)
	}
	return calls
}

func timeSpan(start, end time.Time) object {
	return object{"start": seconds(start), "end": seconds(end)}
}

// seconds returns Unix time, and 0 for the zero time.
func seconds(t time.Time) float64 {
	if t.IsZero() {
		return 0
	}
	return float64(t.UnixMicro()) / 1e6
}
