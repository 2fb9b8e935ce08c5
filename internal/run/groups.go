package run

import (
	"context"
	"slices"
	"sync"

	"github.com/interpose/interpose/internal/ending"
	"github.com/interpose/interpose/trace"
)

// member is a finished rollout on its way to being reported.
type member struct {
	Result
	// job and task number those that it ran for. A rollout that a resumed run had already has none.
	job, task int
	earlier   bool
}

// groups holds each rollout back until its whole group has finished, for the group's rewards.
type groups struct {
	// size is how many rollouts a group has. With 0 there are no such rewards, and none is held.
	size int
	open map[string][]member
	// due holds the groups that a resumed run had finished, and not scored.
	due [][]member
}

// newGroups needs the plan's tasks. One rollout of a larger run is not held: whoever has the rest scores the group.
func (p *Plan) newGroups() *groups {
	g := &groups{open: map[string][]member{}}
	switch {
	case !p.host.Runner.HasGroupScorers(), p.spec.Position != nil, p.spec.DryRun:
	case p.spec.Group != "":
		g.size = p.tasks.count * p.spec.N
	default:
		g.size = p.spec.N
	}
	return g
}

// add returns the rollouts that are no longer held back: none, or a whole group.
func (g *groups) add(m member) []member {
	group := append(g.open[m.Group], m)
	if len(group) < g.size {
		g.open[m.Group] = group
		return nil
	}
	delete(g.open, m.Group)
	return group
}

// waits reports whether a whole group has yet to be scored.
func (g *groups) waits(group []member) bool {
	return g.size > 0 && slices.ContainsFunc(group, func(m member) bool { return ending.IsWaiting(m.Summary) })
}

// noteEarlier takes in a rollout that a resumed run had finished. It goes to OnEarlier
// unless its group is still to be scored: then [Plan.Run] reports it, with its new reward.
func (p *Plan) noteEarlier(result Result) {
	group := p.groups.add(member{Result: result, earlier: true})
	if p.groups.waits(group) {
		p.groups.due = append(p.groups.due, group)
		return
	}
	for _, m := range group {
		if p.spec.OnEarlier != nil {
			p.spec.OnEarlier(m.Result)
		}
	}
}

// maxScoring bounds the groups that are being scored. Past it, no further rollout is started.
const maxScoring = 64

// reporter scores whole groups, and hands their rollouts to one function, one at a time.
type reporter struct {
	plan    *Plan
	report  func(member)
	fail    func(error)
	room    chan struct{}
	scoring sync.WaitGroup
	mu      sync.Mutex
}

// release scores a whole group, if it waits for that, while other rollouts go on.
func (r *reporter) release(ctx context.Context, group []member) {
	if !r.plan.groups.waits(group) || ctx.Err() != nil {
		r.hand(group)
		return
	}
	r.room <- struct{}{}
	r.scoring.Go(func() {
		defer func() { <-r.room }()
		summaries := make([]trace.Summary, len(group))
		for i, m := range group {
			summaries[i] = m.Summary
		}
		summaries, err := r.plan.host.Runner.ScoreGroup(ctx, summaries)
		if err != nil {
			r.fail(err)
		}
		for i, summary := range summaries {
			group[i].Summary = summary
		}
		r.hand(group)
	})
}

func (r *reporter) hand(group []member) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, m := range group {
		r.report(m)
	}
}

// finish waits for the scoring. The groups that a stop has left unfinished are reported as they are.
func (r *reporter) finish() {
	r.scoring.Wait()
	for _, group := range r.plan.groups.open {
		r.hand(group)
	}
}
