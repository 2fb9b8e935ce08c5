package agent

import (
	"context"
	"errors"
)

// Chat is no agent at all: package rollout sends the task's messages to the model itself.
var Chat = &Profile{
	Name:         "chat",
	start:        startChat,
	Enforce:      "withhold",
	TakesHistory: true,
	NoProcess:    true,
}

func startChat(_ context.Context, opts Options) (Program, error) {
	if len(opts.Args) > 0 || len(opts.Env) > 0 {
		return Program{}, errors.New("the chat harness starts no process, so it takes no arguments or variables")
	}
	return Program{Processes: func(Rollout) ([]Process, error) { return nil, nil }}, nil
}
