package bashagent

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/interpose/interpose/internal/proc"
)

// findShell prefers bash, which a small image may lack.
func findShell() (string, error) {
	if path, err := exec.LookPath("bash"); err == nil {
		return path, nil
	}
	return exec.LookPath("sh")
}

// maxArgument is a little below the size in bytes of Linux's longest argument.
const maxArgument = 130_000

// shellCommand returns the process that runs a command. One that is too long for an argument goes through stdin.
func (t *tools) shellCommand(command string) *exec.Cmd {
	cmd := exec.Command(t.shell, "-c", "--", command)
	if len(command) > maxArgument {
		cmd = exec.Command(t.shell, "-c", `eval "$(cat)" </dev/null`)
		cmd.Stdin = strings.NewReader(command)
	}
	cmd.Args[0], cmd.Env = filepath.Base(t.shell), os.Environ() // BusyBox goes by that name
	return cmd
}

// bash runs a command and returns when its shell has exited. What it started in the
// background lives on, also past this agent, unless the command timed out.
func (t *tools) bash(ctx context.Context, command string) (output string, failed bool, err error) {
	if strings.ContainsRune(command, 0) { // a shell would drop it, and run what no interceptor saw
		return "", true, errors.New("a command cannot hold a NUL character")
	}
	printed, err := proc.NewCapture(t.limits.Output)
	if err != nil {
		return "", true, err
	}
	cmd := t.shellCommand(command)
	cmd.Stdout, cmd.Stderr = printed.Writer, printed.Writer
	p, err := proc.Start(cmd)
	printed.Writer.Close()
	if err != nil {
		return printed.Finish(proc.Discard), true, err
	}
	status := t.wait(ctx, p)
	output = printed.Finish(proc.DiscardElsewhere)
	switch {
	case output == "" && status == "":
		output = "[no output]"
	case output != "" && status != "" && !strings.HasSuffix(output, "\n"):
		output += "\n"
	}
	return output + status, status != "", nil
}

// wait returns what went wrong with a command, once it is over, or nothing.
func (t *tools) wait(ctx context.Context, p *proc.Process) string {
	ctx, cancel := context.WithTimeout(ctx, t.limits.Timeout)
	defer cancel()
	select {
	case <-p.Exited():
	case <-ctx.Done():
		p.End()
		return fmt.Sprintf("[timed out after %s]", t.limits.Timeout)
	}
	code, err := p.Wait()
	p.Release()
	switch {
	case err != nil:
		return "[killed]"
	case code != 0:
		return fmt.Sprintf("[exit code %d]", code)
	}
	return ""
}
