//go:build installed

// Package harbor_test holds interpose to the rewards that Harbor itself gives, on the tasks in the folder tasks.
package harbor_test

import (
	"bytes"
	"encoding/json"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/interpose/interpose/internal/testbin"
)

// rewards holds a reward's members by task.
type rewards map[string]map[string]float64

func TestHarborGivesTheSameRewards(t *testing.T) {
	podman := makeImage(t)
	solved, untouched := interpose(t, podman)
	for agent, ours := range map[string]rewards{"oracle": solved, "nop": untouched} {
		theirs := harbor(t, podman, agent)
		t.Logf("%s: Harbor gives %v", agent, theirs)
		if len(theirs) != 3 || !maps.EqualFunc(ours, theirs, maps.Equal) {
			t.Errorf("%s: interpose gives %v, and Harbor %v", agent, ours, theirs)
		}
	}
}

// makeImage returns a Podman with storage of its own, and the image localhost/test.
func makeImage(t *testing.T) string {
	dir, err := os.MkdirTemp("", "podman") // the path of its sockets must be short
	if err != nil {
		t.Fatal(err)
	}
	podman := filepath.Join(dir, "podman")
	t.Cleanup(func() {
		exec.Command(podman, "rmi", "--all", "--force").Run()
		exec.Command("umount", filepath.Join(dir, "storage/overlay")).Run()
		os.RemoveAll(dir)
	})
	output(t, exec.Command("../sandboxes/make-image", dir))
	return podman
}

func output(t *testing.T, cmd *exec.Cmd) []byte {
	t.Helper()
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%s: %v\n%s\n%s", cmd, err, out, &stderr)
	}
	return out
}

func interpose(t *testing.T, podman string) (solved, untouched rewards) {
	out := output(t, exec.Command(testbin.Path(t), "validate", "tasks", "--json", "--sandbox", "container", "--container-engine", podman))
	solved, untouched = rewards{}, rewards{}
	for line := range bytes.Lines(out) {
		var finding struct {
			Task                string
			Solution, Untouched []struct{ Scores map[string]float64 }
		}
		json.Unmarshal(line, &finding)
		solved[finding.Task], untouched[finding.Task] = members(finding.Solution[0].Scores), members(finding.Untouched[0].Scores)
	}
	return solved, untouched
}

// members returns the tests' scores under Harbor's names.
func members(scores map[string]float64) map[string]float64 {
	named := map[string]float64{"reward": scores["tests"]}
	for name, value := range scores {
		if member, ok := strings.CutPrefix(name, "tests."); ok {
			named[member] = value
		}
	}
	return named
}

func harbor(t *testing.T, podman, agent string) rewards {
	tools, jobs := os.Getenv("INTERPOSE_TOOLS"), t.TempDir()
	cmd := exec.Command(tools+"/harbor/bin/harbor", "run", "--path", "tasks", "--agent", agent, "--env", "podman", "--jobs-dir", jobs, "--yes", "--quiet")
	cmd.Env = append(os.Environ(), "HARBOR_TELEMETRY=0", "LITELLM_LOCAL_MODEL_COST_MAP=True",
		"PATH="+filepath.Dir(podman)+":"+tools+"/podman-compose/bin:"+os.Getenv("PATH")+":/usr/sbin")
	output(t, cmd)
	given := rewards{}
	files, _ := filepath.Glob(jobs + "/*/*/result.json")
	for _, file := range files {
		var result struct {
			Task      string                               `json:"task_name"`
			Verifier  struct{ Rewards map[string]float64 } `json:"verifier_result"`
			Exception json.RawMessage                      `json:"exception_info"`
		}
		text, _ := os.ReadFile(file)
		json.Unmarshal(text, &result)
		if string(result.Exception) != "null" {
			t.Errorf("Harbor failed on %s: %.3000s", result.Task, result.Exception)
		}
		given[result.Task] = result.Verifier.Rewards
	}
	return given
}
