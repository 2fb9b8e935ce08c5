package upstream

import (
	"net/http"
	"slices"
	"strings"

	"github.com/interpose/interpose/internal/dialect"
	"github.com/interpose/interpose/internal/forms"
)

// unparsable holds the ways in which servers say that they could not parse what the
// model wrote. It is matched against an error's code and text.
var unparsable = lazyPhrases(
	`(malformed|incomplete)[ _](tool|function)[ _]call`,                                       // SGLang, Gemini
	`unexpected_tool_call|too_many_tool_calls|malformed_response`,                             // Gemini
	`HarmonyError|tokens remaining in message header|while expecting start token`,             // vLLM with gpt-oss
	`failed to parse input at pos|model produced output that does not match`,                  // llama.cpp
	`tool_use_failed|output_parse_failed|failed_generation`,                                   // Groq
	`(failed to|could not|cannot|unable to|error) pars(e|ing) (the |a )?(tool|function).call`, // Ollama, llama.cpp
	`(failed to|could not|cannot|unable to|error) pars(e|ing) (the )?(model|generated)`,
	`(tool|function).call (could not be parsed|parsing (failed|error))`,
	`model (generated|produced|wrote) (an? )?(invalid|malformed)`,
)

// mayRefuseForm reports whether f could be a server's answer to the form of a
// conversation. Templates that raise an error come out as any of these.
func (f *fault) mayRefuseForm() bool {
	statuses := []int{http.StatusBadRequest, http.StatusUnprocessableEntity, http.StatusInternalServerError}
	mayRefuse := slices.Contains(statuses, f.status) || f.reported
	return mayRefuse && f.overflow() == nil
}

// startSearch puts the request in the forms that its model is known to want.
func (c *call) startSearch() {
	c.asAsked = forms.Request{Messages: c.out.Messages, Tools: c.out.Tools, Chat: c.out.Dialect == dialect.Chat}
	c.mu.Lock()
	known := c.forms[c.out.Model]
	c.mu.Unlock()
	c.search = forms.NewSearch(c.asAsked, known)
	c.applyForms()
}

// tryNextForm reports whether there is another form to try after f, and puts the request in it.
func (c *call) tryNextForm(f *fault) bool {
	defer c.applyForms()
	return c.search.Next(forms.Refusal{Text: f.text, OfSample: f.ofSample})
}

func (c *call) applyForms() {
	sent := c.asAsked.In(c.search.Forms())
	c.out.Messages, c.result.Changes = sent.Messages, sent.Changes
}

// learnForms keeps the forms in which the request was taken, for all later ones.
func (c *call) learnForms() {
	if !c.search.Begun() {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	known := c.forms[c.out.Model]
	c.forms[c.out.Model] = known.Union(c.search.Forms())
	if added := c.search.Forms() &^ known; added != 0 {
		c.log.Warn().Str("refusal", c.clean(c.tries.refused.text)).Msgf(
			"the model server refused a conversation as it was; from now on those that need it go in the form %s, and the trace records each change",
			strings.Join(added.Names(), ", "))
	}
}

// regrouped reports whether the message that was sent at this index was joined to
// another, or is a piece of one.
func (c *call) regrouped(index int) bool {
	shift := 0
	for _, change := range c.result.Changes {
		from := change.At + shift
		if from <= index && index < from+len(change.Messages) {
			return change.Count != 1 || len(change.Messages) != 1
		}
		shift += len(change.Messages) - change.Count
	}
	return false
}
