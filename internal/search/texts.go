package search

import (
	"encoding/json"
	"regexp"
	"strings"

	"github.com/interpose/interpose/trace"
)

// Text is something that is searched, and where it stands: at a node, at a call, or at neither.
type Text struct {
	Text string
	Node *int
	Call string
	// System marks a system prompt.
	System bool
}

// Texts returns what is searched of these parts of a trace.
func Texts(nodes []trace.Node, calls []trace.LedgerEntry, modelCalls []trace.ModelCall, receipts []trace.Receipt, steps []trace.FileStep) (texts []Text) {
	var at Text
	add := func(all ...string) {
		for _, at.Text = range all {
			if at.Text != "" {
				texts = append(texts, at)
			}
		}
	}
	addMessage := func(m *trace.Message) {
		if m == nil {
			return
		}
		at.System = m.Role == trace.System
		add(m.Text(), m.Reasoning)
		if text := m.Text(); m.Role == trace.Tool && strings.Contains(text, `\`) && looksLikeJSON.MatchString(text) {
			add(unescaped(text))
		}
		for _, call := range m.ToolCalls {
			add(call.Name, unescaped(call.Arguments))
		}
	}
	for _, n := range nodes {
		at = Text{Node: new(n.ID)}
		addMessage(&n.Message)
		addMessage(n.Original)
	}
	for _, call := range calls {
		at = Text{Call: call.ID}
		add(unescaped(call.Arguments), unescaped(call.ExecutedArguments))
		if call.Result != nil {
			addMessage(&call.Result.Message)
			addMessage(call.Result.Original)
		}
	}
	for _, call := range modelCalls {
		at = Text{Node: call.Node}
		add(call.Error)
	}
	for _, receipt := range receipts {
		at = Text{Node: receipt.Node, Call: receipt.ToolCallID}
		add(receipt.Reason, receipt.Error, receipt.Mask)
		for _, m := range receipt.Dropped {
			addMessage(&m)
		}
	}
	for _, step := range steps {
		if len(step.Calls) == 0 {
			continue // the setup's, which no call shows
		}
		at = Text{Call: step.Calls[0]}
		add(step.Touched...)
		for _, edit := range step.Edits {
			add(edit.Path)
		}
	}
	return texts
}

// looksLikeJSON tells a result whose backslashes may be escapes from one such as C:\temp.
var looksLikeJSON = regexp.MustCompile(`(?m)^\s*[\[{]*\s*"|\\u[0-9a-fA-F]{4}`)

var escapes = regexp.MustCompile(`(?:\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])+`)

// unescaped returns JSON text with the characters that its escapes stand for.
func unescaped(raw string) string {
	if !strings.Contains(raw, `\`) {
		return raw
	}
	return escapes.ReplaceAllStringFunc(raw, func(run string) (text string) {
		_ = json.Unmarshal([]byte(`"`+run+`"`), &text) // the pattern matches only what is valid
		return text
	})
}

// LeastOfID is how much of an ID finds it. A shorter word, such as "add", is the start of many a random one.
const LeastOfID = 8

// InSummary names what a whole query finds outside the texts of a rollout, if anything. The store asks the same in SQL.
func InSummary(query string, s trace.Summary) string {
	names := func(id string) bool { return id == query || len(query) >= LeastOfID && strings.HasPrefix(id, query) }
	switch {
	case names(s.ID):
		return "ID"
	case names(s.Run):
		return "run"
	case s.TaskID == query:
		return "task"
	case Holds(s.Reason, query):
		return "ending"
	}
	return ""
}
