package cli

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"path/filepath"
	"slices"

	"github.com/interpose/interpose/harnesses"
	"github.com/interpose/interpose/internal/textfile"
)

const mcpShape = `it should look like {"mcpServers": {"NAME": {"command": "PROGRAM", "args": []}}}`

// mcpEntry is a server as the files of agents and editors have it.
type mcpEntry struct {
	harnesses.MCPServer
	Disabled bool
	Enabled  *bool
	// These are other names for URL.
	HTTPURL, ServerURL string
	// These would hide some of a server's tools.
	DisabledTools, ExcludeTools, IncludeTools []string
}

// readMCPConfig returns the servers of a file that are not turned off.
func readMCPConfig(path string) (map[string]harnesses.MCPServer, error) {
	entries, err := readMCPEntries(path)
	if err != nil {
		return nil, err
	}
	servers := map[string]harnesses.MCPServer{}
	for _, name := range slices.Sorted(maps.Keys(entries)) {
		e := entries[name]
		if e.Disabled || !*cmp.Or(e.Enabled, new(true)) {
			continue
		}
		if len(e.DisabledTools)+len(e.ExcludeTools)+len(e.IncludeTools) > 0 {
			return nil, fmt.Errorf("%s: server %q has disabledTools, excludeTools or includeTools, and the agent would get all its tools; "+
				"remove that, and list them under blocked_tools in a policy file", path, name)
		}
		e.URL = cmp.Or(e.URL, e.HTTPURL, e.ServerURL)
		servers[name] = e.MCPServer
	}
	return servers, nil
}

func readMCPEntries(path string) (map[string]mcpEntry, error) {
	text, err := textfile.Read(path)
	if err != nil {
		return nil, fmt.Errorf("--mcp-config: %w", err)
	}
	folder, err := filepath.Abs(filepath.Dir(path))
	if err != nil {
		return nil, err
	}
	quoted, _ := json.Marshal(folder) // a string always encodes
	text = bytes.ReplaceAll(text, []byte("${CLAUDE_PLUGIN_ROOT}"), quoted[1:len(quoted)-1])

	var file struct{ MCPServers, Servers map[string]mcpEntry }
	if err := json.Unmarshal(text, &file); err != nil {
		return nil, fmt.Errorf("%s: %w; %s", path, err, mcpShape)
	}
	entries := file.MCPServers
	if entries == nil {
		entries = file.Servers
	}
	if entries == nil && json.Unmarshal(text, &entries) != nil { // a plugin's file has the servers at its top
		entries = nil
	}
	if len(entries) == 0 {
		return nil, fmt.Errorf("%s: names no server; %s", path, mcpShape)
	}
	return entries, nil
}
