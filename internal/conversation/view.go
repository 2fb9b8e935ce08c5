package conversation

import (
	"slices"

	"github.com/interpose/interpose/internal/dialect"
	"github.com/interpose/interpose/trace"
)

// View is the model view of one request: what its steps stand for, in the order in
// which the model gets it. Nothing changes until it is committed.
type View struct {
	conv *Conversation
	path []shown
	// The first known entries of path are in the graph already, down to tip.
	known int
	tip   *Node

	// The harness's messages since its last assistant message, open, wait here. They
	// go to the model as results in call order, other messages, then notes.
	open     *Step
	results  []shown
	messages []shown
	notes    []*Entry
	// answerable is true if the model has anything to answer since open, and
	// dropped is the last message since then that was kept from it.
	answerable bool
	dropped    *Mapping
	// uncovered holds the turns whose hidden part is on the path.
	uncovered map[*Turn]bool
}

// shown is an entry with the item of the request that it stands for, or noItem.
type shown struct {
	entry *Entry
	item  int
	// verbatim is true if the entry is all of that item, unchanged.
	verbatim bool
	notes    []*Entry
	call     *Call
}

const noItem = -1

// View returns the model view of the request, as its messages now stand.
func (p *Placement) View() *View {
	v := &View{conv: p.conv, tip: &p.conv.origin, path: make([]shown, 0, len(p.steps)+8)}
	from := 0
	for i, s := range slices.Backward(p.steps) {
		if s.pinned != nil {
			v.Extend(s.pinned)
			v.answerable = true
			from = i + 1
			break
		}
	}
	for i := from; i < len(p.steps); i++ {
		v.step(p.steps[i], i)
	}
	v.flush()
	return v
}

// Tip returns the node at which the view ends, or nil if it is not all in the graph.
func (v *View) Tip() *Node {
	if v.known < len(v.path) {
		return nil
	}
	return v.tip
}

// Extend follows the graph from the view's tip down to n.
func (v *View) Extend(n *Node) {
	for _, below := range n.Since(v.tip) {
		v.Append(below.Entry)
	}
}

// Append adds an entry that stands for nothing in the request.
func (v *View) Append(e *Entry) { v.add(shown{entry: e, item: noItem}) }

// Commit makes nodes of the part that is not in the graph yet, and returns the last node.
func (v *View) Commit(branch trace.Branch) *Node {
	for ; v.known < len(v.path); v.known++ {
		v.tip = v.conv.Add(v.tip, v.path[v.known].entry, trace.Node{Branch: branch})
	}
	return v.tip
}

// OnlyDropped reports whether all that the model had to answer was dropped, and why.
func (v *View) OnlyDropped() (reason string, dropped bool) {
	if v.dropped == nil || v.answerable {
		return "", false
	}
	return v.dropped.dropReason, true
}

// Messages returns a function that lists the view as it is now. That is safe to call
// at any later time, also from an interceptor that has been given up on.
func (v *View) Messages() func() []*trace.Message {
	path := v.path[:len(v.path):len(v.path)]
	return func() []*trace.Message {
		all := make([]*trace.Message, len(path))
		for i, s := range path {
			all[i] = s.entry.Message()
		}
		return all
	}
}

// Entries returns the view as the dialects take it.
func (v *View) Entries() []dialect.Entry {
	all := make([]dialect.Entry, len(v.path))
	for i, s := range v.path {
		all[i] = dialect.Entry{Wire: s.entry.Wire, Message: s.entry.Message, Item: s.item, Verbatim: s.verbatim}
	}
	return all
}

func (v *View) step(s *Step, item int) {
	if s.followsAsked && v.hasAllResults() {
		v.flush() // what that request showed the model stays as it was
	}
	for _, earlier := range s.before {
		v.step(earlier, noItem)
	}
	if s.turn != nil {
		v.turn(s, item)
	} else if s.mapping != nil {
		v.message(s, item)
	}
	if s.call != nil && s.call.Answer != nil {
		v.answer(s.call, item)
	}
}

// turn places a delivered turn as it was sampled.
func (v *View) turn(s *Step, item int) {
	if v.open != nil && v.open.turn == s.turn && v.open.hasCalls {
		return // the harness gives each call of a turn a message of its own
	}
	v.flush()
	v.answerable, v.dropped = false, nil
	if s.turn.Node == nil {
		return
	}
	v.uncover(s.turn, nil)
	v.add(shown{entry: s.turn.Node.Entry, item: item})
	v.open = s
}

// message places a message of the harness's own making.
func (v *View) message(s *Step, item int) {
	mp := s.mapping
	if s.retells != nil && s.retells.Node != nil {
		v.flush()
		v.uncover(s.retells, s.retells.withheldCalls())
	}
	if mp.Entry == nil {
		v.dropped = mp
		v.notes = append(v.notes, mp.notes...)
		return
	}
	unchanged := mp.Entry.Origin == trace.FromHarness && !mp.foreignEntry
	wholeItem := item != noItem && s.before == nil
	next := shown{entry: mp.Entry, item: item, verbatim: unchanged && wholeItem, notes: mp.notes, call: s.call}
	v.answerable = v.answerable || mp.Role != trace.System
	switch {
	case mp.Role == trace.Assistant:
		v.flush()
		v.add(next)
		v.open = s
		v.notes = append(v.notes, mp.notes...)
	case mp.Role == trace.Tool && v.open != nil && v.open.hasCalls:
		v.results = append(v.results, next)
	default:
		v.messages = append(v.messages, next)
	}
}

// uncover adds what the model saw and the harness did not: the hidden turns that
// led to t, and these withheld calls of t with their answers.
func (v *View) uncover(t *Turn, withheld []*Call) {
	hidden := t.Node.Parent.Since(t.Base)
	if len(hidden)+len(withheld) == 0 || v.uncovered[t] {
		return
	}
	if v.uncovered == nil {
		v.uncovered = map[*Turn]bool{}
	}
	v.uncovered[t] = true

	for _, n := range hidden {
		v.Append(n.Entry)
	}
	if len(withheld) > 0 {
		v.Append(t.withheldEntry())
	}
	for _, call := range withheld {
		v.Append(call.Answer)
	}
}

// answer places an interceptor's answer, whatever the harness reports in that item.
func (v *View) answer(call *Call, item int) {
	next := shown{entry: call.Answer, item: item, call: call}
	v.answerable = true
	if v.open != nil && slices.Contains(v.open.calls, call) {
		v.results = append(v.results, next)
	} else {
		v.messages = append(v.messages, next)
	}
}

// resultOf returns the index in results of that of a call, or -1.
func (v *View) resultOf(call *Call) int {
	return slices.IndexFunc(v.results, func(s shown) bool { return s.call == call })
}

func (v *View) hasAllResults() bool {
	lacksResult := func(call *Call) bool { return call.Answer == nil && v.resultOf(call) < 0 }
	return v.open == nil || !slices.ContainsFunc(v.open.calls, lacksResult)
}

// flush puts all that waits on the path.
func (v *View) flush() {
	var notes []*Entry
	put := func(s shown) {
		v.add(s)
		notes = append(notes, s.notes...)
	}
	if v.open != nil {
		for _, call := range v.open.calls {
			i := v.resultOf(call)
			if i >= 0 {
				put(v.results[i])
				v.results = slices.Delete(v.results, i, i+1)
			} else if served := call.ServedResult; served != nil {
				put(shown{entry: served.Entry, item: noItem, notes: served.notes})
			} else if call.Answer != nil {
				v.Append(call.Answer)
			}
		}
	}
	for _, s := range v.results {
		put(s)
	}
	for _, s := range v.messages {
		put(s)
	}
	for _, note := range append(notes, v.notes...) {
		v.Append(note)
	}
	v.open, v.results, v.messages, v.notes = nil, v.results[:0], v.messages[:0], nil
}

func (v *View) add(s shown) {
	if v.known == len(v.path) {
		child := v.tip.Child(s.entry)
		if child != nil {
			v.tip = child
			v.known++
		}
	}
	v.path = append(v.path, s)
}
