package trace_test

import (
	"encoding/json"
	"testing"

	"github.com/interpose/interpose/trace"
)

func TestAnAgentsRewardIsItsOwnScoresUnlessAFaultOrTheEndingSaysOtherwise(t *testing.T) {
	shared, own := trace.Score{Name: "a", Value: 1, Weight: 1}, trace.Score{Name: "c/a", Agent: "c", Value: 3, Weight: 2}
	done := trace.Ending{Status: trace.Completed}
	for name, c := range map[string]struct {
		end  trace.Ending
		more []trace.Score
		want string // the rollout's reward, and the agents'
	}{
		"apart":           {done, nil, `[1,{"c":6}]`},
		"a later score":   {done, []trace.Score{{Name: "c/a", Agent: "c", Value: 1, Weight: 4}}, `[1,{"c":4}]`},
		"only a metric":   {done, []trace.Score{{Name: "d/a", Agent: "d", Value: 9}}, `[1,{"c":6}]`},
		"its own fault":   {done, []trace.Score{{Name: "d/a", Agent: "d", Error: "no"}}, `[1,{"c":6,"d":null}]`},
		"a shared fault":  {done, []trace.Score{{Name: "b", Error: "no"}}, `[null,{"c":null}]`},
		"a lifted fault":  {done, []trace.Score{{Name: "b", Error: "no"}, {Name: "b"}}, `[1,{"c":6}]`},
		"a priced fault":  {done, []trace.Score{{Name: "c/b", Agent: "c", Error: "no"}, {Name: trace.FaultScore, Value: -2}}, `[1,{"c":-2}]`},
		"a failure":       {trace.Ending{Status: trace.Failed}, nil, `[null,{"c":null}]`},
		"a guard's price": {trace.Ending{Status: trace.Terminated, FixedReward: new(-1.0)}, nil, `[-1,{"c":-1}]`},
	} {
		scores := append([]trace.Score{shared, own}, c.more...)
		if got, _ := json.Marshal([]any{trace.Reward(c.end, scores), trace.AgentRewards(c.end, scores)}); string(got) != c.want {
			t.Errorf("%s: got %s", name, got)
		}
	}
}
