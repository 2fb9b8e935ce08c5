package agent

import (
	"cmp"
	"fmt"
	"net/http"
	"slices"
	"testing"

	"github.com/interpose/interpose/internal/dialect"
	dt "github.com/interpose/interpose/internal/dialect/dialecttest"
)

func TestARequestShowsWhoSentItAndWhatItIs(t *testing.T) {
	for _, c := range []struct {
		harness, prompt string
		header          []string
		want            string
	}{
		{want: "command||"},
		{harness: "claude", want: "claude||"},
		{harness: "command", header: []string{"x-claude-code-session-id", "s"}, want: "claude||"},
		{header: []string{"x-interpose-branch", "side", "x-claude-code-request-class", "main"}, want: "claude|side|"},
		{header: []string{"x-interpose-agent", "critic"}, want: "command|subagent|critic"},
		{header: []string{"x-claude-code-request-class", "compaction"}, want: "claude|compaction|"},
		{header: []string{"x-claude-code-agent-id", "a1"}, want: "claude|subagent|a1"},
		{header: []string{"x-codex-parent-thread-id", "p", "thread-id", "t", "x-openai-subagent", "collab_spawn"}, want: "codex|subagent|t"},
		{header: []string{"thread-id", "t", "x-codex-turn-metadata", `{"request_kind":"compaction"}`}, want: "codex|compaction|"},
		{header: []string{"x-codex-turn-metadata", `{"request_kind":`}, want: "codex||"},
		{prompt: "CRITICAL: Respond with TEXT ONLY, and so on", want: "command|compaction|"},
		{prompt: "You are performing a CONTEXT CHECKPOINT now", want: "command|compaction|"},
		{prompt: "Grep for CRITICAL: Respond with TEXT ONLY", want: "command||"},
	} {
		h := http.Header{}
		for pair := range slices.Chunk(c.header, 2) {
			h.Set(pair[0], pair[1])
		}
		for i, d := range dialect.All {
			req, err := new(dialect.Reader).Read(d, h, dt.APIs[i].NewAgent("s", c.prompt, false).Body())
			if err != nil {
				t.Fatal(err)
			}
			sender := cmp.Or(Named(c.harness), Generic).Recognise(h)
			label, refusal := sender.Label(h, req)
			if got := fmt.Sprintf("%s|%s|%s", sender.Name, label.Branch(), label.Agent); got != c.want || refusal != nil {
				t.Errorf("%s %+v: got %s, %v", d.Name(), c, got, refusal)
			}
		}
	}
}

func TestRenamingChangesEachNameOnce(t *testing.T) {
	var names Renaming
	const running = "Process running with session ID "
	names.Learn(Codex, running+"1", running+"2")
	names.Learn(Codex, running+"2", running+"3")
	got := names.Apply(`[{"session_id": 1}, {"session_id":2}, {"session_id":12}, 1]`)
	if want := `[{"session_id": 2}, {"session_id":3}, {"session_id":12}, 1]`; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}
