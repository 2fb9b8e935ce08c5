package interception

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/interpose/interpose/internal/agent"
	"github.com/interpose/interpose/internal/dialect"
	"github.com/interpose/interpose/internal/replay"
	"github.com/interpose/interpose/internal/schema"
	"github.com/interpose/interpose/trace"
)

// Environment is what a task has besides its agent: tools, a user and rewards. The
// server plays the tools and the user itself, in turns that the harness never sees.
// They and the interceptors share [Rollout.State]. Each part may be left out.
//
// Tools and the user run as an [Interceptor] does: one at a time for a rollout, and
// with a receipt. An error, a panic or a timeout fails the rollout, with no reward.
type Environment struct {
	Tools []Tool
	User  *User
	// Score judges a sealed rollout that neither failed nor was interrupted, while its
	// State is still there. ScoreName is the name of its main score, which a fault is
	// recorded under. Until it has run, the rollout has no reward but a fixed one.
	Score     func(context.Context, *Rollout, *trace.Trace) ([]trace.Score, error)
	ScoreName string
	// GroupScorers judge whole groups. A rollout has no reward until they have: see ScoreGroup in package rollout.
	GroupScorers []GroupScorer

	// Save returns a rollout's state as JSON, or nil if it has none. It is called after
	// every run of an interceptor, a tool or the user, and each change is stored.
	// A fork gets the state of its turn through Restore, after OnStart. It is refused
	// if Save is nil, or had failed at that turn.
	Save    func(*Rollout) (json.RawMessage, error)
	Restore func(*Rollout, json.RawMessage) error
}

// Tool is offered to the model beside the agent's own. Its calls and results pass the
// interceptors like any other.
type Tool struct {
	Name, Description string
	// Parameters is the JSON Schema of the arguments. If nil, any object will do. The
	// model is told of arguments that do not fit, and Run never sees those.
	Parameters json.RawMessage
	// Timeout bounds each run. Zero means [DefaultTimeout].
	Timeout time.Duration
	// Run returns a [ToolMessage] with the result, or a [Terminate]. It may add [Reward] and [Mask].
	Run func(context.Context, *Call) ([]Action, error)
}

// User answers the agent each time that it has finished a turn of the conversation.
type User struct {
	// Name identifies it in receipts, and is "user" if empty.
	Name string
	// Timeout bounds each run. Zero means [DefaultTimeout].
	Timeout time.Duration
	// Reply returns a [Continue] with what the user says next, or none to let the agent
	// stop. [MaxContinues] does not apply. It may add [Reward], [Mask] and [Terminate].
	Reply func(context.Context, *Response) ([]Action, error)
}

// GroupScorer judges the rollouts of a finished group together, as one that ranks them does.
type GroupScorer struct {
	// Name and Weight are those of its scores. With the weight 0 they are a metric.
	Name   string
	Weight float64
	// Score returns a score for each trace, in order, of which the Value and the Note count.
	// The traces have no token ids. Score is called concurrently, and must return when the
	// context is done. An error leaves the whole group with no reward.
	Score func(context.Context, []*trace.Trace) ([]trace.Score, error)
}

// environment is an [Environment] that has been checked.
type environment struct {
	Environment
	tools map[string]servedTool
	// offer declares the tools to the model.
	offer []dialect.Function
}

type servedTool struct {
	Tool
	arguments *schema.Schema
}

// newEnvironment returns nil for nil.
func newEnvironment(given *Environment) (*environment, error) {
	switch {
	case given == nil:
		return nil, nil
	case given.User != nil && (given.User.Reply == nil || given.User.Timeout < 0):
		return nil, errors.New("the environment's User needs a Reply, and a Timeout of 0 or more")
	case given.Score != nil && given.ScoreName == "":
		return nil, errors.New("the environment's Score needs a ScoreName")
	case (given.Save == nil) != (given.Restore == nil):
		return nil, errors.New("the environment needs both Save and Restore, or neither")
	}
	env := &environment{Environment: *given, tools: map[string]servedTool{}}
	for _, tool := range given.Tools {
		if err := env.add(tool); err != nil {
			return nil, fmt.Errorf("the environment's tool %q: %w", tool.Name, err)
		}
	}
	return env, nil
}

func (e *environment) add(tool Tool) error {
	if _, taken := e.tools[tool.Name]; taken {
		return errors.New("two tools have this name; rename one")
	}
	if tool.Run == nil || tool.Timeout < 0 {
		return errors.New("it needs a Run, and a Timeout of 0 or more")
	}
	arguments, err := schema.Compile(tool.Parameters)
	if err != nil {
		return err
	}
	function, err := dialect.NewFunction(tool.Name, tool.Description, tool.Parameters)
	if err != nil {
		return err
	}
	e.tools[tool.Name], e.offer = servedTool{tool, arguments}, append(e.offer, function)
	return nil
}

// acts reports whether the environment, which may be nil, takes part in conversations.
func (e *environment) acts() bool { return e != nil && (len(e.tools) > 0 || e.User != nil) }

// clash returns an error if has is true of the name of one of the environment's tools.
func (e *environment) clash(has func(name string) bool) error {
	for _, tool := range e.Tools {
		if has(tool.Name) {
			return fmt.Errorf("the agent has a tool named %q, and so has the environment; rename the environment's", tool.Name)
		}
	}
	return nil
}

// Environment returns [Config.Environment].
func (s *Server) Environment() *Environment { return s.cfg.Environment }

// Validate says why [Server.Open] would refuse these options: they name a model that the server
// lacks, the agent has a tool of the same name as the environment, or a fork's state cannot be restored.
func (s *Server) Validate(opts Options) error {
	if _, err := s.models.choose(opts); err != nil {
		return err
	}
	if s.env == nil && opts.Replay == nil {
		return nil
	}
	profile, err := opts.profile()
	if err != nil {
		return err
	}
	return s.validate(opts, profile)
}

func (s *Server) validate(opts Options, profile *agent.Profile) error {
	if s.env != nil {
		if err := s.env.clash(profile.HasTool); err != nil {
			return err
		}
	}
	r := opts.Replay
	if r == nil || r.Trace == nil {
		return nil
	}
	if s.env == nil && replay.HadEnvironment(r.Trace) {
		return fmt.Errorf("rollout %.8s had an environment, and cannot be replayed without one; give --environment", r.Trace.ID)
	}
	state, err := replay.StateAt(r.Trace, r.Turns, r.Live)
	if err == nil && state != nil && s.env.Restore == nil {
		return fmt.Errorf("rollout %.8s has a state, and the environment has no Restore", r.Trace.ID)
	}
	return err
}
