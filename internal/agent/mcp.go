package agent

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
)

// servers returns the task's MCP servers and the user's, as an agent is to start
// them. Of two with one name, the user's is meant.
func (r Rollout) servers(opts Options) map[string]MCPServer {
	all := map[string]MCPServer{}
	maps.Copy(all, r.MCPServers)
	for name, server := range opts.MCPServers {
		all[name], _ = server.expanded(r.variables(opts)) // checkServers has seen that none is missing
	}
	for name, server := range all {
		if server.Cwd != "" && server.Command != "" { // Claude Code has no such setting
			server.Args = append([]string{"-c", `cd -- "$1" && shift && exec "$@"`, "sh", server.Cwd, server.Command}, server.Args...)
			server.Command = "/bin/sh"
		}
		server.Cwd = ""
		all[name] = server
	}
	return all
}

// variables returns those that a server's settings may use. Ours are not among
// them: the agent can read its settings, so the user names what it may see.
func (r Rollout) variables(opts Options) map[string]string {
	all := map[string]string{"HOME": r.Home, "PWD": r.Workspace, "CLAUDE_PROJECT_DIR": r.Workspace, "workspaceFolder": r.Workspace}
	for _, pair := range opts.Env {
		name, value, _ := strings.Cut(pair, "=")
		all[name] = value
	}
	return all
}

// variableUse matches ${NAME}, ${NAME:-DEFAULT} and ${env:NAME}.
var variableUse = regexp.MustCompile(`\$\{(?:env:)?([A-Za-z_]\w*)(:-([^}]*))?\}`)

// expanded returns the server with variables filled in, and those that have neither a value nor a default.
func (s MCPServer) expanded(variables map[string]string) (_ MCPServer, missing []string) {
	expand := func(text string) string {
		return variableUse.ReplaceAllStringFunc(text, func(use string) string {
			parts := variableUse.FindStringSubmatch(use)
			value, isSet := variables[parts[1]]
			if hasDefault := parts[2] != ""; hasDefault && value == "" {
				return parts[3]
			}
			if !isSet {
				missing = append(missing, parts[1])
			}
			return value
		})
	}
	s.Command, s.Cwd, s.URL = expand(s.Command), expand(s.Cwd), expand(s.URL)
	s.Args, s.Env, s.Headers = slices.Clone(s.Args), maps.Clone(s.Env), maps.Clone(s.Headers)
	for i, arg := range s.Args {
		s.Args[i] = expand(arg)
	}
	for _, values := range []map[string]string{s.Env, s.Headers} {
		for name, value := range values {
			values[name] = expand(value)
		}
	}
	return s, missing
}

func (o Options) checkServers() error {
	for _, name := range slices.Sorted(maps.Keys(o.MCPServers)) {
		server := o.MCPServers[name]
		if (server.Command == "") == (server.URL == "") {
			return fmt.Errorf(`MCP server %q needs either "command" or "url"`, name)
		}
		types := []string{"", "stdio"}
		if server.URL != "" {
			types = []string{"", "http", "streamable-http", "streamableHttp", "sse"}
		}
		if !slices.Contains(types, server.Type) {
			return fmt.Errorf("MCP server %q has the type %q; use stdio with a command, or http or sse with a url", name, server.Type)
		}
		if _, missing := server.expanded(Rollout{}.variables(o)); missing != nil {
			return fmt.Errorf("MCP server %q uses ${%s}, which the agent does not have; give --harness-env %[2]s, or a default, as in ${%[2]s:-none}", name, slices.Min(missing))
		}
	}
	return nil
}
