package interception

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"strings"

	"github.com/interpose/interpose/internal/ending"
	"github.com/interpose/interpose/trace"
)

// Reward gives credit to the turn of an event: the reply that is judged, the one that
// made the call, or the one that the request gets. The sum for each Name is a score of
// weight 1, so it adds to the rollout's reward unless that is fixed or null.
type Reward struct {
	Value float64
	// Name is the interceptor's if empty.
	Name string
}

// Mask keeps the turn of an event from being trained on. It stays in the context.
type Mask struct {
	Reason string
}

func (Reward) decision() string { return "reward" }
func (Mask) decision() string   { return "mask" }

// maxReward keeps every sum of rewards a finite number.
const maxReward = 1e100

func (r Reward) check(interceptor string) error {
	name := cmp.Or(r.Name, interceptor)
	switch {
	case math.IsNaN(r.Value) || math.Abs(r.Value) > maxReward:
		return fmt.Errorf("returned the Reward %v; use a number between -1e100 and 1e100", r.Value)
	case name == ending.SealScore || name == trace.FaultScore:
		return fmt.Errorf("returned a Reward named %q, which is the name of another score; give it a name of its own", name)
	}
	return nil
}

func (m Mask) check() error {
	if strings.TrimSpace(m.Reason) == "" {
		return errors.New("returned Mask with no reason")
	}
	return nil
}

// noteCredit puts the rewards and the mask among actions in their receipt.
func noteCredit(actions []Action, receipt *trace.Receipt) {
	for _, a := range actions {
		switch a := a.(type) {
		case Reward:
			if receipt.Rewards == nil {
				receipt.Rewards = map[string]float64{}
			}
			receipt.Rewards[cmp.Or(a.Name, receipt.Interceptor)] += a.Value
		case Mask:
			receipt.Mask = cmp.Or(receipt.Mask, a.Reason)
		}
	}
}
