package bashagent

import (
	"encoding/json"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"
)

func testTools(t *testing.T) *tools {
	t.Chdir(t.TempDir())
	tools, err := newTools(Limits{Timeout: time.Minute, Output: 100})
	if err != nil {
		t.Fatal(err)
	}
	return tools
}

func command(text string) string {
	arguments, _ := json.Marshal(map[string]string{"command": text})
	return string(arguments)
}

// The calls build on each other.
func TestTools(t *testing.T) {
	tools := testTools(t)
	for _, c := range []struct {
		name, arguments, want string
		failed                bool
	}{
		{"bash", command("echo out; echo err >&2"), "out\nerr\n", false},
		{"bash", command("printf out; exit 3"), "out\n[exit code 3]", true},
		{"bash", command("cat"), "[no output]", false},
		{"bash", command(`printf 'a\377'`), "a\uFFFD", false},
		{"bash", command("kill 0"), "[exit code 143]", true},
		{"bash", command("-x"), "[exit code 127]", true},
		{"bash", command("seq 100000"), "19\n20\n[588795 bytes left out]\n", false},
		{"bash", command("seq 100000"), "99999\n100000\n", false},
		// The child holds the pipe, writes to it later, and is there for the next call.
		{"bash", command("mkfifo go back; (cat go; seq 100000 && echo alive >back) & echo started"), "started\n", false},
		{"bash", command("echo >go; cat back"), "alive\n", false},
		{"bash", command("cat; wc -c <<E\n" + strings.Repeat("x = 1\n", 200_000) + "E\nexit 4"), "1200000\n[exit code 4]", true},
		{"bash", command("ec\x00ho hidden #" + strings.Repeat("x", maxArgument)), "NUL", true},
		{"bash", `{"command":"echo seen","COMMAND":"echo hidden"}`, "seen\n", false},
		{"bash", `{"Command":"echo hidden"}`, `the string "command"`, true},
		{"bash", `{"command":"echo a"} {}`, `the string "command"`, true},
		{"python", `{}`, `there is no tool "python"`, true},

		{"edit", `{"path":"d/f","old":"","new":"a b b"}`, "Created d/f", false},
		{"edit", `{"path":"d/f","old":"","new":"x"}`, "d/f exists", true},
		{"edit", `{"path":"d/f","old":"b","new":"x"}`, "occurs 2 times", true},
		{"edit", `{"path":"d/f","old":"c","new":"x"}`, "occurs 0 times", true},
		{"edit", `{"path":"d/f","old":"a","new":"x"}`, "Edited d/f", false},
		{"bash", command("cat d/f"), "x b b", false},
		{"edit", `{"path":"none","old":"a","new":"x"}`, "no such file", true},
		{"edit", `{"path":"go","old":"a","new":"x"}`, "not a regular file", true},
		{"edit", `{"path":"d/f"}`, `"old" and "new"`, true},

		{"bash", command(`here=$PWD; cd /; rm -r "$here"; mkdir "$here"; echo anew > "$here/f"`), "[no output]", false},
		{"edit", `{"path":"f","old":"anew","new":"edited"}`, "Edited f", false},
		{"bash", command(`cat f; rm -r "$PWD"`), "edited", false},
		{"bash", command("touch g && ls"), "g\n", false},
	} {
		if got, failed := tools.run(t.Context(), c.name, c.arguments); !strings.Contains(got, c.want) || failed != c.failed {
			t.Errorf("%s %s: got %q, %v; want %q, %v", c.name, c.arguments, got, failed, c.want, c.failed)
		}
	}
}

func TestATimeoutEndsTheCommand(t *testing.T) {
	tools := testTools(t)
	tools.limits.Timeout = 50 * time.Millisecond
	syscall.Mkfifo("held", 0o600)
	got, failed := tools.run(t.Context(), "bash", command("exec 3<>held; sleep 600"))
	if got != "[timed out after 50ms]" || !failed {
		t.Errorf("got %q, %v", got, failed)
	}
	// This succeeds only while some process has the FIFO open for reading.
	if _, err := os.OpenFile("held", os.O_WRONLY|syscall.O_NONBLOCK, 0); err == nil {
		t.Error("the command is still running")
	}
}
