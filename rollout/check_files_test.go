package rollout_test

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/interpose/interpose/harnesses"
	"github.com/interpose/interpose/internal/scripted"
	"github.com/interpose/interpose/rollout"
)

func TestACheckReadsTheAnswerAndTheTask(t *testing.T) {
	const readsTask = `grep -q '"key":"sec[r]et"' "$INTERPOSE_TASK_FILE"`
	script := filepath.Join(t.TempDir(), "grade.sh")
	must(t, os.WriteFile(script, []byte(readsTask), 0o600))
	r := newRig(t, rollout.Config{Harness: harness(t, "chat", harnesses.Options{}), Keep: t.TempDir()})
	r.model.Next = func(request scripted.Request) scripted.Step {
		last := request.Messages[len(request.Messages)-1].Text()
		if last == "Overflow." {
			return scripted.Step{Status: 400, Say: "This model's maximum context length is 8 tokens."}
		}
		return scripted.Step{Say: "$(" + last + ")"}
	}
	answerIs := func(want string) string { return `test "$(cat "$INTERPOSE_ANSWER_FILE")" = '` + want + `'` }
	for name, c := range map[string]struct {
		task fields
		want string
	}{
		"the last turn's answer":   {fields{"prompt": fewShot, "user_turns": []string{"Sure?"}, "check": answerIs("$(Sure?)")}, "completed 1"},
		"about a picture":          {fields{"prompt": "<image>", "images": []string{"http://x/y"}, "check": answerIs("$()")}, "completed 1"},
		"never an example's":       {fields{"prompt": append(fewShot[:3:3], fields{"role": "user", "content": "Overflow."}), "check": answerIs("")}, "truncated 1"},
		"the task, if named":       {fields{"check": readsTask}, "completed 1"},
		"or named in its files":    {fields{"check": "sh grade", "files": fields{"grade": readsTask}}, "completed 1"},
		"or in a script":           {fields{"check": "sh " + script}, "completed 1"},
		"but not for the policy's": {fields{"prompt": readsTask, "check": `sh "$INTERPOSE_ANSWER_FILE"`}, "completed 0"},
	} {
		t.Run(name, func(t *testing.T) {
			c.task["key"] = "secret"
			if c.task["prompt"] == nil {
				c.task["prompt"] = "Go."
			}
			summary := r.run(c.task)
			expect(t, summary, c.want)
			again, err := r.Rescore(t.Context(), summary.ID, true)
			must(t, err)
			expect(t, again, c.want)
		})
	}
}
