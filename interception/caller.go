package interception

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/interpose/interpose/internal/dialect"
	"github.com/interpose/interpose/toolhook"
)

const (
	// transferTime bounds the reading of a request and each write of a reply, so
	// that a client that has vanished holds nothing for long.
	transferTime = 2 * time.Minute
	// keepAliveEvery is the longest gap between keep-alive events.
	keepAliveEvery = 10 * time.Second
	// trustedLength is how much of a declared Content-Length is allocated ahead.
	trustedLength = 8 << 20
)

// bodies holds request buffers. A harness re-sends its whole history each turn,
// and only the new part outlives the request.
var bodies = sync.Pool{New: func() any { return new([]byte) }}

// caller is the HTTP side of one request of a harness.
type caller struct {
	w       http.ResponseWriter
	r       *http.Request
	dialect dialect.Dialect
	limit   int64
	// target is set for a route of a model API.
	target dialect.Target

	body    *[]byte
	readErr *dialect.Error
	// req is set once a model request has been parsed.
	req *dialect.Request
	// streaming is true once keep-alives have begun, and the status is spent.
	streaming bool
}

// read returns the request's body, which is valid until release.
func (c *caller) read() ([]byte, *dialect.Error) {
	if c.body == nil {
		c.body = bodies.Get().(*[]byte)
		*c.body, c.readErr = c.readInto((*c.body)[:0])
	}
	return *c.body, c.readErr
}

func (c *caller) readInto(buf []byte) ([]byte, *dialect.Error) {
	tooLarge := func() *dialect.Error {
		return &dialect.Error{Kind: dialect.TooLarge, Message: fmt.Sprintf("the request is over the limit of %d bytes; send less, or raise --max-body", c.limit)}
	}
	if c.r.ContentLength > c.limit {
		return buf, tooLarge()
	}
	if encoding := c.r.Header.Get("Content-Encoding"); encoding != "" && encoding != "identity" {
		return buf, &dialect.Error{Kind: dialect.Invalid, Message: fmt.Sprintf("Content-Encoding %.40q is not supported; send the body uncompressed", encoding)}
	}
	if want := int(min(c.r.ContentLength, trustedLength)) + 1; cap(buf) < want {
		buf = make([]byte, 0, want+want/4)
	}
	control := http.NewResponseController(c.w)
	_ = control.SetReadDeadline(time.Now().Add(transferTime))
	for {
		buf = slices.Grow(buf, 1)
		n, err := c.r.Body.Read(buf[len(buf):cap(buf)])
		buf = buf[:len(buf)+n]
		switch {
		case int64(len(buf)) > c.limit:
			return buf[:0], tooLarge()
		case errors.Is(err, io.EOF):
			_ = control.SetReadDeadline(time.Time{})
			return buf, nil
		case err != nil:
			return buf[:0], &dialect.Error{Kind: dialect.Invalid, Message: "the request's body did not arrive whole: " + err.Error()}
		}
	}
}

func (c *caller) release() {
	if c.body != nil {
		bodies.Put(c.body)
		c.body = nil
	}
}

func (c *caller) parse(reader *dialect.Reader) (*dialect.Request, *dialect.Error) {
	body, refusal := c.read()
	if refusal != nil {
		return nil, refusal
	}
	req, err := reader.ReadAt(c.target, c.r.Header, body)
	if err != nil {
		return nil, asError(err)
	}
	c.req = req
	return req, nil
}

// hold keeps a streamed request alive from silence on, until stop is called.
// Before that not even the headers are sent, so that an error keeps its status.
func (c *caller) hold(silence time.Duration) (stop func()) {
	if !c.req.Stream {
		return func() {}
	}
	var mu sync.Mutex
	var timer *time.Timer
	stopped := false
	mu.Lock()
	defer mu.Unlock()
	timer = time.AfterFunc(silence, func() {
		mu.Lock()
		defer mu.Unlock()
		if stopped {
			return
		}
		first := !c.streaming
		if first {
			c.streaming = true
			c.w.Header().Set("Content-Type", "text/event-stream")
			c.w.Header().Set("Cache-Control", "no-cache")
			c.w.Header().Set("X-Accel-Buffering", "no")
		}
		if c.send(c.req.KeepAlive(first)) == nil {
			timer.Reset(min(silence, keepAliveEvery))
		}
	})
	return func() {
		mu.Lock()
		defer mu.Unlock()
		stopped = true
		timer.Stop()
	}
}

// answer sends the whole reply to a model request.
func (c *caller) answer(body []byte) error {
	switch {
	case c.streaming:
		return c.send(body)
	case c.req.Stream:
		return c.write(http.StatusOK, "text/event-stream", body)
	}
	return c.write(http.StatusOK, "application/json", body)
}

func (c *caller) fail(err *dialect.Error) {
	switch {
	case c.streaming:
		_ = c.send(c.req.StreamError(err))
	case c.req != nil:
		c.req.WriteError(c.w, err)
	default:
		dialect.WriteError(c.w, c.dialect, err)
	}
}

func (c *caller) reply(reply toolhook.Reply) {
	body, err := reply.MarshalJSON()
	if err != nil {
		c.fail(asError(err))
		return
	}
	c.json(body)
}

// json sends body. A client that does not get it asks again or gives up.
func (c *caller) json(body []byte) { _ = c.write(http.StatusOK, "application/json", body) }

func (c *caller) write(status int, contentType string, body []byte) error {
	c.w.Header().Set("Content-Type", contentType)
	c.w.Header().Set("Content-Length", strconv.Itoa(len(body)))
	c.w.WriteHeader(status)
	return c.send(body)
}

func (c *caller) send(data []byte) error {
	control := http.NewResponseController(c.w)
	_ = control.SetWriteDeadline(time.Now().Add(transferTime))
	defer func() { _ = control.SetWriteDeadline(time.Time{}) }()
	if _, err := c.w.Write(data); err != nil {
		return err
	}
	if err := control.Flush(); !errors.Is(err, http.ErrNotSupported) {
		return err
	}
	return nil
}
