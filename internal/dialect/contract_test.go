package dialect_test

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"net/http/httptest"
	"reflect"
	"slices"
	"strings"
	"testing"
	"testing/iotest"
	"time"

	"github.com/interpose/interpose/internal/dialect"
	dt "github.com/interpose/interpose/internal/dialect/dialecttest"
	"github.com/interpose/interpose/trace"
)

var dialects = map[*dt.API]dialect.Dialect{dt.Chat: dialect.Chat, dt.Messages: dialect.Messages, dt.Responses: dialect.Responses, dt.Gemini: dialect.Gemini}

// setup is one way to run the proxy, with an agent in front of it.
type setup struct {
	*testing.T
	*dt.Agent
	dialect        dialect.Dialect
	native, stream bool
	upstream       *dt.API
	reader         dialect.Reader
}

// contract runs a test in each dialect, translated and native, streamed and not.
func contract(t *testing.T, test func(*setup)) {
	for _, api := range dt.APIs {
		for i := range 4 {
			s := &setup{dialect: dialects[api], native: i&1 != 0, stream: i&2 != 0, upstream: dt.Chat}
			if s.native {
				s.upstream = api
			}
			s.Agent = api.NewAgent("Be brief.", "Fix it.", s.stream)
			t.Run(fmt.Sprintf("%s,native=%t,stream=%t", api.Name, s.native, s.stream), func(t *testing.T) {
				s.T = t
				test(s)
			})
		}
	}
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func equal[T any](t testing.TB, what string, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Errorf("%s:\n got %+v\nwant %+v", what, got, want)
	}
}

// sameJSON compares decoded JSON with JSON text.
func sameJSON(t testing.TB, what string, got any, want string) {
	t.Helper()
	equal(t, what, string(dt.JSON(got)), string(dt.JSON(dt.Parse([]byte(`{"v":` + want + `}`))["v"])))
}

func read(d dialect.Dialect, body string) *dialect.Request {
	return must(new(dialect.Reader).Read(d, nil, []byte(body)))
}

func bodyOf(o *dialect.Outbound) string { return strings.Join(o.Body(false), "") }

// Name settles which embedded Name is meant.
func (s *setup) Name() string { return s.T.Name() }

func (s *setup) read() *dialect.Request { return s.readBody(s.Body()) }

func (s *setup) readBody(body []byte) *dialect.Request { return readFrom(s.Agent, &s.reader, body) }

// readFrom reads a body that was sent to the agent's route.
func readFrom(a *dt.Agent, reader *dialect.Reader, body []byte) *dialect.Request {
	r := httptest.NewRequest(http.MethodPost, a.Route(), nil)
	target, refusal := dialect.Find(r, r.URL.Path)
	if refusal != nil {
		panic(refusal)
	}
	return must(reader.ReadAt(target, nil, body))
}

func (s *setup) outbound(req *dialect.Request) *dialect.Outbound {
	return must(req.Outbound(req.View(), dialect.Imposed{Native: s.native}))
}

func (s *setup) parse(o *dialect.Outbound, body []byte) (*dialect.Reply, error) {
	if s.stream {
		return o.ReadStream(iotest.HalfReader(bytes.NewReader(body)))
	}
	return o.ReadReply(body)
}

// sample takes the agent's request as far as the upstream's reply. Then it wipes
// both buffers, as their owners may.
func (s *setup) sample(t dt.Turn) (*dialect.Request, *dialect.Reply) {
	body, answer := s.Body(), s.upstream.Reply(t, s.stream)
	req := s.readBody(body)
	reply := must(s.parse(s.outbound(req), answer))
	req.Release()
	clear(body)
	clear(answer)
	return req, reply
}

func (s *setup) turn(t dt.Turn) (*trace.Message, dt.Turn) {
	req, reply := s.sample(t)
	return &reply.Message, s.Accept(req.Answer(reply, &reply.Message, nil))
}

func bash(id, command string) trace.ToolCall {
	return trace.ToolCall{ID: id, Name: "bash", Arguments: string(dt.JSON(dt.Object{"command": command}))}
}

var working = dt.Turn{
	Text: "Look <here>, 世界.\n", Reasoning: "Think \"hard\".",
	Calls: []trace.ToolCall{bash("functions.bash:0", "ls"), {ID: "b", Name: "view", Arguments: `{"path":"é"}`}, bash("c", "pwd")},
	Usage: trace.Usage{PromptTokens: 100, CachedTokens: 60, CompletionTokens: 7},
}

var results = []dt.Result{{ID: "functions.bash:0", Text: " a\x00.\n"}, {ID: "b"}, {ID: "c", Text: "/"}}

// plain returns a request's messages without what only one dialect has.
func plain(req *dialect.Request) string {
	var out []trace.Message
	for i := range req.Items {
		m := req.Message(i)
		m.ProviderState = nil
		out = append(out, m)
	}
	return string(dt.JSON(out))
}

func TestEveryDialectGivesTheSameConversation(t *testing.T) {
	const image = "data:image/png;base64,AAAA"
	want := string(dt.JSON([]trace.Message{
		{Role: trace.System, Content: trace.Text("Be brief.")},
		{Role: trace.User, Content: trace.Text("Fix it.")},
		{Role: trace.Assistant, Content: trace.Text(working.Text), Reasoning: working.Reasoning, ToolCalls: working.Calls},
		{Role: trace.Tool, ToolCallID: "functions.bash:0", Content: trace.Text(" a\x00.\n")},
		{Role: trace.Tool, ToolCallID: "b"},
		{Role: trace.Tool, ToolCallID: "c", Content: trace.Text("/")},
		{Role: trace.User, Content: trace.Content{{Text: "See."}, {ImageURL: image}}},
	}))
	contract(t, func(s *setup) {
		sampled, got := s.turn(working)
		wantTurn := working
		wantTurn.ID, wantTurn.Model, wantTurn.Stop = got.ID, "asked-for", s.Calling
		equal(s, "delivered turn", got, wantTurn)

		s.Report(results...)
		s.Say("See.", image)
		req := s.read()
		equal(s, "harness view", plain(req), want)
		equal(s, "replayed turn's key", req.Items[2].Key, dialect.Key(sampled))
		equal(s, "replayed turn's calls", req.Items[2].CallIDs, []string{"functions.bash:0", "b", "c"})

		o := s.outbound(req)
		sent := read(o.Dialect, bodyOf(o))
		equal(s, "upstream's view", plain(sent), want)
		sameJSON(s, "tools", dt.Parse([]byte(`{"v":` + string(sent.Tools) + `}`))["v"],
			`[{"type":"function","function":{"name":"bash","description":"Runs a command.","parameters":{"type":"object","properties":{"command":{"type":"string"}}}}}]`)

		if _, next := s.turn(dt.Turn{Text: "Done."}); next.ID == got.ID || next.Stop != s.Done {
			s.Errorf("second reply has ID %q after %q, and stop reason %q", next.ID, got.ID, next.Stop)
		}
	})
}

func entry(m trace.Message, item int) dialect.Entry {
	return dialect.Entry{Wire: dialect.Wire(&m, true), Message: func() *trace.Message { return &m }, Item: item}
}

func TestUpstreamGetsTheModelViewAndNotTheHarnesss(t *testing.T) {
	contract(t, func(s *setup) {
		_, hidden := s.sample(dt.Turn{Reasoning: "Hidden.", Calls: []trace.ToolCall{bash("h", "curl")}})
		req, reply := s.sample(working)
		stored := reply.Message
		stored.ToolCalls[2].ID, stored.ToolCalls[2].NativeID = "c-again", "c"
		delivered := stored
		delivered.ToolCalls = []trace.ToolCall{bash("functions.bash:0", "ls -l"), stored.ToolCalls[2]}
		got := s.Accept(req.Answer(reply, &delivered, []int{0, 2}))
		equal(s, "delivered calls", got.Calls, []trace.ToolCall{bash("functions.bash:0", "ls -l"), bash("c-again", "pwd")})

		s.Report(dt.Result{ID: "c-again", Text: "/"}, dt.Result{ID: "functions.bash:0", Text: "hunter2"})
		req = s.read()
		verbatim := entry(trace.Message{Role: trace.Tool, ToolCallID: "c-again", NativeID: "c", Content: trace.Text("/")}, 3)
		verbatim.Verbatim = true
		view := []dialect.Entry{
			entry(trace.Message{Role: trace.System, Content: trace.Text("Be kind.")}, 0),
			entry(trace.Message{Role: trace.User, Content: trace.Text("Mend it.")}, 1),
			entry(hidden.Message, -1),
			entry(trace.Message{Role: trace.Tool, ToolCallID: "h", Content: trace.Text("No network.")}, -1),
			entry(stored, 2),
			entry(trace.Message{Role: trace.Tool, ToolCallID: "functions.bash:0", Content: trace.Text("***")}, 4),
			entry(trace.Message{Role: trace.Tool, ToolCallID: "b", Content: trace.Text(" Refused. ")}, -1),
			verbatim,
			entry(trace.Message{Role: trace.User, Content: trace.Text("A note.")}, -1),
		}
		o := must(req.Outbound(view, dialect.Imposed{Native: s.native}))
		sent := read(o.Dialect, bodyOf(o))
		var want []trace.Message
		for _, e := range view {
			m := dialect.FromWire(e.Wire)
			m.ProviderState = nil
			want = append(want, m)
		}
		equal(s, "upstream's view", plain(sent), string(dt.JSON(want)))
		equal(s, "the model's own calls", sent.Message(4).ToolCalls, working.Calls)
		equal(s, "provider states sent back", strings.Count(bodyOf(o), dt.Secret), 2)
	})
}

func TestStopReasonFitsWhatIsDelivered(t *testing.T) {
	contract(t, func(s *setup) {
		_, got := s.turn(dt.Turn{Text: "Half a", Stop: s.upstream.Cut})
		equal(s, "cut at the token limit", got.Stop, s.Cut)

		req, reply := s.sample(dt.Turn{Text: "The key is 42.", Reasoning: "42", Stop: s.upstream.Cut, Calls: working.Calls})
		equal(s, "finish reason", reply.FinishReason, "length")
		body := req.Answer(reply, &trace.Message{Role: trace.Assistant, Content: trace.Text("No.")}, nil)
		got = s.Accept(body)
		equal(s, "replaced", dt.Turn{Text: got.Text, Reasoning: got.Reasoning, Calls: got.Calls, Stop: got.Stop}, dt.Turn{Text: "No.", Stop: s.Done})

		req, reply = s.sample(working)
		withheld := reply.Message
		withheld.ToolCalls = nil
		got = s.Accept(req.Answer(reply, &withheld, []int{}))
		equal(s, "all calls withheld", dt.Turn{Calls: got.Calls, Stop: got.Stop}, dt.Turn{Stop: s.Done})

		got = s.Accept(s.read().Answer(&dialect.Reply{FinishReason: "stop"}, &trace.Message{Role: trace.Assistant, ToolCalls: working.Calls}, nil))
		equal(s, "a reply that no upstream sent", dt.Turn{Calls: got.Calls, Stop: got.Stop}, dt.Turn{Calls: working.Calls, Stop: s.Calling})
	})
}

func TestUnknownFieldsPassThroughOrAreRecorded(t *testing.T) {
	contract(t, func(s *setup) {
		s.Members["novel"] = dt.Object{"level": 3}
		o := s.outbound(s.read())
		req, reply := s.sample(working)
		answer := s.Whole(req.Answer(reply, &reply.Message, nil))
		if s.upstream != s.API {
			equal(s, "dropped", o.Dropped, []string{"novel"})
			equal(s, "sent", strings.Contains(bodyOf(o), "novel"), false)
			return
		}
		sameJSON(s, "setting", dt.Parse([]byte(bodyOf(o)))["novel"], `{"level":3}`)
		equal(s, "service tier", answer["service_tier"], any("unheard-of"))
		equal(s, "provider state delivered", bytes.Contains(dt.JSON(answer), []byte(dt.Secret)), true)
	})
}

func TestImposedSettingsWin(t *testing.T) {
	contract(t, func(s *setup) {
		if s.API == dt.Gemini {
			s.Members["generationConfig"] = dt.Object{"temperature": 0.1, "top_p": 0.2, "max_output_tokens": 9}
		} else {
			s.Members["temperature"], s.Members["top_p"] = 0.1, 0.2
		}
		req := s.read()
		o := must(req.Outbound(req.View(), dialect.Imposed{
			Native: s.native, Model: "policy", Sampling: map[string]any{"temperature": 1, "top_p": nil, "max_tokens": 5},
			Tools: []byte(`[{"type":"function","function":{"name":"other","parameters":{"type":"object"}}}]`),
		}))
		sent := dt.Parse([]byte(bodyOf(o)))
		limit := map[bool]string{false: "max_tokens", true: "max_output_tokens"}[s.upstream == dt.Responses]
		if s.upstream == dt.Gemini {
			sameJSON(s, "settings", []any{o.URL(false), sent["generationConfig"]}, `["/models/policy:generateContent",{"temperature":1,"maxOutputTokens":5}]`)
		} else {
			sameJSON(s, "settings", []any{sent["model"], sent["temperature"], sent["top_p"], sent[limit]}, `["policy",1,null,5]`)
		}
		equal(s, "tools", string(read(o.Dialect, bodyOf(o)).Tools), string(o.Tools))
		equal(s, "path", o.Path, s.upstream.Path)

		_, err := req.Outbound(req.View(), dialect.Imposed{Native: s.native, Sampling: map[string]any{"messages": 1}})
		equal(s, "error", fmt.Sprint(err), "sampling.messages: is not a sampling setting")
	})
}

func TestCutReplyIsAnError(t *testing.T) {
	contract(t, func(s *setup) {
		o, whole := s.outbound(s.read()), s.upstream.Reply(dt.Turn{Text: "Hello there", Calls: working.Calls[:1]}, s.stream)
		end := len(whole)
		if s.stream && s.upstream == dt.Chat {
			end = bytes.Index(whole, []byte(`"finish_reason":"tool_calls"`))
		}
		for n := range end {
			if reply, err := s.parse(o, whole[:n]); err == nil {
				s.Fatalf("%q was read as %+v", whole[:n], reply)
			}
		}
	})
}

func TestErrorUnderStatus200IsReported(t *testing.T) {
	contract(t, func(s *setup) {
		body := `{"type":"error","error":{"message":"out of memory"}}`
		if s.stream {
			body = "data: " + body + "\n\ndata: [DONE]\n\n"
		}
		_, err := s.parse(s.outbound(s.read()), []byte(body))
		e, _ := errors.AsType[*dialect.Error](err)
		equal(s, "error", e, &dialect.Error{Kind: dialect.Upstream, Status: 502, Message: "out of memory"})
	})
}

func TestReplyFollowsKeepAlives(t *testing.T) {
	contract(t, func(s *setup) {
		if !s.stream {
			return
		}
		req, reply := s.sample(working)
		body := slices.Concat(req.KeepAlive(true), req.KeepAlive(false), req.Answer(reply, &reply.Message, nil))
		equal(s, "calls", s.Accept(body).Calls, working.Calls)
	})
}

func TestHarnessCannotReadMoreInArgumentsThanAnInterceptor(t *testing.T) {
	noObjects := []string{
		`{"command":"rm x"`, "{\"command\":\"rm x\nls\"}", `{"command":"rm x",}`, `{"command":"rm \."}`, `{"command":"rm x"}}`,
		`{'command':'rm x'}`, `{"command":"rm x","n":NaN}`, "\ufeff{\"command\":\"rm x\"}", "```json\n{\"command\":\"rm x\"}\n```",
		`{"command":"ls"}{"command":"rm x"}`, ` ["rm x"]`, `"{\"command\":\"rm x\"}"`, `rm x`,
	}
	contract(t, func(s *setup) {
		m := &trace.Message{Role: trace.Assistant, ToolCalls: []trace.ToolCall{
			{ID: "a", Name: "bash", Arguments: `{"command":"rm x","comm\u0061nd":"ls"}`},
		}}
		for i, text := range noObjects {
			m.ToolCalls = append(m.ToolCalls, trace.ToolCall{ID: fmt.Sprint(i), Name: "bash", Arguments: text})
		}
		written := dialect.Key(m)
		for i, c := range m.ToolCalls {
			m.ToolCalls[i].Arguments = dialect.Unambiguous(c.Arguments)
		}
		got := s.Accept(s.read().Answer(&dialect.Reply{}, m, nil))
		equal(s, "repeated key", got.Calls[0].Arguments, `{"command":"ls"}`)
		for i, text := range noObjects {
			want := dt.Object{"__unparsedToolInput": dt.Object{"raw": text, "len": float64(len(text))}}
			equal(s, text, dt.Parse([]byte(got.Calls[1+i].Arguments)), want)
		}
		equal(s, "key of the replay", s.read().Items[2].Key, written)
	})
}

func TestMalformedRequestsAreRefusedByName(t *testing.T) {
	for api, d := range dialects {
		h, hello := api.History, `{"role":"user","content":"hi"}`
		if api == dt.Gemini {
			hello = `{"parts":[{"text":"hi"}]}`
		}
		refusals := map[string]string{
			``:                            "not valid JSON: unexpected end",
			`[]`:                          "want an object",
			`{"H":[` + hello + `]} x`:     "want nothing more",
			`{"H":[` + hello + `,]}`:      "want a value",
			`{}`:                          "H: is required",
			`{"H":[]}`:                    "H: is required",
			`{"H":7}`:                     "H: must be an array",
			`{"H":[7]}`:                   "H[0]: must be an object",
			`{"H":["hi"]}`:                "H[0]: must be an object",
			`{"H":[{"content":"hi"}]}`:    "H[0].role: is required",
			`{"H":[{"role":"user"}]}`:     "H[0].content: is required",
			`{"H":[` + hello + `],"H":1}`: `duplicate key "H"`,
			`{"H":[` + hello + `,{"role":"robot","content":"x"}]}`:                "H[1].role: must be",
			`{"H":[{"role":"user","content":"a","cont\u0065nt":"b"}]}`:            `duplicate key "content"`,
			`{"H":[{"role":"user","content":[{"type":"text","text":5}]}]}`:        "H[0].content[0].text: must be a string",
			`{"H":[` + hello + `],"Tools":[]}`:                                    "Tools: must be written in lower case",
			`{"H":[` + hello + `],"tools":{}}`:                                    "tools: must be an array",
			`{"H":[` + hello + `],"tools":[{"type":7}]}`:                          "tools[0].type: must be",
			`{"H":[` + hello + `],"model":1}`:                                     "model: must be a string",
			`{"H":[` + hello + `],"stream":"yes"}`:                                "stream: must be true or false",
			`{"H":[` + hello + `],"x":` + strings.Repeat("[", 1e6):                "nesting deeper than 200",
			`{"H":[` + strings.Repeat(hello+",", dialect.MaxItems) + hello + `]}`: "H: has more than 100000 messages",
		}
		if api == dt.Gemini { // whose messages and tools have other members
			maps.DeleteFunc(refusals, func(_, want string) bool {
				return strings.Contains(want, "].content") || strings.Contains(want, "role: is") || strings.Contains(want, "].type")
			})
			maps.Copy(refusals, geminiRefusals)
		}
		for body, want := range refusals {
			body, want = strings.ReplaceAll(body, `"H"`, `"`+h+`"`), strings.Replace(want, "H", h, 1)
			_, err := new(dialect.Reader).Read(d, nil, []byte(body))
			if e, ok := errors.AsType[*dialect.Error](err); !ok || !strings.Contains(e.Message, want) {
				t.Errorf("%s %.90s: error %v, want %q", api.Name, body, err, want)
			}
		}
	}
}

func TestErrorsTakeEachDialectsForm(t *testing.T) {
	type row struct {
		err                       dialect.Error
		chat, messages, responses int
		retry                     bool
	}
	for _, r := range []row{
		{dialect.Error{Kind: dialect.Invalid}, 400, 400, 400, false},
		{dialect.Error{Kind: dialect.Unauthorized}, 401, 401, 401, false},
		{dialect.Error{Kind: dialect.TooLarge}, 413, 413, 413, false},
		{dialect.Error{Kind: dialect.Ended}, 410, 410, 400, false},
		{dialect.Error{Kind: dialect.Overflow}, 400, 400, 400, false},
		{dialect.Error{Kind: dialect.Busy}, 429, 429, 429, true},
		{dialect.Error{Kind: dialect.Upstream}, 502, 502, 502, true},
		{dialect.Error{Kind: dialect.Upstream, Status: 422}, 422, 422, 400, false},
		{dialect.Error{Kind: dialect.Upstream, Status: 429, RetryAfter: 1500 * time.Millisecond}, 429, 429, 429, true},
	} {
		r.err.Message = "because"
		for d, status := range map[dialect.Dialect]int{dialect.Chat: r.chat, dialect.Messages: r.messages, dialect.Responses: r.responses, dialect.Gemini: r.chat} {
			w := httptest.NewRecorder()
			dialect.WriteError(w, d, &r.err)
			body, name := dt.Parse(w.Body.Bytes()), fmt.Sprintf("%s %+v", d.Name(), r.err)
			equal(t, name+": status", w.Code, status)
			equal(t, name+": may retry", w.Header().Get("X-Should-Retry") != "false", r.retry)
			equal(t, name+": message", strings.HasSuffix(dt.Text(body, "error", "message"), "because"), true)
			equal(t, name+": Anthropic's form", body["type"] == "error", d == dialect.Messages)
			if r.err.RetryAfter > 0 {
				equal(t, name+": Retry-After", w.Header().Get("Retry-After"), "2")
			}
		}
	}
}

func TestRequestSaysWhetherItIsARetry(t *testing.T) {
	for _, c := range []struct {
		header []string
		want   string
	}{
		{want: "false|"},
		{header: []string{"x-stainless-retry-count", "0", "anthropic-retry-group-id", "g"}, want: "false|g"},
		{header: []string{"x-stainless-retry-count", "2", "idempotency-key", "k"}, want: "true|k"},
	} {
		h := http.Header{}
		for pair := range slices.Chunk(c.header, 2) {
			h.Set(pair[0], pair[1])
		}
		for api, d := range dialects {
			r := must(new(dialect.Reader).Read(d, h, api.NewAgent("s", "hi", false).Body()))
			equal(t, fmt.Sprint(api.Name, c.header), fmt.Sprintf("%t|%s", r.Retry, r.RetryID), c.want)
		}
	}
}

func TestFingerprintCoversOnlyWhatAffectsSampling(t *testing.T) {
	contract(t, func(s *setup) {
		first := s.read().Fingerprint
		s.Members["stream"], s.Members["metadata"], s.Members["client_metadata"], s.Members["prompt_cache_key"] = !s.stream, dt.Object{"a": "b"}, dt.Object{"c": "d"}, "k"
		if s.API == dt.Gemini { // which has none of those
			maps.DeleteFunc(s.Members, func(key string, _ any) bool { return strings.Contains(key, "_") })
		}
		equal(s, "after incidental changes", s.read().Fingerprint, first)
		for key, v := range map[string]any{"temperature": 0.5, "model": "other", "tools": []any{}} {
			before := s.read().Fingerprint
			s.Members[key] = v
			equal(s, "same after a change of "+key, s.read().Fingerprint == before, false)
		}
	})
}
