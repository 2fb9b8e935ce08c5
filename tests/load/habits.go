package load

import (
	"context"
	"fmt"
	"net/http"
)

// Habits is a Chat agent that does what real ones do to their history. Its system prompt
// changes each turn, three turns in ten are a subagent's, and every 25th turn asks for a
// summary, which a new conversation then starts from.
type Habits struct {
	main, subagent *Conversation
	seed, turn     int
}

// NewHabits returns an agent that has not begun.
func NewHabits(t Target, seed int) *Habits {
	return &Habits{main: NewConversation(t, Chat, false, seed), seed: seed}
}

// Turn sends the next request.
func (h *Habits) Turn(ctx context.Context, client *http.Client) error {
	h.turn++
	fresh := func() *Conversation { return NewConversation(h.main.Target, Chat, false, h.seed*1000+h.turn) }
	if h.turn%10 == 7 {
		h.subagent = fresh()
		h.subagent.Notice = "You are a subagent. "
	}
	if h.turn%10 >= 7 {
		return h.subagent.Turn(ctx, client)
	}
	h.main.Notice = fmt.Sprintf("This is turn %d. ", h.turn)
	if h.turn%25 != 0 {
		return h.main.Turn(ctx, client)
	}
	h.main.say("Summarise the conversation so far.")
	_, err := h.main.Send(ctx, client)
	h.main = fresh()
	h.main.say("This is a summary of the work so far: " + replyText)
	return err
}

// say adds a user's message, which needs no further escapes, to a Chat conversation.
func (c *Conversation) say(text string) {
	c.settled = fmt.Appendf(c.settled, `,{"role":"user","content":"%s"}`, text)
}
