package dialect

import (
	"cmp"
	"net/http"
	"slices"
	"strings"

	"github.com/interpose/interpose/internal/rawjson"
	"github.com/interpose/interpose/trace"
)

// responses is OpenAI's Responses API, in its stateless use.
//
// Its provider state is {"output": [...]}: the items of a reply as they came.
type responses struct{ openAI }

func (responses) Name() string { return "responses" }
func (responses) layout() layout {
	return layout{
		path: "/responses", countPath: "/responses/input_tokens", countMember: "input_tokens",
		history: "input", system: "instructions", runs: true, lone: '"',
	}
}

func (responses) Routes() []Route {
	return []Route{{http.MethodPost, "/v1/responses", Turn}, {http.MethodPost, "/v1/responses/input_tokens", Count}}
}

// The types of the items by which a model calls a tool of the harness.
const (
	functionCall = "function_call"
	customCall   = "custom_tool_call"
	searchCall   = "tool_search_call"
)

// outputTypes gives, for each type of call, the type of its result.
var outputTypes = map[string]string{functionCall: "function_call_output", customCall: "custom_tool_call_output", searchCall: "tool_search_output"}

// unrelayableTools may run at the harness, and have results that cannot hold the text
// that an interceptor may answer with.
var unrelayableTools = []string{"local_shell", "shell", "apply_patch", "computer", "computer_use_preview"}

// searchTool is the name that the nameless tool_search goes by.
const searchTool = "tool_search"

// canonicalName returns the name of a tool in the flat list of Chat Completions.
func canonicalName(namespace, name string) string {
	if namespace == "" || namespace == "functions" {
		return name
	}
	return strings.TrimRight(namespace, "_") + "__" + name
}

func (responses) readSystem(d *decoder, v value) []trace.Message {
	d.expect(v.IsNull() || v.IsString(), v, "", "a string")
	return systemMessage(trace.Text(v.Text()))
}

func (responses) readElement(d *decoder, v value) []trace.Message {
	if v.IsString() {
		return []trace.Message{{Role: trace.User, Content: trace.Text(v.Text())}}
	}
	o := d.object(v, "")
	m := trace.Message{Role: trace.User}
	d.updates = o.Get("type").Text() == "configuration_update"
	switch kind := cmp.Or(d.optionalText(o, "", "type"), "message"); {
	case kind == "message" && o.Get("role").Text() != "assistant":
		switch role := d.text(o, "", "role"); role {
		case "user":
		case "system", "developer":
			m.Role = trace.System
		default:
			d.fail(".role", "must be system, developer, user or assistant, not %q", clip(role))
		}
		content := o.Get("content")
		d.expect(!content.IsNull(), content, ".content", "a string or an array of parts")
		d.dropRest("input[].", o, "type", "id", "status", "role", "content")
		m.Content = readContent(d, content, ".content", readItemPart)
	case kind == "agent_message":
		d.dropRest("agent_message.", o, "type", "id", "content")
		m.Content = readContent(d, o.Get("content"), ".content", readItemPart)
	case kind == outputTypes[functionCall], kind == outputTypes[customCall]:
		d.dropRest("input[].", o, "type", "id", "status", "call_id", "output")
		m.Role, m.ToolCallID = trace.Tool, d.text(o, "", "call_id")
		m.Content = readContent(d, o.Get("output"), ".output", readItemPart)
	case kind == outputTypes[searchCall] && !hosted(o):
		m.Role, m.ToolCallID, m.Content = trace.Tool, d.text(o, "", "call_id"), trace.Text(string(o.Get("tools").Compact()))
		readDeclared(d, o)
	case builtInOf(o, "_call_output") != "":
		m = readBuiltInResult(d, builtInOf(o, "_call_output"), o)
	case kind == "additional_tools":
		readDeclared(d, o)
		return nil
	case kind == "item_reference":
		d.fail(".type", "item_reference is not supported, as nothing is stored; send the item itself")
	case kind == "compaction", !isOutputItem(o):
		d.cannotTranslate("an input item of type", kind)
		m.Content = trace.Content{opaque(o.Without("id"))}
	default:
		m = readOutputItem(d, o, "")
		d.expect(!lacksID(m), nil, ".call_id", "a string")
	}
	return []trace.Message{m}
}

// readDeclared reads the tools that an item declares.
func readDeclared(d *decoder, item object) {
	var own decoder
	if d.tools = readToolset(Responses, &own, item.Get("tools")); own.err != nil {
		d.fail(".tools"+own.err.Param, "%s", own.err.Message)
	}
}

// hosted reports whether the provider has run the call of an item itself.
func hosted(item object) bool {
	kind := item.Get("type").Text()
	return item.Get("execution").Text() == "server" || kind == "clock_call" || kind == "clock_call_output" || kind == "program_output"
}

// isOutputItem reports whether the model wrote an item. Of the types that are not
// known here, those are taken to be its that have an ID and answer nothing.
func isOutputItem(item object) bool {
	kind := cmp.Or(item.Get("type").Text(), "message")
	if kind == "message" || kind == "reasoning" || strings.HasSuffix(kind, "_call") || hosted(item) {
		return true
	}
	return item.Get("id") != nil && !strings.HasSuffix(kind, "_output") && !strings.HasSuffix(kind, "_response") && kind != "compaction_trigger"
}

func isCallItem(item value) bool { return outputTypes[typeOf(item)] != "" && !hosted(item.Object()) }

// readOutputItem reads one piece of an assistant turn, of a request or of a reply.
func readOutputItem(d *decoder, o object, at string) trace.Message {
	m := trace.Message{Role: trace.Assistant}
	c := trace.ToolCall{ID: d.optionalText(o, at, "call_id")}
	name := func() string { return canonicalName(d.optionalText(o, at, "namespace"), d.text(o, at, "name")) }
	switch kind := cmp.Or(d.optionalText(o, at, "type"), "message"); {
	case kind == "message":
		d.dropRest("input[].", o, "type", "id", "status", "role", "content")
		m.Content = readContent(d, o.Get("content"), at+".content", readItemPart)
		return m
	case kind == "reasoning":
		if !o.Get("encrypted_content").IsEmpty() {
			d.drop("reasoning.encrypted_content")
		}
		m.Reasoning = cmp.Or(joinTexts(o.Get("content")), joinTexts(o.Get("summary")))
		return m
	case kind == functionCall:
		c.Name, c.Arguments = name(), d.text(o, at, "arguments")
	case kind == customCall:
		c.Name, c.Arguments = name(), string(build("input", d.text(o, at, "input")))
	case kind == searchCall && !hosted(o):
		c.Name, c.Arguments = searchTool, string(o.Get("arguments").Compact())
	case builtInOf(o, "_call") != "":
		d.unrelayable = "an item of type " + kind
		c.Name = builtInOf(o, "_call")
		c.Arguments = builtIns[c.Name].arguments(o)
	case c.ID != "" && strings.HasSuffix(kind, "_call") && !hosted(o):
		d.fail(at+".type", "%q is not supported, as it could not be intercepted; use a function tool", clip(kind))
	case strings.HasSuffix(kind, "_call") || hosted(o): // the work of a tool that ran at the provider
		d.drop("input." + kind)
		return m
	default:
		d.cannotTranslate("an input item of type", kind)
		d.strangeTurn = true
		return m
	}
	m.ToolCalls = []trace.ToolCall{c}
	return m
}

func joinTexts(parts value) string {
	var texts []string
	for _, part := range parts.Elements() {
		texts = append(texts, part.Get("text").Text())
	}
	return strings.Join(texts, "\n")
}

func readItemPart(d *decoder, part object, at string) trace.Part {
	kind := d.text(part, at, "type")
	switch kind {
	case "input_text", "output_text", "text":
		d.dropRest("input[].content[].", part, "type", "text")
		return trace.Part{Text: d.text(part, at, "text")}
	case "refusal", "encrypted_content":
		// Between agents, Codex passes on what a chat model wrote in clear as "encrypted".
		return trace.Part{Text: d.text(part, at, kind)}
	case "input_image":
		if url := d.optionalText(part, at, "image_url"); url != "" {
			return trace.Part{ImageURL: url, Detail: d.optionalText(part, at, "detail")}
		}
		kind = "input_image with a file_id"
	}
	d.cannotTranslate("a content part of type", kind)
	return opaque(part)
}

func (responses) readTools(d *decoder, t *toolset, list value) { readNamespace(d, t, list, "", "") }

func readNamespace(d *decoder, t *toolset, list value, root, namespace string) {
	for i, v := range d.list(list, root) {
		at := index(root, i)
		o := d.object(v, at)
		one := tool{namespace: namespace}
		description, parameters := o.Get("description"), o.Get("parameters")
		kind := d.text(o, at, "type")
		if slices.Contains(unrelayableTools, kind) {
			d.unrelayable = "a tool of type " + kind
		}
		switch {
		case builtInOf(o, "") != "" && namespace == "":
			one.kind, one.name = kind+"_call", kind
			description, parameters = rawjson.String(builtIns[kind].description), builtIns[kind].parameters
		case kind == "function":
			one.kind, one.name = functionCall, d.text(o, at, "name")
		case kind == "custom":
			one.kind, one.name, parameters = customCall, d.text(o, at, "name"), customParameters(d, o.Get("format"))
		case kind == searchTool && o.Get("execution").Text() == "client":
			one.kind, one.name = searchCall, searchTool
		case kind == "namespace" && namespace == "":
			d.dropRest("tools.namespace.", o, "type", "name", "tools")
			readNamespace(d, t, o.Get("tools"), at+".tools", d.text(o, at, "name"))
			continue
		default:
			d.dropTool(kind)
			continue
		}
		d.dropRest("tools[].", o, "type", "name", "description", "parameters", "strict", "format", "execution")
		one.canonical = canonicalName(namespace, one.name)
		one.chat = function(one.canonical, description, parameters, o.Get("strict"))
		t.add(d, at, one)
	}
}

// customParameters returns the schema of a function of one string. A grammar is
// often all that tells the model what to write, so it goes in the description.
func customParameters(d *decoder, format value) value {
	description := "The tool's input, as plain text."
	if grammar := format.Get("definition").Text(); grammar != "" {
		d.drop("tools[].format") // shown, and not enforced
		description += " It must follow this " + cmp.Or(format.Get("syntax").Text(), "lark") + " grammar:\n" + grammar
	}
	return build("type", "object", "properties", build("input", build("type", "string", "description", description)),
		"required", value(`["input"]`), "additionalProperties", false)
}

func (responses) nativeTool(f value) value {
	// Strict is the default here, and is not in Chat Completions.
	return build("type", "function", "name", f.Get("name"), "description", f.Get("description"),
		"parameters", schemaOf(f.Get("parameters")), "strict", f.Get("strict").IsTrue())
}

func (responses) chatSettings(r *Request, o *Outbound) {
	for _, m := range r.settings {
		switch v := m.Value; {
		case v.IsEmpty(), m.Key == "store" && v.IsFalse():
		case m.Key == "temperature", m.Key == "top_p", m.Key == "parallel_tool_calls", m.Key == "tool_choice" && v.IsString():
			set(o.Settings, m.Key, v)
		case m.Key == "max_output_tokens":
			set(o.Settings, "max_tokens", v)
		case m.Key == "tool_choice" && (typeOf(v) == "function" || typeOf(v) == "custom"):
			set(o.Settings, m.Key, chooseFunction(canonicalName(v.Get("namespace").Text(), v.Get("name").Text())))
		case m.Key == "tool_choice" && builtInOf(v.Object(), "") != "":
			set(o.Settings, m.Key, chooseFunction(typeOf(v)))
		case m.Key == "reasoning" && v.IsObject():
			set(o.Settings, "reasoning_effort", optional(v.Get("effort").Text()))
			o.dropRest("reasoning.", v.Object(), "effort")
		case m.Key == "text" && v.IsObject():
			switch format := v.Get("format"); typeOf(format) {
			case "", "text":
			case "json_schema":
				set(o.Settings, "response_format", build("type", "json_schema", "json_schema", format.Object().Without("type")))
			default:
				set(o.Settings, "response_format", format)
			}
			o.dropRest("text.", v.Object(), "format")
		default:
			o.drop(m.Key)
		}
	}
}
