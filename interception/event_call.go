package interception

import (
	"cmp"

	"github.com/interpose/interpose/internal/agent"
	"github.com/interpose/interpose/internal/dialect"
)

// Call is a tool call.
type Call struct {
	Rollout *Rollout
	ID      string
	Name    string
	// RawArguments is the text of the arguments, which need not be valid JSON.
	RawArguments string
}

// Arguments returns the parsed arguments, which are empty if they are not a
// JSON object. Numbers are of type [json.Number].
func (c *Call) Arguments() map[string]any { return dialect.Arguments(c.RawArguments) }

// Command returns the shell text of any harness's shell tool, or of a "command"
// or "cmd" argument, also in a call that this one wraps. It is empty for other
// calls, and for a known tool whose "command" is only a verb.
func (c *Call) Command() string { return c.tools().Command(c.Name, c.RawArguments) }

// ReplaceCommand returns the action that runs command in place of
// [Call.Command]. It fails for a call that has no command.
func (c *Call) ReplaceCommand(command string) (Action, error) {
	raw, err := c.tools().WithCommand(c.Name, c.RawArguments, command)
	return Arguments{JSON: raw}, err
}

// Names returns the names that a matcher may know the call by: its own, that of a
// call which it wraps, and those of their counterparts in Claude Code, such as "Bash".
func (c *Call) Names() []string { return c.tools().Names(c.Name, c.RawArguments) }

// Write is one change that a call would make to a file.
type Write struct {
	// Path is absolute, as the agent sees it. Links are not followed.
	Path string `json:"path"`
	// Kind is "write" for a whole file, "edit" for a part of one, or "delete".
	Kind string `json:"kind"`
	// Text is the new text: all of the file, or the part.
	Text string `json:"text"`
	// Old is the text that an edit replaces.
	Old string `json:"old"`
}

// Writes returns what a call to any known agent's file tools would change, patches
// included. A relative path starts at [Rollout.Workdir], or at "/" if that is not
// known. What a shell command writes by itself is not seen.
func (c *Call) Writes() []Write {
	var at agent.Folders
	if c.Rollout != nil {
		at = agent.Folders{Workdir: cmp.Or(c.Rollout.Workdir, c.Rollout.Workspace), Home: c.Rollout.Home}
	}
	var writes []Write
	for _, w := range c.tools().WritesOf(c.Name, c.RawArguments, at) {
		writes = append(writes, Write(w))
	}
	return writes
}

func (c *Call) tools() *agent.Tools {
	if c.Rollout == nil || c.Rollout.tools == nil {
		return agent.Known
	}
	return c.Rollout.tools
}
