package dialect

import (
	"slices"
	"strings"

	"github.com/interpose/interpose/internal/rawjson"
)

// generationConfig is the member that holds most of Gemini's settings.
const generationConfig = "generationConfig"

// generationSettings gives the chat names of those that differ only in name.
var generationSettings = map[string]string{
	"temperature": "temperature", "topP": "top_p", "topK": "top_k", "maxOutputTokens": "max_tokens", "stopSequences": "stop",
	"seed": "seed", "presencePenalty": "presence_penalty", "frequencyPenalty": "frequency_penalty",
}

// callingModes gives the mode of functionCallingConfig for a tool_choice.
var callingModes = map[string]string{"auto": "AUTO", "none": "NONE", "required": "ANY"}

func (d *decoder) checkGenerationConfig(v value, at string) {
	count := d.fields(v, at).Get("candidateCount")
	if !count.IsNull() && string(count.AppendCanonical(nil)) != "1" {
		d.fail(at+".candidateCount", oneChoice)
	}
}

func (gemini) chatSettings(r *Request, o *Outbound) {
	for _, m := range r.settings {
		switch {
		case m.Value.IsEmpty():
		case m.Key == generationConfig:
			translateGenerationConfig(fields(m.Value), o)
		case m.Key == "toolConfig":
			translateToolConfig(fields(m.Value), o)
		default:
			o.drop(m.Key)
		}
	}
}

func translateGenerationConfig(config object, o *Outbound) {
	for _, m := range config.Without("candidateCount", "responseSchema", "responseJsonSchema") {
		switch name := generationSettings[m.Key]; {
		case m.Value.IsEmpty(), m.Key == "responseMimeType" && m.Value.Text() == "text/plain":
		case m.Key == "thinkingConfig" && len(fields(m.Value).Without("includeThoughts")) == 0:
		case name != "":
			set(o.Settings, name, m.Value.AppendCanonical(nil)) // a topK of 40.0 is no integer to some servers
		case m.Key == "responseMimeType" && m.Value.Text() == "application/json":
			set(o.Settings, "response_format", build("type", "json_object"))
		default:
			o.drop(generationConfig + "." + m.Key)
		}
	}
	schema := schemaIn(config, "responseSchema", "responseJsonSchema")
	if !schema.IsNull() {
		set(o.Settings, "response_format", build("type", "json_schema", "json_schema", build("name", "output", "schema", schema)))
	}
}

func translateToolConfig(config object, o *Outbound) {
	o.dropRest("toolConfig.", config, "functionCallingConfig")
	calling := fields(config.Get("functionCallingConfig"))
	mode, allowed := strings.ToUpper(calling.Get("mode").Text()), calling.Get("allowedFunctionNames").List()
	if mode == "ANY" && len(allowed) == 1 {
		set(o.Settings, "tool_choice", chooseFunction(allowed[0].Text()))
		return
	}
	for choice, named := range callingModes {
		if named == mode {
			set(o.Settings, "tool_choice", rawjson.String(choice))
			calling = calling.Without("mode")
		}
	}
	o.dropRest("toolConfig.functionCallingConfig.", calling)
}

// outerSettings lists Gemini's settings that stand beside generationConfig.
var outerSettings = []string{generationConfig, "safetySettings", "toolConfig", "serviceTier", "labels", "store"}

func (gemini) impose(o *Outbound, settings object) {
	if len(settings) == 0 {
		return
	}
	config := fields(value(o.Settings[generationConfig]))
	if whole := slices.IndexFunc(settings, func(m rawjson.Member) bool { return m.Key == generationConfig }); whole >= 0 {
		config = fields(settings[whole].Value)
	}
	for _, m := range settings {
		switch name, v := m.Key, m.Value; name {
		case "max_tokens", "max_completion_tokens":
			config = config.With("maxOutputTokens", v)
		case "stop":
			if v.IsString() {
				v = rawjson.Array(v)
			}
			config = config.With("stopSequences", v)
		case "reasoning_effort":
			thinking := fields(config.Get("thinkingConfig")).Without("thinkingBudget").Value()
			config = config.With("thinkingConfig", within(thinking, "thinkingLevel", optional(strings.ToUpper(v.Text()))))
		case "response_format":
			config = config.Without("responseMimeType", "responseSchema", "responseJsonSchema")
			if strings.HasPrefix(typeOf(v), "json") {
				config = config.With("responseMimeType", "application/json", "responseJsonSchema", v.Get("json_schema").Get("schema"))
			}
		case "tool_choice":
			set(o.Settings, "toolConfig", within(fields(value(o.Settings["toolConfig"])).Value(), "functionCallingConfig", callingConfig(v)))
		default:
			if slices.Contains(outerSettings, camelCase(name)) {
				set(o.Settings, camelCase(name), v)
			} else {
				config = config.With(camelCase(name), v)
			}
		}
	}
	set(o.Settings, generationConfig, config.Value())
}

// callingConfig returns the functionCallingConfig for a tool_choice, or nil for none.
func callingConfig(choice value) value {
	if name := choice.Get("function").Get("name"); name != nil {
		return build("mode", "ANY", "allowedFunctionNames", []value{name})
	}
	return within(nil, "mode", optional(callingModes[choice.Text()]))
}
