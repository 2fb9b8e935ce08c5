package files

import "github.com/interpose/interpose/trace"

// Together returns, for each call whose effects cannot be told from those of others, how many calls share them.
func Together(steps []trace.FileStep) map[string]int {
	counts := map[string]int{}
	for _, step := range steps {
		if len(step.Calls) < 2 || len(step.Edits)+len(step.Touched) == 0 {
			continue
		}
		for _, call := range step.Calls {
			counts[call] = max(counts[call], len(step.Calls))
		}
	}
	return counts
}
