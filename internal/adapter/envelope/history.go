package envelope

import (
	"bytes"
	"reflect"

	"github.com/interpose/interpose/trace"
)

// History is a conversation, told as a change to the last one that was sent for
// the same rollout, branch and agent.
type History struct {
	// Keep is how many of that one's messages stay.
	Keep int `json:"keep"`
	// Add holds what follows them: each a [Message], or an index into the request's New.
	Add []any `json:"add"`
	// Tools is the JSON text of the tool list, if that has changed. As text, a
	// peer can share it among rollouts and leave it unparsed.
	Tools *string `json:"tools,omitempty"`
}

// Sent remembers what a peer has been told of one rollout's conversations.
type Sent map[conversationKey]conversation

type conversationKey struct {
	branch trace.Branch
	agent  string
}

type conversation struct {
	messages []*trace.Message
	tools    []byte
}

// History returns the conversation of r, and takes it as sent.
func (s Sent) History(r *Request) *History {
	key, all := conversationKey{r.Branch, r.Agent}, r.source.Messages()
	last := s[key]
	h := &History{}
	for h.Keep < min(len(all), len(last.messages)) && all[h.Keep] == last.messages[h.Keep] {
		h.Keep++
	}
	// The new messages are the last that look like them, so they are matched from the end.
	h.Add = make([]any, len(all)-h.Keep)
	next := len(r.source.New) - 1
	for i := len(h.Add) - 1; i >= 0; i-- {
		if m := all[h.Keep+i]; next >= 0 && reflect.DeepEqual(m, &r.source.New[next]) {
			h.Add[i] = next
			next--
		} else {
			h.Add[i] = message(m, r.source.Rollout)
		}
	}
	if !bytes.Equal(last.tools, r.source.Tools) {
		h.Tools = new(string(r.source.Tools))
	}
	s[key] = conversation{append(last.messages[:h.Keep], all[h.Keep:]...), r.source.Tools}
	return h
}
