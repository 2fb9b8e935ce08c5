package interception

import (
	"context"
	"time"

	"github.com/interpose/interpose/internal/agent"
	"github.com/interpose/interpose/internal/conversation"
	"github.com/interpose/interpose/internal/ending"
	"github.com/interpose/interpose/internal/files"
	"github.com/interpose/interpose/internal/replay"
	"github.com/interpose/interpose/storage"
	"github.com/interpose/interpose/trace"
)

// dialogue is all of a rollout that its gate guards: what has been said, and what
// has been decided. Its methods return an ending where the rollout must end, and
// the [Session] gives it that ending.
type dialogue struct {
	// ctx is the session's, and is cancelled by the ending.
	ctx     context.Context
	server  *Server
	opts    *Options
	profile *agent.Profile

	conv     *conversation.Conversation
	judge    judge
	attempts attempts
	last     *lastCall
	// files is nil unless they are tracked.
	files *tracking
	// succession is set if the rollout continues another.
	succession *succession
	// player is set in a replay or a fork, and differences counts what it found.
	player      *replay.Player
	differences int

	// turns counts the replies sampled or being sampled, and tokens their usage.
	turns, tokens int
	// hookSeen is true once the harness has asked /tool about a call.
	hookSeen bool
	// metEnvironment is true once a request has been given the environment.
	metEnvironment bool
	// discarded counts the samples that the server could not parse.
	discarded  int
	modelCalls modelCalls
}

func newDialogue(s *Session, rollout *Rollout, tracker files.Tracker, succession *succession) *dialogue {
	server := s.server
	d := &dialogue{ctx: s.ctx, server: server, opts: &s.opts, profile: s.profile, conv: conversation.New(), attempts: attempts{}, last: &s.last}
	d.conv.KeepDecoded = server.chain.handles(onRequest)
	d.judge = judge{chain: server.chain, conv: d.conv, rollout: rollout, env: server.env, person: &server.person, secrets: append(server.models.keys(), s.key), log: s.log, time: s.time}

	d.files, d.succession = newTracking(d, tracker, s.rec), succession

	r := s.opts.Replay
	if r == nil {
		return d
	}
	cfg := replay.Config{
		Trace: r.Trace, Turns: r.Turns, Live: r.Live, ID: s.opts.ID, Read: server.cfg.Store.Trace,
		Decide: func(call *conversation.Call) *ending.Report { return d.judge.call(d.ctx, call) },
		Inherit: func(receipt trace.Receipt) {
			receipt.Started = time.Now()
			d.judge.receipts = append(d.judge.receipts, receipt)
		},
	}
	cfg.Files, cfg.Profile = server.planFiles(r, tracker != nil), s.profile
	if cfg.Files != nil {
		d.files.plan = cfg.Files
	}
	if succession != nil {
		cfg.Committed, succession.startClock = succession.Committed, s.startClock
	}
	if own := s.samplers.of("").model; r.Live && own.Splice && !own.Frozen {
		cfg.Splicer = own.client
	}
	player, err := replay.New(cfg, d.conv)
	if err != nil {
		s.log.Warn().Msgf("%v; the turns that it inherited go without their tools and usage, unless you merge that rollout into this store", err)
	}
	d.player = player
	d.judge.saved = savedState{state: player.State(), restoring: player.State() != nil}
	return d
}

// start runs OnStart, between the first two looks at the files.
func (d *dialogue) start() *ending.Report {
	if d.succession != nil && d.succession.refusal != nil {
		return d.restart(d.succession.refusal)
	}
	if end := d.files.afterSetup(); end != nil {
		return end
	}
	if end := d.judge.start(d.ctx); end != nil {
		return end
	}
	if end := d.files.afterStart(); end != nil {
		return end
	}
	return d.takeOver()
}

// takeChange returns all that has to be written since it was last called.
func (d *dialogue) takeChange() storage.Change {
	said := d.conv.TakeChanges()
	change := storage.Change{Nodes: said.Nodes, ToolCalls: said.ToolCalls, ModelCalls: d.modelCalls.take(), Receipts: d.judge.receipts}
	change.ToolCalls = append(change.ToolCalls, d.succession.takeLedger()...)
	d.judge.receipts, change.Files = nil, d.files.take()
	if len(change.Receipts) > 0 || len(change.Files) > 0 || d.discarded > 0 {
		change.Metrics = d.judge.rollout.Metrics()
	}
	return change
}

// findings returns what may explain why a harness stopped by itself: its last model
// call, and the record that it was to follow. waitedFor is from [timeUse.atStop].
func (d *dialogue) findings(stop, waitedFor *ending.Report) []*ending.Report {
	last := d.last.endingIfStopped.Load()
	if stop.Kind == ending.AgentDied {
		return []*ending.Report{last, waitedFor}
	}
	found := []*ending.Report{last, waitedFor, d.last.abandoned(), d.missedEnvironment()}
	if d.player != nil {
		found = append(found, d.player.Strayed())
	}
	return found
}

// finish closes the ledger and runs OnEnd. It returns the failure of that, or nil.
func (d *dialogue) finish(ctx context.Context, end trace.Ending) *ending.Report {
	byInterceptor := end.Status == trace.Terminated || end.Cause == trace.CauseInterceptor
	if byInterceptor && d.hookSeen {
		d.refuseUnasked()
	}
	d.server.blindSpots.sealed(d.conv.HasCalls(), d.turns > 0, d.last.hasTools || d.metEnvironment)
	return d.judge.end(ctx, end)
}

// refuseUnasked records as not run the calls that a working hook has yet to ask
// about: it would be refused now.
func (d *dialogue) refuseUnasked() {
	for call := range d.conv.Calls() {
		if call.Hooked && !call.Asked && call.Outcome == trace.Pending {
			call.Outcome = trace.NotRun
			d.conv.Record(call)
		}
	}
}
