// Package bashagent is the built-in agent: a loop over a chat model with a bash
// tool and an edit tool. This file is the whole loop.
package bashagent

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"

	"github.com/interpose/interpose/toolhook"
	"github.com/interpose/interpose/trace"
)

const defaultSystem = `You are a software engineer with a shell in a project's folder. Do the task with the tools.
When it is done, reply without a tool call and say briefly what you did.`

// Main reads a [Job] and does it in the working directory, with this process's
// environment for its commands. It writes the reply to each user turn to out.
func Main(ctx context.Context, in io.Reader, out io.Writer) error {
	if err := hideMemory(); err != nil {
		return fmt.Errorf("hide the key from tools: %w", err)
	}
	var job Job
	if err := json.NewDecoder(in).Decode(&job); err != nil {
		return fmt.Errorf("read the job: %w", err)
	}
	tools, err := newTools(job.Limits)
	if err != nil {
		return err
	}
	a := agent{job: job, model: model{job: job}, tools: tools}

	a.model.add(trace.Message{Role: trace.System, Content: trace.Text(cmp.Or(job.System, defaultSystem))})
	for _, message := range job.History {
		a.model.add(message)
	}
	for _, turn := range job.Turns {
		a.model.add(trace.Message{Role: trace.User, Content: turn})
		answer, err := a.work(ctx)
		if err != nil {
			return err
		}
		fmt.Fprintln(out, answer)
	}
	return nil
}

type agent struct {
	job   Job
	model model
	tools *tools
}

// work runs the model's calls, in order, until it makes none. Limits on turns,
// tokens and time are the server's to keep.
func (a *agent) work(ctx context.Context) (answer string, err error) {
	for {
		reply, err := a.model.sample(ctx)
		if err != nil {
			return "", fmt.Errorf("call the model: %w", err)
		}
		a.model.add(reply)
		if len(reply.ToolCalls) == 0 {
			return reply.Text(), nil
		}
		for _, call := range reply.ToolCalls {
			result, err := a.call(ctx, call)
			if err != nil {
				return "", fmt.Errorf("call %s: %w", call.ID, err)
			}
			a.model.add(trace.Message{Role: trace.Tool, ToolCallID: call.ID, Content: result})
		}
	}
}

// call asks, runs and reports one call, valid or not, and returns its result.
func (a *agent) call(ctx context.Context, call trace.ToolCall) (trace.Content, error) {
	before, err := a.ask(ctx, toolhook.Request{Phase: toolhook.Before, ToolCallID: call.ID})
	if err != nil || before.Action == toolhook.Rewrite {
		return before.Content, err
	}
	output, failed := a.tools.run(ctx, call.Name, cmp.Or(string(before.Arguments), call.Arguments))

	content, _ := json.Marshal(output) // A string always encodes.
	after, err := a.ask(ctx, toolhook.Request{Phase: toolhook.After, ToolCallID: call.ID, Content: content, IsError: failed})
	if err != nil || after.Action == toolhook.Rewrite {
		return after.Content, err
	}
	return trace.Text(output), nil
}

// ask returns an Allow or a Rewrite. Anything else is an error, and ends the agent.
func (a *agent) ask(ctx context.Context, r toolhook.Request) (toolhook.Reply, error) {
	if !a.job.Hooks {
		return toolhook.Reply{Action: toolhook.Allow}, ctx.Err()
	}
	client := toolhook.Client{URL: a.job.URL, Key: a.job.Key, HTTP: direct}
	reply, err := client.Ask(ctx, r)
	if err == nil && reply.Action == toolhook.Terminate {
		err = errors.New("the rollout has ended: " + reply.Reason)
	}
	return reply, err
}
