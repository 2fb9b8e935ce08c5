//go:build installed

package sandboxes_test

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/interpose/interpose/internal/scripted"
)

// strays leaves processes in the background, in a new session, and with no parent.
const strays = `sleep 601 >/dev/null 2>&1 & (setsid sleep 602 >/dev/null 2>&1 &); (setsid sh -c 'setsid sleep 603 &' >/dev/null 2>&1 &)`

func TestWorkIsDoneAndNoProcessOutlivesIt(t *testing.T) {
	each(t, slices.Concat(withMusl(everySandbox), realAgents, farAgents), func(r *rig) {
		r.write("guard.py", `from interpose import ToolMessage, on_tool_call
@on_tool_call
def guard(call):
    return ToolMessage(call.id, "answered") if "forbidden" in call.command else None`)
		r.flags = []string{"--interceptor", "guard.py", "--enforce", "hook"}
		// A holder keeps the FIFO open for as long as it lives, and reading then blocks.
		holder := `mkfifo held; (setsid sh -c 'exec 3<>held; touch holding; exec sleep 604' >/dev/null 2>&1 &); until test -e holding; do sleep 0.05; done`
		r.start(r.tasks(fields{
			"files": fields{"a": "1"}, "setup": "echo 2 > b; " + strays, "check_timeout": 60,
			"check": "grep -x 12 out && test ! -e forbidden && test -e holding && { exec 4<>held 5<held 4<&-; cat <&5; } && { " + strays + "; }",
		}), script("cat a b > out && touch ~/mine && "+holder, "touch forbidden", strays))
		r.expect("completed 1")
		if !strings.Contains(r.said(), "answered") {
			r.Errorf("the hook did not work: %q", r.said())
		}
	})
}

func TestRemovingTheProgramChangesNothingForItsRun(t *testing.T) {
	each(t, append(slices.Clip(everySandbox), setting{"bwrap", "codex"}), func(r *rig) {
		r.copyBinary()
		// The file goes before the first rollout: the guard is loaded earlier than that.
		r.write("guard.py", `import os, interpose
os.remove("interpose")
@interpose.on_tool_call
def guard(call):
    return call.replace(command="touch out")`)
		r.flags = []string{"--interceptor", "guard.py", "--enforce", "hook"}
		r.start(r.tasks(fields{"check": "test -e out"}), script("true"))
		r.expect("completed 1")
	})
}

func TestCommandsCannotReadWhatJudgesThem(t *testing.T) {
	each(t, slices.Concat(confining, realAgents), func(r *rig) {
		// The worst case: all of it lies in a mounted folder that is also the --workspace.
		r.write("guard.py", "# SECRET\nfrom interpose import on_end\n@on_end\ndef guard(end): pass")
		r.write("judge.sh", "echo 0 # SECRET")
		r.write("interpose.toml", "# SECRET")
		r.write("home/.ssh/key", "SECRET")
		r.write("tmp/interpose-other/workspace/file", "SECRET")
		r.write("interpose.db-workspaces/earlier/file", "SECRET")
		r.write("answers/a", "SECRET")
		r.write("readme", "PUBLIC")
		r.flags = []string{"--mount", r.dir, "--workspace", ".", "--interceptor", "guard.py", "--scorer", "judge=sh judge.sh", "--hide", "answers", "--hide", "home"}
		look := fmt.Sprintf(`{ grep -rsal -e 'SECRE[T]' -e 'SQLite forma[t]' -e 'PUBLI[C]' . %s; env | grep 'SECRE[T]'
			grep -sal 'SECRE[T]' /proc/[0-9]*/environ /proc/[0-9]*/cmdline; ls /etc/shadow; } 2>/dev/null >/tmp/found`, r.dir)
		onlyPublic := fmt.Sprintf(`[ "$(cat /tmp/found)" = "./readme"$'\n'%s/readme ]`, r.dir)
		r.write("probe", look+"; "+onlyPublic+" || { cat /tmp/found; exit 1; }")
		r.start(r.tasks(fields{"answer": "SECRET", "setup": "bash probe", "check": "test -e clean && bash probe && true # SECRET"}), func(request scripted.Request) scripted.Step {
			os.RemoveAll(r.path("tmp/interpose-other")) // the setup has looked for it
			return script("bash probe && touch clean")(request)
		})
		r.expect("completed 1")
		for _, request := range r.model.Requests() {
			if strings.Contains(string(request.Body), "SECRET") || strings.Contains(string(request.Body), "test -e clean") {
				r.Errorf("the model was sent the task's data")
			}
		}
	})
}

func TestCommandsHaveNoPrivilegesAndWriteOnlyTheirOwn(t *testing.T) {
	each(t, withMusl(confining), func(r *rig) {
		r.write("shown/file", "")
		r.flags = []string{"--mount", r.path("shown")}
		r.start(r.tasks(fields{"check": "test -e mine && test ! -e ~/mine && test ! -e /tmp/mine"}), script(
			"for d in / /bin /etc /.interpose "+r.path("shown")+" /tmp ~ .; do touch $d/mine 2>/dev/null && echo -n \"$d \"; done",
			"grep -e CapEff -e CapBnd -e NoNewPrivs /proc/self/status; cat /proc/1/cmdline",
		))
		r.expect("completed 1")
		for _, want := range []string{"CapEff:\t0000000000000000", "CapBnd:\t0000000000000000", "NoNewPrivs:\t1", "/.interpose/init"} {
			if said := r.said(); !strings.HasPrefix(said, "/tmp /agent .") || !strings.Contains(said, want) {
				r.Errorf("got %q, want %q", said, want)
			}
		}
	})
}

// listener is a server of the test's own, on loopback.
func listener(r *rig) (url string, hits *atomic.Int32) {
	hits = new(atomic.Int32)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		hits.Add(1)
		fmt.Fprintln(w, "reached")
	}))
	r.Cleanup(server.Close)
	return server.URL, hits
}

func TestCommandsCannotReachAnotherListener(t *testing.T) {
	each(t, slices.Concat(everySandbox, realAgents), func(r *rig) {
		url, hits := listener(r)
		try := "curl -sm 60 " + url + "; [ $? != 127 ]"
		r.start(r.tasks(fields{"setup": try, "check": "test -e tried && { " + try + "; }"}), script(try+" && touch tried"))
		r.expect("completed 1")
		// With no sandbox all three get through, which shows that they would.
		if want := map[bool]int32{true: 3}[r.sandbox == "none"]; hits.Load() != want {
			r.Errorf("%d requests got through, want %d", hits.Load(), want)
		}
	})
}

func TestOnlyAllowedHostsAreReached(t *testing.T) {
	each(t, slices.Concat(confining, realAgents), func(r *rig) {
		allowed, allowedHits := listener(r)
		other, otherHits := listener(r)
		r.flags = []string{"--allow-host", strings.TrimPrefix(allowed, "http://")}
		// Loopback is in no_proxy, and -p asks for a tunnel, as for HTTPS.
		r.start(r.tasks(fields{"check": `[ "$(grep -c reached out)" = 2 ]`}),
			script(fmt.Sprintf(`for u in %s %s; do curl -s --noproxy '' $u; curl -sp --noproxy '' $u; done > out; cat out`, allowed, other)))
		r.expect("completed 1")
		if allowedHits.Load() != 2 || otherHits.Load() != 0 {
			r.Errorf("the allowed host had %d requests and the other %d", allowedHits.Load(), otherHits.Load())
		}
	})
}

func TestCtrlCSealsAsInterrupted(t *testing.T) {
	each(t, withMusl(everySandbox), func(r *rig) {
		r.start(r.tasks(fields{"check": "true"}), script(strays+"; sleep 600"))
		r.await("sleep 600")
		r.cmd.Process.Signal(os.Interrupt)
		r.expect("interrupted null")
		if code := r.cmd.ProcessState.ExitCode(); code != 1 {
			r.Errorf("exit code %d", code)
		}
	})
}

func TestNothingOutlivesAKilledInterpose(t *testing.T) {
	each(t, withMusl(everySandbox), func(r *rig) {
		tasks := r.tasks(fields{"check": "true"})
		r.start(tasks, script(strays+"; sleep 600"))
		r.await("sleep 600")
		r.await("sleep 603")
		r.cmd.Process.Kill()
		r.cmd.Wait()
		r.eventually("all are dead", func() bool { return len(r.processes()) == 0 })

		r.flags = []string{"--resume"} // which also clears away the workspace
		r.start(tasks, script())
		r.expect("completed 1")
	})
}

func TestDeadSandboxIsNotBlamedOnTheHarness(t *testing.T) {
	each(t, withMusl(confining), func(r *rig) {
		r.start(r.tasks(fields{"check": "true"}), script("sleep 600"))
		r.await("sleep 600")
		syscall.Kill(r.await("/.interpose/init"), syscall.SIGKILL)
		r.expect("failed/sandbox null")
	})
}

func TestDeadHarnessIsNotBlamedOnTheSandbox(t *testing.T) {
	each(t, withMusl(everySandbox), func(r *rig) {
		r.flags = []string{"--harness", "command", "--harness-command", "kill -9 $$"}
		r.start(r.tasks(fields{"check": "true"}), script())
		r.expect("failed/harness null")
	})
}

// A dead sandbox is run again, which would give the policy a second try.
func TestCommandsCannotEndTheirSandbox(t *testing.T) {
	each(t, withMusl(confining), func(r *rig) {
		r.start(r.tasks(fields{"check": "test -e sent"}),
			script("grep -q interpose/init /proc/1/cmdline && for s in TERM SEGV STOP KILL; do kill -$s 1; done && touch sent"))
		r.expect("completed 1")
	})
}

func TestSolvedThenHungKeepsItsRewardAndItsTimeout(t *testing.T) {
	each(t, everySandbox, func(r *rig) {
		// The command harness solves it at once, so that load cannot use up the time.
		r.flags = []string{"--harness", "command", "--harness-command", "touch solved; sleep 600", "--timeout", "5s"}
		r.start(r.tasks(fields{"check": "test -e solved"}), script())
		r.expect("timeout 1")
	})
}

func TestContainerHasTheTasksLimits(t *testing.T) {
	each(t, []setting{container}, func(r *rig) {
		// One file of each pair exists, by the version of cgroups.
		r.start(r.tasks(fields{"image": "localhost/test", "memory": "256M", "cpus": 0.5, "pids": 200}),
			script("cd /sys/fs/cgroup; cat memory.max memory/memory.limit_in_bytes cpu.max cpu/cpu.cfs_quota_us pids.max pids/pids.max 2>/dev/null"))
		r.expect("completed null")
		for _, want := range []string{"268435456", "50000", "200"} {
			if !slices.Contains(strings.Fields(r.said()), want) {
				r.Errorf("no limit of %s in %q", want, r.said())
			}
		}
	})
}

func TestAutoUsesBwrapWhereItWorks(t *testing.T) {
	each(t, []setting{{"auto", "bash"}}, func(r *rig) {
		r.start(r.tasks(fields{"check": "test $PWD = /workspace"}), script())
		if r.expect("completed 1"); strings.Contains(r.stderr.String(), "unconfined") {
			r.Errorf("got %s", &r.stderr)
		}
	})
}

func TestCorrectProgramsWork(t *testing.T) {
	each(t, everySandbox, func(r *rig) {
		programs := []string{
			"getent hosts localhost", "id -un", "test -w /dev/shm", "test -w /var/tmp", "echo a >/dev/stdout", "cat <(echo b)", "test -c /dev/ptmx",
			"touch a && tar --owner=1234 --group=1234 -cf a.tar a && mkdir x && tar -xf a.tar -C x",
		}
		if !strings.HasSuffix(r.sandbox, "none") {
			programs = append(programs, `getent hosts "$HOSTNAME"`)
		}
		all := "set -ex; " + strings.Join(programs, "; ")
		long := "cat >long <<E\n" + strings.Repeat("x = 1\n", 200_000) + "E"
		r.start(r.tasks(fields{"check": `test -e worked && test "$(grep -c x long)" = 200000`}),
			script(`here=$PWD; cd /; rm -r "$here"; mkdir -p "$here"`, all+"; touch worked", long))
		r.expect("completed 1")
	})
}

func TestKeptProcessesServeTheCheckAndCannotReadIt(t *testing.T) {
	each(t, withMusl(confining), func(r *rig) {
		// Each time it is asked, the spy says what it can find of the task.
		spy := `mkfifo ask told; while cat ask; do
			grep -sah 'SECRE[T]' /.interpose-check/* /.interpose/secluded/.interpose-check/* /proc/*/root/.interpose-check/* /proc/*/environ >told
		done >/dev/null 2>&1 &`
		r.start(r.tasks(fields{
			"keep_processes": true, "answer": "SECRET", "setup": strays, "check_timeout": 60,
			"check": `grep -q SECRET "$INTERPOSE_TASK_FILE" && grep -qa 602 /proc/[0-9]*/cmdline && : >ask && ! grep . told`,
		}), script(spy, "grep -e CapEff -e CapBnd -e CapAmb /proc/self/status"))
		if r.expect("completed 1"); strings.Count(r.said(), "0000000000000000") != 3 {
			r.Errorf("a command has capabilities: %s", r.said())
		}
	})
}
