package interception

import (
	"fmt"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/interpose/interpose/trace"
)

// metrics holds a server's Prometheus metrics. No label names a rollout.
type metrics struct {
	open                                     prometheus.Gauge
	rollouts, decisions, failures, discarded *prometheus.CounterVec
	turns, modelFailures                     prometheus.Counter
	promptTokens, completionTokens           prometheus.Counter
	upstream, commit, tool                   prometheus.Observer
	interceptor                              *prometheus.HistogramVec
}

// newMetrics registers the metrics with reg, unless it is nil.
func newMetrics(reg prometheus.Registerer) (*metrics, error) {
	var all []prometheus.Collector
	counters := func(name, help string, labels ...string) *prometheus.CounterVec {
		c := prometheus.NewCounterVec(prometheus.CounterOpts{Name: "interpose_" + name + "_total", Help: help}, labels)
		all = append(all, c)
		return c
	}
	seconds := func(name, help string, least float64, labels ...string) *prometheus.HistogramVec {
		h := prometheus.NewHistogramVec(prometheus.HistogramOpts{
			Name: "interpose_" + name + "_seconds", Help: help, Buckets: prometheus.ExponentialBuckets(least, 2.5, 14),
		}, labels)
		all = append(all, h)
		return h
	}
	tokens := counters("tokens", "Tokens of sampled turns.", "kind")
	m := &metrics{
		open:             prometheus.NewGauge(prometheus.GaugeOpts{Name: "interpose_rollouts_open", Help: "Rollouts that are not sealed."}),
		rollouts:         counters("rollouts", "Sealed rollouts.", "status", "cause"),
		turns:            counters("turns", "Sampled turns.").WithLabelValues(),
		promptTokens:     tokens.WithLabelValues("prompt"),
		completionTokens: tokens.WithLabelValues("completion"),
		modelFailures:    counters("upstream_failures", "Model calls that failed after their retries.").WithLabelValues(),
		discarded:        counters("discarded_samples", "Samples that the model server could not parse."),
		decisions:        counters("interceptor_decisions", "Runs of an interceptor that gave a decision.", "interceptor", "event", "decision"),
		failures:         counters("interceptor_failures", "Runs of an interceptor that failed.", "interceptor", "event"),
		upstream:         seconds("upstream", "Time of a model call, with its retries.", 0.01).WithLabelValues(),
		commit:           seconds("commit", "Time that an answer waited for its commit.", 0.0001).WithLabelValues(),
		tool:             seconds("hook", "Time to answer a /tool request.", 0.0001).WithLabelValues(),
		interceptor:      seconds("interceptor", "Time of one run of an interceptor.", 0.0001, "interceptor", "event"),
	}
	if reg != nil {
		for _, c := range append(all, m.open) {
			if err := reg.Register(c); err != nil {
				return nil, fmt.Errorf("register metrics: %w", err)
			}
		}
	}
	return m, nil
}

func (m *metrics) sampled(call trace.ModelCall, usage trace.Usage) {
	m.turns.Inc()
	m.promptTokens.Add(float64(max(usage.PromptTokens, 0)))
	m.completionTokens.Add(float64(max(usage.CompletionTokens, 0)))
	m.upstream.Observe(call.Ended.Sub(call.Started).Seconds())
}

func (m *metrics) receipts(receipts []trace.Receipt) {
	for _, r := range receipts {
		m.interceptor.WithLabelValues(r.Interceptor, r.Event).Observe(r.DurationMS / 1000)
		if r.Error != "" {
			m.failures.WithLabelValues(r.Interceptor, r.Event).Inc()
		} else {
			m.decisions.WithLabelValues(r.Interceptor, r.Event, r.Decision).Inc()
		}
	}
}
