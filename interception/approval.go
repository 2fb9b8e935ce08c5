package interception

import (
	"cmp"
	"context"
	"sync"
	"time"

	"github.com/rs/zerolog"

	"github.com/interpose/interpose/internal/ending"
	"github.com/interpose/interpose/trace"
)

// Question is an [Ask] as it is put to a person.
type Question struct {
	// Interceptor is the name of the one that asks, and Text what it asks.
	Interceptor, Text string
	// Call has the arguments that would run, after every interceptor's changes.
	Call *Call
}

// Approval is a person's answer to a [Question].
type Approval struct {
	Allow bool
	// Reason goes into the receipt. After a denial the model sees it as the call's result.
	Reason string
}

// Approver puts a question to a person. Questions of different rollouts come
// concurrently. It must return when the context ends, and an error denies the call.
type Approver func(context.Context, Question) (Approval, error)

// person is who a server's interceptors can ask. It is shared by all rollouts.
type person struct {
	// approve is nil if there is nobody.
	approve  Approver
	patience time.Duration
	warned   sync.Once
}

// present reports whether there is anyone to ask, and warns once if there is not.
func (p *person) present(log zerolog.Logger, interceptor string) bool {
	if p.approve == nil {
		p.warned.Do(func() {
			log.Warn().Msgf("%s asks a person about a call, and nobody can answer, so every such call is denied; see --approvals", interceptor)
		})
	}
	return p.approve != nil
}

// pendingAsk is an [Ask] that waits for the end of the chain, with the place of its receipt.
type pendingAsk struct {
	Ask
	receipt int
}

// askAll puts the questions about a call to the person, until one is not allowed. It
// returns what the model is then to see, or nil if the call may run.
func (j *judge) askAll(ctx context.Context, asks []pendingAsk, call *Call) (*ToolMessage, *ending.Report) {
	for _, ask := range asks {
		receipt := &j.receipts[ask.receipt]
		answer, err := j.ask(ctx, Question{Interceptor: receipt.Interceptor, Text: ask.Question, Call: call}, receipt.Approval)
		switch {
		case ctx.Err() != nil:
			return nil, ending.Stopped.Because("ended while a person was being asked")
		case err != nil:
			j.log.Warn().Str("interceptor", receipt.Interceptor).Msgf("call %s is denied, since nobody answered: %v", call.ID, err)
			return refusal(call.ID, "Nobody approved this call, so it was not run."), nil
		case !answer.Allow:
			receipt.Approval.Answer, receipt.Reason = "denied", answer.Reason
			return refusal(call.ID, cmp.Or(answer.Reason, "A person denied this call.")), nil
		}
		receipt.Approval.Answer, receipt.Reason = "allowed", answer.Reason
	}
	return nil, nil
}

// ask waits for one answer, with the rollout's clock stopped.
func (j *judge) ask(ctx context.Context, q Question, record *trace.Approval) (Approval, error) {
	ctx, cancel := context.WithTimeout(ctx, j.person.patience)
	defer cancel()
	began := time.Now()
	resume := j.time.asking()
	defer resume()
	answer, err := j.person.approve(ctx, q)
	record.WaitedMS = float64(time.Since(began).Microseconds()) / 1000
	return answer, err
}

func refusal(id, text string) *ToolMessage {
	return &ToolMessage{ID: id, Content: trace.Text(text), IsError: true}
}
