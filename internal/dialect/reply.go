package dialect

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/interpose/interpose/internal/rawjson"
	"github.com/interpose/interpose/internal/sse"
	"github.com/interpose/interpose/trace"
)

// MaxStream limits an upstream's stream, in bytes.
const MaxStream = 256 << 20

// Reply is one whole reply of the upstream. It never aliases what it was read from.
type Reply struct {
	// Message has its call IDs as the model wrote them: maybe empty, or repeated.
	Message trace.Message
	// FinishReason is in chat terms. A value that chat does not have is kept.
	FinishReason string
	Usage        trace.Usage

	// dialect is the upstream's, and nil for a Reply that was not read from one.
	dialect Dialect
	// envelope and choice hold the members around the message, for a harness that
	// speaks the upstream's dialect.
	envelope, choice object
	// stopString is the text that a chat upstream stopped at, if it says so.
	stopString string
	// text and calls tell whether what is delivered is what was sampled.
	text  Digest
	calls int
}

// Recount replaces the upstream's usage, for a reply that took several requests.
func (r *Reply) Recount(used trace.Usage) {
	r.Usage, r.envelope = used, r.envelope.Without("usage")
}

// ReadReply reads an upstream's JSON reply. If that reports an error of its own,
// the error is an [*Error]; any other error means that the reply is garbled.
func (o *Outbound) ReadReply(body []byte) (*Reply, error) {
	v, err := parseReply(body)
	if err != nil {
		return nil, err
	}
	return o.complete(o.Dialect.readReply(o, v))
}

// ReadStream is like ReadReply for a stream. It returns at the last event, and
// a stream that stops before that is an error.
func (o *Outbound) ReadStream(r io.Reader) (*Reply, error) {
	return o.complete(o.Dialect.readStream(o, sse.NewReader(r, MaxStream)))
}

func (o *Outbound) complete(reply *Reply, err error) (*Reply, error) {
	if err != nil {
		return nil, err
	}
	m := &reply.Message
	if m.Role = trace.Assistant; m.Content.IsText() && m.Text() == "" {
		m.Content = nil
	}
	reply.dialect, reply.text, reply.calls = o.Dialect, textOf(m), len(m.ToolCalls)
	if reply.FinishReason == "" {
		reply.FinishReason = fit("stop", reply.calls)
	}
	return reply, nil
}

func textOf(m *trace.Message) Digest { return sum([]byte(m.Text())) }

var errCut = errors.New("the stream ended before the reply was complete")

// nextEvent returns the next event of a stream that must have one more.
func nextEvent(events *sse.Reader) (value, error) {
	for {
		data, err := events.Next()
		switch {
		case errors.Is(err, io.EOF):
			return nil, errCut
		case err != nil:
			return nil, fmt.Errorf("read stream: %w", err)
		case len(bytes.TrimSpace(data)) > 0:
			return parseReply(data)
		}
	}
}

func parseReply(body []byte) (value, error) {
	v, err := rawjson.Parse(body)
	if err != nil {
		return nil, fmt.Errorf("the reply is not valid JSON: %w", err)
	}
	if !v.IsObject() {
		return nil, errors.New("the reply is not a JSON object")
	}
	return v, nil
}

// garbled returns the decoder's error, if any, as the fault of a reply.
func (d *decoder) garbled(root string) error {
	if d.err == nil {
		return nil
	}
	return fmt.Errorf("the reply is malformed: %s%s %s", root, d.err.Param, d.err.Message)
}

// reported returns an error that an upstream sent under status 200.
func reported(v value) error {
	e := &Error{Kind: Upstream, Status: 502, Message: cmp.Or(v.Get("message").Text(), v.Text(), string(v.Compact()))}
	e.Code = cmp.Or(v.Get("code").Text(), v.Get("type").Text())
	switch code := v.Get("code"); {
	case code.Int() >= 400 && code.Int() < 600:
		e.Status = code.Int()
	case code.Text() == "context_length_exceeded":
		e.Kind, e.Status = Overflow, 400
	case code.Text() == "invalid_prompt", v.Get("type").Text() == "invalid_request_error":
		e.Status = 400
	}
	return e
}

// fit returns the finish reason for a turn with this many calls.
func fit(reason string, calls int) string {
	switch {
	case reason != "" && reason != "stop" && reason != "tool_calls":
		return reason
	case calls > 0:
		return "tool_calls"
	}
	return "stop"
}

// delivery is what a harness is to be told.
type delivery struct {
	*trace.Message
	// kept has, for each of the message's calls, its index in the sampled reply.
	kept   []int
	reason string
	usage  trace.Usage
	// envelope and choice are the upstream's, if it speaks the harness's dialect.
	envelope, choice object
	// asSampled is set if reason is the one that the upstream gave.
	asSampled  bool
	stopString string
}

// Answer returns the whole body for the harness, as JSON or as a stream. It
// delivers m in place of reply.Message, with a stop reason that fits. kept[i] is
// the index of m.ToolCalls[i] in the sampled reply; nil means i. The stream may
// follow this request's keep-alives.
func (r *Request) Answer(reply *Reply, m *trace.Message, kept []int) []byte {
	d := delivery{Message: m, kept: kept, reason: fit(reply.FinishReason, len(m.ToolCalls)), usage: reply.Usage, stopString: reply.stopString}
	if len(kept) != len(m.ToolCalls) {
		d.kept = inOrder(len(m.ToolCalls))
	}
	if reply.dialect == r.Dialect {
		d.envelope, d.choice = reply.envelope, reply.choice
	}
	replaced := reply.dialect != nil && reply.text != textOf(m)
	if replaced {
		d.reason = fit("", len(m.ToolCalls))
	}
	if replaced || reply.calls != len(m.ToolCalls) {
		// Log probabilities and the like would give away what is being kept back.
		telling := func(m rawjson.Member) bool {
			return m.Key != "usage" && m.Key != "usageMetadata" && (m.Value.IsArray() || m.Value.IsObject() || m.Key == "output_text")
		}
		d.envelope, d.choice = slices.DeleteFunc(slices.Clone(d.envelope), telling), nil
	}
	d.asSampled = !replaced && d.reason == fit(reply.FinishReason, reply.calls)
	return r.Dialect.answer(r, d)
}

func inOrder(n int) []int {
	order := make([]int, n)
	for i := range order {
		order[i] = i
	}
	return order
}

// KeepAlive returns an event that shows a client that its stream is alive.
func (r *Request) KeepAlive(first bool) []byte { return r.Dialect.keepAlive(r, first) }

// stateOf returns what a message's provider state holds for a dialect, or nil.
func stateOf(m *trace.Message, d Dialect) value {
	if len(m.ProviderState) == 0 {
		return nil
	}
	state, _ := rawjson.Parse(m.ProviderState) // anything else holds nothing for us
	return state.Get(d.Name())
}
