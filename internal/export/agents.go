package export

import (
	"maps"
	"slices"

	"github.com/interpose/interpose/storage"
	"github.com/interpose/interpose/trace"
)

// describeAgentRewards describes a group's rewards for each agent that has its own in any of the members.
func describeAgentRewards(members []trace.Summary) map[string]groupRewards {
	byAgent := map[string]groupRewards{}
	for _, member := range members {
		for agent := range member.AgentRewards {
			byAgent[agent] = groupRewards{}
		}
	}
	for agent := range byAgent {
		var rewards []storage.RewardCount
		for _, member := range members {
			if reward := member.RewardOf(agent); reward != nil {
				rewards = append(rewards, storage.RewardCount{Reward: *reward, Count: 1})
			}
		}
		byAgent[agent] = describeRewards(rewards)
	}
	return byAgent
}

// advantagesOf returns the advantage of each agent that has a turn in t, which is of this group.
func (g groupRewards) advantagesOf(t *trace.Trace) map[string]*decimal {
	all := map[string]*decimal{}
	for agent := range agentsOf(t) {
		baseline, hasOwn := g.byAgent[agent]
		if !hasOwn {
			baseline = g
		}
		all[agent] = baseline.advantage(t.RewardOf(agent))
	}
	return all
}

// agentsOf returns the agents that turns of t were sampled for. One that has no name is "".
func agentsOf(t *trace.Trace) map[string]bool {
	agents := map[string]bool{}
	for _, n := range t.Nodes {
		if n.Sampled {
			agents[n.Agent] = true
		}
	}
	return agents
}

// noteRewards says what is amiss with the rewards of the rows of the trace in hand.
func (e *exporter) noteRewards() {
	t, agents := e.trace, agentsOf(e.trace)
	for _, agent := range slices.Sorted(maps.Keys(t.AgentRewards)) {
		if !agents[agent] {
			e.note("rollout", "kept %s with a score for an agent that took no turn: ", agent)
		}
	}
	if t.AgentRewards != nil && leavesOutTurnRewards(t) {
		e.note("rollout", "kept %s in which an agent's own reward ", "does not include its turn_rewards")
	}
	unrewarded := func(row trace.Row) bool { return row.Reward == nil }
	switch {
	case t.AgentRewards == nil && t.Reward == nil:
		e.note("rollout", "kept %s with a null reward; ", "--min-reward=-inf leaves such out")
	case t.AgentRewards != nil && slices.ContainsFunc(t.Rows(trace.RowOptions{AllBranches: e.AllBranches, OnlyOutlines: true}), unrewarded):
		e.note("rollout", "kept %s with a null reward ", "for some of its agents")
	case e.Advantages && t.Group == "":
		e.note("rollout", "kept %s with a null advantage: ", "in no group")
	}
}

func leavesOutTurnRewards(t *trace.Trace) bool {
	for node, credit := range t.Credits() {
		if _, hasOwn := t.AgentRewards[t.Nodes[node].Agent]; hasOwn && credit.Reward != 0 {
			return true
		}
	}
	return false
}
