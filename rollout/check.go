package rollout

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"

	"github.com/interpose/interpose/internal/redact"
	"github.com/interpose/interpose/internal/sandbox"
	"github.com/interpose/interpose/internal/tasks"
	"github.com/interpose/interpose/internal/workspace"
	"github.com/interpose/interpose/trace"
)

// taskScorers returns what the task itself is scored by. That runs the policy's
// code, so it runs in the sandbox.
func (s *site) taskScorers() []step {
	var steps []step
	if s.task.Harbor != nil {
		steps = append(steps, step{testsScore, s.task.CheckTimeout, s.harborTests})
	}
	if s.task.Check != "" {
		steps = append(steps, step{checkScore, s.task.CheckTimeout, s.check})
	}
	return steps
}

// check gives 1 if the task's check succeeds and 0 if it fails. It has a sandbox
// of its own, so that nothing the policy left in its home or in /tmp has a say.
func (s *site) check(ctx context.Context) ([]trace.Score, error) {
	spec := s.spec()
	// A policy must not get out of a 0 by locking or removing its workspace.
	_ = os.Mkdir(s.workspace, 0o755)
	_ = os.Chmod(s.workspace, 0o755)
	files, env, err := s.giveCheckFiles()
	if err != nil {
		return nil, err
	}
	spec.ReadOnly = map[string]string{checkFilesDir: files}
	if err := s.openBox(ctx, "check", spec); err != nil {
		return nil, err
	}
	result, err := s.box.Run(ctx, sandbox.Shell(s.task.Check, append(s.env(), env...)...))
	if err != nil {
		return nil, err
	}
	s.warnOfWithheldTask(result.Output)
	if s.cannotStart(ctx, result.Code) {
		return nil, s.hint(fmt.Errorf("cannot start: %s", strings.TrimSpace(result.Output)))
	}
	if err := killed(result); err != nil {
		return nil, err
	}
	score := trace.Score{Name: checkScore, Weight: 1, Note: redact.Secrets(result.Output)}
	switch result.Code {
	case 0:
		score.Value = 1
	case exitNotFound:
		s.warnOnce("a check exited with 127, for a missing program, and scores 0; 'interpose show' has its output. " +
			"If the policy was not meant to write that program, install it or add it with --mount")
	}
	return []trace.Score{score}, nil
}

// What a shell exits with.
const (
	exitBadSyntax = 2
	exitNotFound  = 127
)

// killed returns an error if a check was ended by a signal that comes from outside. A
// crash of the code under it gives other signals, and is scored.
func killed(result sandbox.Result) error {
	switch signal := syscall.Signal(result.Code - 128); signal {
	case syscall.SIGKILL, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGINT:
		return fmt.Errorf("ended from outside by signal %d, so it gave no verdict; did memory run out? %s", signal, result)
	}
	return nil
}

// firstProgram finds the first word of a script after the steps that can run
// nothing of the policy's: comments, cd, set and plain variables.
var firstProgram = regexp.MustCompile(
	`^((?:\s|#.*\n|(?:cd|set|export)(?: +[\w./+=-]+)+ *(?:&&|;|\n)|\w+=[\w./+:-]*\s)*)([\w./+-]+)(?:\s+[^\s(]|;|\s*$)`)

// cannotStart reports whether the check is to blame for its own exit code: it
// does not parse, or begins with a program that the sandbox should have and has
// not. The code alone cannot say so: the policy may have chosen it, or have failed
// to write the program.
func (s *site) cannotStart(ctx context.Context, code int) bool {
	var probe string
	switch code {
	case exitBadSyntax:
		probe = "shopt -s extglob\nset -n\n" + s.task.Check // parses, and runs nothing
	case exitNotFound:
		m := firstProgram.FindStringSubmatch(s.task.Check)
		if m == nil || setsPath.MatchString(m[1]) || strings.Contains(m[2], "/") && !path.IsAbs(m[2]) ||
			strings.HasPrefix(m[2], s.box.Inside().Workspace+"/") {
			return false
		}
		probe = "command -v -- " + m[2]
	default:
		return false
	}
	result, err := s.box.Run(ctx, sandbox.Shell(probe, s.env()...))
	return err == nil && result.Code != 0
}

var setsPath = regexp.MustCompile(`\bPATH=`)

// Where a Harbor task expects its tests, and where those write the reward.
const (
	harborTests   = "/tests"
	harborRewards = "/logs/verifier"
)

// harborTests runs the tests in the agent's own sandbox, as Harbor does: they may
// look at more than the workspace. Both folders were open to the policy until now.
func (s *site) harborTests(ctx context.Context) ([]trace.Score, error) {
	tests, rewards := s.path("tests"), s.path("verifier")
	_ = os.Chmod(s.workspace, 0o755) // see check
	if err := errors.Join(workspace.Empty(tests), workspace.Empty(rewards)); err != nil {
		return nil, err
	}
	if err := workspace.Copy(filepath.Join(s.task.Harbor.Dir, "tests"), tests, nil); err != nil {
		return nil, err
	}
	if err := os.Chmod(filepath.Join(tests, "test.sh"), 0o755); err != nil {
		return nil, err
	}
	result, err := s.box.Run(ctx, sandbox.Shell(harborTests+"/test.sh", append(s.env(), s.task.Harbor.TestEnv...)...))
	if err != nil {
		return nil, err
	}
	if err := killed(result); err != nil {
		return nil, err
	}
	for _, name := range []string{"reward.json", "reward.txt"} {
		text, err := workspace.Read(rewards, name, tasks.MaxReward)
		if errors.Is(err, fs.ErrNotExist) {
			continue
		}
		if err != nil {
			return nil, err
		}
		reward, err := tasks.ParseReward(text)
		if _, ok := reward.Main(); err == nil && !ok {
			err = fmt.Errorf(`%s has several members, and no "reward"`, name)
		}
		return reward.Scores(testsScore, redact.Secrets(result.Output)), err
	}
	return nil, fmt.Errorf("test.sh wrote no reward.json or reward.txt in %s; %s", harborRewards, result)
}
