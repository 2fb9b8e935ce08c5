package upstream

import (
	"cmp"
	"encoding/base64"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/interpose/interpose/trace"
)

// Object is a JSON object under construction.
type Object = map[string]any

// StandIn plays an inference engine. Its vocabulary is the bytes and a few longer
// tokens. It samples "ab" as two tokens and reads it as one, and its template can
// strip old reasoning, which are the two ways in which real prompts drift.
type StandIn struct {
	Kind            string // vllm, sglang or llamacpp
	StripsReasoning bool
	Routes          bool // reports expert routing
	IgnoresOffset   bool // and always of the whole sequence
	KeptSets        bool // gives them, on the engine's own route
	Ranks           int  // of data parallelism
	Window          int  // the context length that it lists
	// Next chooses a reply, given the text of the prompt.
	Next func(prompt string) Turn
	// Render may change what the template has made.
	Render func(text string) string
	// Alter may change a reply, or the first chunk of one, before it is sent.
	Alter func(reply, choice Object)

	URL string
	mu  sync.Mutex
	log []Generation
	// rest is what is left of the turn that was aborted last.
	rest   []int32
	aborts []int
	wentOn atomic.Bool // the last sample was a further stretch
	// Routed counts the positions of routing that it has sent.
	Routed atomic.Int64
}

// Turn is what the stand-in is to sample.
type Turn struct {
	Think, Say string
	Commands   []string // each a call of bash
	Finish     string   // "length" and "abort" leave out the end token
	End        string   // the end token, if not the template's
	Aborts     []int    // after how many tokens it is aborted, each time
}

// Generation is the engine's own record of one sample.
type Generation struct {
	Prompt, Completion []int32
	Logprobs           []float64
	Finish             string
}

var longTokens = []string{"<|start|>", "<|end|>", "<|eot|>", "ab"}

func encode(text string, vocabulary []string) (ids []int32) {
	for text != "" {
		if i := slices.IndexFunc(vocabulary, func(t string) bool { return strings.HasPrefix(text, t) }); i >= 0 {
			ids, text = append(ids, int32(256+i)), text[len(vocabulary[i]):]
		} else {
			ids, text = append(ids, int32(text[0])), text[1:]
		}
	}
	return ids
}

// Decode returns the text of the stand-in's ids.
func Decode(ids []int32) string {
	var text []byte
	for _, id := range ids {
		if id < 256 {
			text = append(text, byte(id))
		} else {
			text = append(text, longTokens[id-256]...)
		}
	}
	return string(text)
}

// Template renders a conversation, with the generation prompt.
func Template(messages []trace.Message, tools json.RawMessage, stripReasoning bool) string {
	var b strings.Builder
	if len(tools) > len("null") {
		fmt.Fprintf(&b, "<|start|>tools\n%d<|end|>\n", strings.Count(string(tools), `"name"`))
	}
	for _, m := range messages {
		if stripReasoning {
			m.Reasoning = ""
		}
		fmt.Fprintf(&b, "<|start|>%s\n%s<|end|>\n", m.Role, turnText(m))
	}
	return b.String() + "<|start|>assistant\n"
}

func turnText(m trace.Message) string {
	text := m.Text()
	if m.Reasoning != "" {
		text = "<think>" + m.Reasoning + "</think>" + text
	}
	for _, call := range m.ToolCalls {
		text += "<call>" + call.Arguments
	}
	return text
}

func parseTurn(completion []int32) trace.Message {
	m, text := trace.Message{Role: trace.Assistant}, Decode(completion)
	if thought, ok := strings.CutPrefix(text, "<think>"); ok {
		m.Reasoning, text, _ = strings.Cut(thought, "</think>")
	}
	parts := strings.Split(text, "<call>")
	m.Content = trace.Text(parts[0])
	for i, arguments := range parts[1:] {
		m.ToolCalls = append(m.ToolCalls, trace.ToolCall{ID: fmt.Sprint("call_", i), Name: "bash", Arguments: arguments})
	}
	return m
}

// states returns, for each position, a number that depends on all ids up to it.
func states(ids []int32) []uint32 {
	all, state := make([]uint32, len(ids)), uint32(2166136261)
	for i, id := range ids {
		state = (state ^ uint32(id)) * 16777619
		all[i] = state >> 8
	}
	return all
}

// Routing returns the stand-in's experts for a sequence: 3 layers of 2 for each position but the last.
func Routing(ids []int32) (experts []uint16) {
	for _, state := range states(ids[:len(ids)-1]) {
		for i := range uint32(6) {
			experts = append(experts, uint16((state+i*41)%300))
		}
	}
	return experts
}

// Start serves until the test ends.
func (e *StandIn) Start(t testing.TB) *StandIn {
	server := httptest.NewServer(e)
	t.Cleanup(server.Close)
	e.URL = server.URL
	return e
}

// Log returns what was sampled so far, without the client's probes.
func (e *StandIn) Log() []Generation {
	e.mu.Lock()
	defer e.mu.Unlock()
	return slices.Clone(e.log)
}

func (e *StandIn) generate(prompt []int32) Generation {
	e.mu.Lock()
	defer e.mu.Unlock()
	if n := len(e.log); n > 0 && e.log[n-1].Finish == "abort" && slices.Equal(prompt, slices.Concat(e.log[n-1].Prompt, e.log[n-1].Completion)) {
		e.wentOn.Store(true)
		g, whole := e.nextStretch(prompt), &e.log[n-1]
		whole.Completion, whole.Logprobs, whole.Finish = slices.Concat(whole.Completion, g.Completion), slices.Concat(whole.Logprobs, g.Logprobs), g.Finish
		return g
	}
	e.wentOn.Store(false)
	turn, probe := Turn{Say: "hi"}, strings.Contains(Decode(prompt), "Say hello.")
	if !probe && e.Next != nil {
		turn = e.Next(Decode(prompt))
	}
	m := trace.Message{Reasoning: turn.Think, Content: trace.Text(turn.Say)}
	for _, command := range turn.Commands {
		m.ToolCalls = append(m.ToolCalls, trace.ToolCall{Arguments: fmt.Sprintf(`{"command":%q}`, command)})
	}
	e.rest, e.aborts = encode(turnText(m), nil), turn.Aborts
	if turn.Finish == "abort" {
		e.aborts = []int{len(e.rest)}
	}
	if turn.Finish != "length" {
		e.rest = append(e.rest, encode(cmp.Or(turn.End, "<|end|>"), longTokens)...)
	}
	g := e.nextStretch(prompt)
	if turn.Finish == "length" {
		g.Finish = "length"
	}
	if !probe {
		e.log = append(e.log, g)
	}
	return g
}

// nextStretch samples e.rest, up to the next abort.
func (e *StandIn) nextStretch(prompt []int32) Generation {
	g := Generation{Prompt: prompt, Completion: e.rest, Finish: "stop"}
	if len(e.aborts) > 0 && e.aborts[0] < len(e.rest) {
		g.Completion, g.Finish = slices.Clone(e.rest[:e.aborts[0]]), "abort"
		e.rest, e.aborts = e.rest[e.aborts[0]:], e.aborts[1:]
	}
	for _, state := range states(slices.Concat(prompt, g.Completion))[len(prompt):] {
		g.Logprobs = append(g.Logprobs, float64(-float32(state+1)/(1<<22)))
	}
	return g
}

type standInRequest struct {
	Messages []trace.Message
	Tools    json.RawMessage
	Stream   bool
	Logprobs bool
	Top      *int `json:"top_logprobs"`
	Content  string
	Text     string
	Tokens   []int32

	SkipSpecial bool              `json:"skip_special_tokens"`
	Bias        map[int32]float64 `json:"logit_bias"`

	WantIDs     bool `json:"return_token_ids"`
	WantMeta    bool `json:"return_meta_info"`
	WantExperts bool `json:"return_routed_experts"`
	WantKept    bool `json:"return_sampling_mask"`
	MaxTokens   int  `json:"max_tokens"`
	routingOffset
	Params    routingOffset `json:"sampling_params"`
	InputIDs  []int32       `json:"input_ids"`
	TokenIDs  []int32       `json:"token_ids"`
	Allowed   []int32       `json:"allowed_token_ids"`
	Generated struct {
		Choices []struct {
			TokenIDs []int32 `json:"token_ids"`
			Finish   string  `json:"finish_reason"`
		}
	} `json:"generate_response"`
}

type routingOffset struct {
	VLLM   int `json:"routed_experts_prompt_start"`
	SGLang int `json:"routed_experts_start_len"`
}

func (e *StandIn) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	var req standInRequest
	if body, _ := io.ReadAll(r.Body); r.Method == http.MethodPost && json.Unmarshal(body, &req) != nil {
		http.Error(w, "not JSON", http.StatusBadRequest)
		return
	}
	text := Template(req.Messages, req.Tools, e.StripsReasoning)
	if e.Render != nil {
		text = e.Render(text)
	}
	prompt := encode(text, longTokens)
	var reply Object
	switch e.Kind + " " + r.URL.Path {
	case e.Kind + " /v1/chat/completions":
		if e.Kind == "sglang" && req.InputIDs != nil {
			prompt = req.InputIDs
		}
		if req.Stream {
			e.stream(w, req, e.generate(prompt))
			return
		}
		if req.VLLM+req.SGLang >= len(prompt) {
			http.Error(w, "routed_experts_prompt_start or routed_experts_start_len is past the prompt", http.StatusBadRequest)
			return
		}
		if e.Routes && req.MaxTokens == 1 {
			reply = e.chat(req, Generation{Prompt: prompt, Completion: []int32{'x'}, Logprobs: []float64{-1}, Finish: "length"})
			break
		}
		reply = e.chat(req, e.generate(prompt))
		if choice := reply["choices"].([]Object)[0]; e.Kind == "vllm" && choice["message"].(trace.Message).ToolCalls != nil {
			choice["finish_reason"] = "tool_calls" // however it ended
		}
	case "vllm /v1/completions":
		reply = Object{"choices": []Object{{"token_ids": slices.Repeat(req.Allowed, 2), "finish_reason": "length"}}}
		if Decode(req.Allowed) == "<|end|>" {
			reply = Object{"choices": []Object{{"token_ids": req.Allowed, "finish_reason": "stop"}}}
		}
	case e.Kind + " /v1/models":
		model := Object{"max_model_len": e.Window}
		if e.Kind == "llamacpp" {
			model = Object{"meta": Object{"n_ctx": e.Window}}
		}
		reply = Object{"data": []Object{model}}
	case "vllm /tokenize", "sglang /tokenize", "sglang /v1/tokenize":
		reply = Object{"tokens": prompt, "count": len(prompt)}
	case "vllm /v1/chat/completions/render":
		reply = Object{"token_ids": prompt, "sampling_params": Object{"logprobs": 0}}
	case "vllm /inference/v1/generate":
		reply = e.chat(standInRequest{Logprobs: true, WantIDs: true, WantKept: true, routingOffset: req.Params}, e.generate(req.TokenIDs))
		delete(reply["choices"].([]Object)[0], "message")
	case "vllm /v1/chat/completions/derender":
		c := req.Generated.Choices[0] // its end token, if it has one, becomes text
		if len(c.TokenIDs) == 0 {
			http.Error(w, "choice 0 has empty or null token_ids", http.StatusBadRequest)
			return
		}
		reply = Object{"choices": []Object{{"message": parseTurn(c.TokenIDs), "finish_reason": c.Finish, "token_ids": c.TokenIDs}}}
	case "vllm /metrics":
		fmt.Fprint(w, strings.Repeat("vllm:num_requests_running{engine=\"0\"} 0.0\n", e.Ranks))
		return
	case "sglang /server_info":
		reply = Object{"dp_size": e.Ranks, "reasoning_parser": "toy", "tool_call_parser": "toy"}
	case "sglang /v1/detokenize":
		isSkipped := func(id int32) bool { return req.SkipSpecial && Decode([]int32{id}) == "<|end|>" }
		reply = Object{"text": Decode(slices.DeleteFunc(req.Tokens, isSkipped))}
	case "sglang /v1/completions":
		reply = Object{"choices": []Object{{"finish_reason": "length"}}}
		if end := encode("<|end|>", longTokens)[0]; req.Bias[end] > 0 {
			reply = Object{"choices": []Object{{"finish_reason": "stop", "matched_stop": end}}}
		}
	case "sglang /separate_reasoning":
		m := parseTurn(encode(req.Text, nil))
		reply = Object{"reasoning_text": m.Reasoning, "text": turnText(trace.Message{Content: m.Content, ToolCalls: m.ToolCalls})}
	case "sglang /parse_function_call":
		m, calls := parseTurn(encode(req.Text, nil)), []Object{}
		for _, call := range m.ToolCalls {
			calls = append(calls, Object{"name": call.Name, "parameters": call.Arguments})
		}
		reply = Object{"normal_text": m.Text(), "calls": calls}
	case "llamacpp /apply-template":
		reply = Object{"prompt": text}
	case "llamacpp /tokenize":
		reply = Object{"tokens": encode(req.Content, longTokens)}
	default:
		http.NotFound(w, r)
		return
	}
	w.Header().Set("Content-Type", "application/json")
	json.NewEncoder(w).Encode(reply)
}

func (e *StandIn) chat(req standInRequest, g Generation) Object {
	text := g.Completion
	if g.Finish == "stop" {
		text = text[:len(text)-1]
	}
	choice := Object{"index": 0, "message": parseTurn(text), "finish_reason": g.Finish}
	reply := Object{"choices": []Object{choice}, "usage": Object{"prompt_tokens": len(g.Prompt), "completion_tokens": len(g.Completion)}}
	var entries []Object
	var tuples [][]any
	var kept [][]int32
	for i, id := range g.Completion {
		entries, tuples = append(entries, Object{"logprob": g.Logprobs[i], "token": Decode([]int32{id})}), append(tuples, []any{g.Logprobs[i], id, Decode([]int32{id})})
		if e.KeptSets && req.WantKept {
			kept = append(kept, []int32{id + 1, id})
		}
		if e.Kind == "llamacpp" {
			entries[i]["id"] = id
		}
	}
	if req.Logprobs && (e.Kind != "llamacpp" || req.Top == nil || *req.Top > 0) {
		choice["logprobs"] = Object{"content": entries}
	}
	experts := Routing(slices.Concat(g.Prompt, g.Completion))
	if !e.IgnoresOffset {
		experts = experts[6*map[string]int{"vllm": req.VLLM, "sglang": req.SGLang}[e.Kind]:]
	}
	e.Routed.Add(int64(len(experts) / 6))
	switch {
	case e.Kind == "vllm" && req.WantIDs:
		reply["prompt_token_ids"], choice["token_ids"], choice["sampling_mask"] = g.Prompt, g.Completion, kept
		if e.Routes {
			header := fmt.Sprintf("%-117s\n", fmt.Sprintf("{'descr': '<u2', 'fortran_order': False, 'shape': (%d, 3, 2), }", len(experts)/6))
			npy, _ := binary.Append([]byte("\x93NUMPY\x01\x00\x76\x00"+header), binary.LittleEndian, experts)
			choice["routed_experts"] = base64.StdEncoding.EncodeToString(npy)
		}
	case e.Kind == "sglang" && req.WantIDs && req.WantMeta:
		meta := Object{"output_token_logprobs": tuples, "weight_version": "default", "output_token_sampling_mask": kept}
		choice["prompt_token_ids"], choice["response_token_ids"], choice["meta_info"] = g.Prompt, g.Completion, meta
		if e.Routes && req.WantExperts {
			var raw []byte
			for _, expert := range experts {
				raw = binary.LittleEndian.AppendUint32(raw, uint32(expert))
			}
			meta["routed_experts"] = base64.StdEncoding.EncodeToString(raw)
		}
	}
	if e.Alter != nil && !strings.Contains(Decode(g.Prompt), "Say hello.") && !e.wentOn.Load() {
		e.Alter(reply, choice)
	}
	return reply
}

// stream is vLLM's: while its tool parser holds text back, ids come on empty deltas.
func (e *StandIn) stream(w http.ResponseWriter, req standInRequest, g Generation) {
	if e.Kind != "vllm" {
		http.Error(w, "token ids are not supported with streaming", http.StatusBadRequest)
		return
	}
	w.Header().Set("Content-Type", "text/event-stream")
	send := func(chunk Object) {
		data, _ := json.Marshal(chunk)
		fmt.Fprintf(w, "data: %s\n\n", data)
	}
	whole := e.chat(req, g)
	choice := whole["choices"].([]Object)[0]
	send(Object{"prompt_token_ids": whole["prompt_token_ids"], "choices": []Object{{"delta": Object{"role": "assistant"}}}})
	for i, id := range choice["token_ids"].([]int32) {
		logprobs := Object{"content": []Object{{"logprob": g.Logprobs[i]}}}
		send(Object{"prompt_token_ids": nil, "choices": []Object{{"delta": Object{}, "token_ids": []int32{id}, "logprobs": logprobs}}})
	}
	send(Object{"choices": []Object{{"delta": choice["message"], "finish_reason": g.Finish, "token_ids": nil, "logprobs": nil}}})
	send(Object{"choices": []Object{}, "usage": whole["usage"]})
	fmt.Fprint(w, "data: [DONE]\n\n")
}
