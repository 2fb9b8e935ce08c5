package tasks

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/interpose/interpose/internal/rawjson"
)

// shape fills in the row's JSON or its Err, and says what the task will lack. All
// that the Options add goes into the JSON, so a fork or a later check needs none of them.
func (c *chooser) shape(row Row, object rawjson.Object) (Row, []string) {
	prompt, err := c.promptOf(object)
	if err != nil {
		row.Err = err
		return row, nil
	}
	if marksPictures(prompt) || marksPictures(object.Get("user_turns")) {
		object, row.Err = withPictureFiles(object, row.dir)
		row.Object = json.RawMessage(object.Value())
	}
	request := c.requestOf(object)
	task := c.withDefaults(c.withPrompt(object, prompt, request))
	if _, err := idText(json.RawMessage(task.Get("id"))); err != nil && c.IDField != "" {
		task = replace(task, "id", nil) // the row's "id" means something else
	}
	row.JSON = row.Object
	if !slices.EqualFunc(task, object, sameMember) {
		row.JSON = json.RawMessage(task.Value())
	}
	return row, lacks(task, request)
}

func sameMember(a, b rawjson.Member) bool { return a.Key == b.Key && bytes.Equal(a.Value, b.Value) }

// isHarbor reports whether a row is a Harbor task, whose fields are ours and not a data set's.
func isHarbor(row rawjson.Object) bool {
	return row.Get("harbor").IsString() && row.Get("prompt") != nil
}

func (c *chooser) promptOf(row rawjson.Object) (rawjson.Value, error) {
	if c.template != nil {
		return c.template.fill(row)
	}
	if c.PromptField == "" || isHarbor(row) {
		return findPrompt(row, "prompt")
	}
	prompt, err := findPrompt(row, c.PromptField)
	if err != nil {
		return nil, &OptionError{Option: "prompt_field", Err: err}
	}
	return prompt, nil
}

func findPrompt(row rawjson.Object, name string) (rawjson.Value, error) {
	prompt := lookUp(row, name)
	switch {
	case prompt == nil:
		return nil, fmt.Errorf("field %q is missing; if one of %q holds the prompt, name it with --prompt-field", name, fieldNames(row))
	case prompt.IsNull():
		return nil, fmt.Errorf("field %q is null: give the task a prompt, or leave it out", name)
	}
	return prompt, nil
}

// lookUp returns the field of this name, or else the one at this dotted path, or nil.
// A number in a path is a place in a list, from 0.
func lookUp(row rawjson.Object, name string) rawjson.Value {
	if value := row.Get(name); value != nil {
		return value
	}
	steps := strings.Split(name, ".")
	value := row.Get(steps[0])
	for _, step := range steps[1:] {
		list := value.List()
		if n, err := strconv.Atoi(step); err == nil && 0 <= n && n < len(list) {
			value = list[n]
		} else {
			value = value.Get(step)
		}
	}
	return value
}

// fieldNames lists a row's fields for an error, with those of an object in place of its own name.
func fieldNames(row rawjson.Object) []string {
	const most = 40
	var names, nested []string
	for _, field := range row {
		if !field.Value.IsObject() {
			names = append(names, field.Key)
		}
		for key := range field.Value.Members() {
			nested = append(nested, field.Key+"."+string(key))
		}
	}
	slices.Sort(names)
	names = append(names, nested...)
	return names[:min(len(names), most)]
}

// request is the model request that a prompt was taken out of, as in NeMo Gym's rows.
type request struct {
	// field is where it stands in the row. It is empty if there is none.
	field  string
	object rawjson.Object
}

func (o Options) requestOf(row rawjson.Object) request {
	for _, last := range []string{".input", ".messages"} {
		if field, ok := strings.CutSuffix(o.PromptField, last); ok {
			return request{field, lookUp(row, field).Object()}
		}
	}
	return request{}
}

func (o Options) withPrompt(row rawjson.Object, prompt rawjson.Value, from request) rawjson.Object {
	if o.PromptTemplate == "" && row.Get(cmp.Or(o.PromptField, "prompt")) != nil {
		return row.With("prompt", prompt)
	}
	task := replace(row, "prompt", prompt)
	instructions := from.object.Get("instructions")
	switch {
	case hasSystemMessage(prompt): // the row's "system" means something else
		return replace(task, "system", nil)
	case instructions.Text() != "":
		return replace(task, "system", instructions)
	}
	return task
}

// replace sets or, with nil, removes a field. A check may need what it held, so that stays as original_NAME.
func replace(row rawjson.Object, name string, value rawjson.Value) rawjson.Object {
	if old := row.Get(name); !old.IsNull() && !bytes.Equal(old, value) {
		row = row.With("original_"+name, old)
	}
	return row.With(name, value)
}

func (o Options) withDefaults(task rawjson.Object) rawjson.Object {
	if o.System != "" && task.Get("system").IsEmpty() && !hasSystemMessage(task.Get("prompt")) {
		task = task.With("system", o.System)
	}
	if o.Setup != "" && task.Get("setup").IsEmpty() {
		task = task.With("setup", o.Setup)
	}
	if o.Check != "" && task.Get("check").IsEmpty() {
		task = task.With("check", o.Check)
	}
	return task
}
