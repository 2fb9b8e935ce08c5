package conversation

import "github.com/interpose/interpose/trace"

// Mapping is what a message of the harness stands for in the model view. It stays
// with the message wherever that turns up, so an interceptor sees a message once,
// and its rewrite stays in force.
type Mapping struct {
	// Entry is nil if the message was dropped.
	Entry *Entry
	// Role is the harness's, which the entry's need not be.
	Role trace.Role
	// Seen is true once the message has been judged as part of a prompt.
	Seen bool
	// Told is the entry that /tool answered with, for a result that it was asked about.
	Told *Entry

	dropReason string
	notes      []*Entry
	// foreignEntry is true if the entry was not made from the harness's own bytes,
	// although its origin is the harness.
	foreignEntry bool
	// replyTo is that of the step where the message first stood, and retells likewise.
	replyTo, retells *Turn
	// answer is the turn last delivered for a request that ended with this message.
	answer *Turn
}

// NewMapping returns the mapping of a message that has yet to be judged. It takes
// ownership of m.
func (c *Conversation) NewMapping(m *trace.Message) *Mapping {
	mp := &Mapping{Role: m.Role, Entry: NewEntry(m, trace.FromHarness, nil)}
	c.quotes.notePrompt(mp)
	return mp
}

// AddNote makes a user message follow this one, for the model alone.
func (mp *Mapping) AddNote(text string) { mp.notes = append(mp.notes, Written(trace.User, text)) }

// Rewrite gives a message other content, here and wherever it is quoted later.
func (c *Conversation) Rewrite(mp *Mapping, content trace.Content, isError bool) {
	mp.Entry = mp.Entry.withContent(content, isError)
	c.noteRewrite(mp.Entry)
	c.followRewrite(mp)
}

// noteRewrite leaves out system prompts, which agents share parts of, and do not paste.
func (c *Conversation) noteRewrite(e *Entry) {
	if e.Role != trace.System {
		c.quotes.note(e.Original.Text(), e.Message().Text(), e.Call)
	}
}

// Drop keeps a message from the model, here and wherever it is quoted later.
func (c *Conversation) Drop(mp *Mapping, reason string) {
	if mp.Entry != nil {
		c.quotes.note(mp.Entry.AsSent().Text(), "", nil)
	}
	mp.Entry, mp.dropReason = nil, reason
}

// Adopt makes a message stand for an entry of a recorded rollout, whatever the
// harness sent. It counts as judged.
func (c *Conversation) Adopt(mp *Mapping, e *Entry) {
	mp.Entry, mp.Seen, mp.foreignEntry = e, true, true
	if e.Original != nil {
		c.noteRewrite(e)
	}
}
