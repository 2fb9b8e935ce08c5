package interception

import (
	"cmp"
	"context"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"math"
	"net/http"
	"regexp"
	"slices"
	"sync"
	"time"

	"github.com/google/uuid"

	"github.com/interpose/interpose/internal/agent"
	"github.com/interpose/interpose/internal/dialect"
	"github.com/interpose/interpose/internal/ending"
	"github.com/interpose/interpose/internal/files"
	"github.com/interpose/interpose/trace"
)

// Errors of [Server.Open].
var (
	ErrTooManyRollouts = errors.New("too many rollouts are open")
	ErrClosed          = errors.New("the server is closed")
	// ErrInvalidOptions is wrapped by an error that names the field at fault.
	ErrInvalidOptions = errors.New("invalid rollout options")
)

// Server hosts rollouts. It is an [http.Handler] for the paths under /r/.
type Server struct {
	cfg        Config
	chain      chain
	env        *environment
	models     models
	metrics    *metrics
	routes     http.Handler
	clocks     clocks
	blindSpots blindSpots
	person     person
	// tracks and watch are what the Config and the interceptors together ask for.
	tracks bool
	watch  []string
	warned sync.Map
	// secret derives each rollout's key, so a key can be checked after the seal
	// without having been kept anywhere.
	secret string

	mu       sync.RWMutex
	sessions map[string]*Session
	// opening counts the calls of Open that have taken a place and not yet filled it.
	opening int
	opens   sync.WaitGroup
	closed  bool
}

// NewServer checks cfg and returns a server with no rollouts. If cfg.Model asks
// for token ids, it fails unless the upstream gives them.
func NewServer(ctx context.Context, cfg Config) (*Server, error) {
	if cfg.Store == nil {
		return nil, errors.New("a server needs a Store")
	}
	if cfg.KeepAlive < 0 || cfg.ApprovalTimeout < 0 || cfg.MaxBody < 0 || cfg.MaxRollouts < 0 || cfg.MaxInFlight < 0 {
		return nil, errors.New("a server's keep-alive time and limits cannot be negative")
	}
	cfg.KeepAlive, cfg.MaxBody = cmp.Or(cfg.KeepAlive, DefaultKeepAlive), cmp.Or(cfg.MaxBody, DefaultMaxBody)
	cfg.MaxRollouts, cfg.MaxInFlight = cmp.Or(cfg.MaxRollouts, DefaultMaxRollouts), cmp.Or(cfg.MaxInFlight, DefaultMaxInFlight)
	s := &Server{cfg: cfg, secret: rand.Text(), sessions: map[string]*Session{}}
	var err error
	s.chain, err = newChain(cfg.Interceptors)
	if err != nil {
		return nil, err
	}
	s.env, err = newEnvironment(cfg.Environment)
	if err != nil {
		return nil, err
	}
	s.tracks, s.watch, err = trackingOf(cfg)
	if err != nil {
		return nil, err
	}
	s.metrics, err = newMetrics(cfg.Metrics)
	if err != nil {
		return nil, err
	}
	s.models, err = connectModels(ctx, cfg)
	if err != nil {
		return nil, err
	}
	s.person.approve, s.person.patience = cfg.Approve, cmp.Or(cfg.ApprovalTimeout, DefaultApprovalTimeout)
	s.blindSpots.log = cfg.Logger
	s.blindSpots.guarded = s.chain.handles(onToolCall) || s.chain.handles(onToolResult)
	s.routes = s.newRoutes()
	return s, nil
}

// Intercepts reports whether the server has any interceptor. If it has none, a
// harness needs no hooks.
func (s *Server) Intercepts() bool { return len(s.chain) > 0 }

// Open starts a rollout and runs OnStart. If that fails, the session has ended
// already. Every session must be sealed.
func (s *Server) Open(ctx context.Context, opts Options) (*Session, error) {
	tracker := files.TrackerOf(ctx)
	succession := opts.succeed(tracker != nil)
	chosen, err := s.models.choose(opts)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrInvalidOptions, err)
	}
	if err := opts.complete(cmp.Or(chosen[""].alias, chosen[""].Name)); err != nil {
		return nil, fmt.Errorf("%w: %w", ErrInvalidOptions, err)
	}
	profile, err := opts.profile()
	if err == nil {
		err = s.validate(opts, profile)
	}
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrInvalidOptions, err)
	}
	if s.tracks && tracker == nil {
		return nil, fmt.Errorf("%w: this server tracks files, which it can do only for an agent that it runs in a sandbox itself", ErrInvalidOptions)
	}
	if err := s.reserve(); err != nil {
		return nil, err
	}
	defer s.opens.Done()
	session, err := s.newSession(opts, profile, chosen, tracker, succession)
	s.mu.Lock()
	s.opening--
	if err == nil {
		s.sessions[opts.ID] = session
	}
	s.mu.Unlock()
	if err != nil {
		return nil, err
	}
	s.metrics.open.Inc()

	if s.chain.handles(onStart) || s.env != nil || session.tracked || succession != nil {
		defer context.AfterFunc(ctx, func() {
			session.end(ending.Stopped.Because("cancelled while starting"))
		})()
		session.transact(func() {
			if !session.endOn(session.dialogue.start()) && succession != nil && succession.Over {
				session.setEnding(succession.Ending, true)
			}
		})
	}
	return session, nil
}

func (s *Server) warnOnce(message string) {
	if _, said := s.warned.LoadOrStore(message, true); !said {
		s.cfg.Logger.Warn().Msg(message)
	}
}

func (s *Server) reserve() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.closed:
		return ErrClosed
	case len(s.sessions)+s.opening >= s.cfg.MaxRollouts:
		return fmt.Errorf("%w: the limit is %d; seal some, or raise --max-rollouts", ErrTooManyRollouts, s.cfg.MaxRollouts)
	}
	s.opening++
	s.opens.Add(1)
	return nil
}

var validID = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._-]*$`)

// complete fills in the defaults and checks the rest.
func (o *Options) complete(model string) error {
	if o.ID == "" {
		o.ID = uuid.NewString()
	}
	if o.Started.IsZero() {
		o.Started = time.Now()
	}
	o.Model, o.Enforce = cmp.Or(o.Model, model), cmp.Or(o.Enforce, Withhold)
	switch {
	case len(o.ID) > 128 || !validID.MatchString(o.ID):
		return fmt.Errorf("the id %q must be 1 to 128 letters, digits, dots, dashes or underscores", o.ID)
	case o.Enforce != Withhold && o.Enforce != Hook && o.Enforce != HookOnceSeen:
		return fmt.Errorf("enforce is %q; use hook or withhold", o.Enforce)
	case o.MaxTurns < 0 || o.MaxTokensTotal < 0 || o.Timeout < 0:
		return errors.New("a limit is negative; use 0 for none")
	case len(o.Task) > 0 && !json.Valid(o.Task), len(o.Metadata) > 0 && !json.Valid(o.Metadata):
		return errors.New("the task and the metadata must be JSON")
	}
	if r := o.Replay; r != nil {
		if r.Trace == nil {
			return errors.New("a replay needs a trace")
		}
		if n := len(r.Trace.Replies()); r.Turns < 0 || r.Turns > n {
			return fmt.Errorf("rollout %s has %d turns, so %d cannot be replayed", r.Trace.ID, n, r.Turns)
		}
		if !r.Resume {
			o.ForkedFrom = &trace.ForkPoint{ID: r.Trace.ID, Turn: r.Turns}
		}
	}
	return dialect.CheckSampling(o.Sampling)
}

// profile returns that of the rollout's agent. A harness written in Go may have any name.
func (o *Options) profile() (*agent.Profile, error) {
	if o.Profile != "" {
		return agent.Require(o.Profile)
	}
	p, err := agent.Find(o.Harness)
	return cmp.Or(p, agent.Generic), err
}

// maxTimeout keeps a deadline from overflowing.
const maxTimeout = math.MaxInt64 / 2

func (s *Server) newSession(opts Options, profile *agent.Profile, chosen map[string]*model, tracker files.Tracker, succession *succession) (*Session, error) {
	rec, err := s.cfg.Store.Begin(opts.Header)
	if err != nil {
		return nil, fmt.Errorf("begin rollout: %w", err)
	}
	used := &timeUse{clock: relay{clock: s.clocks.of(chosen)}, anyModel: s.clocks.of(s.models)}
	used.began = used.now()
	session := &Session{
		server: s, opts: opts, profile: profile, key: s.key(opts.ID), rec: rec, idle: time.Now(), time: used,
		log:      s.cfg.Logger.With().Str("rollout", opts.ID).Logger(),
		reader:   dialect.Reader{ForChat: !chosen[""].Native},
		samplers: newSamplers(chosen, opts, used),
	}
	rollout := &Rollout{Header: opts.Header, Workspace: opts.Workspace, Workdir: cmp.Or(opts.Workdir, profile.Workdir), Home: opts.Home, tools: profile.Tools()}
	rollout.ctx, session.endRollout = context.WithCancel(context.Background())
	session.ctx, session.cancel = context.WithCancel(context.Background())
	session.rollout = rollout
	session.dialogue, session.tracked = newDialogue(session, rollout, tracker, succession), tracker != nil
	if opts.Timeout > 0 {
		session.timeOutAt(used.began + min(opts.Timeout, maxTimeout))
	}
	return session, nil
}

func (s *Server) key(id string) string {
	mac := hmac.New(sha256.New, []byte(s.secret))
	mac.Write([]byte(id))
	return "sk-interpose-" + hex.EncodeToString(mac.Sum(nil)[:20])
}

// Session returns the rollout with this ID, until it is sealed.
func (s *Server) Session(id string) (*Session, bool) {
	s.mu.RLock()
	defer s.mu.RUnlock()
	session, ok := s.sessions[id]
	return session, ok
}

// Sessions returns the rollouts that are not sealed, in no order.
func (s *Server) Sessions() []*Session {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return slices.Collect(maps.Values(s.sessions))
}

func (s *Server) forget(session *Session, end trace.Ending) {
	s.mu.Lock()
	delete(s.sessions, session.ID())
	s.mu.Unlock()
	s.metrics.open.Dec()
	s.metrics.rollouts.WithLabelValues(string(end.Status), string(end.Cause)).Inc()
}

// Close refuses new rollouts, and seals the open ones as interrupted unless they
// have an ending. It does not close the store.
func (s *Server) Close(ctx context.Context) error {
	s.mu.Lock()
	s.closed = true
	s.mu.Unlock()
	interrupted := ending.Stopped.Because("interpose was stopped").Ending()
	for _, session := range s.Sessions() {
		session.End(interrupted)
	}
	s.opens.Wait()

	sessions := s.Sessions()
	errs := make([]error, len(sessions))
	var wg sync.WaitGroup
	for i, session := range sessions {
		wg.Go(func() { _, errs[i] = session.Seal(ctx, interrupted) })
	}
	wg.Wait()
	s.blindSpots.warnIfNoCalls()
	s.models.close()
	return cmp.Or(errs...)
}
