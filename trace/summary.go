package trace

import (
	"encoding/json"
	"time"
)

// Header is what is known of a rollout when it starts.
type Header struct {
	ID string `json:"id"`
	// Run is the ID of the run that the rollout is part of, if any.
	Run string `json:"run,omitempty"`
	// Task is any JSON value; for a task file it is the task's whole object.
	Task json.RawMessage `json:"task"`
	// TaskID is the task's "id" as text.
	TaskID string `json:"task_id,omitempty"`
	// Group is shared by the rollouts whose rewards are compared with each other.
	Group    string          `json:"group"`
	Metadata json.RawMessage `json:"metadata,omitempty"`
	Harness  string          `json:"harness,omitempty"`
	Model    string          `json:"model,omitempty"`
	// ForkedFrom is set on a replay or fork of a recorded rollout.
	ForkedFrom *ForkPoint `json:"forked_from,omitempty"`
	// ResumedFrom names the rollout that this one continues, and whose turns it has as its own.
	ResumedFrom string    `json:"resumed_from,omitempty"`
	Started     time.Time `json:"started"`
	// Settings is any JSON value that says how the rollout was set up. The command
	// line and the control API keep here what a fork inherits. It is stored and
	// sealed, and is no part of the trace's JSON form.
	Settings json.RawMessage `json:"-"`
}

// ForkPoint names a recorded rollout and how many of its turns were replayed.
type ForkPoint struct {
	ID   string `json:"id"`
	Turn int    `json:"turn"`
}

// Status says how a rollout ended.
type Status string

// The statuses of a rollout.
const (
	Open        Status = "open"
	Completed   Status = "completed"
	Terminated  Status = "terminated" // by an interceptor
	Truncated   Status = "truncated"  // by a limit or the context window
	Timeout     Status = "timeout"
	Interrupted Status = "interrupted" // the process stopped
	Failed      Status = "failed"      // see the Cause
)

// Cause says what is to blame for a failed rollout.
type Cause string

// The causes of a failure.
const (
	CauseModel       Cause = "model"
	CauseInterceptor Cause = "interceptor"
	CauseHarness     Cause = "harness"
	CauseSandbox     Cause = "sandbox"
	CauseStorage     Cause = "storage"
	CauseBreach      Cause = "breach" // a tool may have run without its hook
	CauseEnvironment Cause = "environment"
)

// Ending is how and why a rollout ended. The first ending of a rollout wins.
type Ending struct {
	Status Status `json:"status"`
	Cause  Cause  `json:"cause,omitempty"`
	Reason string `json:"reason"`
	// FixedReward is a reward that no score replaces: a Terminate's, or the one
	// that a setting gives to this Cause.
	FixedReward *float64 `json:"fixed_reward,omitempty"`
	// Bystander marks a failure that a neighbour brought about, by taking the disk,
	// the memory or a shared worker. No setting gives it a FixedReward.
	Bystander bool `json:"bystander,omitempty"`
}

// Score is one named judgement of a rollout. Scores are only ever added, and
// the latest of each name counts.
type Score struct {
	Name   string  `json:"name"`
	Value  float64 `json:"value"`
	Weight float64 `json:"weight"`
	// Agent, if set, makes it count toward the reward of that agent's turns, and not
	// toward the rollout's. See [AgentRewards].
	Agent string `json:"agent,omitempty"`
	// Error is set, in place of Value, if the scorer itself failed.
	Error string `json:"error,omitempty"`
	// Fault is set if the Error is of one of the special kinds.
	Fault Fault `json:"fault,omitempty"`
	// Note says why: it is a check's output, or a judge's reasons. A store keeps its last 4 KiB.
	Note string `json:"note,omitempty"`
}

// Fault is a kind of scorer's error that does not do what the others do, which is to
// leave the rollout with no reward, or with that of a [FaultScore].
type Fault string

// The special kinds of a scorer's error.
const (
	// MetricFault is that of a scorer of weight 0. The reward stands.
	MetricFault Fault = "metric"
	// BystanderFault is a neighbour's doing. There is no reward, whatever the FaultScore.
	BystanderFault Fault = "bystander"
)

// Tombstone marks the [Summary] of a rollout that was pruned. Of its other fields only
// the ID, run, task ID, group, start, fork point, ending (without its reason), rewards, turns,
// model version, and the seeds and conditions among its settings are left.
type Tombstone struct {
	// Digest is that of the rollout's seal, in hexadecimal.
	Digest string `json:"digest"`
	// TaskHash is a hash of its task.
	TaskHash uint64 `json:"-"`
}

// Summary is a rollout without its conversation.
type Summary struct {
	Header
	Sealed bool `json:"sealed"`
	// Tombstone is set if the rollout was pruned.
	Tombstone *Tombstone `json:"tombstone,omitempty"`
	Ending
	Ended time.Time `json:"ended,omitzero"`
	// Reward is derived by [Reward].
	Reward *float64 `json:"reward"`
	// AgentRewards is derived by [AgentRewards].
	AgentRewards map[string]*float64 `json:"agent_rewards,omitempty"`
	// Scores holds the latest value of each score, and ScoreErrors the error of
	// each whose latest attempt failed.
	Scores      map[string]float64 `json:"scores"`
	ScoreErrors map[string]string  `json:"score_errors,omitempty"`
	Metrics     map[string]float64 `json:"metrics"`
	// Turns counts the replies that were sampled, and Usage sums their tokens.
	Turns int   `json:"turns"`
	Usage Usage `json:"usage"`
	// ModelVersion is that of the last sampled turn.
	ModelVersion string `json:"model_version,omitempty"`
	// Interventions counts, by interceptor, the receipts whose decision is not "allow".
	Interventions map[string]int `json:"interventions,omitempty"`
}

// FaultScore names the score whose value is the reward for as long as a scorer
// has failed. Give it the weight 0.
const FaultScore = "scorer_fault"

// Reward derives a rollout's reward from its ending and its scores, oldest
// first. It is the fixed reward if there is one. It is nil, never 0, if the
// rollout is open, failed or was interrupted, has no score that carries weight,
// or a scorer failed and there is no [FaultScore]. Otherwise it is the weighted
// sum of each name's latest score, but for those of an agent. See [Fault] for two exceptions.
func Reward(end Ending, scores []Score) *float64 {
	if end.FixedReward != nil {
		return end.FixedReward
	}
	if end.Status == Open || end.Status == Failed || end.Status == Interrupted {
		return nil
	}
	latest := make(map[string]int, len(scores))
	for i, s := range scores {
		latest[s.Name] = i
	}
	sum, weighted, faulted := 0.0, false, false
	for i, s := range scores {
		switch {
		case latest[s.Name] != i, s.Agent != "":
		case s.Error == "":
			sum += s.Value * s.Weight
			weighted = weighted || s.Weight != 0
		case s.Fault == BystanderFault:
			return nil
		case s.Fault != MetricFault:
			faulted = true
		}
	}
	price, priced := latest[FaultScore]
	switch {
	case faulted && priced && scores[price].Error == "":
		return new(scores[price].Value)
	case faulted, !weighted:
		return nil
	}
	return &sum
}
