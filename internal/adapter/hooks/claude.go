package hooks

import (
	"cmp"
	"context"
	"errors"
	"io"
	"strings"

	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/internal/adapter/envelope"
	"github.com/interpose/interpose/internal/adapter/oneshot"
	"github.com/interpose/interpose/internal/agent"
	"github.com/interpose/interpose/trace"
)

type object = map[string]any

// blockingExit is the exit code by which a command hook blocks.
const blockingExit = 2

// claudeHook is one hook in Claude Code's format.
type claudeHook struct {
	event   string
	matcher agent.Pattern
	// condition is nil if the hook has no "if".
	condition condition
	project   string
	// source is the text of its command, and of the scripts that this names.
	source string
	call   oneshot.Func
	log    io.Writer
	// warn reports, once, an answer that was not understood in full.
	warn func(error)
	// plainText is true if it may answer with something other than JSON.
	plainText bool
	// async is true if its answer counts for nothing. With rewake it still tells the
	// model what it says as it exits with blockingExit, after rewakeMessage.
	async, rewake bool
	rewakeMessage string
}

// run asks about each shape of a call. The first objection stands for the whole call.
func (c claudeHook) run(ctx context.Context, m moment) (all verdict, _ error) {
	if m.call == nil {
		return c.ask(ctx, m)
	}
	shaper := c.shaper(m)
	for _, m.shown = range shaper.shapes() {
		if c.condition != nil && !c.condition(shaper, m.shown) {
			continue
		}
		v, err := c.ask(ctx, m)
		if err != nil || v.block || v.halt != nil {
			return v, err
		}
		if v.ask {
			all.ask, all.reason = true, paragraphs(all.reason, v.reason)
		}
		if err := all.takeChange(v.change); err != nil {
			return verdict{}, err
		}
		all.context = paragraphs(all.context, v.context)
	}
	return all, nil
}

// takeChange keeps a change. Two of one call's arguments would each undo the other.
func (v *verdict) takeChange(change interception.Action) error {
	if was, changed := v.change.(interception.Arguments); changed && change != nil && change != interception.Action(was) {
		return errors.New("it gave a different updatedInput for two parts of one call, and only one could take effect; deny the call instead")
	}
	if change != nil {
		v.change = change
	}
	return nil
}

// shaper gives the hook the paths of the workspace on this machine, where it runs. A hook
// that names the agent's own folder, such as /workspace, expects the agent's paths.
func (c claudeHook) shaper(m moment) shaper {
	r := m.rollout
	s := shaper{call: m.call, matcher: c.matcher, agentDir: cmp.Or(r.Workdir, r.Workspace), hookDir: r.Workspace, guards: m.result == nil}
	if strings.Contains(c.source, s.agentDir) {
		s.hookDir = s.agentDir
	}
	return s
}

func (c claudeHook) ask(ctx context.Context, m moment) (verdict, error) {
	input, matches := c.input(m)
	if !matches {
		return verdict{}, nil
	}
	transcript, err := transcriptOf(m.rollout)
	if err != nil {
		return verdict{}, err
	}
	input["transcript_path"] = transcript
	if c.event == "SubagentStop" {
		input["agent_transcript_path"] = transcript
	}
	line, err := envelope.Line(input)
	if err != nil {
		return verdict{}, err
	}
	out, err := c.call(ctx, line)
	exit, exited := errors.AsType[*oneshot.ExitError](err)
	blocks := exited && exit.Code == blockingExit
	switch {
	case blocks && c.rewake:
		return m.telling(paragraphs(c.rewakeMessage, exit.Stderr)), nil
	case blocks && !c.async:
		return verdict{block: true, reason: strings.TrimSpace(exit.Stderr)}, nil
	case err != nil || c.async:
		return verdict{}, err
	}
	return c.verdict(m, out)
}

// telling returns the verdict that shows the model a text, and blocks nothing but a stop.
func (m moment) telling(text string) verdict {
	if m.response != nil {
		return verdict{block: true, reason: text}
	}
	return verdict{context: text}
}

// input returns what the hook is sent, and whether its matcher lets it run.
func (c claudeHook) input(m moment) (object, bool) {
	in := object{
		"hook_event_name": c.event, "session_id": m.rollout.ID, "cwd": cmp.Or(m.rollout.Workspace, c.project),
		"permission_mode": "bypassPermissions", "model": m.rollout.Model,
	}
	matches := true
	switch {
	case m.call != nil:
		in["tool_use_id"], in["tool_name"], in["tool_input"] = m.call.ID, m.shown.name, m.shown.input
	case m.prompt != nil:
		in["prompt"] = *m.prompt
	case m.source != "":
		in["source"], matches = m.source, c.matcher.Match(m.source)
	case m.end != nil:
		in["reason"], matches = "other", c.matcher.Match("other")
	case m.agentType != "":
		in["agent_id"], in["agent_type"], matches = m.agent, m.agentType, c.matcher.Match(m.agentType)
	case m.batch != nil:
		in["tool_calls"] = c.batch(m)
	case c.event == "PreCompact":
		in["trigger"], in["custom_instructions"], matches = "auto", nil, c.matcher.Match("auto")
	case c.event == "PostCompact":
		in["trigger"], in["compact_summary"], matches = "auto", m.summary, c.matcher.Match("auto")
	}
	switch r := m.result; {
	case m.response != nil:
		in["stop_hook_active"], in["last_assistant_message"] = m.continued, m.response.Text
		in["background_tasks"], in["session_crons"] = []object{}, []object{}
	case r == nil:
	case r.IsError:
		in["error"], in["is_interrupt"] = r.Text(), false
	default:
		in["tool_response"] = toolResponse(m.shown, r.Content)
	}
	return in, matches
}

func toolResponse(shown shape, content trace.Content) any {
	switch shown.name {
	case "Bash":
		return object{"stdout": content.Text(), "stderr": "", "interrupted": false, "isImage": false}
	case "Write", "Edit":
		return object{"filePath": shown.input["file_path"], "success": true, "output": content.Text()}
	}
	return content
}

// batch lists the calls of a turn, with their results.
func (c claudeHook) batch(m moment) (all []object) {
	c.matcher = agent.Pattern{}
	for _, r := range m.batch {
		for _, shown := range c.shaper(moment{rollout: m.rollout, call: r.Call, result: r}).shapes() {
			all = append(all, object{"tool_use_id": r.Call.ID, "tool_name": shown.name, "tool_input": shown.input, "tool_response": r.Content})
		}
	}
	return all
}
