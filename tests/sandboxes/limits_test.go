//go:build installed

package sandboxes_test

import (
	"strings"
	"sync"
	"testing"

	"github.com/interpose/interpose/internal/scripted"
)

var limited = []setting{bwrap, container, apptainer, remote, remoteNone}

func (r *rig) expectLimit(want, resource string) {
	r.Helper()
	if res := r.expect(want); res.Scores["limit."+resource] != 1 || len(res.Scores) != 2 {
		r.Errorf("scores %v; tools said %q", res.Scores, r.said())
	}
}

func TestPolicyMeetsItsDiskLimitAndCanMakeRoom(t *testing.T) {
	each(t, limited, func(r *rig) {
		r.flags = []string{"--disk-limit", "1G"} // the task's own comes first
		r.start(r.tasks(fields{"disk_limit": "8M", "check": "test ! -s blocked && test -s free"}),
			script("head -c 12000000 /dev/zero > $TMPDIR/big", "while (echo a > blocked); do sleep 0.05; done", "rm $TMPDIR/big", "echo a > free"))
		if r.expectLimit("completed 1", "disk"); !strings.Contains(r.said(), "size limit exceeded") {
			r.Errorf("the policy saw %q", r.said())
		}
	})
}

func TestPolicyThatGoesOnFillingTheDiskIsStoppedAndScored(t *testing.T) {
	each(t, []setting{bwrap, remoteNone}, func(r *rig) {
		r.flags = []string{"--disk-limit", "1M"}
		r.start(r.tasks(fields{"check": "test -e 1"}), script(`for i in {1..60000}; do : > $i; ((i % 1000)) || sleep 0.2; done`))
		r.expectLimit("truncated 1", "disk")
	})
}

func TestPolicyMeetsItsMemoryLimit(t *testing.T) {
	each(t, limited, func(r *rig) {
		r.flags = []string{"--memory-limit", "150M"}
		r.start(r.tasks(fields{"check": "grep -x 137 code"}), script(`tail -n 1 <(head -c 300000000 /dev/zero; sleep 60); echo $? > code`))
		r.expectLimit("completed 1", "memory")
	})
}

func TestCheckThatMeetsTheMemoryLimitScoresZero(t *testing.T) {
	each(t, []setting{bwrap, container}, func(r *rig) {
		r.start(r.tasks(fields{"memory": "150M", "check": `tail -n 1 <(head -c 300000000 /dev/zero; sleep 60)`}), script())
		r.expectLimit("completed 0", "memory")
	})
}

func TestPolicyMeetsItsLimitOnProcesses(t *testing.T) {
	each(t, limited, func(r *rig) {
		r.flags = []string{"--pids-limit", "100"}
		// The kernel refuses the last of them, or else the init kills it.
		r.start(r.tasks(fields{"check": "true"}), script(`sh -c 'for i in $(seq 150); do sleep 600 >/dev/null 2>&1 & done; wait $!' & wait; kill 0`))
		r.cmd.Wait()
		if out := r.stdout.String(); !strings.Contains(out, `"limit.pids":1`) || !strings.Contains(out, `"reward":1`) {
			r.Errorf("got %s%s", out, &r.stderr)
		}
	})
}

func TestRolloutOnADiskThatANeighbourFilledGetsNoReward(t *testing.T) {
	each(t, []setting{none, bwrap}, func(r *rig) {
		r.wrapper = []string{"unshare", "--mount", "sh", "-ec", `mount -t tmpfs -o size=16m none tmp; exec "$@"`, "sh"}
		r.flags = []string{"--failure-reward", "sandbox=-1"}
		r.write("tasks.jsonl", `{"id": "clumsy", "prompt": "clumsy", "check": "false"}`+"\n"+`{"id": "careful", "prompt": "careful", "check": "test -s out"}`)
		// The careful one writes while the clumsy one has the disk full.
		var begun, full, written sync.WaitGroup
		begun.Add(1)
		full.Add(1)
		written.Add(1)
		r.start("tasks.jsonl", func(request scripted.Request) scripted.Step {
			clumsy, first := strings.Contains(string(request.Body), "clumsy"), !strings.Contains(string(request.Body), `"role":"tool"`)
			switch {
			case clumsy && first:
				begun.Wait()
				return scripted.Step{Shell: []string{"yes > big"}}
			case clumsy:
				full.Done()
				written.Wait()
				return scripted.Step{Say: "Done."}
			case first:
				begun.Done()
				full.Wait()
				return scripted.Step{Shell: []string{"echo hello > out"}}
			}
			written.Done()
			return scripted.Step{Say: "Done."}
		})
		r.cmd.Wait()
		got := map[string]string{}
		for _, res := range r.results() {
			got[res.Task] = res.outcome()
		}
		if got["clumsy"] != "completed 0" || got["careful"] != "failed/sandbox null" {
			r.Errorf("got %v\n%s", got, &r.stderr)
		}
	})
}

func TestSandboxesNeedNoRoot(t *testing.T) {
	each(t, []setting{bwrap, apptainer, {"apptainer-sif", "bash"}}, func(r *rig) {
		r.becomeNobody()
		r.flags = []string{"--pids-limit", "300"}
		for _, keep := range []bool{false, true} {
			r.start(r.tasks(fields{"keep_processes": keep, "check": "grep -x 65534 user && grep -x 300 most"}), script("id -u > user; ulimit -u > most"))
			r.expect("completed 1")
		}
	})
}

// A dead sandbox is run again, which would give the policy a second try. The kernel's limit keeps this one small.
func TestForkBombIsThePolicysOwn(t *testing.T) {
	each(t, []setting{container, bwrap}, func(r *rig) {
		if r.sandbox == "bwrap" {
			r.becomeNobody()
		}
		r.flags = []string{"--pids-limit", "60"}
		r.start(r.tasks(fields{"check": "true"}), script(`f() { f & f & sleep 2; }; f 2>/dev/null & sleep 2`))
		r.cmd.Wait()
		if res := r.results(); len(res) != 1 || res[0].Reward == nil || res[0].Scores["limit.pids"] != 1 {
			r.Errorf("got %s%s", &r.stdout, &r.stderr)
		}
	})
}
