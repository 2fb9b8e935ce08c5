package scripted

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/interpose/interpose/internal/agent"
	"github.com/interpose/interpose/trace"
)

// Name is what the model calls itself, so that no trace passes for a real model's.
const Name = "scripted"

const maxBody = 256 << 20

// Model serves Chat Completions, as JSON or SSE, and the list of models.
type Model struct {
	// Next returns the reply to a request. It is called concurrently. [Script.Next] is one.
	Next func(Request) Step
	// Record keeps every request for [Model.Requests].
	Record bool

	mu       sync.Mutex
	requests []Request
}

// Request is what the model was sent.
type Request struct {
	Messages []trace.Message `json:"messages"`
	Tools    []Tool          `json:"tools"`
	Stream   bool            `json:"stream"`
	Body     []byte          `json:"-"`
}

// Tool is an entry of a request's "tools".
type Tool struct {
	Function struct {
		Name       string `json:"name"`
		Parameters struct {
			Properties map[string]json.RawMessage `json:"properties"`
		} `json:"parameters"`
	} `json:"function"`
}

// Requests returns what was recorded, in order of arrival.
func (m *Model) Requests() []Request {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.Clone(m.requests)
}

// Listen serves on a TCP address until stop is called. The URL ends in "/v1".
func (m *Model) Listen(address string) (url string, stop func(), err error) {
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return "", nil, err
	}
	server := &http.Server{Handler: m, ReadHeaderTimeout: time.Minute}
	var serving sync.WaitGroup
	serving.Go(func() { _ = server.Serve(listener) }) // It returns only when closed.
	return "http://" + listener.Addr().String() + "/v1", func() { server.Close(); serving.Wait() }, nil
}

// ServeHTTP implements [http.Handler].
func (m *Model) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	switch r.Method + " " + strings.TrimPrefix(r.URL.Path, "/v1") {
	case "GET /models":
		writeJSON(w, http.StatusOK, object{"object": "list", "data": []object{{"id": Name, "object": "model", "owned_by": "interpose"}}})
	case "POST /chat/completions":
		m.complete(w, r)
	default:
		writeError(w, http.StatusNotFound, "the scripted model serves only POST /v1/chat/completions and GET /v1/models")
	}
}

func (m *Model) complete(w http.ResponseWriter, r *http.Request) {
	body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, maxBody))
	req := Request{Body: body}
	if err == nil {
		err = json.Unmarshal(body, &req)
	}
	if err != nil {
		writeError(w, http.StatusBadRequest, "not a Chat Completions request: "+err.Error())
		return
	}
	if m.Record {
		m.mu.Lock()
		m.requests = append(m.requests, req)
		m.mu.Unlock()
	}
	step := m.Next(req)
	if step.Status != 0 {
		writeError(w, step.Status, step.Say)
		return
	}
	writeReply(w, req, step)
}

type object = map[string]any

func writeReply(w http.ResponseWriter, req Request, step Step) {
	message, finish := object{"role": "assistant", "content": step.Say}, "stop"
	if step.Think != "" {
		message["reasoning_content"] = step.Think
	}
	if calls, ok := toolCalls(req, step); !ok {
		message["content"] = "The script has a command to run here, and the request offers no shell tool."
	} else if len(calls) > 0 {
		message["tool_calls"], finish = calls, "tool_calls"
	}
	finish = cmp.Or(step.FinishReason, finish)
	encoded, _ := json.Marshal(message) // It holds only strings and numbers.
	in, out := cmp.Or(step.PromptTokens, len(req.Body)/4), len(encoded)/4
	usage := object{"prompt_tokens": in, "completion_tokens": out, "total_tokens": in + out}
	reply := func(kind string, usage object, choices ...object) object {
		return object{
			"id": fmt.Sprintf("chatcmpl-%s-%d", Name, len(req.Messages)), "object": kind, "created": time.Now().Unix(),
			"model": Name, "choices": append([]object{}, choices...), "usage": usage,
		}
	}
	if !req.Stream {
		writeJSON(w, http.StatusOK, reply("chat.completion", usage, object{"index": 0, "message": message, "finish_reason": finish}))
		return
	}
	w.Header().Set("Content-Type", "text/event-stream")
	for _, chunk := range []object{
		reply("chat.completion.chunk", nil, object{"index": 0, "delta": message}),
		reply("chat.completion.chunk", nil, object{"index": 0, "delta": object{}, "finish_reason": finish}),
		reply("chat.completion.chunk", usage),
	} {
		data, _ := json.Marshal(chunk)
		fmt.Fprintf(w, "data: %s\n\n", data)
	}
	fmt.Fprint(w, "data: [DONE]\n\n")
}

// toolCalls returns the step's calls, or false if it needs a shell and has none.
func toolCalls(req Request, step Step) ([]object, bool) {
	var calls []Call
	for _, command := range step.Shell {
		call, ok := shellCall(req.Tools, command)
		if !ok {
			return nil, false
		}
		calls = append(calls, call)
	}
	var wire []object
	for i, call := range append(calls, step.Calls...) {
		id := cmp.Or(call.ID, fmt.Sprintf("call_%d_%d_%d", step.conversation, replies(req.Messages), i))
		wire = append(wire, object{"id": id, "type": "function", "function": object{"name": call.Name, "arguments": call.Arguments}})
		if req.Stream {
			wire[i]["index"] = i
		}
	}
	return wire, true
}

func shellCall(tools []Tool, command string) (Call, bool) {
	for _, tool := range tools {
		f, key := tool.Function, "command"
		if f.Parameters.Properties["cmd"] != nil {
			key = "cmd"
		}
		if !agent.IsShell(f.Name) || f.Name == "write_stdin" {
			continue
		}
		arguments, err := agent.WithCommand(f.Name, `{"`+key+`":"-"}`, command)
		return Call{Name: f.Name, Arguments: arguments}, err == nil
	}
	return Call{}, false
}

func writeError(w http.ResponseWriter, status int, message string) {
	writeJSON(w, status, object{"error": object{"message": message, "type": "scripted_error"}})
}

func writeJSON(w http.ResponseWriter, status int, v object) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(v) // The client has gone.
}
