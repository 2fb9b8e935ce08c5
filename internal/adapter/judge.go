package adapter

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"slices"
	"strings"
	"sync"

	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/internal/dialect"
	"github.com/interpose/interpose/internal/ending"
	"github.com/interpose/interpose/internal/upstream"
)

// Judge is the Chat Completions model that handlers may ask. We make the calls,
// so that no handler needs its key, and they never pass a rollout's server, so
// they are in no graph.
type Judge struct {
	// FinishReasons is as in [interception.Model].
	FinishReasons map[string]string
	// URL is a base URL, with or without /v1.
	URL   string
	Key   string
	Model string
	// Named holds further models. A question goes to one if it, or else Model, has its name.
	Named map[string]interception.Model
	// Until, if not nil, fails every call once it is done.
	Until context.Context
}

// connect returns the host with a client for its judge, which the caller closes.
func (h Host) connect(ctx context.Context) (Host, error) {
	cfg := upstream.Config{Key: h.Judge.Key, FinishReasons: h.Judge.FinishReasons}
	if h.Judge.URL != "" {
		cfg.URLs = []string{h.Judge.URL}
	}
	client, err := upstream.Connect(ctx, cfg, h.Log)
	if err != nil {
		return h, h.judgeError(err)
	}
	h.judgeClient = judgeClients{"": client}
	if err := h.judgeClient.connectNamed(ctx, h); err != nil {
		h.judgeClient.Close()
		return h, h.clean(err)
	}
	return h, nil
}

// judgeSettings corrects the cures in the client's errors, which are written for the rollouts' model.
var judgeSettings = strings.NewReplacer("--model-url", "--judge-url", "--model.", "--judge-model.", "INTERPOSE_MODEL_KEY", "INTERPOSE_JUDGE_KEY")

func (h Host) judgeError(err error) error {
	return cleanError{"judge: " + h.redact(judgeSettings.Replace(err.Error())), err}
}

// judge asks the judge and counts the call in the rollout's metrics.
func (h Host) judge(ctx context.Context, r *interception.Rollout, question json.RawMessage) (string, error) {
	request, err := h.Judge.request(question)
	if err != nil {
		return "", h.judgeError(err)
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	if h.Judge.Until != nil {
		defer context.AfterFunc(h.Judge.Until, cancel)()
	}
	client := h.judgeClient[""]
	if named, ok := h.Judge.Named[request.Model]; ok {
		client, request.Model = h.judgeClient[request.Model], named.Name
	}
	route := client.Route(r.ID)
	defer route.Close()
	result, err := route.Sample(ctx, request, nil)
	switch {
	case refusesQuestion(err):
		return "", h.judgeError(err)
	case err != nil:
		return "", ending.Bystander(h.judgeError(err))
	}

	usage := result.Reply.Usage
	counting.Lock()
	defer counting.Unlock()
	sums := r.Metrics()
	for name, n := range map[string]int{
		"judge_calls": 1, "judge_prompt_tokens": usage.PromptTokens, "judge_completion_tokens": usage.CompletionTokens,
	} {
		r.Metric(name, sums[name]+float64(n))
	}
	text := result.Reply.Message.Text()
	if v, collected := ctx.Value(verdictsKey{}).(*verdicts); collected {
		v.add(text)
	}
	return text, nil
}

// refusesQuestion reports whether err is about what was asked, which may be the
// policy's text. Any other is the judge's own trouble.
func refusesQuestion(err error) bool {
	refusal, ok := errors.AsType[*dialect.Error](err)
	if !ok {
		return false
	}
	aboutContent := []int{http.StatusBadRequest, http.StatusRequestEntityTooLarge, http.StatusUnprocessableEntity}
	return refusal.Kind != dialect.Upstream || slices.Contains(aboutContent, refusal.Status)
}

// verdicts is what the judge told one reward function. It is the score's note, unless the function gives its own.
type verdicts struct {
	mu    sync.Mutex
	texts []string
}

type verdictsKey struct{}

// collectVerdicts keeps the judge's replies to the questions that are asked under the returned context.
func collectVerdicts(ctx context.Context) (context.Context, *verdicts) {
	v := new(verdicts)
	return context.WithValue(ctx, verdictsKey{}, v), v
}

func (v *verdicts) add(text string) {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.texts = append(v.texts, text)
}

func (v *verdicts) String() string {
	v.mu.Lock()
	defer v.mu.Unlock()
	return strings.Join(v.texts, "\n\n")
}

// counting guards the sums of a handler that asks several questions at once.
var counting sync.Mutex

// request turns a handler's question, which is the body of a chat request, into one for the client.
func (j Judge) request(question json.RawMessage) (*dialect.Outbound, error) {
	var body struct {
		Model    string
		Messages []json.RawMessage
	}
	if json.Unmarshal(question, &body) != nil || body.Messages == nil {
		return nil, errors.New(`a question must be an object with "messages"`)
	}
	out := &dialect.Outbound{Dialect: dialect.Chat, Path: "/chat/completions", Model: cmp.Or(body.Model, j.Model)}
	for _, message := range body.Messages {
		out.Messages = append(out.Messages, string(message))
	}
	_ = json.Unmarshal(question, &out.Settings) // it was just parsed
	// The rest are settings, but a handler gets one whole reply whatever it asks for.
	for _, name := range []string{"model", "messages", "stream", "stream_options", "n"} {
		delete(out.Settings, name)
	}
	return out, nil
}
