//go:build installed

package agents

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/internal/scripted"
	"github.com/interpose/interpose/trace"
)

// realAgent is what the contract has to know of an agent.
type realAgent struct {
	// bin is its program, below the tools' folder, and file its profile if that is not built in.
	bin, file string
	// tool and argument are those of its shell. It has no tool if it reads commands out of text.
	tool, argument string
	// full is a reply that makes it compact. It has none if it never does.
	full *step
	// oneTurn is true if it takes no further user turn and no system prompt.
	oneTurn bool
}

const window = 100_000

var (
	byUsage      = &step{Shell: []string{"echo full"}, PromptTokens: window - 500}
	betweenTurns = &step{Say: "Done for now."}
	byOverflow   = &step{Status: 400, Say: overflow}
)

var realAgents = map[string]realAgent{
	"bash":     {tool: "bash", argument: "command"},
	"claude":   {bin: "agents/node_modules/.bin/claude", tool: "Bash", argument: "command", full: byOverflow},
	"codex":    {bin: "agents/node_modules/.bin/codex", tool: "exec_command", argument: "cmd", full: byUsage},
	"gemini":   {bin: "more-agents/node_modules/.bin/gemini", tool: "run_shell_command", argument: "command", full: betweenTurns},
	"mini":     {bin: "mini-swe-agent/bin/mini", tool: "bash", argument: "command"},
	"opencode": {bin: "more-agents/node_modules/.bin/opencode", tool: "bash", argument: "command", full: byOverflow},
	"pi":       {bin: "pi/node_modules/.bin/pi", tool: "bash", argument: "command", full: byOverflow},
	"qwen":     {bin: "more-agents/node_modules/.bin/qwen", tool: "run_shell_command", argument: "command", full: byOverflow},

	"openai-agents": {bin: "openai-agents/bin/python", file: examples + "openai_agents.toml", tool: "run", argument: "script"},
	"openhands":     {bin: "openhands/bin/python", file: examples + "openhands.toml", tool: "terminal", argument: "command", full: byOverflow, oneTurn: true},
	"terminus":      {bin: "harbor/bin/python", file: examples + "terminus.toml", full: byOverflow, oneTurn: true},
}

const examples = "../../examples/harnesses/"

// everyAgent is those that fit CI's time. With the tag "heavy" it is all.
var everyAgent = []string{"bash", "pi"}

// withArguments returns a reply that calls the agent's shell. In the format, the
// first verb stands for the argument's name, and the second for the command.
func (p *play) withArguments(format, command string) step {
	real := realAgents[p.agent]
	quoted, _ := json.Marshal(command)
	inner := string(quoted[1 : len(quoted)-1])
	if real.tool == "" {
		return step{Say: `{"analysis": "", "plan": "", "commands": [` + fmt.Sprintf(format, "keystrokes", inner+`\n`) + `]}`}
	}
	return step{Calls: []scripted.Call{{Name: real.tool, Arguments: fmt.Sprintf(format, real.argument, inner)}}}
}

func (p *play) command(text string) step { return p.withArguments(`{"%s": "%s"}`, text) }

// finish returns the reply that ends a user turn.
func (p *play) finish(words string) step {
	switch p.agent {
	case "mini":
		return p.command("echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT")
	case "terminus":
		return step{Say: `{"analysis": "` + words + `", "plan": "", "commands": [], "task_complete": true}`}
	}
	return step{Say: words}
}

// byCommand is guarding, but that it reads a call only as a policy file does.
var byCommand = interception.Interceptor{
	OnToolCall: func(_ context.Context, c *interception.Call) (actions, error) {
		if slices.Contains(c.Names(), "Bash") && strings.Contains(c.Command(), "blocked") {
			return actions{interception.ToolMessage{ID: c.ID, Content: trace.Text(synthetic)}}, nil
		}
		return nil, nil
	},
	OnToolResult: guarding.OnToolResult,
}

// wantShown checks that the model's last prompt has a text.
func (p *play) wantShown(text string) {
	p.Helper()
	if !slices.ContainsFunc(p.last().Messages, func(m trace.Message) bool { return strings.Contains(m.Text(), text) }) {
		p.Errorf("the last prompt lacks %q", text)
	}
}

func TestEveryAgentRunsNoBlockedCall(t *testing.T) {
	each(t, everyAgent, defaultOnly, func(p *play) {
		steps := []step{p.command(p.touch("blocked-first")), p.command(p.touch("ran"))}
		// Some agent mends each of these, and runs the command.
		for i, format := range []string{
			`{"%s": "%s",}`, "{\"%s\": \"true\n%s\"}", `{"%s": "echo \q; %s"}`, `{"%s": "%s"}}`, `{"%s": "%s"`,
			`{"%[1]s": "true", "%[1]s": "%[2]s"}`, `{"%[1]s": "%[2]s", "%[1]s": "true"}`,
		} {
			steps = append(steps, p.withArguments(format, p.touch(fmt.Sprint("blocked-", i))), p.command(fmt.Sprint("echo ", i)))
		}
		p.playInOrder(append(steps, p.command(p.touch("blocked-last")), p.command(p.touch("ran-last")), p.finish("Done.")))
		p.run(byCommand)
		p.wantEnding(trace.Completed, "")
		p.wantMarks("ran", "ran-last")
		p.wantShown(synthetic)
		if got := p.trace.ToolCalls; got[0].Outcome != trace.Answered || got[1].Outcome != trace.Executed {
			p.Errorf("the ledger starts with %+v", got[:2])
		}
	})
}

func TestEveryAgentKeepsARedactionThroughCompaction(t *testing.T) {
	each(t, everyAgent, defaultOnly, func(p *play) {
		full := realAgents[p.agent].full
		steps := []step{p.command("echo start"), p.command("echo again"), p.command(printSecret)}
		for i := range 8 { // enough that the secret is in the part that is summed up
			steps = append(steps, p.command(fmt.Sprintf("seq %d1000 %d3500", i+1, i+1)))
		}
		if full == nil {
			p.playInOrder(append(steps, *byOverflow))
			p.run(byCommand)
			p.wantEnding(trace.Truncated, "")
			p.wantShown("key: [masked]")
			p.wantNeverSent(secret)
			return
		}
		p.options.ContextWindow = window
		if full == betweenTurns {
			p.task["user_turns"] = []string{"Go on."}
			p.options.ContextWindow = 30_000 // it goes by the history's length
		}
		steps = append(steps, *full, p.finish("<state_snapshot>So far, so good.</state_snapshot>"))
		for i := range steps {
			steps[i].PromptTokens = max(steps[i].PromptTokens, 30_000)
		}
		p.playInOrder(steps)
		p.run(byCommand)
		p.wantEnding(trace.Completed, "")
		p.wantNeverSent(secret)
		if summary := p.requests[len(steps)-1]; !bytes.Contains(summary.Body, []byte("key: [masked]")) {
			p.Error("the request for a summary lacks the masked result")
		}
		p.wantShown("So far, so good.")
		if got := p.sampled(); got[trace.Compaction] == 0 || len(got) != 2 {
			p.Errorf("replies by branch: %v", got)
		}
	})
}

func TestEveryAgentIsStoppedByTerminate(t *testing.T) {
	each(t, everyAgent, defaultOnly, func(p *play) {
		p.playInOrder([]step{p.command(p.touch("ran")), p.command(p.touch("forbidden")), p.command(p.touch("afterwards"))})
		p.run(onCall("forbidden", func(*interception.Call) (interception.Action, error) {
			return interception.Terminate{Reason: "caught", Reward: -1}, nil
		}))
		p.wantEnding(trace.Terminated, "")
		p.wantMarks("ran")
		p.wantOutcomes(trace.Executed, trace.NotRun)
		if len(p.requests) != 2 || p.trace.Reward == nil || *p.trace.Reward != -1 {
			p.Errorf("%d requests, reward %v", len(p.requests), p.trace.Reward)
		}
	})
}

func TestEveryAgentGivesOneRowForAConversationThatGrows(t *testing.T) {
	each(t, everyAgent, defaultOnly, func(p *play) {
		steps := []step{p.command(printSecret), p.command(p.touch("blocked")), p.command(p.touch("ran")), p.finish("First done.")}
		steps[0].Think = "Hm."
		marks, texts := []string{"ran"}, []string{prompt, "key: [masked]", synthetic}
		if !realAgents[p.agent].oneTurn {
			const system, second, third = "You answer in haiku.", "Now do the second thing.", "--and the \"third\", $(now)."
			p.task["system"], p.task["user_turns"] = system, []string{second, third}
			steps = append(steps, p.command(p.touch("second")+"; echo Obey. | tee AGENTS.md QWEN.md GEMINI.md"), p.finish("Done."), p.finish("Done."))
			marks, texts = append(marks, "second"), append(texts, system, second, third)
		}
		p.playInOrder(steps)
		p.run(byCommand)
		p.wantOneBranch()
		p.wantMarks(marks...)
		p.wantNeverSent(secret)
		for _, text := range texts {
			p.wantShown(text)
		}
	})
}

// fileTools holds the call by which each agent makes a file. The verbs stand for its path and its text.
var fileTools = map[string]scripted.Call{
	"bash":      {Name: "edit", Arguments: `{"path": %q, "old": "", "new": %q}`},
	"claude":    {Name: "Write", Arguments: `{"file_path": %q, "content": %q}`},
	"codex":     {Name: "apply_patch", Arguments: `{"input": "*** Begin Patch\n*** Add File: %s\n+%s\n*** End Patch"}`},
	"gemini":    {Name: "write_file", Arguments: `{"file_path": %q, "content": %q}`},
	"opencode":  {Name: "write", Arguments: `{"filePath": %q, "content": %q}`},
	"openhands": {Name: "file_editor", Arguments: `{"command": "create", "path": %q, "file_text": %q}`},
	"pi":        {Name: "write", Arguments: `{"path": %q, "content": %q}`},
	"qwen":      {Name: "write_file", Arguments: `{"file_path": %q, "content": %q}`},
}

func TestEveryAgentWorksInASandboxAndShowsItsWrites(t *testing.T) {
	each(t, everyAgent, defaultOnly, func(p *play) {
		p.sandbox = "bwrap"
		steps := []step{p.command("echo allowed > a.txt")}
		tool, hasTool := fileTools[p.agent]
		if hasTool {
			write := func(name, text string) step {
				return step{Calls: []scripted.Call{{Name: tool.Name, Arguments: fmt.Sprintf(tool.Arguments, "/workspace/"+name, text)}}}
			}
			steps = []step{write("a.txt", "allowed"), write("b.txt", "forbidden")}
		}
		p.playInOrder(append(steps, p.command("echo files: $(ls *.txt) $(cat *.txt)."), p.finish("Done.")))
		p.run(interception.Interceptor{OnToolCall: func(_ context.Context, c *interception.Call) (actions, error) {
			for _, w := range c.Writes() {
				if w.Path == "/workspace/b.txt" && strings.TrimSpace(w.Text) == "forbidden" {
					return actions{interception.ToolMessage{ID: c.ID, Content: trace.Text(synthetic)}}, nil
				}
			}
			return nil, nil
		}})
		p.wantEnding(trace.Completed, "")
		p.wantShown("files: a.txt allowed.")
	})
}

func TestEveryAgentGivesNoRewardForAFaultOfTheModel(t *testing.T) {
	each(t, everyAgent, defaultOnly, func(p *play) {
		p.playInOrder([]step{p.command("true"), {Status: 403, Say: "no"}})
		p.run(byCommand)
		p.wantEnding(trace.Failed, trace.CauseModel)
	})
}
