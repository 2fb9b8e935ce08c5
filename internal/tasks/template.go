package tasks

import (
	"regexp"
	"strings"

	"github.com/interpose/interpose/internal/rawjson"
)

// template is a prompt with places for a row's fields, such as "Solve {problem}".
type template []templatePart

// templatePart is text, and then a field unless that is empty.
type templatePart struct{ text, field string }

// These are compiled when a template is given: classes of all letters would slow every start of the program.
const (
	fieldName = `([\pL_](?:[\pL\pN_. -]*[\pL\pN_])?)`
	// pythonToken matches {field}, a doubled brace, and LaTeX such as \boxed{answer}, which is text.
	pythonToken = `\\[A-Za-z]{2,}\{` + fieldName + `\}|\{\{|\}\}|\{` + fieldName + `\}`
	// jinjaToken matches {{ field }}.
	jinjaToken = `\{\{ *\.?` + fieldName + ` *\}\}`
)

// parseTemplate reads fields as Python's format does or, if that finds none, as
// Jinja does. It returns nil for no text.
func parseTemplate(text string) (template, error) {
	if text == "" {
		return nil, nil
	}
	for _, token := range []string{pythonToken, jinjaToken} {
		if t := splitTemplate(text, regexp.MustCompile(token)); len(t) > 1 {
			return t, nil
		}
	}
	return nil, badOption("prompt_template", "--prompt-template names no field, so all tasks would be the same: write one as {question}")
}

// splitTemplate cuts text at each field, which is the last group of token.
func splitTemplate(text string, token *regexp.Regexp) template {
	var t template
	var plain strings.Builder
	done := 0
	for _, match := range token.FindAllStringSubmatchIndex(text, -1) {
		plain.WriteString(text[done:match[0]])
		done = match[1]
		whole, field := text[match[0]:done], match[len(match)-2:]
		switch {
		case field[0] >= 0:
			t = append(t, templatePart{plain.String(), text[field[0]:field[1]]})
			plain.Reset()
		case whole == "{{" || whole == "}}":
			plain.WriteByte(whole[0])
		default:
			plain.WriteString(whole)
		}
	}
	return append(t, templatePart{text: plain.String() + text[done:]})
}

// fill returns the prompt for a row. A value that is not text is written as JSON.
func (t template) fill(row rawjson.Object) (rawjson.Value, error) {
	var prompt []byte
	for _, part := range t {
		prompt = append(prompt, part.text...)
		if part.field == "" {
			continue
		}
		switch value := lookUp(row, part.field); {
		case value.IsNull():
			return nil, badOption("prompt_template", "field %q of --prompt-template is missing or null; the row has %q. For a brace itself, double it",
				part.field, fieldNames(row))
		case value.IsString():
			prompt = value.AppendText(prompt)
		default:
			prompt = append(prompt, value.Compact()...)
		}
	}
	return rawjson.String(string(prompt)), nil
}
