package adapter

import (
	"bytes"
	"context"
	"io"
	"os"
	"slices"
	"strings"
	"sync"
	"time"
	"unicode"

	"github.com/rs/zerolog"

	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/internal/redact"
)

// Host is what interpose lends to the programs that it runs. The zero value
// logs nothing and has no judge.
type Host struct {
	// Log gets what they print.
	Log zerolog.Logger
	// Secrets are our keys, besides the judge's and those in INTERPOSE_*_KEY
	// variables. None of them gets into an environment, an error or the log.
	Secrets []string
	Judge   Judge

	judgeClient judgeClients  // set by connect
	grace       time.Duration // for tests
}

func isOurKey(name string) bool {
	return strings.HasPrefix(name, "INTERPOSE_") && strings.HasSuffix(name, "_KEY")
}

func (h Host) secrets() []string {
	all := append(slices.Clone(h.Secrets), h.Judge.Key)
	for _, entry := range os.Environ() {
		if name, value, _ := strings.Cut(entry, "="); isOurKey(name) {
			all = append(all, value)
		}
	}
	return all
}

// env is this process's environment without our keys, under whatever name. An
// interceptor is the user's own program, and needs the user's other variables.
func (h Host) env() []string {
	secrets := h.secrets()
	return slices.DeleteFunc(os.Environ(), func(entry string) bool {
		name, value, _ := strings.Cut(entry, "=")
		return isOurKey(name) || slices.ContainsFunc(secrets, func(secret string) bool {
			// A short key, such as "test", is a placeholder, and may be part of any path.
			return len(secret) >= 6 && value == secret || len(secret) >= 12 && strings.Contains(value, secret)
		})
	})
}

func (h Host) warn(text string) { h.Log.Warn().Msg(h.redact(text)) }

func (h Host) redact(text string) string { return redact.Secrets(text, h.secrets()...) }

// cleanError is an error with the secrets removed from its text.
type cleanError struct {
	text  string
	cause error
}

func (e cleanError) Error() string { return e.text }
func (e cleanError) Unwrap() error { return e.cause }

func (h Host) clean(err error) error {
	if err == nil {
		return nil
	}
	return cleanError{h.redact(err.Error()), err}
}

func (h Host) cleanErrors(in interception.Interceptor) interception.Interceptor {
	in.OnStart, in.OnError, in.OnEnd = observer(h, in.OnStart), observer(h, in.OnError), observer(h, in.OnEnd)
	in.OnRequest, in.OnResponse = decider(h, in.OnRequest), decider(h, in.OnResponse)
	in.OnToolCall, in.OnToolResult = decider(h, in.OnToolCall), decider(h, in.OnToolResult)
	return in
}

func observer[E any](h Host, f func(context.Context, E) error) func(context.Context, E) error {
	if f == nil {
		return nil
	}
	return func(ctx context.Context, e E) error { return h.clean(f(ctx, e)) }
}

func decider[E any](h Host, f func(context.Context, E) ([]interception.Action, error)) func(context.Context, E) ([]interception.Action, error) {
	if f == nil {
		return nil
	}
	return func(ctx context.Context, e E) ([]interception.Action, error) {
		actions, err := f(ctx, e)
		return actions, h.clean(err)
	}
}

// maxLogLine is how much of one printed line reaches the log.
const maxLogLine = 8 << 10

// output returns a writer that logs each line.
func (h Host) output(name string) io.Writer { return &lineLog{host: h, name: h.redact(name)} }

type lineLog struct {
	host Host
	name string
	mu   sync.Mutex
	line []byte
}

func (l *lineLog) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for piece := range bytes.Lines(p) {
		l.line = append(l.line, piece[:min(len(piece), maxLogLine-len(l.line))]...)
		if piece[len(piece)-1] != '\n' {
			break
		}
		// A handler may print a model's text, which must not steer the terminal.
		text := strings.Map(func(r rune) rune {
			if unicode.IsControl(r) {
				return ' '
			}
			return r
		}, string(l.line))
		if text = strings.TrimRight(text, " "); text != "" {
			l.host.Log.Info().Msg(l.name + ": " + l.host.redact(text))
		}
		l.line = l.line[:0]
	}
	return len(p), nil
}
