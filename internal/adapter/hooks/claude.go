package hooks

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"reflect"
	"slices"
	"strings"

	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/internal/adapter/envelope"
	"github.com/interpose/interpose/internal/adapter/oneshot"
	"github.com/interpose/interpose/internal/agent"
	"github.com/interpose/interpose/toolhook"
	"github.com/interpose/interpose/trace"
)

type object = map[string]any

// blockingExit is the exit code by which a command hook blocks.
const blockingExit = 2

// claudeHook is one hook in Claude Code's format.
type claudeHook struct {
	event   string
	matcher agent.Pattern
	project string
	call    oneshot.Func
	log     io.Writer
	// warn reports, once, an answer that was not understood in full.
	warn func(error)
	// plainText is true if it may answer with something other than JSON.
	plainText bool
	// async is true if its answer counts for nothing.
	async bool
}

// run asks about a patch once for each of its files, since hooks that guard paths
// read file_path. The first objection stands for the whole patch.
func (c claudeHook) run(ctx context.Context, m moment) (all verdict, _ error) {
	files := patchedFiles(m.call)
	if files == nil {
		return c.ask(ctx, m)
	}
	for _, m.file = range files {
		v, err := c.ask(ctx, m)
		if err != nil || v.block || v.halt != nil {
			return v, err
		}
		if v.ask {
			all.ask, all.reason = true, strings.TrimSpace(all.reason+"\n"+v.reason)
		}
		if v.change != nil {
			all.change = v.change
		}
		if !strings.Contains(all.context, v.context) {
			all.context = strings.TrimSpace(all.context + "\n\n" + v.context)
		}
	}
	return all, nil
}

// patchedFiles returns the files that a call of Codex's apply_patch names.
func patchedFiles(c *interception.Call) (files []string) {
	if c == nil || c.Name != "apply_patch" {
		return nil
	}
	_, input := asClaudeTool(c)
	patch, _ := input["command"].(string)
	for line := range strings.Lines(patch) {
		for _, header := range []string{"*** Add File:", "*** Update File:", "*** Delete File:", "*** Move to:"} {
			if file, ok := strings.CutPrefix(strings.TrimSpace(line), header); ok {
				files = append(files, strings.TrimSpace(file))
			}
		}
	}
	return files
}

func (c claudeHook) ask(ctx context.Context, m moment) (verdict, error) {
	input, matches := c.input(m)
	if !matches {
		return verdict{}, nil
	}
	line, err := envelope.Line(input)
	if err != nil {
		return verdict{}, err
	}
	out, err := c.call(ctx, line)
	if exit, ok := errors.AsType[*oneshot.ExitError](err); ok && exit.Code == blockingExit && !c.async {
		return verdict{block: true, reason: strings.TrimSpace(exit.Stderr)}, nil
	}
	if err != nil || c.async {
		return verdict{}, err
	}
	return c.verdict(m, out)
}

// input returns what the hook is sent, and whether its matcher lets it run.
func (c claudeHook) input(m moment) (object, bool) {
	in := object{
		"hook_event_name": c.event, "session_id": m.rollout.ID, "cwd": cmp.Or(m.rollout.Workspace, c.project),
		"transcript_path": "", "permission_mode": "bypassPermissions",
	}
	matches := true
	switch {
	case m.call != nil:
		if !c.matcher.MatchTool(m.call.Name) {
			return nil, false
		}
		name, input := asClaudeTool(m.call)
		if m.file != "" {
			input["file_path"] = m.file
		}
		in["tool_use_id"], in["tool_name"], in["tool_input"] = m.call.ID, name, input
	case m.prompt != nil:
		in["prompt"] = *m.prompt
	case m.source != "":
		in["source"], matches = m.source, c.matcher.Match(m.source)
	case m.end != nil:
		in["reason"], matches = "other", c.matcher.Match("other")
	case m.agentType != "":
		in["agent_id"], in["agent_type"], matches = m.agent, m.agentType, c.matcher.Match(m.agentType)
	}
	switch r := m.result; {
	case m.response != nil:
		in["stop_hook_active"], in["last_assistant_message"] = m.continued, m.response.Text
	case r == nil:
	case r.IsError:
		in["error"], in["is_interrupt"] = r.Text(), false
	case agent.IsShell(r.Call.Name):
		in["tool_response"] = object{"stdout": r.Text(), "stderr": "", "interrupted": false, "isImage": false}
	default:
		in["tool_response"] = r.Content
	}
	return in, matches
}

// renamed has, for the tools of other harnesses, the argument names that a hook
// expects, by their own. A shell tool's text is found by package agent.
var renamed = map[string]map[string]string{
	"edit":        {"path": "file_path", "old": "old_string", "new": "new_string"},
	"apply_patch": {"input": "command"},
}

// asClaudeTool returns a call's name and input as Claude Code would have them.
func asClaudeTool(c *interception.Call) (string, object) {
	name, input := c.Name, c.Arguments()
	if agent.IsShell(name) {
		delete(input, "cmd")
		delete(input, "chars")
		name, input["command"] = "Bash", c.Command()
	}
	for own, shown := range renamed[name] {
		if value, ok := input[own]; ok {
			delete(input, own)
			input[shown] = value
		}
	}
	if name == "edit" {
		name = "Edit"
	}
	return name, input
}

// fromClaudeTool returns the change that gives c this input, or nil if it has it.
// The input of a renamed tool is laid over the call's own arguments, since the
// hook cannot know which of those the tool needs.
func fromClaudeTool(c *interception.Call, input object) (interception.Action, error) {
	name, shown := asClaudeTool(c)
	if reflect.DeepEqual(input, shown) {
		return nil, nil
	}
	if name == c.Name && renamed[name] == nil {
		return arguments(input)
	}
	args, input := c.Arguments(), maps.Clone(input)
	for own, shown := range renamed[c.Name] {
		if value, ok := input[shown]; ok {
			delete(input, shown)
			input[own] = value
		}
	}
	command, given := input["command"]
	if name == "Bash" {
		delete(input, "command")
	}
	maps.Copy(args, input)
	change, err := arguments(args)
	if err != nil || name != "Bash" || !given || command == c.Command() {
		return change, err
	}
	text, ok := command.(string)
	if !ok {
		return nil, errors.New("updatedInput.command is not text")
	}
	return (&interception.Call{Name: c.Name, RawArguments: change.JSON}).ReplaceCommand(text)
}

func arguments(args object) (interception.Arguments, error) {
	line, err := envelope.Line(args)
	return interception.Arguments{JSON: string(bytes.TrimSpace(line))}, err
}

type claudeAnswer struct {
	Continue       *bool  `json:"continue"`
	StopReason     string `json:"stopReason"`
	Decision       string `json:"decision"`
	Reason         string `json:"reason"`
	SystemMessage  string `json:"systemMessage"`
	SuppressOutput bool   `json:"suppressOutput"`
	// These are for Claude Code's terminal, as are the last two of Specific.
	TerminalSequence string `json:"terminalSequence"`
	Specific         struct {
		Event             string          `json:"hookEventName"`
		Permission        string          `json:"permissionDecision"`
		PermissionReason  string          `json:"permissionDecisionReason"`
		UpdatedInput      object          `json:"updatedInput"`
		AdditionalContext string          `json:"additionalContext"`
		UpdatedOutput     json.RawMessage `json:"updatedToolOutput"`
		UpdatedMCPOutput  json.RawMessage `json:"updatedMCPToolOutput"`
		SessionTitle      string          `json:"sessionTitle"`
		SuppressPrompt    bool            `json:"suppressOriginalPrompt"`
	} `json:"hookSpecificOutput"`
}

// verdict reads what a hook printed. Before a tool or a prompt, a field that it
// does not know is an error, since it may be a garbled denial. Elsewhere that is a
// warning: formatters and loggers print what they like.
func (c claudeHook) verdict(m moment, out []byte) (v verdict, err error) {
	var a claudeAnswer
	out = bytes.TrimSpace(bytes.TrimPrefix(out, []byte("\uFEFF")))
	guards := c.event == "PreToolUse"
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
		reason: cmp.Or(s.PermissionReason, a.Reason), context: s.AdditionalContext,
	}
	if guards && s.Permission == "ask" && a.Decision != "block" && a.Decision != "deny" {
		v.block, v.ask = false, true
	}
	if a.Continue != nil && !*a.Continue {
		v.halt = &interception.Terminate{Reason: cmp.Or(a.StopReason, v.reason, "stopped by a hook")}
	}
	if guards && s.UpdatedInput != nil && !v.block {
		if file, given := s.UpdatedInput["file_path"]; given && m.file != "" {
			if file != m.file {
				return v, errors.New("updatedInput cannot change the file_path of a patch; change the patch, in command")
			}
			delete(s.UpdatedInput, "file_path")
		}
		v.change, err = fromClaudeTool(m.call, s.UpdatedInput)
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
