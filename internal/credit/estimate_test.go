package credit

import (
	"math"
	"math/rand/v2"
	"testing"
)

const turns, forksPerTurn, trials = 10, 16, 100

// named counts the trials that name each turn, with 0 for none. draw gives the reward of one fork.
func named(seed uint64, draw func(random *rand.Rand, turn int) float64) map[int]int {
	counts := map[int]int{}
	for trial := range uint64(trials) {
		random, rewards := rand.New(rand.NewPCG(seed, trial)), map[int][]float64{}
		for turn := range turns + 1 {
			for range forksPerTurn {
				rewards[turn] = append(rewards[turn], draw(random, turn))
			}
		}
		if turn := decidingTurn(estimate(rewards)); turn != nil {
			counts[*turn]++
		} else {
			counts[0]++
		}
	}
	return counts
}

func coin(random *rand.Rand, chance float64) float64 {
	if random.Float64() < chance {
		return 1
	}
	return 0
}

func step(turn, at int, before, after float64) float64 {
	if turn < at {
		return before
	}
	return after
}

func TestTheTurnThatMatteredIsNamed(t *testing.T) {
	for name, draw := range map[string]func(r *rand.Rand, turn, at int) float64{
		"up":   func(r *rand.Rand, turn, at int) float64 { return coin(r, step(turn, at, 0.1, 0.9)) },
		"down": func(r *rand.Rand, turn, at int) float64 { return coin(r, step(turn, at, 0.9, 0.1)) },
		"tiny": func(r *rand.Rand, turn, at int) float64 { return 1e6 + 1e-4*coin(r, step(turn, at, 0.1, 0.9)) },
		"bell": func(r *rand.Rand, turn, at int) float64 { return step(turn, at, -50, -20) + 10*r.NormFloat64() },
	} {
		places := []int{turns} // the first and the last are the hardest
		if name == "up" {
			places = []int{1, turns / 2, turns}
		}
		for _, at := range places {
			counts := named(uint64(at), func(r *rand.Rand, turn int) float64 { return draw(r, turn, at) })
			t.Logf("%s at turn %d: named in %d", name, at, counts[at])
			if counts[at] < 95 {
				t.Errorf("%s at turn %d: the turns named were %v", name, at, counts)
			}
		}
	}
}

func TestNoTurnIsNamedWhereNoneMatters(t *testing.T) {
	for name, draw := range map[string]func(*rand.Rand, int) float64{
		"0.1":        func(r *rand.Rand, _ int) float64 { return coin(r, 0.1) },
		"0.5":        func(r *rand.Rand, _ int) float64 { return coin(r, 0.5) },
		"0.9":        func(r *rand.Rand, _ int) float64 { return coin(r, 0.9) },
		"constant":   func(*rand.Rand, int) float64 { return 0.1 },
		"heavy tail": func(r *rand.Rand, _ int) float64 { return math.Exp(3 * r.NormFloat64()) },
		"even climb": func(r *rand.Rand, turn int) float64 { return float64(turn) + r.NormFloat64() },
	} {
		counts := named(77, draw)
		t.Logf("%s: none named in %d", name, counts[0])
		if counts[0] < 95 {
			t.Errorf("%s: the turns named were %v", name, counts)
		}
	}
}

func TestValuesAndTheirUncertainty(t *testing.T) {
	values := estimate(map[int][]float64{0: make([]float64, 16), 1: {1, 0, 1, 1}, 2: nil, 3: {1}, 5: {1, 1}})
	near := func(got *float64, want float64) bool { return got != nil && math.Abs(*got-want) < 1e-4 }
	// Agresti and Coull's bound for 0 of 16 is 0.1 + 1.96 * sqrt(0.1 * 0.9 / 20).
	if v := values[0]; !near(v.Value, 0) || !near(v.Low, 0) || !near(v.High, 0.2315) || v.Change != nil {
		t.Errorf("turn 0: %+v", v)
	}
	if v := values[1]; !near(v.Value, 0.75) || !near(v.StdErr, 0.25) || !near(v.Change, 0.75) {
		t.Errorf("turn 1: %+v", v)
	}
	if values[2].Value != nil || values[3].StdErr != nil || values[3].Change != nil || values[4].Change != nil {
		t.Errorf("something that was not measured has a figure: %+v", values[2:])
	}
	if turn := decidingTurn(estimate(map[int][]float64{0: {0}, 1: {1}})); turn != nil {
		t.Errorf("one fork a turn named turn %d", *turn)
	}
}
