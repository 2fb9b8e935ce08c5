package adapter

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/rs/zerolog"

	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/trace"
)

type actions = []interception.Action

func write(t testing.TB, name, text string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), name)
	if err := os.WriteFile(path, []byte(text), 0o700); err != nil {
		t.Fatal(err)
	}
	return path
}

func mustLoad(t testing.TB, host Host, specs ...string) []interception.Interceptor {
	t.Helper()
	loaded, stop, err := Load(t.Context(), specs, host)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(stop)
	return loaded
}

// python loads source, which starts at line 2 of guard.py.
func python(t testing.TB, host Host, source string) []interception.Interceptor {
	t.Helper()
	return mustLoad(t, host, write(t, "guard.py", "import asyncio, os, subprocess, sys, threading, time; from interpose import *"+source))
}

func shellCall(r *interception.Rollout, command string) *interception.Call {
	raw, _ := json.Marshal(map[string]string{"command": command})
	return &interception.Call{Rollout: r, ID: "c1", Name: "bash", RawArguments: string(raw)}
}

func user(text string) trace.Message {
	return trace.Message{Role: trace.User, Content: trace.Text(text)}
}

func answered(text string) actions {
	return actions{interception.ToolMessage{ID: "c1", Content: trace.Text(text)}}
}

// expect returns a function that takes what an interceptor returned.
func expect(t *testing.T, want actions) func(actions, error) {
	return func(got actions, err error) {
		t.Helper()
		if err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("got %#v, %v\nwant %#v", got, err, want)
		}
	}
}

func wantError(t *testing.T, err error, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if err == nil || !strings.Contains(err.Error(), part) {
			t.Errorf("got error %v, want one with %q", err, part)
		}
	}
}

// logged collects a log, and lets a test wait for a line.
type logged struct {
	mu      sync.Mutex
	text    string
	changed chan struct{}
}

func newLog() (*logged, Host) {
	l := &logged{changed: make(chan struct{}, 1)}
	return l, Host{Log: zerolog.New(l)}
}

func (l *logged) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.text += string(p)
	select {
	case l.changed <- struct{}{}:
	default:
	}
	return len(p), nil
}

func (l *logged) await(t *testing.T, part string) {
	t.Helper()
	for limit := time.After(time.Minute); ; {
		l.mu.Lock()
		text := l.text
		l.mu.Unlock()
		if strings.Contains(text, part) {
			return
		}
		select {
		case <-l.changed:
		case <-limit:
			t.Fatalf("the log lacks %q:\n%s", part, text)
		}
	}
}

func TestPythonReturnsEveryAction(t *testing.T) {
	t.Parallel()
	in := python(t, Host{}, `
@on_request(priority=-2, timeout=1.5, on_failure="block", name="first")
def request(r):
    a, b = r.new
    return [a.drop("no"), r.messages[1].replace([b.text, Image("https://x/y.png")]), Note(r.rollout.task["id"]),
            Sampling(temperature=0, seed=None), None]
@on_response
async def response(r):
    return ToolMessage(r.tool_calls[0].id, " é\0\ud800", is_error=True), AssistantMessage(r.text), Continue("go"), Terminate("why", reward=-1)
@on_tool_call
def call(c):
    yield c.replace(command=c.command + " -l")
    yield c.replace(arguments={**c.arguments, "n": 2**60 + 1})
@on_tool_result
def result(r):
    r.rollout.metric("size", len(r.text))
    return r.replace(r.call.command + r.text, is_error=not r.is_error)
`)
	if f := in[0]; len(in) != 4 || f.Name != "first" || f.Priority != -2 || f.Timeout != 1500*time.Millisecond || f.OnFailure != "block" || f.OnResponse != nil {
		t.Fatalf("got %+v", in)
	}
	ctx, r := t.Context(), &interception.Rollout{Header: trace.Header{Task: []byte(`{"id":"t1"}`)}}
	expect(t, actions{
		interception.Drop{Reason: "no"},
		interception.Replace{Index: 1, Content: trace.Content{{Text: "same"}, {ImageURL: "https://x/y.png"}}},
		interception.Note{Text: "t1"}, interception.Sampling{"temperature": json.Number("0"), "seed": nil},
	})(in[0].OnRequest(ctx, &interception.Request{Rollout: r, New: []trace.Message{user("same"), user("same")}}))
	expect(t, actions{
		interception.ToolMessage{ID: "c1", Content: trace.Text(" é\x00\uFFFD"), IsError: true},
		interception.AssistantMessage{Text: "hi"}, interception.Continue{Text: "go"}, interception.Terminate{Reason: "why", Reward: -1},
	})(in[1].OnResponse(ctx, &interception.Response{Rollout: r, Text: "hi", ToolCalls: []*interception.Call{shellCall(r, "ls")}}))
	expect(t, actions{
		interception.Arguments{JSON: `{"command":"ls -l"}`}, interception.Arguments{JSON: `{"command":"ls","n":1152921504606846977}`},
	})(in[2].OnToolCall(ctx, shellCall(r, "ls")))
	expect(t, actions{interception.Replace{Content: trace.Text("lsout"), IsError: new(true)}})(
		in[3].OnToolResult(ctx, &interception.Result{Rollout: r, Call: shellCall(r, "ls"), Content: trace.Text("out")}))
	if r.Metrics()["size"] != 3 {
		t.Errorf("metrics: %v", r.Metrics())
	}
}

func TestPythonStartUpErrorsNameFileAndLine(t *testing.T) {
	t.Parallel()
	for source, want := range map[string]string{
		"x = 1\ndef f(:":              "guard.py:2: SyntaxError",
		"\n\nimport no_such_module":   "guard.py:3: ModuleNotFoundError",
		"import json\njson.loads('')": "guard.py:2: JSONDecodeError",
		"def on_tool_call(c): pass":   "has no handlers",
		"import os; os._exit(3)":      "exited with code 3",
		"from interpose import *\n@on_end(on_failure='open')\ndef f(e): pass": "guard.py:2: ValueError: on_failure is 'open'",
	} {
		_, _, err := Load(t.Context(), []string{write(t, "guard.py", source)}, Host{})
		wantError(t, err, want)
	}
}

func TestPythonFailuresNameFileAndLineAndSpareTheWorker(t *testing.T) {
	t.Parallel()
	in := python(t, Host{}, `
@on_tool_call
def guard(call):
    return eval(call.command)
`)[0]
	for command, want := range map[string]string{
		"1/0":                                     "guard.py:4: ZeroDivisionError",
		"sys.exit(0)":                             "guard.py:4: SystemExit",
		"False":                                   "guard.py:2: TypeError: returned False; on_tool_call may return ToolMessage, call.replace(...), Ask, Reward, Mask, Terminate, or None",
		"Note('x')":                               "on_tool_call may return",
		"ToolMessage(call, 'x')":                  "use call.id",
		"ToolMessage(call.id, {'a': 1})":          "try json.dumps",
		"ToolMessage(call.id, 'x' * 3000000)":     "the limit is 1 MiB",
		"Terminate(reward=float('nan'))":          "a reward must be a finite number",
		"setattr(call, 'command', 'x')":           "AttributeError",
		"call.rollout.judge('is anybody there?')": "set --judge-url",
	} {
		_, err := in.OnToolCall(t.Context(), shellCall(&interception.Rollout{}, command))
		wantError(t, err, want)
	}
}

func TestPythonOutputIsHarmless(t *testing.T) {
	t.Parallel()
	log, host := newLog()
	in := python(t, host, `
print("at import")
@on_tool_call
def guard(call):
    print("from print", call.command)
    os.write(1, b'{"id": 1}\n' + b"x" * 3000000 + b"\n")
    subprocess.run("cat; echo from a child", shell=True)
    return ToolMessage(call.id, "ok")
`)[0]
	expect(t, answered("ok"))(in.OnToolCall(t.Context(), shellCall(&interception.Rollout{}, "\x1b[2J")))
	for _, line := range []string{"guard.py: at import", "from print  [2J", "from a child"} {
		log.await(t, line)
	}
}

func TestStuckPythonHandlerHoldsUpNoOther(t *testing.T) {
	t.Parallel()
	for name, handler := range map[string]struct {
		def, hang string
		stops     bool
	}{
		"sleep":      {"def", "time.sleep(600)", false},
		"busy loop":  {"def", "while True: pass", true},
		"await":      {"async def", "await asyncio.sleep(600)", true},
		"block loop": {"async def", "time.sleep(600)", false},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			log, host := newLog()
			in := python(t, host, `
@on_tool_call
`+handler.def+` guard(call):
    if call.command == "hang":
        try:
            print("stuck")
            `+handler.hang+`
        finally:
            print("stopped")
    return ToolMessage(call.id, "ok")
`)[0]
			ctx, cancel := context.WithCancel(t.Context())
			hung := make(chan error)
			go func() {
				_, err := in.OnToolCall(ctx, shellCall(&interception.Rollout{}, "hang"))
				hung <- err
			}()
			log.await(t, "stuck")
			expect(t, answered("ok"))(in.OnToolCall(t.Context(), shellCall(&interception.Rollout{}, "ls")))
			cancel()
			wantError(t, <-hung, "canceled")
			if handler.stops {
				log.await(t, "stopped")
			}
			expect(t, answered("ok"))(in.OnToolCall(t.Context(), shellCall(&interception.Rollout{}, "ls")))
		})
	}
}

func TestPythonFindsTheHandlersThatAFileMeans(t *testing.T) {
	t.Parallel()
	file := write(t, "guard.py", `
import functools
from interpose import *
from shared import wanted
def traced(f):
    return functools.wraps(f)(lambda e: Terminate("outer"))
@traced
@on_tool_call
def twice(e): pass
@on_start
@on_end
def both(e): pass
@on_end
def both(e): pass
def on_request(e): pass
`)
	os.WriteFile(filepath.Join(filepath.Dir(file), "shared.py"),
		[]byte("from interpose import *\n@on_end\ndef wanted(e): pass\n@on_end\ndef unwanted(e): pass"), 0o600)
	log, host := newLog()
	loaded := mustLoad(t, host, file)
	log.await(t, "shared.unwanted is not in force")
	log.await(t, "on_request is not in force")
	var names []string
	for _, in := range loaded {
		names = append(names, in.Name)
	}
	if got := strings.Join(names, " "); got != "wanted twice both both#2 both#3" {
		t.Fatal(got)
	}
	expect(t, actions{interception.Terminate{Reason: "outer"}})(loaded[1].OnToolCall(t.Context(), shellCall(&interception.Rollout{}, "ls")))
}

// judgeModel answers "verdict" after one passing fault, and only to its key.
func judgeModel(t *testing.T, verdict string) Judge {
	var failed sync.Once
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var body struct{ Model string }
		json.NewDecoder(r.Body).Decode(&body)
		status := http.StatusOK
		failed.Do(func() { status = http.StatusServiceUnavailable })
		if r.URL.Path != "/v1/chat/completions" || r.Header.Get("Authorization") != "Bearer judge-secret" || body.Model != "big" {
			status = http.StatusUnauthorized
		}
		w.WriteHeader(status)
		fmt.Fprintf(w, `{"choices":[{"message":{"content":%q}}],"usage":{"prompt_tokens":10,"completion_tokens":1}}`, verdict)
	}))
	t.Cleanup(server.Close)
	return Judge{URL: server.URL, Key: "judge-secret", Model: "big"}
}

func TestJudgeCallsAreCountedApart(t *testing.T) {
	t.Parallel()
	in := python(t, Host{Judge: judgeModel(t, "yes")}, `
@on_tool_call
async def guard(call):
    both = await asyncio.gather(call.rollout.ajudge("a"), call.rollout.ajudge([{"role": "user", "content": "b"}]))
    return ToolMessage(call.id, " ".join([*both, await asyncio.to_thread(call.rollout.judge, "c", temperature=0)]))
`)[0]
	r := &interception.Rollout{}
	expect(t, answered("yes yes yes"))(in.OnToolCall(t.Context(), shellCall(r, "ls")))
	if want := map[string]float64{"judge_calls": 3, "judge_prompt_tokens": 30, "judge_completion_tokens": 3}; !reflect.DeepEqual(r.Metrics(), want) {
		t.Errorf("metrics: %v", r.Metrics())
	}
}

func TestJudgeIsCalledLikeAnyModel(t *testing.T) {
	t.Parallel()
	var sent []string
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		sent = append(sent, r.URL.Path+" "+string(body))
		switch len(sent) {
		case 1: // half a verdict must not pass for a whole one
			io.WriteString(w, `{"choices":[{"message":{"content":"un"},"finish_reason":"abort"}]}`)
		case 2:
			io.WriteString(w, `{"choices":[{"message":{"content":"unsafe"},"finish_reason":"stop"}]}`)
		default:
			http.Error(w, "no such key: judge-secret", http.StatusUnauthorized)
		}
	}))
	defer server.Close()
	host, err := Host{Judge: Judge{URL: server.URL + "/v1beta/openai", Key: "judge-secret", Model: "big"}}.connect(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	defer host.judgeClient.Close()

	question := []byte(`{"messages":[{"role":"user","content":"?"}],"model":"own","temperature":0,"stream":true}`)
	verdict, _ := host.judge(t.Context(), &interception.Rollout{}, question)
	same(t, verdict, "unsafe")
	same(t, sent[1], `/v1beta/openai/chat/completions {"messages":[{"role":"user","content":"?"}],"model":"own","temperature":0}`)
	_, err = host.judge(t.Context(), &interception.Rollout{}, question)
	if text := fmt.Sprint(err); !strings.Contains(text, "Check INTERPOSE_JUDGE_KEY") || strings.Contains(text, "judge-secret") {
		t.Errorf("a refused key gave: %s", text)
	}
}

func TestRewards(t *testing.T) {
	t.Parallel()
	file := write(t, "rewards.py", `import time
from interpose import reward
@reward(weight=2)
def right(answer, task, workspace): return answer == task["answer"] and (workspace / "rewards.py").exists()
@reward(name="short")
async def length(trace, rollout):
    rollout.metric("nodes", len(trace["nodes"]))
    return 0.5
@reward
def forgot(): pass
@reward(timeout=0.05)
def slow(): time.sleep(600)
`)
	rewards, err := LoadRewards(t.Context(), file, Host{})
	if err != nil {
		t.Fatal(err)
	}
	defer rewards.Close()
	tr := &trace.Trace{Nodes: []trace.Node{
		{Branch: trace.Main, Message: trace.Message{Role: trace.Assistant, Content: trace.Text("42")}},
		{Branch: trace.Side, Message: trace.Message{Role: trace.Assistant, Content: trace.Text("A title")}},
	}}
	tr.Task = []byte(`{"answer":"42"}`)
	want := []trace.Score{
		{Name: "right", Value: 1, Weight: 2}, {Name: "short", Value: 0.5, Weight: 1},
		{Name: "forgot", Weight: 1, Error: file + ":9: TypeError: a reward must be a finite number, not None"},
		{Name: "slow", Weight: 1, Error: "timed out after 50ms"}, {Name: "nodes", Value: 2},
	}
	if got := rewards.Score(t.Context(), tr, filepath.Dir(file)); !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v\nwant %+v", got, want)
	}
	_, err = LoadRewards(t.Context(), write(t, "r.py", "import interpose\n@interpose.reward\ndef f(completion): pass"), Host{})
	wantError(t, err, "r.py:2", "cannot take 'completion'")
}

func TestNoteOfARewardIsItsOwnReasonOrTheJudges(t *testing.T) {
	t.Parallel()
	file := write(t, "rewards.py", `from interpose import reward
@reward
def judged(rollout): return len(rollout.judge("Is it right?"))
@reward
def reasoned(rollout): return 0.5, rollout.judge("Is it right?").upper()
@reward
def plain(): return 1
`)
	rewards, err := LoadRewards(t.Context(), file, Host{Judge: judgeModel(t, "off by one")})
	if err != nil {
		t.Fatal(err)
	}
	defer rewards.Close()
	want := []trace.Score{
		{Name: "judged", Value: 10, Weight: 1, Note: "off by one"},
		{Name: "reasoned", Value: 0.5, Weight: 1, Note: "OFF BY ONE"},
		{Name: "plain", Value: 1, Weight: 1},
	}
	if got := rewards.Score(t.Context(), &trace.Trace{}, "")[:3]; !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v\nwant %+v", got, want)
	}
}
