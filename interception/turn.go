package interception

import (
	"context"

	"github.com/interpose/interpose/internal/agent"
	"github.com/interpose/interpose/internal/conversation"
	"github.com/interpose/interpose/internal/dialect"
	"github.com/interpose/interpose/trace"
)

// request is one model request of the harness.
type request struct {
	conversation.Request
	sender *agent.Profile
	// caller is cancelled if the harness hangs up.
	caller context.Context
	// releaseBody may be called once the request has been placed.
	releaseBody func()
}

// outcome is what the harness gets for a request: an error, or a reply.
type outcome struct {
	err *dialect.Error
	// message is what the harness gets of reply, and kept the indexes of the calls in it.
	reply   *dialect.Reply
	message *trace.Message
	kept    []int
	// attempt is to be told whether the reply arrived.
	attempt *attempt
}

// turn serves one model request, under the gate. If the rollout ends on the way,
// the outcome does not matter: the harness is told of the ending instead.
func (s *Session) turn(req request) (out outcome) {
	d := s.dialogue

	// 1. Place the request in the history. A retry waits for the attempt that it repeats.
	placed, refusal := d.conv.Place(req.Request)
	if refusal != nil {
		return outcome{err: refusal}
	}
	req.releaseBody()
	attempt, running := d.attempts.join(req.caller, placed)
	if running != nil {
		s.meanwhile(func() { out = running.wait() })
		return out
	}
	defer func() { out = attempt.finish(out) }()

	// 2. Judge what is new: first the results, and then the prompt.
	s.endOn(d.files.atRequest(placed))
	s.endOn(d.judgeResults(placed, req.sender))
	if !s.hasEnded() {
		recorded, given, end := d.fromRecord(placed)
		s.endOn(end)
		if given {
			return recorded
		}
		attempt.progress = d.judgedBefore(placed, attempt.progress)
	}
	for {
		prompt, end := d.judgePrompt(placed, req.sender, attempt.progress)
		attempt.progress = prompt.progress
		if s.endOn(end) {
			return outcome{}
		}
		if reason, dropped := prompt.view.OnlyDropped(); dropped {
			return d.standIn(placed, reason)
		}

		d.files.judged(placed, prompt.tip)

		// 3. Sample, with the gate open.
		var sample sample
		d.turns++
		s.meanwhile(func() { sample = s.samplers.of(placed.Label.Agent).sample(s.ctx, placed, prompt) })
		d.last.note(placed, sample, attempt.orphaned())
		d.noteFailures(sample.discarded...)
		if sample.err != nil {
			out = d.failed(sample)
			s.endOn(beyondCompaction(prompt, sample))
			return out
		}

		// 4. Judge the reply.
		verdict, end := d.judgeReply(placed, req.sender, prompt, sample)
		s.endOn(end)

		// 5. Commit it. If it holds nothing for the harness, the model is asked again.
		done := d.commit(placed, prompt, sample, verdict)
		if !done.again {
			return done.outcome
		}
		attempt.progress = done.progress
	}
}
