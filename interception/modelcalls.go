package interception

import (
	"slices"

	"github.com/zeebo/xxh3"

	"github.com/interpose/interpose/trace"
)

// failed records a model call that gave no reply, and so took no turn.
func (d *dialogue) failed(s sample) outcome {
	d.turns--
	d.noteFailures(s.record)
	return outcome{err: s.err}
}

// noteFailures records model calls that gave no reply, and shows them to OnError. A
// sample that the server could not parse is the policy's doing, so it is counted too.
func (d *dialogue) noteFailures(calls ...trace.ModelCall) {
	for _, call := range calls {
		d.modelCalls.add(call)
		if call.Discarded {
			d.discarded++
			d.judge.rollout.Metric("discarded_samples", float64(d.discarded))
			d.server.metrics.discarded.WithLabelValues().Inc()
		}
		if d.ctx.Err() != nil {
			continue
		}
		if !call.Discarded {
			d.server.metrics.modelFailures.Inc()
		}
		d.judge.log.Warn().Msg("model call: " + call.Error)
		d.judge.failure(d.ctx, Failure{Cause: trace.CauseModel, Message: call.Error})
	}
}

// modelCalls holds those that have yet to be written.
type modelCalls struct {
	unwritten []trace.ModelCall
	// changes holds a hash of the messages of the latest change at each place.
	changes map[[2]int]xxh3.Uint128
}

// add leaves out the messages of a change that is recorded already. A change stays in
// every later prompt, so the trace would grow with the square of its turns.
func (m *modelCalls) add(call trace.ModelCall) {
	call.PromptChanges = slices.Clone(call.PromptChanges)
	for i, change := range call.PromptChanges {
		hash := xxh3.New()
		for _, message := range change.Messages {
			_, _ = hash.Write(message) // it takes whatever it is given
		}
		if m.changes == nil {
			m.changes = map[[2]int]xxh3.Uint128{}
		}
		place := [2]int{change.At, change.Count}
		if m.changes[place] == hash.Sum128() {
			call.PromptChanges[i].Messages = nil
		}
		m.changes[place] = hash.Sum128()
	}
	m.unwritten = append(m.unwritten, call)
}

func (m *modelCalls) take() []trace.ModelCall {
	calls := m.unwritten
	m.unwritten = nil
	return calls
}
