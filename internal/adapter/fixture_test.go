package adapter

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/internal/proc"
	"github.com/interpose/interpose/internal/scripted"
	"github.com/interpose/interpose/storage"
	"github.com/interpose/interpose/trace"
)

// ourKey is in the environment of every test, under our name for it and under another.
const ourKey = "our-model-key-0123"

func TestMain(m *testing.M) {
	// A version manager's shim takes longer to start than Python does.
	if out, err := exec.Command("python3", "-c", "import sys; print(sys.executable)").Output(); err == nil {
		os.Setenv("PATH", filepath.Dir(strings.TrimSpace(string(out)))+":"+os.Getenv("PATH"))
	}
	os.Setenv("INTERPOSE_MODEL_KEY", ourKey)
	os.Setenv("COPY_OF_KEY", "Bearer "+ourKey)
	os.Setenv("GUARD_TOKEN", "users-own-token")
	os.Setenv("PYTHONDONTWRITEBYTECODE", "1")
	// A hand-made rollout is never sealed, so its transcript would stay.
	scratch, _ := os.MkdirTemp("", "a")
	os.Setenv("TMPDIR", scratch)
	code := m.Run()
	os.RemoveAll(scratch)
	os.Exit(code)
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func abs(path string) string {
	path, _ = filepath.Abs(path)
	return path
}

// background starts a program for the length of the test, and returns its first line.
func background(t *testing.T, argv ...string) string {
	t.Helper()
	cmd := exec.Command(argv[0], argv[1:]...)
	cmd.Env = append(os.Environ(), "PYTHONPATH="+abs("../../python"), "TMPDIR="+t.TempDir())
	stdin, _ := cmd.StdinPipe()
	stdout, _ := cmd.StdoutPipe()
	p, err := proc.Start(cmd)
	must(t, err)
	t.Cleanup(func() {
		stdin.Close()
		p.End()
	})
	line, err := bufio.NewReader(stdout).ReadString('\n')
	must(t, err)
	return strings.TrimSpace(line)
}

// world is a real server and store, with a model that does what each prompt says.
type world struct {
	t      testing.TB
	store  *storage.Store
	server *interception.Server
	model  *scripted.Model
	mu     sync.Mutex
	steps  []scripted.Step
}

func newWorld(t testing.TB, interceptors ...interception.Interceptor) *world {
	t.Helper()
	w := &world{t: t}
	w.model = &scripted.Model{Record: true, Next: func(scripted.Request) (step scripted.Step) {
		w.mu.Lock()
		defer w.mu.Unlock()
		if len(w.steps) == 0 {
			return scripted.Step{Say: "Done."}
		}
		step, w.steps = w.steps[0], w.steps[1:]
		return step
	}}
	upstream := httptest.NewServer(w.model)
	var err error
	w.store, err = storage.Open(filepath.Join(t.TempDir(), "trace.db"), storage.Options{})
	must(t, err)
	w.server, err = interception.NewServer(t.Context(), interception.Config{
		Store: w.store, Model: interception.Model{URLs: []string{upstream.URL}, Retries: -1}, Interceptors: interceptors,
	})
	must(t, err)
	t.Cleanup(func() {
		w.server.Close(context.Background())
		w.store.Close()
		upstream.Close()
	})
	return w
}

func (w *world) play(steps ...scripted.Step) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.steps = steps
}

func shell(commands ...string) (steps []scripted.Step) {
	for _, command := range commands {
		args, _ := json.Marshal(map[string]string{"command": command})
		steps = append(steps, tool("bash", string(args)))
	}
	return steps
}

func tool(name, arguments string) scripted.Step {
	return scripted.Step{Calls: []scripted.Call{{Name: name, Arguments: arguments}}}
}

// saw returns the model's last request, a message a line.
func (w *world) saw() string {
	requests := w.model.Requests()
	if len(requests) == 0 {
		return ""
	}
	var lines []string
	for _, m := range requests[len(requests)-1].Messages {
		lines = append(lines, strings.TrimSuffix(string(m.Role)+": "+m.Text(), ": "))
	}
	return strings.Join(lines, "\n")
}

// agent is a chat harness. Its tool gives back "ran " and its arguments.
type agent struct {
	*world
	*interception.Session
	history []trace.Message
	header  http.Header
	// ran holds the arguments of the calls that reached the harness.
	ran []string
}

func (w *world) open(task string) *agent {
	w.t.Helper()
	opts := interception.Options{}
	if task != "" {
		opts.Task = []byte(task)
	}
	session, err := w.server.Open(w.t.Context(), opts)
	must(w.t, err)
	return &agent{world: w, Session: session, header: http.Header{}}
}

func (a *agent) post(path string, body any) (int, []byte) {
	data, _ := json.Marshal(body)
	req := httptest.NewRequest(http.MethodPost, a.Path()+path, bytes.NewReader(data))
	req.Header = a.header.Clone()
	req.Header.Set("Authorization", "Bearer "+a.Key())
	rec := httptest.NewRecorder()
	a.server.ServeHTTP(rec, req)
	out, _ := io.ReadAll(rec.Body)
	return rec.Code, out
}

// say sends a prompt and runs the tool loop. It returns the last reply's text,
// or "ended".
func (a *agent) say(prompt ...trace.Message) string {
	for a.history = append(a.history, prompt...); ; {
		status, body := a.post("/v1/chat/completions", map[string]any{
			"model": "m", "messages": a.history,
			"tools": json.RawMessage(`[{"type":"function","function":{"name":"bash","parameters":{"type":"object"}}}]`),
		})
		var reply struct {
			Choices []struct{ Message trace.Message }
		}
		if json.Unmarshal(body, &reply); status != http.StatusOK {
			return "ended"
		}
		m := reply.Choices[0].Message
		if a.history = append(a.history, m); len(m.ToolCalls) == 0 {
			return m.Text()
		}
		for _, c := range m.ToolCalls {
			a.ran = append(a.ran, c.Arguments)
			a.history = append(a.history, trace.Message{Role: trace.Tool, ToolCallID: c.ID, Content: trace.Text("ran " + c.Arguments)})
		}
	}
}

func (a *agent) seal() *trace.Trace {
	a.t.Helper()
	_, err := a.Seal(context.Background(), trace.Ending{Status: trace.Completed})
	must(a.t, err)
	tr, err := a.store.Trace(a.ID())
	must(a.t, err)
	return tr
}

// rollout plays steps in a rollout of their own, and seals it.
func (w *world) rollout(task string, steps ...scripted.Step) (*agent, *trace.Trace) {
	w.t.Helper()
	w.play(steps...)
	a := w.open(task)
	a.say(user("go"))
	return a, a.seal()
}

func same[T comparable](t testing.TB, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("got:\n%v\nwant:\n%v", got, want)
	}
}

func holds(t testing.TB, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("%q is not in:\n%.3000s", part, text)
		}
	}
}
