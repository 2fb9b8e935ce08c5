package interception

import (
	"context"
	"errors"

	"github.com/interpose/interpose/internal/ending"
	"github.com/interpose/interpose/trace"
)

// Seal ends the rollout, runs OnEnd, closes the trace for good, and has the environment
// score it. Calling it again changes nothing and returns the same. If the store cannot take the seal, the
// rollout keeps its ending and its place on the server, and Seal can be repeated.
//
// end is the caller's account, and stands unless the rollout has an ending
// already. An account of a harness that completed or failed gives way to the last
// model call: if that failed, so did the rollout, and if it ran out of tokens or
// context, the rollout is truncated. A harness that hung up on that call and then
// claims to have completed has met a fault of the model too.
func (s *Session) Seal(ctx context.Context, end trace.Ending) (trace.Summary, error) {
	if end.Status == trace.Open {
		return trace.Summary{}, errors.New(`a rollout cannot be sealed as "open"`)
	}
	s.sealing.Lock()
	defer s.sealing.Unlock()
	if s.summary.Sealed {
		return s.summary, nil
	}
	s.wound.Do(func() { s.windUp(context.WithoutCancel(ctx), ending.Stated(end)) })
	if lost := s.lost.Load(); lost != nil {
		s.correctEnding(s.decide(lost))
	}
	if err := s.storeBeforeSeal(); err != nil {
		return trace.Summary{}, err
	}
	summary, err := s.rec.Seal(*s.ended())
	if err != nil {
		return summary, err
	}
	s.correctEnding(summary.Ending)
	s.summary, err = s.scoreAfterSeal(ctx, summary)
	if !s.summary.Sealed {
		s.summary = summary
	}
	s.server.forget(s, summary.Ending)
	return s.summary, err
}

// windUp does all of a seal that cannot be repeated. It leaves the rollout with the
// ending that is to be stored.
func (s *Session) windUp(ctx context.Context, stop *ending.Report) {
	// Why a harness stopped by itself is known only once its turns have wound up.
	byHarness := stop.Kind == ending.Finished || stop.Kind == ending.AgentDied
	waitedFor := s.time.atStop(stop.Kind)
	undecided := byHarness && s.setEnding(s.decide(stop), false)
	if !byHarness {
		s.end(stop)
	}
	s.work.Wait()

	s.gate.Lock()
	defer s.gate.Unlock()
	var findings []*ending.Report
	if undecided {
		findings = s.dialogue.findings(stop, waitedFor)
		s.correctEnding(s.decide(stop, findings...))
	}
	if late := s.dialogue.files.finish(ctx, *s.ended()); late != nil {
		s.correctEnding(s.decide(late))
		undecided = false
	}
	onEndFailure := s.dialogue.finish(ctx, *s.ended())
	if undecided {
		s.correctEnding(s.decide(stop, append(findings, onEndFailure)...))
	}
	change := s.dialogue.takeChange()
	change.Metrics = s.dialogue.judge.rollout.Metrics()
	s.write(change)

	s.dialogue.judge.rollout.latest.Store(nil)
	s.dialogue, s.last.failure = nil, nil
	s.samplers.close()
	if !s.environmentScores() {
		s.Release()
	}
}

func (s *Session) correctEnding(end trace.Ending) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.ending = &end
}
