package interception

import (
	"crypto/subtle"
	"fmt"
	"net/http"
	"slices"
	"strings"

	"github.com/labstack/echo/v4"

	"github.com/interpose/interpose/internal/agent"
	"github.com/interpose/interpose/internal/conversation"
	"github.com/interpose/interpose/internal/dialect"
	"github.com/interpose/interpose/internal/ending"
	"github.com/interpose/interpose/trace"
)

// ServeHTTP serves the routes of every rollout, each under its [Session.Path].
func (s *Server) ServeHTTP(w http.ResponseWriter, r *http.Request) { s.routes.ServeHTTP(w, r) }

// ServeHTTP serves this rollout's routes, at the same paths as its server, and
// no other's. It is for a listener that only this rollout's sandbox can reach.
func (s *Session) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if !strings.HasPrefix(r.URL.EscapedPath(), s.Path()+"/") {
		notFound(w, r)
		return
	}
	s.server.ServeHTTP(w, r)
}

// route is one of a rollout's routes.
type route struct {
	// dialect gives errors their form.
	dialect dialect.Dialect
	// open serves a rollout that has no ending.
	open func(*Session, *caller) *dialect.Error
	// ended, if set, serves one that has. Otherwise that is an error.
	ended func(c *caller, end trace.Ending, sealed bool)
	// refuse, if set, answers in place of any error but a wrong key.
	refuse func(*caller, *dialect.Error)
}

func (s *Server) newRoutes() http.Handler {
	e := echo.New()
	// What is no route of the tool protocol is for a dialect to find.
	e.HTTPErrorHandler = func(_ error, c echo.Context) { s.serveDialect(c.Response().Writer, c.Request()) }
	add := func(method, path string, r route) {
		e.Add(method, "/r/:id"+path, func(c echo.Context) error {
			s.serve(r, c.Param("id"), &caller{w: c.Response().Writer, r: c.Request(), dialect: r.dialect, limit: s.cfg.MaxBody})
			return nil
		})
	}
	add(http.MethodPost, "/tool", route{dialect: dialect.Chat, open: serveTool, ended: serveEndedTool})
	for _, p := range agent.Profiles {
		if p.Hook != nil {
			add(http.MethodPost, "/tool/"+p.Hook.Name, hookRoute(p.Hook))
		}
	}
	return e
}

var jobs = map[dialect.Job]func(*Session, *caller) *dialect.Error{
	dialect.Turn: serveTurn, dialect.Count: serveCount, dialect.ListModels: serveModels, dialect.ShowModel: serveModel,
}

// serveDialect serves a route of one of the model APIs.
func (s *Server) serveDialect(w http.ResponseWriter, r *http.Request) {
	below, isRollout := strings.CutPrefix(r.URL.Path, "/r/")
	if !isRollout {
		notFound(w, r)
		return
	}
	id, path, _ := strings.Cut(below, "/")
	target, refusal := dialect.Find(r, "/"+path)
	if refusal != nil {
		dialect.WriteError(w, target.Dialect, refusal)
		return
	}
	if target.Dialect == dialect.Gemini && r.URL.Query().Has("key") {
		dialect.Gemini.SetKey(r.Header, r.URL.Query().Get("key"))
	}
	c := &caller{w: w, r: r, dialect: target.Dialect, target: target, limit: s.cfg.MaxBody}
	s.serve(route{dialect: target.Dialect, open: jobs[target.Job]}, id, c)
}

// notFound answers a request that is not below the URL of a rollout that is served here.
func notFound(w http.ResponseWriter, r *http.Request) {
	target, _ := dialect.Find(r, r.URL.Path)
	dialect.WriteError(w, target.Dialect, &dialect.Error{Kind: dialect.NotFound, Message: fmt.Sprintf(
		"%s %.200q is not a route; send requests below your rollout's URL, such as POST /r/ID/v1/chat/completions", r.Method, r.URL.Path)})
}

// serve authenticates a request and checks the seal and the limits.
func (s *Server) serve(r route, id string, c *caller) {
	defer c.release()
	session, open := s.Session(id)
	key := ""
	if open {
		key = session.key
	} else {
		key = s.key(id)
	}
	if !c.holds(key) {
		c.fail(&dialect.Error{Kind: dialect.Unauthorized, Message: "wrong key for this rollout; send its api_key as a Bearer token, as x-api-key or as x-goog-api-key"})
		return
	}

	var end *trace.Ending
	if open {
		end = session.ended()
	} else {
		end = s.storedEnding(id)
	}
	var err *dialect.Error
	switch {
	case end != nil && r.ended != nil:
		r.ended(c, *end, !open)
	case end != nil:
		_, _ = c.read() // a client that is still sending would see a reset, and retry
		err = endedError(*end)
	default:
		err = session.admit()
		if err == nil {
			defer session.leave()
			err = r.open(session, c)
		}
	}
	if err != nil && r.refuse != nil {
		r.refuse(c, err)
	} else if err != nil {
		c.fail(err)
	}
}

func (s *Server) storedEnding(id string) *trace.Ending {
	summary, err := s.cfg.Store.Summary(id)
	if err != nil || !summary.Sealed {
		return new(ending.StoreFailed.Because("its seal could not be stored").Ending())
	}
	return &summary.Ending
}

// holds reports whether the request has this key, in the header of any dialect.
func (c *caller) holds(key string) bool {
	return slices.ContainsFunc(dialect.All, func(d dialect.Dialect) bool {
		return subtle.ConstantTimeCompare([]byte(d.Key(c.r.Header)), []byte(key)) == 1
	})
}

// readRequest reads a model request, and finds out who sent it and what it says of itself.
func readRequest(s *Session, c *caller, reader *dialect.Reader) (request, *dialect.Error) {
	req, refusal := c.parse(reader)
	if refusal != nil {
		return request{}, refusal
	}
	sender := s.profile.Recognise(c.r.Header)
	label, refusal := sender.Label(c.r.Header, req)
	if refusal != nil {
		return request{}, refusal
	}
	req.Habits = sender.Wire
	native := !s.reader.ForChat
	releaseBody := func() {
		if !native { // a native request is written from the harness's own bytes
			req.Release()
			c.release()
		}
	}
	toChat := !native || req.Dialect == dialect.Chat
	return request{
		Request: conversation.Request{Request: req, Label: label, History: sender.History, ToChat: toChat},
		sender:  sender, caller: c.r.Context(), releaseBody: releaseBody,
	}, nil
}

func serveTurn(s *Session, c *caller) *dialect.Error {
	req, refusal := readRequest(s, c, &s.reader)
	if refusal != nil {
		return refusal
	}
	var out outcome
	stop := c.hold(s.server.cfg.KeepAlive)
	end := s.transact(func() { out = s.turn(req) })
	stop()
	if end != nil {
		return endedError(*end)
	}
	if out.err != nil || req.caller.Err() != nil {
		return out.err
	}
	// Marked first: a client may ask again before the write returns.
	out.attempt.setAnswered(true)
	if c.answer(req.Answer(out.reply, out.message, out.kept)) != nil {
		out.attempt.setAnswered(false)
	}
	return nil
}

// serveCount counts the tokens of a prompt. The request is no turn: nothing in it is judged
// or recorded, so where an interceptor might have kept some of it from the
// upstream, the count is estimated here.
func serveCount(s *Session, c *caller) *dialect.Error {
	req, refusal := readRequest(s, c, &dialect.Reader{ForChat: s.reader.ForChat})
	if refusal != nil {
		return refusal
	}
	size := len(req.Tools)
	for _, e := range req.View() {
		size += len(e.Wire)
	}
	const bytesPerToken = 4
	count := (size + bytesPerToken - 1) / bytesPerToken
	if !s.server.chain.handles(onRequest) && !s.server.chain.handles(onToolResult) {
		sampler := s.samplers.of(req.Label.Agent)
		out, err := req.Count(sampler.imposed)
		if err == nil {
			count, err = sampler.route.CountTokens(c.r.Context(), out)
		}
		if err != nil {
			return asError(err)
		}
	}
	c.json(dialect.TokenCount(c.dialect, count))
	return nil
}

func serveModels(s *Session, c *caller) *dialect.Error {
	c.json(dialect.Models(c.dialect, s.samplers.of("").model.client.ModelName(c.r.Context())))
	return nil
}

// serveModel describes a model of any name, since a turn may ask for any.
func serveModel(_ *Session, c *caller) *dialect.Error {
	c.json(dialect.Model(c.dialect, c.target.Model))
	return nil
}
