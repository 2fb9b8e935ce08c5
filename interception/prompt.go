package interception

import (
	"cmp"
	"encoding/json"
	"fmt"

	"github.com/interpose/interpose/internal/agent"
	"github.com/interpose/interpose/internal/conversation"
	"github.com/interpose/interpose/internal/dialect"
	"github.com/interpose/interpose/internal/ending"
	"github.com/interpose/interpose/trace"
)

// progress is how far the answer to a request has come. It outlasts a failed model
// call, so that a retry goes on below the turns that are already committed.
type progress struct {
	// base is where the harness's history ends in the graph, and tip where the
	// next sample goes: below the notes and hidden turns so far.
	base, tip *conversation.Node
	// due holds the answers to the hidden turn at tip, until OnRequest has seen them.
	due []*conversation.Mapping
	// judged is true if OnRequest has run for that sample, and gave sampling.
	judged   bool
	sampling Sampling
	// hidden counts the turns kept from the harness, and continued the Continues in a row.
	hidden, continued int
	// servedTurns is true if the environment has answered any of those turns.
	servedTurns bool
}

// prompt is what the model is sent for one sample. It is in the graph, down to tip.
type prompt struct {
	progress
	view *conversation.View
	// tools, if not nil, is offered in place of the request's.
	tools json.RawMessage
	// inEnvironment is true if the environment takes part, and served holds its tools.
	inEnvironment bool
	served        []dialect.Function
}

// judgeResults takes each result that the request is the first to bring. After an
// ending the rest still enter the ledger, unjudged.
func (d *dialogue) judgeResults(placed *conversation.Placement, sender *agent.Profile) (end *ending.Report) {
	for _, r := range placed.Results {
		// A subagent that inherits its parent's history makes up results for the calls in flight.
		madeUp := r.Call.Turn != nil && r.Call.Turn.Agent() != placed.Label.Agent
		if !madeUp {
			refused := sender.Refused(r.Message.Text(), r.Message.IsError)
			end = cmp.Or(end, d.report(r.Call, refused))
		}
		if end == nil && d.ctx.Err() == nil && r.Mapping != nil {
			end = d.judgeResult(sender, r.Call, r.Mapping)
		}
	}
	for _, call := range placed.RanInText() {
		end = cmp.Or(end, d.report(call, false))
	}
	if call := placed.Unasked(); call != nil && end == nil {
		end = d.report(call, false)
	}
	return end
}

// judgeResult puts a new result to the interceptors, and keeps it in the ledger
// until it is a node.
func (d *dialogue) judgeResult(sender *agent.Profile, call *conversation.Call, mp *conversation.Mapping) (end *ending.Report) {
	if d.adoptResult(sender, call, mp) {
		end = d.files.adopted(call)
	} else {
		end = d.judge.result(d.ctx, call, mp)
	}
	d.conv.HoldResult(call, mp.Entry)
	return end
}

// judgePrompt checks the limits, judges the new messages and commits the prompt,
// which is recorded even if it is not sent.
func (d *dialogue) judgePrompt(placed *conversation.Placement, sender *agent.Profile, at progress) (prompt, *ending.Report) {
	var next prompt
	var decided promptVerdict
	end := cmp.Or(d.offerEnvironment(placed, sender, &next), d.limitReached(at))
	if end == nil && d.ctx.Err() == nil && !at.judged {
		decided, end = d.judge.prompt(d.ctx, d.question(placed, at, next.served))
		at.judged, at.sampling = true, decided.sampling
	}

	view, resumed := viewAt(placed, at)
	branch := placed.Label.Branch()
	at.tip, at.due = view.Commit(branch), nil
	if !resumed {
		at.base = at.tip
	}
	if at.tip != placed.Pinned() { // a recorded prompt has the notes that it had
		for _, note := range decided.notes {
			view.Append(note)
		}
		at.tip = view.Commit(branch)
	}
	d.judge.cite(onRequest, at.tip)

	next.progress, next.view = at, view
	if d.player != nil {
		next.tools = d.player.Tools(placed)
	}
	return next, end
}

// viewAt returns the request's model view, and whether that goes on below the turns
// and notes that were committed for it before.
func viewAt(placed *conversation.Placement, at progress) (view *conversation.View, resumed bool) {
	view = placed.View()
	if at.base == nil || view.Tip() != at.base {
		return view, false
	}
	view.Extend(at.tip)
	view.Follow(at.due)
	return view, true
}

func (d *dialogue) question(placed *conversation.Placement, at progress, served []dialect.Function) question {
	own := placed.Unseen()
	q := question{label: placed.Label, tools: placed.Tools, unseen: append(unseenServed(placed, at), own...)}
	if d.judge.chain.handles(onRequest) {
		q.tools = dialect.WithFunctions(q.tools, served)
	}
	q.last = placed.LastAfterTurn(own)
	q.messages = func() func() []*trace.Message {
		view, _ := viewAt(placed, at)
		return view.Messages()
	}
	q.afresh = placed.GoesOnFrom() == nil && at.due == nil
	q.prose = func() conversation.Prose {
		prose := placed.Prose(own)
		if !prose.Expected && len(prose.Results)+len(prose.Doubts) > 0 {
			d.server.blindSpots.warnOfRetelling()
		}
		return prose
	}
	return q
}

// maxHidden bounds the turns that one request can hide, where no other limit does.
const maxHidden = 500

func (d *dialogue) limitReached(at progress) *ending.Report {
	turns, tokens := d.turns, d.tokens
	if d.player != nil {
		replayedTurns, replayedTokens := d.player.Spent()
		turns += replayedTurns
		tokens += replayedTokens
	}
	var reason string
	switch o := d.opts; {
	case o.MaxTurns == 0 && at.hidden >= maxHidden:
		reason = fmt.Sprintf("%d turns in a row had nothing for the harness", maxHidden)
	case o.MaxTurns > 0 && turns >= o.MaxTurns:
		reason = fmt.Sprintf("reached the limit of %d turns", o.MaxTurns)
	case o.MaxTokensTotal > 0 && tokens >= o.MaxTokensTotal:
		reason = fmt.Sprintf("reached the limit of %d tokens", o.MaxTokensTotal)
	default:
		return nil
	}
	return ending.LimitReached.Because(reason)
}

// standIn answers a request whose only prompt was dropped, without the model.
func (d *dialogue) standIn(placed *conversation.Placement, reason string) outcome {
	m := &trace.Message{Role: trace.Assistant, Content: trace.Text(cmp.Or(reason, "The prompt was blocked."))}
	placed.Deliver(&conversation.Turn{}, m)
	return outcome{reply: &dialect.Reply{FinishReason: "stop"}, message: m}
}
