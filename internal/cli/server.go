package cli

import (
	"context"
	"encoding/json"
	"errors"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/internal/approval"
	"github.com/interpose/interpose/internal/dialect"
	"github.com/interpose/interpose/internal/ending"
	"github.com/interpose/interpose/internal/files"
	"github.com/interpose/interpose/internal/run"
	"github.com/interpose/interpose/internal/upstream"
	"github.com/interpose/interpose/storage"
	"github.com/interpose/interpose/trace"
)

// serverFlags are the flags of every command that hosts rollouts.
type serverFlags struct {
	model        modelFlags
	interceptors interceptorFlags
	approvals    approvalFlags

	config  interception.Config
	sync    bool
	rewards pairs

	enforce                  interception.Enforce
	sampling, agentModels    pairs
	maxTurns, maxTokensTotal int
	timeout                  time.Duration
}

func (f *serverFlags) register(flags *pflag.FlagSet) {
	f.model.register(flags)
	flags.Var(&f.agentModels, "agent-model", "give the agent that names itself so one of --models, such as critic=big; may be repeated")
	f.interceptors.register(flags)
	flags.StringVar(&f.interceptors.environment, "environment", "", "a .py `FILE` with tools, a user, interceptors and rewards, which share each rollout's state; or process:CMD")
	f.approvals.register(flags)
	flags.BoolVar(&f.config.TrackFiles, "track-files", false, "record what each call does to files, for guards on effects, diff, exact forks and --resume")
	flags.StringArrayVar(&f.config.Watch, "watch", nil, "tell guards of each use of the files that this `GLOB` matches; implies --track-files; may be repeated")
	flags.StringVar((*string)(&f.enforce), "enforce", "", "`MODE` of keeping a blocked call from running: hook or withhold (default: hook if the harness has one)")
	flags.IntVar(&f.maxTurns, "max-turns", 0, "end a rollout as truncated after `N` model replies (default no limit)")
	flags.IntVar(&f.maxTokensTotal, "max-tokens-total", 0, "end a rollout as truncated after `N` prompt and completion tokens (default no limit)")
	flags.DurationVar(&f.timeout, "timeout", 0, "end a rollout as timeout after this `DURATION`, such as 10m; 0 means never (default 1h if interpose runs the agent, else never)")
	flags.Var(&f.sampling, "sampling", "impose a setting on every request, such as temperature=0.7; may be repeated")
	flags.Var(&f.rewards, "failure-reward", "give a fixed reward for a cause of failure, such as harness=0; may be repeated")
	flags.BoolVar(&f.sync, "sync", false, "wait for the disk at each commit, so that a power cut loses nothing")
	flags.DurationVar(&f.config.KeepAlive, "keep-alive", interception.DefaultKeepAlive, "hold a streamed reply in silence for this `DURATION`, then send keep-alive events")
	flags.Int64Var(&f.config.MaxBody, "max-body", interception.DefaultMaxBody, "refuse a request body of more than `BYTES`")
	flags.IntVar(&f.config.MaxRollouts, "max-rollouts", interception.DefaultMaxRollouts, "refuse to have more than `N` rollouts open")
	flags.IntVar(&f.config.MaxInFlight, "max-in-flight", interception.DefaultMaxInFlight, "refuse more than `N` requests at once from one rollout")
}

// spec returns a Spec with the models, the sampling and the limits of the flags that were given.
func (f *serverFlags) spec(given func(flag string) bool) run.Spec {
	var spec run.Spec
	if given("sampling") {
		spec.Sampling, spec.WholeSampling = interception.Sampling(f.sampling), true
	}
	if given("model") || given("model-url") || given("model-script") {
		spec.Model = new(f.model.given.Name)
	}
	if given("agent-model") {
		spec.AgentModels = map[string]string{}
		for agent, model := range f.agentModels {
			spec.AgentModels[agent] = settingText(model)
		}
	}
	if given("max-turns") {
		spec.MaxTurns = &f.maxTurns
	}
	if given("max-tokens-total") {
		spec.MaxTokensTotal = &f.maxTokensTotal
	}
	if given("timeout") {
		spec.Timeout = &f.timeout
	}
	return spec
}

// proxy is what serverFlags opens.
type proxy struct {
	store    *storage.Store
	server   *interception.Server
	defaults run.Defaults
	metrics  *prometheus.Registry
	// approvals is nil unless a person answers through the control API.
	approvals *approval.Queue

	stopInterceptors func()
	// stopJudging fails the calls that interceptors make to the judge.
	stopJudging func()
}

// open starts the interceptors, the store and the server. The store comes after
// all that a typing error can fail, so that such an error leaves no file behind.
func (f *serverFlags) open(cmd *cobra.Command) (_ *proxy, err error) {
	if err := f.check(cmd); err != nil {
		return nil, err
	}
	p := &proxy{metrics: prometheus.NewRegistry()}
	p.defaults = run.Defaults{Enforce: f.enforce, Settings: f.spec(cmd.Flags().Changed).Settings}
	cfg := f.config
	if p.approvals, err = f.approvals.configure(cmd, &cfg); err != nil {
		return nil, err
	}
	if m := f.model.given; isNamedModel(cmd, m.Name) && len(m.URLs) == 0 && cmd.Flags().Changed("engine") {
		return nil, usagef("--engine is for --model-url; give a named model its engine in [models.%s]", m.Name)
	}
	if cfg.Model, err = f.model.model(cmd); err != nil {
		return nil, err
	}
	if cfg.Models, err = namedModels(cmd); err != nil {
		return nil, err
	}
	warnOfLostRows(cmd, cfg)
	p.defaults.Model = nil
	if isNamedModel(cmd, cfg.Model.Name) {
		p.defaults.Model = &cfg.Model.Name
		cfg.Model.URLs = nil // the named model takes its place
	}
	for name, model := range cfg.Models {
		cmd.SetContext(upstream.SharePauseOf(cmd.Context(), name, model.URLs))
	}
	p.defaults.Conditions = hostConditions(cmd, cfg.Model.Name)
	cmd.SetContext(upstream.SharePause(cmd.Context(), cfg.Model.URLs))
	f.interceptors.judging, p.stopJudging = context.WithCancel(context.Background())
	loaded, err := f.interceptors.load(cmd.Context(), cmd, cfg.Model)
	if err != nil {
		return nil, err
	}
	cfg.Interceptors, cfg.Environment, p.stopInterceptors = loaded.Interceptors, loaded.Environment, loaded.Close
	if len(cfg.Model.URLs)+len(cfg.Models) == 0 && cmd.Name() != "replay" {
		warnGuardOnly(cmd, cfg.Interceptors)
	}
	if p.store, err = storage.Open(dbPath(cmd), storage.Options{Sync: f.sync}); err != nil {
		p.stopInterceptors()
		return nil, usageError{err}
	}
	cfg.Store, cfg.Metrics, cfg.Logger = p.store, p.metrics, logger(cmd)
	if p.server, err = interception.NewServer(cmd.Context(), cfg); err != nil {
		p.stopInterceptors()
		return nil, errors.Join(err, p.store.Close())
	}
	if err := p.checkModels(new(run.Spec).Options(p.defaults)); err != nil {
		return nil, errors.Join(usagef("--agent-model: %w", err), p.close())
	}
	return p, nil
}

// close seals what is still open as interrupted, and stops everything.
func (p *proxy) close() error {
	err := p.server.Close(context.Background())
	p.stopInterceptors()
	return errors.Join(err, p.store.Close())
}

// rewardable lists what --failure-reward accepts: the causes of a failure, and a scorer's fault.
var rewardable = append(ending.Causes(), "scorer")

func (f *serverFlags) check(cmd *cobra.Command) error {
	if e := f.enforce; e != "" && e != interception.Hook && e != interception.Withhold {
		return usagef("--enforce must be hook or withhold, not %q", e)
	}
	if err := notNegative(cmd, "max-turns", "max-tokens-total", "timeout"); err != nil {
		return err
	}
	if c := f.config; c.KeepAlive <= 0 || c.MaxBody <= 0 || c.MaxRollouts <= 0 || c.MaxInFlight <= 0 {
		return usagef("--keep-alive, --max-body, --max-rollouts and --max-in-flight must be above 0")
	}
	if err := dialect.CheckSampling(f.sampling); err != nil {
		return usagef("--sampling %s", strings.TrimPrefix(err.Error(), "sampling."))
	}
	for _, glob := range f.config.Watch {
		if _, err := files.CleanGlob(glob); err != nil {
			return usagef("--watch: %w", err)
		}
	}
	f.config.FailureRewards = map[trace.Cause]float64{}
	for _, cause := range slices.Sorted(maps.Keys(f.rewards)) {
		if !slices.Contains(rewardable, trace.Cause(cause)) {
			return usagef("--failure-reward: %q is not one of the causes %s", cause, rewardable)
		}
		number, _ := f.rewards[cause].(json.Number)
		reward, err := number.Float64()
		if err != nil {
			return usagef("--failure-reward: %s needs a number, not %v", cause, f.rewards[cause])
		}
		f.config.FailureRewards[trace.Cause(cause)] = reward
	}
	return nil
}

func notNegative(cmd *cobra.Command, names ...string) error {
	for _, name := range names {
		if value := cmd.Flag(name).Value.String(); value[0] == '-' {
			return usagef("--%s cannot be negative, as %s is", name, value)
		}
	}
	return nil
}

// checkModels says whether the server has the models that opts name.
func (p *proxy) checkModels(opts interception.Options) error {
	return p.server.Validate(interception.Options{NamedModel: opts.NamedModel, AgentModels: opts.AgentModels})
}
