package hooks

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"slices"

	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/internal/adapter/envelope"
	"github.com/interpose/interpose/toolhook"
	"github.com/interpose/interpose/trace"
)

type claudeAnswer struct {
	Continue       *bool  `json:"continue"`
	StopReason     string `json:"stopReason"`
	Decision       string `json:"decision"`
	Reason         string `json:"reason"`
	SystemMessage  string `json:"systemMessage"`
	SuppressOutput bool   `json:"suppressOutput"`
	// These are for Claude Code's own use, as are those of Specific from SessionTitle on.
	TerminalSequence string  `json:"terminalSequence"`
	Async            bool    `json:"async"`
	AsyncTimeout     float64 `json:"asyncTimeout"`
	Metrics          any     `json:"metrics"`
	RewakeSummary    string  `json:"rewakeSummary"`
	Specific         struct {
		Event             string          `json:"hookEventName"`
		Permission        string          `json:"permissionDecision"`
		PermissionReason  string          `json:"permissionDecisionReason"`
		UpdatedInput      object          `json:"updatedInput"`
		AdditionalContext string          `json:"additionalContext"`
		UpdatedOutput     json.RawMessage `json:"updatedToolOutput"`
		UpdatedMCPOutput  json.RawMessage `json:"updatedMCPToolOutput"`
		InitialMessage    string          `json:"initialUserMessage"`
		SessionTitle      string          `json:"sessionTitle"`
		SuppressPrompt    bool            `json:"suppressOriginalPrompt"`
		ClassifierContext string          `json:"classifierContext"`
		WatchPaths        []string        `json:"watchPaths"`
		ReloadSkills      bool            `json:"reloadSkills"`
	} `json:"hookSpecificOutput"`
}

// verdict reads what a hook printed. Before a tool or a prompt, a field that it
// does not know is an error, since it may be a garbled denial. Elsewhere that is a
// warning: formatters and loggers print what they like.
func (c claudeHook) verdict(m moment, out []byte) (v verdict, err error) {
	var a claudeAnswer
	out = bytes.TrimSpace(bytes.TrimPrefix(out, []byte("\uFEFF")))
	guards := c.event == "PreToolUse"
	if first, rest, _ := bytes.Cut(out, []byte("\n")); envelope.Decode(first, &a) == nil && a.Async {
		out = bytes.TrimSpace(rest) // it asks not to be waited for, but it has been
	}
	a = claudeAnswer{}
	isJSON := bytes.HasPrefix(out, []byte("{"))
	switch {
	case len(out) == 0:
		return v, nil
	case !isJSON && c.plainText && !guards:
		if m.prompt != nil || m.source != "" {
			v.context = string(out)
		}
		return v, nil
	}
	if err := envelope.Decode(out, &a); err != nil {
		if guards || m.prompt != nil || !isJSON || json.Unmarshal(out, &a) != nil {
			return v, err
		}
		c.warn(err)
	}
	s := a.Specific
	switch {
	case s.Event != "" && s.Event != c.event:
		return v, fmt.Errorf("it answered for %.40q, but the event is %s", s.Event, c.event)
	case !slices.Contains([]string{"", "approve", "allow", "block", "deny"}, a.Decision):
		return v, fmt.Errorf(`its decision is %.40q; use "block" or "approve"`, a.Decision)
	case !slices.Contains([]string{"", "allow", "deny", "ask", "defer"}, s.Permission):
		return v, fmt.Errorf(`its permissionDecision is %.40q; use "allow", "deny" or "ask"`, s.Permission)
	}
	fmt.Fprintln(c.log, a.SystemMessage)
	v = verdict{
		block:  a.Decision == "block" || a.Decision == "deny" || s.Permission != "" && s.Permission != "allow",
		reason: cmp.Or(s.PermissionReason, a.Reason), context: paragraphs(s.InitialMessage, s.AdditionalContext),
	}
	if guards && s.Permission == "ask" && a.Decision != "block" && a.Decision != "deny" {
		v.block, v.ask = false, true
	}
	if a.Continue != nil && !*a.Continue {
		v.halt = &interception.Terminate{Reason: cmp.Or(a.StopReason, v.reason, "stopped by a hook")}
	}
	if m.response != nil && !v.block && v.context != "" {
		v.block, v.reason, v.context = true, v.context, "" // at a stop, only a further turn can show it to the model
	}
	if guards && s.UpdatedInput != nil && !v.block {
		v.change, err = c.shaper(m).change(m.shown, s.UpdatedInput)
	}
	for _, updated := range []json.RawMessage{s.UpdatedMCPOutput, s.UpdatedOutput} {
		if m.result != nil && updated != nil && string(updated) != "null" {
			v.change = interception.Replace{Content: toolOutput(updated)}
		}
	}
	return v, err
}

// toolOutput reads a new result, which may be in the form of Bash's own.
func toolOutput(raw json.RawMessage) trace.Content {
	var shell struct{ Stdout, Stderr *string }
	if json.Unmarshal(raw, &shell) != nil || shell.Stdout == nil {
		return toolhook.Request{Content: raw}.Result()
	}
	if shell.Stderr == nil || *shell.Stderr == "" {
		return trace.Text(*shell.Stdout)
	}
	return trace.Text(*shell.Stdout + "\n" + *shell.Stderr)
}
