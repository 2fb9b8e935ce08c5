package agent

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"regexp"
	"strings"

	"github.com/interpose/interpose/internal/dialect"
	"github.com/interpose/interpose/trace"
)

// TextCalls says how an agent reads calls out of the text of a reply.
type TextCalls struct {
	// Pattern matches one call. Its group "arguments" is a JSON object, and "tool" names
	// the tool. Without the first, its group "command", or else its first, is shell text.
	Pattern string `toml:"pattern"`
	// JSON is the path to the shell text in a reply that is JSON, such as "commands[].keystrokes".
	JSON string `toml:"json"`
	// Tool is the name that the calls get, by default "bash".
	Tool string `toml:"tool"`
	// Screen is [conversation.Habits.ShowsScreen].
	Screen bool `toml:"screen"`

	// start matches a call, or the key that stands before one.
	start *regexp.Regexp
}

var jsonPath = regexp.MustCompile(`^(?:[\w$-]+(?:\[\*?\])?\.)*([\w-]+)(?:\[\*?\])?$`)

func (t *TextCalls) compile() (err error) {
	if (t.Pattern == "") == (t.JSON == "") {
		return errors.New("calls: give either pattern or json")
	}
	if t.JSON != "" {
		found := jsonPath.FindStringSubmatch(t.JSON)
		if found == nil {
			return errors.New(`calls.json: write keys between dots, with [] after a list, such as "commands[].keystrokes"`)
		}
		t.start = keyPattern(found[1])
		return nil
	}
	t.start, err = regexp.Compile(t.Pattern)
	switch {
	case err != nil:
		return fmt.Errorf("calls.pattern: %w; write an RE2 expression in single quotes", err)
	case t.start.MatchString(""):
		return errors.New("calls.pattern: it matches an empty text; add what stands around a command")
	case t.start.NumSubexp() == 0, t.group() == t.start.SubexpIndex("tool"):
		return errors.New("calls.pattern: it has no group for the command; put that part in (?P<command>...)")
	}
	return nil
}

// keyPattern matches a key of a JSON object in any spelling, up to its value.
func keyPattern(key string) *regexp.Regexp {
	var b strings.Builder
	for _, c := range key {
		fmt.Fprintf(&b, `(?:%c|\\u(?i:%04x))`, c, c)
	}
	return regexp.MustCompile(`"` + b.String() + `"\s*:\s*`)
}

// group returns the number of the pattern's group that holds the arguments or the command.
func (t *TextCalls) group() int {
	for _, name := range []string{"arguments", "command"} {
		if i := t.start.SubexpIndex(name); i > 0 {
			return i
		}
	}
	return 1
}

// written is a call, with the bytes of the text that hold its command or its arguments.
type written struct {
	trace.ToolCall
	start, end int
}

// Read returns the calls in a reply's text, without IDs. t may be nil.
func (t *TextCalls) Read(text string) []trace.ToolCall {
	if t == nil {
		return nil
	}
	var calls []trace.ToolCall
	for _, w := range t.find(text) {
		calls = append(calls, w.ToolCall)
	}
	return calls
}

func (t *TextCalls) find(text string) []written {
	var all []written
	for _, at := range t.start.FindAllStringSubmatchIndex(text, -1) {
		if t.JSON != "" {
			all = append(all, t.values(text, at[1])...)
			continue
		}
		start, end := at[2*t.group()], at[2*t.group()+1]
		if start < 0 { // another alternative of the pattern matched, so its own group is meant
			start, end = firstGroup(at)
		}
		w := written{t.shellCall(text[start:end]), start, end}
		if t.holdsArguments() {
			w.Arguments = cmp.Or(text[start:end], "{}")
		}
		if tool := t.start.SubexpIndex("tool"); tool > 0 && at[2*tool] >= 0 {
			w.Name = text[at[2*tool]:at[2*tool+1]]
		}
		all = append(all, w)
	}
	return all
}

// firstGroup returns the first group that took part in a match, or else the whole match.
func firstGroup(match []int) (start, end int) {
	for i := 2; i < len(match); i += 2 {
		if match[i] >= 0 {
			return match[i], match[i+1]
		}
	}
	return match[0], match[1]
}

func (t *TextCalls) holdsArguments() bool { return t.start.SubexpIndex("arguments") > 0 }

func (t *TextCalls) shellCall(command string) trace.ToolCall {
	arguments, _ := encode(map[string]string{"command": command}) // Strings always encode.
	return trace.ToolCall{Name: cmp.Or(t.Tool, "bash"), Arguments: arguments}
}

var (
	// jsonString also takes a string that is not closed.
	jsonString = regexp.MustCompile(`^"((?s:[^"\\]|\\.)*)"?`)
	jsonEscape = regexp.MustCompile(`(?:\\u[0-9a-fA-F]{4})+|\\["\\/bfnrt]`)
)

// values reads the string, or the list of strings, that starts at a place in text.
//
// Agents mend broken JSON, and pick an object out of prose or out of another object, each
// in its own way. So the structure around a key is not looked at, and a key counts wherever
// it stands: whatever an agent finds, the interceptors have seen.
func (t *TextCalls) values(text string, at int) []written {
	var all []written
	isList := strings.HasPrefix(text[at:], "[")
	for {
		if isList {
			at = len(text) - len(strings.TrimLeft(text[at:], "[, \t\r\n"))
		}
		found := jsonString.FindStringSubmatch(text[at:])
		if found == nil {
			return all
		}
		command := jsonEscape.ReplaceAllStringFunc(found[1], func(escape string) (plain string) {
			_ = json.Unmarshal([]byte(`"`+escape+`"`), &plain) // The pattern matches only valid ones.
			return plain
		})
		all = append(all, written{t.shellCall(command), at, at + len(found[0])})
		at += len(found[0])
		if !isList {
			return all
		}
	}
}

// Change returns text with other arguments for some of its calls. changed has an entry
// for each call that [TextCalls.Read] finds, which is empty if the call stays.
func (t *TextCalls) Change(text string, changed []string) (string, error) {
	if t == nil || len(t.find(text)) != len(changed) {
		return "", errors.New("the agent's profile does not find these calls in the reply")
	}
	var out strings.Builder
	var want []map[string]any
	copied := 0
	for i, w := range t.find(text) {
		want = append(want, dialect.Arguments(cmp.Or(changed[i], w.Arguments)))
		if changed[i] == "" || w.start < copied {
			continue
		}
		replacement, _ := want[i]["command"].(string)
		switch {
		case t.JSON != "":
			replacement, _ = encode(replacement) // Strings always encode.
		case t.holdsArguments():
			replacement = changed[i]
		}
		out.WriteString(text[copied:w.start] + replacement)
		copied = w.end
	}
	out.WriteString(text[copied:])

	var got []map[string]any
	for _, w := range t.find(out.String()) {
		got = append(got, dialect.Arguments(w.Arguments))
	}
	if !reflect.DeepEqual(got, want) {
		return "", errors.New("the changed arguments cannot be written into the reply's text so that the agent reads them back; change only the command, or answer the call")
	}
	return out.String(), nil
}
