package dialect

import (
	"cmp"
	"math"
	"net/http"
	"strconv"
	"time"
)

// Kind says what went wrong, in terms that every dialect can express.
type Kind int

// The kinds of error.
const (
	Invalid      Kind = iota // the request is malformed, or asks for what is not supported
	Unauthorized             // wrong key
	NotFound
	TooLarge
	Busy       // try again later
	Ended      // the rollout is over; no client may retry
	Overflow   // the prompt does not fit the model's context
	Upstream   // the model server failed or refused
	Unparsable // the model server could not parse what the model wrote
)

// Error is an error for a harness.
type Error struct {
	Kind Kind
	// Status is the upstream's, for that kind. Zero means that it gave none.
	Status int
	// Message is whole by itself; Param names the field again for programs.
	Message, Param string
	RetryAfter     time.Duration
	// Code is the upstream's name for an error that it sent within a reply.
	Code string
	// Tokens and Limit are the sizes of an Overflow, if they are known.
	Tokens, Limit int
}

func (e *Error) Error() string { return e.Message }

func invalid(param, problem string) *Error {
	return &Error{Kind: Invalid, Param: param, Message: param + ": " + problem}
}

// status returns the HTTP status that means e to any client.
func (e *Error) status() int {
	switch e.Kind {
	case Unauthorized:
		return http.StatusUnauthorized
	case NotFound:
		return http.StatusNotFound
	case TooLarge:
		return http.StatusRequestEntityTooLarge
	case Busy:
		return http.StatusTooManyRequests
	case Ended:
		return http.StatusGone
	case Upstream:
		if e.Status >= 400 && e.Status < 600 {
			return e.Status
		}
		return http.StatusBadGateway
	}
	return http.StatusBadRequest
}

// passing reports whether the same request might succeed later.
func (e *Error) passing() bool {
	s := e.status()
	return s >= 500 || s == http.StatusTooManyRequests || s == http.StatusRequestTimeout
}

// WriteError answers a request that could not be read with e.
func WriteError(w http.ResponseWriter, d Dialect, e *Error) {
	status := e.status()
	if d == Responses && (e.Kind == Ended || e.Kind == Upstream && !e.passing()) {
		status = http.StatusBadRequest // Codex retries every other status
	}
	writeError(w, d, e, status)
}

// WriteError answers the request with e. A harness that [Habits.AltersRefusedRequests]
// can satisfy a native upstream that way, and no other, so for the rest it gets a 424.
func (r *Request) WriteError(w http.ResponseWriter, e *Error) {
	s := e.status()
	provokes := s == http.StatusBadRequest || s == http.StatusNotFound || s == http.StatusUnprocessableEntity
	if r.Habits.AltersRefusedRequests && provokes && e.Kind != Overflow && !r.relayed.Load() {
		writeError(w, r.Dialect, e, http.StatusFailedDependency)
		return
	}
	WriteError(w, r.Dialect, e)
}

func writeError(w http.ResponseWriter, d Dialect, e *Error, status int) {
	h := w.Header()
	h.Set("Content-Type", "application/json")
	if !e.passing() {
		h.Set("X-Should-Retry", "false")
	} else if e.RetryAfter > 0 || e.Kind == Busy {
		h.Set("Retry-After", strconv.Itoa(int(math.Ceil(cmp.Or(e.RetryAfter, time.Second).Seconds()))))
	}
	w.WriteHeader(status)
	_, _ = w.Write(d.errorBody(e)) // the client may have gone
}

// StreamError returns the event that ends a started stream with e.
func (r *Request) StreamError(e *Error) []byte { return r.Dialect.streamError(r, e) }
