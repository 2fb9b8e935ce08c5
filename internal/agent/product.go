package agent

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/base64"
	"fmt"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"strings"
	"time"

	"github.com/interpose/interpose/internal/dialect"
	"github.com/interpose/interpose/internal/proc"
	"github.com/interpose/interpose/trace"
)

// product is what Claude Code and Codex have in common, in how they are found and run.
type product struct {
	// name is that of the harness and of its program.
	name string
	// npm is its package, and tested the version that tests/agents runs.
	npm, tested string
	// broken is that of [releases].
	broken map[string]string
	// history is the folder, within the agent's own, that holds its conversations.
	history string
	// resume is shell text that runs a later turn's arguments. It has that folder as $history.
	resume string
}

// hold is how long an agent is told to wait for the model or for a hook.
const hold = 24 * time.Hour

// find returns the program's real path.
func (p product) find(bin string) (string, error) {
	found, err := findProgram(cmp.Or(bin, p.name))
	if err != nil {
		return "", fmt.Errorf("%w; install it with: npm install -g %s@%s", err, p.npm, p.tested)
	}
	return filepath.EvalSymlinks(found)
}

// describe checks that the program runs, and which version it is.
func (p product) describe(ctx context.Context, bin, mount string) (Program, error) {
	known := releases{tested: p.tested, broken: p.broken, cure: fmt.Sprintf("install it with: npm install -g %s@%s", p.npm, p.tested)}
	warning, err := known.check(ctx, bin)
	return Program{Mounts: []string{mount}, Warning: warning}, err
}

// query returns a program's output. The program sees none of the user's settings.
func query(ctx context.Context, bin string, args ...string) ([]byte, error) {
	home, err := os.MkdirTemp("", "interpose-")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(home)
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	stdout, stderr := proc.NewOutput(16<<20), proc.NewOutput(500)
	cmd := exec.Command(bin, args...)
	cmd.Dir, cmd.Env, cmd.Stdout, cmd.Stderr = home, proc.Env("HOME="+home), stdout, stderr
	code, err := proc.Run(ctx, cmd)
	if err == nil && code != 0 {
		err = fmt.Errorf("exit code %d: %q", code, strings.TrimSpace(stderr.String()))
	}
	if err != nil {
		return nil, fmt.Errorf("%s %s: %w", bin, strings.Join(args, " "), err)
	}
	return []byte(stdout.String()), nil
}

// turn is the process for one user turn, as it is put together.
type turn struct {
	Process
	home string
	// folder is the agent's own folder for this turn, below the home.
	folder string
}

// newTurn starts the process for user turn n. An agent reads settings, hooks and
// variables from many files of its folder, and a tool can write there. So each
// later turn has a new folder, under a name that no tool has seen, and shares
// only the history with the first.
func (p product) newTurn(r Rollout, n int) *turn {
	t := &turn{Process: Process{Files: map[string][]byte{}}, home: r.Home, folder: "." + p.name}
	if n > 0 {
		history := t.path(p.history)
		t.folder += "-" + rand.Text()
		t.Args = []string{"/bin/sh", "-c", `history=$1; ln -s "$1" "$2" || exit; shift 2; ` + p.resume, "sh", history, t.path(p.history)}
	}
	return t
}

// path returns the place of a name in the agent's folder.
func (t *turn) path(name string) string { return path.Join(t.home, t.folder, name) }

// file adds a file to the agent's folder and returns its path.
func (t *turn) file(name string, content []byte) string {
	t.Files[path.Join(t.folder, name)] = content
	return t.path(name)
}

// copySkills has the process first copy the sandbox's folder of skills to a name in the agent's folder.
func (t *turn) copySkills(skills, name string) {
	const script = `mkdir -p "$2" && { [ ! -d "$1" ] || cp -R "$1/." "$2"; } || exit; shift 2; exec "$@"`
	t.Args = append([]string{"/bin/sh", "-c", script, "sh", skills, t.path(name)}, t.Args...)
}

func (t *turn) arg(args ...string) { t.Args = append(t.Args, args...) }

// image reads a part that is not text. Neither agent takes anything but an
// image, nor fetches one.
func (p product) image(part trace.Part) (mediaType string, data []byte, err error) {
	rest, isImage := strings.CutPrefix(part.ImageURL, "data:image/")
	kind, encoded, isBase64 := strings.Cut(rest, ";base64,")
	data, err = base64.StdEncoding.DecodeString(encoded)
	if !isImage || !isBase64 || err != nil {
		return "", nil, fmt.Errorf("the %s harness takes only text and images given as base64 data: URLs", p.name)
	}
	return "image/" + kind, data, nil
}

// model returns a name to ask for. The server imposes its own, if it has one.
func (r Rollout) model() string { return cmp.Or(r.Model, dialect.AnyModel) }

// access returns the variables that "interpose hook" reads.
func (r Rollout) access() []string {
	return []string{"INTERPOSE_URL=" + r.URL, "INTERPOSE_API_KEY=" + r.Key}
}

// object is JSON or TOML for an agent to read.
type object = map[string]any
