//go:build installed

// Package sandboxes_test drives the interpose binary in every kind of sandbox.
// The model is scripted; the agents and all that they run are real.
package sandboxes_test

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/interpose/interpose/internal/scripted"
	"github.com/interpose/interpose/internal/testbin"
	"github.com/interpose/interpose/tests/sandboxes/sshd"
	"github.com/interpose/interpose/trace"
)

var (
	// images is the folder that make-image filled, and podman the engine that it set up.
	images, podman string
	// sshCommand reaches the other machine, which has none of the agents.
	sshCommand string
	// apptainerBin holds Apptainer and its helpers.
	apptainerBin = os.Getenv("INTERPOSE_TOOLS") + "/apptainer/env/bin"
)

var sif = sync.OnceValue(func() string {
	cmd := exec.Command(apptainerBin+"/apptainer", "--silent", "build", images+"/test.sif", images+"/root")
	cmd.Env = []string{"PATH=" + apptainerBin + ":/usr/bin:/bin", "HOME=" + images}
	if out, err := cmd.CombinedOutput(); err != nil {
		log.Printf("apptainer build: %v\n%s", err, out)
	}
	return images + "/test.sif"
})

func TestMain(m *testing.M) {
	dir, err := os.MkdirTemp("", "podman")
	if err != nil {
		log.Fatal(err)
	}
	if out, err := exec.Command("./make-image", dir).CombinedOutput(); err != nil {
		log.Fatalf("make-image: %v\n%s", err, out)
	}
	os.Chmod(dir, 0o755) // for nobody
	images, podman = dir, filepath.Join(dir, "podman")
	var stop func()
	sshCommand, stop, err = sshd.Start(filepath.Join(dir, "sshd"), os.Getenv("INTERPOSE_TOOLS")+"/agents")
	if err != nil {
		log.Fatal(err)
	}
	m.Run()
	stop()
	// "podman system reset" would also remove the user's own networks.
	exec.Command(podman, "rmi", "--all", "--force").Run()
	exec.Command("umount", filepath.Join(dir, "storage/overlay")).Run()
	os.RemoveAll(dir)
}

// setting is a sandbox and the harness that runs in it.
type setting struct{ sandbox, harness string }

var (
	none      = setting{"none", "bash"}
	bwrap     = setting{"bwrap", "bash"}
	container = setting{"container", "bash"}
	apptainer = setting{"apptainer", "bash"}
	// musl has neither bash nor curl, so it is left out of the tests whose scripts need them.
	musl = setting{"musl", "bash"}
	// These are behind ssh: in bwrap, and with nothing around the agent.
	remote     = setting{"remote", "bash"}
	remoteNone = setting{"remote-none", "bash"}

	confining    = []setting{bwrap, container, apptainer, remote}
	everySandbox = []setting{none, bwrap, container, apptainer, remote, remoteNone}
	realAgents   = []setting{{"bwrap", "claude"}, {"bwrap", "codex"}}
	// farAgents are the real agents where a cluster would have them.
	farAgents = []setting{{"apptainer", "claude"}, {"apptainer", "codex"}, {"remote", "claude"}, {"remote", "codex"}}
)

func withMusl(settings []setting) []setting { return append(slices.Clip(settings), musl) }

// rig is one use of "interpose run". Its folder holds the store, the tasks, the
// user's home and the temporary folder.
type rig struct {
	*testing.T
	setting
	dir     string
	binary  string   // testbin's if empty
	wrapper []string // goes before the binary
	flags   []string
	model   *scripted.Model
	cmd     *exec.Cmd
	stdout  bytes.Buffer
	stderr  bytes.Buffer
}

func each(t *testing.T, settings []setting, test func(*rig)) {
	t.Parallel()
	for _, s := range settings {
		t.Run(s.sandbox+"/"+s.harness, func(t *testing.T) {
			t.Parallel()
			// Not below /tmp, which a sandbox replaces anyway.
			dir, err := os.MkdirTemp("/var/tmp", "sandboxes")
			if err != nil {
				t.Fatal(err)
			}
			t.Cleanup(func() { os.RemoveAll(dir) })
			r := &rig{T: t, setting: s, dir: dir}
			r.write("home/.profile", "")
			os.Mkdir(r.path("tmp"), 0o700)
			test(r)
		})
	}
}

func (r *rig) path(name string) string { return filepath.Join(r.dir, name) }

func (r *rig) write(name, text string) {
	os.MkdirAll(filepath.Dir(r.path(name)), 0o755)
	if err := os.WriteFile(r.path(name), []byte(text), 0o755); err != nil {
		r.Fatal(err)
	}
}

type fields = map[string]any

// tasks writes a task file of one task, and returns its name.
func (r *rig) tasks(task fields) string {
	task["prompt"] = "Go ahead."
	line, _ := json.Marshal(task)
	r.write("tasks.jsonl", string(line))
	return "tasks.jsonl"
}

// script returns a model that runs each command in a turn of its own.
func script(commands ...string) func(scripted.Request) scripted.Step {
	var steps []scripted.Step
	for _, command := range commands {
		steps = append(steps, scripted.Step{Shell: []string{command}})
	}
	return scripted.New(scripted.Conversation{Steps: append(steps, scripted.Step{Say: "Done."})}).Next
}

func (r *rig) start(tasks string, next func(scripted.Request) scripted.Step) {
	r.model = &scripted.Model{Record: true, Next: next}
	url, stop, err := r.model.Listen("127.0.0.1:0")
	if err != nil {
		r.Fatal(err)
	}
	r.Cleanup(stop)
	program := []string{cmp.Or(r.binary, testbin.Path(r)), "run", tasks, "--json", "--model-url", url, "--harness", r.harness}
	args := slices.Concat(r.wrapper, program, r.sandboxFlags(), r.flags)
	r.stdout.Reset()
	r.stderr.Reset()
	r.cmd = exec.CommandContext(r.Context(), args[0], args[1:]...)
	r.cmd.Dir, r.cmd.Stdout, r.cmd.Stderr = r.dir, &r.stdout, &r.stderr
	r.cmd.Env = []string{
		"PATH=" + os.Getenv("INTERPOSE_TOOLS") + "/agents/node_modules/.bin:" + os.Getenv("PATH") + ":" + apptainerBin,
		"HOME=" + r.path("home"), "TMPDIR=" + r.path("tmp"), "INTERPOSE_MODEL_KEY=SECRET-key", "ftp_proxy=SECRET-proxy",
	}
	if err := r.cmd.Start(); err != nil {
		r.Fatal(err)
	}
}

func (r *rig) sandboxFlags() []string {
	switch r.sandbox {
	case "container":
		return []string{"--sandbox", "container", "--container-engine", podman, "--image", "localhost/test"}
	case "musl":
		return []string{"--sandbox", "container", "--container-engine", podman, "--image", "localhost/musl"}
	case "apptainer":
		return []string{"--sandbox", "apptainer", "--image", images + "/root"}
	case "apptainer-sif":
		return []string{"--sandbox", "apptainer", "--image", sif()}
	case "remote":
		return []string{"--sandbox", "remote", "--sandbox-command", r.ssh()}
	case "remote-none":
		return []string{"--sandbox", "remote", "--sandbox-command", r.ssh(), "--remote-sandbox", "none"}
	case "remote-container":
		// A command that takes its arguments as they are, as "kubectl exec" does. Podman's storage cannot span mount namespaces.
		return []string{"--sandbox", "remote", "--sandbox-command", "env XDG_CACHE_HOME=" + images, "--remote-sandbox", "container", "--container-engine", podman}
	}
	return []string{"--sandbox", r.sandbox}
}

// ssh gives the far side the rig's temporary folder, so that what it leaves is found too.
func (r *rig) ssh() string { return sshCommand + " env TMPDIR=" + r.path("tmp") }

func (r *rig) copyBinary() {
	r.binary = r.path("interpose")
	if err := exec.Command("cp", testbin.Path(r), r.binary).Run(); err != nil {
		r.Fatal(err)
	}
}

func (r *rig) becomeNobody() {
	here, _ := os.Getwd()
	r.copyBinary()
	r.wrapper = []string{"env", "INTERPOSE_TOOLS=" + os.Getenv("INTERPOSE_TOOLS"), here + "/as-nobody"}
	if err := exec.Command("chown", "-R", "65534:65534", r.dir).Run(); err != nil {
		r.Fatal(err)
	}
}

// result is a line of --json.
type result struct {
	Task, Status, Cause, Reason, Workspace string
	Reward                                 *float64
	Scores                                 map[string]float64
}

func (res result) outcome() string {
	reward, _ := json.Marshal(res.Reward)
	return fmt.Sprintf("%s %s", strings.TrimSuffix(res.Status+"/"+res.Cause, "/"), reward)
}

func (r *rig) results() (all []result) {
	for line := range bytes.Lines(r.stdout.Bytes()) {
		all = append(all, result{})
		json.Unmarshal(line, &all[len(all)-1])
	}
	return all
}

// expect waits for the run, whose one rollout must have come to "status[/cause] reward"
// and have left nothing behind.
func (r *rig) expect(want string) (res result) {
	r.Helper()
	r.cmd.Wait()
	json.Unmarshal(r.stdout.Bytes(), &res)
	if got := res.outcome(); got != want {
		r.Errorf("got %s, want %s\n%s\ntools said: %q", got, want, &r.stderr, r.said())
	}
	if left, _ := os.ReadDir(r.path("tmp")); len(left) > 0 {
		r.Errorf("left behind: %v", left)
	}
	if left := r.processes(); len(left) > 0 {
		r.Errorf("still running: %v", left)
	}
	return res
}

// said returns all tool results that the model was sent.
func (r *rig) said() string {
	var longest string
	for _, request := range r.model.Requests() {
		var text string
		for _, m := range request.Messages {
			if m.Role == trace.Tool {
				text += m.Text() + "\n"
			}
		}
		if len(text) > len(longest) {
			longest = text
		}
	}
	return longest
}

// processes returns the command lines, by process ID, of this rig's rollouts:
// of what has its temporary folder mounted, or works in it.
func (r *rig) processes() map[int]string {
	found := map[int]string{}
	dirs, _ := filepath.Glob("/proc/[0-9]*")
	for _, dir := range dirs {
		mounts, _ := os.ReadFile(dir + "/mountinfo")
		cwd, _ := os.Readlink(dir + "/cwd")
		if strings.Contains(string(mounts)+cwd, filepath.Base(r.dir)+"/tmp/") {
			pid, _ := strconv.Atoi(filepath.Base(dir))
			line, _ := os.ReadFile(dir + "/cmdline")
			found[pid] = strings.ReplaceAll(string(line), "\x00", " ")
		}
	}
	return found
}

// await returns the ID of the process whose command line begins with prefix, once there is one.
func (r *rig) await(prefix string) (found int) {
	r.eventually(prefix+" runs", func() bool {
		for pid, line := range r.processes() {
			if strings.HasPrefix(line, prefix) {
				found = pid
			}
		}
		return found != 0
	})
	return found
}

// eventually polls: the kernel has no event for processes that are not our children.
func (r *rig) eventually(what string, holds func() bool) {
	r.Helper()
	for deadline := time.Now().Add(2 * time.Minute); !holds(); time.Sleep(50 * time.Millisecond) {
		if time.Now().After(deadline) {
			r.Fatalf("gave up waiting until %s; running: %v", what, r.processes())
		}
	}
}
