package interception

import (
	"sync"
	"time"
)

// ModelState is where a weight update stands.
type ModelState struct {
	// Version is recorded with each call that is dispatched from now on. While it
	// is empty, the engine's own is recorded, if it reports one.
	Version string `json:"version"`
	Paused  bool   `json:"paused"`
	// InFlight counts the calls that the model is working on. It only falls while paused.
	InFlight int `json:"in_flight"`
	// Waiting counts the calls that the pause holds.
	Waiting int `json:"waiting"`
}

// ModelUpdate changes the fields of a [ModelState] that are not nil, together.
type ModelUpdate struct {
	Version *string
	Paused  *bool
}

// UpdateModel pauses or resumes model calls, and sets the version of the
// weights. It does not wait for calls in flight. A call that the engine aborts
// meanwhile is sampled again after the pause, and uses up no retry. A pause does
// not count toward a rollout's Timeout.
func (s *Server) UpdateModel(u ModelUpdate) ModelState {
	c := &s.clock
	c.mu.Lock()
	defer c.mu.Unlock()
	state := ModelState(s.upstream.Update(u.Version, u.Paused))
	c.advance()
	c.paused = state.Paused
	return state
}

// ModelState returns the state that [Server.UpdateModel] has left.
func (s *Server) ModelState() ModelState { return s.UpdateModel(ModelUpdate{}) }

// clock measures the time for which the model was not paused. Without it, a long
// weight update would time rollouts out, and they would be scored unfinished.
type clock struct {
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
