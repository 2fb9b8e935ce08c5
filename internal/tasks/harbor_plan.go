package tasks

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"os"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/interpose/interpose/harnesses"
)

// HarborPlan is all that a Harbor task asks for, with the defaults and the variables filled in.
type HarborPlan struct {
	Dir         string
	Environment Environment
	// Steps has one step with no name for a task without steps.
	Steps []Step
	// LastCounts makes the last step's reward the task's, in place of the mean.
	LastCounts bool

	MCPServers map[string]harnesses.MCPServer
	// Skills is the folder, inside the sandbox, whose folders are the agent's skills.
	Skills string

	// Secrets holds, by name, the variables of this process that the task takes and that look like keys.
	Secrets map[string]string
	// UnknownKeys lists what was passed over in task.toml.
	UnknownKeys []string
}

// HarborPlan returns the plan of a Harbor task. It takes ${VARIABLE} from this process's
// environment. solving says that the task's solution is to run, and so needs its variables.
func (t *Task) HarborPlan(solving bool) (*HarborPlan, error) {
	return (&planner{task: t, solving: solving}).plan()
}

// planner makes one plan. It goes on past a fault, and keeps the first.
type planner struct {
	task    *Task
	solving bool
	// dry leaves out all that depends on this process's variables. A task can be read on one machine and run on another.
	dry bool

	secrets map[string]string
	err     error
}

func (p *planner) fail(err error) { p.err = cmp.Or(p.err, err) }

func (p *planner) plan() (*HarborPlan, error) {
	dir, config := p.task.Harbor.Dir, p.task.Harbor.config
	p.secrets = map[string]string{}
	plan := &HarborPlan{
		Dir: dir, Environment: p.agentEnvironment(), LastCounts: config.Strategy == "final",
		MCPServers: p.mcpServers(config.Environment.MCPServers), Skills: config.Environment.SkillsDir,
		Secrets: p.secrets, UnknownKeys: config.unknown,
	}
	p.oneOf("multi_step_reward_strategy", config.Strategy, "mean", "final")
	plan.Steps = p.steps(plan.Environment)
	if p.err != nil {
		return nil, p.err
	}
	return plan, nil
}

// oneOf checks a key's value, which may also be absent.
func (p *planner) oneOf(key, value string, choices ...string) {
	if value != "" && !slices.Contains(choices, value) {
		p.fail(Unsupportedf("task.toml: %s = %q is not supported, only %q", key, value, choices))
	}
}

func (p *planner) mcpServers(written []mcpConfig) map[string]harnesses.MCPServer {
	servers := map[string]harnesses.MCPServer{}
	for _, s := range written {
		p.oneOf("environment.mcp_servers.transport", s.Transport, "stdio", "sse", "streamable-http", "http")
		server := harnesses.MCPServer{Command: s.Command, Args: s.Args}
		if s.Transport != "stdio" {
			server = harnesses.MCPServer{URL: s.URL, Headers: map[string]string{}}
		}
		if s.Transport == "" || s.Transport == "sse" {
			server.Type = "sse"
		}
		if s.Name == "" || server.Command+server.URL == "" {
			p.fail(errors.New("task.toml: each of environment.mcp_servers needs a name, and a url or, for stdio, a command"))
		}
		for name, value := range s.Headers {
			if server.Headers != nil {
				server.Headers[name] = embeddedVariable.ReplaceAllStringFunc(value, p.expander("environment.mcp_servers.headers."+name))
			}
		}
		servers[s.Name] = server
	}
	return servers
}

var (
	// A value of an env table is a variable only as a whole. A header may have several in it.
	wholeVariable    = regexp.MustCompile(`^\$\{([^}:]+)(:-.*)?\}$`)
	embeddedVariable = regexp.MustCompile(`\$\{[A-Za-z_]\w*(?::-[^}]*)?\}`)

	secretName = regexp.MustCompile(`(?i)KEY|SECRET|TOKEN($|[^S])|PASSWORD|CREDENTIAL|AUTH`)
)

// env returns a table's variables as NAME=VALUE pairs.
func (p *planner) env(key string, table map[string]any) []string {
	var env []string
	for _, name := range slices.Sorted(maps.Keys(table)) {
		env = append(env, name+"="+p.expander(key+"."+name)(fmt.Sprint(table[name])))
	}
	return env
}

// expander returns the function that gives ${NAME} or ${NAME:-default} its value, and leaves other text as it is.
func (p *planner) expander(key string) func(string) string {
	return func(text string) string {
		m := wholeVariable.FindStringSubmatch(text)
		if m == nil || p.dry {
			return text
		}
		value, set := p.lookup(m[1])
		if set {
			return value
		}
		if m[2] == "" {
			p.fail(Unsupportedf("task.toml: %s needs the variable %s: set it where interpose runs", key, m[1]))
		}
		return strings.TrimPrefix(m[2], ":-")
	}
}

// lookup returns a variable of this process. Its own keys are never a task's.
func (p *planner) lookup(name string) (string, bool) {
	if strings.HasPrefix(name, "INTERPOSE_") && strings.HasSuffix(name, "_KEY") {
		p.fail(Unsupportedf("the task asks for the variable %s, which no sandbox is given", name))
		return "", false
	}
	value, set := os.LookupEnv(name)
	if value != "" && secretName.MatchString(name) {
		p.secrets[name] = value
	}
	return value, set
}

func seconds(s float64) time.Duration { return time.Duration(min(s, 1e9) * float64(time.Second)) }

// userName reads a user, which is a name or a number.
func userName(written any) string {
	if written == nil {
		return ""
	}
	return fmt.Sprint(written)
}
