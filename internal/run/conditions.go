package run

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"

	"github.com/zeebo/xxh3"

	"github.com/interpose/interpose/internal/agent"
	"github.com/interpose/interpose/trace"
)

// conditions returns the digest for [Settings.Conditions], given the settings that hold.
func (s *Spec) conditions(settings Settings, defaults Defaults) string {
	if s.Replay != nil && !s.Replay.Live {
		return ""
	}
	// A harness counts only where it is not the parent's, since forks are compared among those of one parent.
	otherHarness := ""
	if s.Replay != nil && agent.FullName(s.Harness) != agent.FullName(s.Replay.Trace.Harness) {
		otherHarness = agent.FullName(s.Harness)
	}
	settings.Hidden, settings.Conditions = nil, ""
	settings.Sampling = maps.Clone(settings.Sampling)
	for _, name := range seedNames {
		delete(settings.Sampling, name)
	}
	text, _ := json.Marshal([]any{defaults.Conditions, settings, cmp.Or(s.Enforce, defaults.Enforce), otherHarness}) // its values were read from JSON
	return fmt.Sprintf("%016x", xxh3.Hash(text))
}

// DrawnUnder returns the [Settings.Conditions] and the seed of a stored rollout or its tombstone. Either may be empty.
func DrawnUnder(s trace.Summary) (conditions, seed string) {
	var settings Settings
	_ = decode(s.Settings, &settings) // a rollout of format 1 has none
	return settings.Conditions, seedOf(settings)
}
