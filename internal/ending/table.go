package ending

import "github.com/interpose/interpose/trace"

// Kind is what happened to a rollout. It names a row of [Table].
type Kind int

// The kinds, in the order of the table.
const (
	Finished Kind = iota
	Terminated
	LimitReached
	Unparsable
	OwnLimit
	Deadline
	ModelStalled
	ModelFailed
	InterceptorFailed
	EnvironmentFailed
	SandboxFailed
	StoreFailed
	SandboxBystander
	InterceptorBystander
	AgentDied
	Breach
	Stopped
	Unclaimed
	ScorerFailed
	MetricFailed
	ScorerBystander

	// stated is an ending that a program gave in full. It has no row.
	stated
)

// Reward says where the reward of a row comes from, in the words of the docs.
type Reward string

// The sources of a reward.
const (
	Scored    Reward = "the scores"
	Fixed     Reward = "that action's"
	Priceable Reward = "none, or `--failure-reward`"
	Never     Reward = "none"
)

// Row is one line of the [Table].
type Row struct {
	What, Whose string
	// Status is empty in a row about a scorer, which runs after the seal.
	Status trace.Status
	Cause  trace.Cause
	Reward Reward
	// Retry says that running it again does not pick among the policy's own outcomes.
	Retry bool
	// givesWayTo lists what explains this kind better, if it happened too.
	givesWayTo []Kind
}

// Table says what follows from each [Kind]. docs/concepts.md prints it.
var Table = [...]Row{
	Finished: {
		What: "The agent finished", Whose: "the policy's",
		Status: trace.Completed, Reward: Scored,
		givesWayTo: []Kind{LimitReached, Unparsable, ModelFailed, ModelStalled, AgentDied, InterceptorFailed, EnvironmentFailed, InterceptorBystander},
	},
	Terminated: {
		What: "An interceptor returned `Terminate`", Whose: "the policy's",
		Status: trace.Terminated, Reward: Fixed,
	},
	LimitReached: {
		What: "`--max-turns` or `--max-tokens-total` was reached, the context is full, the last reply was cut, or the trainer ended a straggler", Whose: "the policy's",
		Status: trace.Truncated, Reward: Scored,
	},
	Unparsable: {
		What: "The server could parse no sample of the last turn", Whose: "the policy's",
		Status: trace.Truncated, Reward: Scored,
	},
	OwnLimit: {
		What: "A limit of the rollout's own sandbox stopped the agent", Whose: "the policy's",
		Status: trace.Truncated, Reward: Scored,
	},
	Deadline: {
		What: "The deadline passed", Whose: "the policy's",
		Status: trace.Timeout, Reward: Scored,
		givesWayTo: []Kind{ModelFailed, ModelStalled, InterceptorBystander},
	},
	ModelStalled: {
		What: "The deadline passed or the agent gave up, and the model had given nothing, was failing or was stalled", Whose: "the model's",
		Status: trace.Failed, Cause: trace.CauseModel, Reward: Priceable, Retry: true,
	},
	ModelFailed: {
		What: "The last model call failed, or had an unknown finish reason", Whose: "the model's",
		Status: trace.Failed, Cause: trace.CauseModel, Reward: Priceable, Retry: true,
	},
	InterceptorFailed: {
		What: "An interceptor raised, hung or returned nonsense", Whose: "the interceptor's",
		Status: trace.Failed, Cause: trace.CauseInterceptor, Reward: Priceable,
	},
	EnvironmentFailed: {
		What: "An environment's tool or user raised", Whose: "the environment's",
		Status: trace.Failed, Cause: trace.CauseEnvironment, Reward: Priceable,
	},
	SandboxFailed: {
		What: "The sandbox or the task's setup failed, or the stream to the sandbox was cut", Whose: "the sandbox's",
		Status: trace.Failed, Cause: trace.CauseSandbox, Reward: Priceable, Retry: true,
	},
	StoreFailed: {
		What: "The store lost a write", Whose: "the store's",
		Status: trace.Failed, Cause: trace.CauseStorage, Reward: Priceable, Retry: true,
	},
	SandboxBystander: {
		What: "A neighbour took the disk or the memory", Whose: "a neighbour's",
		Status: trace.Failed, Cause: trace.CauseSandbox, Reward: Never, Retry: true,
	},
	InterceptorBystander: {
		What: "A neighbour took the shared worker, or the deadline passed or the agent gave up in a long wait for interceptors", Whose: "a neighbour's",
		Status: trace.Failed, Cause: trace.CauseInterceptor, Reward: Never, Retry: true,
	},
	AgentDied: {
		What: "The agent died, did not start, or never called the model", Whose: "unknown",
		Status: trace.Failed, Cause: trace.CauseHarness, Reward: Priceable,
		givesWayTo: []Kind{LimitReached, Unparsable, ModelFailed, ModelStalled, InterceptorBystander},
	},
	Breach: {
		What: "A call may have run without its hook, or out of sight of the file tracker", Whose: "unknown",
		Status: trace.Failed, Cause: trace.CauseBreach, Reward: Priceable,
	},
	Stopped: {
		What: "interpose was stopped or killed", Whose: "nobody's",
		Status: trace.Interrupted, Reward: Never,
	},
	Unclaimed: {
		What: "`--idle-timeout` passed without the trainer's seal", Whose: "the trainer's",
		Status: trace.Timeout, Reward: Never,
	},
	ScorerFailed: {What: "A scorer failed, or the check hung or was killed", Whose: "unknown", Reward: Priceable},
	MetricFailed: {What: "A scorer of weight 0 failed", Whose: "the scorer's", Reward: Scored},
	ScorerBystander: {
		What: "A neighbour took what a scorer needs", Whose: "a neighbour's",
		Reward: Never, Retry: true,
	},
}

// bystander reports whether a row is of a rollout that failed for a neighbour's doing.
func (r Row) bystander() bool { return r.Status == trace.Failed && r.Reward == Never }
