package rollout_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/interpose/interpose/harnesses"
	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/internal/scripted"
	"github.com/interpose/interpose/internal/tasks"
	"github.com/interpose/interpose/rollout"
	"github.com/interpose/interpose/trace"
)

func harness(t *testing.T, name string, opts harnesses.Options) harnesses.Harness {
	t.Helper()
	h, err := harnesses.New(t.Context(), name, opts)
	must(t, err)
	return h
}

// chatRig runs the chat harness against a model that always gives this reply.
func chatRig(t *testing.T, reply scripted.Step, interceptors ...interception.Interceptor) *rig {
	t.Helper()
	r := newRig(t, rollout.Config{Harness: harness(t, "chat", harnesses.Options{})}, interceptors...)
	r.model.Next = func(scripted.Request) scripted.Step { return reply }
	return r
}

func said(messages []trace.Message) string {
	var lines []string
	for _, m := range messages {
		lines = append(lines, fmt.Sprintf("%s: %s", m.Role, m.Text()))
	}
	return strings.Join(lines, " | ")
}

var fewShot = []fields{
	{"role": "system", "content": "Add."}, {"role": "user", "content": "1+3"}, {"role": "assistant", "content": "4"}, {"role": "user", "content": "2+2"},
}

func TestChatSendsTheTaskAndNothingElse(t *testing.T) {
	r := chatRig(t, scripted.Step{Say: "A dot."})
	const gif = "R0lGODlhAQABAAAAACw="
	expect(t, r.run(fields{"prompt": "<image>What is it?", "images": []fields{{"bytes": gif}}}), "completed null")
	sent := r.model.Requests()[0]
	if said(sent.Messages) != "user: What is it?" || sent.Messages[0].Content[0].ImageURL != "data:image/gif;base64,"+gif || sent.Tools != nil {
		t.Errorf("the model got %s", sent.Body)
	}
}

func TestHistoryIsContextAndNeverTrains(t *testing.T) {
	for _, name := range []string{"chat", "bash"} {
		t.Run(name, func(t *testing.T) {
			r := chatRig(t, scripted.Step{Say: "4"}) // the same words as the example's
			job := r.job(fields{"prompt": fewShot, "user_turns": []string{"Sure?"}})
			job.Harness = harness(t, name, harnesses.Options{})
			summary, err := r.Run(t.Context(), job)
			must(t, err)
			const want = "system: Add. | user: 1+3 | assistant: 4 | user: 2+2 | assistant: 4 | user: Sure?"
			if got := said(r.model.Requests()[1].Messages); got != want || summary.Turns != 2 {
				t.Errorf("after %d turns the model got %s", summary.Turns, got)
			}
			recorded, err := r.store.Trace(summary.ID)
			must(t, err)
			for i, node := range recorded.Nodes {
				if node.Sampled != (i == 4 || i == 6) || node.Branch != trace.Main {
					t.Errorf("node %d is %+v", i, node)
				}
			}
		})
	}
}

func TestCallsInTheHistoryNeitherRunNorTrain(t *testing.T) {
	prompt := []fields{
		{"role": "user", "content": "Look."},
		{"type": "function_call", "call_id": "1", "name": "bash", "arguments": `{"command": "touch ran"}`},
		{"type": "function_call_output", "call_id": "1", "output": "4"},
		{"role": "user", "content": "So?"},
	}
	guard := interception.Interceptor{Name: "guard", OnToolCall: func(context.Context, *interception.Call) ([]interception.Action, error) {
		return []interception.Action{interception.Terminate{Reward: -1}}, nil
	}}
	for _, name := range []string{"chat", "bash"} {
		t.Run(name, func(t *testing.T) {
			r := chatRig(t, scripted.Step{Say: "Four."}, guard)
			job := r.job(fields{"system": "Add.", "prompt": prompt, "check": "test ! -e ran"})
			job.Harness = harness(t, name, harnesses.Options{})
			summary, err := r.Run(t.Context(), job)
			must(t, err)
			expect(t, summary, "completed 1")
			sent := r.model.Requests()[0].Messages
			if got := said(sent); got != "system: Add. | user: Look. | assistant:  | tool: 4 | user: So?" || len(sent[2].ToolCalls) != 1 {
				t.Errorf("the model got %v", sent)
			}
			recorded, err := r.store.Trace(summary.ID)
			must(t, err)
			for i, node := range recorded.Nodes {
				if node.Sampled != (i == 5) {
					t.Errorf("node %d is %+v", i, node)
				}
			}
		})
	}
}

// ownHarness is one that was written before tasks had a history.
type ownHarness struct{ harnesses.Harness }

func (ownHarness) Info() harnesses.Info { return harnesses.Info{Name: "own"} }

func TestAHarnessThatWouldDropTheHistoryIsRefused(t *testing.T) {
	r := chatRig(t, scripted.Step{Say: "4"})
	job := r.job(fields{"prompt": fewShot})
	for want, h := range map[string]harnesses.Harness{
		"the own harness cannot start from a prompt with history": ownHarness{},
		"only as $INTERPOSE_MESSAGES":                             harness(t, "command", harnesses.Options{Command: "cat"}),
	} {
		job.Harness = h
		err := r.Validate(job)
		if _, skippable := errors.AsType[*tasks.Unsupported](err); !skippable || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
	job.Harness = harness(t, "command", harnesses.Options{Command: `cat "$INTERPOSE_MESSAGES"; exit 1`})
	summary, err := r.Run(t.Context(), job)
	if err != nil || !strings.Contains(summary.Reason, `{"role":"assistant","content":"4"},{"role":"user","content":"2+2"}]`) {
		t.Errorf("the command printed %s, %v", summary.Reason, err)
	}
}

func TestChatEndsAsAnyAgentDoes(t *testing.T) {
	for want, reply := range map[string]scripted.Step{
		"completed 1":       {Calls: []scripted.Call{{Name: "imagined", Arguments: "{}"}}},
		"truncated 1":       {Say: "It is", FinishReason: "length"},
		"failed/model null": {Status: 500},
	} {
		t.Run(want, func(t *testing.T) {
			task := fields{"prompt": "Go.", "user_turns": []string{"Go on."}, "setup": "touch made", "check": "test -e made"}
			expect(t, chatRig(t, reply).run(task), want)
		})
	}
}

func TestChatIsIntercepted(t *testing.T) {
	guard := interception.Interceptor{Name: "guard", OnResponse: func(context.Context, *interception.Response) ([]interception.Action, error) {
		return []interception.Action{interception.Terminate{Reason: "no", Reward: -1}}, nil
	}}
	r := chatRig(t, scripted.Step{Say: "4"}, guard)
	expect(t, r.run(fields{"prompt": "2+2", "user_turns": []string{"Sure?"}}), "terminated -1")
	if calls := len(r.model.Requests()); calls != 1 {
		t.Errorf("the model was called %d times", calls)
	}
}

func TestChatIsInterruptedInAModelCall(t *testing.T) {
	r := chatRig(t, scripted.Step{})
	ctx, cancel := context.WithCancel(t.Context())
	sealed := make(chan struct{})
	defer close(sealed)
	r.model.Next = func(scripted.Request) scripted.Step {
		cancel()
		<-sealed
		return scripted.Step{}
	}
	summary, err := r.Run(ctx, r.job(fields{"prompt": "2+2"}))
	must(t, err)
	expect(t, summary, "interrupted null")
}
