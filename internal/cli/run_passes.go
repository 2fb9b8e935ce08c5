package cli

import (
	"fmt"
	"maps"
	"strings"
)

// passTally counts what pass@k needs. A rollout with no reward is neither a pass nor a miss.
type passTally struct {
	n          int
	passReward float64
	// open holds, by their index, the tasks that still lack some of their n rollouts.
	// Of the rest, finished only counts how many went each way.
	open     map[int]attempts
	finished map[attempts]int
}

// attempts is how the rollouts of one task went.
type attempts struct{ all, rewarded, misses int }

func (p *passTally) add(task int, reward *float64) {
	a := p.open[task]
	a.all++
	if reward != nil {
		a.rewarded++
	}
	if reward != nil && *reward < p.passReward {
		a.misses++
	}
	if a.all < p.n {
		p.open[task] = a
		return
	}
	delete(p.open, task)
	p.finished[a]++
}

// String lists pass@k for the powers of two up to the size of a group, and for that size.
func (p *passTally) String() string {
	outcomes := maps.Clone(p.finished)
	for _, a := range p.open {
		outcomes[a]++
	}
	size := 0
	for a := range outcomes {
		size = max(size, a.rewarded)
	}
	_, all := passAt(1, outcomes)
	var parts []string
	for k := 1; k <= size; k = min(2*k, max(size, k+1)) {
		chance, tasks := passAt(k, outcomes)
		part := fmt.Sprintf("pass@%d %.3f", k, chance)
		if tasks < all {
			part += fmt.Sprintf(" (%d of %d tasks)", tasks, all)
		}
		parts = append(parts, part)
	}
	return strings.Join(parts, ", ")
}

// passAt estimates the chance that one of k rollouts of a task passes, without bias:
// 1 - C(n-c, k)/C(n, k) for c passes among n, averaged over the tasks that have k rewards or more.
func passAt(k int, outcomes map[attempts]int) (chance float64, tasks int) {
	for a, count := range outcomes {
		if a.rewarded < k {
			continue
		}
		allMiss := 1.0
		for i := range k {
			allMiss *= float64(max(a.misses-i, 0)) / float64(a.rewarded-i)
		}
		chance += float64(count) * (1 - allMiss)
		tasks += count
	}
	return chance / float64(max(tasks, 1)), tasks
}
