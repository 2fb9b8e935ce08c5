package dialect

import (
	"cmp"
	"slices"
	"strings"

	"github.com/interpose/interpose/internal/rawjson"
)

// Chat servers give reasoning in the member reasoning_content, in the member
// reasoning, or as parts of the content. Some read it back only from where they wrote
// it, and some refuse it anywhere else.

// thoughtKinds lists the types of a content part that holds reasoning.
var thoughtKinds = []string{"thinking", "reasoning", "think"}

func isThought(part value) bool { return slices.Contains(thoughtKinds, typeOf(part)) }

// SplitThoughts returns the parts of a chat message's content that hold reasoning, and the rest.
func SplitThoughts(content value) (thoughts []value, said value) {
	var rest []value
	for _, part := range content.Elements() {
		if isThought(part) {
			thoughts = append(thoughts, part)
		} else {
			rest = append(rest, part)
		}
	}
	switch {
	case thoughts == nil:
		return nil, content
	case rest == nil:
		return thoughts, rawjson.String("")
	}
	return thoughts, rawjson.Array(rest...)
}

// ThoughtText returns the reasoning in such parts.
func ThoughtText(thoughts []value) string {
	texts := make([]string, len(thoughts))
	for i, part := range thoughts {
		texts[i] = plainText(part.Get(thoughtMember(part)))
	}
	return strings.Join(texts, "\n")
}

// thoughtMember returns the member of a part that has its reasoning.
func thoughtMember(part value) string {
	for _, name := range []string{"text", "content", "summary"} {
		if part.Get(typeOf(part)) == nil && !part.Get(name).IsEmpty() {
			return name
		}
	}
	return typeOf(part)
}

// plainText returns the text of a string, or of a list of text parts.
func plainText(v value) string {
	var text []byte
	for _, part := range Parts(v) {
		text = part.Get("text").AppendText(text)
	}
	return string(text)
}

// bothNames is the place of reasoning that came under both, or from another dialect.
var bothNames = rawjson.String("both")

// readReasoning returns the reasoning of a turn, and where it stood: "reasoning",
// "both", or the parts that held it. The place is nil for reasoning_content, which is
// where a trace has it.
func readReasoning(turn object, thoughts []value) (reasoning string, place value) {
	older, newer := turn.Get("reasoning_content").Text(), turn.Get("reasoning").Text()
	switch {
	case thoughts != nil:
		return cmp.Or(ThoughtText(thoughts), older, newer), rawjson.Array(thoughts...).Compact()
	case newer == "":
		return older, nil
	case older == "":
		return newer, rawjson.String("reasoning")
	}
	return older, bothNames
}

// withReasoning returns a turn with its reasoning in that place.
func withReasoning(turn object, reasoning string, place value) object {
	text := optional(reasoning)
	switch {
	case place == nil:
		return turn.With("reasoning_content", text)
	case place.Text() == "reasoning":
		return turn.With("reasoning", text)
	case !place.IsArray():
		return turn.With("reasoning_content", text, "reasoning", text)
	}
	parts := place.List()
	if content := turn.Get("content"); !content.IsEmpty() {
		parts = append(parts, Parts(content)...)
	}
	return turn.With("content", parts)
}

// partDeltas puts together what a stream sends as content parts, but for their text.
type partDeltas struct {
	// thought is the latest piece of reasoning, and reasoning the text of them all.
	thought   object
	reasoning []byte
	others    []value
}

// add takes in a list of parts, and returns their text as a JSON string.
func (p *partDeltas) add(parts value) value {
	var text []byte
	for _, part := range parts.Elements() {
		switch {
		case isThought(part):
			p.thought = underlay(part.Compact().Object(), p.thought)
			p.reasoning = append(p.reasoning, ThoughtText([]value{part})...)
		case typeOf(part) == "text":
			text = part.Get("text").AppendText(text)
		default:
			p.others = append(p.others, part.Compact())
		}
	}
	return rawjson.String(string(text))
}

// around returns the whole content, given its text.
func (p *partDeltas) around(text value) value {
	var parts []value
	if p.thought != nil {
		member, reasoning := thoughtMember(p.thought.Value()), rawjson.String(string(p.reasoning))
		if p.thought.Get(member).IsArray() {
			reasoning = rawjson.Array(Parts(reasoning)...)
		}
		parts = append(parts, p.thought.With(member, reasoning).Value())
	}
	if parts == nil && p.others == nil {
		return text
	}
	if !text.IsEmpty() {
		parts = append(parts, Parts(text)...)
	}
	return rawjson.Array(append(parts, p.others...)...)
}
