package hooks

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/internal/adapter/envelope"
	"github.com/interpose/interpose/trace"
)

// transcript is a rollout's conversation as a file in Claude Code's format, for
// its hooks to read. The file is removed at the seal.
type transcript struct {
	mu      sync.Mutex
	path    string
	written []*trace.Message
}

type transcriptKey struct{}

// transcriptOf brings the rollout's file up to date, and returns its path.
func transcriptOf(r *interception.Rollout) (string, error) {
	kept, _ := r.State.LoadOrStore(transcriptKey{}, &transcript{})
	t := kept.(*transcript)
	t.mu.Lock()
	defer t.mu.Unlock()
	if err := t.update(r); err != nil {
		t.written = nil
		return "", fmt.Errorf("write the transcript: %w", err)
	}
	return t.path, nil
}

func (t *transcript) update(r *interception.Rollout) error {
	if t.path == "" {
		file, err := os.CreateTemp("", "interpose-transcript-*.jsonl")
		if err != nil {
			return err
		}
		_ = file.Close() // it is empty
		t.path = file.Name()
		context.AfterFunc(r.Context(), func() { _ = os.Remove(file.Name()) })
	}
	messages := r.Messages()
	mode := os.O_WRONLY | os.O_APPEND
	grown := len(t.written) > 0 && len(messages) >= len(t.written) && slices.Equal(messages[:len(t.written)], t.written)
	if !grown {
		mode, t.written = os.O_WRONLY|os.O_TRUNC, nil
	}
	file, err := os.OpenFile(t.path, mode, 0)
	if err != nil {
		return err
	}
	out := bufio.NewWriter(file)
	for i := len(t.written); i < len(messages); i++ {
		if messages[i].Role != trace.System {
			line, _ := envelope.Line(entry(r, i, messages[i])) // its raw parts have been checked
			_, _ = out.Write(line)                             // Flush reports it
		}
	}
	t.written = messages
	return errors.Join(out.Flush(), file.Close())
}

// entry returns the line for message i.
func entry(r *interception.Rollout, i int, m *trace.Message) object {
	role, content := trace.User, any(blocks(m.Content))
	switch {
	case m.Role == trace.Tool:
		content = []object{{"type": "tool_result", "tool_use_id": m.ToolCallID, "content": m.Text(), "is_error": m.IsError}}
	case m.Role == trace.Assistant:
		role, content = trace.Assistant, assistantBlocks(m)
	case m.Content.IsText():
		content = m.Text()
	}
	return object{
		"type": role, "message": object{"role": role, "content": content}, "uuid": fmt.Sprintf("%s-%d", r.ID, i),
		"sessionId": r.ID, "isSidechain": false, "timestamp": time.Now().UTC().Format(time.RFC3339),
	}
}

func blocks(content trace.Content) []object {
	all := []object{}
	for _, part := range content {
		if part.IsText() && strings.TrimSpace(part.Text) != "" {
			all = append(all, object{"type": "text", "text": part.Text})
		}
	}
	return all
}

func assistantBlocks(m *trace.Message) []object {
	all := blocks(m.Content)
	if m.Reasoning != "" {
		all = slices.Insert(all, 0, object{"type": "thinking", "thinking": m.Reasoning})
	}
	for _, c := range m.ToolCalls {
		all = append(all, object{"type": "tool_use", "id": c.ID, "name": c.Name, "input": envelope.Object(c.Arguments)})
	}
	return all
}
