package dialect

import (
	"bytes"
	"errors"
	"fmt"
	"math"
	"net/http"
	"slices"
	"strings"
	"sync"

	"github.com/interpose/interpose/internal/rawjson"
	"github.com/interpose/interpose/trace"
)

// Limits on one request.
const (
	MaxItems    = 100_000 // messages in the history
	MaxSettings = 256     // other members
)

// Reader reads the requests of one rollout. The zero value is ready, and it is
// safe for concurrent use.
//
// Each request repeats the one before it. So the Reader remembers the length,
// hash and shape of each history element, and which element followed it. If the
// next bytes hash as predicted they are that element, which was valid, and they
// are not looked at again. It keeps no text.
type Reader struct {
	// ForChat says that the upstream speaks only Chat Completions. A part that a
	// tool returned and that has no form there is then read as a line of text that
	// says so: otherwise a policy could fail its rollout by opening a PDF. It must
	// not change after the first Read.
	ForChat bool

	given givenIDs

	mu      sync.Mutex
	dialect Dialect
	known   map[knownKey]*seen
	// last holds, for each slot, what stood first there in the last request.
	last [slots]*seen
	// size is the weight of the values seen since the last reset, and longest the
	// most elements or items that a request has had.
	size, longest int
	items         int    // how many the last request had
	serial        uint32 // of the request being read
}

// slot is a member of a request that is worth remembering.
type slot uint8

const (
	historySlot slot = iota
	systemSlot
	toolsSlot
	slots
)

type knownKey struct {
	sum  Digest
	slot slot
}

// seen is what is remembered of one valid JSON value.
type seen struct {
	size   int
	sum    Digest
	next   *seen  // the element that followed it last time
	serial uint32 // the last request that held it
	items  []Item
	notes  *notes
	tools  *toolset
	run    *run // the turn that it ended last time, if that had several elements
}

// run is an assistant turn that is spread over elements.
type run struct {
	sum  Digest // of the elements
	item Item
}

// Read reads a request. The result refers to body until it is released. The
// error is an [*Error].
func (r *Reader) Read(d Dialect, h http.Header, body []byte) (*Request, error) {
	return r.ReadAt(Target{Dialect: d}, h, body)
}

// ReadAt is Read for a request whose URL may say more than its dialect.
func (r *Reader) ReadAt(t Target, h http.Header, body []byte) (*Request, error) {
	if len(body) > math.MaxInt32 {
		return nil, &Error{Kind: TooLarge, Message: "the request is larger than 2 GiB"}
	}
	if t.Dialect == Gemini && t.Job == Count {
		body = countedRequest(body)
	}
	req := &Request{Dialect: t.Dialect, body: body, forChat: r.ForChat, given: &r.given}
	err := r.scan(req)
	if syntax, ok := errors.AsType[*rawjson.SyntaxError](err); ok {
		return nil, &Error{Kind: Invalid, Message: "the request body is not valid JSON: " + syntax.Error()}
	}
	if err != nil {
		return nil, err
	}
	if t.Model != "" {
		req.settings = req.settings.With("model", t.Model, "stream", t.Stream)
	}
	if err := req.finish(h); err != nil {
		return nil, err
	}
	if t.Dialect == Gemini {
		r.given.restore(req)
	}
	return req, nil
}

func (r *Reader) scan(req *Request) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	// Values that never come back would pile up, so now and then all is forgotten.
	if r.dialect != req.Dialect || r.size > 1024+4*r.longest {
		r.dialect, r.known, r.last, r.size = req.Dialect, map[knownKey]*seen{}, [slots]*seen{}, 0
	}
	r.serial++

	body := req.body
	i := rawjson.SkipSpace(body, len(body)-len(bytes.TrimPrefix(body, []byte("\ufeff"))))
	if i == len(body) || body[i] != '{' {
		return rawjson.Unexpected(body, i, "an object")
	}
	// The first place is kept for the system prompt, which may come later in the body.
	req.Items = make([]Item, 1, min(r.items, len(body)/32)+8)
	var keys rawjson.KeySet
	i, more := rawjson.Enter(body, i, '}')
	for more {
		key, start, err := rawjson.ScanKey(body, i)
		if req.Dialect == Gemini {
			key = []byte(camelCase(string(key)))
		}
		if err == nil {
			err = keys.Add(key, i)
		}
		if err != nil {
			return err
		}
		end, err := r.member(req, string(key), start)
		if err != nil {
			return err
		}
		if i, more, err = rawjson.Next(body, end, '}'); err != nil {
			return err
		}
	}
	if i = rawjson.SkipSpace(body, i); i < len(body) {
		return rawjson.Unexpected(body, i, "nothing more")
	}
	r.items, r.longest = len(req.Items), max(r.longest, len(req.Items))
	if req.Items[0].Role == "" {
		req.Items = req.Items[1:]
	}
	return nil
}

// member reads the value at body[i], and returns the index after it.
func (r *Reader) member(req *Request, key string, i int) (int, error) {
	l := req.Dialect.layout()
	switch {
	case key == l.history:
		return r.history(req, i)
	case key == l.system && key != "":
		s, messages, err := r.recognise(req, systemSlot, r.last[systemSlot], i, key, -1)
		if err != nil {
			return 0, err
		}
		r.last[systemSlot], req.system = s, req.body[i:i+s.size]
		if len(s.items) > 0 {
			req.Items[0] = s.items[0]
			req.Items[0].span = span{int32(i), int32(i + s.size)}
			req.Items[0].system = true
			req.keep(req.Items[0].span, messages)
		}
		req.note(s)
		return i + s.size, nil
	case key == "tools":
		s, _, err := r.recognise(req, toolsSlot, r.last[toolsSlot], i, key, -1)
		if err != nil {
			return 0, err
		}
		r.last[toolsSlot], req.rawTools = s, req.body[i:i+s.size]
		req.toolsets = slices.Insert(req.toolsets, 0, s.tools)
		return i + s.size, nil
	case strings.EqualFold(key, l.history), strings.EqualFold(key, "tools"), strings.EqualFold(key, "model") && key != "model",
		strings.EqualFold(key, l.system) && key != "":
		// A server written in Go would take it for the member that we vouch for.
		return 0, invalid(key, "must be written in lower case, or as the API's reference has it")
	case len(req.settings) == MaxSettings:
		return 0, &Error{Kind: TooLarge, Message: fmt.Sprintf("the request has more than %d settings", MaxSettings)}
	}
	end, err := rawjson.Scan(req.body, i)
	if err == nil {
		req.settings = append(req.settings, rawjson.Member{Key: key, Value: value(req.body[i:end]).Compact()})
	}
	return end, err
}

// history reads the conversation at body[i], and returns the index after it.
func (r *Reader) history(req *Request, i int) (int, error) {
	body, l := req.body, req.Dialect.layout()
	if l.lone != 0 && i < len(body) && body[i] == l.lone {
		s, messages, err := r.recognise(req, historySlot, nil, i, l.history, -1)
		if err != nil {
			return 0, err
		}
		req.add(s, i, messages)
		return i + s.size, nil
	}
	if i == len(body) || body[i] != '[' {
		if _, err := rawjson.Scan(body, i); err != nil {
			return 0, err
		}
		return 0, invalid(l.history, "must be an array")
	}

	var turn turn
	link := &r.last[historySlot] // where the prediction for this element is kept
	guess := *link
	i, more := rawjson.Enter(body, i, ']')
	for n := 0; more; n++ {
		if i < len(body) && body[i] == '"' {
			return 0, invalid(index(l.history, n), "must be an object")
		}
		s, messages, err := r.recognise(req, historySlot, guess, i, l.history, n)
		if err != nil {
			return 0, err
		}
		if s.next == nil && guess != nil {
			s.next = guess.next // s may be the expected element, respelled
		}
		*link, link, guess = s, &s.next, s.next
		r.longest = max(r.longest, n+1)

		if l.runs && len(s.items) == 1 && s.items[0].Role == trace.Assistant {
			turn.extend(req, s, i, messages)
		} else {
			turn.end(req)
			req.add(s, i, messages)
		}
		if n == MaxItems || len(req.Items) > 1+MaxItems {
			return 0, &Error{Kind: TooLarge, Param: l.history, Message: fmt.Sprintf("%s: has more than %d messages", l.history, MaxItems)}
		}
		if i, more, err = rawjson.Next(body, i+s.size, ']'); err != nil {
			return 0, err
		}
	}
	turn.end(req)
	return i, nil
}

// recognise returns what is known of the value at body[i], which is element n of
// the member key, or that member if n is -1. If it had to parse the value, it
// returns its messages too.
func (r *Reader) recognise(req *Request, in slot, guess *seen, i int, key string, n int) (*seen, []trace.Message, error) {
	body := req.body
	// Only objects, arrays, strings and null are remembered. Each of them shows
	// where it ends, so equal bytes cannot be the start of a longer value.
	if guess != nil && guess.serial != r.serial && i+guess.size <= len(body) && sum(body[i:i+guess.size]) == guess.sum {
		guess.serial = r.serial
		return guess, nil, nil
	}
	end, err := rawjson.Scan(body, i)
	if err != nil {
		return nil, nil, err
	}
	v := value(body[i:end])
	k := knownKey{sum(v), in}
	if s := r.known[k]; s != nil {
		if s.serial == r.serial {
			// A repeated element gets a record for each place, as each has its own successor.
			again := *s
			s, again.next = &again, nil
			r.size++
		}
		s.serial = r.serial
		return s, nil, nil
	}

	var d decoder
	var messages []trace.Message
	switch in {
	case historySlot:
		messages = req.readElement(&d, v)
	case systemSlot:
		messages = req.Dialect.readSystem(&d, v)
	default:
		d.tools = readToolset(req.Dialect, &d, v)
	}
	if d.err != nil {
		if n >= 0 {
			key = index(key, n)
		}
		return nil, nil, d.errorAt(key)
	}
	s := &seen{size: len(v), sum: k.sum, serial: r.serial, tools: d.tools, items: make([]Item, len(messages))}
	for j := range messages {
		s.items[j] = itemOf(&messages[j], j)
	}
	if d.dropped != nil || d.untranslatable != "" || d.unrelayable != "" || d.updates {
		n := d.notes
		s.notes = &n
	}
	r.known[k] = s
	r.size += s.weight()
	return s, messages, nil
}

// weight is 1 for the usual value, and more for one that holds on to more.
func (s *seen) weight() int {
	held := 0
	for _, item := range s.items {
		for _, id := range item.CallIDs {
			held += len(id) + 16
		}
	}
	if s.tools != nil {
		held += len(s.tools.chat)
	}
	return max(1, len(s.items)) + held/4096
}

// turn gathers consecutive assistant elements into the request's last item.
type turn struct {
	elements int
	sum      Digest
	last     *seen
}

func (t *turn) extend(req *Request, s *seen, i int, messages []trace.Message) {
	if t.elements++; t.elements == 1 {
		req.add(s, i, messages)
		t.sum = s.sum
		return
	}
	req.note(s)
	req.Items[len(req.Items)-1].end = int32(i + s.size)
	t.sum, t.last = fold(t.sum, s.sum), s
}

func (t *turn) end(req *Request) {
	if t.elements > 1 {
		i := len(req.Items) - 1
		if t.last.run == nil || t.last.run.sum != t.sum {
			m := req.asSent(i)
			t.last.run = &run{t.sum, itemOf(&m, 0)}
		}
		where := req.Items[i].span
		req.Items[i] = t.last.run.item
		req.Items[i].span = where
	}
	t.elements = 0
}
