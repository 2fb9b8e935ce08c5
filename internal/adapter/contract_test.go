package adapter

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/trace"
)

// guardKind is the guard of testdata as one kind of interceptor.
type guardKind struct {
	spec string
	// lacks lists the cases that mean nothing for the kind.
	lacks []string
	// longLived is true if what a handler leaves running lives as long as the worker.
	longLived bool
}

func guardKinds(t *testing.T) map[string]guardKind {
	guard := abs("testdata/guard.py")
	url, run := background(t, "python3", guard, "http"), "python3 -S "+guard
	hooksFile := func(hook map[string]string) string {
		text, _ := json.Marshal(hook)
		return write(t, "hooks.json", fmt.Sprintf(`{"PreToolUse": [{"matcher": "Bash", "hooks": [%s]}]}`, text))
	}
	notOurs := []string{"child", "env", "seal", "kill"} // we did not start the process
	return map[string]guardKind{
		"python":           {spec: guard, longLived: true},
		"socket":           {spec: background(t, "python3", guard, "unix"), lacks: append(notOurs, "crash")},
		"process":          {spec: "process:" + run + " process", longLived: true, lacks: []string{"seal"}}, // it gets until its timeout
		"command":          {spec: "events=on_tool_call command:" + run + " ours"},
		"url":              {spec: "events=on_tool_call " + url + "/ours", lacks: notOurs},
		"claude command":   {spec: hooksFile(map[string]string{"type": "command", "command": run + " claude"})},
		"claude http":      {spec: hooksFile(map[string]string{"type": "http", "url": url + "/claude"}), lacks: notOurs},
		"agentsam command": {spec: "agentsam=pre_tool_use command:" + run + " agentsam"},
		"agentsam http":    {spec: "agentsam=pre_tool_use " + url + "/agentsam", lacks: notOurs},
		"policy":           {spec: "testdata/guard.toml", lacks: append(notOurs, "typo", "flood", "raise")},
	}
}

// lifeline listens for a guard's child, which holds its connection until it dies.
func lifeline(t *testing.T) (port int, children chan net.Conn) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	t.Cleanup(func() { l.Close() })
	children = make(chan net.Conn, 1)
	go func() {
		if c, err := l.Accept(); err == nil {
			c.Read(make([]byte, 1)) // the child has started
			children <- c
		}
	}()
	return l.Addr().(*net.TCPAddr).Port, children
}

func awaitDeath(t *testing.T, child net.Conn) {
	t.Helper()
	defer child.Close()
	child.SetDeadline(time.Now().Add(time.Minute))
	if _, err := io.ReadAll(child); err != nil && !strings.Contains(err.Error(), "reset") {
		t.Errorf("the guard's child lives on: %v", err)
	}
}

func failedClosed(t *testing.T, a *agent, tr *trace.Trace, reason string) {
	t.Helper()
	if len(a.ran) > 0 || tr.Status != trace.Failed || tr.Cause != trace.CauseInterceptor || tr.Reward != nil {
		t.Fatalf("ran %q, and ended as %+v", a.ran, tr.Ending)
	}
	holds(t, tr.Reason, "interceptor guard failed", reason)
	if r := tr.Receipts[0]; r.Decision != "error" || r.Error == "" || len(r.Error) > 5000 {
		t.Errorf("receipt: %+v", r)
	}
}

// TestContract holds every kind of interceptor to the same promises.
func TestContract(t *testing.T) {
	t.Parallel()
	for name, kind := range guardKinds(t) {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			contract(t, kind)
		})
	}
}

func contract(t *testing.T, kind guardKind) {
	test := func(name string, f func(*testing.T)) {
		if !slices.Contains(kind.lacks, name) {
			t.Run(name, f)
		}
	}
	host := Host{}
	if strings.HasPrefix(kind.spec, "process:") {
		host.grace = time.Millisecond
	}
	loaded, stop, err := Load(t.Context(), []string{"name=guard priority=-1 " + kind.spec}, host)
	must(t, err)
	defer stop()
	guard := loaded[0]

	// The observer stands first in the list, and must run second.
	var observed []string
	observer := interception.Interceptor{
		Name: "observer",
		OnToolCall: func(_ context.Context, c *interception.Call) ([]interception.Action, error) {
			observed = append(observed, c.Command())
			return nil, nil
		},
		OnError: func(_ context.Context, f *interception.Failure) error {
			observed = append(observed, f.Interceptor+" failed")
			return nil
		},
	}
	w := newWorld(t, observer, guard)
	works := func(t *testing.T) {
		t.Helper()
		observed = nil
		a, tr := w.rollout("", shell("block", "ls")...)
		same(t, w.saw(), "user: go\nassistant\ntool:  No. \n\nassistant\ntool: ran {\"command\":\"ls\"}")
		same(t, fmt.Sprint(a.ran, observed, tr.Status), fmt.Sprint([]string{`{"command":"ls"}`}, []string{"ls"}, trace.Completed))
		var decisions []string
		for _, r := range tr.Receipts {
			if r.Interceptor == "guard" && r.Event == "on_tool_call" && r.ToolCallID != "" {
				decisions = append(decisions, r.Decision)
			}
		}
		same(t, fmt.Sprint(decisions), "[answer allow]")
	}
	test("answer and allow", works)

	for command, reason := range map[string]string{"crash": "", "garbage": "", "typo": "actoin", "flood": "1 MiB"} {
		test(command, func(t *testing.T) {
			observed = nil
			a, tr := w.rollout("", shell(command)...)
			failedClosed(t, a, tr, reason)
			same(t, fmt.Sprint(observed), "[guard failed]")
			works(t) // only that rollout suffers
		})
	}
	test("raise", func(t *testing.T) {
		a, tr := w.rollout("", shell("raise refused "+ourKey+" and sk-0123456789")...)
		failedClosed(t, a, tr, "refused [redacted] and [redacted]")
	})
	test("env", func(t *testing.T) {
		w.rollout("", shell("env")...)
		if saw := w.saw(); strings.Contains(saw, ourKey) || !strings.Contains(saw, "users-own-token") {
			t.Error("the environment must have the user's variables, and none of our keys")
		}
	})
	test("on_failure", func(t *testing.T) {
		for mode, ran := range map[string]int{"block": 0, "ignore": 1} {
			a, tr := newWorld(t, mustLoad(t, host, "on_failure="+mode+" "+kind.spec)...).rollout("", shell("garbage")...)
			if len(a.ran) != ran || tr.Status != trace.Completed || tr.Receipts[0].Decision != "error" {
				t.Errorf("%s: ran %q, ended as %+v, with %+v", mode, a.ran, tr.Ending, tr.Receipts)
			}
		}
	})
	test("hang", func(t *testing.T) {
		port, children := lifeline(t)
		w := newWorld(t, mustLoad(t, host, "name=guard timeout=400ms "+kind.spec)...)
		a, tr := w.rollout("["+strings.Repeat("1,", 200)+"1]", shell(fmt.Sprint("hang ", port))...)
		failedClosed(t, a, tr, "timed out after 400ms")
		// On a busy machine the time may be up before the guard has begun.
		if len(children) > 0 && !slices.Contains(kind.lacks, "kill") {
			awaitDeath(t, <-children)
		}
	})
	test("seal", func(t *testing.T) {
		port, children := lifeline(t)
		w.play(shell(fmt.Sprint("hang ", port))...)
		a, said := w.open(""), make(chan string)
		go func() { said <- a.say(user("go")) }()
		select {
		case child := <-children:
			a.seal()
			awaitDeath(t, child)
		case <-said:
			t.Fatalf("the guard did not hang: %+v", a.seal().Ending)
		}
		same(t, <-said, "ended")
		same(t, len(a.ran), 0)
		works(t)
	})
	test("child", func(t *testing.T) {
		port, children := lifeline(t)
		w.rollout("", shell(fmt.Sprint("child ", port))...)
		// The child holds stdout open, which must not hold up the answer.
		if !strings.Contains(w.saw(), "tool: left a child") {
			t.Fatal(w.saw())
		}
		if kind.longLived {
			stop()
		}
		awaitDeath(t, <-children)
	})
}

// A process serves every rollout, so a seal does not kill it. The event that it
// hangs in still counts against it.
func TestProcessThatHangsPastASealIsKilledAtItsTimeout(t *testing.T) {
	t.Parallel()
	port, children := lifeline(t)
	in := mustLoad(t, Host{grace: time.Millisecond}, "process:python3 -S "+abs("testdata/guard.py")+" process")[0]
	ctx, seal := context.WithTimeout(t.Context(), 2*time.Second)
	defer seal()
	child := make(chan net.Conn, 1)
	go func() {
		select {
		case c := <-children:
			child <- c
		case <-ctx.Done(): // on a busy machine the time may be up first
		}
		close(child)
		seal()
	}()
	_, err := in.OnToolCall(ctx, shellCall(&interception.Rollout{}, fmt.Sprint("hang ", port)))
	wantError(t, err, "context")
	if c := <-child; c != nil {
		awaitDeath(t, c)
	}
}

func TestNamesAreUnique(t *testing.T) {
	t.Parallel()
	var names []string
	for _, in := range mustLoad(t, Host{}, "command:true", "command:true", "https://guard.example/v1/?x=1", "name=p ../../examples/interceptors/policy.toml") {
		names = append(names, in.Name)
	}
	same(t, strings.Join(names, " "), "true true#2 guard.example/v1 p.answer-key p.no-network p.no-keys p.no-installs p.policy.toml")
	_, _, err := Load(t.Context(), []string{"name=a command:true", "name=a command:false"}, Host{})
	wantError(t, err, `another interceptor is named "a"`)
}

func TestBadSpecs(t *testing.T) {
	t.Parallel()
	for text, want := range map[string]string{
		"guard.yaml":                            "want a .py, .toml or .json file",
		"missing.py":                            "missing.py",
		"timout=5s a.py":                        `unknown option "timout"`,
		"timeout=5 a.py":                        "want a duration such as 5s",
		"on_failure=open a.py":                  "fail, block or ignore",
		"events=on_call command:true":           "on_tool_call",
		"events=on_end testdata/guard.toml":     "handles none of the events",
		"python=python3 command:true":           "only for",
		"workers=0 a.py":                        "a number from 1 to 256",
		"workers=2 command:true":                "only for",
		"python=/no/python testdata/guard.py":   "install Python",
		"agentsam=onPreToolUze command:true":    "pre_tool_use",
		"token_env=UNSET_TOKEN http://x/":       "UNSET_TOKEN is not set",
		"http://ann:hunter2@x/":                 "holds credentials",
		"https://x/?api_key=hunter2":            "holds credentials",
		"http:/x":                               "must have the form",
		"process:echo hello":                    "must be a greeting",
		"process:echo no such file >&2; exit 1": `exited with code 1; its last output was "no such file"`,
		"unix:/no/such/socket":                  "no such file",
	} {
		_, _, err := Load(t.Context(), []string{text}, Host{})
		if wantError(t, err, want); err != nil && strings.Contains(err.Error(), "hunter2") {
			t.Errorf("the error shows the credentials: %v", err)
		}
	}
}
