package dialect

import (
	"net/http"
	"strings"

	"github.com/interpose/interpose/trace"
)

// messages is Anthropic's Messages API.
//
// Its provider state is {"content": [...]}: the blocks of a reply as they came.
type messages struct{}

func (messages) Name() string { return "messages" }

func (messages) Routes() []Route {
	return append([]Route{{http.MethodPost, "/v1/messages", Turn}, {http.MethodPost, "/v1/messages/count_tokens", Count}}, modelRoutes...)
}

func (messages) Key(h http.Header) string         { return h.Get("X-Api-Key") }
func (messages) SetKey(h http.Header, key string) { h.Set("X-Api-Key", key) }
func (messages) NewCallID() string                { return newID("toolu_") }

func (messages) layout() layout {
	return layout{path: "/messages", countPath: "/messages/count_tokens", countMember: "input_tokens", history: "messages", system: "system"}
}

// billingLine may open a system prompt. The API reads it and the model does not,
// and it may differ on every request.
const billingLine = "x-anthropic-billing-header:"

func (messages) readSystem(d *decoder, v value) []trace.Message {
	content := readContent(d, v, "", readBlock)
	if len(content) > 0 && strings.HasPrefix(content[0].Text, billingLine) {
		d.drop(strings.TrimSuffix(billingLine, ":"))
		if _, content[0].Text, _ = strings.Cut(content[0].Text, "\n"); content[0].Text == "" {
			content = content[1:]
		}
	}
	return systemMessage(content)
}

// systemMessage returns the message for a system prompt, or none if it is empty.
func systemMessage(content trace.Content) []trace.Message {
	if content.IsText() && content.Text() == "" {
		return nil
	}
	return []trace.Message{{Role: trace.System, Content: content}}
}

func (messages) readElement(d *decoder, v value) []trace.Message {
	o := d.object(v, "")
	role, content := d.text(o, "", "role"), o.Get("content")
	d.expect(content.IsString() || content.IsArray(), content, ".content", "a string or an array of blocks")
	d.dropRest("messages[].", o, "role", "content")
	d.updates = o.Get("output_config") != nil
	switch role {
	case "user":
		return readUserTurn(d, content)
	case "assistant":
		m := readBlocks(d, Parts(content))
		d.expect(!lacksID(m), nil, ".content[].id", "a string in each tool_use block")
		return []trace.Message{m}
	case "system":
		if len(byItem(content.List(), isResultBlock)) > 1 {
			d.fail(".content", "a tool_result block belongs in a user message")
		}
		return systemMessage(readContent(d, content, ".content", readBlock))
	}
	d.fail(".role", "must be user, assistant or system, not %q", clip(role))
	return nil
}

func readUserTurn(d *decoder, content value) []trace.Message {
	var turn []trace.Message
	rest := trace.Message{Role: trace.User}
	for i, v := range Parts(content) {
		at := index(".content", i)
		switch block := d.object(v, at); block.Get("type").Text() {
		case "tool_result":
			d.dropRest("block.", block, "type", "tool_use_id", "content", "is_error")
			failed := block.Get("is_error").IsTrue() || block.Get("status").Text() == "failed"
			turn = append(turn, trace.Message{
				Role: trace.Tool, ToolCallID: d.text(block, at, "tool_use_id"), IsError: failed,
				Content: readContent(d, block.Get("content"), at+".content", readBlock),
			})
		case "tool_use":
			d.fail(at+".type", "a tool_use block belongs in an assistant message")
		default:
			rest.Content = append(rest.Content, readBlock(d, block, at))
		}
	}
	if rest.Content != nil || turn == nil {
		turn = append(turn, rest)
	}
	return turn
}

// readBlock reads a block of a prompt or of a tool result.
func readBlock(d *decoder, block object, at string) trace.Part {
	kind := d.text(block, at, "type")
	switch kind {
	case "text":
		d.dropRest("block.", block, "type", "text")
		return trace.Part{Text: d.text(block, at, "text")}
	case "tool_reference":
		// A result of Claude Code's tool search. The tool itself joins the request's list.
		return trace.Part{Text: string(build("type", kind, "tool_name", d.text(block, at, "tool_name")))}
	case "image":
		d.dropRest("block.", block, "type", "source")
		at += ".source"
		switch source := d.object(block.Get("source"), at); source.Get("type").Text() {
		case "base64":
			return trace.Part{ImageURL: "data:" + d.text(source, at, "media_type") + ";base64," + d.text(source, at, "data")}
		case "url":
			return trace.Part{ImageURL: d.text(source, at, "url")}
		}
		kind = "image with a file source"
	}
	d.cannotTranslate("a content block of type", kind)
	return opaque(block)
}

// readBlocks reads an assistant turn, of a request or of a reply.
func readBlocks(d *decoder, blocks []value) trace.Message {
	pieces := make([]trace.Message, len(blocks))
	for i, v := range blocks {
		at, piece := index(".content", i), &pieces[i]
		block := d.object(v, at)
		switch piece.Role = trace.Assistant; d.text(block, at, "type") {
		case "text":
			piece.Content = trace.Content{readBlock(d, block, at)}
		case "thinking":
			d.dropRest("block.", block, "type", "thinking")
			piece.Reasoning = d.text(block, at, "thinking")
		case "tool_use":
			input := block.Get("input")
			d.expect(input.IsObject(), input, at+".input", "an object")
			d.dropRest("block.", block, "type", "id", "name", "input")
			piece.ToolCalls = []trace.ToolCall{{ID: d.optionalText(block, at, "id"), Name: d.text(block, at, "name"), Arguments: string(input.Compact())}}
		case "tool_result":
			d.fail(at+".type", "a tool_result block belongs in a user message")
		default: // redacted thinking, or the work of a tool that ran at the provider
			d.drop("block." + block.Get("type").Text())
		}
	}
	return joinTurn(pieces)
}

func (messages) readTools(d *decoder, t *toolset, list value) {
	for i, v := range list.Elements() {
		at := index("", i)
		o := d.object(v, at)
		if kind := d.optionalText(o, at, "type"); kind != "" && kind != "custom" {
			d.dropTool(kind) // only Anthropic knows its schema
			continue
		}
		name := d.text(o, at, "name")
		d.dropRest("tools[].", o, "type", "name", "description", "input_schema", "strict")
		t.add(d, at, tool{canonical: name, name: name, chat: function(name, o.Get("description"), o.Get("input_schema"), o.Get("strict"))})
	}
}

func (messages) nativeTool(f value) value {
	return build("name", f.Get("name"), "description", f.Get("description"), "input_schema", schemaOf(f.Get("parameters")), "strict", f.Get("strict"))
}

func (messages) chatSettings(r *Request, o *Outbound) {
	for _, m := range r.settings {
		switch v := m.Value; {
		case v.IsEmpty():
		case m.Key == "max_tokens", m.Key == "temperature", m.Key == "top_p", m.Key == "top_k":
			set(o.Settings, m.Key, v)
		case m.Key == "stop_sequences":
			set(o.Settings, "stop", v)
		case m.Key == "tool_choice":
			switch kind := v.Get("type"); kind.Text() {
			case "auto", "none":
				set(o.Settings, m.Key, kind)
			case "any":
				set(o.Settings, m.Key, value(`"required"`))
			case "tool":
				set(o.Settings, m.Key, chooseFunction(v.Get("name").Text()))
			default:
				o.drop(m.Key)
			}
			if v.Get("disable_parallel_tool_use").IsTrue() {
				set(o.Settings, "parallel_tool_calls", value("false"))
			}
		case m.Key == "output_config" && v.IsObject():
			if schema := v.Get("format").Get("schema"); schema != nil {
				set(o.Settings, "response_format", build("type", "json_schema", "json_schema", build("name", "output", "schema", schema)))
				v = v.With("format", value(nil))
			}
			o.dropRest("output_config.", v.Object())
		default:
			o.drop(m.Key)
		}
	}
}

func chooseFunction(name string) value {
	return build("type", "function", "function", build("name", name))
}
