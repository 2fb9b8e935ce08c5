package interception

import (
	"github.com/interpose/interpose/internal/ending"
	"github.com/interpose/interpose/trace"
)

// storeCredit stores the sums of the turns' rewards. It comes before the seal, so that
// no reader finds a reward that lacks them.
func (s *Session) storeCredit() error {
	if s.opts.ScoredByCaller || len(s.rewarded) == 0 || !ending.Scorable(*s.ended()) {
		return nil
	}
	credited := trace.Trace{Receipts: s.rewarded}
	if err := s.server.cfg.Store.AddScores(s.ID(), credited.CreditScores()...); err != nil {
		return err
	}
	s.rewarded = nil
	return nil
}
