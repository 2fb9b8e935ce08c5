package credit

import (
	"cmp"
	"maps"
	"math"
	"math/rand/v2"
	"slices"
)

// estimate returns the value at each turn, from the rewards of its forks.
func estimate(rewards map[int][]float64) []Value {
	worst, best := math.Inf(1), math.Inf(-1)
	for _, ofTurn := range rewards {
		for _, reward := range ofTurn {
			worst, best = min(worst, reward), max(best, reward)
		}
	}
	values := []Value{}
	for _, turn := range slices.Sorted(maps.Keys(rewards)) {
		// Sorted, the rewards give the same figures in whatever order their forks ran.
		v := Value{Turn: turn, Forks: len(rewards[turn]), rewards: slices.Sorted(slices.Values(rewards[turn]))}
		mean, squares := moments(v.rewards)
		if v.Forks > 0 {
			v.Value = &mean
		}
		if v.Forks > 1 {
			v.StdErr = new(math.Sqrt(squares / float64(v.Forks-1) / float64(v.Forks)))
		}
		if v.Forks > 0 && worst < best {
			v.Low, v.High = interval(v.rewards, worst, best)
		}
		values = appendValue(values, v)
	}
	return values
}

// appendValue adds v, with its change from the value before it.
func appendValue(values []Value, v Value) []Value {
	if len(values) == 0 || v.Value == nil {
		return append(values, v)
	}
	if before := values[len(values)-1]; before.Turn == v.Turn-1 && before.Value != nil {
		v.Change = new(*v.Value - *before.Value)
	}
	return append(values, v)
}

// moments returns the mean, and the sum of the squared distances from it. With
// Welford's method, equal rewards give exactly that reward and exactly 0.
func moments(rewards []float64) (mean, squares float64) {
	for i, reward := range rewards {
		distance := reward - mean
		mean += distance / float64(i+1)
		squares += distance * (reward - mean)
	}
	return mean, squares
}

// interval is Agresti and Coull's, for rewards on any scale: it counts two more forks with the
// worst reward seen at any turn, and two with the best. So a few forks that agree do not pass for certainty.
func interval(rewards []float64, worst, best float64) (low, high *float64) {
	const z95 = 1.96
	padded := append([]float64{worst, worst, best, best}, rewards...)
	centre, squares := moments(padded)
	margin := z95 * math.Sqrt(squares) / float64(len(padded))
	return new(max(centre-margin, worst)), new(min(centre+margin, best))
}

const (
	// anyTurnLevel bounds how often a turn is named in a rollout where none matters.
	anyTurnLevel = 0.01
	// ownChangeLevel is for one turn's change, once the values are known to differ.
	ownChangeLevel = 0.05
	shuffles       = 1999
)

// decidingTurn returns the turn with the largest change that is beyond chance, or nil.
//
// The values are first tested all together, so that a long rollout has no more false
// alarms than a short one. A change must also be half the distance from the lowest
// value to the highest: no one turn decides a slow climb.
func decidingTurn(values []Value) *int {
	var forked [][]float64
	var changed []int // places in values
	lowest, highest := math.Inf(1), math.Inf(-1)
	for i, v := range values {
		if v.Value == nil {
			continue
		}
		forked = append(forked, v.rewards)
		lowest, highest = min(lowest, *v.Value), max(highest, *v.Value)
		if v.Change != nil {
			changed = append(changed, i)
		}
	}
	if len(changed) == 0 || !meansDiffer(forked, anyTurnLevel) {
		return nil
	}
	size := func(i int) float64 { return math.Abs(*values[i].Change) }
	// Of two equal changes, the later was not undone.
	slices.SortFunc(changed, func(a, b int) int { return cmp.Or(cmp.Compare(size(b), size(a)), b-a) })
	for _, i := range changed {
		if size(i) >= (highest-lowest)/2 && meansDiffer([][]float64{values[i-1].rewards, values[i].rewards}, ownChangeLevel) {
			return &values[i].Turn
		}
	}
	return nil
}

// meansDiffer is a permutation test, which assumes nothing of how rewards are distributed. It
// deals them out to the groups at random, and counts how often the means lie as far apart as they really do.
func meansDiffer(groups [][]float64, level float64) bool {
	rewards := slices.Concat(groups...)
	mean, _ := moments(rewards)
	spread := func() (squares float64) {
		rest := rewards
		for _, group := range groups {
			sum := 0.0
			for _, reward := range rest[:len(group)] {
				sum += reward - mean
			}
			squares += sum * sum / float64(len(group))
			rest = rest[len(group):]
		}
		return squares
	}
	const rounding = 1e-9 // the same deal in another order must count as a tie
	observed := spread() * (1 - rounding)
	random := rand.New(rand.NewPCG(1, 2)) // fixed, so that the same forks always get the same verdict
	asFar := 1                            // the real deal is one
	for range shuffles {
		random.Shuffle(len(rewards), func(i, j int) { rewards[i], rewards[j] = rewards[j], rewards[i] })
		if spread() >= observed {
			asFar++
		}
		if float64(asFar) > level*(shuffles+1) {
			return false
		}
	}
	return true
}
