package run

import (
	"cmp"
	"errors"
	"fmt"
	"reflect"

	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/storage"
	"github.com/interpose/interpose/trace"
)

// Parent is a sealed rollout to start from.
type Parent struct {
	*trace.Trace
	// Record is that of its run. It is empty if there is none.
	Record Record

	settings Settings
	// partial is set if the store does not tell all of its settings.
	partial bool
}

// ReadParent reads the rollout with this ID, and what its forks inherit.
func ReadParent(store *storage.Store, id string) (*Parent, error) {
	recorded, err := store.Trace(id)
	if err != nil {
		return nil, err
	}
	if !recorded.Sealed {
		return nil, &Refusal{Busy: true, Err: fmt.Errorf("rollout %.8s is still open; wait until it is sealed", id)}
	}
	record, err := ReadRecord(store, recorded.Run)
	if err != nil && !errors.Is(err, storage.ErrNotFound) {
		return nil, err
	}

	parent := &Parent{Trace: recorded, Record: record}
	if recorded.Settings == nil {
		parent.settings, parent.partial = recoverSettings(recorded, record), record.Command == ""
	} else if err := decode(recorded.Settings, &parent.settings); err != nil {
		return nil, fmt.Errorf("the settings of rollout %.8s: %w", id, err)
	}
	parent.settings = parent.settings.over(Settings{Hidden: record.Hidden})
	return parent, nil
}

// samplingNames are the settings that decide how tokens are drawn.
var samplingNames = []string{
	"temperature", "top_p", "top_k", "min_p", "seed", "stop", "logit_bias", "max_tokens", "max_completion_tokens",
	"frequency_penalty", "presence_penalty", "repetition_penalty",
}

// recoverSettings is for a rollout that has none stored: one of format 1, or one
// that a Go program opened. The flags of a command-line run tell all. Otherwise the
// sampling shows only in the model calls, and a limit on turns only if it was reached.
func recoverSettings(recorded *trace.Trace, record Record) Settings {
	if record.Command != "" && record.Command != "serve" {
		return record.Spec.Settings
	}
	var calls []interception.Sampling
	for _, call := range recorded.ModelCalls {
		var sent interception.Sampling
		if decode(call.Sampling, &sent) == nil {
			calls = append(calls, sent)
		}
	}
	// A value that differs between calls was the agent's own choice.
	constant := interception.Sampling{}
	for _, name := range samplingNames {
		if value := commonValue(calls, name); value != nil {
			constant[name] = value
		}
	}
	recovered := Settings{Sampling: constant}
	var turns int
	if _, err := fmt.Sscanf(recorded.Reason, "reached the limit of %d turns", &turns); err == nil {
		recovered.MaxTurns = &turns
	}
	return recovered.over(record.Spec.Settings)
}

// commonValue returns the value that every call has for a setting, or nil.
func commonValue(calls []interception.Sampling, name string) any {
	if len(calls) == 0 {
		return nil
	}
	for _, call := range calls {
		if !reflect.DeepEqual(call[name], calls[0][name]) {
			return nil
		}
	}
	return calls[0][name]
}

// Fork makes the Spec replay this many turns of parent, and then sample live.
// It has the parent's task, and inherits its harness and [Settings].
func (s *Spec) Fork(parent *Parent, turn int) error {
	turns := len(parent.Replies())
	if turn < 0 || turn > turns {
		return refuse("fork.turn", "the turn must be from 0 to %d, the number of turns that rollout %.8s has", turns, parent.ID)
	}
	s.ReplayOf(parent)
	s.Replay.Turns, s.Replay.Live = turn, true
	return nil
}

// ReplayOf is like [Spec.Fork], but replays every turn and samples none.
func (s *Spec) ReplayOf(parent *Parent) {
	s.Replay = &interception.Replay{Trace: parent.Trace, Turns: len(parent.Replies())}
	s.Harness = cmp.Or(s.Harness, parent.Harness)
	s.inherited, s.partial = &parent.settings, parent.partial
}

// CountResults returns how many tool results a replay of this record has to compare.
func CountResults(recorded *trace.Trace) int { return len(realResults(recorded)) }

// missingResults counts the results of a record that a replay of it never gave.
func missingResults(store *storage.Store, recorded *trace.Trace, replayID string) (int, error) {
	replayed, err := store.Trace(replayID)
	if err != nil {
		return 0, err
	}
	missing := realResults(recorded)
	for id := range realResults(replayed) {
		delete(missing, id)
	}
	return len(missing), nil
}

// realResults returns the IDs of the calls that the harness ran and whose results are in the graph.
func realResults(t *trace.Trace) map[string]bool {
	ran, results := map[string]bool{}, map[string]bool{}
	for _, call := range t.ToolCalls {
		ran[call.ID] = call.Outcome == trace.Executed && !call.Served
	}
	for _, n := range t.Nodes {
		if ran[n.Message.ToolCallID] && n.Branch != trace.Abandoned {
			results[n.Message.ToolCallID] = true
		}
	}
	return results
}
