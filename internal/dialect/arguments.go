package dialect

import (
	"encoding/json"
	"slices"
	"strings"

	"github.com/interpose/interpose/internal/rawjson"
)

// A model's arguments are any text. An interceptor reads them strictly, with the
// last of a repeated key, and a harness must not be able to find more in them.

const unparsed = "__unparsedToolInput"

// Arguments parses a call's arguments as an interceptor reads them, with numbers
// as [json.Number]. The result is empty, and not nil, unless raw is one JSON object.
func Arguments(raw string) map[string]any {
	var args map[string]any
	dec := json.NewDecoder(strings.NewReader(raw))
	dec.UseNumber()
	if dec.Decode(&args) != nil || args == nil || strings.TrimSpace(raw[dec.InputOffset():]) != "" {
		return map[string]any{}
	}
	return args
}

// inputOf returns arguments as an object. Text that is not one is wrapped, since
// a lenient client would complete `{"command":"rm x"` and run what no
// interceptor could read. The wrapper is the one that Claude Code itself uses.
func inputOf(arguments string) value {
	if v, err := rawjson.ParseLastWins([]byte(arguments)); err == nil && v.IsObject() {
		return v
	}
	if strings.TrimSpace(arguments) == "" {
		return value("{}")
	}
	return value(Unparsed(arguments))
}

// Unparsed returns an object that holds arguments as a string.
func Unparsed(arguments string) string {
	return string(build(unparsed, build("raw", arguments, "len", len(arguments))))
}

// Unambiguous returns arguments in a form that every harness reads as an
// interceptor does. A valid object keeps its bytes, and so does a blank text.
// Anything else a harness might mend or decode again, so it is written anew.
func Unambiguous(arguments string) string {
	v, err := rawjson.Parse([]byte(arguments))
	if err == nil && v.IsObject() {
		return arguments
	}
	if strings.TrimSpace(arguments) == "" {
		return arguments
	}
	return string(inputOf(arguments))
}

// withoutAliases returns a tool_use block for a harness that [Habits.TakesAliases].
// Each argument that the tool's schema forbids gets a name that no tool knows, and
// so does a former tool. The harness then refuses the call, and tells the model why.
func (r *Request) withoutAliases(block value) value {
	const mark = " (undeclared)"
	name := block.Get("name").Text()
	declared, ok := r.tools.lookup(name)
	if !ok && slices.Contains(r.Habits.FormerTools, name) {
		return block.With("name", name+mark)
	}
	schema := declared.chat.Get("function").Get("parameters").Object()
	if !schema.Get("additionalProperties").IsFalse() || schema.Get("patternProperties") != nil {
		return block
	}
	input, properties := block.Get("input").Object(), schema.Get("properties").Object()
	for i, m := range input {
		if properties.Get(m.Key) == nil && m.Key != unparsed {
			input[i].Key += mark
		}
	}
	return block.With("input", input)
}
