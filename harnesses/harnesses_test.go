package harnesses

import (
	"bytes"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/interpose/interpose/internal/proc"
	"github.com/interpose/interpose/internal/scripted"
	"github.com/interpose/interpose/internal/testbin"
	"github.com/interpose/interpose/trace"
)

// The real agents are run by tests/agents. Here a script stands in for them.
func standIn(t *testing.T, body string) string {
	path := filepath.Join(t.TempDir(), "agent")
	if err := os.WriteFile(path, []byte("#!/bin/sh\n"+body), 0o700); err != nil {
		t.Fatal(err)
	}
	return path
}

func build(t *testing.T, name string, opts Options) Harness {
	if name != "bash" && opts.Command == "" {
		opts.Bin = standIn(t, "echo 0.0.1")
	}
	h, err := New(t.Context(), name, opts)
	if err != nil {
		t.Fatal(err)
	}
	return h
}

func sample() Rollout {
	return Rollout{
		URL: "http://host/r/1", Key: "the-key", Workspace: "/work", Home: "/home", Self: "/bin/interpose", Hooks: true,
		System: "the-system", Turns: []trace.Content{trace.Text("--first"), trace.Text("second")},
	}
}

func access(url string) []string { return []string{"INTERPOSE_URL=" + url, "INTERPOSE_API_KEY=key"} }

func dump(processes []Process) string { return fmt.Sprintf("%s", processes) }

func TestEveryHarness(t *testing.T) {
	for _, name := range []string{"bash", "claude", "codex", "command"} {
		t.Run(name, func(t *testing.T) {
			h := build(t, name, Options{Env: []string{"MINE=1"}})
			processes, err := h.Processes(sample())
			if err != nil || h.Info().Name != name {
				t.Fatal(h.Info(), err)
			}
			for _, want := range []string{"http://host/r/1", "the-key", "the-system", "--first", "second", "MINE=1"} {
				if !strings.Contains(dump(processes), want) {
					t.Errorf("the agent is not given %s", want)
				}
			}
			for _, p := range processes {
				if args := strings.Join(p.Args, " "); strings.Contains(args, "the-key") || strings.Contains(args, "--first") {
					t.Errorf("the key or the prompt is in the arguments: %s", args)
				}
				for path, content := range p.Files {
					if !filepath.IsLocal(path) || bytes.Contains(content, []byte("the-key")) {
						t.Errorf("%s is outside the home or holds the key", path)
					}
				}
			}
		})
	}
}

func TestProducts(t *testing.T) {
	for _, p := range []struct{ name, npm, tested string }{
		{"claude", "@anthropic-ai/claude-code", "2.1.358"},
		{"codex", "@openai/codex", "0.177.3"},
	} {
		t.Run(p.name, func(t *testing.T) {
			install := "npm install -g " + p.npm + "@" + p.tested
			t.Setenv("PATH", t.TempDir())
			for _, bin := range []string{"", "/no/such/agent", standIn(t, "exit 1")} {
				if _, err := New(t.Context(), p.name, Options{Bin: bin}); err == nil || !strings.Contains(err.Error(), install) {
					t.Errorf("%q: got %v, want the install command", bin, err)
				}
			}
			if h, _ := New(t.Context(), p.name, Options{Bin: standIn(t, "echo v "+p.tested)}); h.Info().Warning != "" {
				t.Errorf("the tested version gives %q", h.Info().Warning)
			}
			h, r := build(t, p.name, Options{}), sample()
			if warning := h.Info().Warning; !strings.Contains(warning, "version 0.0.1") || !strings.Contains(warning, install) {
				t.Errorf("another version gives %q", warning)
			}
			if h.Info().TakesHistory {
				t.Error("it claims to take a history, and would drop it")
			}
			for _, r.Hooks = range []bool{true, false} {
				if processes, _ := h.Processes(r); strings.Contains(dump(processes), "PreToolUse") != r.Hooks {
					t.Errorf("Hooks is %v, but: %s", r.Hooks, dump(processes))
				}
			}
			r.Turns[1] = trace.Content{{ImageURL: "https://example.com/a.png"}}
			if _, err := h.Processes(r); err == nil || !strings.Contains(err.Error(), "data: URLs") {
				t.Errorf("an image by address gives %v", err)
			}
		})
	}
}

func TestOptionsThatDoNotApplyAreRefused(t *testing.T) {
	for _, c := range []struct {
		name string
		opts Options
		want string
	}{
		{"other", Options{}, "use bash, chat, claude, codex, gemini, mini, opencode, pi, qwen or command, or a profile FILE.toml"},
		{"none.toml", Options{}, "none.toml"},
		{"bash", Options{Bin: "x"}, "takes no program"},
		{"bash", Options{Args: []string{"--fast"}}, "takes --command-timeout"},
		{"bash", Options{Args: []string{"--max-output=0"}}, "above 0"},
		{"bash", Options{MCPServers: map[string]MCPServer{"a": {}}}, "takes no MCP servers"},
		{"bash", Options{ContextWindow: 1}, "takes no context window"},
		{"bash", Options{Env: []string{"=1"}}, "NAME=VALUE"},
		{"chat", Options{Env: []string{"A=1"}}, "starts no process"},
		{"claude", Options{Command: "x"}, "choose the command harness"},
		{"codex", Options{MCPServers: map[string]MCPServer{"a": {}}}, `"a" needs either`},
		{"command", Options{}, "--harness-command"},
		{"command", Options{Bin: "/no/such/agent"}, "cannot run /no/such/agent"},
	} {
		if _, err := New(t.Context(), c.name, c.opts); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%s %+v: got %v, want %s", c.name, c.opts, err, c.want)
		}
	}
}

func TestAPromptTooLongForAVariableIsNotLost(t *testing.T) {
	const maxVariable = 130_000
	r := sample()
	r.Turns[0] = trace.Text(strings.Repeat("a", maxVariable))
	if _, err := build(t, "command", Options{Command: `agent "$INTERPOSE_PROMPT"`}).Processes(r); err == nil {
		t.Error("the agent would get an empty prompt")
	}
	if processes, err := build(t, "command", Options{Command: "agent"}).Processes(r); err != nil || len(processes[0].Stdin) != maxVariable {
		t.Errorf("on stdin: %v", err)
	}
}

func TestBashToolsCannotReadTheKey(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("needs /proc")
	}
	// The command's parent is its reaper, whose parent is the agent.
	model := &scripted.Model{Record: true, Next: scripted.New(scripted.Conversation{Steps: []scripted.Step{{Shell: []string{
		`env; cd /proc/$(cut -d' ' -f4 /proc/$PPID/stat) && cat cmdline environ fd/0; true <mem && echo opened`,
	}}}}).Next}
	server := httptest.NewServer(model)
	defer server.Close()
	r := sample()
	r.URL, r.Hooks, r.Turns = server.URL, false, r.Turns[:1]
	processes, _ := build(t, "bash", Options{}).Processes(r)

	// Root may read any process, so the agent is run as nobody, from an open file.
	binary, err := os.Open(testbin.Path(t))
	if err != nil {
		t.Fatal(err)
	}
	defer binary.Close()
	cmd := exec.Command("/proc/self/fd/3", processes[0].Args[1:]...)
	cmd.ExtraFiles, cmd.Dir = []*os.File{binary}, "/"
	cmd.Env, cmd.Stdin = proc.Env(processes[0].Env...), bytes.NewReader(processes[0].Stdin)
	if os.Getuid() == 0 {
		cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 65534, Gid: 65534}}
	}
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	seen := model.Requests()[1].Messages[3].Text()
	if !strings.Contains(seen, "bash-agent") || strings.Contains(seen, r.Key) || strings.Contains(seen, "opened") {
		t.Errorf("the tool saw: %s", seen)
	}
}

func TestTheHookCommandDeniesOnAnyFailureOfItsOwn(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		event, _ := io.ReadAll(r.Body)
		switch {
		case r.URL.Path == "/silent/tool/codex":
			<-r.Context().Done()
		case r.URL.Path == "/tool/codex" && r.Header.Get("Authorization") == "Bearer key" && string(event) == "event":
			io.WriteString(w, "{}")
		default:
			io.WriteString(w, "garbage")
		}
	}))
	defer server.Close()
	// Settings in the workspace, which the policy writes, are not read.
	dir := t.TempDir()
	os.WriteFile(filepath.Join(dir, "interpose.toml"), []byte("not TOML"), 0o600)
	hook := func(url string, args ...string) string {
		cmd := exec.Command(testbin.Path(t), slices.Insert(args, 0, "hook")...)
		cmd.Dir, cmd.Env, cmd.Stdin = dir, access(url), strings.NewReader("event")
		if strings.HasSuffix(url, "/silent") {
			cmd.Env = append(cmd.Env, "INTERPOSE_HOOK_TIMEOUT=50ms")
		}
		out, err := cmd.Output()
		if err != nil {
			t.Error(err)
		}
		return string(out)
	}
	if got := hook(server.URL); got != "{}\n" {
		t.Errorf("an allowed call gives %s", got)
	}
	for i, got := range []string{
		hook(""), hook("not a URL"), hook(server.URL + "/garbled"), hook(server.URL + "/silent"), hook(server.URL, "--fast"), hook(server.URL, "gemini"),
	} {
		if !strings.Contains(got, `"permissionDecision":"deny"`) {
			t.Errorf("failure %d gives %s", i, got)
		}
	}
}

// BenchmarkHookCommand is what one hook costs Codex: a process and a request.
func BenchmarkHookCommand(b *testing.B) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { io.WriteString(w, "{}") }))
	defer server.Close()
	bin := testbin.Path(b)
	var cpu time.Duration
	for b.Loop() {
		cmd := exec.Command(bin, "hook")
		cmd.Env, cmd.Stdin = access(server.URL), strings.NewReader("{}")
		if out, err := cmd.Output(); string(out) != "{}\n" {
			b.Fatalf("%s, %v", out, err)
		}
		cpu += cmd.ProcessState.UserTime() + cmd.ProcessState.SystemTime()
	}
	b.ReportMetric(cpu.Seconds()*1000/float64(b.N), "cpu-ms/op")
}
