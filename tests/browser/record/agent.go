package main

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"hash/crc32"
	"io"
	"math"
	"net/http"
	"net/http/httptest"
	"regexp"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/internal/scripted"
	"github.com/interpose/interpose/storage"
	"github.com/interpose/interpose/trace"
)

type (
	step   = scripted.Step
	object = map[string]any
)

// engine plays the steps that agents queue, and adds token ids as vLLM does.
type engine struct {
	seeds  atomic.Int64
	agents sync.Map // by the seed of their requests
}

func (e *engine) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	var asked scripted.Request
	model := scripted.Model{Next: func(req scripted.Request) step {
		var settings struct{ Seed int64 }
		check(json.Unmarshal(req.Body, &settings))
		asked = req
		found, ok := e.agents.Load(settings.Seed)
		if !ok {
			return step{Say: "ok"} // the probe
		}
		a := found.(*agent)
		next := <-a.steps
		time.Sleep(time.Duration(40+len(next.Think)+len(next.Say)) * a.pace)
		return next
	}}
	recorded := httptest.NewRecorder()
	model.ServeHTTP(recorded, r)
	var reply object
	check(json.Unmarshal(recorded.Body.Bytes(), &reply))
	if choices, ok := reply["choices"].([]any); ok {
		choice := choices[0].(object)
		var message trace.Message
		check(json.Unmarshal(must(json.Marshal(choice["message"])), &message))
		prompt, completion := render(asked.Messages), tokenize(body(message))
		texts := pieces.FindAllString(strings.ReplaceAll(body(message), "\x00", "¶"), -1)
		logprobs := make([]object, len(completion))
		for i, id := range completion {
			logprobs[i] = object{"logprob": -4 * math.Pow(float64(id*31%100+1)/100, 7), "token": texts[i]}
		}
		reply["prompt_token_ids"], choice["token_ids"], choice["logprobs"] = prompt, completion, object{"content": logprobs}
		reply["usage"] = object{"prompt_tokens": len(prompt), "completion_tokens": len(completion)}
	}
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(recorded.Code)
	check(json.NewEncoder(w).Encode(reply))
}

// render drops the reasoning from before the last user message, as many chat
// templates do. That is what splits a row.
func render(messages []trace.Message) (ids []int32) {
	for i, m := range messages {
		if m.Reasoning != "" && slices.ContainsFunc(messages[i:], func(m trace.Message) bool { return m.Role == trace.User }) {
			m.Reasoning = ""
		}
		ids = append(append(ids, tokenize(string(m.Role))...), tokenize(body(m))...)
	}
	return append(ids, tokenize(string(trace.Assistant))...)
}

func body(m trace.Message) string {
	text := m.Reasoning + m.Text()
	for _, call := range m.ToolCalls {
		text += call.Name + call.Arguments
	}
	return text + "\x00"
}

var (
	pieces    = regexp.MustCompile(`\s?\w{1,6}|\s+|\W`)
	tokenized sync.Map
)

func tokenize(text string) (ids []int32) {
	if known, ok := tokenized.Load(text); ok {
		return known.([]int32)
	}
	for _, piece := range pieces.FindAllString(text, -1) {
		ids = append(ids, int32(crc32.ChecksumIEEE([]byte(piece))%50000))
	}
	tokenized.Store(text, ids)
	return ids
}

type stage struct {
	store  *storage.Store
	server *interception.Server
	engine *engine
}

// agent is a harness whose tools answer from a table.
type agent struct {
	*stage
	session  *interception.Session
	steps    chan step
	branch   trace.Branch
	messages []trace.Message
	// pace scales the time that the model and tools take, so that a timeline has something to show.
	pace time.Duration
}

const systemPrompt = "You are a software engineer working in a repository. Use the shell to inspect and change it, and run the tests before you finish."

func (s *stage) open(h trace.Header, prompt string) *agent { return s.replay(h, prompt, nil) }

func (s *stage) replay(h trace.Header, prompt string, replay *interception.Replay) *agent {
	h.Run, h.Harness = cmp.Or(h.Run, "edge-cases"), cmp.Or(h.Harness, "bash")
	h.TaskID = cmp.Or(h.TaskID, h.ID)
	h.Task = must(json.Marshal(object{"id": h.TaskID, "prompt": prompt}))
	seed := s.engine.seeds.Add(1)
	a := &agent{stage: s, steps: make(chan step, 8)}
	if h.Run == "training" {
		a.pace = 200 * time.Microsecond
	}
	a.session = must(s.server.Open(context.Background(), interception.Options{Header: h, Replay: replay, Sampling: interception.Sampling{"seed": seed}}))
	s.engine.agents.Store(seed, a)
	return a.restart("", prompt) // a reply that was declared main would never be abandoned
}

// restart returns an agent for a new conversation of the same rollout.
func (a *agent) restart(branch trace.Branch, prompt string) *agent {
	fresh := *a
	fresh.branch, fresh.messages = branch, []trace.Message{{Role: trace.System, Content: trace.Text(systemPrompt)}}
	return fresh.user(trace.Text(prompt))
}

func (a *agent) user(content trace.Content) *agent {
	a.messages = append(a.messages, trace.Message{Role: trace.User, Content: content})
	return a
}

// turn makes one request, which the model answers with the steps: more than one
// if an interceptor has it sampled again. Then it runs the reply's calls.
func (a *agent) turn(steps ...step) *agent {
	for _, next := range steps {
		a.steps <- next
	}
	tools := json.RawMessage(`[{"type":"function","function":{"name":"bash","parameters":{"type":"object","properties":{"command":{"type":"string"}}}}}]`)
	request := httptest.NewRequest(http.MethodPost, a.session.Path()+"/v1/chat/completions",
		bytes.NewReader(must(json.Marshal(object{"model": "scripted", "messages": a.messages, "tools": tools}))))
	request.Header.Set("Authorization", "Bearer "+a.session.Key())
	request.Header.Set("X-Interpose-Branch", string(a.branch))
	response := httptest.NewRecorder()
	a.server.ServeHTTP(response, request)
	var reply struct {
		Choices []struct{ Message trace.Message }
	}
	check(json.Unmarshal(must(io.ReadAll(response.Body)), &reply))
	for _, choice := range reply.Choices {
		a.messages = append(a.messages, choice.Message)
		for _, call := range choice.Message.ToolCalls {
			command := (&interception.Call{Name: call.Name, RawArguments: call.Arguments}).Command()
			output := cmp.Or(outputs[command], command, "Done.")
			time.Sleep(time.Duration(20+len(output)/4) * a.pace)
			a.messages = append(a.messages, trace.Message{Role: trace.Tool, ToolCallID: call.ID, Content: trace.Text(output)})
		}
	}
	return a
}

func (a *agent) seal(score float64) {
	must(a.session.Seal(context.Background(), trace.Ending{Status: trace.Completed}))
	check(a.store.AddScores(a.session.ID(), trace.Score{Name: "check", Value: score, Weight: 1}))
}
