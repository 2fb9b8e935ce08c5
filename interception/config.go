// Package interception is the proxy between an agent harness and its model.
//
// A [Server] hosts any number of rollouts on one listener. Each is a [Session],
// with its own path and key, under which it speaks the Chat Completions,
// Messages, Responses and Gemini APIs and the /tool protocol. Whatever crosses is put
// to a chain of [Interceptor] values, and is committed to the store before the
// harness sees it.
//
// The session keeps two histories: the one that the harness re-sends with each
// request, and the one that the model is sent, which is the trace. turn.go
// holds one turn from top to bottom.
package interception

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/rs/zerolog"

	"github.com/interpose/interpose/storage"
	"github.com/interpose/interpose/trace"
)

// The values that a zero field of [Config] stands for.
const (
	DefaultKeepAlive   = 60 * time.Second
	DefaultMaxBody     = 64 << 20
	DefaultMaxRollouts = 100_000
	DefaultMaxInFlight = 256

	DefaultApprovalTimeout = 5 * time.Minute
)

// Config is what all rollouts of a [Server] share.
type Config struct {
	// Store records the rollouts. It is required, and the caller closes it.
	Store *storage.Store
	// Model is the default. If its Name is a key of Models, that model is the default instead.
	Model Model
	// Models holds further models, by the names that [Options] choose them by. Each has its
	// own pause and version. One whose Name is empty is asked for by its key.
	Models       map[string]Model
	Interceptors []Interceptor
	// Environment, if not nil, gives every rollout tools, a user or rewards.
	Environment *Environment
	// Approve, if not nil, is given each [Ask]. The call is denied if there is no
	// answer within ApprovalTimeout.
	Approve         Approver
	ApprovalTimeout time.Duration
	// TrackFiles records what each call does to the workspace, the agent's home and /tmp. Watch holds
	// globs of files whose every use is reported, and implies TrackFiles. See docs/files.md.
	TrackFiles bool
	Watch      []string
	// FailureRewards gives a fixed reward, in place of none, to rollouts that
	// fail with these causes. It is for faults that a policy can bring about.
	FailureRewards map[trace.Cause]float64
	// KeepAlive is how long a streamed request is held in silence. After that
	// the stream starts, with keep-alive events until the whole reply is there.
	KeepAlive time.Duration
	// MaxBody limits a request body, in bytes.
	MaxBody int64
	// MaxRollouts limits the rollouts that are open at once.
	MaxRollouts int
	// MaxInFlight limits the requests of one rollout that are served at once.
	MaxInFlight int
	// Logger logs nothing if it is the zero value.
	Logger zerolog.Logger
	// Metrics, if not nil, is where the server registers its metrics.
	Metrics prometheus.Registerer
}

// Enforce says how a call is kept from running.
type Enforce string

const (
	// Withhold leaves a blocked call out of the reply. It works on any harness.
	Withhold Enforce = "withhold"
	// Hook delivers the call and tells the harness, when it asks /tool, not to run it.
	Hook Enforce = "hook"
	// HookOnceSeen is Withhold until the harness has asked /tool once, and Hook
	// from then on. It is for agents that skip a misconfigured hook in silence.
	HookOnceSeen Enforce = "hook-once-seen"
)

// Options describes one rollout.
type Options struct {
	// Header goes into the trace. The server sets ID, Model and Started if they are empty.
	trace.Header
	// Workspace is passed on as [Rollout.Workspace].
	Workspace string
	// Workdir and Home are passed on as [Rollout.Workdir] and [Rollout.Home].
	Workdir, Home string
	// Profile names the agent, by the name of its harness or the path of a profile
	// file. If empty, that is the header's Harness, or else the agent that a request identifies.
	Profile string
	// Enforce is [Withhold] if empty.
	Enforce Enforce
	// NamedModel chooses one of [Config.Models] in place of the default. AgentModels does so
	// for the requests of single agents, by the names that they give in X-Interpose-Agent.
	NamedModel  string
	AgentModels map[string]string
	// Sampling is imposed on every request, whatever the harness asks for.
	Sampling Sampling
	// MaxTurns limits the replies that are sampled, hidden ones included, and
	// MaxTokensTotal the sum of their prompt and completion tokens. The first
	// model call that finds a limit reached ends the rollout as truncated. Zero
	// means no limit.
	MaxTurns       int
	MaxTokensTotal int
	// Timeout ends the rollout with that status. Time for which one of its models is
	// paused, or a person is being asked, does not count. Zero means never.
	Timeout time.Duration
	// Replay, if not nil, starts the rollout from a recorded one.
	Replay *Replay
	// ScoredByCaller keeps [Session.Seal] from storing scores. It is for a caller with
	// further scores, who stores all at once: those of [trace.Trace.CreditScores] and
	// of [Environment.Score] too. That caller then calls [Session.Release].
	ScoredByCaller bool
}
