package run

import (
	"encoding/json"
	"fmt"
	"slices"
	"testing"

	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/trace"
)

func TestEachRolloutHasItsOwnSeed(t *testing.T) {
	seven := Settings{Sampling: interception.Sampling{"seed": 7, "top_k": 5}}
	seeds := func(spec Spec, taken ...string) (all []string) {
		for task := range spec.Tasks {
			for _, member := range spec.members(Defaults{}, progress{task, len(spec.Tasks), len(taken), taken}) {
				all = append(all, fmt.Sprint(member.on(interception.Options{}).Sampling["seed"]))
			}
		}
		return all
	}
	one, two := make([]json.RawMessage, 1), make([]json.RawMessage, 2)
	fork := func(turn int) Spec {
		return Spec{Tasks: one, N: 1, inherited: &seven, Replay: &interception.Replay{Trace: &trace.Trace{}, Turns: turn}}
	}
	hosted := func(spec Spec, number int) string {
		return fmt.Sprint(spec.Hosted(Defaults{Settings: seven}, number).Sampling["seed"])
	}
	run := seeds(Spec{Tasks: two, N: 3, Settings: seven})
	forks := fork(3)
	forks.N = 2
	all := slices.Concat(run, seeds(fork(1)), seeds(fork(2)), seeds(forks), []string{"7", hosted(Spec{}, 100), hosted(Spec{}, 101), hosted(fork(1), 102)})
	if len(slices.Compact(slices.Sorted(slices.Values(all)))) != 14 {
		t.Errorf("some of these seeds are equal: %v", all)
	}

	ownSeed := fork(1)
	ownSeed.Settings = seven
	for name, c := range map[string]struct{ got, want []string }{
		"again":             {seeds(Spec{Tasks: two, N: 3, Settings: seven}), run},
		"resumed":           {seeds(Spec{Tasks: one, N: 3, Settings: seven}, run[1]), []string{run[0], run[2]}},
		"split up":          {seeds(Spec{Tasks: one, N: 1, Settings: seven, Position: &[2]int{1, 2}}), run[5:]},
		"for one rollout":   {seeds(Spec{Tasks: one, N: 1, Settings: seven}), []string{"7"}},
		"for one fork":      {seeds(ownSeed), []string{"7"}},
		"for a trainer's":   {[]string{hosted(Spec{Settings: seven}, 5)}, []string{"7"}},
		"asking for chance": {seeds(Spec{Tasks: one, N: 2, Settings: Settings{Sampling: interception.Sampling{"seed": -1}}}), []string{"-1", "-1"}},
	} {
		if !slices.Equal(c.got, c.want) {
			t.Errorf("%s: got %v, want %v", name, c.got, c.want)
		}
	}
}
