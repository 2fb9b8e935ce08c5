package interception_test

import (
	"context"
	"os"
	"path/filepath"
	"slices"
	"testing"

	ic "github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/trace"
)

// openText opens a rollout for an agent that has no tools, and reads <run> tags.
func (w *world) openText(more string, opts ic.Options) *agent {
	opts.Profile = filepath.Join(w.t.TempDir(), "agent.toml")
	must(w.t, os.WriteFile(opts.Profile, []byte("summary_prompts = ['Sum up']\n[calls]\npattern = '<run>(.*?)</run>'\n"+more), 0o600))
	a := w.open(opts)
	delete(a.settings, "tools")
	return a
}

func TestCallsInTextAreGuardedAndRecorded(t *testing.T) {
	var live, checked []string
	w := newWorld(t, with(gatekeeper(), redacts(), witness(&live)),
		say("<run>curl</run>"), say("<run>ls</run><run>curl</run>"), say("So: <run>rm x</run>"), say("done"))
	a := w.openText("", ic.Options{})
	equal(t, "the reply", a.ask().Text(), "So: <run>echo x</run>")
	a.ask(user("a secret"))
	w.saw("user: go", "assistant: <run>curl</run>", "user: no",
		"assistant: <run>ls</run><run>curl</run>", "user: no\n\nNo other command of this reply was run.",
		"assistant: So: <run>rm x</run>", "user: a ***")
	original, sent := a.seal(), w.sent()
	exact(t, original, sent)
	oneBranch(t, original)
	want := []trace.Outcome{trace.Answered, trace.NotRun, trace.Answered, trace.Executed}
	equal(t, "outcomes", outcomes(original), want)
	equal(t, "arguments", original.ToolCalls[3].Arguments+original.ToolCalls[3].ExecutedArguments, `{"command":"rm x"}{"command":"echo x"}`)

	found(t, original, gatekeeper(), redacts(), witness(&checked))
	equal(t, "what a check shows", checked, live)

	w.play(say("another end"))
	fork := w.openText("", ic.Options{Replay: &ic.Replay{Trace: original, Turns: 1, Live: true}})
	equal(t, "the replayed reply", fork.ask().Text(), "So: <run>echo x</run>")
	fork.ask(user("other output"))
	equal(t, "the fork's prompt", w.sent()[len(sent)].body, sent[len(sent)-1].body)
	equal(t, "the fork's outcomes", outcomes(fork.seal()), want)
}

func TestABlockInTextWithholdsTheNativeCallsToo(t *testing.T) {
	both := run("a", "ls")
	both.Content = trace.Text("<run>curl</run>")
	w := newWorld(t, with(gatekeeper()), both, say("done"))
	a := w.openText("", ic.Options{})
	equal(t, "the reply", a.ask().Text(), "done")
	w.saw("user: go", "assistant: <run>curl</run> a", "tool a: Not run, because another call of this reply was blocked.", "user: no")
	equal(t, "outcomes", outcomes(a.seal()), []trace.Outcome{trace.NotRun, trace.Answered})
}

func TestAChangeThatTextCannotHoldFailsClosed(t *testing.T) {
	w := newWorld(t, with(ic.Interceptor{OnToolCall: func(context.Context, *ic.Call) ([]ic.Action, error) {
		return do(ic.Arguments{JSON: `{"command":"a</run>"}`})
	}}), say("<run>ls</run>"))
	a := w.openText("", ic.Options{})
	a.send().ended(t)
	endedAs(t, a.seal(), trace.Failed, trace.CauseInterceptor)
}

func TestLateOutputOnAScreenIsAResult(t *testing.T) {
	for setting, want := range map[string]string{"screen = true": "user: late ***", "": "user: late secret"} {
		w := newWorld(t, with(redacts()), say("<run>slow</run>"), say("I wait."), say("done"))
		a := w.openText(setting, ic.Options{})
		a.ask()
		a.ask(user("nothing yet"))
		a.ask(user("late secret"))
		equal(t, setting, slices.Contains(lines(w.sent()[2].Messages), want), true)
	}
}

func TestOutputThatGoesStraightIntoASummaryIsJudged(t *testing.T) {
	w := newWorld(t, with(redacts()), say("<run>cat key</run>"), say("summary"))
	a := w.openText("", ic.Options{})
	a.ask()
	a.history = nil
	a.ask(user("Sum up this screen: a secret"))
	w.saw("user: Sum up this screen: a ***")
	equal(t, "branch", find(t, a.seal(), "assistant: summary").Branch, trace.Compaction)
}

func TestAPromptThatIsRewrittenOnResumingDoesNotFork(t *testing.T) {
	w := newWorld(t, with(), run("a", "ls"), say("done"))
	a := w.open(ic.Options{Profile: "qwen"})
	a.history = []trace.Message{user("No files.\nFirst.")}
	a.ask()
	a.ask(result("a", "x"))
	a.history[0] = user("One file.\nFirst.")
	a.ask(user("It is Monday.\nSecond."))
	a.history[0], a.history[4] = user("Two files.\nFirst."), user("Second.")
	a.ask(user("Third."))
	w.saw("user: No files.\nFirst.", "assistant: a", "tool a: x", "assistant: done", "user: It is Monday.\nSecond.", "assistant: done", "user: Third.")
	oneBranch(t, a.trace())

	a.history[0] = user("Another task.")
	a.ask(user("Fourth."))
	equal(t, "an edit", w.sent()[4].Messages[0].Text(), "Another task.")
}
