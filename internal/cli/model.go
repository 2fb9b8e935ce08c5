package cli

import (
	"cmp"
	"os"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/internal/scripted"
	"github.com/interpose/interpose/internal/upstream"
)

// modelFlags describes the upstream.
type modelFlags struct {
	given         interception.Model
	api, script   string
	finishReasons []string
}

func (f *modelFlags) register(flags *pflag.FlagSet) {
	m := &f.given
	flags.StringArrayVar(&m.URLs, "model-url", nil, "the model server's base `URL`, with or without /v1; may be repeated. Its key comes from INTERPOSE_MODEL_KEY")
	flags.StringVar(&m.Name, "model", "", "the model `NAME` to put in every request")
	flags.StringVar(&f.script, "model-script", "", "in place of a model, play the replies scripted in this TOML `FILE`")
	flags.StringVar(&f.api, "model-api", "chat", "the `API` to speak upstream: chat (translate to Chat Completions) or native (the agent's own)")
	flags.BoolVar(&m.Stream, "model-stream", false, "ask the upstream for streams; replies are still held until they are whole")
	flags.IntVar(&m.Retries, "model-retries", upstream.DefaultRetries, "repeat a model call up to `N` times after a passing fault")
	flags.DurationVar(&m.Timeout, "model-timeout", upstream.DefaultTimeout, "the longest `DURATION` of one model call")
	flags.StringArrayVar(&f.finishReasons, "finish-reason", nil, "what a finish reason of the server's own means, as `REASON=MEANING`: stop, length or error; may be repeated")
	flags.StringArrayVar(&m.OverflowTexts, "overflow-text", nil, "an error that holds this `TEXT` says that the context is full; may be repeated")
	flags.StringVar(&m.Engine, "engine", "none", "capture token ids and logprobs from this `ENGINE`: none, auto, vllm, sglang or llamacpp")
	flags.BoolVar(&m.Splice, "splice", false, "keep each conversation one training row, by reusing the ids that were sampled (vllm, sglang)")
}

// model returns the upstream that the flags describe, which may have no URL. A
// scripted one is served until the process ends, so that rollouts can drain.
func (f *modelFlags) model(cmd *cobra.Command) (interception.Model, error) {
	m := f.given
	m.Key, m.Native = strings.TrimSpace(os.Getenv("INTERPOSE_MODEL_KEY")), f.api == "native"
	switch {
	case f.api != "chat" && f.api != "native":
		return m, usagef("--model-api is %q: use chat or native", f.api)
	case m.Retries < 0:
		return m, usagef("--model-retries cannot be negative")
	case m.Timeout <= 0:
		return m, usagef("--model-timeout must be above 0")
	case f.script != "" && len(m.URLs) > 0:
		return m, usagef("--model-script takes the place of --model-url: give one of them")
	case m.Retries == 0:
		m.Retries = -1
	}
	m.FinishReasons = parseFinishReasons(f.finishReasons)
	if f.script != "" {
		script, err := scripted.Load(f.script)
		if err != nil {
			return m, usagef("--model-script: %w", err)
		}
		url, _, err := (&scripted.Model{Next: script.Next}).Listen("127.0.0.1:0")
		if err != nil {
			return m, err
		}
		m.URLs, m.Name = []string{url}, cmp.Or(m.Name, scripted.Name)
	}
	if err := upstream.Config(m).Validate(); err != nil {
		return m, usageError{err}
	}
	return m, nil
}

func parseFinishReasons(pairs []string) map[string]string {
	meanings := map[string]string{}
	for _, pair := range pairs {
		reason, meaning, _ := strings.Cut(pair, "=")
		meanings[reason] = meaning
	}
	return meanings
}
