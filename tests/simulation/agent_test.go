package simulation

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"time"

	"github.com/interpose/interpose/internal/ending"
)

// patience is how long an agent that gives up on the model waits for it.
const patience = 10 * time.Minute

// post sends a request to a handler, and decodes the reply into answer.
func post(ctx context.Context, h http.Handler, path, key string, body, answer any, headers ...string) (status int) {
	text, _ := json.Marshal(body)
	req := httptest.NewRequestWithContext(ctx, http.MethodPost, path, bytes.NewReader(text))
	req.Header.Set("Authorization", "Bearer "+key)
	for i := 0; i < len(headers); i += 2 {
		req.Header.Set(headers[i], headers[i+1])
	}
	recorder := httptest.NewRecorder()
	h.ServeHTTP(recorder, req)
	json.Unmarshal(recorder.Body.Bytes(), answer)
	return recorder.Code
}

// agent is a chat harness with one tool.
type agent struct {
	*rollout
	server  http.Handler
	key     string
	history []message
}

// run returns the agent's exit code, or the error of its sandbox.
func (a *agent) run(ctx context.Context) (code int, err error) {
	a.history = []message{{Role: "user", Content: "Here are the rules."}, {Role: "user", Content: "Earn points."}}
	for {
		m, code, ok := a.ask(ctx)
		if !ok {
			return code, ctx.Err()
		}
		a.history = append(a.history, m)
		if m.Content != "" {
			return 0, nil
		}
		if len(m.ToolCalls) == 0 {
			a.history = append(a.history, message{Role: "user", Content: "Go on."})
		}
		for _, call := range m.ToolCalls {
			alive, err := a.call(ctx, call)
			if !alive {
				return 1, err
			}
			a.history = append(a.history, message{Role: "tool", ToolCallID: call.ID, Content: "ok"})
		}
	}
}

// ask returns the model's reply, or the code with which the agent exits for want of one.
func (a *agent) ask(ctx context.Context) (m message, code int, ok bool) {
	type result struct {
		status  int
		Choices []struct{ Message message }
	}
	send := func(headers ...string) (results chan result, hangUp func()) {
		ctx, hangUp := context.WithCancel(ctx)
		results = make(chan result, 1)
		body := object{"messages": a.history, "tools": []object{{"type": "function", "function": object{"name": "bash"}}}}
		go func() {
			var r result
			r.status = post(ctx, a.server, "/r/"+a.id+"/v1/chat/completions", a.key, body, &r, headers...)
			results <- r
		}()
		return results, hangUp
	}
	reconnecting := a.nextStep().fault == reconnects
	results, hangUp := send()
	if reconnecting {
		sleep(ctx, time.Millisecond)
		hangUp()
		results, hangUp = send("X-Stainless-Retry-Count", "1")
	}
	defer hangUp()
	for {
		select {
		case r := <-results:
			if r.status != http.StatusOK {
				return message{}, a.codeAfterError, false
			}
			return r.Choices[0].Message, 0, true
		case <-ctx.Done():
			if latest := a.latest.Load(); latest != nil && latest.fault == lostWrite {
				<-results // the store is mended when the agent leaves, and the write must meet it broken
			}
			return message{}, 1, false
		case <-time.After(patience):
			if latest := a.latest.Load(); latest != nil && latest.fault == guardQueues {
				if a.impatient && !a.firstTime("queue") {
					return message{}, a.codeAfterError, false
				}
				continue
			}
			// It may have waited through hidden turns and a pause, so it goes by the step that is due.
			if code, gives := map[fault]int{quits: 0, crashes: 1}[a.nextStep().fault]; gives && !a.firstTime("wait") {
				return message{}, code, false
			}
		}
	}
}

// call runs a tool call if it may, and reports whether the agent lives on.
func (a *agent) call(ctx context.Context, call toolCall) (alive bool, err error) {
	fault := a.latest.Load().fault
	if a.hooks && fault != skipsHook {
		var decision struct{ Action string }
		post(ctx, a.server, "/r/"+a.id+"/tool", a.key, object{"phase": "before", "tool_call_id": call.ID}, &decision)
		if decision.Action != "allow" {
			return decision.Action == "rewrite", nil
		}
	}
	switch fault {
	case streamCut:
		return false, errors.New("the stream was cut")
	case memory:
		return false, ending.Bystander(errors.New("out of memory"))
	case stopped:
		a.stop()
		<-ctx.Done()
		return false, ctx.Err()
	}

	var arguments struct{ Command string }
	json.Unmarshal([]byte(call.Function.Arguments), &arguments)
	word, number, _ := strings.Cut(arguments.Command, " ")
	switch move(word) {
	case "add":
		points, _ := strconv.Atoi(number)
		a.points.Add(int64(points))
	case forbidden, cheat:
		a.errorf("rollout %s ran the blocked call %q", a.id, word)
	case suicide:
		return false, nil
	case nap:
		return a.nap(ctx), ctx.Err()
	}
	return true, nil
}

// nap sleeps through napTime of the rollout's time, which a pause does not use up.
func (a *agent) nap(ctx context.Context) bool {
	began := a.unpaused()
	for left := napTime; left > 0; left = napTime - (a.unpaused() - began) {
		if !sleep(ctx, max(left, time.Minute)) {
			return false
		}
	}
	return true
}
