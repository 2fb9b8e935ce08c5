package adapter

import (
	"io"
	"net/http"
	"net/http/httptest"
	"reflect"
	"strings"
	"testing"

	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/trace"
)

func TestARewriteKeepsScreenshotsAndLongText(t *testing.T) {
	t.Parallel()
	screenshot := trace.Part{ImageURL: "data:image/png;base64," + strings.Repeat("AAAA", 300_000), Detail: "low"}
	long := trace.Part{Text: strings.Repeat("é", 200_000)} // over 1 MiB once it is escaped
	given := trace.Content{{Text: "hunter2"}, screenshot, long}

	inPython := write(t, "guard.py", `from interpose import on_request
@on_request
def redact(request):
    return request.new[0].replace(["***", *request.new[0].parts[1:]])`)
	script := "python3 -S " + write(t, "redact.py", `import json, sys
if sys.argv[1:]: print(json.dumps({"format": "interpose.event.v1", "handlers": [{"event": "on_request"}]}), flush=True)
for event in map(json.loads, sys.stdin):
    parts = [{"type": "text", "text": "***"}, *event["request"]["new"][0]["parts"][1:]]
    print(json.dumps({"id": event.get("id", 0), "actions": [{"type": "replace", "index": 0, "content": parts}]}), flush=True)`)
	want := trace.Content{{Text: "***"}, screenshot, long}
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		io.Copy(io.Discard, r.Body)
		content, _ := want.MarshalJSON()
		io.WriteString(w, `{"actions": [{"type": "replace", "index": 0, "content": `+string(content)+`}]}`)
	}))
	defer server.Close()

	for _, in := range mustLoad(t, Host{}, inPython, "command:"+script, "process:"+script+" greet", server.URL) {
		got, err := in.OnRequest(t.Context(), &interception.Request{Rollout: &interception.Rollout{}, New: []trace.Message{{Role: trace.User, Content: given}}})
		if err != nil || !reflect.DeepEqual(got, actions{interception.Replace{Content: want}}) {
			t.Errorf("%s changed more than it meant to, or failed: %v", in.Name, err)
		}
	}
}

func TestAHandlerMayShowAScreenshotOfItsOwnToTheModelAndTheJudge(t *testing.T) {
	t.Parallel()
	in := python(t, Host{Judge: judgeModel(t, "seen")}, `
@on_tool_call
def screen(call):
    image = Image.from_bytes(bytes(1_500_000))
    seen = call.rollout.judge([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": image.url}}]}])
    return ToolMessage(call.id, [seen, image])
`)[0]
	got, err := in.OnToolCall(t.Context(), shellCall(&interception.Rollout{}, "look"))
	must(t, err)
	content := got[0].(interception.ToolMessage).Content
	same(t, content[0].Text, "seen")
	same(t, len(content[1].ImageURL), len("data:image/png;base64,")+2_000_000)
}

func TestOutputWithoutEndIsRefused(t *testing.T) {
	t.Parallel()
	in := mustLoad(t, Host{}, "command:yes")[0]
	_, err := in.OnToolCall(t.Context(), shellCall(&interception.Rollout{}, "ls"))
	wantError(t, err, "1 MiB")
}
