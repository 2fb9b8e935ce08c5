package hooks

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"reflect"
	"slices"
	"strings"
	"time"
	"unicode"

	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/internal/adapter/envelope"
	"github.com/interpose/interpose/internal/adapter/oneshot"
	"github.com/interpose/interpose/toolhook"
	"github.com/interpose/interpose/trace"
)

// samTimeout is AgentSam's own default.
const samTimeout = 10 * time.Second

// samPoints has, for each hook, where it fires and the answer fields that are its own.
var samPoints = map[string]struct {
	point
	fields []string
}{
	"session_start":           {onSessionStart, []string{"modified_config"}},
	"user_prompt_submitted":   {onPrompt, []string{"modified_prompt"}},
	"user_prompt_transformed": {onPrompt, []string{"modified_transformed_prompt"}},
	"pre_model_use":           {beforeModel, []string{"permission_decision", "modified_request"}},
	"post_model_use":          {afterModel, []string{"modified_result"}},
	"pre_tool_use":            {beforeTool, []string{"permission_decision", "modified_args"}},
	"post_tool_use":           {afterTool(false), []string{"modified_result"}},
	"post_tool_use_failure":   {afterTool(true), nil},
	"error_occurred":          {onFailure, []string{"error_handling"}},
	"agent_stop":              {onStop(trace.Main), []string{"decision"}},
	"subagent_start":          {onSubagentStart, nil},
	"subagent_stop":           {onStop(trace.Subagent), nil},
	"session_end":             {onSessionEnd, []string{"cleanup_actions"}},
}

// samCommon lists the answer fields that any hook may give.
var samCommon = []string{
	"permission_decision_reason", "reason", "additional_context", "suppress_output",
	"retry_count", "user_notification", "session_summary", "metadata",
}

// AgentSam returns an interceptor, named after its hook, for each of these hooks
// of agentsam.hook.v1. A command answers with the last line that it prints.
func AgentSam(names []string, call oneshot.Func, isCommand bool) ([]interception.Interceptor, error) {
	dir, _ := os.Getwd() // it only stands in for a workspace
	var all []interception.Interceptor
	for _, given := range names {
		name := samName(given)
		p, ok := samPoints[name]
		if !ok {
			return nil, fmt.Errorf("unknown hook %q; the hooks are %s", given, strings.Join(slices.Sorted(maps.Keys(samPoints)), ", "))
		}
		in := p.point(func(ctx context.Context, m moment) (verdict, error) {
			if m.source == "compact" {
				return verdict{}, nil // AgentSam starts a session once
			}
			invocation := object{"session_id": m.rollout.ID, "source": "interpose"}
			if m.agent != "" {
				invocation["agent_id"] = m.agent
			}
			input := samInput(name, m)
			line, err := envelope.Line(object{
				"schema": "agentsam.hook.v1", "hook": name, "timestamp": time.Now().UnixMilli(),
				"cwd": cmp.Or(m.rollout.Workspace, dir), "invocation": invocation, "input": input,
			})
			if err != nil {
				return verdict{}, err
			}
			out, err := call(ctx, line)
			if err != nil {
				return verdict{}, err
			}
			if out = bytes.TrimSpace(out); isCommand {
				out = out[bytes.LastIndexByte(out, '\n')+1:]
			}
			return samVerdict(name, m, input, out)
		})
		in.Name, in.Timeout = name, samTimeout
		all = append(all, in)
	}
	return all, nil
}

// samName returns the usual name of a hook that AgentSam also knows as onPreToolUse or preToolUse.
func samName(given string) string {
	name := strings.TrimPrefix(snakeCase(strings.ReplaceAll(strings.TrimSpace(given), "-", "_")), "_")
	return strings.TrimPrefix(name, "on_")
}

func snakeCase(name string) string {
	var snake strings.Builder
	for _, r := range name {
		if unicode.IsUpper(r) {
			snake.WriteByte('_')
		}
		snake.WriteRune(unicode.ToLower(r))
	}
	return snake.String()
}

func samInput(name string, m moment) object {
	in := object{}
	if m.call != nil {
		in["tool_name"], in["tool_args"] = m.call.Name, m.call.Arguments()
	}
	switch name {
	case "session_start":
		in["source"], in["config"] = m.source, object{}
	case "user_prompt_submitted":
		in["prompt"] = m.prompt
	case "user_prompt_transformed":
		in["prompt"], in["transformed_prompt"] = m.prompt, m.prompt
	case "pre_model_use":
		in["model"], in["request"] = m.rollout.Model, object{"messages": m.request.Messages(), "tools": m.request.Tools}
	case "post_model_use":
		calls := []object{}
		for _, c := range m.response.ToolCalls {
			calls = append(calls, object{"call_id": c.ID, "name": c.Name, "arguments": c.Arguments()})
		}
		in["model"], in["model_result"] = m.rollout.Model, object{"output_text": m.response.Text, "tool_calls": calls}
	case "post_tool_use":
		in["tool_result"] = m.result.Content
	case "post_tool_use_failure":
		in["error"] = object{"name": "Error", "message": m.result.Text()}
	case "error_occurred":
		in["error"], in["error_context"] = m.failure.Message, m.failure.Cause
	case "agent_stop", "subagent_stop":
		in["stop_hook_active"], in["output_text"] = m.continued, m.response.Text
	case "session_end":
		in["reason"] = m.end.Status
	}
	return in
}

type samAnswer struct {
	Permission       string          `json:"permission_decision"`
	PermissionReason string          `json:"permission_decision_reason"`
	Decision         string          `json:"decision"`
	Reason           string          `json:"reason"`
	Context          string          `json:"additional_context"`
	Suppress         bool            `json:"suppress_output"`
	Args             object          `json:"modified_args"`
	Request          object          `json:"modified_request"`
	Result           json.RawMessage `json:"modified_result"`
	Prompt           *string         `json:"modified_prompt"`
	Transformed      *string         `json:"modified_transformed_prompt"`
}

// readSamAnswer takes field names in snake or camel case, as AgentSam does.
func readSamAnswer(name string, out []byte) (a samAnswer, _ error) {
	if len(out) == 0 || string(out) == "null" {
		return a, nil
	}
	var given map[string]json.RawMessage
	if err := envelope.Decode(out, &given); err != nil {
		return a, err
	}
	fields := map[string]json.RawMessage{}
	for key, value := range given {
		key = snakeCase(key)
		if string(value) == "null" && key != "modified_result" {
			continue
		}
		if fields[key] != nil || !slices.Contains(samCommon, key) && !slices.Contains(samPoints[name].fields, key) {
			return a, fmt.Errorf("a %s hook cannot answer with %.40q", name, key)
		}
		fields[key] = value
	}
	out, _ = json.Marshal(fields) // it was just parsed
	dec := json.NewDecoder(bytes.NewReader(out))
	dec.UseNumber()
	if err := dec.Decode(&a); err != nil {
		return a, fmt.Errorf("bad answer %.120q: %w", out, err)
	}
	a.Permission, a.Decision = strings.ToLower(a.Permission), strings.ToLower(a.Decision)
	if !slices.Contains([]string{"", "allow", "deny", "ask"}, a.Permission) || !slices.Contains([]string{"", "allow", "block"}, a.Decision) {
		return a, fmt.Errorf("unknown decision %.40q", a.Permission+a.Decision)
	}
	return a, nil
}

func samVerdict(name string, m moment, input object, out []byte) (verdict, error) {
	a, err := readSamAnswer(name, out)
	if err != nil {
		return verdict{}, err
	}
	v := verdict{
		block:  a.Permission == "deny" || a.Permission == "ask" || a.Decision == "block",
		reason: cmp.Or(a.PermissionReason, a.Reason), context: a.Context,
	}
	if name == "pre_tool_use" && a.Permission == "ask" {
		v.block, v.ask = false, true
	}
	switch prompt := cmp.Or(a.Prompt, a.Transformed); {
	case v.block:
	case prompt != nil && *prompt != *m.prompt:
		v.change = interception.Replace{Content: trace.Text(*prompt)}
	case a.Args != nil && !sameJSON(a.Args, input["tool_args"]):
		v.change, err = arguments(a.Args)
	case a.Request != nil:
		v.change, err = samSampling(a.Request, input["request"].(object))
	case name == "post_tool_use" && a.Suppress:
		v.change = interception.Replace{Content: trace.Text("")}
	case name == "post_tool_use" && a.Result != nil && !sameJSON(a.Result, input["tool_result"]):
		v.change = interception.Replace{Content: toolhook.Request{Content: a.Result}.Result()}
	case name == "post_model_use" && a.Suppress:
		v.change = interception.AssistantMessage{}
	case name == "post_model_use" && a.Result != nil:
		v.change, err = samReply(a.Result, input["model_result"].(object))
	}
	return v, err
}

// samSampling takes from a modified request what can be changed: its settings.
func samSampling(modified, sent object) (interception.Action, error) {
	for key, was := range sent {
		if now, ok := modified[key]; ok && !sameJSON(now, was) {
			return nil, fmt.Errorf("modified_request changes %s; only settings, such as temperature, can be changed", key)
		}
		delete(modified, key)
	}
	if len(modified) == 0 {
		return nil, nil
	}
	return interception.Sampling(modified), nil
}

// samReply turns a modified reply into a replacement, which can hold no calls.
func samReply(raw json.RawMessage, sent object) (interception.Action, error) {
	var reply struct {
		Text  *string `json:"output_text"`
		Calls []any   `json:"tool_calls"`
	}
	if json.Unmarshal(raw, &reply) != nil || reply.Text == nil {
		return nil, errors.New("modified_result must be an object with output_text")
	}
	switch {
	case *reply.Text == sent["output_text"] && sameJSON(append([]any{}, reply.Calls...), sent["tool_calls"]):
		return nil, nil
	case len(reply.Calls) > 0:
		return nil, errors.New("modified_result changes a reply and keeps tool_calls; a changed reply can hold only text")
	}
	return interception.AssistantMessage{Text: *reply.Text}, nil
}

func sameJSON(a, b any) bool {
	plain := func(v any) (parsed any) {
		data, _ := json.Marshal(v) // both sides have been on the wire
		_ = json.Unmarshal(data, &parsed)
		return parsed
	}
	return reflect.DeepEqual(plain(a), plain(b))
}
