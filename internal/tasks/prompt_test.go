package tasks

import (
	"encoding/json"
	"errors"
	"strings"
	"testing"
)

// gif is the start of a picture, in base64.
const gif = "R0lGODlhAQABAAAAACw="

func TestFormsOfAPrompt(t *testing.T) {
	const picture = `{"type":"image_url","image_url":{"url":"data:image/gif;base64,` + gif + `"}}`
	call := func(id, arguments string) string {
		return `{"id":"` + id + `","type":"function","function":{"name":"f","arguments":"` + arguments + `"}}`
	}
	for name, c := range map[string]struct{ task, want string }{
		"few-shot": {
			`{"prompt":[{"role":"user","content":"a"},{"role":"assistant","content":"b","tool_calls":null},{"role":"user","content":"c"},{"role":"user","content":"d"}]}`,
			`["",[{"role":"user","content":"a"},{"role":"assistant","content":"b"}],["c","d"]]`,
		},
		"Responses": {
			`{"prompt":[{"role":"developer","content":"s"},{"type":"reasoning","summary":[{"text":"hm"}]},
			{"type":"message","role":"assistant","content":[{"type":"output_text","text":"b"}]},
			{"role":"user","content":[{"type":"input_text","text":"c"},{"type":"input_image","image_url":"http://x/y","detail":"low"}]}]}`,
			`["s",[{"role":"assistant","content":"b","reasoning_content":"hm"}],[[{"type":"text","text":"c"},{"type":"image_url","image_url":{"url":"http://x/y","detail":"low"}}]]]`,
		},
		"calls of Chat Completions": {
			`{"prompt":[{"role":"assistant","content":null,"tool_calls":[{"id":"1","function":{"name":"f","arguments":{"x": 1}}}]},
			{"role":"tool","tool_call_id":"1","content":"r"},{"role":"user","content":"c"}]}`,
			`["",[{"role":"assistant","content":null,"tool_calls":[` + call("1", `{\"x\":1}`) + `]},{"role":"tool","tool_call_id":"1","content":"r"}],["c"]]`,
		},
		"calls of Responses": {
			`{"prompt":[{"role":"assistant","content":"b"},
			{"type":"function_call","call_id":"1","name":"f","arguments":"{}"},{"type":"function_call","call_id":"2","name":"f","arguments":"{}"},
			{"type":"function_call_output","call_id":"1","output":"r"},{"type":"function_call_output","call_id":"2","output":"s"},{"role":"user","content":"c"}]}`,
			`["",[{"role":"assistant","content":"b","tool_calls":[` + call("1", "{}") + `,` + call("2", "{}") + `]},` +
				`{"role":"tool","tool_call_id":"1","content":"r"},{"role":"tool","tool_call_id":"2","content":"s"}],["c"]]`,
		},
		"marks in the text": {
			`{"prompt":"a<image>b","user_turns":["<image>"],"images":[{"bytes":"` + gif + `","path":"x.gif"},"http://x/y"]}`,
			`["",null,[[{"type":"text","text":"a"},` + picture + `,{"type":"text","text":"b"}],[{"type":"image_url","image_url":{"url":"http://x/y"}}]]]`,
		},
		"a part as the mark": {`{"prompt":[{"type":"image","text":null}],"image":{"bytes":"` + gif + `"}}`, `["",null,[[` + picture + `]]]`},
		"a mark alone":       {`{"prompt":"SVG's <image>","images":[]}`, `["",null,["SVG's <image>"]]`},
		"a column alone":     {`{"prompt":"a","images":["debian"]}`, `["",null,["a"]]`},
	} {
		task, err := Parse([]byte(c.task))
		if err != nil {
			t.Errorf("%s: %v", name, err)
		} else if got := marshal([]any{task.System, task.History, task.Turns}); string(got) != c.want {
			t.Errorf("%s: got %s", name, got)
		}
	}
}

func TestPromptsThatCannotBeSentWhole(t *testing.T) {
	const user = `{"role":"user","content":"a"}`
	const call, result = `{"type":"function_call","call_id":"1","name":"f"}`, `{"role":"tool","tool_call_id":"1","content":""}`
	for task, c := range map[string]struct {
		want        string
		unsupported bool
	}{
		`{"prompt":[` + user + `,{"role":"assistant","content":"b"}]}`:           {"ends with an assistant message", true},
		`{"prompt":[` + user + `,{"type":"function_call"},` + user + `]}`:        {"message 2: tool calls", true},
		`{"prompt":[{"role":"assistant","tool_calls":[{}]},` + user + `]}`:       {"message 1: tool calls", true},
		`{"prompt":[` + user + `,{"role":"system","content":"b"}]}`:              {"only as the first", true},
		`{"prompt":[` + user + `,` + call + `,` + result + `]}`:                  {"ends with a tool's result", true},
		`{"prompt":[` + call + `,` + user + `]}`:                                 {`"1" has no result`, true},
		`{"prompt":[` + user + `,` + result + `,` + user + `]}`:                  {"answers no call", true},
		`{"prompt":[` + user + `,{"type":"web_search_call"}]}`:                   {`type "web_search_call"`, true},
		`{"prompt":[{"type":"input_audio"}]}`:                                    {`type "input_audio"`, true},
		`{"prompt":"<image><image>","images":["http://x"]}`:                      {`more images than "images" holds`, false},
		`{"prompt":"<image>","images":["http://x","http://y"]}`:                  {"holds 2 images, and the prompt marks 1", false},
		`{"prompt":"<image>","images":[{"bytes":"dGV4dA=="}]}`:                   {"image 1: an image must be", false},
		`{"system":"s","prompt":[{"role":"system","content":"b"},` + user + `]}`: {"keep one", false},
	} {
		_, err := Parse(json.RawMessage(task))
		_, unsupported := errors.AsType[*Unsupported](err)
		if err == nil || !strings.Contains(err.Error(), c.want) || unsupported != c.unsupported {
			t.Errorf("%s: got %v, want %+v", task, err, c)
		}
	}
}
