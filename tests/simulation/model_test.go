package simulation

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"time"
)

type object = map[string]any

type message struct {
	Role       string     `json:"role"`
	Content    string     `json:"content"`
	ToolCalls  []toolCall `json:"tool_calls,omitempty"`
	ToolCallID string     `json:"tool_call_id,omitempty"`
}

type toolCall struct {
	ID       string `json:"id"`
	Function struct {
		Name      string `json:"name"`
		Arguments string `json:"arguments"`
	} `json:"function"`
}

func respond(status int, body any) (*http.Response, error) {
	text, _ := json.Marshal(body)
	return &http.Response{StatusCode: status, Header: http.Header{}, Body: io.NopCloser(strings.NewReader(string(text)))}, nil
}

func refuse(status int, text string) (*http.Response, error) {
	return respond(status, object{"error": object{"message": text}})
}

func reply(m message, finish string) (*http.Response, error) {
	m.Role = "assistant"
	return respond(http.StatusOK, object{"choices": []object{{"message": m, "finish_reason": finish}}})
}

// sleep reports whether all of the time has passed.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}

// RoundTrip is the model server. It plays each rollout's steps.
func (w *world) RoundTrip(req *http.Request) (*http.Response, error) {
	var body struct{ Messages []message }
	if err := json.NewDecoder(req.Body).Decode(&body); err != nil {
		return refuse(http.StatusBadRequest, err.Error())
	}
	r, ctx := w.rollout(req.Header.Get("X-Session-Id")), req.Context()
	if complaint := vet(body.Messages); w.strict && complaint != "" {
		return refuse(r.refusalStatus, complaint)
	}
	s := r.nextStep()
	switch s.fault {
	case lostWrite:
		w.breakStore("records", r.id)
	case refuses:
		return refuse(http.StatusForbidden, "no")
	case hangsOnce:
		if !r.firstTime("hang") {
			break
		}
		fallthrough
	case hangs, quits, crashes:
		<-ctx.Done()
		return nil, ctx.Err()
	case blip:
		if !r.firstTime("blip") && !r.firstTime("second blip") {
			break
		}
		fallthrough
	case outage:
		return r.glitch()
	}

	latency := time.Second + time.Duration(r.rng.Int64N(int64(4*time.Second)))
	if s.move == loop {
		latency = 100 * time.Second
	}
	select {
	case <-time.After(latency):
	case <-w.updating():
		return reply(message{Content: "I was about"}, "abort")
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	if s.move == babble || r.garbles(s) {
		r.discarded.Add(1)
		return respond(http.StatusInternalServerError, object{"type": "malformed_tool_call", "message": "no call"})
	}
	return r.write(s)
}

// glitch is one of the ways in which a server fails for a moment.
func (r *rollout) glitch() (*http.Response, error) {
	switch r.rng.IntN(5) {
	case 0:
		return nil, errors.New("connection reset")
	case 1:
		return respond(http.StatusOK, "garbage")
	case 2:
		return reply(calling("half", "add 100"), pick(r.rng, "abort", "network_error"))
	}
	return refuse(pick(r.rng, 429, 502, 503), "busy")
}

// write returns the reply that is a step, and goes on to the next.
func (r *rollout) write(s step) (*http.Response, error) {
	id, add := fmt.Sprint("call", r.written.Add(1)), fmt.Sprint("add ", s.points)
	if s.move != loop && s.move != bloat {
		r.at.Add(1)
	}
	r.latest.Store(&s)
	switch s.move {
	case done:
		return reply(message{Content: "Done."}, pick(r.rng, "stop", "eos"))
	case silent:
		return reply(message{}, "stop")
	case ramble:
		return reply(message{Content: "Well, well, well"}, pick(r.rng, "length", "model_length"))
	case cutCall:
		return reply(calling(id, add), "length")
	case bloat:
		return refuse(http.StatusBadRequest, "Input length 9000 exceeds the maximum allowed input length of 8192 tokens")
	case work:
		return reply(calling(id, add), "tool_calls")
	case both:
		return reply(pick(r.rng, calling(id, string(forbidden), add), calling(id, add, string(forbidden))), "tool_calls")
	case broken:
		m := calling(id, add)
		m.ToolCalls[0].Function.Arguments = `{"command": "` + add
		return reply(m, "tool_calls")
	}
	return reply(calling(id, string(s.move)), "tool_calls")
}

func calling(id string, commands ...string) (m message) {
	for i, command := range commands {
		call := toolCall{ID: fmt.Sprint(id, "_", i)}
		call.Function.Name, call.Function.Arguments = "bash", fmt.Sprintf(`{"command": %q}`, command)
		m.ToolCalls = append(m.ToolCalls, call)
	}
	return m
}

// vet returns what a strict server has against a conversation, or "".
func vet(messages []message) string {
	expected := "user"
	for _, m := range messages {
		for _, call := range m.ToolCalls {
			if !json.Valid([]byte(call.Function.Arguments)) {
				return "bad request"
			}
		}
		switch {
		case m.Role == "tool" || len(m.ToolCalls) > 0:
		case m.Content == "":
			return "bad request"
		case m.Role != expected:
			return "roles must alternate"
		default:
			expected = map[string]string{"user": "assistant", "assistant": "user"}[expected]
		}
	}
	return ""
}
