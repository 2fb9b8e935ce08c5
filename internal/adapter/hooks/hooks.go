// Package hooks runs hooks that were written for other hosts, Claude Code and
// AgentSam, on the Interceptor API. This file says where in a rollout each kind
// of hook fires and what its verdict does; claude.go and agentsam.go hold the
// two wire formats. docs/interceptors-hooks.md describes both.
package hooks

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/trace"
)

// moment is what a hook is told. Each point fills the fields that it has.
type moment struct {
	rollout  *interception.Rollout
	call     *interception.Call
	result   *interception.Result
	request  *interception.Request
	response *interception.Response
	failure  *interception.Failure
	end      *interception.End
	prompt   *string
	// shown is the form of call that a hook of Claude Code's is asked about.
	shown shape
	// batch holds the results of one turn.
	batch []*interception.Result
	// summary is what a compaction wrote.
	summary string
	// source says why a session starts: "startup" or "compact".
	source string
	// agentType is set for a subagent, whose ID is agent.
	agent, agentType string
	// continued is true if the hook has kept this agent going since it last stopped.
	continued bool
}

// verdict is what a hook answers. The zero value has no opinion.
type verdict struct {
	// block refuses a call or prompt, objects to a result, or keeps an agent going.
	block bool
	// ask holds a call for a person. It is set only before a call, and never with block.
	ask    bool
	reason string
	// halt ends the rollout.
	halt *interception.Terminate
	// context is for the model to read.
	context string
	// change is a Replace, Arguments, Sampling or AssistantMessage, as fits the point.
	change interception.Action
}

type hook func(context.Context, moment) (verdict, error)

// point makes the interceptor that runs a hook at one point of a rollout.
type point func(hook) interception.Interceptor

type actions = []interception.Action

func (v verdict) why() string { return cmp.Or(v.reason, "Blocked by a hook.") }

// paragraphs joins two texts, unless the second adds nothing.
func paragraphs(first, second string) string {
	if first == "" {
		return second
	}
	if second = strings.TrimSpace(second); strings.Contains(first, second) {
		return first
	}
	return first + "\n\n" + second
}

// then returns first, and after that all else that the verdict asks for.
func (v verdict) then(first ...interception.Action) actions {
	if v.change != nil {
		first = append(first, v.change)
	}
	if v.context != "" {
		first = append(first, interception.Note{Text: v.context})
	}
	if v.halt != nil {
		first = append(first, *v.halt)
	}
	return first
}

// memory keeps one hook's values for each rollout, by name. It is locked because
// a run that has timed out may overlap the next.
type memory[T any] struct{ mu sync.Mutex }

func (m *memory[T]) swap(r *interception.Rollout, name string, value T) (old T) {
	m.use(r, func(values map[string]T) { old, values[name] = values[name], value })
	return old
}

func (m *memory[T]) use(r *interception.Rollout, f func(map[string]T)) {
	m.mu.Lock()
	defer m.mu.Unlock()
	values, _ := r.State.LoadOrStore(m, map[string]T{})
	f(values.(map[string]T))
}

func beforeTool(h hook) interception.Interceptor {
	var contexts memory[string]
	return interception.Interceptor{
		OnToolCall: func(ctx context.Context, c *interception.Call) ([]interception.Action, error) {
			v, err := h(ctx, moment{rollout: c.Rollout, call: c})
			switch {
			case err != nil:
				return nil, err
			case v.halt != nil:
				return actions{*v.halt}, nil
			case v.block:
				text := paragraphs(v.why(), v.context)
				return actions{interception.ToolMessage{ID: c.ID, Content: trace.Text(text), IsError: true}}, nil
			case v.context != "":
				contexts.swap(c.Rollout, c.ID, v.context) // nothing may stand between a call and its result
			}
			if v.ask {
				return verdict{change: v.change}.then(interception.Ask{Question: cmp.Or(strings.TrimSpace(v.reason), "A hook wants this call approved.")}), nil
			}
			return verdict{change: v.change}.then(), nil
		},
		OnToolResult: func(_ context.Context, r *interception.Result) ([]interception.Action, error) {
			return verdict{context: contexts.swap(r.Rollout, r.Call.ID, "")}.then(), nil
		},
	}
}

func afterTool(failed bool) point {
	return func(h hook) interception.Interceptor {
		return interception.Interceptor{OnToolResult: func(ctx context.Context, r *interception.Result) ([]interception.Action, error) {
			if r.IsError != failed {
				return nil, nil
			}
			v, err := h(ctx, moment{rollout: r.Rollout, call: r.Call, result: r})
			if v.block {
				return v.then(interception.Note{Text: v.why()}), err
			}
			return v.then(), err
		}}
	}
}

// afterBatch runs the hook once all the results of a turn are there. To block is to stop the agent.
func afterBatch(h hook) interception.Interceptor {
	return interception.Interceptor{OnRequest: func(ctx context.Context, r *interception.Request) ([]interception.Action, error) {
		batch := newResults(r)
		if batch == nil {
			return nil, nil
		}
		v, err := h(ctx, moment{rollout: r.Rollout, batch: batch})
		if v.block && v.halt == nil {
			v.halt = &interception.Terminate{Reason: v.why()}
		}
		return v.then(), err
	}}
}

func newResults(r *interception.Request) (all []*interception.Result) {
	calls := map[string]trace.ToolCall{}
	for _, m := range r.Messages() {
		for _, c := range m.ToolCalls {
			calls[c.ID] = c
		}
	}
	for _, m := range r.New {
		if m.Role == trace.Tool {
			c := calls[m.ToolCallID]
			call := &interception.Call{Rollout: r.Rollout, ID: m.ToolCallID, Name: c.Name, RawArguments: c.Arguments}
			all = append(all, &interception.Result{Rollout: r.Rollout, Call: call, Content: m.Content, IsError: m.IsError})
		}
	}
	return all
}

// beforeCompaction runs when the agent asks for a summary. By then it cannot be kept from compacting.
func beforeCompaction(h hook) interception.Interceptor {
	return interception.Interceptor{OnRequest: func(ctx context.Context, r *interception.Request) ([]interception.Action, error) {
		if r.Branch != trace.Compaction {
			return nil, nil
		}
		v, err := h(ctx, moment{rollout: r.Rollout})
		if v.block {
			return nil, fmt.Errorf("it blocked a compaction (%s), which a proxy cannot do; turn compaction off in the agent instead", v.why())
		}
		return v.then(), err
	}}
}

func afterCompaction(h hook) interception.Interceptor {
	return interception.Interceptor{OnResponse: func(ctx context.Context, r *interception.Response) ([]interception.Action, error) {
		if r.Branch != trace.Compaction {
			return nil, nil
		}
		v, err := h(ctx, moment{rollout: r.Rollout, summary: r.Text})
		return verdict{halt: v.halt}.then(), err
	}}
}

func onPrompt(h hook) interception.Interceptor {
	return interception.Interceptor{OnRequest: func(ctx context.Context, r *interception.Request) (all []interception.Action, _ error) {
		for i, m := range r.New {
			// A compaction's last message asks for the summary.
			if m.Role != trace.User || r.Branch == trace.Subagent || r.Branch == trace.Compaction && i == len(r.New)-1 {
				continue
			}
			typed := slices.DeleteFunc(slices.Clone(m.Content), isHarnessText)
			if len(typed) == 0 {
				continue
			}
			v, err := h(ctx, moment{rollout: r.Rollout, prompt: new(typed.Text())})
			if err != nil {
				return nil, err
			}
			if v.block || v.halt != nil {
				all = append(all, verdict{halt: v.halt}.then(interception.Drop{Index: i, Reason: v.why()})...)
				continue
			}
			if change, ok := v.change.(interception.Replace); ok {
				v.change = interception.Replace{Index: i, Content: withPrompt(m.Content, change.Content)}
			}
			all = append(all, v.then()...)
		}
		return all, nil
	}}
}

// isHarnessText recognises what Claude Code and Codex say in the user's name.
func isHarnessText(p trace.Part) bool {
	text := strings.TrimSpace(p.Text)
	for _, tag := range []string{"system-reminder", "environment_context"} {
		if _, after, closed := strings.Cut(text, "</"+tag+">"); closed && after == "" && strings.HasPrefix(text, "<"+tag+">") {
			return true
		}
	}
	return slices.ContainsFunc([]string{
		"# AGENTS.md instructions", "This session is being continued from", "Another language model started to solve",
	}, func(start string) bool { return strings.HasPrefix(text, start) })
}

// withPrompt returns content with prompt in place of the text that the user typed.
func withPrompt(content, prompt trace.Content) (changed trace.Content) {
	for _, p := range content {
		if p.IsText() && !isHarnessText(p) {
			changed, prompt = append(changed, prompt...), nil
		} else {
			changed = append(changed, p)
		}
	}
	return append(changed, prompt...)
}

// onStop counts by itself, because a hook means "since the agent last stopped",
// whatever calls the model has made in between.
func onStop(branch trace.Branch) point {
	return func(h hook) interception.Interceptor {
		var blocks memory[int]
		var agents subagents
		return interception.Interceptor{
			OnRequest: agents.watch(branch),
			OnResponse: func(ctx context.Context, r *interception.Response) ([]interception.Action, error) {
				if branch == trace.Subagent {
					agents.noteCalls(r)
				}
				if !r.Stopping || r.Branch != branch {
					return nil, nil
				}
				n := blocks.swap(r.Rollout, r.Agent, 0)
				m := moment{rollout: r.Rollout, response: r, continued: n > 0}
				if branch == trace.Subagent {
					m.agent, m.agentType = r.Agent, agents.typeOf(r.Rollout, r.Agent)
				}
				v, err := h(ctx, m)
				if err != nil || !v.block || v.halt != nil || n >= interception.MaxContinues {
					return nil, err
				}
				blocks.swap(r.Rollout, r.Agent, n+1)
				return actions{interception.Continue{Text: strings.TrimSpace(v.why() + "\n\n" + v.context)}}, nil
			},
		}
	}
}

func onSubagentStart(h hook) interception.Interceptor {
	var agents subagents
	return interception.Interceptor{
		OnResponse: func(_ context.Context, r *interception.Response) ([]interception.Action, error) {
			agents.noteCalls(r)
			return nil, nil
		},
		OnRequest: func(ctx context.Context, r *interception.Request) ([]interception.Action, error) {
			if !agents.starts(r) {
				return nil, nil
			}
			v, err := h(ctx, moment{rollout: r.Rollout, agent: r.Agent, agentType: agents.typeOf(r.Rollout, r.Agent)})
			return v.then(), err
		},
	}
}

// subagents learns each subagent's type, which no request states, from the call
// whose prompt the subagent was given.
type subagents struct{ byPrompt, byAgent memory[string] }

const defaultAgentType = "general-purpose"

func (s *subagents) noteCalls(r *interception.Response) {
	for _, c := range r.ToolCalls {
		if !strings.Contains(c.RawArguments, "agent_type") {
			continue
		}
		args := c.Arguments()
		text := func(key string) string { value, _ := args[key].(string); return value }
		if prompt := cmp.Or(text("prompt"), text("message")); prompt != "" {
			s.byPrompt.swap(r.Rollout, prompt, cmp.Or(text("subagent_type"), text("agent_type")))
		}
	}
}

// starts reports whether r is a subagent's first request.
func (s *subagents) starts(r *interception.Request) (first bool) {
	if r.Branch != trace.Subagent {
		return false
	}
	s.byAgent.use(r.Rollout, func(types map[string]string) { first = types[r.Agent] == "" })
	if !first {
		return false
	}
	kind := ""
	s.byPrompt.use(r.Rollout, func(types map[string]string) {
		for _, m := range r.New {
			for _, p := range m.Content {
				kind = cmp.Or(types[p.Text], kind)
			}
		}
	})
	s.byAgent.swap(r.Rollout, r.Agent, cmp.Or(kind, defaultAgentType))
	return true
}

func (s *subagents) watch(branch trace.Branch) func(context.Context, *interception.Request) ([]interception.Action, error) {
	if branch != trace.Subagent {
		return nil
	}
	return func(_ context.Context, r *interception.Request) ([]interception.Action, error) {
		s.starts(r)
		return nil, nil
	}
}

func (s *subagents) typeOf(r *interception.Rollout, agent string) (kind string) {
	s.byAgent.use(r, func(types map[string]string) { kind = types[agent] })
	return cmp.Or(kind, defaultAgentType)
}

// onSessionStart runs the hook before the harness starts, and holds its verdict
// for the first request. It runs it again after each compaction.
func onSessionStart(h hook) interception.Interceptor {
	var held memory[verdict]
	var compacted memory[bool]
	return interception.Interceptor{
		OnStart: func(ctx context.Context, r *interception.Rollout) error {
			v, err := h(ctx, moment{rollout: r, source: "startup"})
			held.swap(r, "", v)
			return err
		},
		OnRequest: func(ctx context.Context, r *interception.Request) ([]interception.Action, error) {
			if r.Branch == trace.Compaction && r.Agent == "" {
				compacted.swap(r.Rollout, "", true)
			}
			if r.Branch != trace.Main {
				return nil, nil
			}
			if compacted.swap(r.Rollout, "", false) {
				v, err := h(ctx, moment{rollout: r.Rollout, source: "compact"})
				return v.then(), err
			}
			return held.swap(r.Rollout, "", verdict{}).then(), nil
		},
	}
}

func onSessionEnd(h hook) interception.Interceptor {
	return interception.Interceptor{OnEnd: func(ctx context.Context, e *interception.End) error {
		_, err := h(ctx, moment{rollout: e.Rollout, end: e})
		return err
	}}
}

func beforeModel(h hook) interception.Interceptor {
	return interception.Interceptor{OnRequest: func(ctx context.Context, r *interception.Request) ([]interception.Action, error) {
		v, err := h(ctx, moment{rollout: r.Rollout, request: r})
		if v.block {
			v.halt = &interception.Terminate{Reason: v.why()}
		}
		return v.then(), err
	}}
}

func afterModel(h hook) interception.Interceptor {
	return interception.Interceptor{OnResponse: func(ctx context.Context, r *interception.Response) ([]interception.Action, error) {
		v, err := h(ctx, moment{rollout: r.Rollout, response: r})
		return verdict{change: v.change}.then(), err
	}}
}

func onFailure(h hook) interception.Interceptor {
	return interception.Interceptor{OnError: func(ctx context.Context, f *interception.Failure) error {
		_, err := h(ctx, moment{rollout: f.Rollout, failure: f})
		return err
	}}
}
