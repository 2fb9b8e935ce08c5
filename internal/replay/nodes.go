package replay

import (
	"encoding/json"

	"github.com/interpose/interpose/internal/conversation"
	"github.com/interpose/interpose/internal/upstream"
	"github.com/interpose/interpose/trace"
)

// entry returns this rollout's entry for a recorded node.
func (p *Player) entry(id int) *conversation.Entry {
	n := p.record.Nodes[p.record.firstPlace(id)]
	if p.entries[n.ID] == nil {
		p.entries[n.ID] = conversation.NewEntry(&n.Message, n.Origin, n.Original)
	}
	return p.entries[n.ID]
}

// node returns this rollout's node for a recorded one, and makes the path to it if
// need be. None of it was sampled here, so none of it trains, but in a successor.
func (p *Player) node(id *int) *conversation.Node {
	if id == nil {
		return p.conv.Origin()
	}
	if p.nodes[*id] != nil {
		return p.nodes[*id]
	}
	was := p.record.Nodes[*id]
	parent := p.node(was.Parent)
	e := p.entry(*id)
	if call := p.conv.Call(was.Message.ToolCallID); call != nil {
		e.Call = call
	}
	n := parent.Child(e)
	if n == nil {
		tokens, prefix := p.restoreTokens(parent, was)
		record := trace.Node{Branch: was.Branch, Agent: was.Agent, Hidden: was.Hidden, Served: was.Served, Tokens: tokens}
		if p.cfg.Committed != nil {
			record = asInherited(record, was)
		}
		n = p.conv.Add(parent, e, record)
		n.Prefix = prefix
	}
	p.nodes[*id] = n
	if tookATurn(was) {
		p.enterTurn(n, was)
		p.inherit(*id, n.Ref())
	}
	return n
}

// afterAnswers returns the node that ends the results of a reply, none of whose calls is to run.
// An answer that the record ended too soon to have as a node becomes one here.
func (p *Player) afterAnswers(id int) *conversation.Node {
	last := p.node(p.record.afterResults(id))
	for _, tc := range p.record.Nodes[id].Message.ToolCalls {
		_, recorded := p.record.results[tc.ID]
		if answer := p.conv.Call(tc.ID).Answer; answer != nil && !recorded {
			last = p.conv.Add(last, answer, trace.Node{})
		}
	}
	return last
}

// tookATurn reports whether a node is a sample in its first place, or a text that replaced one.
func tookATurn(n trace.Node) bool {
	if n.Message.Role != trace.Assistant || n.CopyOf != nil || fromHarness(n) {
		return false
	}
	return n.Origin == trace.FromModel || len(n.Message.ToolCalls) == 0
}

// enterTurn counts a recorded turn, and puts its calls in the ledger with the answers that they had.
func (p *Player) enterTurn(n *conversation.Node, was trace.Node) {
	usage := p.record.modelCalls[was.ID].Usage
	p.turns++
	p.tokens += usage.PromptTokens + usage.CompletionTokens
	for _, tc := range was.Message.ToolCalls {
		call := p.conv.AddCall(tc)
		call.Node, call.Decided = n, true
		// The call's outcome would not show an answer after a breach.
		result, ok := p.record.results[tc.ID]
		served := ok && p.record.calls[tc.ID].Served
		if served || ok && !fromHarness(p.record.Nodes[result]) {
			call.AdoptAnswer(p.entry(result))
		}
		if served {
			call.Served, call.Outcome, call.Changed = true, trace.Executed, p.record.calls[tc.ID].ExecutedArguments
		}
		p.conv.Record(call)
	}
	for _, tc := range p.record.inText[was.ID] {
		call := p.conv.AddCallInText(tc)
		call.Node, call.Decided = n, true
		if p.record.calls[tc.ID].Outcome == trace.Answered {
			call.Outcome = trace.Answered
		}
		p.conv.Record(call)
	}
}

// baseAt returns the nearest node, from at upward, that the harness knows of.
func (p *Player) baseAt(at *conversation.Node) *conversation.Node {
	for at.Entry != nil && !p.harnessKnows(at.Entry) {
		at = at.Parent
	}
	return at
}

func (p *Player) harnessKnows(e *conversation.Entry) bool {
	if e.Call != nil {
		return e.Call.Turn != nil
	}
	return e.Origin == trace.FromHarness || e.Original != nil || p.delivered[e]
}

// restoreTokens returns the ids of a recorded turn, where the fork is to splice
// onto them. Rendering its text again could give the model other ids than it had.
func (p *Player) restoreTokens(parent *conversation.Node, was trace.Node) (*trace.Tokens, *upstream.Prefix) {
	if was.Tokens == nil || p.cfg.Splicer == nil || p.lostTokens {
		return nil, nil
	}
	var prompt []string
	for _, above := range parent.Since(p.conv.Origin()) {
		prompt = append(prompt, above.Entry.Wire)
	}
	tokens := *was.Tokens
	tokens.Experts, tokens.KeptSets = nil, nil
	call := p.record.modelCalls[was.ID]
	if call.Node == nil {
		call.Sampling = json.RawMessage("{}") // the rollout that sampled it is gone, and later turns build on its ids
	}
	prefix := p.cfg.Splicer.Restore(parent.NearestPrefix(), &tokens, call, prompt)
	if prefix == nil {
		p.lostTokens = true
		return nil, nil
	}
	return &tokens, prefix
}
