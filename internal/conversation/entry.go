package conversation

import (
	"sync/atomic"
	"unique"

	"github.com/interpose/interpose/internal/dialect"
	"github.com/interpose/interpose/trace"
)

// Entry is a message of the model view, apart from its place. It is encoded once
// and never changes; a rewrite is a new entry.
type Entry struct {
	Role   trace.Role
	Origin trace.Origin
	// Original is the harness's message, if an interceptor rewrote it.
	Original *trace.Message
	// Wire is the message as a chat upstream gets it.
	Wire string
	// Message returns the canonical form, with the same pointer each time. It may be
	// called from any goroutine.
	Message func() *trace.Message
	// Call is set if the entry is the result of a call.
	Call *Call

	// shared keeps one copy of a system prompt alive for all rollouts.
	shared  unique.Handle[string]
	decoded atomic.Pointer[trace.Message]
	// hidden marks an assistant message of our own that the harness never gets.
	hidden bool
	// first is the node where the entry first stood. Any other is a copy.
	first *Node
}

// NewEntry takes ownership of m. A System message must be a leading one, or be
// bound for an upstream that takes it anywhere.
func NewEntry(m *trace.Message, origin trace.Origin, original *trace.Message) *Entry {
	e := &Entry{Role: m.Role, Origin: origin, Original: original, Wire: dialect.Wire(m, true)}
	if m.Role == trace.System {
		e.shared = unique.Make(e.Wire)
		e.Wire = e.shared.Value()
	}
	e.decoded.Store(m)
	id, nativeID, isError := m.ToolCallID, m.NativeID, m.IsError
	e.Message = func() *trace.Message {
		if e.decoded.Load() == nil {
			m := dialect.FromWire(e.Wire)
			m.ToolCallID, m.NativeID, m.IsError = id, nativeID, isError
			e.decoded.CompareAndSwap(nil, &m)
		}
		return e.decoded.Load()
	}
	return e
}

// Written returns the entry of a text that an interceptor wrote.
func Written(role trace.Role, text string) *Entry {
	return NewEntry(&trace.Message{Role: role, Content: trace.Text(text)}, trace.FromInterceptor, nil)
}

// AsSent returns the message before any rewrite.
func (e *Entry) AsSent() *trace.Message {
	if e.Original != nil {
		return e.Original
	}
	return e.Message()
}

// withContent returns the entry that a rewrite makes of e. A provider's own copy
// of the message would bring the old content back, so that goes.
func (e *Entry) withContent(content trace.Content, isError bool) *Entry {
	m := *e.Message()
	m.Content = content
	m.IsError = isError && m.Role == trace.Tool
	m.ProviderState = nil
	next := NewEntry(&m, trace.FromInterceptor, e.AsSent())
	next.Call = e.Call
	return next
}

// shrink drops the canonical form of the kinds of message that are large and can
// be read back from the wire form, which halves what an open rollout holds.
func (e *Entry) shrink() {
	if e.Role != trace.Tool && e.Role != trace.System {
		return
	}
	m := e.decoded.Load()
	if m != nil && len(m.Content) == 1 && m.Content.IsText() {
		e.decoded.Store(nil)
	}
}
