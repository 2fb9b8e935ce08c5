package run

import (
	"bytes"
	"cmp"
	"encoding/json"
	"maps"
	"slices"
	"time"

	"github.com/interpose/interpose/interception"
)

// Settings are stored with each rollout, and its forks inherit them. A limit
// that is nil was not chosen, and one of 0 was lifted.
type Settings struct {
	Sampling       interception.Sampling `json:"sampling,omitempty"`
	MaxTurns       *int                  `json:"max_turns,omitempty"`
	MaxTokensTotal *int                  `json:"max_tokens_total,omitempty"`
	Timeout        *time.Duration        `json:"timeout_ns,omitempty"`
	// Model is the name of one of the host's named models. "" chooses the default over an inherited one.
	Model *string `json:"model,omitempty"`
	// AgentModels names the model of each agent that has its own.
	AgentModels map[string]string `json:"agent_models,omitempty"`
	// Hidden lists files to keep from the agent, besides those that the host hides.
	Hidden []string `json:"hidden,omitempty"`
	// Conditions is a digest of what bears on a reward besides the task and the seed: these settings,
	// and the host's model, interceptors, sandbox and scorers. It is worked out, never chosen or
	// inherited, and a replay has none. In [Defaults] it stands for the host's part.
	Conditions string `json:"conditions,omitempty"`
}

// over returns s with its gaps filled from base. What either hides stays hidden.
func (s Settings) over(base Settings) Settings {
	sampling := interception.Sampling{}
	maps.Copy(sampling, base.Sampling)
	maps.Copy(sampling, s.Sampling)
	hidden := slices.Concat(base.Hidden, s.Hidden)
	slices.Sort(hidden)
	agentModels := map[string]string{}
	maps.Copy(agentModels, base.AgentModels)
	maps.Copy(agentModels, s.AgentModels)
	return Settings{
		Model:          cmp.Or(s.Model, base.Model),
		AgentModels:    agentModels,
		Sampling:       sampling,
		MaxTurns:       cmp.Or(s.MaxTurns, base.MaxTurns),
		MaxTokensTotal: cmp.Or(s.MaxTokensTotal, base.MaxTokensTotal),
		Timeout:        cmp.Or(s.Timeout, base.Timeout),
		Hidden:         slices.Compact(hidden),
	}
}

// on returns opts with the sampling of s, and with s to be stored.
func (s Settings) on(opts interception.Options) interception.Options {
	opts.Sampling = s.Sampling
	opts.Settings, _ = json.Marshal(s) // its values were read from JSON
	return opts
}

// decode is json.Unmarshal, except that a 64-bit seed arrives whole.
func decode(data []byte, into any) error {
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.UseNumber()
	return decoder.Decode(into)
}
