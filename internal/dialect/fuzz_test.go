package dialect_test

import (
	"bytes"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"regexp"
	"slices"
	"testing"

	"github.com/interpose/interpose/internal/dialect"
	dt "github.com/interpose/interpose/internal/dialect/dialecttest"
	"github.com/interpose/interpose/trace"
)

var token = regexp.MustCompile(`"(\\.|[^"\\])*":?|\d+|null|\[]|{}`)

// mutants returns seed and variations of it that are mostly valid JSON of another
// shape, which changes of single bytes seldom give.
func mutants(seed []byte) [][]byte {
	random := rand.New(rand.NewPCG(1, 2))
	pools := map[bool][]string{true: {`"x":`}, false: {`null`, `""`, `[]`, `{}`, `[{}]`, `1`, `true`, `"\ud800"`}}
	isKey := func(token []byte) bool { return bytes.HasSuffix(token, []byte(":")) }
	tokens := token.FindAll(seed, -1)
	for _, t := range tokens {
		pools[isKey(t)] = append(pools[isKey(t)], string(t))
	}
	all := [][]byte{seed}
	for range 150 {
		all = append(all, token.ReplaceAllFunc(seed, func(t []byte) []byte {
			if pool := pools[isKey(t)]; random.IntN(len(tokens)) < 2 {
				return []byte(pool[random.IntN(len(pool))])
			}
			return t
		}))
	}
	return all
}

func FuzzChatRequest(f *testing.F) {
	fuzzRequest(f, dt.Chat, `{"messages":[{"role":"user","name":"n","content":[{"type":"input_audio"},{"type":"text","text":"a","cache_control":{}}]}],"n":1}`)
}

func FuzzMessagesRequest(f *testing.F) {
	fuzzRequest(f, dt.Messages, `{"system":"x-anthropic-billing-header: a\nb","messages":[{"role":"system","content":""},{"role":"user","content":[
		{"type":"document"},{"type":"tool_result","tool_use_id":"1","is_error":true,"content":[{"type":"text","text":"a"}]}]}],
		"tool_choice":{"type":"tool","name":"f"},"output_config":{"format":{"schema":{}}}}`)
}

func FuzzResponsesRequest(f *testing.F) {
	fuzzRequest(f, dt.Responses, `{"input":"hi","reasoning":{"effort":"low"},"text":{"format":{"type":"json_schema"}}}`,
		`{"input":[{"type":"additional_tools","tools":[{"type":"namespace","name":"n","tools":[{"type":"custom","name":"c","format":{"definition":"g"}}]}]},
		{"type":"custom_tool_call","call_id":"1","namespace":"n","name":"c","input":"i"},{"type":"tool_search_call","call_id":"2","arguments":{}},
		{"type":"novel","id":"x"},{"type":"tool_search_output","call_id":"2","tools":[]},{"type":"agent_message","content":[]}]}`,
		`{"tools":[{"type":"shell"},{"type":"apply_patch"}],"input":[{"type":"shell_call","call_id":"1","action":{"commands":["ls"],"timeout_ms":null}},
		{"type":"shell_call_output","call_id":"1","output":[{"stdout":"a","outcome":{"type":"timeout"}}]},{"type":"local_shell_call_output","id":"2"}]}`)
}

func FuzzGeminiRequest(f *testing.F) {
	fuzzRequest(f, dt.Gemini, `{"system_instruction":{"parts":{"text":"s"}},"contents":[{"parts":[{"file_data":{"mime_type":"image/png","file_uri":"https://a/b"}}]},
		{"role":"model","parts":[{"text":"a"}]},{"role":"model","parts":[{"function_call":{"name":"f"}}]},
		{"parts":[{"function_response":{"name":"f","response":{"n":1}}},{"text":"b"}]}],"generation_config":{"response_schema":{"type":"ARRAY","min_items":"1"}},
		"tools":[{"google_search":{}}],"tool_config":{"function_calling_config":{"mode":"ANY"}}}`)
}

// fuzzRequest checks that whatever is accepted is valid JSON, is read alike after
// another request, and reaches the upstream as the same conversation.
func fuzzRequest(f *testing.F, api *dt.API, seeds ...string) {
	a := api.NewAgent("s", "p", false)
	grow(a, 0, "r")
	a.Say("see", "data:image/png;base64,AA")
	earlier, d := a.Body(), dialects[api]
	for _, seed := range append(seeds, string(earlier)) {
		for _, body := range mutants([]byte(seed)) {
			f.Add(body)
		}
	}
	f.Fuzz(func(t *testing.T, body []byte) {
		var warm dialect.Reader
		must(warm.Read(d, nil, earlier))
		agree(t, &warm, d, body)
		req, err := warm.Read(d, nil, body)
		if err != nil {
			return
		}
		if !json.Valid(bytes.TrimPrefix(body, []byte("\ufeff"))) {
			t.Fatal("invalid JSON was accepted")
		}
		for _, native := range []bool{false, true} {
			view := req.View()
			o, err := req.Outbound(view, dialect.Imposed{Native: native})
			if err != nil {
				continue
			}
			sent, err := new(dialect.Reader).Read(o.Dialect, nil, []byte(bodyOf(o)))
			if err != nil {
				t.Fatalf("%v in %s", err, bodyOf(o))
			}
			equal(t, "conversation in "+bodyOf(o), conversation(sent), conversation(req))

			for i := range view {
				view[i].Verbatim = false
			}
			if body := bodyOf(must(req.Outbound(view, dialect.Imposed{Native: native}))); !json.Valid([]byte(body)) {
				t.Fatalf("invalid JSON was written: %s", body)
			}
		}
	})
}

// conversation lists a request's keys, with system messages counted as the user's.
func conversation(req *dialect.Request) (keys []string) {
	for i, item := range req.Items {
		m := req.Message(i)
		if m.Role == trace.System {
			m.Role = trace.User
		}
		keys = append(keys, fmt.Sprint(dialect.Key(&m), item.CallIDs))
	}
	return keys
}

func FuzzChatReply(f *testing.F)      { fuzzReply(f, dt.Chat) }
func FuzzMessagesReply(f *testing.F)  { fuzzReply(f, dt.Messages) }
func FuzzResponsesReply(f *testing.F) { fuzzReply(f, dt.Responses) }
func FuzzGeminiReply(f *testing.F)    { fuzzReply(f, dt.Gemini) }

// fuzzReply checks that a harness is given exactly the calls that were read, and
// so judged, whatever the upstream sent.
func fuzzReply(f *testing.F, api *dt.API) {
	turn := dt.Turn{Text: "abcde", Reasoning: "r", Calls: []trace.ToolCall{bash("1", "ls")}}
	for _, stream := range []bool{false, true} {
		for _, body := range mutants(api.Reply(turn, stream)) {
			f.Add(body, stream)
		}
	}
	parse := func(d dialect.Dialect, body []byte, stream bool) (*dialect.Reply, error) {
		if stream {
			return (&dialect.Outbound{Dialect: d}).ReadStream(bytes.NewReader(body))
		}
		return (&dialect.Outbound{Dialect: d}).ReadReply(body)
	}
	f.Fuzz(func(t *testing.T, body []byte, stream bool) {
		reply, err := parse(dialects[api], body, stream)
		if err != nil {
			return
		}
		m := reply.Message
		if _, err := json.Marshal(m); err != nil || !json.Valid([]byte(dialect.Wire(&m, false))) {
			t.Fatalf("%+v cannot be written: %v", m, err)
		}
		if m.Name = ""; !m.Content.IsText() {
			m.Content = nil
		}
		for harness, d := range dialects {
			if api != dt.Chat && harness != api {
				continue
			}
			a := harness.NewAgent("s", "p", stream)
			answer := readFrom(a, new(dialect.Reader), a.Body()).Answer(reply, &m, nil)
			again, err := parse(d, answer, stream)
			if err != nil {
				t.Fatalf("%v in %s", err, answer)
			}
			want := trace.Message{Role: trace.Assistant, Content: trace.Text(m.Text()), ToolCalls: m.ToolCalls}
			got := trace.Message{Role: trace.Assistant, Content: trace.Text(again.Message.Text()), ToolCalls: again.Message.ToolCalls}
			if dialect.Key(&got) != dialect.Key(&want) {
				t.Fatalf("%+v was delivered as %s", m, answer)
			}
		}
	})
}

// FuzzPrefixMatcher lets the input choose how a history changes from turn to turn.
func FuzzPrefixMatcher(f *testing.F) {
	f.Add([]byte("\x00\x00\x07\x00\x07\x02\x01\x01\x03\x02\x04\x01\x03\x00\x05\x60\x01"))
	f.Fuzz(func(t *testing.T, choices []byte) {
		if len(choices) == 0 {
			return
		}
		api := dt.APIs[int(choices[0])%len(dt.APIs)]
		choices = slices.Clip(choices[1:min(len(choices), 100)])
		pick := func(n int) int {
			if len(choices) == 0 {
				return 0
			}
			c := int(choices[0])
			choices = choices[1:]
			return (c + c*256) % n
		}
		var warm dialect.Reader
		for a := api.NewAgent("s", "p", false); len(choices) > 0; {
			agree(t, &warm, dialects[api], mutate(a, len(choices)%4, pick))
		}
	})
}
