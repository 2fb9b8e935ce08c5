package interception

import (
	"maps"
	"slices"
	"strings"
	"sync"
	"time"
)

// clock measures the time for which none of some models was paused. Without it, a long
// weight update would time rollouts out, and they would be scored unfinished.
type clock struct {
	models []*model

	mu      sync.Mutex
	paused  bool
	read    time.Time
	elapsed time.Duration
}

func (c *clock) advance() {
	now := time.Now()
	if !c.paused && !c.read.IsZero() {
		c.elapsed += now.Sub(c.read)
	}
	c.read = now
}

func (c *clock) now() time.Duration {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.advance()
	return c.elapsed
}

func (c *clock) isPaused() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.paused
}

// follow stops or starts the clock, as its models are now.
func (c *clock) follow() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.advance()
	c.paused = slices.ContainsFunc(c.models, func(m *model) bool { return m.client.Update(nil, nil).Paused })
}

// clocks holds a clock for each set of models that a rollout has had.
type clocks struct {
	mu    sync.Mutex
	bySet map[string]*clock
}

// of returns the clock of the models among the values of chosen.
func (all *clocks) of(chosen map[string]*model) *clock {
	set := map[string]*model{}
	for _, m := range chosen {
		set[m.alias] = m
	}
	key := strings.Join(slices.Sorted(maps.Keys(set)), " ")

	all.mu.Lock()
	defer all.mu.Unlock()
	if all.bySet == nil {
		all.bySet = map[string]*clock{}
	}
	if all.bySet[key] == nil {
		all.bySet[key] = &clock{models: slices.Collect(maps.Values(set))}
		all.bySet[key].follow()
	}
	return all.bySet[key]
}

// follow is to be called after a model was paused or resumed.
func (all *clocks) follow() {
	all.mu.Lock()
	defer all.mu.Unlock()
	for _, c := range all.bySet {
		c.follow()
	}
}

// relay is a rollout's view of time. It goes by one clock and then another, with no jump between them.
type relay struct {
	*clock
	offset time.Duration
}

func (r *relay) now() time.Duration { return r.clock.now() + r.offset }

// goBy changes to the clock next, and returns the one before.
func (r *relay) goBy(next *clock) (before *clock) {
	before = r.clock
	if next != before {
		r.offset, r.clock = r.now()-next.now(), next
	}
	return before
}
