package upstream

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/rs/zerolog"
)

// Verdict is the outcome of a check.
type Verdict string

// The verdicts. Only what the configuration depends on can fail.
const (
	OK      Verdict = "ok"
	Absent  Verdict = "no"
	Warning Verdict = "warn"
	Failure Verdict = "FAIL"
)

// Finding is what one check found, and how to mend that if it needs mending.
type Finding struct {
	Subject    string
	Verdict    Verdict
	Text, Cure string
}

// diagnosisTimeout keeps a server that hangs from hanging the diagnosis.
const diagnosisTimeout = 2 * time.Minute

// Diagnose checks each server of cfg with a few short samples, and reports as it goes.
func Diagnose(ctx context.Context, cfg Config, report func(Finding)) error {
	cfg.Timeout = min(cmp.Or(cfg.Timeout, DefaultTimeout), diagnosisTimeout)
	c, err := newClient(cfg, zerolog.Nop())
	if err != nil {
		return err
	}
	defer c.Close()
	for _, s := range c.servers {
		if !c.diagnoseReach(ctx, s, report) || cfg.Native {
			continue
		}
		e, err := c.checkTokens(ctx, s)
		report(c.diagnoseTools(ctx, s, cmp.Or(e, c.engine, unknownEngine)))
		if err != nil {
			report(c.lacking("token ids", cfg.captures(), err))
			continue
		}
		report(Finding{"token ids", OK, "ids and logprobs come back with --engine " + e.name, ""})
		report(c.diagnoseLogprobs(ctx, s, e))
		if e.hidesFinish {
			if err := c.checkEnds(ctx, s); err != nil {
				report(Finding{
					"aborts", Warning, c.clean("an aborted tool call would pass for a whole one: " + err.Error()),
					"Let /v1/completions through to vLLM, or use --model-stream.",
				})
			}
		}
		if err := c.checkSplice(ctx, s, e); err != nil {
			report(c.lacking("splice", cfg.Splice, err))
		} else {
			report(Finding{"splice", OK, "the engine renders requests and samples from ids", ""})
		}
	}
	return ctx.Err()
}

func (c *Client) lacking(subject string, needed bool, err error) Finding {
	found := Finding{Subject: subject, Verdict: Absent}
	if needed {
		found.Verdict = Failure
	}
	if f := asFault(err); f != nil {
		found.Cure, f.cure = f.cure, ""
	}
	found.Text = c.clean(err.Error())
	return found
}

func (c *Client) diagnoseReach(ctx context.Context, s *server, report func(Finding)) bool {
	listed, err := c.listModels(ctx, s)
	if !c.cfg.Native { // a native upstream need not speak Chat Completions
		probe := c.probe(ctx, s, nil)
		_, err = probe.complete(ctx, probe.out, nil)
	}
	if err != nil {
		found := c.lacking("model", true, err)
		if len(listed.names) > 0 && c.cfg.Name != "" && !slices.Contains(listed.names, c.cfg.Name) {
			found.Cure = c.clean("Give --model one of the names that it lists: " + strings.Join(listed.names, ", "))
		}
		report(found)
		return false
	}
	report(Finding{"model", OK, c.clean(s.api + " serves " + cmp.Or(c.ModelName(ctx), "a model that it does not name")), ""})
	return true
}

func (c *Client) diagnoseTools(ctx context.Context, s *server, e *engine) Finding {
	probe := c.probe(ctx, s, nil)
	probe.out.Messages = []string{`{"role":"user","content":"List the files in this folder. Call the bash tool at once."}`}
	probe.out.Tools = json.RawMessage(`[{"type":"function","function":{"name":"bash","description":"Run a shell command.",` +
		`"parameters":{"type":"object","properties":{"command":{"type":"string"}},"required":["command"]}}}]`)
	lengthen := func(tokens string) { probe.out.Settings["max_tokens"] = json.RawMessage(tokens) }
	lengthen("64")
	reply, err := probe.complete(ctx, probe.out, nil)
	if err == nil && reply.FinishReason == "length" && (reply.Message.Reasoning != "" || strings.Contains(reply.Message.Text(), "<think>")) {
		lengthen("1024")
		reply, err = probe.complete(ctx, probe.out, nil)
	}
	switch {
	case err != nil:
		found := c.lacking("tool calls", true, err)
		found.Cure = e.toolsCure
		return found
	case len(reply.Message.ToolCalls) == 0:
		return Finding{"tool calls", Warning, c.clean(fmt.Sprintf("asked for a call, the model gave only text: %.80q", reply.Message.Text())), e.toolsCure}
	}
	return Finding{"tool calls", OK, "a call was made and parsed", ""}
}

// diagnoseLogprobs compares the gap between the two likeliest tokens at two
// temperatures. In processed logprobs it halves when the temperature doubles.
func (c *Client) diagnoseLogprobs(ctx context.Context, s *server, e *engine) Finding {
	gapAt := func(temperature string) float64 {
		probe, gap := c.probe(ctx, s, e), math.NaN()
		for name, value := range map[string]string{"temperature": temperature, "top_logprobs": "2", "top_p": "1", "top_k": "20", "min_p": "0"} {
			probe.out.Settings[name] = json.RawMessage(value)
		}
		probe.out.Take = func(key string, value []byte) bool {
			var logprobs struct {
				Content []struct {
					Top []struct{ Logprob float64 } `json:"top_logprobs"`
				}
			}
			if key != "logprobs" || json.Unmarshal(value, &logprobs) != nil || len(logprobs.Content) == 0 {
				return false
			}
			var top []float64
			for _, entry := range logprobs.Content[0].Top {
				top = append(top, entry.Logprob)
			}
			// vLLM lists the sampled token first, so the second need not be the runner-up.
			if slices.Sort(top); len(top) >= 2 {
				gap = top[len(top)-1] - top[len(top)-2]
			}
			return true
		}
		_, _ = probe.complete(ctx, probe.out, nil) // a failure leaves the gap unknown
		return gap
	}
	// At these temperatures the sampled token is nearly always the likeliest.
	switch ratio := gapAt("0.1") / gapAt("0.2"); {
	case math.Abs(ratio-2) < 0.3:
		return Finding{"logprobs", OK, "processed: they follow the temperature", ""}
	case math.Abs(ratio-1) < 0.3:
		return Finding{"logprobs", Warning, "raw: they are those of before temperature, top-k and top-p", e.logprobsCure}
	}
	return Finding{"logprobs", Warning, "cannot tell whether they are raw or processed", e.logprobsCure}
}
