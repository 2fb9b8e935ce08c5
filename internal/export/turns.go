package export

import (
	"slices"

	"github.com/interpose/interpose/internal/credit"
	"github.com/interpose/interpose/trace"
)

// turnAdvantages returns a function that gives those of a row of the trace in hand.
// It gives nil unless they were asked for.
func (e *exporter) turnAdvantages() (func(trace.Row) []*float64, error) {
	if !e.TurnAdvantages {
		return func(trace.Row) []*float64 { return nil }, nil
	}
	measured, err := credit.Measure(e.store, e.trace, "")
	if err != nil {
		return nil, err
	}
	if !slices.ContainsFunc(measured.Values, func(v credit.Value) bool { return v.Change != nil }) {
		e.note("rollout", "kept %s with null turn advantages; ", "'interpose fork ID --turn all' measures them")
	}
	if len(measured.Warnings) > 0 {
		e.note("rollout", "kept %s with a warning about its forks; ", "'interpose credit ID' prints it")
	}
	return measured.Advantages(e.trace), nil
}

func optionalDecimals(values []*float64) []*decimal {
	var all []*decimal
	for _, value := range values {
		all = append(all, (*decimal)(value))
	}
	return all
}
