package harnesses

import (
	"context"

	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/internal/agent"
)

// Options adjusts a built-in harness. [New] refuses one that does not apply.
type Options struct {
	// Bin is the agent's program. If empty, it is looked for on PATH.
	Bin string
	// Command is shell text that the command harness runs in place of Bin.
	Command string
	// Args is added to the agent's arguments.
	Args []string
	// Env holds NAME=VALUE pairs for the agent and its tools.
	Env []string
	// MCPServers is offered to claude or codex, by name. ${NAME} and ${NAME:-DEFAULT}
	// in a server's fields are filled in from Env.
	MCPServers map[string]MCPServer
	// ContextWindow tells the agent how many tokens the model holds, so that
	// it compacts in time. Zero leaves the agent's own guess.
	ContextWindow int
}

// MCPServer is a program that speaks MCP on its standard streams, or the URL of
// a server. Its JSON is an entry of the usual "mcpServers" object.
type MCPServer struct {
	// Type is "sse" for a URL that speaks the older transport of that name. Otherwise it may be empty.
	Type    string            `json:"type,omitempty"`
	Command string            `json:"command,omitempty"`
	Args    []string          `json:"args,omitempty"`
	Env     map[string]string `json:"env,omitempty"`
	// Cwd is where Command runs, in the sandbox. A relative path starts at the workspace.
	Cwd     string            `json:"cwd,omitempty"`
	URL     string            `json:"url,omitempty"`
	Headers map[string]string `json:"headers,omitempty"`
}

// New returns the built-in harness "bash", "chat", "claude", "codex", "gemini", "mini",
// "opencode", "pi", "qwen" or "command", or that of a profile file whose name ends in ".toml".
// It finds the agent's program and asks it for its version.
func New(ctx context.Context, name string, opts Options) (Harness, error) {
	profile, err := agent.Require(name)
	if err != nil {
		return nil, err
	}
	program, err := profile.Start(ctx, agent.Options{
		Bin: opts.Bin, Command: opts.Command, Args: opts.Args, Env: opts.Env, MCPServers: agentServers(opts.MCPServers), ContextWindow: opts.ContextWindow,
	})
	if err != nil {
		return nil, err
	}
	return builtIn{profile, program}, nil
}

func agentServers(servers map[string]MCPServer) map[string]agent.MCPServer {
	converted := map[string]agent.MCPServer{}
	for name, server := range servers {
		converted[name] = agent.MCPServer(server)
	}
	return converted
}

// builtIn is the harness of an agent that has a profile.
type builtIn struct {
	profile *agent.Profile
	program agent.Program
}

func (h builtIn) Info() Info {
	return Info{
		Name: h.profile.Name, Enforce: interception.Enforce(h.profile.Enforce), Mounts: h.program.Mounts, Warning: h.program.Warning,
		TakesHistory: h.profile.TakesHistory, NoProcess: h.profile.NoProcess,
		TakesMCPServers: h.profile.TakesMCPServers(), TakesSkills: h.profile.TakesSkills,
	}
}

func (h builtIn) Processes(r Rollout) ([]Process, error) {
	own, err := h.program.Processes(agent.Rollout{
		URL: r.URL, Key: r.Key, Model: r.Model, Workspace: r.Workspace, Home: r.Home, Self: r.Self, Hooks: r.Hooks,
		System: r.System, History: r.History, Turns: r.Turns, MCPServers: agentServers(r.MCPServers), Skills: r.Skills,
	})
	var processes []Process
	for _, p := range own {
		processes = append(processes, Process(p))
	}
	return processes, err
}
