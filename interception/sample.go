package interception

import (
	"context"
	"encoding/json"
	"errors"
	"maps"
	"time"

	"github.com/interpose/interpose/internal/conversation"
	"github.com/interpose/interpose/internal/dialect"
	"github.com/interpose/interpose/internal/upstream"
	"github.com/interpose/interpose/trace"
)

// sampler calls one model for one rollout. It needs no lock.
type sampler struct {
	model *model
	route *upstream.Route
	time  *timeUse
	// imposed holds the rollout's model and sampling.
	imposed dialect.Imposed
}

// sample is a finished call to the model. It has a reply unless it has an error.
type sample struct {
	*upstream.Result
	record trace.ModelCall
	err    *dialect.Error
	// discarded holds the samples before it that the server could not parse.
	discarded []trace.ModelCall
}

// sample sends a prompt upstream, and takes the whole reply.
func (s sampler) sample(ctx context.Context, placed *conversation.Placement, p prompt) sample {
	record := trace.ModelCall{Dialect: placed.Dialect.Name(), NamedModel: s.model.alias, Started: time.Now()}
	imposed := s.imposed
	imposed.Sampling = merged(imposed.Sampling, p.sampling)
	imposed.Tools, imposed.Served = p.tools, p.served
	out, err := placed.Outbound(p.view.Entries(), imposed)
	if err != nil {
		return failedSample(ctx, record, err)
	}

	result, err := s.call(ctx, placed, out, p)
	record.Model, record.Tools, record.Dropped = out.Model, out.Tools, out.Dropped
	record.Sampling, _ = json.Marshal(out.Settings) // its values are JSON already
	record.ModelVersion, record.Started, record.PromptChanges = result.Version, result.Started, result.Changes
	var discarded []trace.ModelCall
	for _, d := range result.Discarded {
		call := record
		call.Started, call.Ended, call.Error, call.Discarded = d.Started, d.Ended, d.Error, true
		discarded = append(discarded, call)
		record.Started = d.Ended
	}
	record.Retries = result.Retries
	if err != nil {
		return failedSample(ctx, record, err, discarded...)
	}
	record.Ended = time.Now()
	record.Usage, record.FinishReason, record.Untrainable = result.Reply.Usage, result.Reply.FinishReason, result.Untrainable
	if s.model.Frozen {
		record.Untrainable = "its model is not trainable"
	}
	return sample{Result: result, record: record, discarded: discarded}
}

// call counts the time of the call as the model's, unless the rollout does not wait for it.
func (s sampler) call(ctx context.Context, placed *conversation.Placement, out *dialect.Outbound, p prompt) (*upstream.Result, error) {
	if placed.Label.Declared == trace.Side {
		return s.route.Sample(ctx, out, p.tip.NearestPrefix())
	}
	s.time.callBegan()
	defer s.time.callEnded()
	return s.route.SampleWatched(ctx, out, p.tip.NearestPrefix(), s.time)
}

func failedSample(ctx context.Context, record trace.ModelCall, err error, discarded ...trace.ModelCall) sample {
	failure := asError(err)
	if ctx.Err() != nil {
		failure = &dialect.Error{Kind: dialect.Ended, Message: "cancelled: the rollout ended first"}
	}
	record.Ended, record.Error = time.Now(), failure.Message
	record.Discarded = failure.Kind == dialect.Unparsable
	return sample{record: record, err: failure, discarded: discarded}
}

// cut reports whether the reply ended at the token limit.
func (s sample) cut() bool { return s.record.FinishReason == "length" }

func merged(base, over Sampling) Sampling {
	if len(over) == 0 {
		return base
	}
	all := Sampling{}
	maps.Copy(all, base)
	maps.Copy(all, over)
	return all
}

func asError(err error) *dialect.Error {
	if e, ok := errors.AsType[*dialect.Error](err); ok {
		return e
	}
	return &dialect.Error{Kind: dialect.Upstream, Status: 502, Message: err.Error()}
}
