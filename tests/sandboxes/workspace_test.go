//go:build installed

package sandboxes_test

import (
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"
)

func TestHostSeesTheWholeWorkspace(t *testing.T) {
	each(t, everySandbox, func(r *rig) {
		for i := range 150 { // enough for an overlay
			r.write(fmt.Sprint("repo/old/", i), "a")
		}
		r.write("guard.py", `import os
from interpose import on_start, on_tool_result
@on_start
def plant(rollout):
    open(rollout.workspace / "planted", "w").close()
@on_tool_result
def look(result):
    return result.replace("the guard saw %d" % len(os.listdir(result.rollout.workspace / "new")))`)
		r.write("judge.py", `import os
from interpose import reward
@reward
def whole(workspace):
    return len(os.listdir(workspace / "new")) == 149 and os.path.exists(workspace / "checked")`)
		r.flags = []string{"--workspace", "repo", "--interceptor", "guard.py", "--scorer", "judge.py", "--keep"}
		r.start(r.tasks(fields{"check": "test -e planted && touch checked"}),
			script("mv old new; rm new/0; echo b > new/1; dd of=sparse bs=1 count=0 seek=100G; ln sparse same; mkdir -p $(printf 'd/%.0s' $(seq 300))"))
		res := r.expect("completed 2")
		if !strings.Contains(r.said(), "the guard saw 149") {
			r.Errorf("got %q", r.said())
		}
		look := exec.Command("sh", "-c", "cat new/1 new/2; stat -c ' %s %b %h' sparse; cat "+r.path("repo/old/1"))
		look.Dir = res.Workspace
		if out, _ := look.CombinedOutput(); string(out) != "b\na 107374182400 0 2\na" {
			r.Errorf("kept: %q", out)
		}
		if _, err := os.Stat(r.path("repo/new")); err == nil {
			r.Error("the user's folder was changed")
		}
	})
}

func TestOverlayIsForRootOrByChoice(t *testing.T) {
	each(t, []setting{bwrap}, func(r *rig) {
		for i := range 150 {
			r.write(fmt.Sprint("repo/old/", i), "a")
		}
		tasks := r.tasks(fields{"check": "test $(ls new | wc -l) = 150 && grep -q '/workspace .* overlay ' /proc/self/mountinfo"})
		play := func(want string, flags ...string) {
			r.Helper()
			r.flags = append(flags, "--workspace", "repo")
			r.start(tasks, script("mv old new"))
			r.expect(want)
		}
		play("completed 1")
		r.becomeNobody()
		play("completed 0")
		play(" null", "--overlay")
		if !strings.Contains(r.stderr.String(), "unshare --map-root-user") {
			r.Errorf("got %s", &r.stderr)
		}
		r.wrapper = append(r.wrapper, "unshare", "--map-root-user", "--mount")
		play("completed 0")
		play("completed 1", "--overlay")
	})
}
