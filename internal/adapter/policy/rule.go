package policy

import (
	"cmp"
	"context"
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/internal/agent"
	"github.com/interpose/interpose/trace"
)

// rule acts where all its conditions hold. A nil condition holds.
type rule struct {
	tool              agent.Pattern
	command, argument *regexp.Regexp
	writes            *regexp.Regexp
	arguments         map[string]*regexp.Regexp
	// text is for the result or the prompt, whichever the rule is about.
	text *regexp.Regexp
	when *condition
	// changed and touched hold globs.
	changed, touched []string
	undo             bool

	// action is the key "answer", "ask", "redact" or "terminate", and value its text.
	// It is empty if the rule only gives credit.
	action, value string
	isError       *bool
	reward        float64
	// credit holds the rule's Reward and Mask.
	credit []interception.Action
}

// subject is what a rule is put to. Either call or content may be missing.
type subject struct {
	rollout *interception.Rollout
	call    *interception.Call
	content trace.Content
	isError bool
}

func readRule(t table) interception.Interceptor {
	callKeys, actionKeys := []string{"tool", "command", "writes", "argument", "arguments"}, []string{"answer", "ask", "redact", "terminate"}
	conditionKeys := slices.Concat(callKeys, []string{"result", "changed", "touched", "prompt", "when"})
	t.allow(slices.Concat([]string{"name", "priority"}, conditionKeys, actionKeys, []string{"is_error", "reward", "mask", "undo"})...)
	r := &rule{
		tool: t.tool("tool", t.text("tool")), command: t.regexp("command"), writes: t.regexp("writes"), argument: t.regexp("argument"),
		arguments: map[string]*regexp.Regexp{}, text: cmp.Or(t.regexp("result"), t.regexp("prompt")),
		when: readCondition(t), reward: t.number("reward"),
		changed: t.globs("changed"), touched: t.globs("touched"), undo: get[bool](t, "undo", "true or false"),
	}
	named := t.table("arguments")
	for _, name := range named.keys() {
		r.arguments[name] = named.regexp(name)
	}
	if t.has("is_error") {
		r.isError = new(get[bool](t, "is_error", "true or false"))
	}
	for _, key := range actionKeys {
		if t.has(key) && r.action != "" {
			t.fail(key, "the rule has both %s and %s; make it two rules", r.action, key)
		} else if t.has(key) {
			r.action, r.value = key, t.text(key)
		}
	}
	if t.has("reward") && r.action != "terminate" {
		r.credit = append(r.credit, interception.Reward{Value: r.reward})
	}
	if t.has("mask") {
		r.credit = append(r.credit, interception.Mask{Reason: t.text("mask")})
	}

	onResult, onPrompt := t.has("result") || r.when.uses("result", "is_error"), t.has("prompt") || r.when.uses("prompt")
	tracks := r.undo || t.has("changed") || t.has("touched")
	onResult = onResult || tracks
	switch {
	case r.action == "" && r.credit == nil && !r.undo:
		t.fail("", "the rule does nothing; give it answer, ask, redact, terminate, undo, reward or mask")
	case !slices.ContainsFunc(conditionKeys, t.has):
		t.fail("", `the rule has no condition; to match every call, write tool = "*"`)
	case onPrompt && (onResult || slices.ContainsFunc(callKeys, t.has) || r.when.uses("tool", "command", "writes", "arguments")):
		t.fail("prompt", "a rule about a prompt cannot be about a call or a result too")
	case r.action == "redact" && r.text == nil:
		t.fail("redact", "redact replaces what result or prompt matches, and the rule has neither")
	case r.action == "ask" && (onResult || onPrompt):
		t.fail("ask", "ask holds a call before it runs, so it cannot go with a result or a prompt")
	case r.action == "ask" && strings.TrimSpace(r.value) == "":
		t.fail("ask", "ask needs the text of a question")
	case t.has("mask") && strings.TrimSpace(t.text("mask")) == "":
		t.fail("mask", "mask needs the text of a reason")
	case t.has("is_error") && (r.action != "answer" && r.action != "redact" || onPrompt):
		t.fail("is_error", "is_error goes with the answer to a call, or with a changed result")
	}

	in := interception.Interceptor{
		Name:     cmp.Or(t.text("name"), fmt.Sprintf("%s:%d", filepath.Base(t.file), t.line(""))),
		Priority: int(get[int64](t, "priority", "a whole number")),
	}
	in.TrackFiles, in.Watch = tracks, r.touched
	switch {
	case onPrompt:
		in.OnRequest = r.onRequest
	case onResult:
		in.OnToolResult = r.onResult
	default:
		in.OnToolCall = r.onCall
	}
	return in
}

func (r *rule) onCall(ctx context.Context, c *interception.Call) ([]interception.Action, error) {
	answer := interception.ToolMessage{ID: c.ID, Content: trace.Text(r.value), IsError: r.isError != nil && *r.isError}
	return r.judge(ctx, subject{rollout: c.Rollout, call: c}, 0, answer)
}

func (r *rule) onResult(ctx context.Context, e *interception.Result) ([]interception.Action, error) {
	if matches, err := r.matchesEffects(e); !matches {
		return nil, err
	}
	answer := interception.Replace{Content: trace.Text(r.value), IsError: r.isError}
	return r.judge(ctx, subject{e.Rollout, e.Call, e.Content, e.IsError}, 0, answer)
}

func (r *rule) onRequest(ctx context.Context, e *interception.Request) (all []interception.Action, _ error) {
	for i, m := range e.New {
		if m.Role != trace.User {
			continue
		}
		actions, err := r.judge(ctx, subject{rollout: e.Rollout, content: m.Content}, i, interception.Drop{Index: i, Reason: r.value})
		if err != nil {
			return nil, err
		}
		all = append(all, actions...)
	}
	return all, nil
}

// judge returns the rule's action if s matches. index is that of s among the new
// messages, and answer is what answering s means.
func (r *rule) judge(ctx context.Context, s subject, index int, answer interception.Action) ([]interception.Action, error) {
	if s.call != nil && !r.matchesCall(s.call) || r.text != nil && !r.text.MatchString(s.content.Text()) {
		return nil, nil
	}
	if holds, err := r.when.holds(ctx, s); !holds {
		return nil, err
	}
	actions := slices.Clone(r.credit)
	if r.undo {
		actions = append(actions, interception.Undo{})
	}
	switch r.action {
	case "terminate":
		actions = append(actions, interception.Terminate{Reason: r.value, Reward: r.reward})
	case "ask":
		actions = append(actions, interception.Ask{Question: r.value})
	case "redact":
		actions = append(actions, interception.Replace{Index: index, Content: r.redact(s.content), IsError: r.isError})
	case "answer":
		actions = append(actions, answer)
	}
	return actions, nil
}

func (r *rule) matchesCall(c *interception.Call) bool {
	if !r.tool.Match(c.Names()...) || r.command != nil && !r.command.MatchString(c.Command()) {
		return false
	}
	if r.writes != nil && !slices.ContainsFunc(c.Writes(), func(w interception.Write) bool { return r.writes.MatchString(w.Path) }) {
		return false
	}
	if r.argument == nil && len(r.arguments) == 0 {
		return true
	}
	args := c.Arguments()
	for name, re := range r.arguments {
		if !anyValue(re, args[name]) {
			return false
		}
	}
	// A harness may mend arguments that do not parse, so then their text counts.
	return r.argument == nil || anyValue(r.argument, args) || len(args) == 0 && r.argument.MatchString(c.RawArguments)
}

// anyValue matches values as they are decoded, so that no JSON escape hides one.
func anyValue(re *regexp.Regexp, v any) bool {
	switch v := v.(type) {
	case nil:
		return false
	case []any:
		return slices.ContainsFunc(v, func(item any) bool { return anyValue(re, item) })
	case map[string]any:
		for _, item := range v {
			if anyValue(re, item) {
				return true
			}
		}
		return false
	}
	return re.MatchString(fmt.Sprint(v))
}

// redact replaces each match. The model reads text parts as one text, so a match
// may span them; then they become one part.
func (r *rule) redact(content trace.Content) trace.Content {
	whole := r.text.ReplaceAllLiteralString(content.Text(), r.value)
	parts := slices.Clone(content)
	for i, p := range parts {
		if p.IsText() {
			parts[i].Text = r.text.ReplaceAllLiteralString(p.Text, r.value)
		}
	}
	if parts.Text() == whole {
		return parts
	}
	return append(trace.Text(whole), slices.DeleteFunc(parts, trace.Part.IsText)...)
}
