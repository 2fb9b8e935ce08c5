package interception

import (
	"context"
	"time"

	"github.com/rs/zerolog"

	"github.com/interpose/interpose/internal/upstream"
)

// Model describes the upstream that rollouts are sampled from.
type Model struct {
	// URLs are the base URLs of servers of one model, with or without /v1. With
	// none, the server answers /tool only.
	URLs []string
	// Key is sent upstream as the API key. It is never stored or logged.
	Key string
	// Name is imposed on every request. If it is empty, the harness's choice stands.
	Name string
	// Native relays each request in the harness's own dialect, instead of
	// translating it to Chat Completions.
	Native bool
	// Stream asks the upstream for a stream. The reply is held until it is whole either way.
	Stream bool

	// Engine turns on token capture: "vllm", "sglang", "llamacpp", or "auto" to
	// detect which. The server then refuses to start unless a sampled token
	// comes with its ids and logprob. "" and "none" leave it off.
	Engine string
	// Splice sends the engine the ids that it has already seen and sampled, and
	// only the new messages' ids after them, so that a conversation stays one
	// training row. It needs vLLM or SGLang.
	Splice bool

	// Retries is how often a call is repeated after a passing fault. Zero means
	// 5, and a negative number none.
	Retries int
	// RetryDelay is the wait before the first retry, and doubles with each.
	// Zero means 200 ms.
	RetryDelay time.Duration
	// Timeout limits one attempt, until its reply is whole. Zero means 30 minutes.
	Timeout time.Duration

	// FinishReasons gives a server's own finish reasons their meaning: "stop",
	// "length" for a cut, or "error". One that is not known is a fault of the model.
	FinishReasons map[string]string
	// OverflowTexts adds to the wordings by which an error is known to say that the
	// context is full. Case does not matter.
	OverflowTexts []string

	// Frozen keeps the model's turns out of training rows. Engine and Splice are then ignored.
	Frozen bool
}

func (m Model) connect(ctx context.Context, log zerolog.Logger) (*upstream.Client, error) {
	return upstream.Connect(ctx, upstream.Config(m), log)
}
