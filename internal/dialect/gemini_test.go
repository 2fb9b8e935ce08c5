package dialect_test

import (
	"strings"
	"testing"

	"github.com/interpose/interpose/internal/dialect"
	dt "github.com/interpose/interpose/internal/dialect/dialecttest"
	"github.com/interpose/interpose/trace"
)

const geminiHello = `"contents":{"parts":{"text":"hi"}}`

var geminiRefusals = map[string]string{
	`{"H":[{"role":"user"}]}`:                                             "H[0].parts: is required",
	`{"H":[{"parts":[{"text":5}]}]}`:                                      "H[0].parts[0].text: must be a string",
	`{"H":[{"parts":[{"functionCall":{"name":"f"}}]}]}`:                   "belongs in a content with the role model",
	`{"H":[{"parts":[{"inlineData":{},"inline_data":{}}]}]}`:              "inlineData: is given under two names",
	`{` + geminiHello + `,"systemInstruction":"","system_instruction":1}`: `duplicate key "systemInstruction"`,
	`{` + geminiHello + `,"cached_content":"c"}`:                          "cachedContent: is not supported",
	`{` + geminiHello + `,"generation_config":{"candidate_count":2}}`:     "candidateCount: only one choice",
	`{` + geminiHello + `,"tools":[{"functionDeclarations":[{}]}]}`:       "tools[0].functionDeclarations[0].name: is required",
}

func TestGeminiSettingsAndSchemasAreTranslated(t *testing.T) {
	req := read(dialect.Gemini, `{`+geminiHello+`,"system_instruction":{"parts":{"text":"s"}},"safetySettings":[{}],
		"generation_config":{"top_k":40.0,"stopSequences":["x"],"thinkingConfig":{"thinkingBudget":0},"responseMimeType":"application/json","responseSchema":{"type":"STRING"}},
		"toolConfig":{"functionCallingConfig":{"mode":"ANY","allowedFunctionNames":["f"]}},
		"tools":[{"googleSearch":{}},{"function_declarations":[{"name":"f","parameters":{"type":"OBJECT","property_ordering":["a_b"],
			"properties":{"a_b":{"type":"ARRAY","nullable":true,"min_items":"1","items":{"any_of":[{"type":"INTEGER"}]}}}}}]}]}`)
	o := must(req.Outbound(req.View(), dialect.Imposed{}))
	sameJSON(t, "request", dt.Parse([]byte(bodyOf(o))), `{"messages":[{"role":"system","content":"s"},{"role":"user","content":"hi"}],"top_k":40,"stop":["x"],
		"response_format":{"type":"json_schema","json_schema":{"name":"output","schema":{"type":"string"}}},"tool_choice":{"type":"function","function":{"name":"f"}},
		"tools":[{"type":"function","function":{"name":"f","parameters":{"type":"object",
			"properties":{"a_b":{"type":["array","null"],"minItems":1,"items":{"anyOf":[{"type":"integer"}]}}}}}}]}`)
	equal(t, "dropped", o.Dropped, []string{"tools.googleSearch", "safetySettings", "generationConfig.thinkingConfig"})
	equal(t, "dropped tools", o.DroppedTools, []string{"googleSearch"})
}

func TestImposedSettingsTakeGeminisNames(t *testing.T) {
	req := read(dialect.Gemini, `{`+geminiHello+`,"generationConfig":{"response_schema":{},"thinking_config":{"thinking_budget":9,"includeThoughts":true}}}`)
	o := must(req.Outbound(req.View(), dialect.Imposed{Native: true, Sampling: map[string]any{
		"reasoning_effort": "low", "stop": "x", "top_k": 3, "tool_choice": "none", "response_format": dt.Object{"type": "json_object"},
	}}))
	sameJSON(t, "request", dt.Parse([]byte(bodyOf(o))), `{"contents":[{"parts":{"text":"hi"}}],"toolConfig":{"functionCallingConfig":{"mode":"NONE"}},
		"generationConfig":{"thinkingConfig":{"includeThoughts":true,"thinkingLevel":"LOW"},"stopSequences":["x"],"topK":3,"responseMimeType":"application/json"}}`)
}

func TestThoughtsGoOnlyToAGeminiClientThatAsks(t *testing.T) {
	m := &trace.Message{Role: trace.Assistant, Reasoning: "Hm.", Content: trace.Text("Yes.")}
	answer := dt.Parse(read(dialect.Gemini, `{`+geminiHello+`}`).Answer(&dialect.Reply{}, m, nil))
	sameJSON(t, "parts", dt.At(answer, "candidates", 0, "content", "parts"), `[{"text":"Yes."}]`)
}

func TestCallThatGeminiDidNotWriteGetsThePlaceholderSignature(t *testing.T) {
	sent, _ := relayed(read(dialect.Gemini, `{`+geminiHello+`}`), nil,
		trace.Message{Role: trace.Assistant, ToolCalls: []trace.ToolCall{{ID: "1", Name: "f"}}},
		trace.Message{Role: trace.Tool, ToolCallID: "1", Content: trace.Text("No."), IsError: true})
	sameJSON(t, "contents", dt.List(sent, "contents")[1:], `[
		{"role":"model","parts":[{"functionCall":{"id":"1","name":"f","args":{}},"thoughtSignature":"skip_thought_signature_validator"}]},
		{"role":"user","parts":[{"functionResponse":{"id":"1","name":"f","response":{"error":"No."}}}]}]`)
}

func TestGeminiCountsAWholeRequest(t *testing.T) {
	const request = `{"generateContentRequest":{"model":"models/m","contents":[{"parts":[{"text":"hi"}]}],"systemInstruction":{"parts":[{"text":"s"}]}}}`
	req := must(new(dialect.Reader).ReadAt(dialect.Target{Dialect: dialect.Gemini, Job: dialect.Count, Model: "m"}, nil, []byte(request)))
	o := must(req.Count(dialect.Imposed{Native: true}))
	body, member := o.CountBody()
	equal(t, "request", []string{o.URL(false), strings.Join(body, ""), member}, []string{"/models/m:countTokens", request, "totalTokens"})
}
