package rollout

import (
	"cmp"
	"context"
	"fmt"
	"path"
	"regexp"
	"strings"

	"github.com/interpose/interpose/internal/redact"
	"github.com/interpose/interpose/internal/sandbox"
	"github.com/interpose/interpose/internal/timelimit"
	"github.com/interpose/interpose/internal/workspace"
	"github.com/interpose/interpose/trace"
)

// taskScorers returns what the task itself is scored by. That runs the policy's
// code, so it runs in the sandbox.
func (s *site) taskScorers() []step {
	var steps []step
	if s.task.Harbor != nil {
		steps = append(steps, step{testsScore, timelimit.Forever, s.harborTests}) // each of its parts has a limit
	}
	if s.task.Check != "" {
		steps = append(steps, step{checkScore, s.task.CheckTimeout, s.check})
	}
	return steps
}

func (s *site) harborTests(ctx context.Context) ([]trace.Score, error) {
	scores, err := s.trial.Score(ctx, s.cfg.Weights)
	return scores, s.harmToTests(err)
}

func (s *site) check(ctx context.Context) ([]trace.Score, error) {
	scores, err := s.runCheck(ctx)
	if isFullDisk(err) && s.metDiskLimit() { // a policy must not get out of a 0 by leaving the check no room
		return []trace.Score{{Name: checkScore, Weight: 1, Note: "the agent had filled the disk: " + err.Error()}}, nil
	}
	return scores, s.harmToTests(err)
}

// runCheck gives 1 if the task's check succeeds and 0 if it fails. It has a sandbox of its own, so
// that nothing the policy left in its home or in /tmp has a say, unless the task keeps its processes.
func (s *site) runCheck(ctx context.Context) ([]trace.Score, error) {
	env, err := s.giveCheckFiles(ctx)
	if err != nil {
		return nil, err
	}
	if !s.task.KeepProcesses {
		spec := s.spec()
		spec.Volumes = []sandbox.Volume{s.checkFiles()}
		_ = workspace.Enter(s.workspace) // a policy must not get out of a 0 by locking or removing it
		if err := s.openBox(ctx, "check", spec); err != nil {
			return nil, err
		}
	}
	check := sandbox.Shell(s.task.Check, env...)
	check.Secluded = s.task.KeepProcesses
	result, err := s.run(ctx, check)
	score := trace.Score{Name: checkScore, Weight: 1, Note: redact.Secrets(result.Output)}
	if err := cmp.Or(err, result.Killed()); err != nil {
		return []trace.Score{score}, err
	}
	s.warnOfWithheldTask(result.Output)
	if s.cannotStart(ctx, result.Code) {
		return nil, s.hint(fmt.Errorf("cannot start: %s", strings.TrimSpace(result.Output)))
	}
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
	command := sandbox.Shell(probe)
	command.Secluded = s.task.KeepProcesses
	result, err := s.run(ctx, command)
	return err == nil && result.Code != 0
}

var setsPath = regexp.MustCompile(`\bPATH=`)
