package control

import (
	"context"
	"encoding/json"
	"strings"
	"testing"

	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/internal/approval"
)

func TestCallWaitsForAnAnswerThroughTheAPI(t *testing.T) {
	start(t).expect(403, "--approvals api", "GET /api/approvals", "")
	f := start(t, func(cfg *Config, proxy *interception.Config) {
		cfg.Approvals = new(approval.Queue)
		proxy.Approve = cfg.Approvals.Ask
		proxy.Interceptors = []interception.Interceptor{{Name: "guard", OnToolCall: func(context.Context, *interception.Call) ([]interception.Action, error) {
			return []interception.Action{interception.Ask{Question: "Sure?"}}, nil
		}}}
	})
	for answer, want := range map[string]string{`{"allow":true}`: `"allow"`, `{"allow":false,"reason":"not today"}`: "not today"} {
		r := f.open(`{"task":{"id":"t1"}}`)
		reply := make(chan []byte)
		go func() {
			_, text := f.send(r.key, "POST /r/"+r.id+"/tool", `{"phase":"before","tool_call_id":"c","name":"bash","arguments":{"command":"rm x"}}`)
			reply <- text
		}()
		var waiting []approval.Waiting
		await(func() bool {
			_, text := f.send(adminKey, "GET /api/approvals", "")
			must(t, json.Unmarshal(text, &waiting))
			return len(waiting) > 0
		})
		if w := waiting[0]; w.RolloutID != r.id || w.TaskID != "t1" || w.Command != "rm x" || w.Question != "Sure?" {
			t.Errorf("listed %+v", w)
		}
		if status := f.ask(f.open("")); status != 200 {
			t.Errorf("another rollout got %d", status)
		}

		route := "POST /api/approvals/" + waiting[0].ID
		if status, _ := f.send(r.key, route, `{"allow":true}`); status != 401 {
			t.Errorf("the agent's own key got %d", status)
		}
		f.expect(400, "allow: is required", route, `{"reason":"fine"}`)
		f.call(route, answer)
		if got := string(<-reply); !strings.Contains(got, want) {
			t.Errorf("after %s the agent got %s", answer, got)
		}
		f.expect(404, "no question", route, `{"allow":true}`)
		f.expect(200, "[]", "GET /api/approvals", "")
	}
}
