package harbor

import (
	"cmp"
	"fmt"
	"maps"
	"net"
	"path"
	"slices"
	"strings"

	"github.com/interpose/interpose/internal/sandbox"
	"github.com/interpose/interpose/internal/tasks"
)

// Refusal names a need of the task that these sandboxes cannot meet, as a [*tasks.Unsupported], or is nil.
func Refusal(plan *tasks.HarborPlan, boxes *sandbox.Provider) error {
	if boxes.Kind == sandbox.None {
		return tasks.Unsupportedf("a Harbor task needs /tests and /logs of its own: use --sandbox bwrap or container")
	}
	if need := needsContainer(plan); need != "" && boxes.Kind != sandbox.Container {
		return tasks.Unsupportedf("%s needs --sandbox container", need)
	}
	for _, e := range environments(plan) {
		if e.GPUs > 0 && !boxes.HasDevices() {
			return tasks.Unsupportedf("environment.gpus asks for a GPU: use --sandbox container with --container-arg=--gpus=all")
		}
		for _, s := range e.Services {
			if boxes.LacksImage(s.Machine) {
				return tasks.Unsupportedf("service %s has neither an image nor a Dockerfile, and a container needs one: add it, or give --image", s.Name)
			}
		}
	}
	for _, network := range networks(plan) {
		if err := networkRefusal(network, boxes); err != nil {
			return err
		}
	}
	return nil
}

// needsContainer names the first thing that the task cannot have on this machine's own programs.
func needsContainer(plan *tasks.HarborPlan) (need string) {
	for _, e := range environments(plan) {
		need = cmp.Or(need, e.NeedsContainer)
	}
	for _, step := range plan.Steps {
		users := []string{step.Agent.User, step.Tests.User}
		for _, hook := range step.Tests.Collect {
			users = append(users, hook.User)
		}
		for _, user := range users {
			if !slices.Contains([]string{"", "root", "0"}, user) {
				need = cmp.Or(need, fmt.Sprintf("user = %q", user))
			}
		}
		for _, artifact := range step.Tests.Artifacts {
			if !path.IsAbs(artifact.Path) {
				continue
			}
			// Only a whole folder can be made writable, and one in the root would be taken for the artifact.
			top := topFolder(artifact.Path)
			isWorkdir := top == cmp.Or(plan.Environment.Services[0].Workdir, sandbox.DefaultWorkdir)
			inRoot := top == artifact.Path && !isWorkdir
			if inRoot || sandbox.IsSystemFolder(top) {
				need = cmp.Or(need, "the artifact "+artifact.Path)
			}
		}
	}
	return need
}

func networkRefusal(network tasks.Network, boxes *sandbox.Provider) error {
	if network.Mode == tasks.Public && !boxes.AllowsAny() {
		return tasks.Unsupportedf("environment.allow_internet or network_mode asks for the internet: name the hosts with --allow-host, or '*' for all")
	}
	for _, host := range network.Hosts {
		allowed := boxes.Allows(host)
		if strings.Contains(host, "/") { // --allow-host names single addresses
			allowed = boxes.AllowsAny()
		}
		if !allowed {
			return tasks.Unsupportedf("allowed_hosts asks for the network, to reach %s: give it to --allow-host", host)
		}
	}
	return nil
}

// AgentRefusal is [Refusal] for what only an agent needs, and a solution does not.
func AgentRefusal(plan *tasks.HarborPlan, boxes *sandbox.Provider) error {
	for _, name := range slices.Sorted(maps.Keys(plan.MCPServers)) {
		address, own := ownAddress(plan, plan.MCPServers[name].URL)
		host, _, _ := net.SplitHostPort(address)
		if address != "" && !own && !boxes.Allows(host) {
			return tasks.Unsupportedf("the MCP server %s needs the network, to reach %s: give it to --allow-host", name, host)
		}
	}
	return nil
}

// Warnings says what may go wrong with a task that can run.
func Warnings(plan *tasks.HarborPlan, boxes *sandbox.Provider) []string {
	var warnings []string
	silent := slices.ContainsFunc(networks(plan), func(n tasks.Network) bool { return n.Mode == "" })
	if silent && !boxes.AllowsAny() {
		warnings = append(warnings, "a Harbor task that sets no network_mode has the internet under Harbor, and none here; "+
			"if its tests download anything they may score 0, so give --allow-host")
	}
	for _, key := range plan.UnknownKeys {
		warnings = append(warnings, fmt.Sprintf("a task.toml has the key %s, which means nothing to Harbor 0.26 or to interpose", key))
	}
	for _, name := range slices.Sorted(maps.Keys(plan.Secrets)) {
		warnings = append(warnings, fmt.Sprintf("a Harbor task takes %s from your environment into its sandbox", name))
	}
	return warnings
}

// environments returns the agent's environment, and those of separate verifiers.
func environments(plan *tasks.HarborPlan) []tasks.Environment {
	all := []tasks.Environment{plan.Environment}
	for _, step := range plan.Steps {
		if step.Tests.Separate != nil {
			all = append(all, *step.Tests.Separate)
		}
	}
	return all
}

// networks returns each that holds at some time.
func networks(plan *tasks.HarborPlan) []tasks.Network {
	var all []tasks.Network
	for _, e := range environments(plan) {
		all = append(all, e.Network)
	}
	for _, step := range plan.Steps {
		all = append(all, step.Agent.Network, step.Tests.Network)
	}
	return all
}
