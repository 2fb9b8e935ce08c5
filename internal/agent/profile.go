// Package agent holds all that interpose knows of particular agents, as one
// [Profile] for each. It follows those agents from release to release, and so is
// no part of the Go API.
package agent

import (
	"cmp"
	"context"
	"net/http"
	"regexp"
	"slices"

	"github.com/interpose/interpose/internal/conversation"
	"github.com/interpose/interpose/internal/dialect"
)

// Profile describes one agent. A field that is left out means that the agent has
// no such thing, or needs no such care.
type Profile struct {
	// Name is that of its harness. For a user's file it is the absolute path.
	Name string
	// fromFile is true if a TOML file describes it.
	fromFile bool
	// Headers identify the agent: a request that has any of them is its.
	Headers []string
	// start finds the agent's program, and takes lists the options that it can use.
	start func(context.Context, Options) (Program, error)
	takes []option
	// TakesHistory, TakesSkills and NoProcess are those of harnesses.Info.
	TakesHistory, TakesSkills, NoProcess bool

	// Enforce is the interception.Enforce that suits the agent.
	Enforce string
	// Hook is the format of its own hooks.
	Hook *Hook
	// unhooked lists the tools that can give a result without having asked the hook.
	unhooked []string
	// refusal recognises the agent's answer to an invalid call, which comes before
	// any hook. The output of a command must never pass for one.
	refusal func(text string, isError bool) bool

	// tools are its own. Those of all built-in profiles are [Known], and for a user's
	// file allTools holds both.
	tools    Tools
	allTools *Tools
	// Calls is set if it reads calls out of a reply's text.
	Calls *TextCalls
	// FreshShell names its shell tool, if that keeps nothing between calls but a working folder that its hook reports.
	FreshShell string
	// OwnFiles holds globs of what it writes for itself outside the workspace, after its first request.
	OwnFiles []string
	// Workdir is where it works, if a trainer starts it.
	Workdir string

	// label reads the agent's own headers. summaryPrompts holds the first words of
	// the prompts by which it asks for a summary.
	label          func(http.Header) conversation.Label
	summaryPrompts []string

	// History says which repairs its history needs, and Wire which care its replies need.
	History conversation.Habits
	Wire    dialect.Habits

	// givenNames finds what the agent names anew on each run, and incidental matches
	// the rest of what its results say otherwise on each run.
	givenNames []givenName
	incidental *regexp.Regexp
}

// Profiles lists the agents that interpose can start.
var Profiles = []*Profile{
	Bash, Chat, Claude, Codex, builtIn("gemini"), builtIn("mini"), builtIn("opencode"), builtIn("pi"), builtIn("qwen"), Generic,
}

// Named returns the profile of a harness, or nil.
func Named(name string) *Profile {
	for _, p := range Profiles {
		if p.Name == name {
			return p
		}
	}
	return nil
}

// Recognise returns the profile of whoever sent a request, in a rollout of p's. That is
// p, unless p may be wrapped around another agent. The dialect says nothing: any client may speak any.
func (p *Profile) Recognise(h http.Header) *Profile {
	if p != Generic && !p.fromFile {
		return p
	}
	sent := func(name string) bool { return h.Get(name) != "" }
	for _, other := range Profiles {
		if slices.ContainsFunc(other.Headers, sent) {
			return other
		}
	}
	return p
}

// Tools returns the tools that are known in a rollout of p's.
func (p *Profile) Tools() *Tools { return cmp.Or(p.allTools, Known) }

// HasTool reports whether the agent is known to have a tool of this name.
func (p *Profile) HasTool(name string) bool {
	return p.OffersTools() && slices.Contains(p.tools.all(), name)
}

// OffersTools reports whether the agent is known to offer tools whenever it works on its task.
func (p *Profile) OffersTools() bool { return p != Generic && p.Calls == nil && len(p.tools.all()) > 0 }

// Hooked reports whether a call to this tool fires the agent's hook. If not, only
// withholding can stop it.
func (p *Profile) Hooked(tool string) bool { return !slices.Contains(p.unhooked, tool) }

// Refused reports whether a result is the agent's refusal of an invalid call.
func (p *Profile) Refused(text string, isError bool) bool {
	return p.refusal != nil && p.refusal(text, isError)
}

// Known holds the tools of all built-in profiles, and knownSummaryPrompts their summary
// prompts. They apply to any client, since they only widen a guard or keep a turn training.
var Known, knownSummaryPrompts = func() (*Tools, []string) {
	var tools Tools
	var prompts []string
	for _, p := range Profiles {
		tools = tools.with(p.tools)
		prompts = append(prompts, p.summaryPrompts...)
	}
	return &tools, prompts
}()
