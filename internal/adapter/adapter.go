// Package adapter turns each kind of interceptor that the command line can name
// into [interception.Interceptor] values. docs/interceptors.md describes the kinds.
package adapter

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/internal/adapter/envelope"
	"github.com/interpose/interpose/internal/adapter/hooks"
	"github.com/interpose/interpose/internal/adapter/oneshot"
	"github.com/interpose/interpose/internal/adapter/policy"
	"github.com/interpose/interpose/internal/adapter/worker"
	"github.com/interpose/interpose/internal/textfile"
)

// Load starts the interceptors that specs name, and returns them in that order,
// under unique names, with a function that ends their processes. ctx bounds only
// the start.
func Load(ctx context.Context, specs []string, host Host) ([]interception.Interceptor, func(), error) {
	loaded, err := LoadAll(ctx, specs, "", host)
	return loaded.Interceptors, loaded.Close, err
}

// Loaded is what [LoadAll] has started.
type Loaded struct {
	// Interceptors has those of the environment last.
	Interceptors []interception.Interceptor
	// Environment is nil if none was named.
	Environment *interception.Environment
	// Close ends their processes.
	Close func()
}

// LoadAll is [Load] for interceptors and the SPEC of an environment, which may be empty.
func LoadAll(ctx context.Context, specs []string, environment string, host Host) (Loaded, error) {
	host, err := host.connect(ctx)
	if err != nil {
		return Loaded{}, err
	}
	l := &loader{host: host, taken: map[string]bool{}}
	for _, text := range specs {
		if err := l.add(ctx, text); err != nil {
			l.close()
			return Loaded{}, l.host.clean(about("interceptor", text, err))
		}
	}
	loaded := Loaded{Close: l.close}
	if environment != "" {
		if err := l.addEnvironment(ctx, environment, &loaded); err != nil {
			l.close()
			return Loaded{}, l.host.clean(about("environment", environment, err))
		}
	}
	loaded.Interceptors = l.loaded
	return loaded, nil
}

// about names the SPEC in an error, unless the error starts with its file.
func about(what, text string, err error) error {
	if files := Files([]string{text}); len(files) > 0 && strings.HasPrefix(err.Error(), files[0]+":") {
		return fmt.Errorf("%s %w", what, err)
	}
	return fmt.Errorf("%s %s: %w", what, text, err)
}

type loader struct {
	host    Host
	loaded  []interception.Interceptor
	taken   map[string]bool
	workers []*worker.Worker
}

func (l *loader) close() {
	for _, w := range l.workers {
		w.Close()
	}
	l.host.judgeClient.Close()
}

func (l *loader) add(ctx context.Context, text string) error {
	s, err := parseSpec(text)
	if err != nil {
		return err
	}
	host, header := l.host, http.Header{}
	if s.tokenEnv != "" {
		token := os.Getenv(s.tokenEnv)
		if token == "" {
			return fmt.Errorf("the variable %s is not set", s.tokenEnv)
		}
		header.Set("Authorization", "Bearer "+token)
		host.Secrets = append(slices.Clip(host.Secrets), token)
	}
	found, err := l.open(ctx, s, &host, header)
	if err != nil {
		return err
	}
	return l.enlist(s, host, found)
}

// enlist adds what a spec's target has, under its options and with names of their own.
func (l *loader) enlist(s *spec, host Host, found []interception.Interceptor) error {
	before := len(l.loaded)
	for _, in := range found {
		if in = s.apply(in, len(found) > 1); !handlesAny(in) {
			continue
		}
		if l.taken[in.Name] && s.name != "" {
			return fmt.Errorf("another interceptor is named %q", in.Name)
		}
		in.Name = host.redact(in.Name)
		for n, base := 2, in.Name; l.taken[in.Name]; n++ {
			in.Name = fmt.Sprintf("%s#%d", base, n)
		}
		l.taken[in.Name] = true
		l.loaded = append(l.loaded, host.cleanErrors(in))
	}
	if len(l.loaded) == before && len(found) > 0 {
		return errors.New("it handles none of the events that events= names")
	}
	return nil
}

// open adds to host the secrets that the target brings.
func (l *loader) open(ctx context.Context, s *spec, host *Host, header http.Header) ([]interception.Interceptor, error) {
	switch s.kind {
	case policyFile, hooksFile:
		text, err := textfile.Read(s.target)
		if err != nil {
			return nil, err
		}
		if s.kind == policyFile {
			return policy.Parse(s.target, text, host.warn)
		}
		return hooks.Claude(s.target, text, hooks.Options{
			Env: host.env(), Header: header, Log: host.output(s.label()),
			Warn:   host.warn,
			Secret: func(value string) { host.Secrets = append(slices.Clip(host.Secrets), value) },
		})
	case webServer:
		call, err := oneshot.HTTP(s.target, header)
		if err != nil {
			return nil, err
		}
		return askEachTime(s, call)
	case command:
		return askEachTime(s, oneshot.Command([]string{"sh", "-c", s.target}, "", host.env(), host.output(s.label())))
	}
	w, err := startWorker(ctx, s, *host)
	if err != nil {
		return nil, err
	}
	l.workers = append(l.workers, w)
	found := interceptorsOf(w)
	if len(handlersFor(w, envelope.OnTool, envelope.OnUser)) > 0 {
		const cure = "its tools and its user are in force only with --environment"
		if found == nil {
			return nil, errors.New(cure)
		}
		host.warn(s.label() + ": " + cure)
	}
	if found == nil && s.kind == pythonFile {
		return nil, errors.New("it has no handlers; decorate a function, as with @interpose.on_tool_call")
	} else if found == nil {
		return nil, errors.New("its greeting lists no handlers")
	}
	return found, nil
}

func interceptorsOf(w *worker.Worker) (found []interception.Interceptor) {
	peer := &envelope.Peer{Ask: w.Ask}
	for _, h := range handlersFor(w, envelope.Events...) {
		in := peer.Interceptor(h.Name, []string{h.Event})
		in.Name, in.Priority, in.Timeout, in.OnFailure = h.Name, h.Priority, seconds(h.Timeout), h.OnFailure
		found = append(found, in)
	}
	return found
}

func handlersFor(w *worker.Worker, events ...string) []worker.Handler {
	return slices.DeleteFunc(slices.Clone(w.Handlers), func(h worker.Handler) bool { return !slices.Contains(events, h.Event) })
}

func askEachTime(s *spec, call oneshot.Func) ([]interception.Interceptor, error) {
	if s.agentsam != nil {
		return hooks.AgentSam(s.agentsam, call, s.kind == command)
	}
	peer := &envelope.Peer{Ask: func(ctx context.Context, e *envelope.Event) (*envelope.Answer, error) {
		if state, ok := e.Source.State.Load(s); ok {
			e.State, _ = state.(json.RawMessage)
		}
		e.Complete()
		line, err := envelope.Line(e)
		if err != nil {
			return nil, err
		}
		out, err := call(ctx, line)
		if err != nil {
			return nil, err
		}
		answer, err := envelope.ParseAnswer(out)
		if err == nil && answer.State != nil {
			e.Source.State.Store(s, answer.State)
		}
		return answer, err
	}}
	return []interception.Interceptor{peer.Interceptor("", envelope.Events)}, nil
}

func startWorker(ctx context.Context, s *spec, host Host) (*worker.Worker, error) {
	warn := func(text string) { host.warn(s.label() + ": " + text) }
	opts := worker.Options{Count: s.workers, Judge: host.judge, Warn: warn, Grace: host.grace}
	switch s.kind {
	case socket:
		opts.Dial = worker.Socket(s.target)
	case process:
		opts.Dial = worker.Process([]string{"sh", "-c", s.target}, host.env(), host.output(s.label()))
	default:
		source, err := textfile.Read(s.target)
		if err != nil {
			return nil, err
		}
		file, err := filepath.Abs(s.target)
		if err != nil {
			return nil, err
		}
		opts.Dial = worker.Python(cmp.Or(s.python, os.Getenv("INTERPOSE_PYTHON"), "python3"), file, source, host.env(), host.output(s.label()))
	}
	return worker.Start(ctx, opts)
}

func seconds(s float64) time.Duration { return time.Duration(s * float64(time.Second)) }

func handlesAny(in interception.Interceptor) bool {
	return in.OnStart != nil || in.OnRequest != nil || in.OnResponse != nil || in.OnToolCall != nil ||
		in.OnToolResult != nil || in.OnError != nil || in.OnEnd != nil
}
