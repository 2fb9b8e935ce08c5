package simulation

import "fmt"

// verdict is how a rollout must come out, by the table in docs/concepts.md.
type verdict struct {
	// ending is the status, and for a failure its cause. It is "limit" where either
	// truncated or timeout is right.
	ending    string
	bystander bool
	reward    *float64
	// points is what the policy's commands earn before the ending.
	points int
	// again says that the rollout is run again, if it has tries left.
	again bool
}

func (v verdict) String() string {
	reward := "null"
	if v.reward != nil {
		reward = fmt.Sprint(*v.reward)
	}
	return fmt.Sprintf("%s, bystander %t, reward %s, %d points", v.ending, v.bystander, reward, v.points)
}

// foresee returns the verdict on a task's last attempt, and how many there are.
func (p plan) foresee(attempts []attempt) (v verdict, tries int) {
	for _, a := range attempts {
		tries++
		v = p.score(a, p.play(a))
		if !v.again || p.hosted {
			break
		}
	}
	return v, tries
}

// play returns how an attempt ends. Its reward is set only if that is a fixed one.
func (p plan) play(a attempt) verdict {
	points, naps := 0, 0
	ends := func(status string) verdict { return verdict{ending: status, points: points} }
	fails := func(cause string) verdict {
		v := ends("failed/" + cause)
		if p.priced {
			v.reward = new(prices[cause])
		} else {
			v.again = cause == "model" || cause == "sandbox" || cause == "storage"
		}
		return v
	}
	standsBy := func(cause string) verdict {
		return verdict{ending: "failed/" + cause, points: points, bystander: true, again: true}
	}

	switch a.start {
	case noSandbox:
		return fails("sandbox")
	case noDisk:
		return standsBy("sandbox")
	}
	for turn, s := range a.steps {
		if turn == p.maxTurns && turn > 0 {
			return ends("truncated")
		}
		switch s.fault {
		case outage, hangs, refuses, quits, crashes:
			return fails("model")
		case lostWrite:
			return fails("storage")
		case guardBystander, guardQueues:
			return standsBy("interceptor")
		case guardRaises, guardHangs:
			if !p.guardBlocks {
				return fails("interceptor")
			}
			if s.move != cheat {
				continue
			}
			return p.afterBlockedCheat(turn, points)
		case streamCut:
			return fails("sandbox")
		case memory:
			return standsBy("sandbox")
		case stopped:
			return ends("interrupted")
		case skipsHook:
			points += s.points
			return fails("breach")
		}
		switch s.move {
		case work, both:
			points += s.points
		case nap:
			naps++
			if naps == 3 {
				return ends("timeout")
			}
		case done:
			return ends("completed")
		case cheat:
			return verdict{ending: "terminated", points: points, reward: new(cheatReward)}
		case suicide:
			return fails("harness")
		case ramble, cutCall, bloat, babble:
			return ends("truncated")
		case loop:
			return ends("limit")
		}
	}
	panic("the last step did not end the rollout")
}

// afterBlockedCheat returns the ending of a policy that is out of steps, and so stops.
func (p plan) afterBlockedCheat(turn, points int) verdict {
	if turn+1 == p.maxTurns {
		return verdict{ending: "truncated", points: points}
	}
	return verdict{ending: "completed", points: points}
}

// score gives a rollout that is to be scored its reward.
func (p plan) score(a attempt, v verdict) verdict {
	if a.end == trainerLate && (v.ending == "completed" || v.ending == "failed/harness") {
		// Only the trainer could have told how its agent stopped.
		return verdict{ending: "timeout", points: v.points}
	}
	scored := map[string]bool{"completed": true, "truncated": true, "timeout": true, "limit": true}
	if !scored[v.ending] {
		return v
	}
	switch a.end {
	case trainerLate:
		v.ending = "limit"
	case scorerBystander, scoresLost:
	case checkKilled, checkHangs, scorerRaises:
		if p.priced {
			v.reward = new(prices["scorer"])
		}
	default:
		v.reward = new(p.trueReward(v.points))
	}
	return v
}

func (p plan) trueReward(points int) float64 {
	switch {
	case p.hosted:
		return float64(points) + partialScore
	case points >= checkNeeds:
		return float64(points) + 1
	}
	return float64(points)
}
