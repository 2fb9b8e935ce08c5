package export

import (
	"cmp"
	"iter"
	"math"

	"github.com/interpose/interpose/internal/ending"
	"github.com/interpose/interpose/storage"
	"github.com/interpose/interpose/trace"
)

type sample struct {
	trace.Row
	Reward      *decimal           `json:"reward"`
	TurnRewards []decimal          `json:"turn_rewards"`
	Scores      map[string]decimal `json:"scores"`
	// Advantage is absent unless asked for, and then null without a reward or a group.
	Advantage **decimal `json:"advantage,omitempty"`
	// TurnAdvantages is absent unless asked for.
	TurnAdvantages []*decimal `json:"turn_advantages,omitempty"`
}

func (e *exporter) samples() (iter.Seq[any], error) {
	var advantages map[string]*decimal
	if e.Advantages {
		group, err := e.group()
		if err != nil {
			return nil, err
		}
		if group.unfinished {
			e.leaveOut("rollout", "no advantage yet, because the group was still running")
			return func(func(any) bool) {}, nil
		}
		advantages = group.advantagesOf(e.trace)
	}
	rows, count := e.rows()
	if count == 0 {
		return func(func(any) bool) {}, nil
	}
	ofTurns, err := e.turnAdvantages()
	if err != nil {
		return nil, err
	}
	e.noteRewards()
	return func(yield func(any) bool) {
		for row := range rows {
			s := sample{Row: row, Reward: (*decimal)(row.Reward), TurnRewards: decimals(row.TurnRewards), Scores: decimalsByName(row.Scores)}
			if e.Advantages {
				s.Advantage = new(advantages[row.Agent])
			}
			s.TurnAdvantages = optionalDecimals(ofTurns(row))
			if !yield(s) {
				return
			}
		}
	}, nil
}

// Rows returns the training rows of t, and a Note for each reason why a sampled turn is in none.
func Rows(t *trace.Trace, opts trace.RowOptions) (iter.Seq[trace.Row], []Note) {
	e := &exporter{Options: Options{AllBranches: opts.AllBranches}, trace: t}
	rows, _ := e.rows()
	return rows, e.report.Notes
}

// rows returns the training rows and their number, and accounts for each sampled turn that is in none.
func (e *exporter) rows() (iter.Seq[trace.Row], int) {
	t := e.trace
	outlines := t.Rows(trace.RowOptions{AllBranches: e.AllBranches, OnlyOutlines: true})
	trained, calls, credits := trainedNodes(outlines), modelCalls(t), t.Credits()
	for _, n := range t.Nodes {
		switch {
		case !n.Sampled || trained[n.ID]:
		case !e.AllBranches && (n.Branch == trace.Side || n.Branch == trace.Abandoned):
			e.leaveOutBranch(n.Branch)
		case credits[n.ID].Mask != "":
			e.leaveOut("turn", "masked: "+credits[n.ID].Mask)
		case n.Tokens != nil:
			e.leaveOut("turn", cmp.Or(calls[n.ID].Untrainable, "the token ids do not add up"))
		default:
			e.leaveOut("turn", cmp.Or(calls[n.ID].Untrainable, "no token ids were captured; record with --engine"))
		}
	}
	if t.Turns == 0 {
		e.leaveOut("rollout", "nothing was sampled")
	}
	return t.EachRow(trace.RowOptions{AllBranches: e.AllBranches, ReuseMemory: true}), len(outlines)
}

func trainedNodes(rows []trace.Row) map[int]bool {
	trained := map[int]bool{}
	for _, row := range rows {
		for _, id := range row.Nodes {
			trained[id] = true
		}
	}
	return trained
}

// groupRewards describes the rewards of a group, one for each rollout however
// many rows it has.
type groupRewards struct {
	rewarded        int
	mean, deviation float64
	unfinished      bool
	// byAgent describes those of each agent that has a reward of its own in the group.
	byAgent map[string]groupRewards
}

// group describes the group of the trace in hand. Filters other than the run do
// not narrow it: to export only the best rollouts must not move their baseline.
// Nor does pruning.
// It is read once, so that its rollouts agree while the store is being written.
func (e *exporter) group() (groupRewards, error) {
	name := e.trace.Group
	g, ok := e.groups[name]
	if ok || name == "" {
		return g, nil
	}
	stats, err := e.store.Stats(storage.Filter{Run: e.Filter.Run, Group: name, WithPruned: true})
	if err != nil {
		return g, err
	}
	g = describeRewards(stats.Rewards)
	g.unfinished = stats.Statuses[trace.Open] > 0
	var members []trace.Summary
	for member, err := range e.store.List(storage.Filter{Run: e.Filter.Run, Group: name, WithPruned: true}) {
		if err != nil {
			return g, err
		}
		g.unfinished = g.unfinished || ending.IsWaiting(member)
		members = append(members, trace.Summary{Reward: member.Reward, AgentRewards: member.AgentRewards})
	}
	g.byAgent = describeAgentRewards(members)
	e.groups[name] = g
	return g, nil
}

func describeRewards(rewards []storage.RewardCount) (g groupRewards) {
	squares := 0.0
	for _, r := range rewards {
		// Welford's method: equal rewards give a deviation of exactly 0.
		g.rewarded += r.Count
		distance := r.Reward - g.mean
		g.mean += distance * (float64(r.Count) / float64(g.rewarded))
		squares += float64(r.Count) * distance * (r.Reward - g.mean)
	}
	g.deviation = math.Sqrt(squares / float64(max(1, g.rewarded-1)))
	return g
}

// advantage is GRPO's: the distance from the mean, in sample standard deviations.
func (g groupRewards) advantage(reward *float64) *decimal {
	const epsilon = 1e-6
	if reward == nil || g.rewarded == 0 {
		return nil
	}
	return new(decimal((*reward - g.mean) / (g.deviation + epsilon)))
}
