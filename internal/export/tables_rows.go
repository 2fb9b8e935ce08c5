package export

import (
	"cmp"
	"iter"
	"maps"
	"slices"
	"time"

	"github.com/interpose/interpose/internal/agent"
	"github.com/interpose/interpose/trace"
)

// In these rows, an optional column is null where its Go value is zero.

// source is a trace with what the tables look up in it.
type source struct {
	*trace.Trace
	// turns holds the number, from 1, of each reply that the agent was given, by its node.
	turns map[int]int64
	// calls and results are by the ID of the call.
	calls   map[string]trace.ToolCall
	results map[string]trace.Message
}

func newSource(t *trace.Trace) source {
	s := source{t, map[int]int64{}, map[string]trace.ToolCall{}, map[string]trace.Message{}}
	for i, node := range t.Replies() {
		s.turns[node] = int64(i + 1)
	}
	// Backward, so that what a call first was wins over a later edit of the history.
	for _, n := range slices.Backward(t.Nodes) {
		for _, call := range n.Message.ToolCalls {
			s.calls[call.ID] = call
		}
		if n.Message.Role == trace.Tool {
			s.results[n.Message.ToolCallID] = n.Message
		}
	}
	return s
}

func (s source) turn(node *int) int64 {
	if node == nil {
		return 0
	}
	return s.turns[*node]
}

// micros is a time as a column has it.
func micros(t time.Time) int64 {
	if t.IsZero() {
		return 0
	}
	return t.UnixMicro()
}

type rolloutRow struct {
	RolloutID        string   `parquet:"rollout_id"`
	Run              string   `parquet:"run,optional"`
	TaskID           string   `parquet:"task_id,optional"`
	GroupID          string   `parquet:"group_id,optional"`
	Harness          string   `parquet:"harness,optional"`
	Model            string   `parquet:"model,optional"`
	ModelVersion     string   `parquet:"model_version,optional"`
	Status           string   `parquet:"status"`
	Cause            string   `parquet:"cause,optional"`
	Reason           string   `parquet:"reason,optional"`
	Reward           *float64 `parquet:"reward,optional"`
	Turns            int      `parquet:"turns"`
	PromptTokens     int      `parquet:"prompt_tokens"`
	CompletionTokens int      `parquet:"completion_tokens"`
	Started          int64    `parquet:"started,optional,timestamp(microsecond)"`
	Ended            int64    `parquet:"ended,optional,timestamp(microsecond)"`
	ForkedFrom       string   `parquet:"forked_from,optional"`
	ForkedTurn       *int     `parquet:"forked_turn,optional"`
	Task             string   `parquet:"task,optional"`
	Metadata         string   `parquet:"metadata,optional"`
}

func rolloutRows(s source) iter.Seq[rolloutRow] {
	row := rolloutRow{
		RolloutID: s.ID, Run: s.Run, TaskID: s.TaskID, GroupID: s.Group, Harness: s.Harness, Model: s.Model, ModelVersion: s.ModelVersion,
		Status: string(s.Status), Cause: string(s.Cause), Reason: s.Reason, Reward: s.Reward,
		Turns: s.Turns, PromptTokens: s.Usage.PromptTokens, CompletionTokens: s.Usage.CompletionTokens,
		Started: micros(s.Started), Ended: micros(s.Ended), Task: string(s.Task), Metadata: string(s.Metadata),
	}
	if s.ForkedFrom != nil {
		row.ForkedFrom, row.ForkedTurn = s.ForkedFrom.ID, &s.ForkedFrom.Turn
	}
	return slices.Values([]rolloutRow{row})
}

// turnRow is one model call.
type turnRow struct {
	RolloutID        string  `parquet:"rollout_id"`
	Turn             int64   `parquet:"turn,optional"`
	Node             *int    `parquet:"node,optional"`
	Branch           string  `parquet:"branch,optional"`
	Agent            string  `parquet:"agent,optional"`
	Model            string  `parquet:"model,optional"`
	ModelVersion     string  `parquet:"model_version,optional"`
	FinishReason     string  `parquet:"finish_reason,optional"`
	Error            string  `parquet:"error,optional"`
	PromptTokens     int     `parquet:"prompt_tokens"`
	CompletionTokens int     `parquet:"completion_tokens"`
	Started          int64   `parquet:"started,optional,timestamp(microsecond)"`
	Ended            int64   `parquet:"ended,optional,timestamp(microsecond)"`
	Text             string  `parquet:"text"`
	Reasoning        string  `parquet:"reasoning"`
	Reward           float64 `parquet:"reward"`
	Mask             string  `parquet:"mask,optional"`
}

func turnRows(s source) iter.Seq[turnRow] {
	return func(yield func(turnRow) bool) {
		credits := s.Credits()
		for _, call := range s.ModelCalls {
			row := turnRow{
				RolloutID: s.ID, Turn: s.turn(call.Node), Node: call.Node, Model: call.Model, ModelVersion: call.ModelVersion,
				FinishReason: call.FinishReason, Error: call.Error,
				PromptTokens: call.Usage.PromptTokens, CompletionTokens: call.Usage.CompletionTokens,
				Started: micros(call.Started), Ended: micros(call.Ended),
			}
			if call.Node != nil {
				n := s.Nodes[*call.Node]
				row.Branch, row.Agent, row.Text, row.Reasoning = string(n.Branch), n.Agent, n.Message.Text(), n.Message.Reasoning
				row.Reward, row.Mask = credits[n.ID].Reward, credits[n.ID].Mask
			}
			if !yield(row) {
				return
			}
		}
	}
}

type toolCallRow struct {
	RolloutID  string `parquet:"rollout_id"`
	ToolCallID string `parquet:"tool_call_id"`
	Turn       int64  `parquet:"turn,optional"`
	Node       *int   `parquet:"node,optional"`
	Name       string `parquet:"name"`
	Outcome    string `parquet:"outcome"`
	IsError    bool   `parquet:"is_error"`
	Started    int64  `parquet:"started,optional,timestamp(microsecond)"`
	Ended      int64  `parquet:"ended,optional,timestamp(microsecond)"`
	Arguments  string `parquet:"arguments"`
	Command    string `parquet:"command,optional"`
	Result     string `parquet:"result"`
}

func toolCallRows(s source) iter.Seq[toolCallRow] {
	return func(yield func(toolCallRow) bool) {
		for _, entry := range s.ToolCalls {
			arguments := cmp.Or(entry.Arguments, s.calls[entry.ID].Arguments)
			result := s.results[entry.ID]
			if entry.Result != nil {
				result = entry.Result.Message
			}
			row := toolCallRow{
				RolloutID: s.ID, ToolCallID: entry.ID, Turn: s.turn(entry.Node), Node: entry.Node, Name: entry.Name,
				Outcome: string(entry.Outcome), IsError: result.IsError, Started: micros(entry.Started), Ended: micros(entry.Ended),
				Arguments: arguments, Command: agent.Command(entry.Name, arguments), Result: result.Text(),
			}
			if !yield(row) {
				return
			}
		}
	}
}

type scoreRow struct {
	RolloutID string   `parquet:"rollout_id"`
	Name      string   `parquet:"name"`
	Kind      string   `parquet:"kind"`
	Value     *float64 `parquet:"value,optional"`
	Error     string   `parquet:"error,optional"`
	Note      string   `parquet:"note,optional"`
}

func scoreRows(s source) iter.Seq[scoreRow] {
	var rows []scoreRow
	for _, name := range slices.Sorted(maps.Keys(s.Scores)) {
		rows = append(rows, scoreRow{RolloutID: s.ID, Name: name, Kind: "score", Value: new(s.Scores[name]), Note: s.ScoreNotes[name]})
	}
	for _, name := range slices.Sorted(maps.Keys(s.ScoreErrors)) {
		rows = append(rows, scoreRow{RolloutID: s.ID, Name: name, Kind: "score", Error: s.ScoreErrors[name], Note: s.ScoreNotes[name]})
	}
	for _, name := range slices.Sorted(maps.Keys(s.Metrics)) {
		rows = append(rows, scoreRow{RolloutID: s.ID, Name: name, Kind: "metric", Value: new(s.Metrics[name])})
	}
	return slices.Values(rows)
}

type receiptRow struct {
	RolloutID   string  `parquet:"rollout_id"`
	Interceptor string  `parquet:"interceptor"`
	Event       string  `parquet:"event"`
	Decision    string  `parquet:"decision"`
	Reason      string  `parquet:"reason,optional"`
	Error       string  `parquet:"error,optional"`
	Node        *int    `parquet:"node,optional"`
	ToolCallID  string  `parquet:"tool_call_id,optional"`
	Started     int64   `parquet:"started,optional,timestamp(microsecond)"`
	DurationMS  float64 `parquet:"duration_ms"`
}

func receiptRows(s source) iter.Seq[receiptRow] {
	return func(yield func(receiptRow) bool) {
		for _, r := range s.Receipts {
			row := receiptRow{
				RolloutID: s.ID, Interceptor: r.Interceptor, Event: r.Event, Decision: r.Decision, Reason: r.Reason, Error: r.Error,
				Node: r.Node, ToolCallID: r.ToolCallID, Started: micros(r.Started), DurationMS: r.DurationMS,
			}
			if !yield(row) {
				return
			}
		}
	}
}
