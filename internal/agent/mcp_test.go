package agent

import (
	"reflect"
	"strings"
	"testing"
)

func TestMCPServersTakeOnlyTheAgentsVariables(t *testing.T) {
	t.Setenv("OURS", "secret")
	server := MCPServer{URL: "http://${HOST}/${OURS:-none}", Headers: map[string]string{"A": "${env:HOST} $HOST ${HOME}"}}
	opts := Options{Env: []string{"HOST=a=${b}"}, MCPServers: map[string]MCPServer{"s": server}}
	want := MCPServer{URL: "http://a=${b}/none", Headers: map[string]string{"A": "a=${b} $HOST /agent"}}
	if got := (Rollout{Home: "/agent"}).servers(opts)["s"]; opts.check() != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, %v", got, opts.check())
	}
	if !strings.Contains(server.Headers["A"], "${HOME}") {
		t.Error("one rollout's values were kept for the next")
	}
	opts.MCPServers["s"] = MCPServer{Command: "serve", Args: []string{"${OURS}"}}
	if err := opts.check(); err == nil || !strings.Contains(err.Error(), "--harness-env OURS") {
		t.Errorf("got %v", err)
	}
}
