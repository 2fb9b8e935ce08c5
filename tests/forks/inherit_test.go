package forks

import (
	"bufio"
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/interpose/interpose/internal/scripted"
	"github.com/interpose/interpose/internal/testbin"
)

// api is an "interpose serve" on the lab's store.
type api struct {
	*lab
	url string
}

func (l *lab) serve(args ...string) *api {
	cmd := exec.Command(testbin.Path(l), append([]string{"serve", "--listen", "127.0.0.1:0", "--allow-runs", "--exit-with-stdin"}, args...)...)
	cmd.Dir, cmd.Env = l.dir, []string{"PATH=" + os.Getenv("PATH"), "INTERPOSE_ADMIN_KEY=admin"}
	stdin, _ := cmd.StdinPipe()
	stdout, _ := cmd.StdoutPipe()
	if err := cmd.Start(); err != nil {
		l.Fatal(err)
	}
	l.Cleanup(func() { stdin.Close(); cmd.Wait() })
	var ready struct{ URL string }
	line, _ := bufio.NewReader(stdout).ReadBytes('\n')
	json.Unmarshal(line, &ready)
	return &api{l, ready.URL}
}

// send returns the members of the reply's first line, which are none after an error.
func (a *api) send(method, url, key, body string) (reply map[string]any) {
	a.Helper()
	json.NewDecoder(strings.NewReader(a.text(method, url, key, body))).Decode(&reply)
	return reply
}

// text returns the whole reply.
func (a *api) text(method, url, key, body string) string {
	a.Helper()
	req, _ := http.NewRequest(method, url, strings.NewReader(body))
	req.Header.Set("Authorization", "Bearer "+key)
	resp, err := http.DefaultClient.Do(req)
	if err != nil {
		a.Fatal(err)
	}
	defer resp.Body.Close()
	text, _ := io.ReadAll(resp.Body)
	if resp.StatusCode >= 300 && resp.StatusCode != http.StatusGone {
		a.Fatalf("%s %s: %s", method, body, text)
	}
	return string(text)
}

// run has the server run one rollout, and returns its ID.
func (a *api) run(body string) string {
	id := a.send("POST", a.url+"/api/runs", "admin", body)["id"].(string)
	return a.send("GET", a.url+"/api/runs/"+id+"/results", "admin", "")["id"].(string)
}

// host opens a rollout, plays an agent that asks five times, and returns the rollout's ID.
func (a *api) host(body string) string {
	opened := a.send("POST", a.url+"/api/rollouts", "admin", body)
	for i := range 5 {
		question := fmt.Sprintf(`{"messages":[{"role":"user","content":"Go %d."}]}`, i)
		a.send("POST", opened["url"].(string)+"/v1/chat/completions", opened["api_key"].(string), question)
	}
	return a.send("POST", a.url+"/api/rollouts/"+opened["id"].(string)+"/seal", "admin", "")["id"].(string)
}

func (l *lab) rollout(args ...string) string {
	l.Helper()
	var r result
	stdout, _ := l.interpose(0, append(args, "--json")...)
	json.Unmarshal([]byte(stdout), &r)
	return r.ID
}

func (l *lab) write(name, text string) {
	os.MkdirAll(filepath.Dir(filepath.Join(l.dir, name)), 0o700)
	os.WriteFile(filepath.Join(l.dir, name), []byte(text), 0o600)
}

// listsForEver is a model that never stops looking at the workspace.
func listsForEver(scripted.Request) scripted.Step { return scripted.Step{Shell: []string{"ls"}} }

func TestAForkInheritsHoweverEitherWasStarted(t *testing.T) {
	l := newLab(t, listsForEver)
	l.write("repo/tasks.jsonl", `{"prompt":"Go."}`)
	l.write("repo/shown", "")
	// These are the defaults of the server and of the command line. No rollout here may get them.
	l.write("interpose.toml", fmt.Sprintf("model-url = %q\nsandbox = 'none'\nmax-turns = 4\nmax-tokens-total = 1\nsampling = {temperature = 1}", l.url))
	a := l.serve("--workspace", "repo")

	const options = `"sampling":{"temperature":0.3},"max_turns":2,"max_tokens_total":0`
	parents := map[string]string{
		"run":      l.rollout("run", "repo/tasks.jsonl", "--workspace", "repo", "--sampling", "temperature=0.3", "--max-turns", "2", "--max-tokens-total", "0"),
		"/runs":    a.run(`{"task_file":"repo/tasks.jsonl",` + options + `}`),
		"/rollout": a.host(`{"task":{"prompt":"Go."},` + options + `}`),
	}
	forkers := map[string]func(id string) string{
		"fork":     func(id string) string { return l.rollout("fork", id, "--turn", "0", "--harness", "bash") },
		"/runs":    func(id string) string { return a.run(`{"harness":"bash","fork":{"id":"` + id + `","turn":0}}`) },
		"/rollout": func(id string) string { return a.host(`{"fork":{"id":"` + id + `","turn":0}}`) },
	}
	check := func(lineage, id string) string {
		t.Helper()
		tr := l.trace(id)
		if tr.Turns != 2 || !strings.Contains(string(tr.ModelCalls[0].Sampling), `"temperature":0.3`) {
			t.Fatalf("%s: %d turns, and the model calls %+v", lineage, tr.Turns, tr.ModelCalls)
		}
		nodes, _ := json.Marshal(tr.Nodes)
		if !strings.HasPrefix(lineage, "/rollout") && bytes.Contains(nodes, []byte("tasks.jsonl")) {
			t.Errorf("%s: the agent saw the task file", lineage)
		}
		if !strings.Contains(lineage, "/rollout") && !bytes.Contains(nodes, []byte("shown")) {
			t.Errorf("%s: the agent did not see the workspace", lineage)
		}
		return id
	}
	for started, parent := range parents {
		check(started, parent)
		for forked, fork := range forkers {
			child := check(started+", "+forked, fork(parent))
			for again, fork := range forkers {
				check(started+", "+forked+", "+again, fork(child))
			}
		}
	}

	for _, id := range []string{
		l.rollout("fork", parents["/runs"], "--turn", "0", "--max-turns", "1"),
		a.run(`{"max_turns":1,"fork":{"id":"` + parents["run"] + `","turn":0}}`),
	} {
		if tr := l.trace(id); tr.Turns != 1 {
			t.Errorf("a fork with a limit of its own had %d turns", tr.Turns)
		}
	}
}

func TestARunIsResumedByAnotherWayThanItWasStarted(t *testing.T) {
	l := newLab(t, listsForEver)
	l.write("tasks.jsonl", `{"q":"Go."}`)
	a := l.serve("--model-url", l.url, "--sandbox", "none", "--max-turns", "3")
	byAPI := l.trace(a.run(`{"task_file":"tasks.jsonl","prompt_field":"q","max_turns":1}`))
	byCLI := l.trace(l.rollout("run", "tasks.jsonl", "--prompt-field", "q", "--max-turns", "1", "--model-url", l.url, "--sandbox", "none"))

	l.rollout("run", "--resume", byAPI.Run, "-n", "2")
	a.run(`{"resume":"` + byCLI.Run + `","n":2}`)
	for _, group := range []string{byAPI.Group, byCLI.Group} {
		if stdout, _ := l.interpose(0, "ls", "--json", "--group", group); strings.Count(stdout, `"turns":1,`) != 2 {
			t.Errorf("the group has:\n%s", stdout)
		}
	}
}
