package forks

import (
	"encoding/json"
	"fmt"
	"testing"

	"github.com/interpose/interpose/internal/scripted"
	"github.com/interpose/interpose/internal/testbin"
)

func TestAPruneKeepsTheParentOfAForkThatIsBeingSetUp(t *testing.T) {
	l := newLab(t, func(scripted.Request) scripted.Step { return scripted.Step{Say: "Done."} })
	prune := fmt.Sprintf("'%s' prune --db '%s/interpose.db' --status completed", testbin.Path(t), l.dir)
	task, _ := json.Marshal(map[string]string{"prompt": "Go.", "setup": prune, "check": "true"})
	l.write("tasks.jsonl", string(task))
	parent := l.rollout("run", "tasks.jsonl", "--sandbox", "none", "--model-url", l.url)

	l.rollouts("fork", parent, "--turn", "0")
	if l.trace(parent).ID != parent {
		t.Error("the parent is gone")
	}
}
