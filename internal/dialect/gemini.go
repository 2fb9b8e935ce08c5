package dialect

import (
	"cmp"
	"net/http"
	"slices"
	"strings"

	"github.com/interpose/interpose/internal/rawjson"
	"github.com/interpose/interpose/trace"
)

// gemini is Google's generateContent API.
//
// Its provider state is {"parts": [...]}: the parts of a reply as they came, with
// their thought signatures.
type gemini struct{}

func (gemini) Name() string { return "gemini" }

func (gemini) Routes() []Route {
	return []Route{
		{http.MethodPost, "/v1beta/models/MODEL:generateContent", Turn},
		{http.MethodPost, "/v1beta/models/MODEL:streamGenerateContent", Turn},
		{http.MethodPost, "/v1beta/models/MODEL:countTokens", Count},
		{http.MethodGet, "/v1beta/models", ListModels},
		{http.MethodGet, "/v1beta/models/MODEL", ShowModel},
	}
}

func (gemini) Key(h http.Header) string         { return h.Get("X-Goog-Api-Key") }
func (gemini) SetKey(h http.Header, key string) { h.Set("X-Goog-Api-Key", key) }
func (gemini) NewCallID() string                { return newID("call_") }

func (gemini) layout() layout {
	return layout{
		path: ":generateContent", countPath: ":countTokens", countMember: "totalTokens",
		history: "contents", system: "systemInstruction", runs: true, lone: '{',
	}
}

// camelCase returns the usual name of a member. Google's APIs take each under two
// names, such as inlineData and inline_data.
func camelCase(name string) string {
	words := strings.Split(name, "_")
	for i, word := range words {
		if i > 0 && word != "" {
			words[i] = strings.ToUpper(word[:1]) + word[1:]
		}
	}
	return strings.Join(words, "")
}

// fields returns the members of an object under their usual names.
func fields(v value) object {
	o := v.Object()
	for i := range o {
		o[i].Key = camelCase(o[i].Key)
	}
	return o
}

// fields is [fields] for a value that must be an object, with no member under both names.
func (d *decoder) fields(v value, at string) object {
	d.expect(v.IsObject(), v, at, "an object")
	o := fields(v)
	named := make(map[string]bool, len(o))
	for _, m := range o {
		if named[m.Key] {
			d.fail(at+"."+clip(m.Key), "is given under two names; send one")
		}
		named[m.Key] = true
	}
	return o
}

// oneOrMany returns the elements of a list, for which one object may stand.
func oneOrMany(v value) []value {
	if v.IsObject() {
		return []value{v}
	}
	return v.List()
}

func (gemini) readSystem(d *decoder, v value) []trace.Message {
	if v.IsNull() || v.IsString() {
		return systemMessage(trace.Text(v.Text()))
	}
	var content trace.Content
	for i, part := range d.parts(d.fields(v, "")) {
		at := index(".parts", i)
		content = append(content, readPart(d, d.fields(part, at), at))
	}
	return systemMessage(content)
}

func (d *decoder) parts(content object) []value {
	parts := content.Get("parts")
	d.expect(parts.IsArray() || parts.IsObject(), parts, ".parts", "an array")
	return oneOrMany(parts)
}

func (gemini) readElement(d *decoder, v value) []trace.Message {
	o := d.fields(v, "")
	d.dropRest("contents[].", o, "role", "parts")
	switch role := d.optionalText(o, "", "role"); role {
	case "model":
		return []trace.Message{readModelParts(d, d.parts(o))}
	case "", "user", "function", "tool":
		return readUserParts(d, d.parts(o))
	default:
		d.fail(".role", "must be user or model, not %q", clip(role))
		return nil
	}
}

func readUserParts(d *decoder, parts []value) []trace.Message {
	var turn []trace.Message
	rest := trace.Message{Role: trace.User}
	for i, v := range parts {
		at := index(".parts", i)
		part := d.fields(v, at)
		switch {
		case !part.Get("functionCall").IsNull():
			d.fail(at+".functionCall", "belongs in a content with the role model")
		case isResultPart(v):
			d.dropRest("parts[].", part, "functionResponse")
			turn = append(turn, readFunctionResponse(d, part.Get("functionResponse"), at+".functionResponse"))
		default:
			rest.Content = append(rest.Content, readPart(d, part, at))
		}
	}
	if rest.Content != nil || turn == nil {
		turn = append(turn, rest)
	}
	return turn
}

func isResultPart(part value) bool { return !fields(part).Get("functionResponse").IsNull() }
func isCallPart(part value) bool   { return !fields(part).Get("functionCall").IsNull() }

// readFunctionResponse reads a result. It keeps the tool's name, by which one that
// has no ID finds its call. [Request.Message] takes the name off.
func readFunctionResponse(d *decoder, v value, at string) trace.Message {
	o := d.fields(v, at)
	d.dropRest("functionResponse.", o, "id", "name", "response", "parts")
	m := trace.Message{Role: trace.Tool, ToolCallID: d.optionalText(o, at, "id"), Name: d.text(o, at, "name")}
	response := o.Get("response")
	d.expect(response.IsNull() || response.IsObject(), response, at+".response", "an object")
	m.IsError = !isBlank(response.Get("error"))
	members := response.Object()
	switch {
	case len(members) == 1 && members[0].Value.IsString() && slices.Contains([]string{"output", "result", "error"}, members[0].Key):
		m.Content = trace.Text(members[0].Value.Text())
	case len(members) > 0:
		m.Content = trace.Text(string(response.Compact()))
	}
	for i, part := range d.list(o.Get("parts"), at+".parts") {
		at := index(at+".parts", i)
		m.Content = append(m.Content, readPart(d, d.fields(part, at), at))
	}
	return m
}

// readPart reads a part of a prompt or of a result.
func readPart(d *decoder, part object, at string) trace.Part {
	if !part.Get("text").IsNull() {
		d.dropRest("parts[].", part, "text")
		return trace.Part{Text: d.text(part, at, "text")}
	}
	kind := partKind(part.Value())
	inline, file := fields(part.Get("inlineData")), fields(part.Get("fileData"))
	switch isImage := strings.HasPrefix(kind, "image/"); {
	case isImage && inline != nil:
		// Google's SDK for Python writes base64 in the alphabet for file names.
		data := strings.NewReplacer("-", "+", "_", "/").Replace(d.text(inline, at+".inlineData", "data"))
		return trace.Part{ImageURL: "data:" + kind + ";base64," + data}
	case isImage && strings.HasPrefix(file.Get("fileUri").Text(), "http"):
		return trace.Part{ImageURL: file.Get("fileUri").Text()}
	}
	d.cannotTranslate("a part of type", kind)
	return opaque(part)
}

// partKind names a part that is not text, of any dialect.
func partKind(part value) string {
	o := fields(part)
	kind := cmp.Or(typeOf(part), fields(o.Get("inlineData")).Get("mimeType").Text(), fields(o.Get("fileData")).Get("mimeType").Text())
	if kind == "" && len(o) > 0 {
		return o[0].Key
	}
	return kind
}

// readModelParts reads an assistant turn, of a request or of a reply.
func readModelParts(d *decoder, parts []value) trace.Message {
	m := trace.Message{Role: trace.Assistant}
	var text, reasoning strings.Builder
	for i, v := range parts {
		at := index(".parts", i)
		part := d.fields(v, at)
		d.dropRest("parts[].", part, "text", "thought", "functionCall") // also the work of a tool that ran at the provider
		if isResultPart(v) {
			d.fail(at+".functionResponse", "belongs in a content with the role user")
		}
		if part.Get("thought").IsTrue() {
			reasoning.WriteString(d.optionalText(part, at, "text"))
		} else {
			text.WriteString(d.optionalText(part, at, "text"))
		}
		if isCallPart(v) {
			m.ToolCalls = append(m.ToolCalls, readFunctionCall(d, part.Get("functionCall"), at+".functionCall"))
		}
	}
	if text.Len() > 0 {
		m.Content = trace.Text(text.String())
	}
	m.Reasoning = reasoning.String()
	return m
}

func readFunctionCall(d *decoder, v value, at string) trace.ToolCall {
	call := d.fields(v, at)
	args := call.Get("args")
	if args.IsNull() {
		args = value("{}")
	}
	d.expect(args.IsObject(), args, at+".args", "an object")
	if !call.Get("partialArgs").IsEmpty() {
		d.fail(at+".partialArgs", "is not supported; leave streamFunctionCallArguments off")
	}
	return trace.ToolCall{ID: d.optionalText(call, at, "id"), Name: d.text(call, at, "name"), Arguments: string(args.Compact())}
}

func (gemini) readTools(d *decoder, t *toolset, list value) {
	for i, v := range list.Elements() {
		group := d.fields(v, index("", i))
		for _, m := range group.Without("functionDeclarations") {
			if !m.Value.IsNull() {
				d.dropTool(m.Key) // only Google can run it
			}
		}
		root := index("", i) + ".functionDeclarations"
		for j, declaration := range d.list(group.Get("functionDeclarations"), root) {
			at := index(root, j)
			o := d.fields(declaration, at)
			d.dropRest("tools[].", o, "name", "description", "parameters", "parametersJsonSchema")
			name := d.text(o, at, "name")
			t.add(d, at, tool{canonical: name, name: name, chat: function(name, o.Get("description"), schemaIn(o, "parameters", "parametersJsonSchema"), nil)})
		}
	}
}

func (gemini) nativeTool(f value) value {
	declaration := build("name", f.Get("name"), "description", f.Get("description"), "parametersJsonSchema", schemaOf(f.Get("parameters")))
	return build("functionDeclarations", []value{declaration})
}

// schemaIn returns the JSON Schema that o gives, in Google's own form or as it is.
func schemaIn(o object, own, standard string) value {
	if !o.Get(standard).IsNull() {
		return o.Get(standard)
	}
	return jsonSchema(o.Get(own))
}

// jsonSchema translates Google's form of a schema, which has types in capitals,
// "nullable", and counts that may be strings.
func jsonSchema(v value) value {
	if !v.IsObject() {
		return v
	}
	o := fields(v).Without("propertyOrdering")
	for i, m := range o {
		switch {
		case m.Key == "type" && m.Value.IsString():
			o[i].Value = rawjson.String(strings.ToLower(m.Value.Text()))
		case m.Key == "items", m.Key == "additionalProperties":
			o[i].Value = jsonSchema(m.Value)
		case m.Key == "anyOf":
			var options []value
			for _, option := range m.Value.Elements() {
				options = append(options, jsonSchema(option))
			}
			o[i].Value = rawjson.Array(options...)
		case m.Key == "properties":
			properties := m.Value.Object()
			for j := range properties {
				properties[j].Value = jsonSchema(properties[j].Value)
			}
			o[i].Value = properties.Value()
		case strings.HasPrefix(m.Key, "min"), strings.HasPrefix(m.Key, "max"):
			if count, err := rawjson.Parse([]byte(m.Value.Text())); err == nil {
				o[i].Value = count
			}
		}
	}
	if o.Get("nullable").IsTrue() && o.Get("type").IsString() {
		o = o.With("type", []value{o.Get("type"), rawjson.String("null")})
	}
	return o.Without("nullable").Value()
}
