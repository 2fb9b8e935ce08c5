package run

import (
	"strconv"
	"strings"
	"testing"
)

// tries reads rewards, where "null" is a scorer's fault and "down" a sandbox's.
func tries(text string) (list []Try) {
	for _, word := range strings.Fields(text) {
		try := Try{unstarted: word == "down"}
		if reward, err := strconv.ParseFloat(word, 64); err == nil {
			try.Reward = &reward
		}
		list = append(list, try)
	}
	return list
}

func TestVerdicts(t *testing.T) {
	for _, c := range []struct {
		solution, untouched string
		want                Verdict
	}{
		{"1 2", "0 0.5", OK},
		{"1", "null", OK},
		{"", "0", NoSolution},
		{"", "1", PassesUntouched},
		{"", "down", Refused},
		{"0.9", "0", SolutionFails},
		{"null down", "1 1", SolutionFails},
		{"1 1", "1 1", PassesUntouched},
		{"1 0", "0 0", Flaky},
		{"1 1", "0 1", Flaky},
		{"1 1", "0 down", Flaky},
	} {
		finding := Finding{Solution: tries(c.solution), Untouched: tries(c.untouched)}
		if got := finding.judged(1); got.Verdict != c.want {
			t.Errorf("%+v: got %s: %s", c, got.Verdict, got.Reason)
		}
	}
}
