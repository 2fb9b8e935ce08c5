package tasks

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"

	"github.com/interpose/interpose/internal/textfile"
)

// Harbor is the part of a Harbor task that stays in its folder. The task's object only
// names that, so tests and variables are never in a trace. See [Task.HarborPlan].
type Harbor struct {
	Dir    string
	config *harborConfig
}

// readHarborFolders reads dir if it is a task, and else the tasks at any depth below it.
func readHarborFolders(dir string, yield each) error {
	var walk func(at string) error
	walk = func(at string) error {
		if exists(at, "task.toml") || exists(at, "instruction.md") {
			id, _ := filepath.Rel(dir, at)
			object, err := harborObject(at, id)
			return yield(Row{Origin: at, ID: id, Object: object, Err: err})
		}
		entries, err := os.ReadDir(at)
		for _, entry := range entries {
			inner := filepath.Join(at, entry.Name())
			if err == nil && entry.Name()[0] != '.' && (entry.IsDir() || exists(inner, "task.toml")) {
				err = walk(inner)
			}
		}
		return err
	}
	return walk(dir)
}

func exists(dir, name string) bool {
	_, err := os.Stat(filepath.Join(dir, name))
	return err == nil
}

// canary matches the comments that open an instruction to mark it as a benchmark's.
// They are there to keep it out of training data, and Harbor shows them to no agent.
var canary = regexp.MustCompile(`(?i)\A(?:[ \t]*(?:#.*canary.*|<!--.*canary.*-->[ \t]*)\n)+(?:[ \t]*\n)*`)

// readInstruction returns the prompt of a task or of a step.
func readInstruction(dir string) (string, error) {
	text, err := textfile.Read(filepath.Join(dir, "instruction.md"))
	return string(canary.ReplaceAll(text, nil)), err
}

// harborObject returns a task's object, with those keys of task.toml that are fields of any task.
func harborObject(dir, id string) ([]byte, error) {
	config, err := readHarborConfig(dir)
	if err != nil {
		return nil, err
	}
	first := dir
	if len(config.Steps) > 0 {
		first = stepDir(dir, config.Steps[0].Name)
	}
	prompt, err := readInstruction(first)
	if err != nil {
		return nil, err
	}
	if dir, err = filepath.Abs(dir); err != nil {
		return nil, err
	}
	if id == "." {
		id = filepath.Base(dir)
	}
	object := map[string]any{"id": id, "prompt": prompt, "harbor": dir}
	if config.Metadata != nil {
		object["metadata"] = config.Metadata
	}
	environment := config.Environment
	fields := map[string]any{"image": environment.DockerImage, "cpus": environment.CPUs, "memory": environment.memory()}
	if environment.Workdir != "/" {
		fields["workdir"] = environment.Workdir
	}
	if len(config.Steps) == 0 { // otherwise these are each step's
		fields["agent_timeout"], fields["check_timeout"] = config.Agent.Timeout, config.Verifier.Timeout
	}
	for name, value := range fields {
		if value != "" && value != 0.0 {
			object[name] = value
		}
	}
	if encoded := marshal(object); encoded != nil {
		return encoded, nil
	}
	return nil, fmt.Errorf("%s: task.toml holds inf or nan", dir)
}

// memory returns the limit as a task's field has it, or nothing.
func (e environmentConfig) memory() string {
	if e.MemoryMB > 0 {
		return fmt.Sprintf("%.0fM", e.MemoryMB)
	}
	return e.Memory
}

func stepDir(task, name string) string { return filepath.Join(task, "steps", name) }

func (t *Task) readHarbor(raw json.RawMessage) error {
	var dir string
	if json.Unmarshal(raw, &dir) != nil || !filepath.IsAbs(dir) {
		return errors.New("must be the absolute path of a Harbor task's folder")
	}
	config, err := readHarborConfig(dir)
	if err != nil {
		return err
	}
	t.Harbor, t.KeepProcesses = &Harbor{Dir: dir, config: config}, true
	_, err = (&planner{task: t, dry: true}).plan()
	return err
}
