package interception_test

import (
	"context"
	"maps"
	"math"
	"slices"
	"testing"

	ic "github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/trace"
)

// pays gives each kind of event a power of ten, so that a sum shows which were paid.
func pays() ic.Interceptor {
	return ic.Interceptor{
		Name:       "pays",
		OnRequest:  func(context.Context, *ic.Request) ([]ic.Action, error) { return do(ic.Reward{Value: 1}) },
		OnResponse: func(context.Context, *ic.Response) ([]ic.Action, error) { return do(ic.Reward{Value: 10}) },
		OnToolCall: func(context.Context, *ic.Call) ([]ic.Action, error) { return do(ic.Reward{Value: 100, Name: "calls"}) },
		OnToolResult: func(_ context.Context, r *ic.Result) ([]ic.Action, error) {
			if r.Call.ID == "c" {
				return do(ic.Reward{Value: 1000}, ic.Mask{Reason: "bad luck"})
			}
			return nil, nil
		},
	}
}

// credits returns those of the turns that have any, in order.
func credits(tr *trace.Trace) (all []trace.Credit) {
	byNode := tr.Credits()
	for _, node := range slices.Sorted(maps.Keys(byNode)) {
		all = append(all, byNode[node])
	}
	return all
}

func TestCreditGoesToTheTurnOfItsEventAndToEveryFork(t *testing.T) {
	eachMode(t, func(t *testing.T, mode ic.Enforce) {
		replies := []sample{run("a", "ls", "b", "ls"), run("c", "ls"), say("done")}
		w := newWorld(t, with(pays()), replies...)
		a := w.open(ic.Options{Enforce: mode})
		work(a, "monday")
		original := a.seal()
		expect := func(tr *trace.Trace) {
			t.Helper()
			equal(t, "credits", credits(tr), []trace.Credit{{Reward: 211}, {Reward: 1111, Mask: "bad luck"}, {Reward: 11}})
			equal(t, "scores", tr.Scores, map[string]float64{"pays": 1033, "calls": 300})
			equal(t, "reward", tr.Reward, new(1333.0))
		}
		expect(original)

		for turn := range replies {
			fork := w.fork(original, turn, replies[turn:]...)
			work(fork, "monday")
			first := fork.seal()
			expect(first)
			second := w.fork(first, 1, replies[1:]...)
			work(second, "monday")
			expect(second.seal())
		}
	})
}

func TestAForkIsNotPaidTwiceForWhatItJudgesAgain(t *testing.T) {
	w := newWorld(t, with(pays()), run("c", "ls"))
	a := w.open(ic.Options{})
	a.history = []trace.Message{system("today is monday"), user("my secret task")}
	a.ask() // and the agent dies before the result
	fork := w.fork(a.seal(), 1, say("done"))
	work(fork, "monday")
	equal(t, "credits", credits(fork.seal()), []trace.Credit{{Reward: 1111, Mask: "bad luck"}, {Reward: 11}})
}

func TestCreditGivesWayToTheEnding(t *testing.T) {
	w := newWorld(t, with(pays(), onCall(func(*ic.Call) ic.Action { return ic.Terminate{Reward: -1} })), run("a", "ls"))
	a := w.open(ic.Options{})
	a.send().ended(t)
	equal(t, "reward", a.seal().Reward, new(-1.0))

	for want, action := range map[string]ic.Action{
		"use a number": ic.Reward{Value: math.NaN()}, "name of its own": ic.Reward{Name: "reward"}, "no reason": ic.Mask{},
	} {
		a := newWorld(t, with(pays(), onCall(func(*ic.Call) ic.Action { return action })), run("a", "ls")).open(ic.Options{})
		a.send().ended(t)
		tr := a.seal()
		contains(t, tr.Reason, want)
		equal(t, "reward", tr.Reward, nil)
	}
}
