package forms

import (
	"bytes"
	"cmp"
	"regexp"
	"slices"
	"strings"

	"github.com/interpose/interpose/internal/dialect"
	"github.com/interpose/interpose/internal/rawjson"
	"github.com/interpose/interpose/trace"
)

// nothing stands where a server wants words, and there were none.
const nothing = "(empty)"

// noEmptyTurns gives a text to each turn that has neither one nor a call, and to each empty result.
func noEmptyTurns(_ Request, messages []message) []message {
	for i, m := range messages {
		content := m.Get("content")
		_, said := dialect.SplitThoughts(content)
		blank := func(part rawjson.Value) bool {
			return part.Get("type").Text() == "text" && strings.TrimSpace(part.Get("text").Text()) == ""
		}
		empty := len(slices.DeleteFunc(dialect.Parts(said), blank)) == 0
		if empty && m.role() != trace.System && len(m.calls()) == 0 {
			if !content.IsArray() {
				content = nil
			}
			messages[i] = m.with("content", joined(content, rawjson.String(nothing)))
		}
	}
	return messages
}

// marker matches text that a template or tokenizer takes for its own, such as <|image|>.
var marker = regexp.MustCompile(`<(\|\w+\||__\w+__)>`)

// noMarkers breaks each such marker with a space, and replaces each NUL.
func noMarkers(_ Request, messages []message) []message {
	for i, m := range messages {
		text := bytes.ReplaceAll(marker.ReplaceAll(m.Value, []byte("< $1>")), []byte(`\u0000`), []byte(`\ufffd`))
		if m.role() != trace.System && !bytes.Equal(text, m.Value) {
			messages[i] = m.as(text)
		}
	}
	return messages
}

func noNullContent(_ Request, messages []message) []message {
	return eachTurn(messages, func(m message) message {
		if m.Get("content").IsNull() {
			return m.with("content", "")
		}
		return m
	})
}

// noExtraMembers leaves out what a server wrote into a turn besides its reasoning, text and calls.
func noExtraMembers(_ Request, messages []message) []message {
	usual := []string{"role", "name", "content", "reasoning", "reasoning_content", "tool_calls"}
	return eachTurn(messages, func(m message) message {
		members := m.Object()
		kept := slices.DeleteFunc(slices.Clone(members), func(member rawjson.Member) bool { return !slices.Contains(usual, member.Key) })
		if len(kept) == len(members) {
			return m
		}
		return m.as(kept.Value())
	})
}

// reasoningAs returns the form that has reasoning in the member of this name, or nowhere.
func reasoningAs(name string) func(Request, []message) []message {
	return func(_ Request, messages []message) []message {
		return eachTurn(messages, func(m message) message {
			thoughts, said := dialect.SplitThoughts(m.Get("content"))
			reasoning := cmp.Or(m.Get("reasoning_content").Text(), m.Get("reasoning").Text(), dialect.ThoughtText(thoughts))
			turn := m.Object().Without("reasoning", "reasoning_content")
			onlyThere := len(thoughts) == 0 && len(turn) == len(m.Object())-1 && m.Get(name) != nil
			if reasoning == "" || onlyThere {
				return m
			}
			if len(thoughts) > 0 {
				turn = turn.With("content", said)
			}
			if name != "" {
				turn = turn.With(name, reasoning)
			}
			return m.as(turn.Value())
		})
	}
}

func noSystem(_ Request, messages []message) []message {
	for i, m := range messages {
		if role := m.role(); role == trace.System || role == "developer" {
			messages[i] = m.with("role", "user")
		}
	}
	return messages
}

// alternatingRoles makes the user and the assistant take turns, leaving aside calls
// and results. A message joins the one before it if that has the same role. A user's
// text after a result joins the result, since the user has not had an answer yet.
func alternatingRoles(_ Request, messages []message) (merged []message) {
	filler := func(role trace.Role, before message) message {
		return before.as(rawjson.Build("role", string(role), "content", nothing))
	}
	for _, m := range messages {
		var last message
		if len(merged) > 0 {
			last = merged[len(merged)-1]
		}
		userAfterResult := m.role() == trace.User && last.role() == trace.Tool
		atStart := !slices.Contains([]trace.Role{trace.User, trace.Assistant, trace.Tool}, last.role())
		switch {
		case m.role() == trace.User && last.role() == trace.User, userAfterResult && isText(m.Get("content")):
			merged[len(merged)-1] = last.with("content", joined(last.Get("content"), m.Get("content"))).over(m)
		case userAfterResult: // a result cannot hold an image
			merged = append(merged, filler(trace.Assistant, m), m)
		case m.role() == trace.Assistant && last.role() == trace.Assistant && len(last.calls()) == 0:
			merged[len(merged)-1] = m.with("content", joined(last.Get("content"), m.Get("content"))).over(last)
		case m.role() == trace.Assistant && atStart:
			merged = append(merged, filler(trace.User, m), m)
		default:
			merged = append(merged, m)
		}
	}
	return merged
}

func isText(content rawjson.Value) bool {
	return !slices.ContainsFunc(content.List(), func(part rawjson.Value) bool { return part.Get("type").Text() != "text" })
}

// joined returns one content after another. Two strings get an empty line between them.
func joined(a, b rawjson.Value) rawjson.Value {
	switch {
	case a.IsEmpty():
		return b
	case b.IsEmpty():
		return a
	case a.IsString() && b.IsString():
		return rawjson.String(a.Text() + "\n\n" + b.Text())
	}
	return rawjson.Array(append(dialect.Parts(a), dialect.Parts(b)...)...)
}
