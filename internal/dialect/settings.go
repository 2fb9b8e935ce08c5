package dialect

import (
	"encoding/json"
	"slices"
	"strings"
)

// otherPrompts lists the settings by which some server takes a prompt, or a part
// of one, from elsewhere than the conversation.
var otherPrompts = []string{
	"prompt", "input_ids", "prompt_token_ids", "session_params", "previous_input_messages", "prompt_id", "litellm_system_prompt",
}

const oneChoice = "only one choice a request is supported; send the request again for another sample"

// checkSettings refuses what would make the trace differ from what the model saw
// and sampled. It ignores case, as a server written in Go does.
func (d *decoder) checkSettings(dialect Dialect, settings object, root string) {
	const sendAll = "is not supported, as the trace must hold all that the model sees; send the whole conversation in %s"
	for _, m := range settings {
		switch name, v, at := strings.ToLower(m.Key), m.Value, root+m.Key; {
		case v.IsEmpty():
		case slices.Contains(otherPrompts, name),
			dialect == Responses && (name == "previous_response_id" || name == "conversation"),
			dialect == Gemini && name == "cachedcontent",
			dialect == Messages && name == "thread" && typeOf(v) != "create",
			dialect == Messages && name == "resumption" && !v.Get("token").IsEmpty():
			d.fail(at, sendAll, dialect.layout().history)
		case name == "mock_response", name == "mock_tool_calls":
			d.fail(at, "is not supported, as a gateway would return it in the model's name; use --model-script")
		case name == "n" && string(v.AppendCanonical(nil)) != "1":
			d.fail(at, oneChoice)
		case dialect == Gemini && m.Key == generationConfig:
			d.checkGenerationConfig(v, at)
		case dialect == Chat && (name == "functions" || name == "function_call"):
			d.fail(at, "is a legacy form that is not supported; use tools and tool_choice")
		case dialect == Responses && name == "background" && v.IsTrue():
			d.fail(at, "is not supported; wait for the reply")
		case name == "extra_body": // a gateway lays it over the request
			for _, inner := range v.Object() {
				d.expect(!oneOf(reserved, inner.Key), inner.Value, at+"."+clip(inner.Key), "a member of the request itself")
			}
			d.checkSettings(dialect, v.Object(), at+".")
		}
	}
}

// CheckSampling returns the error that imposing these settings would give on
// every request to a chat upstream, so that they can be refused before the first.
func CheckSampling(settings map[string]any) error {
	if _, ok := settings["n"]; ok {
		return invalid("sampling.n", "is not a sampling setting; a request has one choice, so run more rollouts")
	}
	o := Outbound{Dialect: Chat, Settings: map[string]json.RawMessage{}}
	return o.imposeSampling(Imposed{Sampling: settings})
}
