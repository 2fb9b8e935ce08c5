//go:build installed

package sandboxes_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
)

var remotes = []setting{remote, remoteNone}

// startHanging starts a rollout whose agent has solved its task and hangs, and returns the process ID of its ssh.
func (r *rig) startHanging(flags ...string) int {
	r.flags = append(flags, "--sandbox-command", "echo $$ >ssh.pid; exec "+r.ssh())
	r.start(r.tasks(fields{"check": "test -e solved"}), script("touch solved; "+strays+"; sleep 600"))
	r.await("sleep 600")
	r.await("sleep 603")
	text, _ := os.ReadFile(r.path("ssh.pid"))
	pid, err := strconv.Atoi(strings.TrimSpace(string(text)))
	if err != nil {
		r.Fatal(err)
	}
	return pid
}

func (r *rig) awaitFarSideGone() {
	r.eventually("the far side has cleaned up", func() bool {
		left, _ := filepath.Glob(r.path("tmp/interpose-remote-*"))
		return len(left)+len(r.processes()) == 0
	})
}

func TestCutStreamFailsTheRollout(t *testing.T) {
	each(t, remotes, func(r *rig) {
		syscall.Kill(r.startHanging(), syscall.SIGKILL)
		r.awaitFarSideGone()
		if res := r.expect("failed/sandbox null"); !strings.Contains(res.Reason, "was cut") {
			r.Errorf("got %q", res.Reason)
		}
	})
}

func TestStalledStreamFailsTheRolloutAndTheFarSideCleansUpAlone(t *testing.T) {
	each(t, remotes, func(r *rig) {
		syscall.Kill(r.startHanging("--remote-timeout", "4s"), syscall.SIGSTOP)
		r.cmd.Process.Signal(syscall.SIGSTOP) // so that it cannot be the host that ends the far side
		r.awaitFarSideGone()
		r.cmd.Process.Signal(syscall.SIGCONT)
		if res := r.expect("failed/sandbox null"); !strings.Contains(res.Reason, "stalled") {
			r.Errorf("got %q", res.Reason)
		}
	})
}

func TestDeadlineThatPassesInAStallIsNotScored(t *testing.T) {
	each(t, []setting{remoteNone}, func(r *rig) {
		// The agent stalls its own stream, so that this comes before the deadline.
		r.flags = []string{
			"--sandbox-command", "echo $$ >ssh.pid; exec " + r.ssh(), "--remote-timeout", "8s", "--timeout", "5s",
			"--harness", "command", "--harness-command", "kill -STOP $(cat " + r.path("ssh.pid") + "); sleep 600",
		}
		r.start(r.tasks(fields{}), script())
		r.cmd.Wait()
		r.awaitFarSideGone()
		if r.expect("timeout null"); !strings.Contains(r.stdout.String(), `"sandbox":"the stream to the remote sandbox stalled`) {
			r.Errorf("got %s", &r.stdout)
		}
	})
}

func TestFarSideIsAnotherNetworkAndGetsTheProgramOnce(t *testing.T) {
	each(t, []setting{remoteNone}, func(r *rig) {
		here, _ := os.Readlink("/proc/self/ns/net")
		r.flags = []string{"--sandbox-command", r.ssh() + " XDG_CACHE_HOME=" + r.path("cache")}
		var first os.FileInfo
		for range 2 {
			r.start(r.tasks(fields{"check": fmt.Sprintf(`test "$(readlink /proc/self/ns/net)" != %q`, here)}), script())
			r.expect("completed 1")
			sent, _ := filepath.Glob(r.path("cache/interpose/*"))
			if len(sent) != 1 {
				r.Fatalf("the far side has %v", sent)
			}
			info, _ := os.Stat(sent[0])
			if first != nil && !os.SameFile(first, info) {
				r.Error("the program was sent again")
			}
			first = info
		}
	})
}

func TestFarSideCanUseAContainer(t *testing.T) {
	each(t, []setting{{"remote-container", "bash"}}, func(r *rig) {
		r.write("task/environment/given", "1\n")
		r.start(r.harbor("COPY given .\n", "cat /etc/answer > /logs/verifier/reward.txt"), script("cp given /etc/answer"))
		r.expect("completed 1")
	})
}
