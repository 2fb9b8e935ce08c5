package tasks

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/interpose/interpose/internal/compose"
)

// Step is one run of the agent, in a conversation of its own, and the tests that follow it.
type Step struct {
	Name, Prompt string
	// Files, if set, is a folder to copy into the working folder first. HasSetup says that it has a setup.sh.
	Files    string
	HasSetup bool
	// Healthcheck may be nil.
	Healthcheck *Healthcheck

	Agent Phase
	// Solution is the folder with solve.sh, if there is one, and SolutionEnv its variables.
	Solution    string
	SolutionEnv []string

	Tests Tests
	// MinReward holds, by member of the reward, the least that lets the next step run.
	MinReward map[string]float64
}

// Phase is how the agent or the tests run. A zero Timeout is none of the task's.
type Phase struct {
	User    string
	Timeout time.Duration
	Network Network
}

// Tests is how a step is scored.
type Tests struct {
	Phase
	Env []string
	// Folders are copied to /tests, each over the last. There are none if the image has the tests.
	Folders []string
	// Collect runs before the tests.
	Collect []Collect
	// Separate, if not nil, is where the tests run. It is given only the Artifacts.
	Separate  *Environment
	Artifacts []Artifact
}

// Collect is shell text that puts a service's state into files.
type Collect struct {
	Command, Service, User string
	Timeout                time.Duration
}

// Artifact is a file or folder that a separate verifier is given, at the same path.
type Artifact struct {
	Path, Service string
	// Exclude holds patterns as tar takes them.
	Exclude []string
}

// ArtifactsDir is always among the artifacts.
const ArtifactsDir = "/logs/artifacts"

func (p *planner) steps(environment Environment) []Step {
	t, config := p.task, p.task.Harbor.config
	if len(config.Steps) == 0 {
		step := p.step(stepConfig{}, t.Harbor.Dir, environment)
		step.Tests.Timeout = cmp.Or(t.CheckTimeout, seconds(config.Verifier.Timeout))
		step.Agent.Timeout = 0 // it is the whole rollout's
		return []Step{step}
	}
	var steps []Step
	for _, written := range config.Steps {
		dir := stepDir(t.Harbor.Dir, written.Name)
		step := p.step(written, dir, environment)
		prompt, err := readInstruction(dir)
		p.fail(err)
		step.Prompt, step.HasSetup = prompt, exists(dir, "workdir/setup.sh")
		if exists(dir, "workdir") {
			step.Files = filepath.Join(dir, "workdir")
		}
		steps = append(steps, step)
	}
	return steps
}

// step lays what a step says over what the task says. dir is the step's folder, or the task's.
func (p *planner) step(written stepConfig, dir string, environment Environment) Step {
	task, config := p.task.Harbor.Dir, p.task.Harbor.config
	if exists(dir, "trajectory.json") {
		p.fail(Unsupportedf("%s, a conversation to go on from, is not supported", p.name(filepath.Join(dir, "trajectory.json"))))
	}
	step := Step{
		Name: written.Name, Healthcheck: p.healthcheck(written.Healthcheck), MinReward: p.minReward(written.MinReward),
		Agent: p.phase("agent", config.Agent, written.Agent, environment.Network),
		Tests: p.tests(written, dir, environment),
	}
	for _, folder := range []string{task, dir} {
		if exists(folder, "solution/solve.sh") {
			step.Solution = filepath.Join(folder, "solution")
		}
	}
	if p.solving {
		step.SolutionEnv = p.env("solution.env", config.Solution.Env)
	}
	return step
}

func (p *planner) phase(section string, task, step agentConfig, base Network) Phase {
	return Phase{
		User:    cmp.Or(userName(step.User), userName(task.User)),
		Timeout: seconds(cmp.Or(step.Timeout, task.Timeout)),
		Network: p.network("steps."+section, step.networkConfig, p.network(section, task.networkConfig, base)),
	}
}

func (p *planner) minReward(written any) map[string]float64 {
	if written == nil {
		return nil
	}
	table, ok := written.(map[string]any)
	if !ok {
		table = map[string]any{"reward": written}
	}
	least := map[string]float64{}
	for member, value := range table {
		least[member], ok = number(fmt.Sprint(value))
		if !ok {
			p.fail(errors.New("task.toml: steps.min_reward must be a number, or a table of numbers"))
		}
	}
	return least
}

func (p *planner) tests(written stepConfig, dir string, environment Environment) Tests {
	config := p.task.Harbor.config
	task, step := config.Verifier, written.Verifier
	env := map[string]any{}
	maps.Copy(env, task.Env)
	maps.Copy(env, step.Env)
	tests := Tests{Env: p.env("verifier.env", env)}

	inImage, base := false, environment.Network
	if cmp.Or(p.mode(step), p.mode(task)) == "separate" {
		tests.Separate, inImage = p.verifierEnvironment(step, dir, environment)
		tests.Artifacts = p.artifacts(slices.Concat(config.Artifacts, written.Artifacts), environment)
		base = tests.Separate.Network
	}
	tests.Phase = p.phase("verifier", task.agentConfig, step.agentConfig, base)
	tests.Timeout = seconds(step.Timeout) // as in Harbor, a step does not inherit this
	if !inImage {
		tests.Folders = p.testFolders(dir)
	}
	for _, c := range slices.Concat(task.Collect, step.Collect) {
		service := p.serviceName("verifier.collect", c.Service, environment)
		tests.Collect = append(tests.Collect, Collect{c.Command, service, userName(c.User), seconds(cmp.Or(c.Timeout, 60))})
	}
	return tests
}

// mode returns "shared", "separate" or, if the section says neither, nothing.
func (p *planner) mode(verifier verifierConfig) string {
	p.oneOf("verifier.environment_mode", verifier.Mode, "shared", "separate")
	if verifier.Environment == nil {
		return verifier.Mode
	}
	if verifier.Mode == "shared" {
		p.fail(errors.New(`task.toml: verifier.environment_mode = "shared" cannot go with a verifier.environment`))
	}
	return "separate"
}

// verifierEnvironment returns where separate tests run, and whether its image has them. The step's
// own image or Dockerfile comes first, then the task's, and then a fresh copy of the agent's environment.
func (p *planner) verifierEnvironment(step verifierConfig, dir string, agents Environment) (e *Environment, hasTests bool) {
	const section = "verifier.environment"
	taskDir, task := p.task.Harbor.Dir, p.task.Harbor.config
	own := cmp.Or(step.Environment, task.Verifier.Environment)
	config := *cmp.Or(own, &task.Environment)
	images := map[string]*environmentConfig{dir: step.Environment, taskDir: task.Verifier.Environment}
	for _, owner := range []string{dir, taskDir} {
		folder := filepath.Join(owner, "tests")
		config.DockerImage = cmp.Or(images[owner], &environmentConfig{}).DockerImage
		if config.DockerImage != "" || exists(folder, "Dockerfile") || composeFileIn(folder) != "" {
			built := p.environment(section, config, folder)
			built.Files, built.NeedsContainer = "", cmp.Or(built.NeedsContainer, p.name(folder)+"/Dockerfile")
			return &built, true
		}
	}
	if own == nil {
		return &agents, false
	}
	config.DockerImage = cmp.Or(p.task.Image, task.Environment.DockerImage)
	return new(p.environment(section, config, filepath.Join(taskDir, "environment"))), false
}

func (p *planner) testFolders(dir string) []string {
	var folders []string
	hasScript := false
	for _, folder := range slices.Compact([]string{p.task.Harbor.Dir, dir}) {
		if exists(folder, "tests") {
			folders = append(folders, filepath.Join(folder, "tests"))
		}
		hasScript = hasScript || exists(folder, "tests/test.sh")
	}
	if !hasScript {
		p.fail(fmt.Errorf("%s is missing", p.name(filepath.Join(dir, "tests/test.sh"))))
	}
	return folders
}

func (p *planner) artifacts(written []any, environment Environment) []Artifact {
	var artifacts []Artifact
	for _, entry := range written {
		table, ok := entry.(map[string]any)
		if !ok {
			table = map[string]any{"source": entry}
		}
		source, _ := table["source"].(string)
		service, _ := table["service"].(string)
		if path.Clean("/"+source) == "/" || slices.Contains(strings.Split(source, "/"), "..") {
			p.fail(fmt.Errorf("task.toml: the source of an artifact must be a path below the root, with no \"..\", not %q", source))
		}
		artifact := Artifact{Path: path.Clean(source), Service: p.serviceName("artifacts", service, environment)}
		patterns, _ := table["exclude"].([]any)
		for _, pattern := range patterns {
			artifact.Exclude = append(artifact.Exclude, fmt.Sprint(pattern))
		}
		artifacts = append(artifacts, artifact)
	}
	named := slices.ContainsFunc(artifacts, func(a Artifact) bool { return a.Path == ArtifactsDir && a.Service == MainService })
	if !named {
		artifacts = slices.Insert(artifacts, 0, Artifact{Path: ArtifactsDir, Service: MainService})
	}
	return artifacts
}

// serviceName checks the service that a key names. It is the main one by default.
func (p *planner) serviceName(key, name string, environment Environment) string {
	name = cmp.Or(name, MainService)
	if !p.dry && !slices.ContainsFunc(environment.Services, func(s compose.Service) bool { return s.Name == name }) {
		p.fail(fmt.Errorf("task.toml: %s names the service %s, which no docker-compose.yaml has", key, name))
	}
	return name
}
