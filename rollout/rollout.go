package rollout

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"sync/atomic"
	"time"

	"github.com/google/uuid"

	"github.com/interpose/interpose/harnesses"
	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/internal/ending"
	"github.com/interpose/interpose/internal/redact"
	"github.com/interpose/interpose/internal/sandbox"
	"github.com/interpose/interpose/internal/workspace"
	"github.com/interpose/interpose/trace"
)

const sealRetryDelay = time.Second

// attempt is one rollout from start to score.
func (r *Runner) attempt(ctx context.Context, job Job) (trace.Summary, error) {
	harness := r.harness(job)
	site := &site{Runner: r, id: uuid.NewString(), task: job.Task.spec, hidden: job.Hidden, toKeep: r.cfg.Keep != ""}
	defer site.clear()

	// The set-up comes before the session, so that it uses none of the agent's
	// time. One that fails is still recorded, as is everything from here on.
	var unready error
	if !site.needsNoFiles(harness.Info()) {
		unready = site.prepare(ctx, harness.Info().Mounts)
	}
	record := context.WithoutCancel(ctx)
	session, err := r.cfg.Server.Open(record, site.options(job.Options, harness.Info()))
	if err != nil {
		return trace.Summary{}, err
	}

	var end trace.Ending
	if unready != nil {
		end = failure(ctx, ending.SandboxFailed, unready)
	} else {
		end = site.play(ctx, harness, session)
	}

	// No process of the agent is left. If the session ended first, its ending stands.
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
		summary, err = site.score(ctx, summary, site.taskScorers())
	}
	site.keep(workspace.Move)
	return summary, err
}

// options completes a job's options. The task goes to the trace, the interceptors
// and the scorers; the harness is told only its prompts.
func (s *site) options(opts interception.Options, harness harnesses.Info) interception.Options {
	opts.ID, opts.Task, opts.TaskID = s.id, s.task.JSON, cmp.Or(opts.TaskID, s.task.ID)
	opts.Harness, opts.Enforce, opts.Workspace = harness.Name, cmp.Or(opts.Enforce, harness.Enforce), s.workspace
	if limit := s.task.AgentTimeout; limit > 0 {
		opts.Timeout = min(cmp.Or(opts.Timeout, limit), limit)
	}
	opts.Timeout = cmp.Or(opts.Timeout, s.cfg.Timeout)
	return opts
}

// play runs the harness's processes in turn, until one fails or the session ends.
func (s *site) play(ctx context.Context, harness harnesses.Harness, session *interception.Session) trace.Ending {
	opened, err := s.cfg.Store.Summary(s.id)
	if err != nil {
		return failure(ctx, ending.StoreFailed, err)
	}
	if harness.Info().NoProcess {
		return s.chat(ctx, session, cmp.Or(opened.Model, "policy"))
	}
	var called atomic.Bool
	s.box.Serve(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Method == http.MethodPost {
			called.Store(true)
		}
		session.ServeHTTP(w, r)
	}))
	inside := s.box.Inside()
	processes, err := harness.Processes(harnesses.Rollout{
		URL: inside.URL + session.Path(), Key: session.Key(), Model: opened.Model,
		Workspace: inside.Workspace, Home: inside.Home, Self: inside.Program,
		Hooks: s.cfg.Server.Intercepts(), System: s.task.System, History: s.task.History, Turns: s.task.Turns,
	})
	if err != nil {
		return failure(ctx, ending.AgentDied, err)
	}

	alive, kill := context.WithCancel(context.WithoutCancel(ctx))
	defer kill()
	go func() {
		select {
		case <-ctx.Done():
			session.End(interrupted)
		case <-session.Done():
		case <-alive.Done():
		}
		kill()
	}()
	for _, p := range processes {
		select {
		case <-session.Done(): // an interceptor may end it before it starts
			kill()
		default:
		}
		for name, data := range p.Files {
			if err := workspace.Write(sandbox.Home(s.boxDir), name, data, 0o700); err != nil {
				return failure(ctx, ending.SandboxFailed, err)
			}
		}
		result, err := s.box.Run(alive, sandbox.Command{Args: p.Args, Env: append(s.env(), p.Env...), Stdin: p.Stdin})
		if _, unstarted := errors.AsType[sandbox.StartError](err); unstarted {
			return failure(ctx, ending.AgentDied, s.hint(err))
		} else if err != nil {
			return failure(ctx, ending.SandboxFailed, err)
		}
		if result.Code != 0 {
			return failure(ctx, ending.AgentDied, s.hint(fmt.Errorf("%s: %s", harness.Info().Name, result)), session.Key())
		}
	}
	if !called.Load() { // what it left would be scored as the policy's work
		return failure(ctx, ending.AgentDied, errors.New("the agent exited without calling the model: does it use $OPENAI_BASE_URL or $ANTHROPIC_BASE_URL?"))
	}
	return ending.Finished.Because("").Ending()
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

// scorable reports whether the policy had its chance. It did if it ran out of
// time or tokens: what it had achieved by then counts.
func scorable(s trace.Summary) bool {
	return s.Sealed && s.Status != trace.Failed && s.Status != trace.Interrupted
}
