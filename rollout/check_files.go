package rollout

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/interpose/interpose/internal/answer"
	"github.com/interpose/interpose/internal/sandbox"
	"github.com/interpose/interpose/internal/workspace"
)

const (
	answerVariable = "INTERPOSE_ANSWER_FILE"
	taskVariable   = "INTERPOSE_TASK_FILE"
	// checkFilesDir is where a sandbox shows both files. It is a read-only mount at
	// the top, so the policy's code can neither change them nor move their folder.
	checkFilesDir = "/.interpose-check"
	// withheldTask is the name of no file. A check that fails to open it says how to get one.
	withheldTask = "name-" + taskVariable + "-in-the-check-to-get-this-file"
)

// checkFiles is the folder that a check sees at checkFilesDir, and no process that the agent has left.
func (s *site) checkFiles() sandbox.Volume {
	return sandbox.Volume{Source: s.path("check-files"), Target: checkFilesDir, ReadOnly: true, Secluded: s.task.KeepProcesses}
}

// giveCheckFiles writes the final answer and the task for a check, once the agent
// is dead. It returns the check's variables.
func (s *site) giveCheckFiles(ctx context.Context) (env []string, err error) {
	final := s.printed
	if s.sealed != "" {
		recorded, err := s.cfg.Store.Trace(s.sealed)
		if err != nil {
			return nil, err
		}
		final = cmp.Or(answer.Of(recorded), final)
	}
	dir := s.checkFiles().Source
	err = errors.Join(workspace.Enter(dir), workspace.Write(dir, "answer.txt", []byte(final), 0o444))
	taskFile := withheldTask
	if s.checkWantsTask() {
		taskFile = "task.json"
		err = errors.Join(err, workspace.Write(dir, taskFile, s.task.JSON, 0o444))
	}
	err = errors.Join(err, os.Chmod(dir, 0o755)) // for a check that runs as another user
	err = cmp.Or(err, s.lease.Push(ctx, dir))

	inside := checkFilesDir
	if s.boxes.Kind == sandbox.None {
		inside = s.lease.Path(dir)
	}
	return []string{answerVariable + "=" + path.Join(inside, "answer.txt"), taskVariable + "=" + path.Join(inside, taskFile)}, err
}

var pathLike = regexp.MustCompile(`[\w./+-]+`)

// checkWantsTask reports whether the task's variable is named by the check, or by
// a script that it may run. Most checks run the policy's code, which could read
// the expected answer in a file that nobody had asked for.
func (s *site) checkWantsTask() bool {
	names := func(text string) bool { return strings.Contains(text, taskVariable) }
	if names(s.task.Check) || names(s.task.Setup) || slices.ContainsFunc(slices.Collect(maps.Values(s.task.Files)), names) {
		return true
	}
	for _, word := range pathLike.FindAllString(s.task.Check, -1) {
		if filepath.IsAbs(word) && names(readScript(word)) {
			return true
		}
		// This reads the user's own folder, and not the copy that the policy had.
		if s.cfg.Workspace != "" && names(readScript(filepath.Join(s.cfg.Workspace, word))) {
			return true
		}
	}
	return false
}

// readScript returns the text of a small file of the host, or "".
func readScript(path string) string {
	const largest = 1 << 20
	info, err := os.Stat(path)
	if err != nil || !info.Mode().IsRegular() || info.Size() == 0 || info.Size() > largest {
		return ""
	}
	text, _ := os.ReadFile(path) // what cannot be read names nothing
	return string(text)
}

// warnOfWithheldTask looks in a check's output for a sign that it wanted the task after all.
func (s *site) warnOfWithheldTask(output string) {
	if strings.Contains(output, withheldTask) {
		s.warnOnce("a check tried to open $" + taskVariable + ", which is there only if the check or its script names it: " +
			"add '# " + taskVariable + "' to the end of the check")
	}
}
