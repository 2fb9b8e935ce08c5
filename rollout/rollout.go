package rollout

import (
	"cmp"
	"context"
	"time"

	"github.com/google/uuid"

	"github.com/interpose/interpose/harnesses"
	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/internal/ending"
	"github.com/interpose/interpose/internal/redact"
	"github.com/interpose/interpose/internal/workspace"
	"github.com/interpose/interpose/trace"
)

const sealRetryDelay = time.Second

// attempt is one rollout from start to score.
func (r *Runner) attempt(ctx context.Context, job Job) (trace.Summary, error) {
	harness := r.harness(job)
	site := &site{Runner: r, id: uuid.NewString(), task: job.Task.spec, hidden: job.Hidden, toKeep: r.cfg.Keep != ""}
	site.tracked = r.tracks(job)
	defer site.clear()

	// The set-up comes before the session, so that it uses none of the agent's
	// time. One that fails is still recorded, as is everything from here on.
	var unready error
	if !site.needsNoFiles(harness.Info()) {
		unready = site.prepare(ctx, harness)
	}
	record := context.WithoutCancel(ctx)
	session, err := r.cfg.Server.Open(site.withTracker(record, unready == nil), site.options(job.Options, harness.Info()))
	if err != nil {
		return trace.Summary{}, err
	}
	defer session.Release()
	site.ofEnvironment = environmentScorers(r.cfg.Server.Environment(), session)

	var end trace.Ending
	if unready != nil {
		end = failure(ctx, ending.SandboxFailed, unready, site.secrets()...)
	} else {
		end = site.play(ctx, harness, session)
	}
	end = site.unlessHarmed(end, session)

	// If the session ended first, its ending stands.
	summary, err := session.Seal(record, end)
	if err != nil { // once more, or a lock that passes would cost the rollout its scores
		time.Sleep(sealRetryDelay)
		summary, err = session.Seal(record, end)
	}
	if err != nil {
		return summary, err
	}
	if summary.Status == trace.Timeout && summary.Turns == 0 && summary.ForkedFrom == nil {
		r.warnOnce("a rollout ran out of time before its agent called the model, so its score says nothing of the policy; does the agent start?")
	}
	if unready == nil && scorable(summary) {
		summary, err = site.score(ctx, summary, site.taskScorers(), r.cfg.GroupScorers...)
	}
	site.keep(workspace.Move)
	return summary, err
}

// environmentScorers returns the environment's scorer for a session, if it has one.
func environmentScorers(env *interception.Environment, session *interception.Session) []Scorer {
	if env == nil || env.Score == nil {
		return nil
	}
	return []Scorer{{Name: env.ScoreName, Score: func(ctx context.Context, t *trace.Trace, _ string) ([]trace.Score, error) {
		return env.Score(ctx, session.Rollout(), t)
	}}}
}

// options completes a job's options. The task goes to the trace, the interceptors
// and the scorers; the harness is told only its prompts.
func (s *site) options(opts interception.Options, harness harnesses.Info) interception.Options {
	opts.ID, opts.Task, opts.TaskID = s.id, s.task.JSON, cmp.Or(opts.TaskID, s.task.ID)
	opts.Harness, opts.Enforce, opts.Workspace = harness.Name, cmp.Or(opts.Enforce, harness.Enforce), s.workspace
	opts.ScoredByCaller = true
	if s.box != nil {
		opts.Workdir, opts.Home = s.box.Inside().Dir, s.box.Inside().Home
	}
	if limit := s.task.AgentTimeout; limit > 0 {
		opts.Timeout = min(cmp.Or(opts.Timeout, limit), limit)
	}
	if !s.stepsHaveLimits() {
		opts.Timeout = cmp.Or(opts.Timeout, s.cfg.Timeout)
	}
	return opts
}

var interrupted = ending.Stopped.Because("the run was stopped").Ending()

// failure reports err as a failure of this kind, or as a bystander's if err says so,
// unless ctx was cancelled, which breaks things.
func failure(ctx context.Context, kind ending.Kind, err error, secrets ...string) trace.Ending {
	if ctx.Err() != nil {
		return interrupted
	}
	return kind.For(err, redact.Secrets(err.Error(), secrets...)).Ending()
}

func scorable(s trace.Summary) bool { return s.Sealed && ending.Scorable(s.Ending) }
