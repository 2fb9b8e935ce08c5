package rollout

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"net/http"

	"github.com/interpose/interpose/harnesses"
	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/internal/ending"
	"github.com/interpose/interpose/trace"
)

// needsNoFiles reports whether nothing of the rollout could read or write a
// workspace. It then gets no folder and no sandbox, which cost more than all the rest.
func (s *site) needsNoFiles(harness harnesses.Info) bool {
	task := s.task
	ownFiles := task.Setup != "" || task.Check != "" || len(task.Files) > 0 || task.Harbor != nil
	return harness.NoProcess && !ownFiles && s.cfg.Workspace == "" && !s.toKeep
}

// chat plays a harness that has no process. It is an ordinary client of the
// session's routes, so interceptors, limits and replays work as for any agent.
func (s *site) chat(ctx context.Context, session *interception.Session, model string) trace.Ending {
	stop := context.AfterFunc(ctx, func() { session.End(interrupted) })
	defer stop()

	var messages []trace.Message
	if s.task.System != "" {
		messages = append(messages, trace.Message{Role: trace.System, Content: trace.Text(s.task.System)})
	}
	messages = append(messages, s.task.History...)
	for _, turn := range s.task.Turns {
		messages = append(messages, trace.Message{Role: trace.User, Content: turn})
		reply, err := complete(context.WithoutCancel(ctx), session, model, messages)
		if err != nil { // the seal knows if this was the model's fault, or a limit
			return failure(ctx, ending.AgentDied, fmt.Errorf("chat: %w", err))
		}
		messages = append(messages, reply)
		// A model may call a tool that nobody offered. The next request is valid only with a result.
		for _, call := range reply.ToolCalls {
			messages = append(messages, trace.Message{Role: trace.Tool, ToolCallID: call.ID, Content: trace.Text("There are no tools.")})
		}
	}
	return ending.Finished.Because("").Ending()
}

// complete asks the session for the reply to these messages.
func complete(ctx context.Context, session *interception.Session, model string, messages []trace.Message) (trace.Message, error) {
	body, err := json.Marshal(map[string]any{"model": model, "messages": messages})
	if err != nil {
		return trace.Message{}, err
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, session.Path()+"/v1/chat/completions", bytes.NewReader(body))
	if err != nil {
		return trace.Message{}, err
	}
	request.Header.Set("Authorization", "Bearer "+session.Key())
	response := &heldResponse{header: http.Header{}}
	session.ServeHTTP(response, request)

	var completion struct {
		Choices []struct{ Message trace.Message }
		Error   struct{ Message string }
	}
	if err := json.Unmarshal(response.Bytes(), &completion); err != nil {
		return trace.Message{}, err
	}
	if len(completion.Choices) == 0 {
		return trace.Message{}, fmt.Errorf("status %d: %s", response.status, cmp.Or(completion.Error.Message, "no reply"))
	}
	return completion.Choices[0].Message, nil
}

// heldResponse is an [http.ResponseWriter] that keeps what it is given.
type heldResponse struct {
	bytes.Buffer
	header http.Header
	status int
}

func (r *heldResponse) Header() http.Header    { return r.header }
func (r *heldResponse) WriteHeader(status int) { r.status = status }
