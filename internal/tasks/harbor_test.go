package tasks

import (
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/interpose/interpose/harnesses"
)

func TestHarborFolders(t *testing.T) {
	dir := write(t, map[string]string{
		"set/a/instruction.md": "<!-- a CANARY string -->\r\n# harbor-canary 1\r\n\r\nDo it.\r\n", "set/a/tests/test.sh": "",
		"set/a/environment/Dockerfile": "# base\nFROM debian\nWORKDIR /app\n",
		"set/a/task.toml": `version = "1.0"
			metadata = { level = "easy" }
			agent = { timeout_sec = 30.0 }
			verifier = { timeout_sec = 5, env = { KEY = "private" } }
			environment = { cpus = 2, memory_mb = 512, storage_mb = 10, gpus = 0, mcp_servers = [], allow_internet = false }`,
		"b/instruction.md": "", "b/tests/test.sh": "", "b/task.toml": "",
		"b/environment/Dockerfile": "FROM debian\nRUN true\n",
	})
	list, err := Load(dir, "")
	if err != nil || len(list) != 2 {
		t.Fatal(brief(list), err)
	}
	b, a := list[0], list[1]
	if a.ID != "set/a" || a.Turns[0].Text() != "Do it.\n" || a.AgentTimeout != 30*time.Second || a.CPUs != 2 || !a.KeepProcesses || len(b.Turns) != 1 {
		t.Errorf("got %+v and %+v", a, b)
	}
	plan, _ := a.HarborPlan(false)
	main, tests := plan.Environment.Services[0], plan.Steps[0].Tests
	if main.Workdir != "/app" || main.MemoryBytes != 512<<20 || plan.Environment.NeedsContainer != "" ||
		tests.Network.Mode != NoNetwork || tests.Timeout != 5*time.Second || tests.Env[0] != "KEY=private" {
		t.Errorf("got %+v", plan)
	}
	if plan, _ = b.HarborPlan(false); plan.Environment.NeedsContainer != "environment/Dockerfile" {
		t.Errorf("got %+v", plan)
	}
	if strings.Contains(string(a.JSON), "private") {
		t.Errorf("a variable's value would be stored: %s", a.JSON)
	}
	assertRebuilds(t, a)
}

// planOf reads a task with this task.toml, these further files, and the usual ones.
func planOf(t *testing.T, config string, more map[string]string) (*HarborPlan, error) {
	t.Helper()
	files := map[string]string{"task.toml": config, "instruction.md": "Do it.", "tests/test.sh": ""}
	maps.Copy(files, more)
	list, err := Load(write(t, files), "")
	if err != nil {
		return nil, err
	}
	return list[0].HarborPlan(true)
}

func TestWhatAHarborTaskCannotHaveIsRefusedByName(t *testing.T) {
	t.Setenv("INTERPOSE_MODEL_KEY", "the key")
	composed := func(service string) map[string]string {
		return map[string]string{"environment/docker-compose.yaml": "services: {a: {" + service + "}}"}
	}
	for want, c := range map[string]struct {
		config      string
		files       map[string]string
		unsupported bool
	}{
		`environment.os = "windows"`:     {`environment.os = "Windows"`, nil, true},
		"environment.tpu":                {`environment.tpu = { type = "v4", topology = "2x2" }`, nil, true},
		"environment.desktop":            {"[environment]\ndesktop = true", nil, true},
		"needs the variable ABSENT_HERE": {`solution.env.K = "${ABSENT_HERE}"`, nil, true},
		"INTERPOSE_MODEL_KEY":            {`environment.env.K = "${INTERPOSE_MODEL_KEY}"`, nil, true},
		"trajectory.json":                {"", map[string]string{"trajectory.json": "{}"}, true},
		"service a: privileged":          {"", composed("privileged: true"), true},
		"/var/run/engine.sock lies out":  {"", composed(`volumes: ["/var/run/engine.sock:/s"]`), true},

		"task.toml:2":                {"\n= 1", nil, false},
		"task.toml:1":                {`agent.timeout_sec = "long"`, nil, false},
		"steps/a/instruction.md":     {"[[steps]]\nname = 'a'", nil, false},
		`not "../a"`:                 {"[[steps]]\nname = '../a'", nil, false},
		"names the service db":       {`verifier.collect = [{ command = "true", service = "db" }]`, nil, false},
		`not "/app/../etc"`:          {"artifacts = ['/app/../etc']\nverifier.environment_mode = 'separate'", nil, false},
		"allowed_hosts needs":        {`agent.allowed_hosts = ["a.test"]`, nil, false},
		"docker-compose.yaml: yaml:": {"", composed("]"), false},
	} {
		_, err := planOf(t, c.config, c.files)
		if _, unsupported := errors.AsType[*Unsupported](err); err == nil || !strings.Contains(err.Error(), want) || unsupported != c.unsupported {
			t.Errorf("got %v (unsupported: %t), want %s", err, unsupported, want)
		}
	}
}

func TestHarborVariablesAndServers(t *testing.T) {
	t.Setenv("JUDGE_TOKEN", "hunter2")
	t.Setenv("BLANK", "")
	plan, err := planOf(t, `
		verifier.restart = true
		[environment]
		env = { A = "${JUDGE_TOKEN}", B = "${ABSENT_HERE:-x:-y}", C = "${BLANK:-z}", D = "a ${JUDGE_TOKEN}", E = 1 }
		mcp_servers = [
			{ name = "old", url = "http://a/sse", headers = { Authorization = "Bearer ${JUDGE_TOKEN}" } },
			{ name = "new", transport = "streamable-http", url = "http://a/mcp" },
			{ name = "near", transport = "stdio", command = "serve", args = ["-q"] },
		]`, map[string]string{"environment/docker-compose.yaml": "services: {a: {image: a, environment: [B]}}"})
	if err != nil {
		t.Fatal(err)
	}
	services := plan.Environment.Services
	if got := fmt.Sprint(services[0].Env, services[1].Env, plan.Secrets, plan.UnknownKeys); got !=
		"[A=hunter2 B=x:-y C= D=a ${JUDGE_TOKEN} E=1] [B=x:-y] map[JUDGE_TOKEN:hunter2] [verifier.restart]" {
		t.Errorf("got %s", got)
	}
	want := map[string]harnesses.MCPServer{
		"old":  {Type: "sse", URL: "http://a/sse", Headers: map[string]string{"Authorization": "Bearer hunter2"}},
		"new":  {URL: "http://a/mcp", Headers: map[string]string{}},
		"near": {Command: "serve", Args: []string{"-q"}},
	}
	if !reflect.DeepEqual(plan.MCPServers, want) {
		t.Errorf("got %+v", plan.MCPServers)
	}
}

func TestStepsInheritFromTheTask(t *testing.T) {
	plan, err := planOf(t, `
		artifacts = ["/app/out"]
		environment = { docker_image = "agent", network_mode = "no-network" }
		agent = { timeout_sec = 9, user = 1000 }
		verifier = { timeout_sec = 9, env = { A = "task", B = "task" }, network_mode = "allowlist", allowed_hosts = ["*.Test."] }
		[[steps]]
		name = "shared"
		min_reward = 1
		agent.timeout_sec = 1
		verifier.env.B = "step"
		[[steps]]
		name = "fresh"
		min_reward = { speed = 0.5 }
		artifacts = [{ source = "/data/", exclude = ["*.tmp"] }]
		verifier.environment_mode = "separate"
		[[steps]]
		name = "built"
		verifier.environment_mode = "separate"
		[[steps]]
		name = "pulled"
		verifier.environment.docker_image = "judge"`, map[string]string{
		"steps/shared/instruction.md": "One.", "steps/shared/tests/helper": "", "steps/shared/workdir/setup.sh": "", "steps/shared/solution/solve.sh": "",
		"steps/fresh/instruction.md": "Two.", "steps/built/instruction.md": "Three.", "steps/built/tests/Dockerfile": "FROM judge",
		"steps/pulled/instruction.md": "Four.", "solution/solve.sh": "",
	})
	if err != nil {
		t.Fatal(err)
	}
	var got []string
	for _, s := range plan.Steps {
		where := "shared"
		if s.Tests.Separate != nil {
			where = s.Tests.Separate.Services[0].Image + s.Tests.Separate.Services[0].Build
		}
		line := fmt.Sprintln(s.Prompt, s.HasSetup, s.Agent, s.MinReward, s.Solution, where, s.Tests.Folders, s.Tests.Env, len(s.Tests.Artifacts))
		got = append(got, strings.ReplaceAll(strings.TrimSpace(line), plan.Dir+string(filepath.Separator), ""))
	}
	want := []string{
		"One. true {1000 1s {no-network []}} map[reward:1] steps/shared/solution shared [tests steps/shared/tests] [A=task B=step] 0",
		"Two. false {1000 9s {no-network []}} map[speed:0.5] solution agent [tests] [A=task B=task] 3",
		"Three. false {1000 9s {no-network []}} map[] solution steps/built/tests [] [A=task B=task] 2",
		"Four. false {1000 9s {no-network []}} map[] solution judge [] [A=task B=task] 2",
	}
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got\n%s", strings.Join(got, "\n"))
	}
	if network := plan.Steps[0].Tests.Network; !network.Allows("a.test") || network.Allows("test") {
		t.Errorf("got %+v", network)
	}
}

func FuzzHarborConfig(f *testing.F) {
	f.Add("artifacts = [1, { source = '/a' }]\n[verifier.environment]\ncpus = 1\n[[steps]]\nname = 'a'\nmin_reward = { a = 1 }\nodd.key = 1")
	f.Fuzz(func(t *testing.T, text string) {
		config, err := parseHarborConfig([]byte(text))
		if err != nil {
			return
		}
		task := &Task{Harbor: &Harbor{Dir: "/no/such/task", config: config}}
		if _, err := (&planner{task: task, dry: true}).plan(); err == nil && config.Verifier.Environment == nil && config.Steps == nil {
			t.Error("a task with no tests was taken")
		}
	})
}
