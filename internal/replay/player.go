// Package replay answers a harness from a recorded rollout. It is the second
// source of replies, beside package upstream.
//
// The harness really runs the recorded calls, but for those that did not run then, and see files.go.
// The model view of those turns is the record's, whatever the tools return now.
package replay

import (
	"cmp"
	"encoding/json"
	"fmt"
	"slices"

	"github.com/interpose/interpose/internal/agent"
	"github.com/interpose/interpose/internal/conversation"
	"github.com/interpose/interpose/internal/dialect"
	"github.com/interpose/interpose/internal/ending"
	"github.com/interpose/interpose/internal/files"
	"github.com/interpose/interpose/internal/upstream"
	"github.com/interpose/interpose/trace"
)

// Config describes one replay. Trace, Turns and Live are those of interception.Replay.
type Config struct {
	Trace *trace.Trace
	Turns int
	Live  bool
	// ID is that of the new rollout.
	ID string
	// Read returns a rollout that the record was forked from.
	Read func(id string) (*trace.Trace, error)
	// Committed is set for a successor, and has that Trace.
	Committed *Committed
	// Files is set if the fork is given the recorded files. Profile is that of its agent.
	Files   *files.Plan
	Profile *agent.Profile
	// Splicer is set if the fork is to go on from the recorded token ids.
	Splicer *upstream.Client
	// Decide puts a call that the record has no decision for to the interceptors.
	// It returns an ending if they gave one.
	Decide func(*conversation.Call) *ending.Report
	// Inherit is given each receipt that the new rollout takes over.
	Inherit func(trace.Receipt)
}

// Player is one rollout's progress through a record. It is not safe for concurrent use.
type Player struct {
	cfg    Config
	record *record
	conv   *conversation.Conversation
	names  agent.Renaming
	// last is the last reply to be replayed, or none.
	last     int
	heritage heritage

	// These are by recorded node: what has been made of it here.
	entries map[int]*conversation.Entry
	nodes   map[int]*conversation.Node
	taken   map[int]bool
	// source is the recorded reply behind each replayed turn, and delivered holds their entries.
	source    map[*conversation.Turn]int
	delivered map[*conversation.Entry]bool
	// tools holds the recorded tools for each kind of request, since their
	// descriptions can name the date or the workspace.
	tools map[dialect.Digest]json.RawMessage

	turns, tokens int
	// parted is true once the model has been asked. What the record holds beyond the
	// replayed turns may then be the outcome of other replies than this rollout's.
	parted bool
	// asked is the prompt that a successor goes on from, once a request has reached it.
	asked *conversation.Node
	// lostTokens is true once a recorded turn's token ids could not be restored.
	lostTokens bool
}

// New returns a player that adds to conv. An error is only a warning: it says that
// a rollout which the record was forked from could not be read.
func New(cfg Config, conv *conversation.Conversation) (*Player, error) {
	if cfg.Committed != nil {
		cfg.Trace, cfg.Inherit = cfg.Committed.asRecord(), func(trace.Receipt) {} // it has the receipts themselves
	}
	inherited, err := readLineage(cfg.Read, cfg.Trace)
	p := &Player{
		cfg: cfg, record: newRecord(cfg.Trace, inherited), conv: conv, last: none,
		entries:   map[int]*conversation.Entry{},
		nodes:     map[int]*conversation.Node{},
		taken:     map[int]bool{},
		source:    map[*conversation.Turn]int{},
		delivered: map[*conversation.Entry]bool{},
		tools:     map[dialect.Digest]json.RawMessage{},
	}
	if cfg.Turns > 0 {
		p.last = p.record.replies[cfg.Turns-1]
	}
	p.heritage = p.record.heritage(p.last, cfg.Live)
	p.inherit(none, nil)
	// Without a sandbox, the paths of a rollout's folders hold its ID.
	for _, ancestor := range inherited.ancestors {
		p.names.Add("-"+ancestor+"/", "-"+cfg.ID+"/")
	}
	return p, err
}

// Answer is what the record makes of a request. At most one of Turn, Err and Ending
// is set. If none is, the request is for the model.
type Answer struct {
	// Turn is to be delivered, with its released calls, and Reply says how it ended.
	Turn  *conversation.Turn
	Reply *dialect.Reply
	Files FilesDue

	Err    *dialect.Error
	Ending *ending.Report
}

// Answer answers a request from the record, or ends the rollout where the record
// does. If the request is the first live one of its conversation, it gets the
// recorded prompt.
func (p *Player) Answer(req *conversation.Placement) Answer {
	previous, onRecord := p.lastReply(req)
	for onRecord {
		id := p.bestAnswer(req, previous)
		if p.mustCompactFirst(req, id) {
			return Answer{Err: &dialect.Error{Kind: dialect.Overflow, Message: "the recorded rollout compacted its history here"}}
		}
		if id == none {
			break
		}
		p.adoptPrompts(req, id)
		if _, dropped := req.View().OnlyDropped(); dropped {
			return Answer{} // a dropped prompt took no turn, and takes none now
		}
		p.taken[id] = true
		if p.isAsked(id) {
			p.asked = p.node(p.record.Nodes[id].Parent)
			req.Pin(p.asked)
			break
		}
		if id > p.last || p.record.turnOf(id) == 0 {
			req.Pin(p.node(p.record.promptOf(id)))
			break
		}
		answer := p.play(req, id)
		if answer != (Answer{}) {
			return answer
		}
		// None of its calls is to run, so the harness need not hear of this turn.
		previous = id
		if !p.record.followed(id) {
			req.Pin(p.afterAnswers(id))
			break
		}
	}
	return p.pastTheRecord(req)
}

func (p *Player) pastTheRecord(req *conversation.Placement) Answer {
	aside := req.Label.Declared == trace.Side
	switch {
	case p.cfg.Live:
		p.parted = p.parted || !aside
		return Answer{}
	case aside:
		return Answer{Err: &dialect.Error{Kind: dialect.Invalid, Message: "the record has no reply to this side call"}}
	}
	req.View().Commit(req.Label.Branch())
	end := ending.LimitReached.Because("the record ends here")
	if p.record.Status == trace.Terminated && p.cfg.Turns == len(p.record.replies) {
		end = ending.Stated(p.record.Ending)
	}
	return Answer{Ending: cmp.Or(p.Strayed(), end)}
}

// Strayed returns the ending for a harness that stops before it has been given
// every main turn that was to be replayed, or else nil.
func (p *Player) Strayed() *ending.Report {
	for i, id := range p.record.replies[:p.cfg.Turns] {
		if !p.taken[id] && p.record.Nodes[id].Branch == trace.Main {
			return ending.AgentDied.Because(fmt.Sprintf(
				"the harness left the record: it never asked for turn %d of rollout %s", i+1, p.record.ID))
		}
	}
	return nil
}

// Spent returns the turns and tokens that have been taken from the record.
func (p *Player) Spent() (turns, tokens int) { return p.turns, p.tokens }

// Tools returns the tools to offer in place of the request's, or nil.
func (p *Player) Tools(req *conversation.Placement) json.RawMessage {
	if !req.ToChat {
		return nil
	}
	return p.tools[req.Fingerprint]
}

// Relocate returns a call's arguments as they are to run in this rollout.
func (p *Player) Relocate(arguments string) string { return p.names.Apply(arguments) }

// holds reports whether the prompt of this recorded turn is still this rollout's.
func (p *Player) holds(id int) bool { return id <= p.last || !p.parted }

// lastReply returns the recorded reply that is the request's last turn, or none.
// onRecord is false once the conversation has gone live.
func (p *Player) lastReply(req *conversation.Placement) (id int, onRecord bool) {
	t := req.LastTurn()
	if t == nil {
		return none, true
	}
	id, onRecord = p.source[t]
	return id, onRecord
}

// waiting returns the recorded answers that may still be asked for.
func (p *Player) waiting() []int {
	return slices.DeleteFunc(slices.Clone(p.record.answers), func(id int) bool {
		return p.taken[id] || !p.holds(id) || p.record.Nodes[id].Branch == trace.Abandoned
	})
}

// bestAnswer returns the recorded answer to a request whose last reply is previous,
// or none. Conversations can run side by side, so of those that open one, it is the
// one whose prompt has most in common with the request.
func (p *Player) bestAnswer(req *conversation.Placement, previous int) int {
	best, most := none, -1
	for _, id := range p.waiting() {
		if !p.mayAnswer(id, req, previous) {
			continue
		}
		shared := 0
		if previous == none {
			shared = p.sharedMessages(id, req)
		}
		if shared > most {
			best, most = id, shared
		}
	}
	return best
}

func (p *Player) mayAnswer(id int, req *conversation.Placement, previous int) bool {
	recorded, declared := p.record.Nodes[id].Branch, req.Label.Declared
	switch {
	case req.Pinned() != nil && !p.samePrompt(id, req.Pinned()):
		return false // a repeated request can only take another sample of its prompt
	case declared == trace.Compaction:
		return recorded == trace.Compaction
	case p.record.previous[id] != previous:
		return false
	case declared == trace.Side:
		return recorded == trace.Side
	case recorded == trace.Side, recorded == trace.Compaction:
		// Only a new conversation without tools can be one of these without saying so.
		return previous == none && req.Tools == nil
	}
	return true
}

func (p *Player) samePrompt(id int, pinned *conversation.Node) bool {
	prompt := p.record.promptOf(id)
	return prompt != nil && p.nodes[*prompt] != nil && p.baseAt(p.nodes[*prompt]) == p.baseAt(pinned)
}

func (p *Player) sharedMessages(id int, req *conversation.Placement) int {
	shared := 0
	for _, above := range p.record.Path(id) {
		if req.Holds(dialect.Key(asSent(above))) {
			shared++
		}
	}
	return shared
}

// mustCompactFirst reports whether the recorded request overflowed here. That left
// no node, only the compaction that it caused. id is the request's best answer.
func (p *Player) mustCompactFirst(req *conversation.Placement, id int) bool {
	compaction := func(id int) bool { return id != none && p.record.Nodes[id].Branch == trace.Compaction }
	waiting := p.waiting()
	if len(waiting) == 0 || !compaction(waiting[0]) || compaction(id) {
		return false
	}
	return req.Label.Branch() != trace.Compaction && req.Label.Branch() != trace.Subagent
}

// adoptPrompts gives the new prompts of a request the fate that they had in the
// record, for when the harness carries them to another place; one that is not in
// the record is judged then. It also notes the tools of answer id.
func (p *Player) adoptPrompts(req *conversation.Placement, id int) {
	for _, mp := range req.Unseen() {
		if mp.Role == trace.Tool {
			continue
		}
		key := dialect.Key(mp.Entry.Message())
		if reason, ok := p.record.drops[key]; ok {
			p.conv.Drop(mp, reason)
			mp.Seen = true
		} else if recorded, ok := p.record.prompts[key]; ok {
			p.conv.Adopt(mp, p.entry(recorded))
		}
	}
	if call := p.record.modelCalls[id]; call.Node != nil {
		p.tools[req.Fingerprint] = call.Tools
	}
}

// play returns the answer that is reply id. It is empty if the environment answered the
// reply, or if it has calls and none of them is to run. The others are withheld, so a replay relies on no hook.
func (p *Player) play(req *conversation.Placement, id int) Answer {
	n := p.node(&id)
	if p.record.Nodes[id].Served {
		return Answer{}
	}
	var calls []*conversation.Call
	for _, tc := range n.Entry.Message().ToolCalls {
		call := p.conv.Call(tc.ID)
		calls = append(calls, call)
		if end := p.release(call); end != nil {
			return Answer{Ending: end}
		}
	}
	released := func(call *conversation.Call) bool { return call.Released }
	if len(calls) > 0 && !slices.ContainsFunc(calls, released) {
		return Answer{}
	}
	t := &conversation.Turn{Base: p.baseAt(n.Parent), Node: n, Calls: calls}
	for _, tc := range p.record.inText[id] { // the reply was delivered, so all of them had been allowed
		call := p.conv.Call(tc.ID)
		call.Changed = p.record.calls[tc.ID].ExecutedArguments
		call.Release()
		p.conv.Record(call)
		t.InText = append(t.InText, call)
	}
	p.source[t], p.delivered[n.Entry] = id, true
	req.Pin(t.Base)
	sampled := p.record.modelCalls[id]
	reply := &dialect.Reply{FinishReason: cmp.Or(sampled.FinishReason, "stop"), Usage: sampled.Usage}
	return Answer{Turn: t, Reply: reply, Files: p.standIn(id, slices.Concat(t.Calls, t.InText))}
}

// release lets a call run if it ran in the record. One that the record ended before
// is put to the interceptors, if the rollout is to go on.
func (p *Player) release(call *conversation.Call) *ending.Report {
	if call.Answer != nil {
		return nil
	}
	defer p.conv.Record(call)
	was := p.record.calls[call.ID]
	_, hadResult := p.record.results[call.ID]
	switch {
	case hadResult, was.Outcome == trace.Executed, p.cfg.Committed != nil && p.cfg.Committed.Decided[call.ID]:
		call.Changed = was.ExecutedArguments
	case !p.cfg.Live && was.Outcome == trace.NotRun:
		return nil
	default:
		call.Decided = false
		if end := p.cfg.Decide(call); end != nil {
			return end
		}
	}
	if call.Answer == nil {
		call.Release()
	}
	return nil
}
