package agent

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/interpose/interpose/trace"
)

// Options is harnesses.Options, which documents the fields.
type Options struct {
	Bin           string
	Command       string
	Args          []string
	Env           []string
	MCPServers    map[string]MCPServer
	ContextWindow int
}

// MCPServer is harnesses.MCPServer.
type MCPServer struct {
	Type    string            `json:"type,omitempty"`
	Command string            `json:"command,omitempty"`
	Args    []string          `json:"args,omitempty"`
	Env     map[string]string `json:"env,omitempty"`
	Cwd     string            `json:"cwd,omitempty"`
	URL     string            `json:"url,omitempty"`
	Headers map[string]string `json:"headers,omitempty"`
}

// Rollout is harnesses.Rollout.
type Rollout struct {
	URL, Key        string
	Model           string
	Workspace, Home string
	Self            string
	Hooks           bool
	System          string
	History         []trace.Message
	Turns           []trace.Content
	MCPServers      map[string]MCPServer
	Skills          string
}

// Process is harnesses.Process.
type Process struct {
	Args  []string
	Env   []string
	Stdin []byte
	Files map[string][]byte
}

// Program is an agent that has been found on this machine.
type Program struct {
	// Mounts and Warning are those of harnesses.Info.
	Mounts  []string
	Warning string
	// Processes returns what to run for one rollout.
	Processes func(Rollout) ([]Process, error)
}

// option names one of the Options that only some agents can use.
type option string

const (
	ownProgram    option = "program"
	shellText     option = "command"
	mcpServers    option = "MCP servers"
	contextWindow option = "context window"
)

// Start checks the options, and finds the agent's program.
func (p *Profile) Start(ctx context.Context, opts Options) (Program, error) {
	for _, o := range opts.given() {
		if !slices.Contains(p.takes, o) {
			return Program{}, fmt.Errorf("the %s harness takes no %s; choose the %s harness", p.Name, o, namesOf(o))
		}
	}
	if err := opts.check(); err != nil {
		return Program{}, err
	}
	return p.start(ctx, opts)
}

// TakesMCPServers reports whether the agent can be given any.
func (p *Profile) TakesMCPServers() bool { return slices.Contains(p.takes, mcpServers) }

// Names returns the names of all profiles, as a list in words.
func Names() string { return namesOf("") }

// namesOf is Names for those that take o, unless that is empty.
func namesOf(o option) string {
	var names []string
	for _, p := range Profiles {
		if o == "" || slices.Contains(p.takes, o) {
			names = append(names, p.Name)
		}
	}
	last := len(names) - 1
	if last == 0 {
		return names[0]
	}
	return strings.Join(names[:last], ", ") + " or " + names[last]
}

func (o Options) given() []option {
	var given []option
	if o.Bin != "" {
		given = append(given, ownProgram)
	}
	if o.Command != "" {
		given = append(given, shellText)
	}
	if len(o.MCPServers) > 0 {
		given = append(given, mcpServers)
	}
	if o.ContextWindow != 0 {
		given = append(given, contextWindow)
	}
	return given
}

func (o Options) check() error {
	if o.ContextWindow < 0 {
		return errors.New("the context window must be above 0")
	}
	for i, pair := range o.Env {
		if strings.Index(pair, "=") < 1 {
			return fmt.Errorf("variable %d of the harness's environment is not NAME=VALUE", i+1)
		}
	}
	return o.checkServers()
}
