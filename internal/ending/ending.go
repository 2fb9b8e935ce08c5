// Package ending decides how a rollout has ended, whose doing that was, and what
// follows for its reward.
//
// Other packages only report what happened, as in
//
//	ending.LimitReached.Because("reached the limit of 8 turns")
//
// and [Decide] makes a [trace.Ending] of the reports, by the [Table]. Nothing else
// sets a status, a cause or a fixed reward. score.go does the same for scorers.
package ending

import (
	"slices"

	"github.com/interpose/interpose/trace"
)

// Report says what happened to a rollout.
type Report struct {
	Kind   Kind
	Reason string
	// given is what the reporter has settled itself: the reward of a Terminate, or
	// the whole of a stated ending.
	given trace.Ending
}

// Because returns the report that k happened.
func (k Kind) Because(reason string) *Report { return &Report{Kind: k, Reason: reason} }

// For is Because for a failure with this error. It is a bystander's if err says so.
func (k Kind) For(err error, reason string) *Report {
	switch {
	case !IsBystander(err):
		return k.Because(reason)
	case k == InterceptorFailed, k == EnvironmentFailed:
		return InterceptorBystander.Because(reason)
	}
	return SandboxBystander.Because(reason)
}

// Terminate returns the report of an interceptor's Terminate.
func Terminate(reason string, reward float64) *Report {
	return &Report{Kind: Terminated, Reason: reason, given: trace.Ending{FixedReward: &reward}}
}

// Stated returns the report for an ending that a trainer or another program gives. A
// cause alone means failed, and failed alone means that the agent died. What it says
// of the agent, or of a deadline, is weighed like any report. The rest stands.
func Stated(end trace.Ending) *Report {
	r := &Report{Kind: stated, Reason: end.Reason, given: end}
	switch {
	case end.Status == "" && end.Cause != "":
		end.Status = trace.Failed
		return Stated(end)
	case end.Status == "", end.Status == trace.Completed:
		r.Kind = Finished
	case end.Status == trace.Timeout:
		r.Kind = Deadline
	case end.Status == trace.Failed && !end.Bystander && slices.Contains([]trace.Cause{"", trace.CauseHarness}, end.Cause):
		r.Kind = AgentDied
	}
	return r
}

// Prices holds the fixed rewards of --failure-reward.
type Prices map[trace.Cause]float64

// Decide returns the ending of a rollout. stop is what stopped it. findings are what
// else is known, weightiest first, and may be nil. The first that explains the stop
// takes its place: an agent that exits after a failed model call has not finished.
func Decide(prices Prices, stop *Report, findings ...*Report) trace.Ending {
	for _, found := range findings {
		if found != nil && stop.givesWayTo(found.Kind) {
			stop = found
			break
		}
	}
	end := stop.given
	end.Reason = stop.Reason
	if stop.Kind != stated {
		row := Table[stop.Kind]
		end.Status, end.Cause, end.Bystander = row.Status, row.Cause, row.bystander()
	}
	price, priced := prices[end.Cause]
	if priced && end.Status == trace.Failed && !end.Bystander {
		end.FixedReward = &price
	}
	return end
}

func (r *Report) givesWayTo(k Kind) bool {
	return r.Kind != stated && slices.Contains(Table[r.Kind].givesWayTo, k)
}

// Ending returns the ending of a rollout of which nothing but r is known. It is for
// a caller of the public API, where the session then weighs and prices it.
func (r *Report) Ending() trace.Ending { return Decide(nil, r) }

// Retryable reports whether a rollout with this ending may be run again.
func Retryable(end trace.Ending) bool {
	return end.FixedReward == nil && slices.ContainsFunc(Table[:], func(r Row) bool {
		return r.Retry && r.Status == trace.Failed && r.Status == end.Status && r.Cause == end.Cause && r.bystander() == end.Bystander
	})
}

// Causes lists the causes of failures, in the order of the table.
func Causes() []trace.Cause {
	var causes []trace.Cause
	for _, r := range Table {
		if r.Cause != "" && !slices.Contains(causes, r.Cause) {
			causes = append(causes, r.Cause)
		}
	}
	return causes
}
