package tasks

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/interpose/interpose/internal/rawjson"
	"github.com/interpose/interpose/trace"
)

// readPrompt takes text, content parts, or messages. Messages and parts may be
// those of Chat Completions or of Responses.
func (t *Task) readPrompt(prompt rawjson.Value, pictures *pictures) error {
	if !isMessages(prompt) {
		return t.addTurn(prompt, pictures)
	}
	messages, err := readMessages(prompt, pictures)
	if err != nil {
		return err
	}
	if len(messages) > 0 && messages[0].Role == trace.System {
		if t.System != "" {
			return errors.New(`message 1: the task has a "system" field too; keep one`)
		}
		t.System, messages = messages[0].Text(), messages[1:]
	}
	if !slices.ContainsFunc(messages, func(m trace.Message) bool { return m.Role == trace.User }) {
		return errors.New("has no user message")
	}

	if err := checkCalls(messages); err != nil {
		return err
	}

	// Each of the user messages at the end is a turn. All before them is history.
	first := len(messages)
	for first > 0 && messages[first-1].Role == trace.User {
		first--
	}
	if messages[len(messages)-1].Role == trace.Tool {
		return Unsupportedf("ends with a tool's result, and a rollout begins only at a user message")
	}
	if first == len(messages) {
		return Unsupportedf("ends with an assistant message, so there is nothing to answer: end it with a user message")
	}
	t.History = messages[:first]
	for _, m := range messages[first:] {
		t.Turns = append(t.Turns, m.Content)
	}
	return nil
}

func isMessages(prompt rawjson.Value) bool {
	for _, item := range prompt.Elements() {
		if item.Get("role").IsString() {
			return true
		}
	}
	return false
}

// hasSystemMessage reports whether a prompt brings its own system prompt.
func hasSystemMessage(prompt rawjson.Value) bool {
	items := prompt.List()
	return len(items) > 0 && roleOf(items[0]) == trace.System
}

func roleOf(message rawjson.Value) trace.Role {
	role := trace.Role(message.Get("role").Text())
	if role == "developer" {
		return trace.System
	}
	return role
}

func readMessages(prompt rawjson.Value, pictures *pictures) ([]trace.Message, error) {
	var messages []trace.Message
	var reasoning []string // Responses has it as an item ahead of its message
	for i, item := range prompt.Elements() {
		if item.Get("type").Text() == "reasoning" {
			for _, part := range slices.Concat(item.Get("summary").List(), item.Get("content").List()) {
				reasoning = append(reasoning, part.Get("text").Text())
			}
			continue
		}
		m, err := readMessage(item, pictures)
		if err == nil && m.Role == trace.System && i > 0 {
			err = Unsupportedf("a system message is supported only as the first")
		}
		if err != nil {
			return nil, fmt.Errorf("message %d: %w", i+1, err)
		}
		if m.Role == trace.Assistant {
			m.Reasoning = cmp.Or(item.Get("reasoning_content").Text(), strings.Join(reasoning, "\n"))
		}
		reasoning = nil
		// Responses has each call as an item of its own, after the text of its turn.
		if last := len(messages) - 1; isCallItem(item) && last >= 0 && messages[last].Role == trace.Assistant {
			messages[last].ToolCalls = append(messages[last].ToolCalls, m.ToolCalls...)
			messages[last].Reasoning += m.Reasoning
		} else {
			messages = append(messages, m)
		}
	}
	return messages, nil
}

func readMessage(item rawjson.Value, pictures *pictures) (m trace.Message, err error) {
	switch kind := item.Get("type").Text(); {
	case isCallItem(item):
		call, err := readCall(item.Get("call_id"), item)
		return trace.Message{Role: trace.Assistant, ToolCalls: []trace.ToolCall{call}}, err
	case kind == "function_call_output":
		return readResult(item.Get("call_id"), item.Get("output"))
	case strings.Contains(kind, "_call"):
		return m, Unsupportedf("an item of type %q is not supported: a prompt's tool calls must be those of functions", kind)
	}

	m = trace.Message{Role: roleOf(item), Name: item.Get("name").Text()}
	content := item.Get("content")
	switch m.Role {
	case trace.User:
		m.Content, err = readTurn(content, pictures)
	case trace.System:
		m.Content, err = readText(m.Role, content)
	case trace.Assistant:
		m.ToolCalls, err = readCalls(item.Get("tool_calls"))
		onlyCalls := len(m.ToolCalls) > 0 && content.IsNull()
		if err == nil && !onlyCalls {
			m.Content, err = readText(m.Role, content)
		}
	case trace.Tool:
		return readResult(item.Get("tool_call_id"), content)
	default:
		err = fmt.Errorf("role %q is not one of system, user, assistant and tool", m.Role)
	}
	return m, err
}

// readText reads the content of a message that cannot hold pictures.
func readText(role trace.Role, raw rawjson.Value) (trace.Content, error) {
	content, err := readContent(raw, nil)
	if err == nil && !content.IsText() {
		err = fmt.Errorf("a message of role %q must be text", role)
	}
	return content, err
}

func (t *Task) readUserTurns(turns rawjson.Value, pictures *pictures) error {
	if !turns.IsArray() {
		return errors.New("must be a list")
	}
	for i, turn := range turns.Elements() {
		if err := t.addTurn(turn, pictures); err != nil {
			return fmt.Errorf("turn %d: %w", i+1, err)
		}
	}
	return nil
}

func (t *Task) addTurn(raw rawjson.Value, pictures *pictures) error {
	content, err := readTurn(raw, pictures)
	t.Turns = append(t.Turns, content)
	return err
}

var errEmpty = errors.New("is empty")

// readTurn reads what a user says.
func readTurn(raw rawjson.Value, pictures *pictures) (trace.Content, error) {
	content, err := readContent(raw, pictures)
	if err == nil && content.IsText() && strings.TrimSpace(content.Text()) == "" {
		return trace.Text(""), errEmpty
	}
	return content, err
}

// readContent reads text or a list of parts. pictures may be nil.
func readContent(raw rawjson.Value, pictures *pictures) (trace.Content, error) {
	if raw.IsString() {
		return pictures.placeIn(raw.Text())
	}
	if !raw.IsArray() {
		return nil, errors.New("must be a string or a list")
	}
	var content trace.Content
	for i, part := range raw.Elements() {
		parts, err := readPart(part, pictures)
		if err != nil {
			return nil, fmt.Errorf("part %d: %w", i+1, err)
		}
		content = append(content, parts...)
	}
	return content, nil
}

func readPart(part rawjson.Value, pictures *pictures) (trace.Content, error) {
	switch kind := part.Get("type").Text(); kind {
	case "text", "input_text", "output_text":
		if !part.Get("text").IsString() {
			return nil, errors.New(`"text" must be a string`)
		}
		return pictures.placeIn(part.Get("text").Text())
	case "image_url", "input_image", "image":
		if pictureSource(part) == "" {
			picture, err := pictures.next()
			return trace.Content{picture}, err
		}
		picture, err := readPicture(part)
		return trace.Content{picture}, err
	case "":
		return nil, errors.New(`must be {"type": "text", "text": ...} or {"type": "image_url", "image_url": {"url": ...}}`)
	default:
		return nil, Unsupportedf("a part of type %q is not supported: a prompt holds text and images", kind)
	}
}

// onValue adapts a reader of prompts to the table of fields. The object has been checked.
func onValue(read func(rawjson.Value, *pictures) error, pictures *pictures) func(json.RawMessage) error {
	return func(raw json.RawMessage) error { return read(rawjson.Value(raw), pictures) }
}
