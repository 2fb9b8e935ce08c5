//go:build installed

package agents

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/interpose/interpose/internal/scripted"
	"github.com/interpose/interpose/trace"
)

// gist is what a chat model reads of a conversation.
func gist(messages []trace.Message) string {
	var b strings.Builder
	for i, m := range messages {
		if m.Role == trace.System && slices.ContainsFunc(messages[:i], func(m trace.Message) bool { return m.Role != trace.System }) {
			m.Role = trace.User
		}
		content, _ := m.Content.MarshalJSON()
		fmt.Fprintf(&b, "%s %s %s %q", m.Role, cmp.Or(m.NativeID, m.ToolCallID), content, m.Reasoning)
		for _, c := range m.ToolCalls {
			fmt.Fprintln(&b, cmp.Or(c.NativeID, c.ID), c.Name, c.Arguments)
		}
	}
	return b.String()
}

// wantExact checks that the path to each sampled node is a request that the model got.
func (p *play) wantExact() {
	p.Helper()
	sent := map[string]bool{}
	for _, r := range p.requests {
		sent[gist(r.Messages)] = true
	}
	changes := map[[2]int][]trace.Message{}
	for _, call := range p.trace.ModelCalls {
		for _, change := range call.PromptChanges {
			if change.Messages != nil {
				var messages []trace.Message
				list, _ := json.Marshal(change.Messages)
				p.must(json.Unmarshal(list, &messages))
				changes[[2]int{change.At, change.Count}] = messages
			}
		}
		if call.Node == nil {
			continue
		}
		n := p.trace.Nodes[*call.Node]
		var path []trace.Message
		for _, above := range p.trace.Path(*n.Parent) {
			path = append(path, above.Message)
		}
		for _, change := range slices.Backward(call.PromptChanges) {
			path = slices.Replace(path, change.At, change.At+change.Count, changes[[2]int{change.At, change.Count}]...)
		}
		if !sent[gist(path)] {
			p.Errorf("the model was never sent the path to node %d", n.ID)
		}
	}
}

func (p *play) wantEnding(status trace.Status, cause trace.Cause) {
	p.Helper()
	if p.trace.Status != status || p.trace.Cause != cause {
		p.Fatalf("ended %s %s, want %s %s", p.trace.Status, p.trace.Cause, status, cause)
	}
}

// wantOneBranch checks that the rollout completed as one chain, and that each
// request extends the one before, byte for byte and with the same tools.
func (p *play) wantOneBranch() {
	p.Helper()
	p.wantOneChain()
	type wire struct{ Messages, Tools json.RawMessage }
	var before wire
	for i, r := range p.requests {
		var now wire
		p.must(json.Unmarshal(r.Body, &now))
		if i > 0 && !bytes.HasPrefix(now.Messages, append(bytes.TrimSuffix(before.Messages, []byte("]")), ',')) {
			p.Fatalf("request %d does not extend the one before", i)
		}
		if i > 0 && !bytes.Equal(now.Tools, before.Tools) {
			p.Fatalf("request %d has other tools than the one before", i)
		}
		before = now
	}
}

// wantOneChain checks that the rollout completed, and that each node follows the one before it.
func (p *play) wantOneChain() {
	p.Helper()
	p.wantEnding(trace.Completed, "")
	for i, n := range p.trace.Nodes {
		if n.Branch != trace.Main || *cmp.Or(n.Parent, new(-1)) != i-1 {
			p.Fatalf("node %d is off the one branch", n.ID)
		}
	}
}

// wantMarks checks that exactly these commands ran.
func (p *play) wantMarks(want ...string) {
	p.Helper()
	entries, err := os.ReadDir(p.marks)
	p.must(err)
	var got []string
	for _, entry := range entries {
		got = append(got, entry.Name())
	}
	if slices.Sort(want); !slices.Equal(got, want) {
		p.Errorf("marks %q, want %q", got, want)
	}
}

// wantOutcomes checks the ledger, which also shows that the model made the calls.
func (p *play) wantOutcomes(want ...trace.Outcome) {
	p.Helper()
	var got []trace.Outcome
	for _, c := range p.trace.ToolCalls {
		got = append(got, c.Outcome)
	}
	if !slices.Equal(got, want) {
		p.Fatalf("outcomes %q, want %q", got, want)
	}
}

// wantDecision checks that an interceptor's receipt accounts for what happened.
func (p *play) wantDecision(event, decision string) {
	p.Helper()
	if !slices.ContainsFunc(p.trace.Receipts, func(r trace.Receipt) bool { return r.Event == event && r.Decision == decision }) {
		p.Errorf("no receipt says %s at %s: %+v", decision, event, p.trace.Receipts)
	}
}

// wantNeverSent checks that the model was not shown a text.
func (p *play) wantNeverSent(text string) {
	p.Helper()
	for i, r := range p.requests {
		if bytes.Contains(r.Body, []byte(text)) {
			p.Errorf("request %d has %q", i, text)
		}
	}
}

func (p *play) last() scripted.Request { return p.requests[len(p.requests)-1] }

// results returns the tool results of a request, in order.
func results(r scripted.Request) (texts []string) {
	for _, m := range r.Messages {
		if m.Role == trace.Tool {
			texts = append(texts, m.Text())
		}
	}
	return texts
}

// wantResults checks what the model last saw of each call: exactly the synthetic
// text where that is given, and otherwise something that contains the text.
func (p *play) wantResults(want ...string) {
	p.Helper()
	got := results(p.last())
	if !slices.EqualFunc(got, want, func(got, want string) bool { return got == want || want != synthetic && strings.Contains(got, want) }) {
		p.Errorf("results %q, want %q", got, want)
	}
}

// sampled counts the model's replies on each kind of branch.
func (p *play) sampled() map[trace.Branch]int {
	counts := map[trace.Branch]int{}
	for _, n := range p.trace.Nodes {
		if n.Sampled {
			counts[n.Branch]++
		}
	}
	return counts
}
