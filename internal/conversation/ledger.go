package conversation

import (
	"iter"
	"maps"
	"slices"
	"time"

	"github.com/interpose/interpose/internal/dialect"
	"github.com/interpose/interpose/trace"
)

// Call is one tool call and all that has been decided about it. After a change,
// [Conversation.Record] puts it in the trace.
type Call struct {
	trace.ToolCall
	// Node is the turn that made the call. A nested call has none, and may have a Parent.
	Node   *Node
	Parent *Call
	// Turn is set once the call's turn has been delivered.
	Turn *Turn
	// InText is true if the harness reads the call out of the turn's text.
	InText bool

	// Released is true if the harness was given the call, and Hooked if its
	// hook was relied on to ask before running it.
	Released, Hooked bool
	// Decided is true once the interceptors have seen the call, Asked once the
	// harness has asked about it, and Reported once it has given any result.
	Decided, Asked, Reported bool
	// Answer is the result that an interceptor gave, and Changed the arguments that one gave.
	Answer  *Entry
	Changed string
	// StandIn holds the arguments that a fork gives the harness, for a call that need not run again.
	StandIn string
	// Served is true if the call went to the environment. Its result is then the Answer,
	// and has ServedResult as its mapping unless it is replayed.
	Served       bool
	ServedResult *Mapping

	Outcome        trace.Outcome
	Started, Ended time.Time

	foreign bool
	// results holds each text that the harness gave as the result, or was told to.
	results map[dialect.Digest]*Mapping
	// waiting is the result, while it is known and is not a node. placed is true
	// once it is one.
	waiting *Entry
	placed  bool
}

// AddCall enters a call in the ledger, as one that has not run.
func (c *Conversation) AddCall(tc trace.ToolCall) *Call {
	call := &Call{ToolCall: tc, Outcome: trace.NotRun}
	c.calls[tc.ID] = call
	return call
}

// AddCallsOf enters the calls of a reply. One whose ID is missing or taken gets
// another from newID, in m too.
func (c *Conversation) AddCallsOf(m *trace.Message, newID func() string) []*Call {
	calls := make([]*Call, len(m.ToolCalls))
	for i := range m.ToolCalls {
		tc := &m.ToolCalls[i]
		if tc.ID == "" || c.anyCall(tc.ID) != nil {
			tc.NativeID = tc.ID
			tc.ID = newID()
		}
		calls[i] = c.AddCall(*tc)
	}
	return calls
}

// addForeign notes a call that the harness wrote, unless it is known as it is.
func (c *Conversation) addForeign(tc trace.ToolCall) {
	known := c.foreign[tc.ID]
	if known == nil || known.ToolCall != tc {
		c.foreign[tc.ID] = &Call{ToolCall: tc, foreign: true}
	}
}

// Call returns the call of the ledger that has this ID, or nil.
func (c *Conversation) Call(id string) *Call { return c.calls[id] }

// Calls yields the calls of the ledger, in no order.
func (c *Conversation) Calls() iter.Seq[*Call] { return maps.Values(c.calls) }

// HasCalls reports whether anyone has made a call.
func (c *Conversation) HasCalls() bool { return len(c.calls)+len(c.foreign) > 0 }

func (c *Conversation) anyCall(id string) *Call {
	if call := c.calls[id]; call != nil {
		return call
	}
	return c.foreign[id]
}

// Known reports whether the harness can have heard of the call, which may be nil.
func (call *Call) Known() bool {
	if call == nil {
		return false
	}
	return call.foreign || call.Released || call.Answer != nil
}

// Release notes that the call is the harness's to run, unless it has an answer.
func (call *Call) Release() {
	call.Released = true
	if call.Answer == nil {
		call.Outcome, call.Started = trace.Pending, time.Now()
	}
}

// Withdraw forgets what was decided about a call that the harness will never get.
func (call *Call) Withdraw() {
	if call.Served { // it has run
		return
	}
	*call = Call{ToolCall: call.ToolCall, Node: call.Node, InText: call.InText, Outcome: trace.NotRun}
}

// SetAnswer gives the call an interceptor's result in place of running it.
func (call *Call) SetAnswer(content trace.Content, isError bool) {
	call.AdoptAnswer(NewEntry(call.resultMessage(content, isError), trace.FromInterceptor, nil))
	call.Ended = time.Now()
}

// AdoptAnswer is SetAnswer for an entry that exists.
func (call *Call) AdoptAnswer(e *Entry) {
	e.Call = call
	call.Answer, call.waiting = e, e
	call.Outcome, call.Decided = trace.Answered, true
}

// Change makes the call run with other arguments. The model goes on seeing its own.
func (c *Conversation) Change(call *Call, arguments string) {
	call.Changed = arguments
	c.quotes.note(arguments, call.Arguments, nil)
}

// Result returns the mapping of this result of the call, and whether it is new.
func (call *Call) Result(content trace.Content, isError bool) (mp *Mapping, isNew bool) {
	m := call.resultMessage(content, isError)
	key := dialect.Key(m)
	if known := call.results[key]; known != nil {
		return known, false
	}
	return call.newResult(m, key), true
}

// Tell notes that the harness is told what mp now stands for. If it sends that text
// as the result, it is the same result.
func (call *Call) Tell(mp *Mapping) {
	mp.Told = mp.Entry
	call.results[dialect.Key(mp.Entry.Message())] = mp
}

// Results counts the different texts that have come as the call's result.
func (call *Call) Results() int { return len(call.results) }

func (call *Call) resultMessage(content trace.Content, isError bool) *trace.Message {
	return &trace.Message{Role: trace.Tool, ToolCallID: call.ID, NativeID: call.NativeID, Content: content, IsError: isError}
}

func (call *Call) newResult(m *trace.Message, key dialect.Digest) *Mapping {
	m.NativeID = call.NativeID
	mp := &Mapping{Role: trace.Tool, Entry: NewEntry(m, trace.FromHarness, nil)}
	mp.Entry.Call = call
	if call.results == nil {
		call.results = map[dialect.Digest]*Mapping{}
	}
	call.results[key] = mp
	return mp
}

// HoldResult keeps a judged result in the ledger until it is a node.
func (c *Conversation) HoldResult(call *Call, e *Entry) {
	if call.Reported && !call.placed {
		call.waiting = e
		c.Record(call)
	}
}

// MarkPlaced notes that the call's result is a node already, although the harness has yet to give it.
func (call *Call) MarkPlaced() { call.placed = true }

func (c *Conversation) resultPlaced(call *Call) {
	if call.waiting != nil {
		call.waiting, call.placed = nil, true
		c.Record(call)
	}
}

// Record puts the present state of a call in the trace's ledger.
func (c *Conversation) Record(call *Call) {
	if call.foreign {
		return
	}
	e := trace.LedgerEntry{
		ID: call.ID, NativeID: call.NativeID, Name: call.Name, Node: call.Node.Ref(), Outcome: call.Outcome,
		Served: call.Served, ExecutedArguments: call.Changed, Started: call.Started, Ended: call.Ended,
	}
	if call.Node == nil || call.InText {
		e.Arguments = call.Arguments
	}
	if call.Parent != nil {
		e.ParentID = call.Parent.ID
	}
	if call.waiting != nil && !call.InText { // its answer is a user message
		e.Result = &trace.Result{Origin: call.waiting.Origin, Message: *call.waiting.Message(), Original: call.waiting.Original}
	}
	i := slices.IndexFunc(c.changes.ToolCalls, func(e trace.LedgerEntry) bool { return e.ID == call.ID })
	if i >= 0 {
		c.changes.ToolCalls[i] = e
	} else {
		c.changes.ToolCalls = append(c.changes.ToolCalls, e)
	}
}
