package tasks

import (
	"fmt"
	"regexp"

	"github.com/interpose/interpose/internal/rawjson"
)

const (
	noTools    = "these tools are not offered to the model, so a task that needs them cannot be solved"
	noSampling = "it is not sent to the model; --sampling sets it for the whole run"
	notSent    = "it is not sent to the model"
)

// unusedField is one by which a row asks its own trainer for something, and what follows here.
type unusedField struct{ name, outcome string }

var unusedInRow = []unusedField{
	{"tools", noTools},
	{"extra_info.tools_kwargs", noTools},
	{"extra_info.interaction_kwargs", "no simulated user answers the model"},
	{"videos", notSent},
	{"audios", notSent},
}

var unusedInRequest = []unusedField{
	{"tools", noTools},
	{"temperature", noSampling}, {"top_p", noSampling}, {"stop", noSampling}, {"seed", noSampling},
	{"max_tokens", noSampling}, {"max_completion_tokens", noSampling}, {"max_output_tokens", noSampling},
	{"reasoning", noSampling}, {"reasoning_effort", noSampling}, {"response_format", noSampling}, {"text", noSampling},
	{"metadata", notSent},
}

// printedMessages matches a list of messages that was saved as text, by Python or as JSON.
var printedMessages = regexp.MustCompile(`^"\[\{(\\"|')(role|content)(\\"|'):`)

// lacks names what a task asks for, or seems to, and will not get. These are
// warnings and no refusals, because a field of any name may be the user's own.
func lacks(task rawjson.Object, from request) []string {
	var found []string
	say := func(field, outcome string) { found = append(found, fmt.Sprintf("field %q: %s", field, outcome)) }
	for _, field := range unusedInRow {
		if !lookUp(task, field.name).IsEmpty() {
			say(field.name, field.outcome)
		}
	}
	for _, field := range unusedInRequest {
		if !from.object.Get(field.name).IsEmpty() {
			say(from.field+"."+field.name, field.outcome)
		}
	}

	prompt := task.Get("prompt")
	if hasSystemMessage(prompt) && !from.object.Get("instructions").IsEmpty() {
		say(from.field+".instructions", notSent+", because the prompt has a system message")
	}
	marked := marksPictures(prompt) || marksPictures(task.Get("user_turns"))
	column := len(picturesOf(task).list) > 0
	if column && !marked {
		found = append(found, "its images are not sent, because the prompt marks no place for them: add "+pictureMark+" with --prompt-template")
	}
	if !column && containsMark(prompt) {
		found = append(found, "the prompt's "+pictureMark+` is sent as text, because there is no picture in a field "images"`)
	}
	if printedMessages.Match(prompt) {
		found = append(found, "the prompt is text that looks like a list of messages, and is sent as that text: save it as a list")
	}
	return found
}
