package transcript

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/interpose/interpose/trace"
)

func (p *printer) summary() {
	t := p.trace
	field := func(name, value string) {
		if value != "" {
			p.line(p.say(dim, "%-9s", name), p.say(plain, "%s", p.clip(value)))
		}
	}
	p.line(p.say(dim, "rollout  "), p.say(bold, "%s", t.ID))
	p.line(append([]string{p.say(dim, "status   ")}, p.outcome()...)...)
	field("task", t.TaskID)
	field("run", t.Run)
	field("group", t.Group)
	if t.ForkedFrom != nil {
		field("fork of", fmt.Sprintf("%s at turn %d", t.ForkedFrom.ID, t.ForkedFrom.Turn))
	}
	field("harness", t.Harness)
	model := t.Model
	if t.ModelVersion != "" {
		model = strings.TrimSpace(model + " (version " + t.ModelVersion + ")")
	}
	field("model", model)
	when := t.Started.Local().Format(time.DateTime)
	if t.Sealed {
		when += ", took " + Duration(t.Ended.Sub(t.Started))
	}
	field("started", when)
	field("turns", fmt.Sprintf("%d sampled, with %d tokens in and %d out", t.Turns, t.Usage.PromptTokens, t.Usage.CompletionTokens))
	field("scores", pairs(t.Scores))
	field("faults", pairs(t.ScoreErrors))
	field("metrics", pairs(t.Metrics))
	field("acted", pairs(t.Interventions))
	for _, name := range slices.Sorted(maps.Keys(t.ScoreNotes)) {
		field("note of", name)
		p.text("  ", plain, t.ScoreNotes[name])
	}
}

func (p *printer) outcome() []string {
	t := p.trace
	parts := []string{p.say(cmp.Or(statusStyles[t.Status], yellow), "%s", Status(t.Summary))}
	if t.Reward == nil {
		parts = append(parts, p.say(plain, ", no reward"))
	} else {
		parts = append(parts, p.say(plain, ", reward "), p.say(bold, "%g", *t.Reward))
	}
	if t.Reason != "" {
		parts = append(parts, p.say(plain, ": %s", p.clip(t.Reason)))
	}
	return parts
}

// Status returns a rollout's status with the cause of a failure.
func Status(s trace.Summary) string {
	if s.Cause != "" {
		return fmt.Sprintf("%s (%s)", s.Status, s.Cause)
	}
	return string(s.Status)
}

// Duration returns d to a precision that suits its size.
func Duration(d time.Duration) string {
	switch {
	case d >= time.Minute:
		d = d.Round(time.Second)
	case d >= time.Second:
		d = d.Round(time.Second / 10)
	case d >= time.Millisecond:
		d = d.Round(time.Millisecond)
	}
	return d.Round(time.Microsecond).String()
}

func pairs[V any](m map[string]V) string {
	var all []string
	for _, name := range slices.Sorted(maps.Keys(m)) {
		all = append(all, fmt.Sprintf("%s=%v", name, m[name]))
	}
	return strings.Join(all, "  ")
}
