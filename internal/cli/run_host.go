package cli

import (
	"cmp"
	"errors"
	"sync"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/interpose/interpose/harnesses"
	"github.com/interpose/interpose/internal/agent"
	"github.com/interpose/interpose/internal/run"
)

// maxRollouts keeps a slip of the finger from starting a run that would never end.
const maxRollouts = 100_000_000

// hostFlags are the flags of every command that runs agents.
type hostFlags struct {
	server serverFlags
	runner runnerFlags
}

// execute starts all that the flags describe, and runs spec there.
func (f *hostFlags) execute(cmd *cobra.Command, spec run.Spec, rep *report) (err error) {
	if !f.server.approvals.atTerminal() { // a bar would be drawn over the answer
		shareTerminal(cmd)
	}
	proxy, err := f.server.open(cmd)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, proxy.close()) }()
	host, closeHost, err := f.host(cmd, proxy, maxRollouts)
	if err != nil {
		return err
	}
	defer closeHost()

	spec.Harness, spec.Enforce = f.runner.name, f.server.enforce
	spec.Model = onlyIfNamed(cmd, spec.Model)
	spec.StopAfter = cmp.Or(spec.StopAfter, new(defaultStopAfter))
	rep.tally = newTally(cmp.Or(spec.N, 1), rep.passReward)
	spec.OnEarlier = rep.tally.add
	plan, err := host.Plan(cmd.Context(), spec)
	if err != nil {
		return err
	}
	defer plan.Close()
	return rep.follow(cmd, plan)
}

// host returns what runs need, and a function to call when done with it.
func (f *hostFlags) host(cmd *cobra.Command, proxy *proxy, maxRollouts int) (*run.Host, func(), error) {
	runner, closeRunner, err := f.runner.runner(cmd, proxy.store, proxy.server)
	if err != nil {
		return nil, nil, err
	}
	host := &run.Host{
		Store: proxy.store, Runner: runner, Defaults: proxy.defaults, MaxRollouts: maxRollouts, Harness: f.otherHarnesses(cmd),
		Workspace: f.runner.workspace, Hidden: hiddenFiles(cmd), HasScorers: len(f.runner.scoring.specs) > 0,
		Record: recordFlags(cmd), CheckModels: proxy.checkModels,
	}
	var ofHarness pflag.FlagSet
	new(harnessFlags).register(&ofHarness)
	ofHarness.VisitAll(func(flag *pflag.Flag) { host.HarnessFlags = append(host.HarnessFlags, flag.Name) })
	return host, closeRunner, nil
}

// otherHarnesses returns a function that finds a harness by name, or returns nil for that of the flags.
func (f *hostFlags) otherHarnesses(cmd *cobra.Command) func(string) (harnesses.Harness, error) {
	var found sync.Map // by name; finding an agent means running its program
	return func(name string) (harnesses.Harness, error) {
		if name == "" || agent.FullName(name) == agent.FullName(f.runner.name) {
			return nil, nil
		}
		if harness, ok := found.Load(name); ok {
			return harness.(harnesses.Harness), nil
		}
		harness, err := (&harnessFlags{name: name}).harness(cmd)
		if err == nil {
			found.Store(name, harness)
		}
		return harness, err
	}
}
