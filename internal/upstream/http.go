package upstream

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"math"
	"net"
	"net/http"
	"sync"
	"time"

	"github.com/interpose/interpose/internal/dialect"
	"github.com/interpose/interpose/internal/rawjson"
)

const (
	maxReply = 64 << 20
	// Expert routing takes up to 2 KB for each token of the context.
	maxReplyWithTokens = 512 << 20
	maxErrorBody       = 64 << 10

	dialTimeout  = 5 * time.Second
	checkTimeout = 5 * time.Second // for listing models and checking health
)

// newTransport is used without an http.Client, so no redirect is ever followed
// and the key reaches the configured servers only.
func newTransport() *http.Transport {
	dialer := &net.Dialer{Timeout: dialTimeout}
	return &http.Transport{
		Proxy: http.ProxyFromEnvironment,
		DialContext: func(ctx context.Context, network, addr string) (net.Conn, error) {
			conn, err := dialer.DialContext(ctx, network, addr)
			if err != nil {
				return nil, err
			}
			return bulkConn{conn}, nil
		},
		ForceAttemptHTTP2:   true,
		DisableCompression:  true,
		MaxIdleConnsPerHost: 1 << 16,
		IdleConnTimeout:     90 * time.Second,
		TLSHandshakeTimeout: 2 * dialTimeout,
	}
}

type standInKey struct{}

// WithStandIn returns a context under which [Connect] makes a client that sends its
// plain HTTP requests to server, and not to the network. It is for tests/simulation,
// whose fake clock stands still while a socket is open.
func WithStandIn(ctx context.Context, server http.RoundTripper) context.Context {
	return context.WithValue(ctx, standInKey{}, server)
}

// bulkConn writes a request body 256 KB at a time from a pooled buffer, where
// net.TCPConn would allocate 32 KB and make eight times the system calls.
type bulkConn struct{ net.Conn }

var writeBuffers = sync.Pool{New: func() any { return new([256 << 10]byte) }}

func (c bulkConn) ReadFrom(r io.Reader) (int64, error) {
	buf := writeBuffers.Get().(*[256 << 10]byte)
	defer writeBuffers.Put(buf)
	return io.CopyBuffer(struct{ io.Writer }{c.Conn}, r, buf[:])
}

// pieces reads the concatenation of its strings, filling each buffer that it is given.
type pieces struct {
	current string
	rest    []string
}

func (p *pieces) Read(buf []byte) (n int, err error) {
	for n < len(buf) {
		if p.current == "" {
			if len(p.rest) == 0 {
				return n, io.EOF
			}
			p.current, p.rest = p.rest[0], p.rest[1:]
		}
		copied := copy(buf[n:], p.current)
		p.current, n = p.current[copied:], n+copied
	}
	return n, nil
}

func (*pieces) Close() error { return nil }

// request is a POST of body, or a GET if there is none.
type request struct {
	url     string
	dialect dialect.Dialect // nil for a route of the server's own
	header  http.Header
	body    []string
	timeout time.Duration // the configured one if zero
}

func (c *Client) newRequest(ctx context.Context, r request) (*http.Request, error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, r.url, nil)
	if err != nil {
		return nil, err
	}
	maps.Copy(req.Header, r.header)
	req.Header.Set("User-Agent", "interpose")
	if c.cfg.Key != "" {
		// Gateways take it here, whatever the dialect. Google would take it for an OAuth token.
		if r.dialect != dialect.Gemini {
			dialect.Chat.SetKey(req.Header, c.cfg.Key)
		}
		if r.dialect != nil {
			r.dialect.SetKey(req.Header, c.cfg.Key)
		}
	}
	if r.body != nil {
		req.Method = http.MethodPost
		req.Header.Set("Content-Type", "application/json")
		req.GetBody = func() (io.ReadCloser, error) { return &pieces{rest: r.body}, nil }
		req.Body = &pieces{rest: r.body}
		for _, piece := range r.body {
			req.ContentLength += int64(len(piece))
		}
	}
	return req, nil
}

// send makes one request and gives a successful response to read. Any error is a *fault.
func (c *Client) send(ctx context.Context, r request, read func(*http.Response) error) error {
	timeout := cmp.Or(r.timeout, c.cfg.Timeout)
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	req, err := c.newRequest(ctx, r)
	if err != nil {
		return &fault{url: r.url, text: err.Error()}
	}
	resp, err := c.transport.RoundTrip(req)
	var f *fault
	if err != nil {
		f = connectionFault(err)
	} else {
		defer resp.Body.Close()
		f = c.receive(resp, read)
		if f == nil {
			return nil
		}
		c.knowOverflow(f)
	}
	if errors.Is(ctx.Err(), context.DeadlineExceeded) {
		f = &fault{status: http.StatusGatewayTimeout, passing: true, text: fmt.Sprintf("no whole reply within %s", timeout)}
		if r.timeout == 0 {
			f.cure = "If the model is that slow, raise --model-timeout."
		}
	}
	f.url = r.url
	return f
}

func (c *Client) receive(resp *http.Response, read func(*http.Response) error) *fault {
	if resp.StatusCode/100 != 2 {
		body, _ := io.ReadAll(io.LimitReader(resp.Body, maxErrorBody)) // a part will do
		return statusFault(resp, body)
	}
	limited := &limitedBody{resp.Body, c.maxReply}
	resp.Body = limited
	err := read(resp)
	switch {
	case limited.left < 0:
		return &fault{text: fmt.Sprintf("the reply is longer than %d MB", c.maxReply>>20)}
	case err != nil:
		return replyFault(err)
	}
	return nil
}

type limitedBody struct {
	io.ReadCloser
	left int64
}

func (b *limitedBody) Read(p []byte) (int, error) {
	if b.left < 0 {
		return 0, errors.New("reply too long")
	}
	n, err := b.ReadCloser.Read(p)
	b.left -= int64(n)
	return n, err
}

// drain reads the end of a stream whose last event has come, so that its
// connection can be used again. It does not wait long for a server that keeps it open.
func drain(resp *http.Response) {
	timer := time.AfterFunc(100*time.Millisecond, func() { resp.Body.Close() })
	defer timer.Stop()
	_, _ = io.CopyN(io.Discard, resp.Body, 4096) // the reply is whole without it
}

// fetch is send for a reply that is read whole.
func (c *Client) fetch(ctx context.Context, r request, read func(body []byte) error) error {
	return c.send(ctx, r, func(resp *http.Response) error { return readWhole(resp, read) })
}

// fetchJSON is fetch for a reply that must be JSON.
func (c *Client) fetchJSON(ctx context.Context, r request, read func(rawjson.Value) error) error {
	return c.fetch(ctx, r, asJSON(read))
}

func asJSON(read func(rawjson.Value) error) func(body []byte) error {
	return func(body []byte) error {
		v, err := rawjson.Parse(body)
		if err != nil {
			return fmt.Errorf("the reply is not valid JSON: %w", err)
		}
		return read(v)
	}
}

const maxPooledReply = 16 << 20

var replyBuffers = sync.Pool{New: func() any { return new(bytes.Buffer) }}

func release(buf *bytes.Buffer) {
	if buf.Reset(); buf.Cap() <= maxPooledReply {
		replyBuffers.Put(buf)
	}
}

// readWhole gives read the response's body, which it must not keep.
func readWhole(resp *http.Response, read func(body []byte) error) error {
	return readWholeOr(resp, math.MaxInt64, read, nil)
}

// readWholeOr is readWhole, except that a body of long bytes or more goes through shorten first.
func readWholeOr(resp *http.Response, long int64, read func(body []byte) error, shorten func(io.Reader, *bytes.Buffer) error) error {
	buf := replyBuffers.Get().(*bytes.Buffer)
	defer release(buf)
	buf.Grow(int(min(resp.ContentLength, long, maxPooledReply/2)) + bytes.MinRead)
	size, err := buf.ReadFrom(io.LimitReader(resp.Body, long))
	if err != nil {
		return err
	}
	if size < long {
		return read(buf.Bytes())
	}
	short := replyBuffers.Get().(*bytes.Buffer)
	defer release(short)
	if err := shorten(io.MultiReader(buf, resp.Body), short); err != nil {
		return err
	}
	return read(short.Bytes())
}
