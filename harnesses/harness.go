// Package harnesses describes how to start an agent against a rollout's server.
//
// A [Harness] starts nothing itself. It turns a [Rollout] into a list of
// [Process] values, which package rollout runs in a sandbox. [New] returns the
// built-in ones; any other agent needs only the two methods.
package harnesses

import (
	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/trace"
)

// Harness is one kind of agent. It is safe for concurrent use.
type Harness interface {
	// Info returns what holds for all rollouts.
	Info() Info
	// Processes returns what to run for one rollout. Each process starts when the
	// one before has exited with 0; what that left running lives on. The error
	// names what the harness cannot do of the task.
	Processes(Rollout) ([]Process, error)
}

// Info describes a [Harness].
type Info struct {
	// Name goes into the trace.
	Name string
	// Enforce is the mode to use unless another is asked for. It is
	// [interception.Withhold] exactly when the harness has no hooks, and then no
	// other mode can work.
	Enforce interception.Enforce
	// Mounts lists the files and folders of the host that the agent is run from. A
	// sandbox shows them read-only, at the same paths.
	Mounts []string
	// Warning, if not empty, is for the user to see once: an untested version, say.
	Warning string
	// TakesHistory says that the agent is given [Rollout.History]. Without it, a task that has one is refused.
	TakesHistory bool
	// TakesMCPServers and TakesSkills say the same of [Rollout.MCPServers] and [Rollout.Skills].
	TakesMCPServers, TakesSkills bool
	// NoProcess says that there is no agent to start: the task's messages go to the model as they are.
	NoProcess bool
}

// Rollout is what a harness is told of one rollout. Its URL and paths are those
// that hold inside the sandbox.
type Rollout struct {
	// URL is the rollout's own server, without "/v1", and Key opens it.
	URL, Key string
	// Model is the name that the agent asks for. It may be empty.
	Model string
	// Workspace is the working directory. Home is an empty, writable folder
	// outside it that lasts for the rollout. It is $HOME, but in a Harbor task:
	// there each step has a Home of its own, and a container has its user's $HOME.
	Workspace, Home string
	// Self is the interpose binary.
	Self string
	// Hooks says whether the agent is to ask /tool about its calls. It is false
	// when there is no interceptor to ask.
	Hooks bool
	// System, if not empty, replaces the agent's system prompt.
	System string
	// History holds the messages that come before the prompt, such as worked examples.
	History []trace.Message
	// Turns holds the prompt, and then each further user turn.
	Turns []trace.Content
	// MCPServers are the task's own, by name.
	MCPServers map[string]MCPServer
	// Skills, if not empty, is a folder of the sandbox whose folders each hold a SKILL.md.
	Skills string
}

// Process is one run of an agent's program, in the workspace.
type Process struct {
	// Args holds the program and its arguments.
	Args []string
	// Env holds NAME=VALUE pairs that add to, and win over, the sandbox's own few
	// variables, such as PATH and HOME.
	Env   []string
	Stdin []byte
	// Files maps slash-separated paths below the home to their content. They are
	// written just before the process starts. An earlier process may have left
	// anything at such a path or above it, so that is replaced and no link followed.
	Files map[string][]byte
}
