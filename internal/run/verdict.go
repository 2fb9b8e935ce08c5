package run

import (
	"fmt"
	"slices"
)

// judged returns the finding with the verdict that its tries come to.
func (f Finding) judged(passReward float64) Finding {
	solved, unsolved := split(f.Solution, passReward)
	passedAnyway, failed := split(f.Untouched, passReward)
	because := func(verdict Verdict, shown Try, format string, args ...any) Finding {
		f.Verdict, f.Reason, f.Output = verdict, fmt.Sprintf(format, args...), shown.Output
		if shown.Problem != "" {
			f.Reason += ": " + shown.Problem
		}
		return f
	}
	unstarted := slices.IndexFunc(failed, func(t Try) bool { return t.unstarted })
	switch {
	case len(solved) == 0 && len(unsolved) > 0 && unsolved[0].unstarted:
		return because(SolutionFails, unsolved[0], "the task's sandbox fails, so the solution cannot be tried")
	case len(solved) == 0 && len(unsolved) > 0:
		return because(SolutionFails, unsolved[0], "the solution gets %s", unsolved[0].outcome())
	case len(unsolved) > 0:
		return because(Flaky, unsolved[0], "the solution passes %d times of %d", len(solved), len(f.Solution))
	case len(failed) == 0:
		return because(PassesUntouched, passedAnyway[0], "doing nothing gets %s", passedAnyway[0].outcome())
	case len(passedAnyway) > 0:
		return because(Flaky, passedAnyway[0], "doing nothing passes %d times of %d", len(passedAnyway), len(f.Untouched))
	case unstarted >= 0 && len(solved) > 0:
		return because(Flaky, failed[unstarted], "it does not always start")
	case unstarted >= 0:
		return because(Refused, failed[unstarted], "it does not start")
	case len(solved) == 0:
		return because(NoSolution, failed[0], "it has no solution, and doing nothing gets %s", failed[0].outcome())
	}
	if i := slices.IndexFunc(failed, func(t Try) bool { return t.Reward == nil }); i >= 0 {
		return because(OK, failed[i], "doing nothing gets no reward, so a policy that fails may get none either")
	}
	f.Verdict, f.Output = OK, solved[0].Output
	return f
}

func split(tries []Try, passReward float64) (passed, failed []Try) {
	for _, try := range tries {
		if try.Reward != nil && *try.Reward >= passReward {
			passed = append(passed, try)
		} else {
			failed = append(failed, try)
		}
	}
	return passed, failed
}

func (t Try) outcome() string {
	switch {
	case t.Reward != nil:
		return fmt.Sprintf("the reward %g", *t.Reward)
	case t.Problem == "":
		return "no reward, as nothing scores it"
	}
	return "no reward"
}
