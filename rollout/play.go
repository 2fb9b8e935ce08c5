package rollout

import (
	"archive/tar"
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net/http"
	"path"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/interpose/interpose/harnesses"
	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/internal/dialect"
	"github.com/interpose/interpose/internal/ending"
	"github.com/interpose/interpose/internal/redact"
	"github.com/interpose/interpose/internal/sandbox"
	"github.com/interpose/interpose/internal/standin"
	"github.com/interpose/interpose/internal/tasks"
	"github.com/interpose/interpose/trace"
)

// player is a harness at work on a site.
type player struct {
	*site
	harness harnesses.Harness
	session *interception.Session
	model   string
	// begun says that a process of the agent has been started.
	begun bool
	// called says that the agent has posted something to its server.
	called atomic.Bool
}

// play lets the harness do the task, until it is done or fails, or the session ends.
// Afterwards no process is left, but for those that the task keeps for its tests.
func (s *site) play(ctx context.Context, harness harnesses.Harness, session *interception.Session) trace.Ending {
	opened, err := s.cfg.Store.Summary(s.id)
	if err != nil {
		return failure(ctx, ending.StoreFailed, err)
	}
	if s.lease != nil && s.cfg.Server.Intercepts() {
		if err := s.send(ctx); err != nil { // what on_start has written
			return failure(ctx, ending.SandboxFailed, err)
		}
	}
	if harness.Info().NoProcess {
		return s.chat(ctx, session, cmp.Or(opened.Model, dialect.AnyModel))
	}
	p := &player{site: s, harness: harness, session: session, model: opened.Model}
	s.box.Serve(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Method == http.MethodPost {
			p.called.Store(true)
		}
		if err := s.fetchForInterceptors(ctx); err != nil {
			session.End(failure(ctx, ending.SandboxFailed, err))
		}
		session.ServeHTTP(w, r)
	}))
	stop := context.AfterFunc(ctx, func() { session.End(interrupted) })
	defer stop()

	end := p.playSteps(ctx)
	status := cmp.Or(session.Ending(), &end).Status
	// With KeepProcesses, the seal may yet find that a failure is to be scored.
	if !s.task.KeepProcesses || status == trace.Terminated || status == trace.Interrupted {
		err = s.kill()
	}
	err = cmp.Or(err, s.fetchForInterceptors(ctx))
	if err != nil && end.Status != trace.Failed {
		return failure(ctx, ending.SandboxFailed, err)
	}
	return end
}

// playSteps gives the agent each step of a Harbor task in turn. Any other task is one step.
func (p *player) playSteps(ctx context.Context) trace.Ending {
	for {
		end := p.playStep(ctx)
		goesOn := end.Status == trace.Completed || end.Status == trace.Timeout
		if p.trial == nil || !goesOn || p.session.Ending() != nil {
			return end
		}
		if !p.trial.Advance(ctx, end.Reason) {
			return end
		}
	}
}

// playStep ends as a timeout if the step has a limit of its own, and that passes.
func (p *player) playStep(ctx context.Context) trace.Ending {
	alive, kill := context.WithCancel(context.WithoutCancel(ctx))
	defer kill()
	if p.session.Ending() != nil { // an interceptor may end it before it starts
		kill()
	}
	go func(over <-chan struct{}) {
		select {
		case <-p.session.Done():
			kill()
		case <-over:
		}
	}(alive.Done())
	step := p.step()
	if step.Name != "" {
		var done func()
		alive, done = p.session.Part(alive, step.Agent.Timeout)
		defer done()
	}

	var report *ending.Report
	switch p.harness {
	case standin.Nothing:
		report = ending.Finished.Because("")
	case standin.Solution:
		report = p.solve(alive)
	default:
		report = p.runAgent(alive)
	}
	switch {
	case ctx.Err() != nil:
		return interrupted
	case errors.Is(context.Cause(alive), context.DeadlineExceeded):
		return ending.Deadline.Because(fmt.Sprintf("still running after %s", step.Agent.Timeout)).Ending()
	}
	report.Reason = redact.Secrets(report.Reason, append(p.secrets(), p.session.Key())...)
	return report.Ending()
}

// step returns the step that the agent is at. It has no name in a task without steps.
func (p *player) step() tasks.Step {
	if p.trial == nil {
		return tasks.Step{}
	}
	step, _ := p.trial.Step()
	return step
}

// stepsHaveLimits reports whether the task limits the agent in each of its steps, and so needs no limit of ours.
func (s *site) stepsHaveLimits() bool {
	unlimited := func(step tasks.Step) bool { return step.Agent.Timeout == 0 }
	return s.trial != nil && !slices.ContainsFunc(s.trial.Plan.Steps, unlimited)
}

// secrets returns what the task has taken from this process, and no reason may quote.
func (s *site) secrets() []string {
	if s.trial == nil {
		return nil
	}
	return s.trial.Secrets()
}

// solve runs the task's solution. As in Harbor, only the tests say whether that worked.
func (p *player) solve(ctx context.Context) *ending.Report {
	var result sandbox.Result
	var err error
	if p.trial != nil {
		result, err = p.trial.Solve(ctx)
	} else {
		solution := sandbox.Shell(p.task.Solution)
		solution.Linger = true
		result, err = p.box.Run(ctx, solution)
	}
	if err != nil {
		return ending.SandboxFailed.For(err, err.Error())
	}
	p.printed = result.Output
	if result.Code != 0 {
		return ending.Finished.Because(fmt.Sprint("the solution ended with ", result))
	}
	return ending.Finished.Because("")
}

// runAgent runs the harness's processes in turn, until one fails.
func (p *player) runAgent(ctx context.Context) *ending.Report {
	died := func(err error) *ending.Report { return ending.AgentDied.For(err, p.hint(err).Error()) }
	told := p.told()
	processes, err := p.harness.Processes(told)
	if err != nil {
		return died(err)
	}
	p.called.Store(false)
	for _, process := range processes {
		result, err := p.runProcess(ctx, process, told.Home)
		if _, unstarted := errors.AsType[sandbox.StartError](err); unstarted {
			return died(err)
		}
		if err != nil {
			return ending.SandboxFailed.For(err, err.Error())
		}
		if result.Limit != "" && p.called.Load() {
			return ending.OwnLimit.Because(fmt.Sprintf("the sandbox met its limit on %s, and %s ended with %s", result.Limit, p.harness.Info().Name, result))
		}
		if result.Code != 0 {
			return died(fmt.Errorf("%s: %s", p.harness.Info().Name, result))
		}
	}
	if !p.called.Load() { // what it left would be scored as the policy's work
		return died(errors.New("the agent exited without calling the model: does it use $OPENAI_BASE_URL or $ANTHROPIC_BASE_URL?"))
	}
	return ending.Finished.Because("")
}

// told returns what the harness is told of the current step.
func (p *player) told() harnesses.Rollout {
	inside := p.box.Inside()
	told := harnesses.Rollout{
		URL: inside.URL + p.session.Path(), Key: p.session.Key(), Model: p.model,
		Workspace: inside.Dir, Home: inside.Home, Self: inside.Program,
		Hooks: p.cfg.Server.Intercepts() || p.tracked, System: p.task.System, History: p.task.History, Turns: p.task.Turns,
	}
	if p.trial == nil {
		return told
	}
	told.MCPServers, told.Skills = p.trial.Plan.MCPServers, p.trial.Plan.Skills
	if step, index := p.trial.Step(); index > 0 {
		// A new conversation, in a folder that no tool has seen.
		told.Home, told.History, told.Turns = path.Join(inside.Home, rand.Text()), nil, []trace.Content{trace.Text(step.Prompt)}
	}
	return told
}

func (p *player) runProcess(ctx context.Context, process harnesses.Process, home string) (sandbox.Result, error) {
	if len(process.Files) > 0 || p.trial != nil {
		to := sandbox.Upload{Place: sandbox.Place{Path: home}, Owned: true}
		if p.trial != nil {
			to.User = p.trial.User()
		}
		if err := sandbox.Send(ctx, p.box, to, func(w io.Writer) error { return packFiles(w, process.Files) }); err != nil {
			if p.begun { // a process that the policy has left running can bring this about
				err = sandbox.StartError(err.Error())
			}
			return sandbox.Result{}, err
		}
	}
	p.begun = true
	args := slices.Clone(process.Args)
	for i, arg := range args {
		mounted := func(mount string) bool { return strings.HasPrefix(arg+"/", mount+"/") }
		if slices.ContainsFunc(p.harness.Info().Mounts, mounted) {
			args[i] = p.box.Inside().AgentRoot + arg
		}
	}
	return p.run(ctx, sandbox.Command{Args: args, Env: process.Env, Stdin: process.Stdin, Linger: true})
}

// packFiles writes the archive of a process's files, with each folder that they are in, so that it has an owner too.
func packFiles(w io.Writer, files map[string][]byte) error {
	archive := tar.NewWriter(w)
	folder := func(name string) error {
		return archive.WriteHeader(&tar.Header{Typeflag: tar.TypeDir, Name: name, Mode: 0o755})
	}
	errs := []error{folder(".")}
	for name, data := range files {
		for dir := path.Dir(name); dir != "." && dir != "/"; dir = path.Dir(dir) {
			errs = append(errs, folder(dir))
		}
		errs = append(errs, archive.WriteHeader(&tar.Header{Name: name, Mode: 0o700, Size: int64(len(data)), ModTime: time.Now()}))
		_, err := archive.Write(data)
		errs = append(errs, err)
	}
	return cmp.Or(append(errs, archive.Close())...)
}
