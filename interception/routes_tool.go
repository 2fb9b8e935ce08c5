package interception

import (
	"cmp"
	"encoding/json"
	"net/http"
	"time"

	"github.com/interpose/interpose/internal/agent"
	"github.com/interpose/interpose/internal/conversation"
	"github.com/interpose/interpose/internal/dialect"
	"github.com/interpose/interpose/internal/ending"
	"github.com/interpose/interpose/toolhook"
	"github.com/interpose/interpose/trace"
)

// readQuestion reads the body of a /tool request with parse.
func readQuestion(c *caller, parse func([]byte) (toolhook.Request, error)) (toolhook.Request, *dialect.Error) {
	body, refusal := c.read()
	if refusal != nil {
		return toolhook.Request{}, refusal
	}
	req, err := parse(body)
	if err != nil {
		return req, &dialect.Error{Kind: dialect.Invalid, Message: err.Error()}
	}
	return req, nil
}

func serveTool(s *Session, c *caller) *dialect.Error {
	defer s.server.timeHook(time.Now())
	req, refusal := readQuestion(c, toolhook.ParseRequest)
	if refusal != nil {
		return refusal
	}
	var reply toolhook.Reply
	end, refusal := s.tool(req, func(d *dialogue, call *conversation.Call) (end *ending.Report) {
		if req.Phase == toolhook.Before {
			reply, end = d.before(call)
		} else {
			reply, end = d.after(call, req.Result(), req.IsError)
		}
		return end
	})
	if refusal != nil {
		return refusal
	}
	if end != nil {
		reply = terminate(*end)
	}
	c.reply(reply)
	return nil
}

func serveEndedTool(c *caller, end trace.Ending, sealed bool) {
	_, _ = c.read()
	if !sealed || end.Status == trace.Terminated || end.Status == trace.Failed {
		c.reply(terminate(end))
		return
	}
	body, _ := json.Marshal(map[string]any{"error": map[string]string{"type": "conflict", "code": "rollout_sealed", "message": describe(end)}})
	c.w.Header().Set("X-Should-Retry", "false")
	_ = c.write(http.StatusConflict, "application/json", body)
}

// hookRoute serves an agent's own hook. An agent lets the tool run after a
// reply that it does not understand, so whatever goes wrong is a valid denial.
func hookRoute(hook *agent.Hook) route {
	deny := func(c *caller, reason string) {
		event, _ := c.read()
		answer, err := hook.Answer(event, "", toolhook.Reply{Action: toolhook.Terminate, Reason: reason})
		if err != nil {
			answer = hook.Deny(reason)
		}
		c.json(answer)
	}
	return route{
		dialect: dialect.Chat,
		open:    func(s *Session, c *caller) *dialect.Error { return serveHook(s, c, hook) },
		ended:   func(c *caller, end trace.Ending, _ bool) { deny(c, describe(end)) },
		refuse:  func(c *caller, err *dialect.Error) { deny(c, err.Message) },
	}
}

func serveHook(s *Session, c *caller, hook *agent.Hook) *dialect.Error {
	defer s.server.timeHook(time.Now())
	req, refusal := readQuestion(c, hook.Parse)
	if refusal != nil {
		return refusal
	}
	answer := []byte("{}") // no opinion
	var end *trace.Ending
	switch req.Phase {
	case toolhook.Before:
		event, _ := c.read()
		end, refusal = s.tool(req, func(d *dialogue, call *conversation.Call) (end *ending.Report) {
			answer, end = d.beforeByHook(call, hook, event)
			return end
		})
	case toolhook.After:
		event, _ := c.read()
		end, _ = s.tool(req, func(d *dialogue, call *conversation.Call) *ending.Report { // it is too late to refuse an unknown call
			if d.files != nil {
				d.files.dir = cmp.Or(hook.Dir(event), d.files.dir)
			}
			return d.afterByHook(call)
		})
	}
	if end != nil {
		return &dialect.Error{Kind: dialect.Ended, Message: terminate(*end).Reason}
	}
	if refusal == nil {
		c.json(answer)
	}
	return refusal
}

func (s *Server) timeHook(began time.Time) { s.metrics.tool.Observe(time.Since(began).Seconds()) }
