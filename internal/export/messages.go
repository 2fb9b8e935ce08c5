package export

import (
	"cmp"
	"encoding/json"
	"slices"

	"github.com/interpose/interpose/trace"
)

// chat is a conversation as Hugging Face's chat templates and TRL take it.
type chat struct {
	RolloutID string            `json:"rollout_id"`
	Group     string            `json:"group"`
	Branch    trace.Branch      `json:"branch"`
	Status    trace.Status      `json:"status"`
	Reward    *decimal          `json:"reward"`
	Messages  []chatMessage     `json:"messages"`
	Tools     []json.RawMessage `json:"tools"`
	// TurnRewards has an entry for each assistant message that has no weight of 0.
	TurnRewards []decimal          `json:"turn_rewards"`
	Agent       string             `json:"agent"`
	Model       string             `json:"model"`
	TaskID      string             `json:"task_id"`
	Run         string             `json:"run"`
	Scores      map[string]decimal `json:"scores"`
}

type chatMessage struct {
	Role      trace.Role    `json:"role"`
	Content   trace.Content `json:"content"`
	Name      string        `json:"name,omitempty"`
	Reasoning string        `json:"reasoning_content,omitempty"`
	// Thinking is Reasoning again, under the name that some templates read.
	Thinking   *string    `json:"thinking,omitempty"`
	ToolCalls  []chatCall `json:"tool_calls,omitempty"`
	ToolCallID string     `json:"tool_call_id,omitempty"`
	// Weight is 0 on an assistant turn that is not this line's to learn from.
	Weight *int `json:"weight,omitempty"`
}

type chatCall struct {
	ID       string       `json:"id"`
	Type     string       `json:"type"`
	Function chatFunction `json:"function"`
}

type chatFunction struct {
	Name      string          `json:"name"`
	Arguments json.RawMessage `json:"arguments"`
}

// chats yields each conversation up to its last sampled turn.
func (e *exporter) chats(yield func(any) bool) {
	t, calls := e.trace, modelCalls(e.trace)
	if t.Turns == 0 {
		e.leaveOut("rollout", "nothing was sampled")
	}
	// given holds the turns that no further line is to learn from.
	given, credits := map[int]bool{}, t.Credits()
	for node, credit := range credits {
		given[node] = credit.Mask != ""
	}
	for _, c := range e.conversations(trace.Side, trace.Abandoned, trace.Replaced) {
		branch := c.last().Branch
		for len(c) > 0 && (!c.last().Sampled || given[c.last().ID]) {
			c = c[:len(c)-1]
		}
		if len(c) == 0 {
			continue
		}
		messages, ok := chatMessages(c, given)
		if !ok {
			e.leaveOut("conversation", "the arguments of a tool call are not a JSON object, which chat templates need")
			continue
		}
		if slices.ContainsFunc(c, func(n trace.Node) bool { return isCrowded(n.Message) || len(n.Message.ToolCalls) > 1 }) {
			e.note("conversation", "kept %s with ", "a turn that the templates of gpt-oss and Llama 3 cannot show whole")
		}
		line := chat{
			RolloutID: t.ID, Group: t.Group, Branch: branch, Status: t.Status, Reward: (*decimal)(t.RewardOf(c.last().Agent)), Messages: messages, Tools: c.tools(calls),
			Agent: c.last().Agent, Model: cmp.Or(calls[c.last().ID].NamedModel, calls[c.last().ID].Model), TaskID: t.TaskID, Run: t.Run, Scores: decimalsByName(t.Scores),
		}
		for _, n := range c {
			if n.Sampled && !given[n.ID] {
				line.TurnRewards = append(line.TurnRewards, decimal(credits[n.ID].Reward))
			}
			given[n.ID] = true
		}
		if !yield(line) {
			return
		}
	}
}

// isCrowded reports whether a turn has reasoning, text and a call, which gpt-oss's template refuses.
func isCrowded(m trace.Message) bool {
	return m.Reasoning != "" && m.Text() != "" && len(m.ToolCalls) > 0
}

func chatMessages(c conversation, given map[int]bool) (messages []chatMessage, ok bool) {
	for _, n := range c {
		m := n.Message
		out := chatMessage{Role: m.Role, Content: m.Content, Name: m.Name, Reasoning: m.Reasoning, ToolCallID: cmp.Or(m.NativeID, m.ToolCallID)}
		for _, call := range m.ToolCalls {
			arguments, ok := argumentsObject(call)
			if !ok {
				return nil, false
			}
			out.ToolCalls = append(out.ToolCalls, chatCall{cmp.Or(call.NativeID, call.ID), "function", chatFunction{call.Name, arguments}})
		}
		if m.Reasoning != "" {
			out.Thinking = new(m.Reasoning)
		}
		if isCrowded(m) {
			out.Thinking = new("") // if it were absent, transformers would fill it in
		}
		if m.Role == trace.Assistant && (!n.Sampled || given[n.ID]) {
			out.Weight = new(0)
		}
		messages = append(messages, out)
	}
	return messages, true
}
