package interception

import (
	"time"

	"github.com/interpose/interpose/internal/ending"
)

// CutShort ends the rollout as truncated, so that what it has done so far is scored. It is
// for a straggler that a trainer will not wait for. If the model has given it nothing yet, or
// is failing, the policy has not had its chance: it is then interrupted, and has no reward.
func (s *Session) CutShort() {
	const reason = "the trainer ended it"
	var heard, failing bool
	s.time.at(func(time.Duration) { heard, failing = s.time.everHeard, s.time.calls > 0 && s.time.failure != "" })
	last := s.last.endingIfStopped.Load()
	switch {
	case failing || (last != nil && last.Kind == ending.ModelFailed):
		s.end(ending.Stopped.Because(reason + " while the model was failing"))
	case !heard:
		s.end(ending.Stopped.Because(reason + " before the model had replied"))
	default:
		s.end(ending.LimitReached.Because(reason))
	}
}
