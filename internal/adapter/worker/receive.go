package worker

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/interpose/interpose/internal/adapter/envelope"
	"github.com/interpose/interpose/internal/ending"
)

// message is any line of a peer after its greeting: an answer, a question or a report.
type message struct {
	envelope.Answer
	// Again, in an answer, says that a neighbour has kept the handler from finishing.
	// Bystander says that the answer's error is a neighbour's doing.
	Again     bool `json:"again"`
	Bystander bool `json:"bystander"`

	Question json.RawMessage `json:"question"`
	Judge    json.RawMessage `json:"judge"`
	History  bool            `json:"history"`

	// Began names an event that begins while an older one is open.
	Began int64 `json:"began"`
	// Ran has the seconds that each event has run for since the last such report.
	Ran map[int64]float64 `json:"ran"`
	// Retire asks for a new peer, and says why.
	Retire string `json:"retire"`
}

func (m *message) isReport() bool { return m.Began != 0 || m.Ran != nil || m.Retire != "" }

// read fills in as much as it can, even of a bad line.
func (m *message) read(line []byte) error {
	m.ID = bareID(line)
	if m.ID != 0 {
		return nil
	}
	if err := envelope.Decode(line, m); err != nil {
		return err
	}
	hasTopic := m.Judge != nil || m.History
	twoTopics := m.Judge != nil && m.History
	if twoTopics || hasTopic != (m.Question != nil) {
		return errors.New(`a question needs "question", and either "judge" or "history"`)
	}
	return nil
}

// bareID returns N for the line {"id":N}, which is nearly every answer, and else 0.
func bareID(line []byte) int64 {
	rest, opens := bytes.CutPrefix(line, []byte(`{"id":`))
	digits, closes := bytes.CutSuffix(rest, []byte("}"))
	if id, err := strconv.ParseUint(string(digits), 10, 63); opens && closes && err == nil {
		return int64(id)
	}
	return 0
}

// receive takes a line. One that belongs to no event is an error, since nothing
// else that the peer says can be trusted then.
func (c *conn) receive(line []byte) error {
	var m message
	err := m.read(line)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.silence = 0
	p := c.open[m.ID]
	switch {
	case c.ended:
	case err == nil && m.Question != nil:
		c.worker.running.Go(func() { c.reply(p, &m) })
	case err == nil && m.isReport() && c.greeting.Queues:
		c.takeReport(&m)
	case p == nil:
		return cmp.Or(err, fmt.Errorf(`bad answer %.120q: its "id" is not that of an open event`, line))
	default:
		c.close(p)
		p.settled <- c.takeAnswer(p, &m, line, err)
		c.endIfDone()
	}
	return nil
}

func (c *conn) takeReport(m *message) {
	if p := c.open[m.Began]; p != nil {
		c.begin(p)
	}
	for id, seconds := range m.Ran {
		if p := c.open[id]; p != nil {
			p.charge(time.Duration(seconds * float64(time.Second)))
		}
	}
	if m.Retire != "" {
		c.spoilt = m.Retire
		c.seat.renew()
	}
}

// takeAnswer returns the outcome of an answer, which was read with the error bad.
func (c *conn) takeAnswer(p *pending, m *message, line []byte, bad error) outcome {
	switch {
	case bad != nil:
		return outcome{err: bad}
	case m.Again && !c.greeting.Queues:
		return outcome{err: errors.New(`bad answer: "again" is for a process whose greeting says "queues"`)}
	case m.Again:
		return outcome{again: true}
	case p.slot.conn == c: // or else the rollout is sealed
		p.slot.keep(&m.Answer)
	}
	notItsDoing := m.Bystander || p.judgeFailed
	if m.Error != nil && notItsDoing {
		return outcome{err: ending.Bystander(errors.New(*m.Error))}
	}
	if err := envelope.CheckSize(line, p.size+len(m.State)); err != nil {
		return outcome{err: err}
	}
	return outcome{answer: &m.Answer}
}

// reply answers a question. p is nil if it is about no open event.
func (c *conn) reply(p *pending, m *message) {
	if m.History {
		c.replyWithHistory(p, m.Question)
		return
	}
	text, err := c.judge(p, m.Judge)
	if err != nil {
		c.tell(map[string]any{"question": m.Question, "error": err.Error()})
	} else {
		c.tell(map[string]any{"question": m.Question, "text": text})
	}
}

// replyWithHistory sends a request's conversation. Few handlers ask, so the others never pay for it.
func (c *conn) replyWithHistory(p *pending, question json.RawMessage) {
	reply := map[string]any{"question": question, "error": "the conversation can be asked for only during on_request"}
	if p != nil && p.event.Request != nil {
		p.slot.sending.Lock()
		defer p.slot.sending.Unlock()
		c.mu.Lock()
		known := p.slot.conn == c
		c.mu.Unlock()
		if known {
			reply = map[string]any{"question": question, "history": p.slot.sent.History(p.event.Request)}
		}
	}
	c.tell(reply)
}

func (c *conn) judge(p *pending, request json.RawMessage) (string, error) {
	if p == nil {
		return "", errors.New("the judge can be asked only while a handler runs")
	}
	ctx, cancel := context.WithCancel(p.ctx)
	defer cancel()
	defer context.AfterFunc(c.ctx, cancel)()
	text, err := c.worker.opts.Judge(ctx, p.event.Source, request)

	c.mu.Lock()
	defer c.mu.Unlock()
	p.judgeFailed = p.judgeFailed || ending.IsBystander(err)
	// If the peer freezes now, this handler is the first to suspect.
	if !c.ended && !p.begun.IsZero() && c.silence <= tick {
		p.begun = time.Now()
	}
	return text, err
}

// tell posts what the peer cannot do without, and ends the peer if that fails.
func (c *conn) tell(reply map[string]any) {
	line, err := envelope.Line(reply)
	c.mu.Lock()
	defer c.mu.Unlock()
	if err != nil {
		c.end(err)
	}
	c.post(line)
}
