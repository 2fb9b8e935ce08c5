package forms

import (
	"encoding/json"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/interpose/interpose/internal/dialect"
	"github.com/interpose/interpose/internal/rawjson"
	"github.com/interpose/interpose/trace"
)

// objectArguments makes the arguments of each call a JSON object. Text that is none
// is kept, as a string within one, so that the model still sees its mistake.
func objectArguments(_ Request, messages []message) []message {
	return mendArguments(messages, func(arguments string) string {
		if strings.TrimSpace(arguments) == "" {
			return "{}"
		}
		return dialect.Unambiguous(arguments)
	})
}

// plainArguments does the same for JSON that some parsers refuse: a number that no
// float holds, or half of a surrogate pair.
func plainArguments(_ Request, messages []message) []message {
	return mendArguments(messages, func(arguments string) string {
		if !json.Valid([]byte(arguments)) {
			return arguments
		}
		var parsed any
		if json.Unmarshal([]byte(arguments), &parsed) != nil {
			return dialect.Unparsed(arguments)
		}
		const replacement = "\uFFFD" // what the half of a pair is read as
		if strings.Count(fmt.Sprint(parsed), replacement) > strings.Count(arguments, replacement) {
			return dialect.Unparsed(arguments)
		}
		return arguments
	})
}

func mendArguments(messages []message, mend func(string) string) []message {
	// mended returns the object that holds some arguments, or nil if they stay.
	mended := func(holder rawjson.Value) rawjson.Value {
		written := holder.Get("arguments").Text()
		if arguments := mend(written); arguments != written {
			return holder.With("arguments", arguments)
		}
		return nil
	}
	for i, m := range messages {
		if m.Get("type").Text() == "function_call" { // an item of the Responses API
			if item := mended(m.Value); item != nil {
				messages[i] = m.as(item)
			}
		}
	}
	return eachTurn(messages, func(m message) message {
		calls, changed := m.calls(), false
		for i, call := range calls {
			if function := mended(call.Get("function")); function != nil {
				calls[i], changed = call.With("function", function), true
			}
		}
		if !changed {
			return m
		}
		return m.with("tool_calls", calls)
	})
}

var validName = regexp.MustCompile(`^[\w-]{1,64}$`)

// unknownCallsAsText tells a turn in words if it calls a tool that is not on offer.
// Its results become user messages.
func unknownCallsAsText(r Request, messages []message) []message {
	offered := map[string]bool{}
	for _, tool := range rawjson.Value(r.Tools).Elements() {
		offered[tool.Get("function").Get("name").Text()] = true
	}
	unknown := func(call rawjson.Value) bool {
		name := call.Get("function").Get("name").Text()
		if len(offered) == 0 { // as in a request for a summary
			return !validName.MatchString(name)
		}
		return !offered[name]
	}
	for i, m := range messages {
		if !slices.ContainsFunc(m.calls(), unknown) {
			continue
		}
		content := m.Get("content")
		for _, call := range m.calls() {
			function := call.Get("function")
			content = joined(content, rawjson.String(function.Get("name").Text()+"("+function.Get("arguments").Text()+")"))
		}
		messages[i] = m.with("content", content, "tool_calls", rawjson.Value(nil))
		for j, result := range resultsAfter(messages, i) {
			messages[i+1+j] = result.as(rawjson.Build("role", "user", "content", result.Get("content")))
		}
	}
	return messages
}

// resultsAfter returns the results that follow the turn at index i.
func resultsAfter(messages []message, i int) []message {
	end := i + 1
	for end < len(messages) && messages[end].role() == trace.Tool {
		end++
	}
	return messages[i+1 : end]
}

// uniqueIDs renames each call whose ID an earlier one has.
func uniqueIDs(_ Request, messages []message) []message {
	seen := map[string]bool{}
	return renameCalls(messages, func(id string) bool {
		repeated := seen[id]
		seen[id] = true
		return repeated
	})
}

var shortID = regexp.MustCompile(`^[A-Za-z0-9]{9}$`)

// shortIDs renames each call whose ID is not nine letters and digits, as Mistral's are.
func shortIDs(_ Request, messages []message) []message {
	return renameCalls(messages, func(id string) bool { return !shortID.MatchString(id) })
}

// renameCalls gives the chosen calls, and their results, an ID made of the call's number.
func renameCalls(messages []message, chosen func(id string) bool) []message {
	number := 0
	for i, m := range messages {
		calls := m.calls()
		if len(calls) == 0 {
			continue
		}
		results := resultsAfter(messages, i)
		for j, at := range matchResults(calls, results) {
			number++
			if !chosen(calls[j].Get("id").Text()) {
				continue
			}
			id := fmt.Sprintf("call%05d", number)
			calls[j] = calls[j].With("id", id)
			m.fresh = true
			if at >= 0 {
				results[at] = results[at].with("tool_call_id", id)
			}
		}
		if m.fresh {
			messages[i] = m.with("tool_calls", calls)
		}
	}
	return messages
}

// matchResults returns the index of each call's result, or -1. Calls that share an
// ID have their results in order.
func matchResults(calls []rawjson.Value, results []message) []int {
	byID := map[string][]int{}
	for i, result := range results {
		id := result.Get("tool_call_id").Text()
		byID[id] = append(byID[id], i)
	}
	matched := make([]int, len(calls))
	for i, call := range calls {
		id := call.Get("id").Text()
		matched[i] = -1
		if len(byID[id]) > 0 {
			matched[i], byID[id] = byID[id][0], byID[id][1:]
		}
	}
	return matched
}

// singleCalls gives each call of a turn a turn of its own, followed by its result.
func singleCalls(_ Request, messages []message) (split []message) {
	for i := 0; i < len(messages); i++ {
		turn, calls := messages[i], messages[i].calls()
		if len(calls) < 2 {
			split = append(split, turn)
			continue
		}
		results := resultsAfter(messages, i)
		matched := matchResults(calls, results)
		if len(results) != len(calls) || slices.Contains(matched, -1) {
			split = append(split, turn)
			continue
		}
		i += len(results)
		turn = turn.over(results[len(results)-1])
		for j, at := range matched {
			split = append(split, turn.with("tool_calls", calls[j:j+1]), results[at].over(turn))
			turn = turn.as(rawjson.Build("role", "assistant", "content", ""))
		}
	}
	return split
}
