package tasks

import (
	"slices"

	"github.com/interpose/interpose/internal/rawjson"
	"github.com/interpose/interpose/trace"
)

// A prompt's history may hold tool calls and their results. They are context: none of them runs.

// isCallItem reports whether an item of a prompt is a call as Responses writes it.
func isCallItem(item rawjson.Value) bool { return item.Get("type").Text() == "function_call" }

// readCalls reads the calls of a Chat Completions message.
func readCalls(list rawjson.Value) (calls []trace.ToolCall, err error) {
	if !list.IsEmpty() && !list.IsArray() {
		return nil, Unsupportedf(`"tool_calls" must be a list`)
	}
	for _, written := range list.Elements() {
		call, err := readCall(written.Get("id"), written.Get("function"))
		if err != nil {
			return nil, err
		}
		calls = append(calls, call)
	}
	return calls, nil
}

// readCall takes the arguments as text, or as the object that data sets often have.
func readCall(id, function rawjson.Value) (trace.ToolCall, error) {
	arguments := function.Get("arguments")
	call := trace.ToolCall{ID: id.Text(), Name: function.Get("name").Text(), Arguments: arguments.Text()}
	if arguments.IsObject() {
		call.Arguments = string(arguments.Compact())
	}
	if call.ID == "" || call.Name == "" {
		return call, Unsupportedf("tool calls in a prompt each need an ID and a function's name")
	}
	return call, nil
}

func readResult(id, output rawjson.Value) (trace.Message, error) {
	content, err := readText(trace.Tool, output)
	return trace.Message{Role: trace.Tool, ToolCallID: id.Text(), Content: content}, err
}

// checkCalls requires what servers do: that each call's result follows it, before any other message.
func checkCalls(messages []trace.Message) error {
	var open []trace.ToolCall
	for _, m := range messages {
		if m.Role != trace.Tool {
			if len(open) > 0 {
				return Unsupportedf("the tool call %q has no result before the next message", open[0].ID)
			}
			open = slices.Clone(m.ToolCalls)
			continue
		}
		i := slices.IndexFunc(open, func(call trace.ToolCall) bool { return call.ID == m.ToolCallID })
		if i < 0 {
			return Unsupportedf("the tool result with the ID %q answers no call of the turn before it", m.ToolCallID)
		}
		open = slices.Delete(open, i, i+1)
	}
	return nil
}
