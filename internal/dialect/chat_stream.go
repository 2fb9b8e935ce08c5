package dialect

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"

	"github.com/interpose/interpose/internal/rawjson"
	"github.com/interpose/interpose/internal/sse"
)

func (chat) readStream(o *Outbound, events *sse.Reader) (*Reply, error) {
	c := chatReply{take: o.Take}
	var turn chatDeltas
	var last pattern
	for {
		data, err := events.Next()
		data = bytes.TrimSpace(data)
		switch {
		// Some servers never send [DONE], and some send it after a failure, so
		// it is the finish reason that shows a reply to be whole.
		case errors.Is(err, io.EOF) || string(data) == "[DONE]":
			if c.reason == "" {
				return nil, errCut
			}
			return c.reply(turn.message())
		case err != nil:
			return nil, fmt.Errorf("read stream: %w", err)
		case len(data) == 0:
			continue
		case last.apply(data):
			o.gotPiece()
			continue
		}
		chunk, err := parseReply(data)
		if err != nil {
			return nil, err
		}
		last.text, c.collected, turn.piece, turn.changes = nil, 0, nil, 0
		delta, err := c.read(chunk, "delta")
		if err == nil {
			err = turn.add(delta)
		}
		if err != nil {
			return nil, err
		}
		if turn.changes > 0 {
			o.gotPiece()
		}
		if turn.piece != nil && turn.changes == 1 && c.collected == 0 {
			last.learn(data, turn.piece, turn.text)
		}
	}
}

// chatDeltas puts a streamed message together.
type chatDeltas struct {
	members merged
	parts   partDeltas
	calls   []*callDeltas
	byIndex map[int]*callDeltas
	// Of the latest delta: how many things it added, its last piece of text, and
	// what that continued.
	changes int
	piece   value
	text    *[]byte
}

type callDeltas struct {
	id, name  string
	arguments []byte // still escaped
	members   merged
}

func (t *chatDeltas) add(delta value) error {
	if !delta.IsNull() && !delta.IsObject() {
		return errors.New("the reply is malformed: a delta is not an object")
	}
	for key, v := range delta.Members() {
		switch string(key) {
		case "role":
		case "tool_calls":
			for _, call := range v.Elements() {
				t.addCall(call)
			}
		case "content", "refusal", "reasoning", "reasoning_content":
			t.added(v, &t.members.member(key).data)
			if string(key) == "content" && v.IsArray() {
				v = t.parts.add(v)
			}
			t.members.extend(key, v)
		default:
			if v.IsString() { // an unknown string is more often repeated than continued
				t.members.set(key, v)
			} else {
				t.members.extend(key, v)
				t.added(v, nil)
			}
		}
	}
	return nil
}

func (t *chatDeltas) added(v value, to *[]byte) {
	if v.IsEmpty() {
		return
	}
	if t.changes++; v.IsString() {
		t.piece, t.text = v, to
	}
}

func (t *chatDeltas) addCall(delta value) {
	var id string
	var at int
	var function value
	var rest object
	for key, v := range delta.Members() {
		switch string(key) {
		case "index":
			at = v.Int()
		case "id":
			id = v.Text()
		case "function":
			function = v
		default:
			rest = append(rest, rawjson.Member{Key: string(key), Value: v})
		}
	}
	// Some servers number every call 0; another ID with a name shows a new one.
	c, name := t.byIndex[at], function.Get("name").Text()
	if c == nil || name != "" && id != "" && c.id != "" && id != c.id {
		if t.byIndex == nil {
			t.byIndex = map[int]*callDeltas{}
		}
		c = &callDeltas{}
		t.byIndex[at], t.calls = c, append(t.calls, c)
		t.changes++
	}
	if c.id = cmp.Or(c.id, id); name != "" && name != c.name { // some repeat the name, and some split it
		c.name += name
		t.changes++
	}
	arguments := function.Get("arguments")
	if t.added(arguments, &c.arguments); !arguments.IsNull() && !arguments.IsString() {
		arguments = rawjson.String(string(arguments.Compact()))
	}
	if arguments.IsString() {
		c.arguments = append(c.arguments, arguments[1:len(arguments)-1]...)
	}
	for _, m := range rest {
		c.members.set([]byte(m.Key), m.Value)
	}
}

func (t *chatDeltas) message() value {
	calls := make([]value, len(t.calls))
	for i, c := range t.calls {
		calls[i] = c.members.object().With("id", c.id, "function", build("name", c.name, "arguments", quoted(c.arguments))).Value()
	}
	members := t.members.object()
	return members.With("content", t.parts.around(members.Get("content")), "tool_calls", calls).Value()
}

// pattern is a chunk with a hole for its piece of text. Most chunks differ from
// the one before in that alone, and need no parsing.
type pattern struct {
	before, after []byte
	text          *[]byte // what the piece continues; nil if there is no pattern
}

// learn takes the pattern of a chunk, of which piece is a slice.
func (p *pattern) learn(chunk []byte, piece value, text *[]byte) {
	for i := range chunk {
		if &chunk[i] == &piece[0] {
			*p = pattern{append(p.before[:0], chunk[:i]...), append(p.after[:0], chunk[i+len(piece):]...), text}
			return
		}
	}
}

// apply adds the chunk's piece to the text, if the chunk fits the pattern.
func (p *pattern) apply(chunk []byte) bool {
	if p.text == nil || !bytes.HasPrefix(chunk, p.before) {
		return false
	}
	start := len(p.before)
	end, err := rawjson.Scan(chunk, start)
	if err != nil || chunk[start] != '"' || !bytes.Equal(chunk[end:], p.after) {
		return false
	}
	*p.text = append(*p.text, chunk[start+1:end-1]...)
	return true
}
