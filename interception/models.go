package interception

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/interpose/interpose/internal/dialect"
	"github.com/interpose/interpose/internal/upstream"
)

// model is one of a server's models, connected.
type model struct {
	Model
	// alias is its key in [Config.Models], and is empty for [Config.Model].
	alias  string
	client *upstream.Client
}

// models holds those of a server by alias, and the default under "".
type models map[string]*model

func connectModels(ctx context.Context, cfg Config) (models, error) {
	all := models{}
	for _, alias := range slices.Sorted(maps.Keys(cfg.Models)) {
		err := all.add(ctx, cfg, alias)
		if err != nil {
			all.close()
			return nil, fmt.Errorf("model %q: %w", alias, err)
		}
	}
	if named := all[cfg.Model.Name]; named != nil {
		all[""] = named
		return all, nil
	}
	client, err := cfg.Model.connect(ctx, cfg.Logger)
	if err != nil {
		all.close()
		return nil, err
	}
	all[""] = &model{Model: cfg.Model, client: client}
	return all, nil
}

func (all models) add(ctx context.Context, cfg Config, alias string) error {
	m := cfg.Models[alias]
	if !validID.MatchString(alias) || len(m.URLs) == 0 {
		return fmt.Errorf("it needs a URL, and a name that matches %s", validID)
	}
	if m.Name == "" { // the harness's choice is meant for another model
		m.Name = alias
	}
	client, err := upstream.ConnectNamed(ctx, alias, upstream.Config(m), cfg.Logger)
	if err == nil {
		all[alias] = &model{m, alias, client}
	}
	return err
}

func (all models) close() {
	for _, m := range all {
		m.client.Close()
	}
}

// find takes an alias, or else nothing or the default's own name.
func (all models) find(name string) (*model, error) {
	if m := all[name]; m != nil {
		return m, nil
	}
	if name == all[""].Name {
		return all[""], nil
	}
	aliases := slices.Sorted(maps.Keys(all))[1:]
	if len(aliases) == 0 {
		return nil, fmt.Errorf("there is no model %.80q; describe it in a table [models.NAME] of interpose.toml", name)
	}
	return nil, fmt.Errorf("there is no model %.80q; the named models are %s", name, strings.Join(aliases, ", "))
}

func (all models) keys() (keys []string) {
	for _, m := range all {
		keys = append(keys, m.Key)
	}
	return keys
}

// choose returns the model of each agent that has its own, and the rollout's under "".
func (all models) choose(opts Options) (map[string]*model, error) {
	own, err := all.find(opts.NamedModel)
	if opts.Replay != nil && !opts.Replay.Live { // it calls none, so it may name any
		if err != nil {
			own = all[""]
		}
		return map[string]*model{"": own}, nil
	}
	if err != nil {
		return nil, err
	}
	chosen := map[string]*model{"": own}
	for _, agent := range slices.Sorted(maps.Keys(opts.AgentModels)) {
		m, err := all.find(opts.AgentModels[agent])
		switch {
		case err != nil:
			return nil, fmt.Errorf("agent %.80q: %w", agent, err)
		case agent == "" || len(agent) > 80:
			return nil, fmt.Errorf("agent %.80q: the name of an agent has 1 to 80 bytes", agent)
		case m.Native != own.Native: // a message is encoded once, for all of them
			return nil, fmt.Errorf("agent %q: its model must have the same API, chat or native, as the rollout's", agent)
		}
		chosen[agent] = m
	}
	return chosen, nil
}

// samplers holds a rollout's sampler for each agent that has a model of its own, and under "" that of all others.
type samplers map[string]sampler

func newSamplers(chosen map[string]*model, opts Options, used *timeUse) samplers {
	all := samplers{}
	for agent, m := range chosen {
		all[agent] = sampler{
			model: m, time: used, route: m.client.Route(opts.ID),
			imposed: dialect.Imposed{Model: m.Name, Native: m.Native, Sampling: opts.Sampling},
		}
	}
	return all
}

func (all samplers) of(agent string) sampler {
	if s, hasOwn := all[agent]; hasOwn {
		return s
	}
	return all[""]
}

func (all samplers) close() {
	for _, s := range all {
		s.route.Close()
	}
}
