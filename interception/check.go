package interception

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"slices"

	"github.com/interpose/interpose/internal/agent"
	"github.com/interpose/interpose/internal/conversation"
	"github.com/interpose/interpose/internal/ending"
	"github.com/interpose/interpose/internal/files"
	"github.com/interpose/interpose/trace"
)

// Finding is one run of an interceptor, in a [Check], that did something or failed.
type Finding struct {
	trace.Receipt
	// Turn counts the replies of the model up to here.
	Turn int
	// Given is the event: a *[Request], *[Response], *[Call] or *[Result]. It is nil
	// for the events that take no actions.
	Given   any
	Actions []Action
}

// Check puts the events of a recorded rollout to interceptors, and returns what
// they would have done. It calls no model, runs no tool and changes nothing.
//
// They get each message as the harness first sent it, before any recorded
// rewrite. The rollout then goes on as recorded, whatever they do, except that
// they see no result of a call that they answered, and nothing after they have
// ended or failed the rollout. Its Workspace is empty, and what each call did to files is as recorded.
func Check(ctx context.Context, t *trace.Trace, interceptors []Interceptor) ([]Finding, error) {
	chain, err := newChain(interceptors)
	if err != nil {
		return nil, err
	}
	open, seal := context.WithCancel(ctx)
	defer seal()
	c := newChecker(t)
	profile, _ := agent.Find(t.Harness) // a profile's file may be on another machine
	rollout := &Rollout{Header: t.Header, ctx: open, tools: cmp.Or(profile, agent.Generic).Tools()}
	c.judge = judge{chain: chain, conv: conversation.New(), rollout: rollout, person: new(person), time: &timeUse{clock: relay{clock: new(clock)}, anyModel: new(clock)}, observe: c.observe}

	if len(t.Files) > 0 {
		c.judge.files = files.NewLog(t.Files)
	}

	end := t.Ending
	stop := c.judge.start(ctx)
	for _, next := range []func(context.Context) *ending.Report{c.walk, c.late} {
		if stop == nil {
			stop = next(ctx)
		}
	}
	if stop != nil {
		end = stop.Ending()
	}
	c.at = nil
	c.judge.end(ctx, end)
	return c.findings, ctx.Err()
}

// checker takes a trace through the steps of a turn. The trace stands in for the
// harness and the model.
type checker struct {
	trace *trace.Trace
	judge judge
	// samples holds the model call of each sampled node, and outcomes that of each tool call.
	samples  map[int]trace.ModelCall
	outcomes map[string]trace.Outcome
	// inText holds the calls in the text of each reply.
	inText map[int][]trace.ToolCall
	// mappings holds what each node stands for, once it has been in a prompt.
	mappings []*conversation.Mapping
	// dropped holds the recorded receipts whose dropped prompts, which are in no
	// node, have yet to be judged.
	dropped []trace.Receipt
	// decided, if not nil, holds the only calls that go to OnToolCall.
	decided map[string]bool
	// neverRan holds the calls of replies that these interceptors replaced.
	neverRan map[string]bool
	// unanswered holds the last reply's calls, if the record has a result for none
	// of them, and offered the tools of that reply.
	unanswered []*conversation.Call
	offered    json.RawMessage

	// at is the node that is being judged, and turn the number of the last reply.
	at       *int
	turn     int
	findings []Finding
}

func newChecker(t *trace.Trace) *checker {
	c := &checker{
		trace: t, samples: map[int]trace.ModelCall{}, outcomes: map[string]trace.Outcome{}, inText: conversation.CallsInText(t),
		mappings: make([]*conversation.Mapping, len(t.Nodes)), neverRan: map[string]bool{},
	}
	for _, call := range t.ModelCalls {
		if call.Node != nil {
			c.samples[*call.Node] = call
		}
	}
	for _, call := range t.ToolCalls {
		c.outcomes[call.ID] = call.Outcome
	}
	c.dropped = slices.DeleteFunc(slices.Clone(t.Receipts), func(r trace.Receipt) bool { return len(r.Dropped) == 0 })
	return c
}

func (c *checker) observe(receipt trace.Receipt, given any, actions []Action) {
	if receipt.Decision == "allow" {
		return
	}
	if receipt.Error != "" {
		actions = nil
	}
	receipt.Node = c.at
	c.findings = append(c.findings, Finding{Receipt: receipt, Turn: c.turn, Given: given, Actions: actions})
}

// noReply stands for the reply to a prompt that has none.
const noReply = -1

// walk returns the ending that the interceptors give the rollout, or nil.
func (c *checker) walk(ctx context.Context) *ending.Report {
	isParent := make([]bool, len(c.trace.Nodes))
	for _, n := range c.trace.Nodes {
		if n.Parent != nil {
			isParent[*n.Parent] = true
		}
	}
	var end *ending.Report
	for _, n := range c.trace.Nodes {
		switch {
		case end != nil:
			return end
		case n.Origin == trace.FromModel && n.CopyOf == nil:
			end = c.prompt(ctx, n.Parent, n.ID)
			if end == nil {
				end = c.reply(ctx, n)
			}
		case !isParent[n.ID] && n.Message.Role != trace.Assistant:
			end = c.prompt(ctx, &n.ID, noReply) // the rollout ended before the model answered this
		}
	}
	if end == nil && len(c.dropped) > 0 {
		end = c.prompt(ctx, nil, noReply)
	}
	if end != nil {
		return end
	}
	return c.ledger(ctx)
}

// late judges the effects that no result has had.
func (c *checker) late(ctx context.Context) *ending.Report {
	if c.judge.files == nil {
		return nil
	}
	for call := range c.judge.conv.Calls() {
		if call.Answer != nil || c.neverRan[call.ID] { // under these interceptors it would have had none
			c.judge.effectsOf(call.ID)
		}
	}
	return c.judge.late(ctx)
}

// ledger judges what is in no node: calls that the harness reported by itself, and
// results that wait in an open rollout.
func (c *checker) ledger(ctx context.Context) (end *ending.Report) {
	c.at = nil
	for _, entry := range c.trace.ToolCalls {
		if end == nil && entry.Node == nil {
			end = c.judge.call(ctx, c.judge.conv.AddCall(trace.ToolCall{ID: entry.ID, Name: entry.Name, Arguments: entry.Arguments}))
		}
		if end == nil && entry.Result != nil {
			_, end = c.message(ctx, trace.Node{Origin: entry.Result.Origin, Message: entry.Result.Message, Original: entry.Result.Original})
		}
	}
	return end
}

// prompt judges what is new on the path to tip, which led to the reply with this ID.
func (c *checker) prompt(ctx context.Context, tip *int, reply int) *ending.Report {
	q := question{tools: c.toolsOf(reply)}
	var path []*conversation.Mapping
	if tip != nil {
		q.label = c.label(c.trace.Nodes[max(*tip, reply)])
		for _, n := range c.trace.Path(*tip) {
			isNew, end := c.place(ctx, n)
			if end != nil {
				return end
			}
			if isNew {
				q.unseen = append(q.unseen, c.mappings[n.ID])
			}
			path = append(path, c.mappings[n.ID])
		}
	}
	dropped := c.droppedBefore(tip)
	if reply == noReply && len(dropped) == 0 && c.placedBySeal(*tip) {
		return nil
	}
	q.unseen = append(q.unseen, dropped...)
	q.messages = func() func() []*trace.Message { return messagesOf(append(path, dropped...)) }
	q.afresh = !slices.ContainsFunc(path, func(mp *conversation.Mapping) bool { return mp.Role == trace.Assistant })
	q.prose = func() conversation.Prose { return c.prose(q) }
	c.at = tip
	_, end := c.judge.prompt(ctx, q)
	return end
}

// place gives a node its mapping, and reports whether that is a new message of the harness.
func (c *checker) place(ctx context.Context, n trace.Node) (isNew bool, end *ending.Report) {
	if c.mappings[n.ID] != nil {
		return false, nil
	}
	if n.CopyOf != nil && c.mappings[*n.CopyOf] != nil {
		c.mappings[n.ID] = c.mappings[*n.CopyOf]
		return false, nil
	}
	c.at = &n.ID
	c.mappings[n.ID], end = c.message(ctx, n)
	return !c.mappings[n.ID].Seen, end
}

// message returns a mapping for a node, and judges it if it is a result. It counts as
// seen unless the harness sent it, and would have under these interceptors too.
func (c *checker) message(ctx context.Context, n trace.Node) (*conversation.Mapping, *ending.Report) {
	conv := c.judge.conv
	call := conv.Call(n.Message.ToolCallID)
	answered := call != nil && call.Answer != nil
	ours := n.Origin != trace.FromHarness && n.Origin != trace.FromEnvironment && n.Original == nil
	if ours || answered || c.neverRan[n.Message.ToolCallID] {
		mp := conv.NewMapping(&n.Message)
		mp.Seen = true
		return mp, nil
	}
	mp := conv.NewMapping(new(*cmp.Or(n.Original, &n.Message)))
	if mp.Role != trace.Tool {
		return mp, nil
	}
	if call == nil {
		call = conv.AddCall(trace.ToolCall{ID: n.Message.ToolCallID})
	}
	return mp, c.judge.result(ctx, call, mp)
}

// droppedBefore takes the prompts that the record dropped on the way to tip, or all if that is nil.
func (c *checker) droppedBefore(tip *int) []*conversation.Mapping {
	var all []*conversation.Mapping
	for len(c.dropped) > 0 {
		receipt := c.dropped[0]
		if tip != nil && receipt.Node != nil && *receipt.Node > *tip {
			break
		}
		for _, m := range receipt.Dropped {
			all = append(all, c.judge.conv.NewMapping(&m))
		}
		c.dropped = c.dropped[1:]
	}
	return all
}

// placedBySeal reports whether a last node is a result that no request is known to have brought.
func (c *checker) placedBySeal(id int) bool {
	cites := func(r trace.Receipt) bool { return r.Event == onRequest && r.Node != nil && *r.Node == id }
	return c.trace.Nodes[id].Message.Role == trace.Tool && !slices.ContainsFunc(c.trace.Receipts, cites)
}

// toolsOf returns the tools that were on offer for a reply, or nil.
func (c *checker) toolsOf(reply int) json.RawMessage {
	tools := c.samples[reply].Tools
	if string(tools) == "null" {
		return nil
	}
	return tools
}

// prose returns the user messages that the same agent sent in place of the last reply's results.
func (c *checker) prose(q question) conversation.Prose {
	prose := conversation.Prose{Calls: c.unanswered}
	for _, mp := range q.unseen {
		if mp.Role == trace.Tool || !bytes.Equal(q.tools, c.offered) {
			return conversation.Prose{}
		}
		if mp.Role == trace.User {
			prose.Results = append(prose.Results, conversation.Passage{Mapping: mp})
		}
	}
	return prose
}

func messagesOf(path []*conversation.Mapping) func() []*trace.Message {
	var all []*trace.Message
	for _, mp := range path {
		if mp.Entry != nil {
			all = append(all, mp.Entry.Message())
		}
	}
	return func() []*trace.Message { return slices.Clip(all) }
}

// label returns what the request for n would have said of itself.
func (c *checker) label(n trace.Node) conversation.Label {
	agent := n.Agent
	for n.Branch == trace.Replaced || n.Branch == trace.Abandoned {
		if n.Parent == nil {
			return conversation.Label{}
		}
		n = c.trace.Nodes[*n.Parent]
	}
	return conversation.Label{Declared: n.Branch, Agent: agent}
}

func (c *checker) reply(ctx context.Context, n trace.Node) *ending.Report {
	c.turn++
	c.at = &n.ID
	r := reply{message: &n.Message, label: c.label(n), record: c.samples[n.ID], continued: c.continued(n)}
	for _, tc := range n.Message.ToolCalls {
		r.calls = append(r.calls, c.judge.conv.AddCall(tc))
	}
	for _, tc := range c.inText[n.ID] {
		r.calls = append(r.calls, c.judge.conv.AddCallInText(tc))
	}
	for _, call := range r.calls {
		call.Hooked = c.decided != nil && !c.decided[call.ID] // so it is left to a hook, and there is none
	}
	c.judge.rollout.latest.Store(new(func() (all []*trace.Message) {
		for _, above := range c.trace.Path(n.ID) {
			all = append(all, &c.trace.Nodes[above.ID].Message)
		}
		return all
	}))
	v, end := c.judge.reply(ctx, r)

	var unanswered []*conversation.Call
	for _, call := range r.calls {
		c.neverRan[call.ID] = v.replacement != nil
		ranInText := call.InText && c.outcomes[call.ID] == trace.Executed && !blockedInText(r.calls)
		hasNoResult := ranInText || c.outcomes[call.ID] == trace.Unknown
		if v.replacement == nil && call.Answer == nil && hasNoResult {
			unanswered = append(unanswered, call)
		}
	}
	if c.toolsOf(n.ID) != nil || len(c.inText) > 0 {
		c.unanswered, c.offered = unanswered, c.toolsOf(n.ID)
	}
	return end
}

// continued counts the recorded Continues in a row that led to n.
func (c *checker) continued(n trace.Node) (count int) {
	for n.Parent != nil {
		n = c.trace.Nodes[*n.Parent]
		isNote := n.Origin == trace.FromInterceptor && n.Message.Role == trace.User
		if n.Hidden && !n.Served && len(n.Message.ToolCalls)+len(c.inText[n.ID]) == 0 {
			count++
		} else if !isNote {
			break
		}
	}
	return count
}
