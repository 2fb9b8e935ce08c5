package export

import (
	"maps"
	"slices"

	"github.com/interpose/interpose/storage"
	"github.com/interpose/interpose/trace"
)

// agentGroup describes the rewards that an agent had in the group of the trace in hand.
// It reports false if that agent had the rollout's reward throughout.
func (e *exporter) agentGroup(agent string) (groupRewards, bool, error) {
	name := e.trace.Group
	if agent == "" || name == "" {
		return groupRewards{}, false, nil
	}
	if _, read := e.agentGroups[name]; !read {
		byAgent, err := e.readAgentGroups(name)
		if err != nil {
			return groupRewards{}, false, err
		}
		e.agentGroups[name] = byAgent
	}
	g, found := e.agentGroups[name][agent]
	return g, found, nil
}

func (e *exporter) readAgentGroups(name string) (map[string]groupRewards, error) {
	var members []trace.Summary
	byAgent := map[string]groupRewards{}
	for s, err := range e.store.List(storage.Filter{Run: e.Filter.Run, Group: name, WithPruned: true}) {
		if err != nil {
			return nil, err
		}
		members = append(members, trace.Summary{Reward: s.Reward, AgentRewards: s.AgentRewards})
		for agent := range s.AgentRewards {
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
	return byAgent, nil
}

// advantages returns the advantage of each agent that has a turn in the trace in hand, given that trace's group.
func (e *exporter) advantages(group groupRewards) (map[string]*decimal, error) {
	all := map[string]*decimal{}
	for agent := range agentsOf(e.trace) {
		baseline, hasOwn, err := e.agentGroup(agent)
		if err != nil {
			return nil, err
		}
		if !hasOwn {
			baseline = group
		}
		all[agent] = baseline.advantage(e.trace.RewardOf(agent))
	}
	return all, nil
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
