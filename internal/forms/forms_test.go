package forms

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/interpose/interpose/internal/rawjson"
)

func request(lines ...string) Request {
	return Request{Messages: lines, Tools: []byte(`[{"function":{"name":"ls"}}]`), Chat: true}
}

func text(role, content string) string {
	return string(rawjson.Build("role", role, "content", content))
}
func user(content string) string { return text("user", content) }

func result(id, content string) string {
	return string(rawjson.Build("role", "tool", "tool_call_id", id, "content", content))
}

// turn has calls, each given as its ID, name and arguments.
func turn(words ...string) string {
	var calls []rawjson.Value
	for c := range slices.Chunk(words, 3) {
		calls = append(calls, rawjson.Build("id", c[0], "function", rawjson.Build("name", c[1], "arguments", c[2])))
	}
	return string(rawjson.Build("role", "assistant", "content", "", "tool_calls", calls))
}

func named(name string) Set {
	return Set(0).with(slices.IndexFunc(all, func(f form) bool { return f.name == name }))
}

const (
	thought = `{"role":"assistant","content":[{"type":"thinking","thinking":"hm"}]}`
	picture = `{"role":"user","content":[{"type":"image_url"}]}`
)

var examples = map[string]struct{ given, want []string }{
	"object_arguments": {
		[]string{turn("a", "ls", `[1]`, "b", "ls", "", "c", "ls", `{ }`), `{"type":"function_call","arguments":""}`},
		[]string{turn("a", "ls", `{"__unparsedToolInput":{"raw":"[1]","len":3}}`, "b", "ls", "{}", "c", "ls", `{ }`), `{"type":"function_call","arguments":"{}"}`},
	},
	"plain_arguments": {
		[]string{turn("a", "ls", `{"n":1e999}`), turn("b", "ls", `{"s":"\ud800"}`), turn("c", "ls", `{"s":"\ud83d\ude00"}`)},
		[]string{
			turn("a", "ls", `{"__unparsedToolInput":{"raw":"{\"n\":1e999}","len":11}}`),
			turn("b", "ls", `{"__unparsedToolInput":{"raw":"{\"s\":\"\\ud800\"}","len":14}}`), turn("c", "ls", `{"s":"\ud83d\ude00"}`),
		},
	},
	"unknown_calls_as_text": {
		[]string{turn("a", "ls", "{}"), result("a", "1"), turn("b", "l s", "{}"), result("b", "no such tool")},
		[]string{turn("a", "ls", "{}"), result("a", "1"), text("assistant", "l s({})"), user("no such tool")},
	},
	"no_empty_turns": {
		[]string{text("assistant", " \n"), turn("a", "ls", "{}"), result("a", ""), thought, picture},
		[]string{
			text("assistant", "(empty)"), turn("a", "ls", "{}"), result("a", "(empty)"),
			`{"role":"assistant","content":[{"type":"thinking","thinking":"hm"},{"type":"text","text":"(empty)"}]}`, picture,
		},
	},
	"no_markers": {
		[]string{text("system", "<|think|>"), text("assistant", "<|image|> a <|> b")},
		[]string{text("system", "<|think|>"), text("assistant", "< |image|> a <|> b")},
	},
	"unique_ids": {
		[]string{turn("a", "ls", "{}", "a", "ls", "{}"), result("a", "1"), result("a", "2")},
		[]string{turn("a", "ls", "{}", "call00002", "ls", "{}"), result("a", "1"), result("call00002", "2")},
	},
	"short_ids": {
		[]string{turn("abcDEF123", "ls", "{}", "call_7", "ls", "{}"), result("call_7", "2"), result("abcDEF123", "1")},
		[]string{turn("abcDEF123", "ls", "{}", "call00002", "ls", "{}"), result("call00002", "2"), result("abcDEF123", "1")},
	},
	"single_calls": {
		[]string{user("go"), turn("a", "ls", "{}", "b", "ls", "{}"), result("a", "1"), result("b", "2"), user("on")},
		[]string{user("go"), turn("a", "ls", "{}"), result("a", "1"), turn("b", "ls", "{}"), result("b", "2"), user("on")},
	},
	"no_null_content":  {[]string{`{"role":"assistant","content":null}`}, []string{text("assistant", "")}},
	"no_extra_members": {[]string{`{"role":"assistant","content":"a","annotations":[1]}`}, []string{text("assistant", "a")}},
	"reasoning_content": {
		[]string{thought, `{"role":"assistant","reasoning":"a"}`},
		[]string{`{"role":"assistant","content":"","reasoning_content":"hm"}`, `{"role":"assistant","reasoning_content":"a"}`},
	},
	"reasoning":    {[]string{`{"role":"assistant","reasoning_content":"a","reasoning":"a"}`}, []string{`{"role":"assistant","reasoning":"a"}`}},
	"no_reasoning": {[]string{`{"role":"assistant","content":"b","reasoning":"a"}`}, []string{text("assistant", "b")}},
	"no_system":    {[]string{text("system", "a"), user("b")}, []string{user("a"), user("b")}},
	"alternating_roles": {
		[]string{text("system", "s"), user("a"), user("b"), text("assistant", "c"), text("assistant", "d"), turn("x", "ls", "{}"), result("x", "e"), user("f"), picture},
		[]string{
			text("system", "s"), user("a\n\nb"), strings.Replace(turn("x", "ls", "{}"), `""`, `"c\n\nd"`, 1), result("x", "e\n\nf"),
			text("assistant", "(empty)"), picture,
		},
	},
}

// rebuilt returns what was sent, from the request and the changes alone.
func rebuilt(r Request, sent Sent) []string {
	messages := slices.Clone(r.Messages)
	for _, change := range slices.Backward(sent.Changes) {
		var texts []string
		for _, m := range change.Messages {
			texts = append(texts, string(m))
		}
		messages = slices.Replace(messages, change.At, change.At+change.Count, texts...)
	}
	return messages
}

func TestEachForm(t *testing.T) {
	for _, f := range all {
		c := examples[f.name]
		r := request(c.given...)
		sent := r.In(named(f.name))
		if !slices.Equal(sent.Messages, c.want) || len(sent.Changes) == 0 {
			t.Errorf("%s:\n got %s\nwant %s", f.name, sent.Messages, c.want)
		}
		if got := rebuilt(r, sent); !slices.Equal(got, c.want) {
			t.Errorf("%s: the changes give %s", f.name, got)
		}
		if again := request(c.want...).In(named(f.name)); again.Changes != nil {
			t.Errorf("%s changes what it made: %s", f.name, again.Messages)
		}
	}
}

func FuzzChangesTellWhatWasSent(f *testing.F) {
	for _, c := range examples {
		f.Add("["+strings.Join(c.given, ",")+"]", ^uint32(0))
	}
	f.Fuzz(func(t *testing.T, list string, set uint32) {
		parsed, err := rawjson.Parse([]byte(list))
		if err != nil {
			return
		}
		r := request()
		for _, m := range parsed.Elements() {
			r.Messages = append(r.Messages, string(m))
		}
		sent := r.In(Set(set))
		if got := rebuilt(r, sent); !slices.Equal(got, sent.Messages) {
			t.Errorf("sent %s, and the changes give %s", sent.Messages, got)
		}
		for _, m := range sent.Messages {
			if !json.Valid([]byte(m)) {
				t.Errorf("sent %s", m)
			}
		}
	})
}

func TestSearch(t *testing.T) {
	r := request(user("a"), user("b"), turn("a", "ls", "{", "b", "ls", "{}"), result("a", "1"), result("b", "2"),
		`{"role":"assistant","content":"","reasoning":"hm"}`, user("c"))
	for name, c := range map[string]struct {
		// wants holds the forms that the server checks for, in order, and the words with which it refuses.
		wants [][2]string
		found string
	}{
		"by its words":               {wants: [][2]string{{"alternating_roles", "roles must alternate"}}, found: "[alternating_roles]"},
		"with no words":              {wants: [][2]string{{"no_empty_turns", "bad"}}, found: "[no_empty_turns]"},
		"one after another":          {wants: [][2]string{{"alternating_roles", "TemplateError"}, {"object_arguments", "worse"}}, found: "[object_arguments alternating_roles]"},
		"two with one wording":       {wants: [][2]string{{"no_empty_turns", "bad"}, {"object_arguments", "bad"}}, found: "[object_arguments no_empty_turns]"},
		"the last of a group":        {wants: [][2]string{{"no_reasoning", "no reasoning here"}}, found: "[no_reasoning]"},
		"no sound turn unless asked": {wants: [][2]string{{"single_calls", "bad"}}, found: "nothing"},
		"no loss unless asked":       {wants: [][2]string{{"no_reasoning", "bad"}}, found: "nothing"},
	} {
		search, found := NewSearch(r, 0), ""
		for found == "" {
			missing := slices.IndexFunc(c.wants, func(want [2]string) bool { return search.Forms()&named(want[0]) == 0 })
			if missing < 0 {
				found = fmt.Sprint(search.Forms().Names())
			} else if !search.Next(Refusal{Text: c.wants[missing][1]}) {
				found = "nothing"
			}
		}
		if found != c.found || search.Begun() == (found == "nothing") {
			t.Errorf("%s: found %s, want %s", name, found, c.found)
		}
	}
}
