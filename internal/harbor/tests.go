package harbor

import (
	"archive/tar"
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"path"
	"time"

	"github.com/interpose/interpose/internal/proc"
	"github.com/interpose/interpose/internal/sandbox"
	"github.com/interpose/interpose/internal/tasks"
	"github.com/interpose/interpose/internal/timelimit"
)

// outcome is what came of one step. With err there is no reward.
type outcome struct {
	reward tasks.Reward
	output string
	err    error
}

// test runs the current step's tests. last says that the agent will not work again.
func (t *Trial) test(ctx context.Context, last bool) outcome {
	step, _ := t.Step()
	if t.lingering {
		settle(ctx)
	}
	if err := t.environment.check(ctx); err != nil {
		return outcome{err: err}
	}
	last = last && !t.SpareProcesses
	if step.Tests.Separate != nil {
		return t.testSeparately(ctx, step.Tests, last)
	}
	problems := t.collect(ctx, step.Tests.Collect, true) + t.collect(ctx, step.Tests.Collect, false)
	t.environment.network.Store(&step.Tests.Network)
	done := t.runTests(ctx, t.environment.main(), step.Tests, verifying{secluded: true, linger: !last})
	done.output = problems + done.output
	return done
}

// collect runs the hooks of the main service, or those of the others. As in Harbor, one that
// fails stops nothing. It returns what went wrong, for the note.
func (t *Trial) collect(ctx context.Context, hooks []tasks.Collect, ofMain bool) (problems string) {
	for _, hook := range hooks {
		if (hook.Service == tasks.MainService) != ofMain {
			continue
		}
		command := sandbox.Shell(hook.Command)
		command.User = hook.User
		ctx, cancel := timelimit.With(ctx, hook.Timeout)
		result, err := t.environment.service(hook.Service).run(ctx, command)
		cancel()
		if err := cmp.Or(err, result.Failure()); err != nil {
			problems += fmt.Sprintf("verifier.collect in %s: %v\n", hook.Service, err)
		}
	}
	return problems
}

// testSeparately runs the tests in containers of their own, which get only the artifacts.
func (t *Trial) testSeparately(ctx context.Context, tests tasks.Tests, last bool) outcome {
	problems := t.collect(ctx, tests.Collect, true)
	if last { // so that the agent has no part in what the other services report
		if err := t.Box().Kill(); err != nil {
			return outcome{err: err}
		}
	}
	problems += t.collect(ctx, tests.Collect, false)

	verifier := &environment{}
	defer verifier.close()
	if err := t.prepareVerifier(ctx, verifier, tests); err != nil {
		return outcome{output: problems, err: fmt.Errorf("the verifier's environment: %w", err)}
	}
	verifier.network.Store(&tests.Network)
	done := t.runTests(ctx, verifier.main(), tests, verifying{})
	done.output = problems + done.output
	return done
}

func (t *Trial) prepareVerifier(ctx context.Context, verifier *environment, tests tasks.Tests) error {
	ctx, cancel := timelimit.With(ctx, t.SetupTimeout)
	defer cancel()
	networks := []tasks.Network{tests.Separate.Network, tests.Network}
	if err := verifier.open(ctx, t, *tests.Separate, t.verifierSpec(tests), networks); err != nil {
		return err
	}
	if err := verifier.start(ctx, *tests.Separate); err != nil {
		return err
	}
	for _, artifact := range tests.Artifacts {
		if err := copyArtifact(ctx, artifact, t.environment.service(artifact.Service).box, verifier.main().box); err != nil {
			return fmt.Errorf("the artifact %s: %w", artifact.Path, err)
		}
	}
	return nil
}

// verifying says how the tests stand to the other processes of their box.
type verifying struct{ secluded, linger bool }

// outputFile is where Harbor has the tests' output, and so where some tests read it.
const outputFile = "test-stdout.txt"

// runTests puts the tests into a service's box, runs them, and reads what they wrote.
func (t *Trial) runTests(ctx context.Context, s *service, tests tasks.Tests, how verifying) outcome {
	ctx, cancel := timelimit.With(ctx, 2*t.SetupTimeout+t.testLimit(tests))
	defer cancel()
	if err := t.placeTests(ctx, s.box, tests, how.secluded); err != nil {
		return outcome{err: err}
	}
	command := sandbox.Shell(fmt.Sprintf("%s/test.sh >%s/%s 2>&1", testsDir, rewardsDir, outputFile), tests.Env...)
	command.User, command.Secluded, command.Linger = tests.User, how.secluded, how.linger
	limited, stop := timelimit.With(ctx, t.testLimit(tests))
	result, err := s.box.Run(limited, s.command(command))
	stop()

	written := rewardFiles{s.box, how.secluded}
	result.Output += written.output(ctx)
	done := outcome{output: result.Output, err: cmp.Or(err, result.Killed())}
	if done.err == nil {
		done.reward, done.err = written.reward(ctx, result)
	}
	return done
}

func (t *Trial) testLimit(tests tasks.Tests) time.Duration {
	return cmp.Or(tests.Timeout, t.TestTimeout)
}

func (t *Trial) placeTests(ctx context.Context, box sandbox.Box, tests tasks.Tests, secluded bool) error {
	fresh := []string{rewardsDir}
	if secluded && len(t.Plan.Steps) > 1 { // an earlier step's tests may be there
		fresh = append(fresh, testsDir)
	}
	for _, dir := range fresh {
		if err := sandbox.Send(ctx, box, sandbox.Upload{Place: sandbox.Place{Path: dir, Secluded: secluded}, Replace: true}, emptyFolder); err != nil {
			return err
		}
	}
	if len(tests.Folders) == 0 {
		err := sandbox.Succeed(ctx, box, sandbox.Command{Args: []string{"chmod", "+x", testsDir + "/test.sh"}, User: "0", Linger: true})
		if err != nil {
			return fmt.Errorf("the verifier's image must have %s/test.sh: %w", testsDir, err)
		}
	}
	for _, dir := range tests.Folders {
		to := sandbox.Upload{Place: sandbox.Place{Path: testsDir, Secluded: secluded}}
		if err := upload(ctx, box, to, folder{path: dir, ignoring: true}); err != nil {
			return err
		}
	}
	return nil
}

// rewardFiles reads what tests have written.
type rewardFiles struct {
	box      sandbox.Box
	secluded bool
}

// read copies the file of this name to w, and reports whether there is such a plain file.
func (f rewardFiles) read(ctx context.Context, name string, limit int64, w io.Writer) (found bool, err error) {
	err = sandbox.Receive(ctx, f.box, sandbox.Place{Path: path.Join(rewardsDir, name), Secluded: f.secluded}, func(r io.Reader) error {
		archive := tar.NewReader(r)
		header, err := archive.Next()
		switch {
		case errors.Is(err, io.EOF):
			return nil
		case err != nil:
			return err
		case header.Typeflag != tar.TypeReg || header.Size > limit:
			return fmt.Errorf("%s is not a plain file of at most %d bytes", name, limit)
		}
		found = true
		_, err = io.Copy(w, archive)
		return err
	})
	return found, err
}

// maxOutput is the size in bytes of the longest output of tests that is read for its end.
const maxOutput = 1 << 30

func (f rewardFiles) output(ctx context.Context) string {
	kept := proc.NewOutput(sandbox.OutputLimit)
	if _, err := f.read(ctx, outputFile, maxOutput, kept); err != nil {
		return fmt.Sprintf("[%v]\n", err)
	}
	return kept.String()
}

func (f rewardFiles) reward(ctx context.Context, result sandbox.Result) (tasks.Reward, error) {
	for _, name := range []string{"reward.json", "reward.txt"} {
		var text bytes.Buffer
		found, err := f.read(ctx, name, tasks.MaxReward, &text)
		if err != nil {
			return tasks.Reward{}, err
		}
		if found {
			return tasks.ParseReward(text.Bytes())
		}
	}
	return tasks.Reward{}, fmt.Errorf("test.sh wrote no reward.json or reward.txt in %s; %s", rewardsDir, result)
}
