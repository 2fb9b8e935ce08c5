package dialecttest

import (
	"encoding/json"
	"strings"

	"github.com/interpose/interpose/trace"
)

// Gemini is Google's generateContent.
var Gemini = &API{
	Name: "gemini", Path: ":generateContent", History: "contents", Done: "STOP", Calling: "STOP", Cut: "MAX_TOKENS",
	request: func(system string, tool Object) Object {
		declaration := Object{"name": tool["name"], "description": tool["description"], "parametersJsonSchema": tool["parameters"]}
		return Object{
			"systemInstruction": Object{"role": "user", "parts": []any{Object{"text": system}}},
			"tools":             []any{Object{"functionDeclarations": []any{declaration}}},
			"generationConfig":  Object{"maxOutputTokens": 1000, "thinkingConfig": Object{"includeThoughts": true}},
		}
	},
	user: func(text string, images []string) Object {
		parts := []any{Object{"text": text}}
		for _, url := range images {
			kind, data, _ := strings.Cut(strings.TrimPrefix(url, "data:"), ";base64,")
			parts = append(parts, Object{"inlineData": Object{"mimeType": kind, "data": data}})
		}
		return Object{"role": "user", "parts": parts}
	},
	results: func(results []Result) []any {
		var parts []any
		for _, r := range results {
			parts = append(parts, Object{"functionResponse": Object{"id": r.ID, "name": "bash", "response": Object{"output": r.Text}}})
		}
		return []any{Object{"role": "user", "parts": parts}}
	},
	reply: func(t Turn) Object {
		parts := []any{}
		if t.Reasoning != "" {
			parts = append(parts, Object{"text": t.Reasoning, "thought": true})
		}
		if t.Text != "" {
			parts = append(parts, Object{"text": t.Text})
		}
		signed := len(parts) // the first call, or else the last part
		for _, c := range t.Calls {
			call := Object{"name": c.Name, "args": json.RawMessage(c.Arguments)}
			if c.ID != "" {
				call["id"] = c.ID
			}
			parts = append(parts, Object{"functionCall": call})
		}
		if t.Reasoning != "" {
			parts[min(signed, len(parts)-1)].(Object)["thoughtSignature"] = Secret
		}
		return Object{
			"responseId": "same", "modelVersion": "served", "service_tier": "unheard-of",
			"candidates": []any{Object{"index": 0, "content": Object{"role": "model", "parts": parts}, "finishReason": t.Stop}},
			"usageMetadata": Object{
				"promptTokenCount": t.Usage.PromptTokens, "cachedContentTokenCount": t.Usage.CachedTokens, "candidatesTokenCount": t.Usage.CompletionTokens,
			},
		}
	},
	events: func(reply Object) (out []Object) {
		candidates := func(part any) []any { return []any{Object{"content": Object{"role": "model", "parts": []any{part}}}} }
		emit := func(part any) {
			out = append(out, with(reply, Object{"candidates": candidates(part), "usageMetadata": Object{"promptTokenCount": 1}}))
		}
		for _, part := range List(reply, "candidates", 0, "content", "parts") {
			if At(part, "functionCall") != nil || At(part, "thoughtSignature") != nil {
				emit(part)
				continue
			}
			for _, p := range pieces(Text(part, "text")) {
				emit(with(part, Object{"text": p}))
			}
		}
		last := with(candidates(Object{"text": ""})[0], Object{"finishReason": At(reply, "candidates", 0, "finishReason")})
		return append(out, with(reply, Object{"candidates": []any{last}}))
	},
	// The proxy sends a whole reply in one event.
	gather: func(events []Object) Object {
		if len(events) != 1 {
			panic("the stream is not one event: " + string(JSON(events)))
		}
		return events[0]
	},
	read: func(reply Object) (Turn, []any) {
		t := Turn{ID: Text(reply, "responseId"), Model: Text(reply, "modelVersion"), Stop: Text(reply, "candidates", 0, "finishReason"), Usage: trace.Usage{
			PromptTokens: number(reply, "usageMetadata", "promptTokenCount"), CachedTokens: number(reply, "usageMetadata", "cachedContentTokenCount"),
			CompletionTokens: number(reply, "usageMetadata", "candidatesTokenCount"),
		}}
		content := At(reply, "candidates", 0, "content")
		for _, part := range List(content, "parts") {
			switch call := At(part, "functionCall"); {
			case call != nil:
				t.Calls = append(t.Calls, trace.ToolCall{ID: Text(call, "id"), Name: Text(call, "name"), Arguments: string(JSON(At(call, "args")))})
			case At(part, "thought") == true:
				t.Reasoning += Text(part, "text")
			default:
				t.Text += Text(part, "text")
			}
		}
		return t, []any{content}
	},
}
