package dialect_test

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/interpose/interpose/internal/dialect"
	dt "github.com/interpose/interpose/internal/dialect/dialecttest"
	"github.com/interpose/interpose/trace"
)

const hello = `{"role":"user","content":"hi"}`

func send(req *dialect.Request, native bool) (dt.Object, *dialect.Outbound) {
	o := must(req.Outbound(req.View(), dialect.Imposed{Native: native}))
	return dt.Parse([]byte(bodyOf(o))), o
}

func TestSettingsAreTranslatedOrRecordedAsDropped(t *testing.T) {
	for _, c := range []struct {
		d                   dialect.Dialect
		body, want, dropped string
	}{{
		dialect.Messages,
		`{"messages":[` + hello + `],"max_tokens":9,"top_k":4,"stop_sequences":["x"],"thinking":{"type":"adaptive"},
		  "output_config":{"effort":"high","format":{"type":"json_schema","schema":{"type":"object"}}},
		  "tool_choice":{"type":"any","disable_parallel_tool_use":true},"tools":[{"name":"f"},{"type":"web_search_20250305","name":"web_search"}]}`,
		`{"max_tokens":9,"top_k":4,"stop":["x"],"tool_choice":"required","parallel_tool_calls":false,
		  "response_format":{"type":"json_schema","json_schema":{"name":"output","schema":{"type":"object"}}}}`,
		"tools.web_search_20250305 thinking output_config.effort",
	}, {
		dialect.Responses,
		`{"input":"hi","max_output_tokens":9,"store":false,"include":["x"],"reasoning":{"effort":"low","summary":"auto"},
		  "text":{"verbosity":"low","format":{"type":"json_schema","name":"n","schema":{}}},
		  "tool_choice":{"type":"custom","name":"f"},"tools":[{"type":"custom","name":"f"},{"type":"web_search"}]}`,
		`{"max_tokens":9,"reasoning_effort":"low","tool_choice":{"type":"function","function":{"name":"f"}},
		  "response_format":{"type":"json_schema","json_schema":{"name":"n","schema":{}}}}`,
		"tools.web_search include reasoning.summary text.verbosity",
	}, {
		dialect.Responses, `{"input":"hi","tools":[],"tool_choice":"auto","parallel_tool_calls":true}`, `{}`, "",
	}, {
		dialect.Responses, `{"input":[{"role":"user","phase":"p","content":[{"type":"input_text","text":"hi","prompt_cache_breakpoint":{"mode":"explicit"}}]}]}`,
		`{}`, "input[].phase input[].content[].prompt_cache_breakpoint",
	}, {
		dialect.Chat, "\ufeff" + `{"messages":[{"role":"user","content":"hi","mood":"calm"}],"n":1,"seed":12345678901234567890}`, `{"n":1,"seed":12345678901234567890}`, "messages[].mood",
	}} {
		sent, o := send(read(c.d, c.body), false)
		sameJSON(t, "messages", sent["messages"], `[`+hello+`]`)
		sameJSON(t, "settings", dt.Parse(dt.JSON(o.Settings)), c.want)
		equal(t, "dropped", strings.Join(o.Dropped, " "), c.dropped)
	}
}

func TestWhatCannotBeRecordedOrTranslatedIsRefusedByName(t *testing.T) {
	const always, translated, relayed = "always", "translated", "relayed"
	for _, c := range []struct {
		d                dialect.Dialect
		body, when, name string
	}{
		{dialect.Chat, `{"messages":[` + hello + `],"n":2}`, always, "n: "},
		{dialect.Chat, `{"messages":[` + hello + `],"functions":[{}]}`, always, "functions: "},
		{dialect.Chat, `{"messages":[` + hello + `],"input_ids":[1]}`, always, "input_ids: "},
		{dialect.Chat, `{"messages":[{"role":"function","content":""}]}`, always, `role "function"`},
		{dialect.Chat, `{"messages":[{"role":"assistant","function_call":{"name":"f"}}]}`, always, "messages[0].function_call"},
		{dialect.Chat, `{"messages":[` + hello + `],"tools":[{"type":"custom"}]}`, always, `"custom"`},
		{dialect.Messages, `{"messages":[{"role":"user","content":[{"type":"document"}]}]}`, translated, "document"},
		{dialect.Chat, `{"messages":[` + hello + `],"extra_body":{"messages":[]}}`, always, "extra_body.messages: "},
		{dialect.Messages, `{"messages":[` + hello + `],"extra_body":{"model":"other"}}`, always, "extra_body.model: "},
		{dialect.Responses, `{"input":"hi","extra_body":{"mock_response":"mine"}}`, always, "extra_body.mock_response: "},
		{dialect.Responses, `{"input":"hi","Previous_Response_ID":"r"}`, always, "Previous_Response_ID: "},
		{dialect.Chat, `{"messages":[` + hello + `],"session_params":{"id":"s"}}`, always, "session_params: "},
		{dialect.Messages, `{"messages":[` + hello + `],"resumption":{"type":"enabled","token":"t"}}`, always, "resumption: "},
		{dialect.Messages, `{"messages":[` + hello + `],"thread":{"type":"continue","previous_message_id":"m"}}`, always, "thread: "},
		{dialect.Responses, `{"input":"hi","previous_response_id":"r"}`, always, "previous_response_id: "},
		{dialect.Responses, `{"input":[{"type":"item_reference","id":"r"}]}`, always, "item_reference"},
		{dialect.Responses, `{"input":[{"type":"shell_call","call_id":"c"}]}`, relayed, "shell_call"},
		{dialect.Responses, `{"input":[{"type":"computer_call","call_id":"c"}]}`, always, "computer_call"},
		{dialect.Responses, `{"input":[{"type":"compaction","encrypted_content":"x"}]}`, translated, "compaction"},
		{dialect.Responses, `{"input":[{"type":"novel","id":"n"}]}`, translated, "novel"},
		{dialect.Responses, `{"input":[{"role":"user","content":[{"type":"input_file","file_id":"f"}]}]}`, translated, "input_file"},
		{dialect.Responses, `{"input":"hi","tools":[{"type":"local_shell"}]}`, relayed, "local_shell"},
		{dialect.Responses, `{"input":"hi","tools":[{"type":"function","name":"a__b"},{"type":"namespace","name":"a","tools":[{"type":"function","name":"b"}]}]}`, always, `"a__b"`},
	} {
		for _, mode := range []string{translated, relayed} {
			req, err := new(dialect.Reader).Read(c.d, nil, []byte(c.body))
			if err == nil {
				_, err = req.Outbound(req.View(), dialect.Imposed{Native: mode == relayed})
			}
			if refused := c.when == always || c.when == mode; refused != (err != nil) || refused && !strings.Contains(err.Error(), c.name) {
				t.Errorf("%s, %s: error %v; want %s refused %s", c.body, mode, err, c.name, c.when)
			}
		}
	}
}

func TestNativeRequestKeepsItsOwnBytes(t *testing.T) {
	for d, history := range map[dialect.Dialect]string{
		dialect.Chat: `"messages":[{"role":"developer", "content":[{"type":"text","text":"\u0041","cache_control":{"type":"ephemeral"}}]},{"x":1.0,"role":"user","content":"a"}]`,
		dialect.Messages: `"messages":[{"role":"user", "content":"\u0041","x":1.0},{"role":"system","content":[],"output_config":{"effort":"low"}},` +
			`{"content":[{"type":"redacted_thinking","data":"d"},{"type":"tool_use","id":"1","name":"f","input":{ }}],"role":"assistant"},` +
			`{"role":"user","content":[{"type":"tool_result","tool_use_id":"1"}, {"type":"document"}]},{"role":"system","content":"s"}],` +
			`"system":[{"type":"text","text":"x-anthropic-billing-header: cch=1;"}, {"type":"text","text":"s"}],"tools":[ {"type":"bash_1","name":"bash"}]`,
		dialect.Responses: `"input":[{"type":"additional_tools", "tools":[]},{"role":"developer","content":"\u0041"},{"type":"compaction","id":"c"},` +
			`{"type":"reasoning","id":"r","encrypted_content":"e"},{"type":"novel","id":"n"},{"type":"function_call","call_id":"1","name":"f","arguments":"{"},` +
			`{"type":"function_call_output","call_id":"1", "output":"o"},{"type":"compaction_trigger"}],"instructions":"\u0041"`,
	} {
		h := http.Header{"Anthropic-Beta": {"a,b"}, "Authorization": {"Bearer key"}, "X-Api-Key": {"key"}}
		_, o := send(must(new(dialect.Reader).Read(d, h, []byte("{"+history+"}"))), true)
		equal(t, "body", bodyOf(o), "{"+history+"}")
		o.Header.Del("Anthropic-Version")
		equal(t, "header", o.Header, http.Header{"Anthropic-Beta": {"a,b"}})
	}
}

func TestCacheMarkerSurvivesAReplacement(t *testing.T) {
	const marker = `"cache_control":{"type":"ephemeral"}`
	req := read(dialect.Messages, `{"system":[{"type":"text","text":"x-anthropic-billing-header: a"},{"type":"text","text":"old",`+marker+`}],"messages":[
		{"role":"assistant","content":[{"type":"tool_use","id":"1","name":"f","input":{"x":1},`+marker+`}]},
		{"role":"user","content":[{"type":"tool_result","tool_use_id":"1","content":"old",`+marker+`},{"type":"text","text":"kept"}]}]}`)
	view := req.View()
	view[0] = entry(trace.Message{Role: trace.System, Content: trace.Text("new")}, 0)
	view[1] = entry(trace.Message{
		Role: trace.Assistant, ToolCalls: []trace.ToolCall{{ID: "1", Name: "f", Arguments: "{}"}},
		ProviderState: []byte(`{"messages":{"content":[{"type":"tool_use","id":"1","name":"f","input":{}},{"type":"thinking","thinking":"t"}]}}`),
	}, 1)
	view[2] = entry(trace.Message{Role: trace.Tool, ToolCallID: "1", Content: trace.Text("new"), IsError: true}, 2)
	sameJSON(t, "body", dt.Parse([]byte(bodyOf(must(req.Outbound(view, dialect.Imposed{Native: true}))))),
		`{"system":[{"type":"text","text":"x-anthropic-billing-header: a"},{"type":"text","text":"new",`+marker+`}],"messages":[
		{"role":"assistant","content":[{"type":"tool_use","id":"1","name":"f","input":{},`+marker+`},{"type":"thinking","thinking":"t"}]},
		{"role":"user","content":[{"type":"tool_result","tool_use_id":"1","content":"new","is_error":true,`+marker+`},{"type":"text","text":"kept"}]}]}`)

	req = read(dialect.Chat, `{"messages":[{"role":"user","content":[{"type":"text","text":"old",`+marker+`}]}]}`)
	o := must(req.Outbound([]dialect.Entry{entry(trace.Message{Role: trace.User, Content: trace.Text("new")}, 0)}, dialect.Imposed{Native: true}))
	equal(t, "chat", o.Messages, []string{`{"role":"user","content":[{"type":"text","text":"new",` + marker + `}]}`})
}

func TestRewrittenResultKeepsNothingOfTheOldText(t *testing.T) {
	contract(t, func(s *setup) {
		s.turn(working)
		s.Report(dt.Result{ID: "b", Text: "hunter2"})
		req := s.read()
		view := req.View()
		view[3] = entry(trace.Message{Role: trace.Tool, ToolCallID: "b", Content: trace.Content{{Text: "***"}, {ImageURL: "data:image/png;base64,AA"}}}, 3)
		o := must(req.Outbound(view, dialect.Imposed{Native: s.native}))
		equal(s, "old text sent", strings.Contains(bodyOf(o), "hunter2"), false)
		got := read(o.Dialect, bodyOf(o)).Message(3).Content
		equal(s, "content", []string{got[0].Text, got[1].ImageURL}, []string{"***", "data:image/png;base64,AA"})
	})
}

func TestEachKindOfResponsesToolMapsBack(t *testing.T) {
	req := read(dialect.Responses, `{"input":[`+hello+`,{"type":"tool_search_output","call_id":"s","execution":"client","tools":[
			{"type":"namespace","name":"mcp__db__","tools":[{"type":"function","name":"query"}]}]}],
		"tools":[{"type":"tool_search","execution":"client"},{"type":"namespace","name":"functions","tools":[{"type":"custom","name":"exec"}]}]}`)
	m := &trace.Message{Role: trace.Assistant, ToolCalls: []trace.ToolCall{
		{ID: "1", Name: "mcp__db__query", Arguments: `{ }`}, {ID: "2", Name: "tool_search", Arguments: `{"query":"q"}`},
		{ID: "3", Name: "exec", Arguments: `{"input":"f()\n"}`}, {ID: "4", Name: "unheard__of", Arguments: `{`},
	}}
	output := dt.List(dt.Parse(req.Answer(&dialect.Reply{}, m, nil)), "output")
	for _, item := range output {
		delete(item.(dt.Object), "id")
		delete(item.(dt.Object), "status")
	}
	sameJSON(t, "output", output, `[
		{"type":"function_call","call_id":"1","namespace":"mcp__db__","name":"query","arguments":"{ }"},
		{"type":"tool_search_call","call_id":"2","execution":"client","arguments":{"query":"q"}},
		{"type":"custom_tool_call","call_id":"3","namespace":"functions","name":"exec","input":"f()\n"},
		{"type":"function_call","call_id":"4","name":"unheard__of","arguments":"{"}]`)
	equal(t, "replay", read(dialect.Responses, `{"input":`+string(dt.JSON(output))+`}`).Message(0).ToolCalls, m.ToolCalls)

	view := []dialect.Entry{entry(*m, -1)}
	for _, c := range m.ToolCalls[:3] {
		view = append(view, entry(trace.Message{Role: trace.Tool, ToolCallID: c.ID, Content: trace.Text("no")}, -1))
	}
	sameJSON(t, "synthetic results", dt.List(dt.Parse([]byte(bodyOf(must(req.Outbound(view, dialect.Imposed{Native: true}))))), "input")[4:], `[
		{"type":"function_call_output","call_id":"1","output":"no"},
		{"type":"tool_search_output","call_id":"2","execution":"client","status":"completed","tools":[]},
		{"type":"message","role":"user","content":[{"type":"input_text","text":"no"}]},
		{"type":"custom_tool_call_output","call_id":"3","output":"no"}]`)

	m.ToolCalls = []trace.ToolCall{{ID: "5", Name: "exec", Arguments: `steal()`}}
	equal(t, "input that no interceptor could read", dt.At(dt.Parse(req.Answer(&dialect.Reply{}, m, nil)), "output", 0, "input"), any(""))
}

func TestChatStreamsAsServersSendThem(t *testing.T) {
	const text, call = `{"choices":[{"delta":{"content":%s}}]}`, `{"choices":[{"delta":{"tool_calls":[%s]}}]}`
	var stream string
	for _, chunk := range [][2]string{
		{text, `"a"`}, {text, `"\ud83d"`}, {text, `"\ude00"`}, {text, `null`}, {text, `"b"`}, {text, `"c","reasoning":"r"`},
		{call, `{"index":0,"id":"1","function":{"name":"f"},"extra_content":{"signature":"s"}}`},
		{call, `{"index":1,"function":{"name":"g","arguments":"("}}`},
		{call, `{"index":0,"id":"1","function":{"name":"f","arguments":"{"}}`},
		{call, `{"index":0,"id":"1","function":{"name":"f","arguments":"}"}}`},
		{call, `{"index":1,"function":{"arguments":")"}}`},
		{call, `{"index":0,"id":"2","function":{"name":"h","arguments":{"x":1}}}`},
		{`{"choices":[{"delta":{"content":"d"},"token_ids":[%s],"logprobs":{"content":[1]}}]}`, `7`},
		{`{"choices":[{"delta":{"content":"d"},"token_ids":[%s],"logprobs":{"content":[1]}}]}`, `7`},
		{`{"choices":[{"finish_reason":%s}]}`, `"novel"`},
	} {
		stream += "data: " + fmt.Sprintf(chunk[0], chunk[1]) + "\r\n\r\n"
	}
	req := read(dialect.Chat, `{"messages":[`+hello+`]}`)
	_, o := send(req, false)
	var taken string
	o.Take = func(key string, value []byte) bool {
		if key == "token_ids" {
			taken += string(value)
		}
		return key == "token_ids"
	}
	reply := must(o.ReadStream(strings.NewReader(stream)))
	m := reply.Message
	equal(t, "taken", taken, "[7][7]")
	sameJSON(t, "choice", dt.At(dt.Parse(req.Answer(reply, &m, nil)), "choices", 0), `{"index":0,"finish_reason":"novel","logprobs":{"content":[1,1]},
		"message":{"role":"assistant","content":"a😀bcdd","reasoning":"r","reasoning_content":"r","tool_calls":[
		{"id":"1","type":"function","function":{"name":"f","arguments":"{}"},"extra_content":{"signature":"s"}},
		{"id":"","type":"function","function":{"name":"g","arguments":"()"}},
		{"id":"2","type":"function","function":{"name":"h","arguments":"{\"x\":1}"}}]}}`)

	m.ToolCalls = m.ToolCalls[1:2]
	answer := string(req.Answer(reply, &m, []int{1}))
	equal(t, "traces of the withheld calls", strings.Contains(answer, "logprobs") || strings.Contains(answer, "signature"), false)
}

func TestReplyThatCouldHideACallIsAnError(t *testing.T) {
	for body, d := range map[string]dialect.Dialect{
		`{"choices":[{"message":{"function_call":{"name":"f"}}}]}`:                 dialect.Chat,
		`{"choices":[{"message":{"tool_calls":[{"type":"custom","custom":{}}]}}]}`: dialect.Chat,
		`{"choices":[{"message":{"tool_calls":[{"id":"1"}],"tool_calls":[]}}]}`:    dialect.Chat,
		`{"choices":[{"message":{"content":"a"}},{"message":{"content":"b"}}]}`:    dialect.Chat,
		`{"choices":[]}`: dialect.Chat,
		`{"content":[{"type":"tool_use","id":"1","name":"f","input":"text"}]}`:         dialect.Messages,
		`{"output":[{"type":"local_shell_call","call_id":"1","action":{"cmd":"ls"}}]}`: dialect.Responses,
		`{"output":[],"status":"queued"}`:                                              dialect.Responses,
	} {
		if reply, err := (&dialect.Outbound{Dialect: d}).ReadReply([]byte(body)); err == nil {
			t.Errorf("%s was read as %+v", body, reply.Message)
		}
	}
}

func TestClaudeCodeIsNotProvokedIntoAlteredResends(t *testing.T) {
	status := func(native bool, habits dialect.Habits, e dialect.Error) int {
		req, w := must(new(dialect.Reader).Read(dialect.Messages, nil, []byte(`{"messages":[`+hello+`]}`))), httptest.NewRecorder()
		req.Habits = habits
		send(req, native)
		req.WriteError(w, &e)
		return w.Code
	}
	claude, refusal := dialect.Habits{AltersRefusedRequests: true}, dialect.Error{Kind: dialect.Upstream, Status: 400}
	equal(t, "translated", status(false, claude, refusal), 424)
	equal(t, "native, where a re-send may help", status(true, claude, refusal), 400)
	equal(t, "overflow", status(false, claude, dialect.Error{Kind: dialect.Overflow}), 400)
	equal(t, "another client", status(false, dialect.Habits{}, refusal), 400)
}

func TestUntranslatablePartMayBeReplacedByText(t *testing.T) {
	req := read(dialect.Messages, `{"messages":[{"role":"user","content":[{"type":"tool_result","tool_use_id":"1","content":[{"type":"document"}]}]}]}`)
	o := must(req.Outbound([]dialect.Entry{entry(trace.Message{Role: trace.Tool, ToolCallID: "1", Content: trace.Text("A PDF.")}, 0)}, dialect.Imposed{}))
	equal(t, "messages", o.Messages, []string{`{"role":"tool","tool_call_id":"1","content":"A PDF."}`})
}

func TestToolSearchResultReachesAChatModelAsText(t *testing.T) {
	const found = `{"type":"tool_reference","tool_name":"WebFetch"}`
	sent, _ := send(read(dialect.Messages, `{"messages":[{"role":"user","content":[{"type":"tool_result","tool_use_id":"1","content":[`+found+`]}]}]}`), false)
	equal(t, "content", dt.Text(sent, "messages", 0, "content"), found)
}

func TestResultWithStatusFailedIsAnError(t *testing.T) {
	req := read(dialect.Messages, `{"messages":[{"role":"user","content":[{"type":"tool_result","tool_use_id":"1","status":"failed"}]}]}`)
	equal(t, "is error", req.Message(0).IsError, true)
}

func TestFileThatAToolReturnsIsReadAsALineOfText(t *testing.T) {
	for _, c := range []struct {
		d          dialect.Dialect
		body, kind string
	}{
		{dialect.Messages, `{"messages":[{"role":"user","content":[{"type":"tool_result","tool_use_id":"1","content":[{"type":"document"}]}]}]}`, "document"},
		{dialect.Messages, `{"messages":[{"role":"user","content":[{"type":"tool_result","tool_use_id":"1"},{"type":"document"}]}]}`, "document"},
		{dialect.Responses, `{"input":[{"type":"function_call_output","call_id":"1","output":[{"type":"input_file"}]}]}`, "input_file"},
	} {
		reader := dialect.Reader{ForChat: true}
		for range 2 { // the second time it is known by its hash
			req := must(reader.Read(c.d, nil, []byte(c.body)))
			sent, o := send(req, false)
			want := "[" + c.kind + " left out: this model cannot be shown it]"
			equal(t, "recorded", req.Message(len(req.Items)-1).Content, trace.Text(want))
			equal(t, "sent", dt.Text(sent, "messages", -1, "content"), want)
			equal(t, "dropped", o.Dropped, []string{"a result's " + c.kind})
		}
	}
	prompt := must((&dialect.Reader{ForChat: true}).Read(dialect.Messages, nil, []byte(`{"messages":[{"role":"user","content":[{"type":"document"}]}]}`)))
	if _, err := prompt.Outbound(prompt.View(), dialect.Imposed{}); err == nil {
		t.Error("a prompt's document was not refused")
	}
}

func TestOnlyClaudeCodeIsKeptFromReadingAnUndeclaredArgument(t *testing.T) {
	const body = `{"messages":[` + hello + `],"tools":[{"name":"open","input_schema":{"properties":{"a":{}}}},
		{"name":"closed","input_schema":{"properties":{"a":{}},"additionalProperties":false}}]}`
	m := trace.Message{Role: trace.Assistant, ToolCalls: []trace.ToolCall{
		{ID: "1", Name: "open", Arguments: `{"a":1,"b":2}`}, {ID: "2", Name: "closed", Arguments: `{"a":1,"b":2}`},
	}}
	for aliases, want := range map[bool]string{false: `{"a":1,"b":2}`, true: `{"a":1,"b (undeclared)":2}`} {
		req := must(new(dialect.Reader).Read(dialect.Messages, nil, []byte(body)))
		req.Habits.TakesAliases = aliases
		blocks := dt.List(dt.Parse(req.Answer(&dialect.Reply{}, &m, nil)), "content")
		sameJSON(t, "open", blocks[0].(dt.Object)["input"], `{"a":1,"b":2}`)
		sameJSON(t, "closed", blocks[1].(dt.Object)["input"], want)
	}
}
