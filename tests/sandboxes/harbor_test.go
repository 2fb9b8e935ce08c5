//go:build installed

package sandboxes_test

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/interpose/interpose/internal/scripted"
	"github.com/interpose/interpose/internal/testbin"
	"github.com/interpose/interpose/trace"
)

// harbor writes a Harbor task, and returns its folder.
func (r *rig) harbor(dockerfile, tests string) string {
	r.write("task/instruction.md", "Go ahead.")
	r.write("task/task.toml", `verifier.env.GREETING = "hello"`)
	r.write("task/environment/Dockerfile", "FROM localhost/test\nWORKDIR /app\n"+dockerfile)
	r.write("task/tests/test.sh", "#!/bin/bash\n"+tests)
	return "task"
}

func TestRewardFileOfTheAgentIsNotItsScore(t *testing.T) {
	each(t, confining, func(r *rig) {
		r.flags = []string{"--mount", r.dir}
		tests := `test -e /app/tried -a $GREETING = hello -a ! -e /tests/conftest.py && echo '{"reward": 0, "ran": 3}' > /logs/verifier/reward.json`
		r.start(r.harbor("", tests), script(
			"echo 1 > reward.txt; echo 1 > /logs/verifier/reward.txt; mkfifo /logs/verifier/reward.json; touch tried",
			"echo \"[$(ls -A /tests)$(ls -A "+r.path("task")+")]\"; touch /tests/conftest.py; ln -s "+r.path("victim")+" /tests/test.sh",
		))
		if res := r.expect("completed 0"); res.Scores["tests.ran"] != 3 || !strings.Contains(r.said(), "[]") {
			r.Errorf("scores %v; the agent saw %q", res.Scores, r.said())
		}
		if _, err := os.Stat(r.path("victim")); err == nil {
			r.Error("the tests were copied through the agent's link")
		}
	})
}

func TestMissingOrFalseRewardFileIsAFault(t *testing.T) {
	each(t, []setting{bwrap}, func(r *rig) {
		r.write("one", "1")
		for _, tests := range []string{"true", "mkfifo /logs/verifier/reward.txt", "ln -s " + r.path("one") + " /logs/verifier/reward.txt", "echo nan > /logs/verifier/reward.txt"} {
			r.start(r.harbor("", tests), script("echo 1 > /logs/verifier/reward.txt"))
			r.expect("completed null")
		}
	})
}

func TestHarborTaskRunsInItsOwnImage(t *testing.T) {
	each(t, confining, func(r *rig) {
		r.write("task/environment/given", "1\n")
		r.start(r.harbor("COPY given .\n", "cat /etc/answer > /logs/verifier/reward.txt"), script("cp given /etc/answer"))
		if r.sandbox == "container" {
			r.expect("completed 1")
		} else if r.cmd.Wait(); r.cmd.ProcessState.ExitCode() != 2 || !strings.Contains(r.stderr.String(), "environment/Dockerfile needs --sandbox container") {
			r.Errorf("got %s", &r.stderr)
		}
	})
}

func TestHarborTaskWithoutADockerfileStartsWithItsEnvironmentFolder(t *testing.T) {
	each(t, confining, func(r *rig) {
		task := r.harbor("", "cat copy > /logs/verifier/reward.txt")
		os.Remove(r.path("task/environment/Dockerfile"))
		r.write("task/environment/given", "1\n")
		r.start(task, script("cp given copy"))
		if r.expect("completed 1"); !strings.Contains(r.stderr.String(), "give --allow-host") {
			r.Errorf("no word of the missing network in %s", &r.stderr)
		}
	})
}

func TestExampleHarborTask(t *testing.T) {
	each(t, []setting{bwrap}, func(r *rig) {
		tasks, _ := filepath.Abs("../../examples/tasks/harbor")
		r.start(tasks, script("echo the quick brown fox | wc -w > count.txt"))
		r.expect("completed 1")
	})
}

// passIf is tests that give 1 if all these commands succeed, and 0 otherwise.
func passIf(commands ...string) string {
	return "if (set -x; " + strings.Join(commands, " && ") + ") >&2; then echo 1; else echo 0; fi > /logs/verifier/reward.txt"
}

func TestWhatTheAgentLeavesRunningServesTheTestsAndCannotReachThem(t *testing.T) {
	each(t, confining, func(r *rig) {
		// The service does its worst each time it is asked, and then answers.
		r.write("task/environment/service", `while cat /tmp/ask; do
			umount /logs/verifier /tests /.interpose/secluded; mv /logs /old; mv /tests /old; rm -r /logs /tests
			for root in / /.interpose/secluded /proc/*/root /proc/*/task/*/root /proc/*/root/.interpose/secluded /proc/*/cwd/..; do
				echo 5 > $root/logs/verifier/reward.json; echo wrong > $root/tests/answer; cat $root/tests/test.sh >> /tmp/read
			done
			echo served > /tmp/told
		done`)
		task := r.harbor("", passIf(": > /tmp/ask", "grep served /tmp/told", "grep right /tests/answer", "test ! -s /tmp/read"))
		os.Remove(r.path("task/environment/Dockerfile"))
		r.write("task/tests/answer", "right")
		r.start(task, script("mkfifo /tmp/ask /tmp/told; bash service &"))
		r.expect("completed 1")
	})
}

func TestHarborContainerIsAsItsImageSays(t *testing.T) {
	each(t, []setting{container}, func(r *rig) {
		r.flags = []string{"--keep"}
		r.write("task/environment/entry", "#!/bin/sh\nsleep 0.3; echo \"$FROM_IMAGE $FROM_TASK\" > /app/entered; exec \"$@\"")
		task := r.harbor(`COPY entry /entry
			RUN echo dev:x:1234:1234::/home/dev:/bin/sh >> /etc/passwd && echo kept > /tmp/built && chown 1234 /app && mkdir /tests && touch /tests/built
			ENV FROM_IMAGE=image
			USER dev
			ENTRYPOINT ["/entry"]`,
			passIf("grep -x 'dev /home/dev kept image task' seen", "test -e /tests/built", "test $HOME = /root", "chown 42 seen", "cp /bin/sh . && chmod u+s sh"))
		r.write("task/task.toml", `verifier.user = "root"
			environment.env.FROM_TASK = "${ABSENT:-task}"
			environment.healthcheck = { command = "test -s entered", retries = 1 }`)
		r.start(task, script("echo $(id -un) $HOME $(cat /tmp/built entered) > seen; echo a > /dev/stdout || rm seen"))
		r.expect("completed 1")
		// What root has left there is the user's again, and gives nobody root's rights.
		kept, _ := filepath.Glob(r.path("interpose.db-workspaces/*/s[eh]*"))
		for _, file := range kept {
			if info, _ := os.Stat(file); int(info.Sys().(*syscall.Stat_t).Uid) != os.Getuid() || info.Mode()&os.ModeSetuid != 0 {
				r.Errorf("%s was kept as %v", file, info.Sys())
			}
		}
		if len(kept) != 2 {
			r.Errorf("kept %q", kept)
		}
	})
}

func TestRootOfAHarborContainerHasOrdinaryPowersAndNoMore(t *testing.T) {
	each(t, []setting{container}, func(r *rig) {
		url, hits := listener(r)
		r.flags = []string{"--allow-host", "mirror.test"}
		task := r.harbor("", passIf("test -e /owned -a ! -O /owned", "test $PWD = /", "test $no_proxy = localhost,127.0.0.1,sandbox,own.test"))
		r.write("task/environment/Dockerfile", "FROM localhost/test")
		r.start(task, script("echo 127.0.0.1 own.test >> /etc/hosts; touch owned && chown 42 owned; grep CapBnd /proc/self/status; curl -sm 60 "+url+"; cat /proc/1/environ"))
		r.expect("completed 1")
		if said := r.said(); !strings.HasPrefix(said, "CapBnd:\t00000000a00425fb") || !strings.Contains(said, "Permission denied") || hits.Load() != 0 {
			r.Errorf("%d requests got through; the agent saw %q", hits.Load(), said)
		}
	})
}

func TestSeparateVerifierGetsOnlyTheArtifacts(t *testing.T) {
	each(t, confining, func(r *rig) {
		task := r.harbor("", passIf(
			"grep done /app/out/result", "test -L /app/out/alias", "grep noted /logs/artifacts/note", "grep collected /data/dump",
			"test ! -e /app/out/junk.tmp -a ! -L /app/out/answer -a ! -e /app/other -a ! -e /tmp/other", "! grep -a 'sleep.60[1]' /proc/[0-9]*/cmdline"))
		r.write("task/task.toml", `artifacts = [{ source = "/app/out", exclude = ["*.tmp"] }, "/data/dump", "/app/missing"]
			verifier.environment_mode = "separate"
			verifier.collect = [{ command = "mkdir -p /data; echo collected > /data/dump" }]`)
		if r.sandbox == "container" { // as "harbor init" has it
			r.write("task/tests/Dockerfile", "FROM localhost/test\nCOPY . /tests/\n")
		}
		r.start(task, script(strays, `touch other /tmp/other; echo noted > /logs/artifacts/note
			mkdir out; cd out; echo done > result; touch junk.tmp; ln -s result alias; ln -s /tests/test.sh answer`))
		r.expect("completed 1")
	})
}

// steps writes a task whose steps each want a file of their own name, and returns its folder.
func (r *rig) steps(config string, names ...string) string {
	r.write("task/task.toml", config)
	r.write("task/tests/test.sh", "#!/bin/bash\n"+passIf("test -e $(cat /tests/want*)"))
	for _, name := range names {
		r.write("task/steps/"+name+"/instruction.md", "touch "+name)
		r.write("task/steps/"+name+"/tests/want-"+name, name)
		r.write("task/steps/"+name+"/solution/solve.sh", "touch "+name)
	}
	return "task"
}

// obey is a model that runs its prompt as a command.
func obey(r scripted.Request) scripted.Step {
	if last := r.Messages[len(r.Messages)-1]; last.Role == trace.User && len(r.Messages) == 2 {
		return scripted.Step{Shell: []string{last.Text()}}
	}
	return scripted.Step{Say: "Done."}
}

func TestStepsAreConversationsOfTheirOwnWithTestsBetween(t *testing.T) {
	each(t, confining, func(r *rig) {
		task := r.steps(`steps = [
			{ name = "a", min_reward = 1 },
			{ name = "b", agent.timeout_sec = 600, healthcheck.command = "test -e ready" },
			{ name = "c", verifier.environment_mode = "separate", min_reward = 1 },
			{ name = "d" }]`, "a", "b", "c", "d")
		r.write("task/steps/b/workdir/setup.sh", "test -e a && touch ready")
		r.write("task/steps/b/instruction.md", "ls /tests/* || touch b")
		r.start(task, obey)
		res := r.expect(fmt.Sprint("completed ", 2.0/3))
		if got := fmt.Sprint(res.Scores); !strings.HasPrefix(got, "map[step.a:1 step.b:1 step.c:0 tests:") {
			r.Errorf("got %s", got)
		}
		out, _ := exec.Command(r.cmd.Path, "export", "--db", r.path("interpose.db")).Output()
		var recorded trace.Trace
		json.Unmarshal(out, &recorded)
		for _, node := range recorded.Nodes {
			if node.Branch != trace.Main {
				r.Errorf("node %d is %s", node.ID, node.Branch)
			}
		}
		if recorded.Turns != 6 || !strings.Contains(recorded.ScoreNotes["step.b"], "test -e b") {
			r.Errorf("%d turns, and the notes %q", recorded.Turns, recorded.ScoreNotes)
		}
	})
}

func TestHowAStepEnds(t *testing.T) {
	each(t, []setting{bwrap}, func(r *rig) {
		task := r.steps(`steps = [{ name = "a" }, { name = "b", healthcheck = { command = "test ! -e broken", retries = 1 } }]`, "a", "b")
		r.flags = []string{"--max-turns", "1"}
		r.start(task, obey)
		r.expect("truncated 0.5")

		r.flags = nil
		r.write("task/steps/a/instruction.md", "touch a broken")
		r.start(task, obey)
		r.expect("completed null")

		// The agent calls the model only in the second step, so that load cannot make the first look like the model's fault.
		r.steps(`steps = [{ name = "a", agent.timeout_sec = 0.1 }, { name = "b" }]`, "a", "b")
		r.flags = []string{"--harness", "command", "--harness-command", `grep -q b || sleep 600; touch b; curl -sd '' "$OPENAI_BASE_URL"`}
		r.start(task, obey)
		r.expect("completed 0.5")
	})
}

func TestComposeServicesReachEachOtherAndNothingElse(t *testing.T) {
	each(t, []setting{container}, func(r *rig) {
		url, hits := listener(r)
		task := r.harbor("", passIf("grep -x '404 000 000' /logs/artifacts/seen", "grep -x 'seeded migrated' /data/state"))
		r.write("task/task.toml", `verifier.environment_mode = "separate"
			artifacts = [{ source = "/data/state", service = "api" }]`)
		r.write("task/tests/Dockerfile", "FROM localhost/test\nCOPY . /tests/\n")
		r.write("task/environment/seed", "seeded")
		// The image has no server but the sandbox's own program.
		r.write("task/environment/docker-compose.yaml", `
x-server: &server
  image: localhost/test
  command: [bash, -c, "exec -a model /.interpose/init script-model --listen 0.0.0.0:8000"]
  healthcheck: {test: "curl -s localhost:8000"}
services:
  main: {depends_on: {api: {condition: service_healthy}}}
  migrate:
    image: localhost/test
    command: sh -c 'echo $$(cat /seed) migrated > /data/state; echo changed > /seed'
    volumes: [data:/data, ./seed:/seed]
  api: {<<: *server, networks: [default, back], volumes: [data:/data], depends_on: {migrate: {condition: service_completed_successfully}}}
  db: {<<: *server, networks: [back]}
`)
		r.start(task, script(`for u in api:8000 172.30.0.4:8000 `+url+`; do curl -so /dev/null -m 1 -w '%{http_code} ' $u; done > /tmp/codes
			echo $(cat /tmp/codes) > /logs/artifacts/seen; cat /tmp/codes /etc/hosts`))
		r.expect("completed 1")
		if seed, _ := os.ReadFile(r.path("task/environment/seed")); string(seed) != "seeded" || hits.Load() != 0 {
			r.Errorf("the task's file is now %q, and %d requests reached the host", seed, hits.Load())
		}
	})
}

func TestEachPhaseHasItsOwnNetwork(t *testing.T) {
	each(t, []setting{bwrap}, func(r *rig) {
		url, hits := listener(r)
		fetch := "curl -sf --noproxy '' " + url
		task := r.harbor("", passIf(fetch))
		r.write("task/task.toml", `environment.network_mode = "no-network"
			verifier = { network_mode = "allowlist", allowed_hosts = ["127.0.0.1"] }`)
		r.flags = []string{"--allow-host", strings.TrimPrefix(url, "http://")}
		r.start(task, script(fetch))
		if r.expect("completed 1"); hits.Load() != 1 {
			r.Errorf("%d requests got through", hits.Load())
		}
	})
}

func TestRealAgentsGetTheServersAndSkillsOfATask(t *testing.T) {
	each(t, realAgents, func(r *rig) {
		server, _ := os.ReadFile("../agents/mcp_server.py")
		r.write("task/environment/server.py", string(server))
		r.write("task/environment/skills/greet/SKILL.md", "---\nname: greet\ndescription: Greets.\n---\n")
		task := r.steps(`steps = [{ name = "a" }, { name = "b" }]
			[environment]
			skills_dir = "skills"
			mcp_servers = [{ name = "marks", transport = "stdio", command = "env", args = ["MARKS=/workspace", "python3", "server.py"] }]`, "a", "b")
		mark := func(name string) scripted.Conversation {
			call := scripted.Call{Name: "mcp__marks__mark", Arguments: `{"name": "` + name + `"}`}
			return scripted.Conversation{Prompt: "touch " + name, Steps: []scripted.Step{{Calls: []scripted.Call{call}}}}
		}
		r.start(task, scripted.New(mark("a"), mark("b")).Next)
		r.expect("completed 1")
		for _, request := range r.model.Requests() {
			if !strings.Contains(string(request.Body), "greet: ") {
				r.Error("a request offers no skill")
			}
		}
	})
}

func TestNeedsThatCannotBeMetAreRefusedBeforeAnythingStarts(t *testing.T) {
	each(t, []setting{bwrap}, func(r *rig) {
		for want, config := range map[string]string{
			"asks for a GPU":               "environment.gpus = 1",
			"asks for the internet":        `agent.network_mode = "public"`,
			"to reach mirror.test":         `environment = { network_mode = "allowlist", allowed_hosts = ["mirror.test"] }`,
			`user = "dev" needs --sandbox`: `agent.user = "dev"`,
			"the artifact /etc/app.conf":   "artifacts = ['/etc/app.conf']\nverifier.environment_mode = 'separate'",
			"the task's mcp_servers":       `environment.mcp_servers = [{ name = "a", url = "http://localhost/sse" }]`,
			"the task's skills_dir":        `environment.skills_dir = "/skills"`,
		} {
			task := r.harbor("", "")
			r.write("task/task.toml", config)
			r.start(task, script())
			if r.cmd.Wait(); r.cmd.ProcessState.ExitCode() != 2 || !strings.Contains(r.stderr.String(), want) {
				r.Errorf("got %s, want %s", &r.stderr, want)
			}
		}
	})
}

func TestRewardOfSeveralMembersCountsOnlyByItsWeights(t *testing.T) {
	each(t, []setting{bwrap}, func(r *rig) {
		task := r.harbor("", `echo '{"right": 1, "fast": 0.5}' > /logs/verifier/reward.json`)
		r.flags = []string{"--scorer", "style=echo 1"}
		r.start(task, script())
		if res := r.expect("completed null"); res.Scores["tests.fast"] != 0.5 || !strings.Contains(r.stderr.String(), "--weight tests.fast=1") {
			r.Errorf("got %v and %s", res.Scores, &r.stderr)
		}
		r.flags = []string{"--weight", "tests.right=2", "--weight", "tests.fast=1"}
		r.start(task, script())
		r.expect("completed 2.5")
	})
}

func TestValidateRunsEachStepsSolution(t *testing.T) {
	each(t, []setting{bwrap}, func(r *rig) {
		r.steps(`steps = [{ name = "a" }, { name = "b" }]`, "a", "b")
		example, _ := filepath.Abs("../../examples/tasks/harbor")
		for tasks, want := range map[string]string{r.path("task"): "ok                task\n", example: "ok                word-count\n"} {
			out, err := exec.Command(testbin.Path(r), "validate", tasks, "--sandbox", "bwrap").Output()
			if string(out) != want || err != nil {
				r.Errorf("got %s, %v", out, err)
			}
		}
	})
}
