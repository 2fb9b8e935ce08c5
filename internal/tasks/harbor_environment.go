package tasks

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/interpose/interpose/internal/compose"
	"github.com/interpose/interpose/internal/textfile"
)

// MainService is the container that the agent, or a separate verifier, runs in.
const MainService = "main"

// Environment is the containers that an agent or a separate verifier is given.
type Environment struct {
	// Services begins with the main one.
	Services []compose.Service
	// Files, if set, is a folder to copy into the working folder.
	Files string
	// Healthcheck may be nil.
	Healthcheck *Healthcheck
	Network     Network
	GPUs        int
	// NeedsContainer names what cannot be had on this machine's own programs. It is empty if all can.
	NeedsContainer string
}

// Healthcheck is shell text that succeeds when things are ready. Failures within StartPeriod
// are not counted, and Retries of them in a row are the end.
type Healthcheck struct {
	Command                                       string
	Interval, Timeout, StartPeriod, StartInterval time.Duration
	Retries                                       int
}

// Network is what a task says that it reaches.
type Network struct {
	// Mode is empty if the task says nothing, which under Harbor is [Public].
	Mode string
	// Hosts is for [Allowlist]: names, *.DOMAIN, addresses and CIDR ranges.
	Hosts []string
}

// The modes of a Network.
const (
	Public    = "public"
	NoNetwork = "no-network"
	Allowlist = "allowlist"
)

// Allows reports whether the task lets itself reach a host.
func (n Network) Allows(host string) bool {
	if n.Mode != Allowlist {
		return n.Mode != NoNetwork
	}
	address, _ := netip.ParseAddr(host)
	return slices.ContainsFunc(n.Hosts, func(allowed string) bool {
		if domain, wild := strings.CutPrefix(allowed, "*"); wild {
			return strings.HasSuffix(host, domain)
		}
		addresses, _ := netip.ParsePrefix(allowed)
		return host == allowed || addresses.Contains(address)
	})
}

// network returns what is written, or base if that is nothing.
func (p *planner) network(section string, written networkConfig, base Network) Network {
	p.oneOf(section+".network_mode", written.NetworkMode, Public, NoNetwork, Allowlist)
	if len(written.AllowedHosts) > 0 && written.NetworkMode != Allowlist {
		p.fail(fmt.Errorf("task.toml: %s.allowed_hosts needs network_mode = %q", section, Allowlist))
	}
	if written.NetworkMode == "" {
		return base
	}
	network := Network{Mode: written.NetworkMode}
	for _, host := range written.AllowedHosts {
		network.Hosts = append(network.Hosts, strings.TrimRight(strings.ToLower(strings.TrimSpace(host)), "."))
	}
	return network
}

func (p *planner) healthcheck(written *healthcheckConfig) *Healthcheck {
	if written == nil {
		return nil
	}
	if written.Command == "" {
		p.fail(errors.New("task.toml: a healthcheck needs a command"))
	}
	return &Healthcheck{
		Command: written.Command, Retries: *cmp.Or(written.Retries, new(3)),
		Interval: seconds(*cmp.Or(written.Interval, new(5.0))), Timeout: seconds(*cmp.Or(written.Timeout, new(30.0))),
		StartPeriod: seconds(written.StartPeriod), StartInterval: seconds(*cmp.Or(written.StartInterval, new(5.0))),
	}
}

// agentEnvironment is the task's [environment]. The fields of the task's object win over it.
func (p *planner) agentEnvironment() Environment {
	t := p.task
	config := t.Harbor.config.Environment
	config.DockerImage, config.Workdir = cmp.Or(t.Image, config.DockerImage), cmp.Or(t.Workdir, config.Workdir)
	environment := p.environment("environment", config, filepath.Join(t.Harbor.Dir, "environment"))
	main := &environment.Services[0]
	main.DiskBytes = t.DiskBytes
	main.MemoryBytes, main.CPUs, main.Pids = cmp.Or(t.MemoryBytes, main.MemoryBytes), cmp.Or(t.CPUs, main.CPUs), cmp.Or(t.Pids, main.Pids)
	return environment
}

// environment reads a section of task.toml, and the folder that goes with it.
func (p *planner) environment(section string, config environmentConfig, dir string) Environment {
	p.oneOf(section+".os", strings.ToLower(config.OS), "linux")
	if len(config.TPU) > 0 {
		p.fail(Unsupportedf("task.toml: %s.tpu is not supported", section))
	}
	if config.Workdir != "" && !path.IsAbs(config.Workdir) {
		p.fail(fmt.Errorf("task.toml: %s.workdir must be an absolute path", section))
	}
	var legacy Network
	if online := config.AllowInternet; online != nil {
		legacy.Mode = map[bool]string{true: Public, false: NoNetwork}[*online]
	}
	e := Environment{Healthcheck: p.healthcheck(config.Healthcheck), Network: p.network(section, config.networkConfig, legacy), GPUs: config.GPUs}

	env := p.env(section+".env", config.Env)
	composeFile := composeFileIn(dir)
	e.Services = p.services(composeFile, env)
	main := &e.Services[0]
	main.Env = append(main.Env, env...)
	main.Workdir = cmp.Or(config.Workdir, main.Workdir)
	main.MemoryBytes, main.CPUs = cmp.Or(main.MemoryBytes, ParseSize(config.memory())), cmp.Or(main.CPUs, config.CPUs)
	main.Image = cmp.Or(main.Image, config.DockerImage)
	hasDockerfile := exists(dir, "Dockerfile")
	if hasDockerfile && config.DockerImage == "" && main.Build == "" {
		main.Image, main.Build = "", dir
	}
	if !hasDockerfile && composeFile == "" && exists(dir, ".") {
		e.Files = dir
	}

	switch {
	case composeFile != "":
		e.NeedsContainer = p.name(composeFile)
	case config.DockerImage != "":
		e.NeedsContainer = section + ".docker_image"
	case config.Workdir == "/":
		e.NeedsContainer = section + ".workdir"
	case hasDockerfile:
		workdir, bare := p.bareDockerfile(filepath.Join(dir, "Dockerfile"))
		if bare {
			main.Workdir = cmp.Or(main.Workdir, workdir)
		} else {
			e.NeedsContainer = p.name(filepath.Join(dir, "Dockerfile"))
		}
	}
	if main.Workdir != "" {
		main.Workdir = path.Clean(main.Workdir)
	}
	return e
}

// name returns a file's path within the task.
func (p *planner) name(file string) string {
	name, _ := filepath.Rel(p.task.Harbor.Dir, file)
	return name
}

// bareDockerfile reports whether a Dockerfile does no more than pick an image and a folder, and returns that folder.
func (p *planner) bareDockerfile(file string) (workdir string, bare bool) {
	text, err := textfile.Read(file)
	p.fail(err)
	for _, line := range textfile.Lines(text) {
		switch words := strings.Fields(string(line)); {
		case line[0] == '#', strings.EqualFold(words[0], "FROM"):
		case len(words) == 2 && strings.EqualFold(words[0], "WORKDIR") && path.IsAbs(words[1]) && words[1] != "/":
			workdir = words[1]
		default:
			return "", false
		}
	}
	return workdir, true
}

func composeFileIn(dir string) string {
	for _, name := range []string{"docker-compose.yaml", "docker-compose.yml"} {
		if exists(dir, name) {
			return filepath.Join(dir, name)
		}
	}
	return ""
}

// services returns those of a compose file, if there is one, with the main one first.
func (p *planner) services(file string, env []string) []compose.Service {
	all := []compose.Service{{Name: MainService, Networks: []string{compose.DefaultNetwork}}}
	if file == "" || p.dry {
		return all
	}
	services, err := compose.Load(file, p.composeLookup(filepath.Dir(file), env))
	for _, service := range services {
		if service.Name != MainService {
			all = append(all, service)
			continue
		}
		// Older tasks mount Harbor's own folders of logs, which the main service has anyway.
		service.Volumes = slices.DeleteFunc(service.Volumes, func(v compose.Volume) bool { return strings.HasPrefix(v.Path, hostLogs) })
		all[0] = service
	}
	err = cmp.Or(err, compose.CheckOrder(all))
	for _, service := range all {
		for _, volume := range service.Volumes {
			if volume.Path != "" && !filepath.IsLocal(p.name(volume.Path)) {
				err = cmp.Or(err, Unsupportedf("service %s: the volume %s lies outside the task's folder", service.Name, volume.Path))
			}
		}
	}
	if errors.Is(err, errors.ErrUnsupported) {
		err = &Unsupported{Err: err}
	}
	if err != nil {
		p.fail(fmt.Errorf("%s: %w", p.name(file), err))
	}
	return all
}

// hostLogs stands for where Harbor keeps a trial's logs on the host.
const hostLogs = "/harbor-logs/"

// composeLookup finds a compose file's variables: those that Harbor sets, then the task's, then this process's.
func (p *planner) composeLookup(dir string, env []string) compose.Lookup {
	known := map[string]string{}
	for _, pair := range env {
		name, value, _ := strings.Cut(pair, "=")
		known[name] = value
	}
	known["CONTEXT_DIR"], known["MAIN_IMAGE_NAME"] = dir, MainService
	for variable, folder := range map[string]string{"VERIFIER_LOGS": "verifier", "AGENT_LOGS": "agent", "ARTIFACTS": "artifacts"} {
		known["HOST_"+variable+"_PATH"], known["ENV_"+variable+"_PATH"] = hostLogs+folder, "/logs/"+folder
	}
	return func(name string) (string, bool) {
		if value, ok := known[name]; ok {
			return value, true
		}
		return p.lookup(name)
	}
}
