package harbor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/url"
	"path"
	"slices"
	"time"

	"github.com/interpose/interpose/internal/compose"
	"github.com/interpose/interpose/internal/sandbox"
	"github.com/interpose/interpose/internal/tasks"
	"github.com/interpose/interpose/internal/timelimit"
)

// Harbor takes seconds to go from one thing to the next, and tasks have come to rely on
// that. So whatever may still be starting is given time.
const (
	// startGrace is how long to wait for a sign that a service may never give.
	startGrace = 10 * time.Second
	// settleTime is how long to wait where there is no sign at all.
	settleTime = time.Second
)

func settle(ctx context.Context) { _ = sleep(ctx, settleTime) }

func sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// service is one open container.
type service struct {
	compose.Service
	box sandbox.Box

	// exited is nil until the service is launched. It is closed when its own command is
	// over for good, and fault then says whether that failed.
	exited chan struct{}
	fault  error
	// printed is that command's output, once exited is closed.
	printed string
}

// run runs a command with the service's user and variables. What it starts lives on.
func (s *service) run(ctx context.Context, c sandbox.Command) (sandbox.Result, error) {
	c.Linger = true
	return s.box.Run(ctx, s.command(c))
}

func (s *service) command(c sandbox.Command) sandbox.Command {
	c.User, c.Env = cmp.Or(c.User, s.User), slices.Concat(s.Env, c.Env)
	return c
}

// idles reports whether the service has no command but the one that Harbor gives to keep a container up.
func (s *service) idles() bool { return s.Name == tasks.MainService && s.Command == nil }

// startedMark is the file by which that command shows that the entry point has got to it.
func (s *service) startedMark() string { return path.Join(s.box.Inside().Home, ".started") }

// args returns the service's own command. It is empty if there is nothing to run.
func (s *service) args() []string {
	image := s.box.Inside().Image
	entrypoint, command := image.Entrypoint, image.Command
	if s.Entrypoint != nil {
		entrypoint, command = s.Entrypoint, nil
	}
	switch {
	case s.Command != nil:
		command = s.Command
	case s.idles() && len(entrypoint) == 0:
		return nil
	case s.idles():
		command = []string{"sh", "-c", ": >" + s.startedMark() + "; sleep infinity"}
	}
	return slices.Concat(entrypoint, command)
}

// keepRunning runs the service's own command, and again as its Restart says, until ctx ends.
func (s *service) keepRunning(ctx context.Context) {
	defer close(s.exited)
	for args := s.args(); len(args) > 0; {
		result, err := s.run(ctx, sandbox.Command{Args: args})
		s.printed = result.Output
		again := s.Restart == "always"
		if s.Restart == "on-failure" {
			again = result.Code != 0
		}
		if err != nil || !again || sleep(ctx, settleTime) != nil {
			if err := cmp.Or(err, result.Failure()); err != nil {
				s.fault = fmt.Errorf("the entry point %q: %w", args[0], err)
			}
			return
		}
	}
}

// failure returns the fault of a service whose command has ended badly.
func (s *service) failure() error {
	select {
	case <-s.exited:
		return s.fault
	default:
		return nil
	}
}

// reach waits until the service has come to a condition.
func (s *service) reach(ctx context.Context, condition compose.Condition) error {
	if condition != compose.Completed {
		_, err := s.ready(ctx)
		return err
	}
	select {
	case <-s.exited:
		return s.fault
	case <-ctx.Done():
		return fmt.Errorf("it has not finished: %w", context.Cause(ctx))
	}
}

// ready waits for the best sign that the service has started, and reports whether that was a sure one.
func (s *service) ready(ctx context.Context) (sure bool, err error) {
	if command, check, ok := s.healthcheck(); ok {
		return true, s.awaitHealth(ctx, command, check)
	}
	if len(s.args()) == 0 {
		return true, nil
	}
	ctx, cancel := context.WithTimeout(ctx, startGrace)
	defer cancel()
	go func() {
		select {
		case <-s.exited:
			cancel()
		case <-ctx.Done():
		}
	}()
	switch {
	case s.idles():
		const wait = `until [ -e "$0" ]; do sleep 0.05 || exit; done`
		_, _ = s.run(ctx, sandbox.Command{Args: []string{"/bin/sh", "-c", wait, s.startedMark()}})
	case len(s.Ports) > 0:
		sure = s.box.Await(ctx, net.JoinHostPort(s.Name, s.Ports[0])) == nil
	}
	return sure, s.failure()
}

// healthcheck returns the service's or else the image's. It has as long to pass as under
// Docker, but is tried more often.
func (s *service) healthcheck() (command sandbox.Command, check tasks.Healthcheck, ok bool) {
	none := &sandbox.Healthcheck{}
	own, image := cmp.Or(s.Healthcheck, none), cmp.Or(s.box.Inside().Image.Healthcheck, none)
	test := own.Test
	if len(test) == 0 {
		test = image.Test
	}
	if len(test) < 2 { // NONE
		return command, check, false
	}
	command.Args = test[1:]
	if test[0] == "CMD-SHELL" {
		command.Args = []string{"/bin/sh", "-c", test[1]}
	}
	const byDefault = 30 * time.Second
	interval, retries := cmp.Or(own.Interval, image.Interval, byDefault), cmp.Or(own.Retries, image.Retries, 3)
	return command, tasks.Healthcheck{
		Timeout:       cmp.Or(own.Timeout, image.Timeout, byDefault),
		StartPeriod:   cmp.Or(own.StartPeriod, image.StartPeriod) + time.Duration(retries)*interval,
		StartInterval: min(interval, settleTime/4),
	}, true
}

// awaitHealth runs command until it succeeds, or check has no more patience.
func (s *service) awaitHealth(ctx context.Context, command sandbox.Command, check tasks.Healthcheck) error {
	graceEnds := time.Now().Add(check.StartPeriod)
	for failures := 0; ; {
		counts := time.Now().After(graceEnds)
		attempt, cancel := timelimit.With(ctx, check.Timeout)
		result, err := s.run(attempt, command)
		cancel()
		if err != nil && !errors.Is(err, context.DeadlineExceeded) {
			return fmt.Errorf("the healthcheck: %w", err)
		}
		unhealthy := cmp.Or(err, result.Failure())
		if unhealthy == nil {
			return nil
		}
		pause := check.StartInterval
		if counts {
			failures, pause = failures+1, check.Interval
		}
		spent := counts && failures >= check.Retries
		if spent || s.failure() != nil || sleep(ctx, pause) != nil {
			return cmp.Or(s.failure(), fmt.Errorf("the healthcheck did not pass: %w", unhealthy))
		}
	}
}

// mcpGrace is how long an MCP server has to start, once all else is ready.
const mcpGrace = time.Minute

// awaitMCPServers checks that the task's own servers are there. An agent would go on without their tools.
func (t *Trial) awaitMCPServers(ctx context.Context) error {
	ctx, cancel := timelimit.With(ctx, mcpGrace)
	defer cancel()
	for name, server := range t.Plan.MCPServers {
		var err error
		if address, own := ownAddress(t.Plan, server.URL); own {
			err = t.Box().Await(ctx, address)
		} else if server.Command != "" {
			const find = `command -v -- "$0" || ! echo "$0: not found"`
			found, fault := t.Run(ctx, sandbox.Command{Args: []string{"/bin/sh", "-c", find, server.Command}, Linger: true})
			err = cmp.Or(fault, found.Failure())
		}
		if err != nil {
			return fmt.Errorf("the MCP server %s did not start: %w", name, err)
		}
	}
	return nil
}

// ownAddress returns the host and port of a URL, and whether those are in the task's own containers.
func ownAddress(plan *tasks.HarborPlan, rawURL string) (address string, own bool) {
	u, err := url.Parse(rawURL)
	if err != nil || u.Host == "" {
		return "", false
	}
	host := u.Hostname()
	own = host == "localhost" || net.ParseIP(host).IsLoopback() || net.ParseIP(host).IsUnspecified()
	for _, s := range plan.Environment.Services {
		own = own || host == s.Name || slices.Contains(s.Aliases, host) || s.Hosts[host] != ""
	}
	return net.JoinHostPort(host, cmp.Or(u.Port(), u.Scheme)), own
}
