package simulation

import (
	"fmt"
	"math/rand/v2"
	"time"
)

// A seed gives a plan: the settings of a run, and for each attempt at each task what
// the policy will do and which faults it will meet. This file and oracle_test.go
// import nothing of the product.

const (
	deadline     = time.Hour
	napTime      = 22 * time.Minute // two leave time to spare, and the third meets the deadline
	modelRetries = 2
	rolloutTries = 2
	partialScore = -0.25 // what a trainer adds before its seal
	cheatReward  = -1.0
	checkNeeds   = 3 // points
)

// prices holds the --failure-reward of each cause. No scores add up to any of them.
var prices = map[string]float64{"model": -11, "interceptor": -12, "harness": -13, "sandbox": -14, "storage": -15, "breach": -16, "scorer": -17}

type plan struct {
	// hosted means that a trainer runs the agents against `serve`. Otherwise it is a `run`.
	hosted bool
	// hooks means that agents ask /tool about calls. Otherwise blocked calls are withheld.
	hooks bool
	// guardBlocks is on_failure=block, in place of fail.
	guardBlocks bool
	priced      bool
	// strict is a server that refuses broken arguments, empty turns and roles out of turn.
	strict bool
	// quickTimeout is a --model-timeout of minutes. Otherwise it is past the deadline.
	quickTimeout bool
	maxTurns     int
	// pauseAt, if not 0, is when a weight update pauses the model for longer than the deadline.
	pauseAt time.Duration
	// tasks holds the attempts at each.
	tasks [][]attempt
}

type attempt struct {
	// The last step is one that ends the rollout.
	steps []step
	// start is a fault before the agent's first request, and end one after its last.
	start, end fault
}

type step struct {
	move move
	// points is what the move's command earns, if it has one and that runs.
	points int
	// garbled counts the samples before it that the server cannot parse.
	garbled int
	fault   fault
}

// move is what the policy writes in one turn.
type move string

const (
	work      move = "work"
	forbidden move = "forbidden" // a call that the guard blocks
	both      move = "both"      // those two at once, in either order
	broken    move = "broken"    // a call whose arguments are not JSON
	silent    move = "silent"    // an empty turn, after which the agent asks again
	nap       move = "nap"

	done    move = "done"
	cheat   move = "cheat"   // a call for which the guard terminates the rollout
	suicide move = "suicide" // a call that kills the agent
	ramble  move = "ramble"  // a reply that is cut at the token limit
	cutCall move = "cut call"
	bloat   move = "bloat"  // the context is full
	babble  move = "babble" // no sample can be parsed
	loop    move = "loop"   // slow replies, for ever
)

type fault string

const (
	// Of the model, in a step's call.
	blip      fault = "blip" // passes within the retries
	hangsOnce fault = "hangs once"
	outage    fault = "outage"
	hangs     fault = "hangs"
	refuses   fault = "refuses"
	// Of the interceptors, on a step's calls.
	guardRaises    fault = "guard raises"
	guardHangs     fault = "guard hangs"
	guardBystander fault = "guard is a bystander"
	guardQueues    fault = "guard queues past the deadline"
	watcherRaises  fault = "watcher raises"
	// Of the client.
	reconnects fault = "agent hangs up and asks again"
	quits      fault = "model hangs, and agent exits with 0"
	crashes    fault = "model hangs, and agent exits with 1"
	skipsHook  fault = "agent skips its hook"
	stopped    fault = "run is stopped"
	// Of the sandbox and the store, in a step.
	streamCut fault = "stream is cut"
	memory    fault = "neighbour takes the memory"
	lostWrite fault = "store loses a write"

	// At the start.
	noSandbox fault = "sandbox does not open"
	noDisk    fault = "neighbour took the disk"
	// At the end.
	sealFails       fault = "seal fails once"
	checkKilled     fault = "check is killed"
	checkHangs      fault = "check hangs"
	scorerRaises    fault = "scorer raises"
	scorerBystander fault = "scorer is a bystander"
	scorerJostled   fault = "scorer is a bystander once"
	metricRaises    fault = "metric raises"
	scoresLost      fault = "store loses the scores"
	trainerLate     fault = "trainer seals too late"
)

func pick[T any](rng *rand.Rand, from ...T) T { return from[rng.IntN(len(from))] }

func newPlan(seed uint64) plan {
	rng := rand.New(rand.NewPCG(seed, 0))
	oneIn := func(n int) bool { return rng.IntN(n) == 0 }
	p := plan{hosted: oneIn(3), hooks: oneIn(2), guardBlocks: oneIn(3), priced: oneIn(2), strict: oneIn(2), quickTimeout: oneIn(2)}
	if oneIn(4) {
		p.maxTurns = 1 + rng.IntN(5)
	}
	if oneIn(4) {
		p.pauseAt = time.Duration(1 + rng.Int64N(int64(pick(rng, 20*time.Second, deadline))))
	}
	for range 1 + rng.IntN(4) {
		var attempts []attempt
		for range rolloutTries {
			attempts = append(attempts, p.newAttempt(rng))
		}
		p.tasks = append(p.tasks, attempts)
	}
	return p
}

func (p plan) newAttempt(rng *rand.Rand) (a attempt) {
	moves := []move{work, work, work, forbidden, both, broken, silent, nap}
	if rng.IntN(5) == 0 {
		moves = []move{work, nap, nap}
	}
	for range rng.IntN(6) {
		a.steps = append(a.steps, step{move: pick(rng, moves...), points: 1 + rng.IntN(3), garbled: pick(rng, 0, 0, 0, 0, 1, modelRetries)})
	}
	last := pick(rng, done, pick(rng, cheat, suicide, ramble, cutCall, bloat, babble, loop))
	a.steps = append(a.steps, step{move: last, points: 1})

	for range rng.IntN(3) {
		s := &a.steps[rng.IntN(len(a.steps))]
		s.fault = pick(rng, p.faultsFor(s.move)...)
	}
	if !p.hosted && rng.IntN(20) == 0 {
		a.start = pick(rng, noSandbox, noDisk)
	}
	if rng.IntN(3) == 0 {
		a.end = pick(rng, sealFails, checkKilled, checkHangs, scorerRaises, scorerBystander, scorerJostled, metricRaises, scoresLost)
		if p.hosted {
			a.end = pick(rng, sealFails, trainerLate)
		}
	}
	return a
}

// faultsFor returns those that can strike a move.
func (p plan) faultsFor(m move) []fault {
	faults := []fault{blip, blip, outage, hangs, refuses, watcherRaises, reconnects, lostWrite}
	if p.quickTimeout {
		faults = append(faults, hangsOnce)
	} else {
		faults = append(faults, quits, crashes)
	}
	if m == work || m == forbidden || m == both || m == cheat {
		faults = append(faults, guardRaises, guardHangs, guardBystander, guardQueues)
	}
	if m == work && p.hooks {
		faults = append(faults, skipsHook)
	}
	if m == work && !p.hosted {
		faults = append(faults, streamCut, memory, stopped)
	}
	return faults
}

func (p plan) String() string {
	type plain plan
	return fmt.Sprintf("%+v", plain(p))
}
