package interception

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/interpose/interpose/internal/conversation"
	"github.com/interpose/interpose/internal/ending"
	"github.com/interpose/interpose/internal/files"
	"github.com/interpose/interpose/internal/replay"
	"github.com/interpose/interpose/trace"
)

// succession is what a rollout has from the one that it continues: see [Replay.Resume].
type succession struct {
	// Committed is nil if refusal says why nothing can be taken over.
	*replay.Committed
	refusal error
	// sampling is what OnRequest gave for the committed prompt.
	sampling Sampling
	// ledger is that of the record, until it has been written.
	ledger []trace.LedgerEntry
	// startClock has the rollout's time run from this much.
	startClock func(elapsed time.Duration)
}

// succeed makes the options those of a fork at the last committed turn, if they ask to resume. Otherwise it returns nil.
func (o *Options) succeed(tracked bool) *succession {
	if o.Replay == nil || o.Replay.Trace == nil || !o.Replay.Resume {
		return nil
	}
	o.ResumedFrom = o.Replay.Trace.ID
	s := new(succession)
	s.Committed, s.refusal = replay.Cut(o.Replay.Trace)
	if !tracked {
		s.refusal = errors.New("this sandbox cannot track files")
	}
	if s.refusal != nil {
		s.Committed, o.Replay = nil, nil
	} else {
		o.Replay = &Replay{Trace: s.Trace, Turns: len(s.Replies()), Live: true, Resume: true}
	}
	return s
}

func (d *dialogue) restart(why error) *ending.Report {
	return replay.Restart(fmt.Sprintf("rollout %.8s cannot be continued: %v", d.opts.ResumedFrom, why))
}

// takeOver gives a successor all that its record had committed, once OnStart has run.
func (d *dialogue) takeOver() *ending.Report {
	s := d.succession
	if s == nil {
		return nil
	}
	if err := d.rebuildState(); err != nil {
		return d.restart(err)
	}
	if err := d.player.TakeOver(); err != nil {
		return d.restart(err)
	}
	s.ledger = s.ToolCalls
	d.modelCalls.unwritten = append(d.modelCalls.unwritten, s.ModelCalls...)
	d.judge.receipts = append(d.judge.receipts, s.Receipts...)
	for _, call := range s.ModelCalls {
		if call.Discarded {
			d.discarded++
			d.judge.rollout.Metric("discarded_samples", float64(d.discarded))
		}
	}
	if s.Over {
		return d.files.part(d.opts.Replay.Turns)
	}
	return nil
}

// takeLedger returns the inherited ledger the first time.
func (s *succession) takeLedger() (ledger []trace.LedgerEntry) {
	if s != nil {
		ledger, s.ledger = s.ledger, nil
	}
	return ledger
}

// rebuildState puts the committed events to the interceptors again, so that they have the state that they
// had. What they decide changes nothing, but if it is not what they decided then, nor may their state be.
func (d *dialogue) rebuildState() error {
	s := d.succession
	c := newChecker(s.Trace)
	c.decided = s.Decided
	c.judge = judge{
		chain: d.judge.chain, conv: conversation.New(), rollout: d.judge.rollout, files: files.NewLog(s.Files), secrets: d.judge.secrets,
		person: &person{patience: time.Minute}, time: d.judge.time, observe: c.observe,
	}
	if d.judge.person.approve != nil {
		c.judge.person.approve = s.approveAsRecorded
	}
	end := c.walk(d.ctx)
	if end == nil && s.Over {
		end = c.late(d.ctx)
	}
	if end != nil {
		return fmt.Errorf("its interceptors, given its events again, ended it: %s", end.Reason)
	}
	var now []trace.Receipt
	for _, f := range c.findings {
		now = append(now, f.Receipt)
		for _, action := range f.Actions {
			if sampling, ok := action.(Sampling); ok && f.Node != nil && s.Prompt != nil && *f.Node == *s.Prompt {
				s.sampling = merged(s.sampling, sampling)
			}
		}
	}
	return compareDecisions(s.Receipts, now)
}

func (s *succession) approveAsRecorded(_ context.Context, q Question) (Approval, error) {
	allowed := slices.ContainsFunc(s.Receipts, func(r trace.Receipt) bool {
		return r.ToolCallID == q.Call.ID && r.Interceptor == q.Interceptor && r.Approval != nil && r.Approval.Answer == "allowed"
	})
	return Approval{Allow: allowed}, nil
}

// compareDecisions returns an error if the two hold other interventions.
func compareDecisions(then, now []trace.Receipt) error {
	surplus := map[string]int{}
	count := func(receipts []trace.Receipt, weight int) {
		for _, r := range receipts {
			if r.Decision != "allow" && r.Decision != "error" {
				surplus[fmt.Sprintf("%s, in %s %s: %s", r.Interceptor, r.Event, r.ToolCallID, r.Decision)] += weight
			}
		}
	}
	count(then, 1)
	count(now, -1)
	for _, decision := range slices.Sorted(maps.Keys(surplus)) {
		if surplus[decision] != 0 {
			return fmt.Errorf("an interceptor's state was not rebuilt, since it decided otherwise when given the same events (%s)", decision)
		}
	}
	return nil
}

// inherited is called when a successor has all of its record. lacking holds the files that it could not be given.
func (d *dialogue) inherited(lacking []string) *ending.Report {
	if len(lacking) > 0 {
		return d.restart(fmt.Errorf("the contents of %.200q were too large to keep", lacking[0]))
	}
	turns := 0
	for _, n := range d.succession.Nodes {
		if n.Sampled {
			turns++
		}
	}
	d.judge.rollout.Metric(files.InheritedMetric, float64(turns))
	d.succession.startClock(d.succession.Elapsed)
	return nil
}

// judgedBefore returns the progress of a request, which is judged already if it is the one that the record was cut at.
func (d *dialogue) judgedBefore(placed *conversation.Placement, at progress) progress {
	if d.succession == nil || !d.player.Judged(placed) {
		return at
	}
	for _, mp := range placed.Unseen() {
		mp.Seen = true
	}
	at.judged, at.sampling = true, d.succession.sampling
	return at
}

// startClock has a successor's time run from elapsed, so that its replay costs it none.
func (s *Session) startClock(elapsed time.Duration) {
	s.dialogue.files.began = s.time.now() - elapsed
	s.mu.Lock()
	running := s.timeout != nil && s.timeout.Stop()
	s.mu.Unlock()
	if running {
		s.timeOutAt(s.dialogue.files.began + min(s.opts.Timeout, maxTimeout))
	}
}
