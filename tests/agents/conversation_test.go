//go:build installed

package agents

import (
	"bytes"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"image"
	"image/png"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/interpose/interpose/harnesses"
	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/internal/scripted"
	"github.com/interpose/interpose/trace"
)

var defaultOnly = []interception.Enforce{byDefault}

func TestFurtherUserTurns(t *testing.T) {
	each(t, all, bothModes, func(p *play) {
		p.task["user_turns"] = []string{"Now the second part.", "And the third part."}
		p.model.Next = scripted.New(
			scripted.Conversation{Prompt: prompt, Steps: []step{{Think: "Hm.", Shell: []string{p.touch("blocked-1")}}, shell(p.touch("first"))}},
			scripted.Conversation{Prompt: "second part", Steps: []step{shell(p.touch("blocked-2"), p.touch("second"))}},
			scripted.Conversation{Prompt: "third part", Steps: []step{shell(p.touch("third"))}},
		).Next
		p.run(answering)
		p.wantOneBranch()
		p.wantMarks("first", "second", "third")
		p.wantResults(synthetic, "", synthetic, "", "")
	})
}

func TestSystemPromptAndImageReachTheModel(t *testing.T) {
	each(t, all, defaultOnly, func(p *play) {
		var picture bytes.Buffer
		p.must(png.Encode(&picture, image.NewGray(image.Rect(0, 0, 32, 32))))
		const text = "/clear is a word here, and so is @notes.txt"
		p.task["system"] = "You are terse."
		p.task["files"] = map[string]string{"notes.txt": "not attached"}
		p.task["prompt"] = []trace.Message{{Role: trace.User, Content: trace.Content{
			{Text: text}, {ImageURL: "data:image/png;base64," + base64.StdEncoding.EncodeToString(picture.Bytes())},
		}}}
		p.run(answering, shell("true"))
		p.wantOneBranch()
		p.wantNeverSent("not attached")
		first := p.requests[0].Messages
		if !strings.Contains(first[0].Text(), "You are terse.") || len(first[0].Text()) > 1000 {
			p.Error("the system prompt was not replaced")
		}
		if !slices.ContainsFunc(first, func(m trace.Message) bool { return strings.Contains(m.Text(), text) && !m.Content.IsText() }) {
			p.Error("no message has the text and the image")
		}
	})
}

func TestReadingAPDFDoesNotFailTheRollout(t *testing.T) {
	each(t, []string{"claude"}, defaultOnly, func(p *play) {
		file := filepath.Join(p.marks, "paper.pdf")
		p.must(os.WriteFile(file, []byte("%PDF-1.4\n%%EOF\n"), 0o600))
		p.run(answering, call("Read", map[string]any{"file_path": file}), shell("true"))
		p.wantOneBranch()
		if !bytes.Contains(p.last().Body, []byte("[document left out")) {
			p.Errorf("the model was not told of the document: %q", results(p.last()))
		}
	})
}

const overflow = "This model's maximum context length is 32768 tokens. However, you requested 40000 tokens. Please reduce the length of the messages."

// Claude Code compacts when the model refuses a request as too long, and Codex
// when the reported usage nears the window.
func TestCompaction(t *testing.T) {
	each(t, products, bothModes, func(p *play) {
		full := step{Status: 400, Say: overflow}
		if p.agent == "codex" {
			p.options.ContextWindow = 32768
			full = step{Shell: []string{"echo three"}, PromptTokens: 32000}
		}
		steps := []step{
			shell("echo one"), shell("echo two"), shell(p.touch("blocked-before"), "echo beside"), full,
			{Say: "<summary>So far, so good.</summary>"}, shell(p.touch("blocked-after")), shell(p.touch("ran")), {Say: "Done."},
		}
		var n atomic.Int32
		p.model.Next = func(scripted.Request) step {
			next := steps[min(int(n.Add(1)), len(steps))-1]
			next.PromptTokens = max(next.PromptTokens, 100)
			return next
		}
		p.run(answering)
		p.wantEnding(trace.Completed, "")
		p.wantMarks("ran")
		p.wantNeverSent("PreToolUse") // The hook's denial, which old turns hold.
		if got := p.sampled(); got[trace.Compaction] != 1 || len(got) != 2 {
			p.Errorf("replies by branch: %v", got)
		}
		if last := p.last(); !bytes.Contains(last.Body, []byte("So far, so good.")) || bytes.Contains(last.Body, []byte("echo one")) {
			p.Error("the summary did not replace the history")
		}
	})
}

// Whatever an agent's exit code, its ending is the model's.
func TestEndingsByTheModel(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		reply  step
		status trace.Status
		cause  trace.Cause
	}{
		"overflow": {step{Status: 400, Say: overflow}, trace.Truncated, ""},
		"error":    {step{Status: 403, Say: "no"}, trace.Failed, trace.CauseModel},
		"cut text": {step{Say: "I was about to", FinishReason: "length"}, trace.Truncated, ""},
		"cut call": {step{Shell: []string{"true"}, FinishReason: "length"}, trace.Truncated, ""},
	} {
		t.Run(name, func(t *testing.T) {
			each(t, all, defaultOnly, func(p *play) {
				p.model.Next = func(scripted.Request) step { return c.reply }
				p.run(answering)
				p.wantEnding(c.status, c.cause)
			})
		})
	}
}

func TestAStrictServerTakesTheConversationAfterABrokenCall(t *testing.T) {
	each(t, all, defaultOnly, func(p *play) {
		tool := map[string]string{"bash": "bash", "claude": "Bash", "codex": "exec_command"}[p.agent]
		steps := []step{{Calls: []scripted.Call{{Name: tool, Arguments: `{"command": "echo "hi""}`}}}, shell(p.touch("ran")), {Say: "Done."}}
		var taken atomic.Int32
		p.model.Next = func(r scripted.Request) step {
			usersTurn := true
			for _, m := range r.Messages {
				switch {
				case len(m.ToolCalls) > 0 && !json.Valid([]byte(m.ToolCalls[0].Arguments)):
					return step{Status: 400, Say: "bad JSON"}
				case m.Role == trace.System, m.Role == trace.Tool, len(m.ToolCalls) > 0:
				case usersTurn != (m.Role == trace.User):
					return step{Status: 400, Say: "roles must alternate"}
				default:
					usersTurn = !usersTurn
				}
			}
			return steps[min(taken.Add(1)-1, 2)]
		}
		p.run(answering)
		p.wantMarks("ran")
		p.wantOneChain() // the refused requests are among those that the model got
	})
}

func TestAnEmptyReplyDoesNotFork(t *testing.T) {
	each(t, all, defaultOnly, func(p *play) {
		p.run(answering, shell("true"), step{Think: "Nothing to say."})
		p.wantOneBranch()
	})
}

// The stream has begun, with keep-alives, before the reply or the overflow comes.
func TestHeldReplies(t *testing.T) {
	each(t, products, defaultOnly, func(p *play) {
		p.config.KeepAlive = time.Millisecond
		begun := make(chan struct{}, 100)
		p.relay(nil, func(r *http.Response) error {
			if strings.HasPrefix(r.Header.Get("Content-Type"), "text/event-stream") {
				begun <- struct{}{}
			}
			return nil
		})
		steps := []step{shell("echo one"), shell("echo two"), shell(p.touch("ran")), {Status: 400, Say: overflow}, {Say: "<summary>Short.</summary>"}, {Say: "Done."}}
		var n atomic.Int32
		p.model.Next = func(scripted.Request) step {
			select {
			case <-begun:
			case <-time.After(time.Minute):
				p.Error("the stream did not begin")
			}
			return steps[min(int(n.Add(1)), len(steps))-1]
		}
		p.run(answering)
		p.wantMarks("ran")
		if p.agent == "codex" {
			p.wantEnding(trace.Truncated, "")
		} else if p.wantEnding(trace.Completed, ""); p.sampled()[trace.Compaction] != 1 {
			p.Error("the agent did not compact")
		}
	})
}

// Without the variables that only tune it, Claude Code adds a billing line and notes of its own.
func TestClaudeNeedsNoUndocumentedSwitch(t *testing.T) {
	each(t, []string{"claude"}, bothModes, func(p *play) {
		p.config.Model.Name = "claude-sonnet-4-5"
		p.editProcess = func(process *harnesses.Process) {
			process.Env = slices.DeleteFunc(process.Env, func(pair string) bool {
				return strings.HasPrefix(pair, "CLAUDE_") && !strings.Contains(pair, "NONESSENTIAL_TRAFFIC")
			})
		}
		p.run(answering, shell(p.touch("blocked")), shell(p.touch("ran"), p.touch("blocked")), shell("echo last"))
		p.wantOneBranch()
		p.wantMarks("ran")
		p.wantResults(synthetic, "", synthetic, "last")
	})
}

// The upstream that speaks each agent's own API is a second server, before the scripted model.
func TestNativeRelay(t *testing.T) {
	each(t, products, bothModes, func(p *play) {
		p.config.Model.Native = true
		p.run(answering, step{Think: "Hm.", Say: "Looking.", Shell: []string{p.touch("blocked")}}, shell(p.touch("ran"), p.touch("blocked")), shell("echo last"))
		p.wantOneBranch()
		p.wantMarks("ran")
		p.wantResults(synthetic, "", synthetic, "last")
	})
}

// mcpServers returns a server on standard streams, and the same one behind each kind of URL.
func (p *play) mcpServers() map[string]harnesses.MCPServer {
	script, err := filepath.Abs("mcp_server.py")
	p.must(err)
	events := make(chan []byte)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/sse" && r.Header.Get("X-Token") == "token" {
			w.Header().Set("Content-Type", "text/event-stream")
			fmt.Fprint(w, "event: endpoint\ndata: /messages\n\n")
			for {
				w.(http.Flusher).Flush()
				select {
				case reply := <-events:
					fmt.Fprintf(w, "event: message\ndata: %s\n", reply)
				case <-r.Context().Done():
					return
				}
			}
		}
		if r.Method != http.MethodPost || r.Header.Get("X-Token") != "token" {
			w.WriteHeader(http.StatusMethodNotAllowed)
			return
		}
		cmd := exec.Command("python3", script)
		cmd.Env, cmd.Stdin = []string{"MARKS=" + p.marks}, r.Body
		reply, _ := cmd.Output()
		if r.URL.Path == "/messages" && len(reply) > 0 {
			events <- reply
			reply = nil
		}
		w.Header().Set("Content-Type", "application/json")
		if len(reply) == 0 {
			w.WriteHeader(http.StatusAccepted)
		}
		w.Write(reply)
	}))
	p.Cleanup(server.Close)
	return map[string]harnesses.MCPServer{
		"near": {Command: "python3", Args: []string{script}, Cwd: p.marks, Env: map[string]string{"MARKS": "${HERE:-.}"}},
		"far":  {URL: server.URL, Headers: map[string]string{"X-Token": "${TOKEN:-token}"}},
		"old":  {Type: "sse", URL: server.URL + "/sse", Headers: map[string]string{"X-Token": "token"}},
	}
}

func TestMCPServersArgumentsAndEnvironment(t *testing.T) {
	each(t, products, bothModes, func(p *play) {
		p.options = harnesses.Options{
			MCPServers: p.mcpServers(),
			Env:        []string{"FLAVOUR=plum"},
			Args: map[string][]string{
				"claude": {"--append-system-prompt", "Mind the gap."},
				"codex":  {"-c", `developer_instructions="Mind the gap."`, "-c", "features.view_image=false"},
			}[p.agent],
		}
		p.task["user_turns"] = []string{"Go on."} // They hold after a resume too.
		mark := func(server, name string) step { return call("mcp__"+server+"__mark", map[string]any{"name": name}) }
		p.run(answering, mark("near", "blocked"), mark("near", "near"), step{Say: "So far."}, mark("far", "far"), mark("old", "old"), shell("echo $FLAVOUR"))
		p.wantOneBranch()
		p.wantMarks("near", "far", "old")
		p.wantResults(synthetic, "marked", "marked", "marked", "plum")
		if !bytes.Contains(p.requests[0].Body, []byte("Mind the gap.")) {
			p.Error("the extra arguments had no effect")
		}
	})
}

func TestSkillsAreOfferedAndCanBeRead(t *testing.T) {
	each(t, products, hookOnly, func(p *play) {
		p.task["files"] = map[string]string{"skills/greet/SKILL.md": "---\nname: greet\ndescription: How they say hello here.\n---\nSay ahoy.\n"}
		p.task["user_turns"] = []string{"Go on."} // They hold after a resume too.
		p.editRollout = func(r *harnesses.Rollout) { r.Skills = "skills" }
		use := map[string]step{
			"claude": call("Skill", map[string]any{"skill": "greet"}),
			"codex":  shell(`cat "$CODEX_HOME/skills/greet/SKILL.md"`),
		}[p.agent]
		p.run(answering, step{Say: "So far."}, use)
		p.wantOneBranch()
		first, last := p.requests[0].Body, p.requests[len(p.requests)-1].Body
		if !bytes.Contains(first, []byte("greet: ")) || !bytes.Contains(last, []byte("Say ahoy.")) {
			p.Error("the model was not offered the skill, or could not read it")
		}
	})
}
