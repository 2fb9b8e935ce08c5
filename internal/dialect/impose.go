package dialect

import (
	"encoding/json"
	"maps"
	"slices"
	"strings"

	"github.com/interpose/interpose/internal/rawjson"
)

// Imposed is what a rollout sets on every request, whatever the harness asks for.
type Imposed struct {
	// Model replaces the request's, unless it is empty.
	Model string
	// Sampling holds settings by their chat names. A nil value removes one.
	Sampling map[string]any
	// Native keeps the request in the harness's dialect.
	Native bool
	// Tools, in chat form, replaces the request's unless it is nil.
	Tools json.RawMessage
	// Served is offered after those.
	Served []Function
}

// reserved lists the members that are not settings in some dialect.
var reserved = []string{"model", "messages", "input", "system", "instructions", "contents", "systemInstruction", "tools", "stream", "stream_options"}

// spellings lists the names under which servers take one setting.
var spellings = [][]string{
	{"max_tokens", "max_completion_tokens", "max_output_tokens", "max_new_tokens", "n_predict", "num_predict"},
	{"stop", "stop_sequences"},
	{"seed", "sampling_seed"},
	{"repetition_penalty", "repeat_penalty"},
	{"reasoning_effort", "effort"},
	{
		"response_format", "output_format", "structured_outputs", "json_schema", "grammar", "regex", "ebnf",
		"guided_json", "guided_regex", "guided_choice", "guided_grammar",
	},
}

// otherSamplers lists the settings that switch a server's usual samplers off.
var otherSamplers = []string{"samplers", "mirostat", "use_beam_search"}

// overriders gives, for a setting, those that would take its effect away.
var overriders = map[string][]string{
	"temperature": append([]string{"dynatemp_range"}, otherSamplers...),
	"top_p":       otherSamplers, "top_k": otherSamplers, "min_p": otherSamplers,
	"reasoning_effort": {"enable_thinking", "chat_template_kwargs.thinking", "thinking_token_budget"},
}

// fallbacks lists the settings that name other models, with settings of their own.
var fallbacks = []string{"fallbacks", "models", "context_window_fallbacks", "context_window_fallback_dict", "content_policy_fallbacks"}

// otherWeights lists the settings by which an engine or a gateway would answer
// from another model than the one that is named.
var otherWeights = []string{
	"lora", "lora_path", "preset", "model_list", "deployment_id", "custom_llm_provider", "api_base", "base_url", "user_config",
}

// carriers lists the settings whose members some server reads as settings too.
var carriers = []string{"extra_body", "sampling_params", "options", "chat_template_kwargs", "reasoning"}

// rivals returns the names by which a harness could set what is imposed.
func (im Imposed) rivals() []string {
	if im.Model == "" && len(im.Sampling) == 0 {
		return nil
	}
	names := slices.Clip(fallbacks)
	if im.Model != "" {
		names = append(names, otherWeights...)
	}
	for name := range im.Sampling {
		names = append(append(names, name), overriders[name]...)
		for _, same := range spellings {
			if slices.Contains(same, name) {
				names = append(names, same...)
			}
		}
	}
	return names
}

// oneOf ignores case, as a server written in Go does.
func oneOf(names []string, name string) bool {
	return slices.ContainsFunc(names, func(n string) bool { return strings.EqualFold(n, name) })
}

// removeRivals takes the harness's own say in what is imposed out of the settings.
func (o *Outbound) removeRivals(im Imposed) {
	rivals := im.rivals()
	if rivals == nil {
		return
	}
	for _, name := range slices.Sorted(maps.Keys(o.Settings)) {
		_, replaced := im.Sampling[name]
		switch v := value(o.Settings[name]); {
		case replaced && name == "tool_choice": // Messages keeps a second setting in it
		case replaced:
			delete(o.Settings, name)
		case oneOf(rivals, name):
			delete(o.Settings, name)
			o.drop(name)
		case oneOf(carriers, name) && v.IsObject():
			set(o.Settings, name, slices.DeleteFunc(v.Object(), func(m rawjson.Member) bool {
				rival := oneOf(rivals, m.Key) || oneOf(rivals, name+"."+m.Key)
				if rival {
					o.drop(name + "." + m.Key)
				}
				return rival
			}).Value())
		}
	}
}

// updatable says where an element of a native history can change a setting for
// all later turns: in a Messages system message, or a configuration_update item.
var updatable = []struct{ setting, member, key string }{
	{"reasoning_effort", "output_config", "effort"}, {"response_format", "output_config", "format"},
	{"reasoning_effort", "reasoning", "effort"}, {"response_format", "text", "format"},
}

// removeUpdates takes what is imposed out of such elements. One that held nothing else goes too.
func (o *Outbound) removeUpdates(im Imposed) {
	says := func(m rawjson.Member) bool { return !m.Value.IsEmpty() }
	for _, u := range updatable {
		if _, imposed := im.Sampling[u.setting]; !imposed {
			continue
		}
		kept := o.Messages[:0]
		for _, text := range o.Messages {
			if element := rawjson.ReadOnly(text); element.Get(u.member).Get(u.key) != nil {
				o.drop(o.Dialect.layout().history + "[]." + u.member + "." + u.key)
				element = element.With(u.member, within(element.Get(u.member), u.key, nil))
				if text = string(element); !slices.ContainsFunc(element.Object().Without("type", "id", "role"), says) {
					continue
				}
			}
			kept = append(kept, text)
		}
		o.Messages = kept
	}
}

func (o *Outbound) imposeSampling(im Imposed) error {
	var settings object
	for _, name := range slices.Sorted(maps.Keys(im.Sampling)) {
		v, err := json.Marshal(im.Sampling[name])
		switch {
		case err != nil:
			return invalid("sampling."+name, err.Error())
		case slices.Contains(reserved, name):
			return invalid("sampling."+name, "is not a sampling setting")
		case value(v).IsNull():
			v = nil
		}
		settings = append(settings, rawjson.Member{Key: name, Value: v})
	}
	var d decoder
	if d.checkSettings(o.Dialect, settings, ""); d.err != nil {
		return d.errorAt("sampling.")
	}
	o.removeRivals(im)
	o.Dialect.impose(o, settings)
	return nil
}

func (o *Outbound) imposeTools(tools json.RawMessage) error {
	if tools == nil {
		return nil
	}
	list, err := rawjson.Parse(tools)
	if err != nil {
		return invalid("tools", err.Error())
	}
	if o.Tools, o.tools = nil, nil; list.IsEmpty() {
		return nil
	}
	if o.Tools = tools; o.native {
		declarations := list.List()
		for i, one := range declarations {
			declarations[i] = o.Dialect.nativeTool(one.Get("function"))
		}
		o.tools = rawjson.Array(declarations...)
	}
	return nil
}

func set(settings map[string]json.RawMessage, name string, v value) {
	if v == nil {
		delete(settings, name)
	} else {
		settings[name] = json.RawMessage(v)
	}
}

// within returns the object with a member set, or removed if v is nil. It returns
// nil if that leaves nothing.
func within(object value, member string, v value) value {
	if object = object.With(member, v); object.IsEmpty() {
		return nil
	}
	return object
}

// setWithin sets a member of a setting that is an object. A nil v removes it.
func setWithin(settings map[string]json.RawMessage, name, member string, v value) {
	set(settings, name, within(value(settings[name]), member, v))
}

func (chat) impose(o *Outbound, settings object) {
	for _, m := range settings {
		set(o.Settings, m.Key, m.Value)
	}
}

func (messages) impose(o *Outbound, settings object) {
	// One member holds both the choice of tool and whether calls may be parallel.
	serial := value(o.Settings["tool_choice"]).Get("disable_parallel_tool_use")
	for _, m := range settings {
		switch name, v := m.Key, m.Value; name {
		case "max_tokens", "max_completion_tokens":
			set(o.Settings, "max_tokens", v)
			o.FitThinking()
		case "stop":
			if v.IsString() {
				v = rawjson.Array(v)
			}
			set(o.Settings, "stop_sequences", v)
		case "reasoning_effort":
			setWithin(o.Settings, "output_config", "effort", v)
		case "response_format":
			if schema := v.Get("json_schema").Get("schema"); schema != nil {
				v = build("type", "json_schema", "schema", schema)
			} else if typeOf(v) == "text" {
				v = nil
			}
			setWithin(o.Settings, "output_config", "format", v)
		case "parallel_tool_calls":
			if serial = nil; v.IsFalse() {
				serial = value("true")
			}
			setWithin(o.Settings, "tool_choice", "disable_parallel_tool_use", nil)
		case "tool_choice":
			switch {
			case v.Text() == "required":
				v = build("type", "any")
			case v.IsString():
				v = build("type", v)
			case v.Get("function") != nil:
				v = build("type", "tool", "name", v.Get("function").Get("name"))
			}
			set(o.Settings, name, v)
		default:
			set(o.Settings, name, v)
		}
	}
	if choice := value(o.Settings["tool_choice"]); serial.IsTrue() && typeOf(choice) != "none" {
		set(o.Settings, "tool_choice", underlay(choice.Object(), object{}.With("type", "auto")).With("disable_parallel_tool_use", true).Value())
	}
}

// leastThinking is the smallest budget that the Messages API allows.
const leastThinking = 1024

// FitThinking keeps a Messages request valid once max_tokens has been lowered:
// the budget for thinking must be less.
func (o *Outbound) FitThinking() {
	thinking, limit := value(o.Settings["thinking"]), value(o.Settings["max_tokens"]).Int()
	switch {
	case o.Dialect != Messages || limit == 0 || thinking.Get("budget_tokens").Int() < limit:
	case limit > leastThinking:
		set(o.Settings, "thinking", thinking.With("budget_tokens", limit-1))
	default:
		delete(o.Settings, "thinking")
		o.drop("thinking")
	}
}

func (responses) impose(o *Outbound, settings object) {
	for _, m := range settings {
		switch name, v := m.Key, m.Value; {
		case name == "max_tokens", name == "max_completion_tokens":
			set(o.Settings, "max_output_tokens", v)
		case name == "reasoning_effort":
			setWithin(o.Settings, "reasoning", "effort", v)
		case name == "verbosity":
			setWithin(o.Settings, "text", name, v)
		case name == "response_format":
			if schema := v.Get("json_schema"); schema != nil {
				v = schema.With("type", "json_schema")
			}
			setWithin(o.Settings, "text", "format", v)
		case name == "tool_choice" && v.Get("function") != nil:
			set(o.Settings, name, build("type", "function", "name", v.Get("function").Get("name")))
		default:
			set(o.Settings, name, v)
		}
	}
}
