package forks

import (
	"encoding/json"
	"flag"
	"fmt"
	"math/rand/v2"
	"regexp"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/interpose/interpose/internal/scripted"
	"github.com/interpose/interpose/trace"
)

var creditTrials = flag.Int("credit-trials", 1, "how many rollouts of ten turns to fork 16 times at each, for each kind of policy")

func repliesIn(r scripted.Request) (n int) {
	for _, m := range r.Messages {
		if m.Role == trace.Assistant {
			n++
		}
	}
	return n
}

func TestForksAtEveryTurnMarkTheOneThatDecided(t *testing.T) {
	var tries atomic.Int32
	l := newLab(t, func(r scripted.Request) scripted.Step {
		switch turn := repliesIn(r) + 1; {
		case turn == 2 && tries.Add(1)%8 == 1:
			return scripted.Step{Shell: []string{"touch hello.txt"}}
		case turn < 3:
			return scripted.Step{Shell: []string{"ls"}}
		}
		return scripted.Step{Say: "Done."}
	})
	parent := l.rollout("run", "--sandbox", "none", "--model-url", l.url, "--prompt", "Go.", "--check", "test -e hello.txt")
	if _, stderr := l.interpose(1, "credit", parent); !strings.Contains(stderr, "has no forks") {
		t.Errorf("with no forks: %s", stderr)
	}

	groups := map[string]int{}
	for _, fork := range l.rollouts("fork", parent, "--turn", "all", "-n", "2", "--concurrency", "1") {
		groups[fork.Group]++
	}
	if len(groups) != 4 {
		t.Errorf("the groups are %v", groups)
	}
	stdout, _ := l.interpose(0, "fork", "--resume", "-n", "8", "--concurrency", "1")
	t.Log(stdout)
	for _, want := range []string{`(?m)^1 +8 +0\.\d+ `, `(?m)^2 +8 +1\.000 .*◆.*touch hello.txt`, `(?m)^3 +8 +1\.000 .*\+0\.000`, "Turn 2 decided"} {
		if !regexp.MustCompile(want).MatchString(stdout) {
			t.Errorf("want %s", want)
		}
	}

	// Neither forks under another guard nor pruning may move the values.
	values := func() string {
		stdout, _ := l.interpose(0, "credit", parent, "--json")
		values, _, _ := strings.Cut(stdout, `"warnings"`)
		return values
	}
	before := values()
	l.rollouts("fork", parent, "--turn", "1,2", "--interceptor", "policy.toml")
	for group := range groups {
		l.interpose(0, "prune", "--group", group)
	}
	if after := values(); after != before {
		t.Errorf("the values were\n%s\nand are\n%s", before, after)
	}
	if _, stderr := l.interpose(2, "fork", parent, "--turn", "1,9"); !strings.Contains(stderr, "from 0 to 3") {
		t.Errorf("a turn past the end: %s", stderr)
	}
}

// gambler takes ten turns. If it has the insight at its key turn, it succeeds 9 times in 10, and
// otherwise never. It has it 1 time in 9, so its chance until then is 0.1.
type gambler struct {
	mu      sync.Mutex
	random  *rand.Rand
	keyTurn int  // 0 if no turn matters
	lucky   bool // makes the insight certain, for the rollout that is to be forked
}

func (g *gambler) next(r scripted.Request) scripted.Step {
	g.mu.Lock()
	defer g.mu.Unlock()
	if repliesIn(r)+1 == g.keyTurn && (g.lucky || g.random.IntN(9) == 0) {
		return scripted.Step{Say: "Eureka."}
	}
	return scripted.Step{Say: "Hm."}
}

func (g *gambler) set(change func()) {
	g.mu.Lock()
	defer g.mu.Unlock()
	change()
}

// trial forks one rollout of the gambler 16 times at every turn, and returns the turn that is named, or 0.
func (g *gambler) trial(a *api, seed uint64, keyTurn int) int {
	g.set(func() { g.random, g.keyTurn, g.lucky = rand.New(rand.NewPCG(seed, 1)), keyTurn, true })
	more, _ := json.Marshal(slices.Repeat([]string{"Go on."}, 9))
	parent := a.run(fmt.Sprintf(`{"harness":"chat","tasks":[{"prompt":"Think.","user_turns":%s}]}`, more))
	g.set(func() { g.lucky = false })

	forks := a.send("POST", a.url+"/api/runs", "admin", `{"n":16,"fork":{"id":"`+parent+`","turn":"all"}}`)["id"].(string)
	luck := rand.New(rand.NewPCG(seed, 2))
	for line := range strings.Lines(a.text("GET", a.url+"/api/runs/"+forks+"/results", "admin", "")) {
		var fork result
		json.Unmarshal([]byte(line), &fork)
		chance, reward := 0.0, 0
		switch {
		case keyTurn == 0:
			chance = 0.5
		case strings.Contains(a.text("GET", a.url+"/api/rollouts/"+fork.ID, "admin", ""), "Eureka."):
			chance = 0.9
		}
		if luck.Float64() < chance {
			reward = 1
		}
		a.send("POST", a.url+"/api/rollouts/"+fork.ID+"/scores", "admin", fmt.Sprintf(`{"name":"won","value":%d}`, reward))
	}
	credit := a.send("GET", a.url+"/api/rollouts/"+parent+"/credit", "admin", "")
	if values := credit["values"].([]any); len(values) != 11 || len(credit["warnings"].([]any)) > 0 {
		a.Fatalf("the credit is %v", credit)
	}
	named, _ := credit["deciding_turn"].(float64)
	return int(named)
}

// Package credit has many more trials of the statistics alone.
func TestSeededTrialsNameTheRightTurnOrNone(t *testing.T) {
	g := new(gambler)
	l := newLab(t, g.next)
	l.model.Record = false
	a := l.serve("--model-url", l.url, "--sandbox", "none", "--concurrency", "1")
	named, silent := 0, 0
	for trial := range *creditTrials {
		keyTurn := (trial+5)%10 + 1
		if g.trial(a, uint64(2*trial), keyTurn) == keyTurn {
			named++
		}
		if g.trial(a, uint64(2*trial+1), 0) == 0 {
			silent++
		}
	}
	t.Logf("of %d trials each, the key turn was named in %d, and with no key turn none was in %d", *creditTrials, named, silent)
	if 100*min(named, silent) < 95**creditTrials {
		t.Error("want 95 in 100 of each")
	}
}
