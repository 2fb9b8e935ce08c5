// Package dialects tests the three APIs through a whole server and a real store,
// with traffic shaped like Claude Code's and Codex's and a scripted upstream.
package dialects

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"sync"
	"testing"

	ic "github.com/interpose/interpose/interception"
	dt "github.com/interpose/interpose/internal/dialect/dialecttest"
	"github.com/interpose/interpose/storage"
	"github.com/interpose/interpose/trace"
)

// mode is one way for an agent to reach its model.
type mode struct {
	api            *dt.API
	native, stream bool
}

// upstream returns the API that the model is spoken to in.
func (m mode) upstream() *dt.API {
	if m.native {
		return m.api
	}
	return dt.Chat
}

// everyMode runs a test translated and native, streamed and not, in the given
// APIs or else in all.
func everyMode(t *testing.T, test func(*testing.T, mode), apis ...*dt.API) {
	if apis == nil {
		apis = dt.APIs
	}
	for _, api := range apis {
		for i := range 4 {
			m := mode{api, i&1 != 0, i&2 != 0}
			t.Run(fmt.Sprintf("%s,native=%t,stream=%t", api.Name, m.native, m.stream), func(t *testing.T) { test(t, m) })
		}
	}
}

// rollout is one open rollout, with the agent before it and the model behind it.
type rollout struct {
	mode
	t       *testing.T
	agent   *dt.Agent
	db, url string
	store   *storage.Store
	session *ic.Session

	mu       sync.Mutex
	model    func(w http.ResponseWriter, request dt.Object)
	requests []dt.Object
}

func open(t *testing.T, m mode, cfg ic.Config, opts ic.Options) *rollout {
	t.Helper()
	r := &rollout{mode: m, t: t, agent: m.api.NewAgent("Be brief.", "Fix it.", m.stream), db: filepath.Join(t.TempDir(), "trace.db")}
	model := httptest.NewServer(http.HandlerFunc(r.serveModel))
	r.store = must(storage.Open(r.db, storage.Options{}))
	cfg.Store, cfg.Model = r.store, ic.Model{URLs: []string{model.URL}, Native: m.native, Stream: m.stream, Retries: -1, FinishReasons: cfg.Model.FinishReasons}
	server := must(ic.NewServer(t.Context(), cfg))
	proxy := httptest.NewServer(server)
	t.Cleanup(func() {
		server.Close(context.Background())
		proxy.Close()
		model.Close()
		r.store.Close()
	})
	r.session = must(server.Open(t.Context(), opts))
	r.url = proxy.URL + r.session.Path()
	return r
}

func (r *rollout) serveModel(w http.ResponseWriter, req *http.Request) {
	if req.URL.RequestURI() != r.upstream().RouteFor("asked-for", r.stream) {
		http.NotFound(w, req)
		return
	}
	request := dt.Parse(must(io.ReadAll(req.Body)))
	r.mu.Lock()
	r.requests = append(r.requests, request)
	model := r.model
	r.mu.Unlock()
	model(w, request)
}

func (r *rollout) setModel(model func(http.ResponseWriter, dt.Object)) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.model = model
}

func (r *rollout) say(w http.ResponseWriter, t dt.Turn) {
	w.Header().Set("Content-Type", map[bool]string{false: "application/json", true: "text/event-stream"}[r.stream])
	w.Write(r.upstream().Reply(t, r.stream))
}

// send posts a body below the rollout's URL. header holds names and values in turn.
func (r *rollout) send(path string, body []byte, header ...string) *http.Response {
	req := must(http.NewRequestWithContext(r.t.Context(), http.MethodPost, r.url+path, bytes.NewReader(body)))
	req.Header.Set("X-Api-Key", r.session.Key())
	for pair := range slices.Chunk(header, 2) {
		req.Header.Set(pair[0], pair[1])
	}
	response := must(http.DefaultClient.Do(req))
	r.t.Cleanup(func() { response.Body.Close() })
	return response
}

// ask sends an agent's next request, and returns the reply that must come.
func (r *rollout) ask(a *dt.Agent, header ...string) []byte {
	response := r.send(a.Route(), a.Body(), header...)
	body := must(io.ReadAll(response.Body))
	if response.StatusCode != http.StatusOK {
		panic(fmt.Sprintf("%s: %s: %s", r.t.Name(), response.Status, body))
	}
	return body
}

// turn lets the agent ask once, and the model give these replies in turn.
func (r *rollout) turn(replies ...dt.Turn) dt.Turn {
	next := make(chan dt.Turn, len(replies))
	for _, t := range replies {
		next <- t
	}
	close(next)
	r.setModel(func(w http.ResponseWriter, _ dt.Object) { r.say(w, <-next) })
	return r.agent.Accept(r.ask(r.agent))
}

// sent returns the upstream's nth request. A negative n counts from the end.
func (r *rollout) sent(n int) dt.Object {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.requests[(n+len(r.requests))%len(r.requests)]
}

// extends checks that each request to the upstream began with all of the one before.
func (r *rollout) extends() {
	r.t.Helper()
	for n := 1; n < len(r.requests); n++ {
		before, after := dt.List(r.sent(n-1), r.upstream().History), dt.List(r.sent(n), r.upstream().History)
		equal(r.t, fmt.Sprint("start of request ", n), after[:min(len(before), len(after))], before)
	}
}

func (r *rollout) seal() *trace.Trace {
	must(r.session.Seal(r.t.Context(), trace.Ending{Status: trace.Completed}))
	return must(r.store.Trace(r.session.ID()))
}

// chain checks that a trace is one branch, and describes each of its nodes.
func chain(t *testing.T, tr *trace.Trace) (lines []string) {
	t.Helper()
	if len(tr.Path(len(tr.Nodes)-1)) != len(tr.Nodes) {
		t.Errorf("the trace forks: %s", dt.JSON(tr.Nodes))
	}
	for _, n := range tr.Nodes {
		m := n.Message
		words := []string{string(n.Origin), string(m.Role), m.ToolCallID, m.Reasoning, m.Text()}
		for _, c := range m.ToolCalls {
			words = append(words, c.ID, c.Name, c.Arguments)
		}
		lines = append(lines, strings.Join(slices.DeleteFunc(words, func(s string) bool { return s == "" }), "|"))
	}
	return lines
}

func bash(id, command string) trace.ToolCall {
	return trace.ToolCall{ID: id, Name: "bash", Arguments: string(dt.JSON(dt.Object{"command": command}))}
}

func calling(calls ...trace.ToolCall) dt.Turn { return dt.Turn{Calls: calls} }

// noCurl answers every call of curl with text.
func noCurl(text string) ic.Config {
	return ic.Config{Interceptors: []ic.Interceptor{{Name: "no-curl", OnToolCall: func(_ context.Context, c *ic.Call) ([]ic.Action, error) {
		if strings.Contains(c.RawArguments, "curl") {
			return []ic.Action{ic.ToolMessage{ID: c.ID, Content: trace.Text(text)}}, nil
		}
		return nil, nil
	}}}}
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func equal[T any](t *testing.T, what string, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Errorf("%s:\n got %#v\nwant %#v", what, got, want)
	}
}

// count returns how often a string occurs in decoded JSON as a whole value.
func count(v any, s string) int { return bytes.Count(dt.JSON(v), dt.JSON(s)) }
