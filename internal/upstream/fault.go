package upstream

import (
	"cmp"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"strconv"
	"strings"
	"time"
	"unicode"

	"github.com/interpose/interpose/internal/dialect"
	"github.com/interpose/interpose/internal/redact"
)

// fault is the failure of one request. Its text may hold the key.
type fault struct {
	url    string
	status int // 0 if the server gave none, or a success
	text   string
	code   string // the server's name for it, if any
	cure   string

	passing    bool // the same request may succeed later
	down       bool // the server as a whole is not serving
	ofSample   bool // the model answered, and the server could not parse that
	reported   bool // it is an error that came with the status 200
	retryAfter time.Duration

	// An aborted reply comes with its beginning, under token capture. If the engine
	// does not say that it aborted it, it mayBeWhole.
	aborted, mayBeWhole bool
	beginning           *capture
}

func (f *fault) Error() string {
	var b strings.Builder
	b.WriteString(f.url)
	if f.status != 0 {
		fmt.Fprintf(&b, ": status %d", f.status)
	}
	b.WriteString(": " + f.text)
	if f.cure != "" {
		return strings.TrimRight(b.String(), ".") + ". " + f.cure
	}
	return b.String()
}

func asFault(err error) *fault {
	f, _ := errors.AsType[*fault](err)
	return f
}

func connectionFault(err error) *fault {
	f := &fault{text: err.Error(), passing: true}
	_, untrusted := errors.AsType[*tls.CertificateVerificationError](err)
	_, plain := errors.AsType[tls.RecordHeaderError](err)
	switch op, _ := errors.AsType[*net.OpError](err); {
	case untrusted:
		f.passing, f.cure = false, "To trust a private authority, set SSL_CERT_FILE."
	case plain:
		f.passing, f.cure = false, "Use http:// in --model-url."
	case op != nil && (op.Op == "dial" || op.Op == "proxyconnect"):
		f.down, f.cure = true, "Start the model server, or correct --model-url."
	}
	return f
}

func statusFault(resp *http.Response, body []byte) *fault {
	f := &fault{status: resp.StatusCode, retryAfter: retryAfter(resp.Header)}
	f.text, f.code = errorText(body)
	f.text = cmp.Or(f.text, http.StatusText(f.status))
	f.classify()
	return f
}

func (f *fault) classify() {
	_, f.ofSample = unparsable().find(f.code + " " + f.text)
	switch s := f.status; {
	case f.overflow() != nil, f.code == "insufficient_quota":
	case s == http.StatusBadGateway, s == http.StatusServiceUnavailable, s == http.StatusGatewayTimeout:
		f.passing, f.down = true, true
	case s == 0, s == http.StatusRequestTimeout, s == http.StatusTooManyRequests, s >= 500 && s != http.StatusNotImplemented:
		f.passing = true
	case s == http.StatusUnauthorized, s == http.StatusForbidden:
		f.cure = "Check INTERPOSE_MODEL_KEY."
	case s == http.StatusNotFound:
		f.cure = "Check --model-url and --model."
	case s/100 == 3:
		f.cure = "Redirects are not followed: put the final address in --model-url."
	}
}

// replyFault is for a reply that began well and was cut, garbled or ended in an error.
func replyFault(err error) *fault {
	if f := asFault(err); f != nil {
		return f
	}
	f := &fault{text: err.Error()}
	if e, ok := errors.AsType[*dialect.Error](err); ok {
		f.text, f.code, f.reported = e.Message, e.Code, true
		if e.Kind == dialect.Overflow {
			f.code = overflowCode
		}
		// A 5xx that a reply reports of itself says nothing of the server as a whole.
		if e.Kind == dialect.Upstream && e.Status/100 == 4 {
			f.status = e.Status
		}
	}
	f.classify()
	return f
}

// errorText reads the error bodies of OpenAI, Anthropic, the engines and FastAPI.
func errorText(body []byte) (text, code string) {
	var flat struct {
		Error, Detail json.RawMessage
		Message, Type string
		Code          any
	}
	if err := json.Unmarshal(body, &flat); err != nil {
		if json.Unmarshal(body, &text) != nil {
			text = string(body)
		}
		return strings.TrimSpace(text), ""
	}
	switch {
	case flat.Message != "":
		code, _ = flat.Code.(string)
		return flat.Message, cmp.Or(code, flat.Type)
	case flat.Error != nil:
		return errorText(flat.Error)
	case flat.Detail != nil:
		return errorText(flat.Detail)
	}
	return string(body), ""
}

func retryAfter(h http.Header) time.Duration {
	const day = 24 * 60 * 60
	if ms, err := strconv.ParseFloat(h.Get("Retry-After-Ms"), 64); err == nil && ms > 0 {
		return time.Duration(min(ms/1000, day) * float64(time.Second))
	}
	if s, err := strconv.ParseFloat(h.Get("Retry-After"), 64); err == nil && s > 0 {
		return time.Duration(min(s, day) * float64(time.Second))
	}
	if at, err := http.ParseTime(h.Get("Retry-After")); err == nil {
		return max(0, time.Until(at))
	}
	return 0
}

const maxErrorText = 2000

// clean returns a server's text as it may be stored, logged and shown to a
// harness: on one line, of bounded length, and without the key.
func (c *Client) clean(text string) string {
	text = strings.Map(func(r rune) rune {
		if unicode.IsControl(r) {
			return ' '
		}
		return r
	}, redact.Secrets(text, c.cfg.Key))
	if len(text) > maxErrorText {
		return strings.ToValidUTF8(text[:maxErrorText], "") + "…"
	}
	return text
}

// public returns f as the error of a model call.
func (c *Client) public(f *fault) *dialect.Error {
	shown := *f
	shown.text, shown.cure = c.clean(f.text), cureFor(c.alias, f.cure)
	if e := f.overflow(); e != nil {
		e.Message = shown.text
		return e
	}
	e := &dialect.Error{Kind: dialect.Upstream, Status: f.status, Message: shown.Error(), RetryAfter: f.retryAfter}
	if e.Status < 400 {
		e.Status = http.StatusBadGateway
	}
	return e
}
