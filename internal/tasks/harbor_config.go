package tasks

import (
	"bytes"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/pelletier/go-toml/v2"

	"github.com/interpose/interpose/internal/textfile"
)

// harborConfig is task.toml, as of Harbor 0.26. A field of type any is one that
// has several forms, or that no run depends on.
type harborConfig struct {
	Version, Task, Source any
	SchemaVersion         any `toml:"schema_version"`

	Metadata    any
	Environment environmentConfig
	Agent       agentConfig
	Verifier    verifierConfig
	Solution    struct{ Env map[string]any }
	Artifacts   []any
	Steps       []stepConfig
	Strategy    string `toml:"multi_step_reward_strategy"`

	// unknown lists the keys that are not among these.
	unknown []string
}

type environmentConfig struct {
	DockerImage string `toml:"docker_image"`
	OS, Workdir string
	Env         map[string]any
	Healthcheck *healthcheckConfig
	MCPServers  []mcpConfig `toml:"mcp_servers"`
	SkillsDir   string      `toml:"skills_dir"`
	networkConfig
	AllowInternet *bool `toml:"allow_internet"`

	CPUs     float64
	Memory   string
	MemoryMB float64 `toml:"memory_mb"`
	GPUs     int
	TPU      map[string]any

	Storage      any
	StorageMB    any `toml:"storage_mb"`
	GPUTypes     any `toml:"gpu_types"`
	BuildTimeout any `toml:"build_timeout_sec"`
}

type networkConfig struct {
	NetworkMode  string   `toml:"network_mode"`
	AllowedHosts []string `toml:"allowed_hosts"`
}

type agentConfig struct {
	Timeout float64 `toml:"timeout_sec"`
	User    any
	networkConfig
}

type verifierConfig struct {
	agentConfig
	Env         map[string]any
	Mode        string `toml:"environment_mode"`
	Environment *environmentConfig
	Collect     []collectConfig
}

type collectConfig struct {
	Command, Service string
	Timeout          float64 `toml:"timeout_sec"`
	User             any
}

type healthcheckConfig struct {
	Command       string
	Interval      *float64 `toml:"interval_sec"`
	Timeout       *float64 `toml:"timeout_sec"`
	StartPeriod   float64  `toml:"start_period_sec"`
	StartInterval *float64 `toml:"start_interval_sec"`
	Retries       *int
}

type mcpConfig struct {
	Name, Transport, URL, Command string
	Args                          []string
	Headers                       map[string]string
}

type stepConfig struct {
	Name        string
	Agent       agentConfig
	Verifier    verifierConfig
	MinReward   any `toml:"min_reward"`
	Healthcheck *healthcheckConfig
	Artifacts   []any
}

// readHarborConfig reads task.toml. Harbor passes over a key that it does not know. So does this,
// but for a key of an environment: that is where a later Harbor would let a task state a need.
func readHarborConfig(dir string) (*harborConfig, error) {
	file := filepath.Join(dir, "task.toml")
	text, err := textfile.Read(file)
	if err != nil {
		return nil, err
	}
	config, err := parseHarborConfig(text)
	if bad, ok := errors.AsType[*toml.DecodeError](err); ok {
		line, _ := bad.Position()
		file = fmt.Sprintf("%s:%d", file, line)
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", file, err)
	}
	return config, nil
}

func parseHarborConfig(text []byte) (*harborConfig, error) {
	var config harborConfig
	err := toml.NewDecoder(bytes.NewReader(text)).DisallowUnknownFields().Decode(&config)
	var extra []toml.DecodeError
	if strict, ok := errors.AsType[*toml.StrictMissingError](err); ok {
		extra, err = strict.Errors, nil
	}
	if err != nil {
		return nil, err
	}
	var written map[string]any
	_ = toml.Unmarshal(text, &written) // it was just parsed
	for _, key := range unknownKeys(written, extra) {
		if slices.Contains(strings.Split(key, "."), "environment") {
			return nil, Unsupportedf("%s is not supported", key)
		}
		config.unknown = append(config.unknown, key)
	}
	for i, step := range config.Steps {
		repeated := slices.ContainsFunc(config.Steps[:i], func(other stepConfig) bool { return other.Name == step.Name })
		if repeated || !filepath.IsLocal(step.Name) || filepath.Base(step.Name) != step.Name {
			return nil, fmt.Errorf("steps: each needs a name of its own, which is that of its folder, not %q", step.Name)
		}
	}
	return &config, nil
}

// unknownKeys returns the dotted keys of the document that the decoder had no field for, unless they are empty.
func unknownKeys(document map[string]any, extra []toml.DecodeError) []string {
	var keys []string
	for _, unknown := range extra {
		key := unknown.Key()
		var value any = document
		for _, part := range key {
			if table, ok := value.(map[string]any); ok {
				value = table[part]
			}
		}
		if !slices.Contains([]string{"", "0", "false", "[]", "map[]"}, fmt.Sprint(value)) {
			keys = append(keys, strings.Join(key, "."))
		}
	}
	return keys
}
