package storage

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"slices"

	"github.com/interpose/interpose/trace"
)

// Stats sums up a set of rollouts.
type Stats struct {
	Rollouts int `json:"rollouts"`
	// MeanReward is that of the rollouts that have a reward, or nil if none has.
	MeanReward *float64 `json:"mean_reward"`
	// Statuses and Harnesses count rollouts.
	Statuses  map[trace.Status]int `json:"statuses"`
	Harnesses map[string]int       `json:"harnesses"`
	// Rewards has each distinct reward, in rising order.
	Rewards []RewardCount `json:"rewards"`
	// Versions is in order of first use, and leaves out rollouts without a version.
	Versions []VersionStats `json:"versions"`
	// Interventions has the busiest interceptor first.
	Interventions []InterceptorStats `json:"interventions"`
}

// RewardCount says how many rollouts have a reward.
type RewardCount struct {
	Reward float64 `json:"reward"`
	Count  int     `json:"count"`
}

// VersionStats sums up the rollouts whose last turn one model version sampled.
type VersionStats struct {
	Version  string `json:"version"`
	Rollouts int    `json:"rollouts"`
	// Rewarded counts those that have a reward, and MeanReward is nil if none has.
	Rewarded   int      `json:"rewarded"`
	MeanReward *float64 `json:"mean_reward"`
}

// InterceptorStats says how often an interceptor intervened, and in how many rollouts.
type InterceptorStats struct {
	Interceptor string `json:"interceptor"`
	Count       int    `json:"count"`
	Rollouts    int    `json:"rollouts"`
}

// alike is a number of rollouts that are the same as far as Stats can tell.
type alike struct {
	status           trace.Status
	harness, version string
	reward           *float64
	interventions    []byte
	count            int
}

// Stats sums up all that f selects, whatever its order, limit and offset.
func (s *Store) Stats(f Filter) (Stats, error) {
	condition, args, err := s.where(f)
	if err != nil {
		return Stats{}, err
	}
	// One pass over the table: each row that crosses into Go costs more than grouping it.
	groups, err := collect(s.reads, func(a *alike) []any {
		return []any{&a.version, &a.reward, &a.status, &a.harness, &a.interventions, &a.count}
	}, `SELECT model_version, reward, status, harness, interventions, count(*) FROM `+f.table()+` WHERE `+condition+`
		GROUP BY 1, 2, 3, 4, 5 ORDER BY min(started)`, args...)
	if err != nil {
		return Stats{}, explain(err)
	}
	stats := Stats{Statuses: map[trace.Status]int{}, Harnesses: map[string]int{}, Rewards: []RewardCount{}, Versions: []VersionStats{}}
	rewards, versions := map[float64]int{}, map[string]int{}
	var overall mean
	var byVersion []mean
	for _, g := range groups {
		stats.Rollouts += g.count
		stats.Statuses[g.status] += g.count
		stats.Harnesses[g.harness] += g.count
		if g.reward != nil {
			rewards[*g.reward] += g.count
		}
		overall.add(g)
		if g.version == "" {
			continue
		}
		if _, ok := versions[g.version]; !ok {
			versions[g.version] = len(stats.Versions)
			stats.Versions, byVersion = append(stats.Versions, VersionStats{Version: g.version}), append(byVersion, mean{})
		}
		stats.Versions[versions[g.version]].Rollouts += g.count
		byVersion[versions[g.version]].add(g)
	}
	stats.MeanReward = overall.value()
	for i, m := range byVersion {
		stats.Versions[i].MeanReward, stats.Versions[i].Rewarded = m.value(), m.count
	}
	for _, reward := range slices.Sorted(maps.Keys(rewards)) {
		stats.Rewards = append(stats.Rewards, RewardCount{reward, rewards[reward]})
	}
	stats.Interventions, err = countInterventions(groups)
	return stats, err
}

// mean is a mean of rewards in the making.
type mean struct {
	sum   float64
	count int
}

func (m *mean) add(g alike) {
	if g.reward != nil {
		m.sum += *g.reward * float64(g.count)
		m.count += g.count
	}
}

func (m mean) value() *float64 {
	if m.count == 0 || !finite(m.sum) {
		return nil
	}
	return new(m.sum / float64(m.count))
}

func countInterventions(groups []alike) ([]InterceptorStats, error) {
	rollouts := map[string]int{}
	for _, g := range groups {
		if g.interventions != nil {
			rollouts[string(g.interventions)] += g.count
		}
	}
	byName := map[string]InterceptorStats{}
	for text, n := range rollouts {
		var counts map[string]int
		if json.Unmarshal([]byte(text), &counts) != nil {
			return nil, fmt.Errorf("a rollout's count of interventions is %w", errDamaged)
		}
		for name, count := range counts {
			byName[name] = InterceptorStats{name, byName[name].Count + n*count, byName[name].Rollouts + n}
		}
	}
	all := slices.AppendSeq([]InterceptorStats{}, maps.Values(byName))
	slices.SortFunc(all, func(a, b InterceptorStats) int {
		return cmp.Or(b.Count-a.Count, cmp.Compare(a.Interceptor, b.Interceptor))
	})
	return all, nil
}
