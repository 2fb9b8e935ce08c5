package tasks

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/pelletier/go-toml/v2"

	"github.com/interpose/interpose/internal/textfile"
)

// Harbor is the part of a Harbor task that stays in its folder. The task's
// object only names that, so tests and variables are never in a trace.
type Harbor struct {
	Dir string
	// Env is for every command, and TestEnv for the tests as well.
	Env, TestEnv []string
	// Files, if set, is a folder to copy into the workspace: the environment of a task with no Dockerfile.
	Files string
	// Builds is true if the Dockerfile does more than pick an image and a folder.
	Builds bool
	// Online is what the task says of the internet, and nil if nothing.
	Online *bool
}

// harborFields maps keys of task.toml to the task fields that mean the same.
var harborFields = map[string]string{
	"metadata":                 "metadata",
	"agent.timeout_sec":        "agent_timeout",
	"verifier.timeout_sec":     "check_timeout",
	"environment.docker_image": "image",
	"environment.workdir":      "workdir",
	"environment.cpus":         "cpus",
	"environment.memory":       "memory",
}

// harborPassed lists the other keys that may have any value. A run does not depend
// on them, or they are read by name below.
var harborPassed = []string{
	"version", "schema_version", "task", "source", "solution",
	"environment.build_timeout_sec", "environment.storage", "environment.storage_mb",
	"environment.memory_mb", "environment.allow_internet", "environment.env", "verifier.env",
}

// harborChoices lists the supported values of the remaining keys. Any key may be empty.
var harborChoices = map[string][]any{
	"environment.os":            {"linux"},
	"environment.network_mode":  {"public", "no-network"},
	"verifier.environment_mode": {"shared"},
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

func harborObject(dir, id string) ([]byte, error) {
	config, err := readHarborConfig(dir)
	if err != nil {
		return nil, err
	}
	prompt, err := textfile.Read(filepath.Join(dir, "instruction.md"))
	if err != nil {
		return nil, err
	}
	if dir, err = filepath.Abs(dir); err != nil {
		return nil, err
	}
	if id == "." {
		id = filepath.Base(dir)
	}
	object := map[string]any{"id": id, "prompt": string(canary.ReplaceAll(prompt, nil)), "harbor": dir}
	for key, field := range harborFields {
		if value, ok := config[key]; ok {
			object[field] = value
		}
	}
	if megabytes, ok := config["environment.memory_mb"]; ok {
		object["memory"] = fmt.Sprint(megabytes, "M")
	}
	if encoded := marshal(object); encoded != nil {
		return encoded, nil
	}
	return nil, fmt.Errorf("%s: task.toml holds inf or nan", dir)
}

// readHarborConfig returns task.toml by dotted key, and refuses what is not supported.
func readHarborConfig(dir string) (map[string]any, error) {
	file := filepath.Join(dir, "task.toml")
	text, err := textfile.Read(file)
	if err != nil {
		return nil, err
	}
	var config map[string]any
	if err := toml.Unmarshal(text, &config); err != nil {
		if bad, ok := errors.AsType[*toml.DecodeError](err); ok {
			line, _ := bad.Position()
			file = fmt.Sprintf("%s:%d", file, line)
		}
		return nil, fmt.Errorf("%s: %w", file, err)
	}
	for _, section := range []string{"agent", "verifier", "environment"} {
		if table, ok := config[section].(map[string]any); ok {
			delete(config, section)
			for key, value := range table {
				config[section+"."+key] = value
			}
		}
	}
	for _, key := range slices.Sorted(maps.Keys(config)) {
		value := fmt.Sprint(config[key])
		empty := slices.Contains([]string{"", "0", "[]", "map[]"}, value)
		if !empty && harborFields[key] == "" && !slices.Contains(harborPassed, key) && !slices.Contains(harborChoices[key], any(value)) {
			return nil, Unsupportedf("%s: %s is not supported", file, key)
		}
	}
	return config, nil
}

func (t *Task) readHarbor(raw json.RawMessage) error {
	h := &Harbor{}
	if json.Unmarshal(raw, &h.Dir) != nil || !filepath.IsAbs(h.Dir) {
		return errors.New("must be the absolute path of a Harbor task's folder")
	}
	config, err := readHarborConfig(h.Dir)
	if err != nil {
		return err
	}
	if !exists(h.Dir, "tests/test.sh") {
		return errors.New("tests/test.sh is missing")
	}
	for _, name := range []string{"environment/docker-compose.yaml", "environment/docker-compose.yml"} {
		if exists(h.Dir, name) {
			return Unsupportedf("%s is not supported", name)
		}
	}
	if h.Env, err = harborEnv(config, "environment.env"); err != nil {
		return err
	}
	if h.TestEnv, err = harborEnv(config, "verifier.env"); err != nil {
		return err
	}
	if online, ok := config["environment.allow_internet"].(bool); ok {
		h.Online = &online
	}
	if mode, ok := config["environment.network_mode"]; ok {
		h.Online = new(mode == "public")
	}
	t.Harbor, t.WritableRoot = h, true
	if !exists(h.Dir, "environment/Dockerfile") {
		if exists(h.Dir, "environment") {
			h.Files = filepath.Join(h.Dir, "environment")
		}
		return nil
	}
	t.Build = filepath.Join(h.Dir, "environment")
	return t.readDockerfile()
}

func harborEnv(config map[string]any, key string) ([]string, error) {
	table, _ := config[key].(map[string]any)
	var env []string
	for _, name := range slices.Sorted(maps.Keys(table)) {
		value := fmt.Sprint(table[name])
		if strings.Contains(value, "${") {
			return nil, Unsupportedf("task.toml: %s.%s: taking a value from the host's environment is not supported", key, name)
		}
		env = append(env, name+"="+value)
	}
	return env, nil
}

// readDockerfile learns whether the task can do without its image, and then its folder.
func (t *Task) readDockerfile() error {
	text, err := textfile.Read(filepath.Join(t.Build, "Dockerfile"))
	workdir := ""
	for _, line := range textfile.Lines(text) {
		switch words := strings.Fields(string(line)); {
		case line[0] == '#', strings.EqualFold(words[0], "FROM"):
		case len(words) == 2 && strings.EqualFold(words[0], "WORKDIR") && path.IsAbs(words[1]) && words[1] != "/":
			workdir = path.Clean(words[1])
		default:
			t.Harbor.Builds = true
		}
	}
	if !t.Harbor.Builds {
		t.Workdir = cmp.Or(t.Workdir, workdir)
	}
	return err
}
