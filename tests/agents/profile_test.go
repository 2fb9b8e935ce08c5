//go:build installed

package agents

import (
	"bytes"
	"context"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/interpose/interpose/harnesses"
	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/internal/scripted"
	"github.com/interpose/interpose/trace"
)

// printSecret does not hold the secret that it prints.
const printSecret, secret = "echo key: SECRET-$((6*7))", "SECRET-42"

// guarding answers the calls that mention "blocked", and masks the secret.
var guarding = interception.Interceptor{
	OnToolCall: answering.OnToolCall,
	OnToolResult: func(_ context.Context, r *interception.Result) (actions, error) {
		if !strings.Contains(r.Text(), secret) {
			return nil, nil
		}
		return actions{interception.Replace{Content: trace.Text(strings.ReplaceAll(r.Text(), secret, "[masked]"))}}, nil
	},
}

// usePi makes the command harness run Pi, speaking one of its APIs.
func (p *play) usePi(api string) {
	url := "$OPENAI_BASE_URL"
	if api == "anthropic-messages" {
		url = "$ANTHROPIC_BASE_URL"
	}
	p.options = harnesses.Options{
		Command: `mkdir -p ~/.pi/agent && cd ~/.pi/agent &&
			echo '{"compaction":{"keepRecentTokens":10}}' > settings.json &&
			printf '{"providers":{"ip":{"baseUrl":"%s","api":"%s","apiKey":"$OPENAI_API_KEY","models":[{"id":"policy","contextWindow":128000}]}}}' "` +
			url + `" ` + api + ` > models.json && cd - >/dev/null && exec pi --print --provider ip --model policy`,
		Env: []string{"PI_OFFLINE=1", "PI_TELEMETRY=0", "PATH=" + installed("node/env/bin") + ":" + installed("pi/node_modules/.bin") + ":/usr/bin:/bin"},
	}
}

// A trainer that starts an agent itself names no harness, so only its headers tell who it is.
func TestAnAgentThatATrainerStartsIsKnownByItsHeaders(t *testing.T) {
	each(t, products, bothModes, func(p *play) {
		p.nameless = true
		// Under hook, the refusal of an unknown tool would be a breach from any other client.
		steps := []step{shell(p.touch("blocked"), printSecret), call("no_such_tool", nil), shell(p.touch("ran"))}
		if p.agent == "claude" { // it drops this reply, and adds to the message before
			steps = append(steps, step{Think: "Hm."})
		}
		p.playInOrder(append(steps, step{Say: "Done."}))
		p.run(guarding)
		p.wantOneBranch()
		p.wantMarks("ran")
		p.wantResults(synthetic, "[masked]", "no_such_tool", "")
		p.wantOutcomes(trace.Answered, trace.Executed, trace.NotRun, trace.Executed)
		p.wantNeverSent(secret)
	})
}

// playInOrder gives the nth request the nth step, whatever it says.
func (p *play) playInOrder(steps []step) {
	var n atomic.Int32
	p.model.Next = func(scripted.Request) step { return steps[min(int(n.Add(1)), len(steps))-1] }
}

func TestPi(t *testing.T) {
	for _, api := range []string{"openai-completions", "openai-responses", "anthropic-messages"} {
		t.Run(api, func(t *testing.T) {
			each(t, []string{"command"}, defaultOnly, func(p *play) {
				p.usePi(api)
				// Pi would mend the raw newline, and run the command. The guard reads no such text.
				almostJSON := step{Calls: []scripted.Call{{Name: "bash", Arguments: `{"command": "` + p.touch("mended") + "\necho\"}"}}}
				p.run(guarding, shell(p.touch("blocked"), printSecret), almostJSON, shell(p.touch("ran")))
				p.wantOneBranch()
				p.wantMarks("ran")
				p.wantResults(synthetic, "[masked]", "command", "")
				p.wantNeverSent(secret)
			})
		})
	}
}

// Pi asks for a summary by pasting its own history, originals and all, into one message.
func TestARedactionHoldsInPisRequestForASummary(t *testing.T) {
	each(t, []string{"command"}, defaultOnly, func(p *play) {
		p.usePi("openai-completions")
		p.playInOrder([]step{shell(printSecret), shell("seq 100"), shell("seq 200"), {Status: 400, Say: overflow}, {Say: "So far, so good."}, {Say: "Done."}})
		p.run(guarding)
		p.wantEnding(trace.Completed, "")
		p.wantNeverSent(secret)
		if !bytes.Contains(p.requests[4].Body, []byte("key: [masked]")) || p.sampled()[trace.Compaction] != 1 {
			p.Errorf("the request for a summary lacks the masked result, or is not labelled: %v", p.sampled())
		}
	})
}
