package trace

import (
	"slices"
	"strings"
)

// FullName returns the name that the score is stored under. That of an agent's score
// starts with "AGENT/", so that two agents can have scores of one name.
func (s Score) FullName() string {
	if s.Agent == "" || strings.HasPrefix(s.Name, s.Agent+"/") {
		return s.Name
	}
	return s.Agent + "/" + s.Name
}

// AgentRewards derives the reward of each agent that has scores of its own, metrics aside.
// It is what [Reward] would make of those scores alone. A fault of one of the rollout's own
// scorers counts too, since that scorer may have been about to score the agent.
func AgentRewards(end Ending, scores []Score) map[string]*float64 {
	var rewards map[string]*float64
	for _, s := range scores {
		_, done := rewards[s.Agent]
		if s.Agent == "" || done {
			continue
		}
		counted, weighted := scoresOf(s.Agent, scores)
		if !weighted {
			continue
		}
		if rewards == nil {
			rewards = map[string]*float64{}
		}
		rewards[s.Agent] = Reward(end, counted)
	}
	return rewards
}

// scoresOf returns the scores that bear on an agent's reward, as if they were a rollout's,
// and whether any of its own is more than a metric.
func scoresOf(agent string, scores []Score) (counted []Score, weighted bool) {
	seen := map[string]bool{}
	for _, s := range slices.Backward(scores) {
		superseded := seen[s.Name]
		seen[s.Name] = true
		isFault := s.Error != "" && s.Fault != MetricFault
		switch {
		case superseded:
		case s.Agent == agent:
			weighted = weighted || isFault || s.Weight != 0
			s.Agent = ""
			counted = append(counted, s)
		case s.Agent == "" && (isFault || s.Name == FaultScore):
			counted = append(counted, s)
		}
	}
	slices.Reverse(counted)
	return counted, weighted
}

// RewardOf returns the reward of an agent's turns: its own if it has one, and else the rollout's.
func (s Summary) RewardOf(agent string) *float64 {
	if reward, hasOwn := s.AgentRewards[agent]; hasOwn {
		return reward
	}
	return s.Reward
}

// canShareRow reports whether two turns train one model toward one reward.
func (t *Trace) canShareRow(a, b *turn) bool {
	agentA, agentB := t.Nodes[a.node].Agent, t.Nodes[b.node].Agent
	_, ownA := t.AgentRewards[agentA]
	_, ownB := t.AgentRewards[agentB]
	oneReward := agentA == agentB || (!ownA && !ownB)
	return oneReward && a.call.NamedModel == b.call.NamedModel
}
