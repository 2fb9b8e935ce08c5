// Package standin has the harnesses that take an agent's place when a task itself is on
// trial. They call no model, and package rollout knows what to do for each.
package standin

import (
	"errors"

	"github.com/interpose/interpose/harnesses"
)

// StandIn is a [harnesses.Harness] with no processes of its own.
type StandIn string

const (
	// Solution runs the task's reference solution.
	Solution StandIn = "solution"
	// Nothing leaves the task as it is.
	Nothing StandIn = "nothing"
)

// ErrNoSolution is why a task cannot be run with [Solution].
var ErrNoSolution = errors.New("the task has no solution")

// Info implements [harnesses.Harness].
func (s StandIn) Info() harnesses.Info { return harnesses.Info{Name: string(s)} }

// Processes implements [harnesses.Harness].
func (StandIn) Processes(harnesses.Rollout) ([]harnesses.Process, error) { return nil, nil }
