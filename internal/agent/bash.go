package agent

import (
	"context"
	"encoding/json"

	"github.com/interpose/interpose/internal/bashagent"
	"github.com/interpose/interpose/internal/conversation"
)

// Bash is the agent that the interpose binary carries.
var Bash = &Profile{
	Name:         "bash",
	start:        startBash,
	TakesHistory: true,
	FreshShell:   "bash",
	Enforce:      "hook",
	tools: Tools{
		Shells: map[string]string{"bash": "command"},
		Writes: []FileTool{{Tool: "edit", Path: "path", Old: "old", New: "new"}},
	},
	History: conversation.Habits{SendsResults: true},
}

// startBash gives all user turns to one process, so that its history is never
// where a tool could change it.
func startBash(_ context.Context, opts Options) (Program, error) {
	limits, err := bashagent.ParseLimits(opts.Args)
	processes := func(r Rollout) ([]Process, error) {
		job, err := json.Marshal(bashagent.Job{
			URL: r.URL, Key: r.Key, Model: r.model(), Hooks: r.Hooks, System: r.System, History: r.History, Turns: r.Turns, Limits: limits,
		})
		return []Process{{Args: []string{r.Self, "bash-agent"}, Env: opts.Env, Stdin: job}}, err
	}
	return Program{Processes: processes}, err
}
