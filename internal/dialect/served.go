package dialect

import (
	"encoding/json"
	"errors"
	"regexp"
	"slices"

	"github.com/interpose/interpose/internal/rawjson"
)

// Function declares a tool that is offered beside a request's own.
type Function struct {
	name string
	chat value
}

// functionName is what all the APIs allow.
var functionName = regexp.MustCompile(`^[A-Za-z_][A-Za-z0-9_-]{0,63}$`)

// NewFunction returns the declaration of a tool. parameters is a JSON Schema, or nil.
func NewFunction(name, description string, parameters json.RawMessage) (Function, error) {
	if !functionName.MatchString(name) {
		return Function{}, errors.New("a name must be 1 to 64 letters, digits, dashes or underscores, and start with a letter or an underscore")
	}
	var schema value
	if parameters != nil {
		parsed, err := rawjson.Parse(parameters)
		if err != nil {
			return Function{}, err
		}
		schema = parsed.Compact()
	}
	return Function{name, function(name, rawjson.AppendString(nil, description), schema, nil)}, nil
}

// HasTool reports whether the request declares a tool of this name.
func (r *Request) HasTool(name string) bool {
	_, found := r.tools.lookup(name)
	return found
}

// WithFunctions returns a list of tools in chat form, which may be nil, with more at its end.
func WithFunctions(tools json.RawMessage, more []Function) json.RawMessage {
	declarations := make([]value, len(more))
	for i, f := range more {
		declarations[i] = f.chat
	}
	return json.RawMessage(extended(value(tools), declarations))
}

// extended returns a JSON array, which may be nil, with more elements. It does not read those that it has.
func extended(list value, more []value) value {
	if len(more) == 0 {
		return list
	}
	tail := rawjson.Array(more...)
	if list.IsEmpty() {
		return tail
	}
	return slices.Concat(list[:len(list)-1], value(","), tail[1:])
}

// offerServed adds the served tools. A recorded list has them already, but for those that are new.
func (o *Outbound) offerServed(im Imposed) {
	more := im.Served
	if im.Tools != nil {
		more = slices.DeleteFunc(slices.Clone(more), func(f Function) bool {
			return slices.ContainsFunc(value(im.Tools).List(), func(t value) bool { return t.Get("function").Get("name").Text() == f.name })
		})
	}
	o.Tools = WithFunctions(o.Tools, more)
	if !o.native {
		return
	}
	declarations := make([]value, len(more))
	for i, f := range more {
		declarations[i] = o.Dialect.nativeTool(f.chat.Get("function"))
	}
	o.tools = extended(o.tools, declarations)
}
