package compose

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net/netip"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/interpose/interpose/internal/sandbox"
)

// service is a service as it is written.
type service struct {
	Image               string
	Build               *build
	Entrypoint, Command words
	User                string
	WorkingDir          string `yaml:"working_dir"`
	Environment         variables
	EnvFile             list[envFile] `yaml:"env_file"`
	Volumes             []volume
	Tmpfs               list[string]

	Hostname      string
	ContainerName string   `yaml:"container_name"`
	ExtraHosts    hostList `yaml:"extra_hosts"`
	NetworkMode   string   `yaml:"network_mode"`
	Networks      byName[attachment]
	Expose, Ports []port

	Healthcheck *healthcheck
	DependsOn   byName[dependency] `yaml:"depends_on"`
	Restart     string
	Profiles    []string

	CPUs     string
	MemLimit size `yaml:"mem_limit"`
	ShmSize  size `yaml:"shm_size"`
	Pids     int  `yaml:"pids_limit"`
	Deploy   deployment
	CapAdd   []string `yaml:"cap_add"`

	Rest map[string]any `yaml:",inline"`
}

// harmlessKeys change nothing that a task could depend on, or only take rights away.
var harmlessKeys = []string{
	"annotations", "cap_drop", "cpu_shares", "init", "labels", "logging", "mem_reservation", "memswap_limit", "platform",
	"pull_policy", "read_only", "stdin_open", "stop_grace_period", "stop_signal", "tty", "ulimits",
}

type deployment struct {
	Replicas  int
	Resources struct {
		Limits struct {
			CPUs   string
			Memory size
			Pids   int
		}
		Reservations struct{ Devices []any }
	}
}

type healthcheck struct {
	Test              test
	Interval, Timeout time.Duration
	StartPeriod       time.Duration `yaml:"start_period"`
	StartInterval     time.Duration `yaml:"start_interval"`
	Retries           int
	Disable           bool
}

type dependency struct{ Condition Condition }

type attachment struct {
	Aliases []string
	Rest    map[string]any `yaml:",inline"`
}

func (p *project) service(name string, w *service) (Service, error) {
	s := Service{
		Name: name, Entrypoint: w.Entrypoint, Command: w.Command, User: w.User, Workdir: w.WorkingDir,
		Hostname: w.Hostname, Healthcheck: w.Healthcheck.read(),
	}
	s.Restart, _, _ = strings.Cut(strings.Replace(cmp.Or(w.Restart, "no"), "unless-stopped", "always", 1), ":")
	for _, mount := range w.Tmpfs {
		folder, _, _ := strings.Cut(mount, ":")
		s.Folders = append(s.Folders, folder)
	}
	var errs [6]error
	s.Machine, errs[0] = p.machine(w)
	s.Env, errs[1] = p.environment(w)
	s.Volumes, errs[2] = p.volumes(w)
	s.Needs, errs[3] = w.needs()
	s, errs[4] = p.connected(s, w)
	errs[5] = w.refusal()
	return s, cmp.Or(errs[:]...)
}

// refusal names what the service asks for and cannot have.
func (w *service) refusal() error {
	for _, power := range w.CapAdd {
		if !sandbox.IsRootPower(strings.TrimPrefix(power, "CAP_")) {
			return unsupported("cap_add: " + power)
		}
	}
	switch {
	case w.Deploy.Replicas > 1:
		return unsupported("deploy.replicas")
	case len(w.Deploy.Resources.Reservations.Devices) > 0:
		return unsupported("deploy.resources.reservations.devices, such as a GPU,")
	}
	return refuseRest(w.Rest, harmlessKeys...)
}

func (p *project) machine(w *service) (sandbox.Machine, error) {
	limits := w.Deploy.Resources.Limits
	m := sandbox.Machine{
		Image: w.Image, MemoryBytes: int64(cmp.Or(w.MemLimit, limits.Memory)), SharedMemoryBytes: int64(w.ShmSize),
		Pids: max(0, cmp.Or(w.Pids, limits.Pids)),
	}
	if _, err := fmt.Sscan(cmp.Or(w.CPUs, limits.CPUs, "0"), &m.CPUs); err != nil {
		return m, errors.New("cpus must be a number")
	}
	// An image may be the name of another service's build.
	recipe := w.Build
	for _, name := range slices.Sorted(maps.Keys(p.Services)) {
		if other := p.Services[name]; other != nil && w.Image != "" && other.Image == w.Image {
			recipe = cmp.Or(recipe, other.Build)
		}
	}
	if recipe == nil {
		return m, nil
	}
	m.Image, m.Build = "", p.path(recipe.Context)
	m.Recipe = &sandbox.Recipe{Target: recipe.Target, Args: pairs(p.withValues(recipe.Args))}
	if recipe.Dockerfile != "" {
		m.Recipe.Dockerfile = absolute(m.Build, recipe.Dockerfile)
	}
	return m, refuseRest(recipe.Rest, "cache_from", "labels", "network", "no_cache", "platforms", "pull", "tags")
}

func (p *project) path(name string) string { return absolute(p.dir, name) }

func absolute(dir, name string) string {
	if filepath.IsAbs(name) {
		return filepath.Clean(name)
	}
	return filepath.Join(dir, name)
}

func (p *project) environment(w *service) ([]string, error) {
	env := map[string]string{}
	for _, file := range w.EnvFile {
		values, err := readEnvFile(p.path(file.Path), p.lookup)
		excused := file.Optional && errors.Is(err, fs.ErrNotExist)
		if err != nil && !excused {
			return nil, err
		}
		maps.Copy(env, values)
	}
	maps.Copy(env, p.withValues(w.Environment))
	return pairs(env), nil
}

// withValues looks up each variable that is given by its name alone, and leaves it out if it is not set.
func (p *project) withValues(written variables) map[string]string {
	values := map[string]string{}
	for name, value := range written {
		if value != nil {
			values[name] = *value
		} else if found, ok := p.lookup(name); ok {
			values[name] = found
		}
	}
	return values
}

func pairs(values map[string]string) []string {
	var list []string
	for _, name := range slices.Sorted(maps.Keys(values)) {
		list = append(list, name+"="+values[name])
	}
	return list
}

func (p *project) volumes(w *service) ([]Volume, error) {
	var volumes []Volume
	for _, v := range w.Volumes {
		defined := cmp.Or(p.Volumes[v.Source], &resource{})
		shown := Volume{Target: path.Clean(v.Target), ReadOnly: v.ReadOnly}
		switch {
		case !path.IsAbs(v.Target) || shown.Target == "/":
			return nil, fmt.Errorf("a volume's target must be an absolute path below the root, not %q", v.Target)
		case v.Source == "": // the container's own folder does as well
			continue
		case strings.HasPrefix(v.Source, "~") || defined.External || len(defined.Options) > 0:
			return nil, unsupported(fmt.Sprintf("the volume %s, which is the host's,", v.Source))
		case v.Type == "bind" || strings.ContainsAny(v.Source[:1], "./"):
			shown.Path = p.path(v.Source)
		default:
			shown.Name = v.Source
		}
		volumes = append(volumes, shown)
	}
	return volumes, nil
}

func (w *service) needs() (map[string]Condition, error) {
	needs := map[string]Condition{}
	for name, need := range w.DependsOn {
		needs[name] = cmp.Or(need.Condition, Started)
		if !slices.Contains([]Condition{Started, Healthy, Completed}, needs[name]) {
			return nil, fmt.Errorf("depends_on has the unknown condition %q", need.Condition)
		}
	}
	return needs, nil
}

// connected returns s with its names, ports and networks.
func (p *project) connected(s Service, w *service) (Service, error) {
	s.Aliases = slices.DeleteFunc([]string{w.ContainerName, w.Hostname}, func(name string) bool { return name == "" })
	for _, port := range slices.Concat(w.Expose, w.Ports) {
		if port != "" {
			s.Ports = append(s.Ports, string(port))
		}
	}
	s.Hosts = w.ExtraHosts
	for name, address := range s.Hosts {
		if _, err := netip.ParseAddr(address); err != nil {
			return s, unsupported(fmt.Sprintf("extra_hosts: %s:%s", name, address))
		}
	}
	s.Offline = true
	switch w.NetworkMode {
	case "none":
		return s, nil
	case "", "bridge":
	default:
		return s, unsupported("network_mode: " + w.NetworkMode)
	}
	attached := w.Networks
	if len(attached) == 0 {
		attached = byName[attachment]{DefaultNetwork: {}}
	}
	for _, name := range slices.Sorted(maps.Keys(attached)) {
		network := cmp.Or(p.Networks[name], &resource{})
		if network.External {
			return s, unsupported("the external network " + name)
		}
		if err := refuseRest(attached[name].Rest, "priority"); err != nil {
			return s, err
		}
		s.Networks, s.Aliases = append(s.Networks, name), append(s.Aliases, attached[name].Aliases...)
		s.Offline = s.Offline && network.Internal
	}
	return s, nil
}

func (h *healthcheck) read() *sandbox.Healthcheck {
	if h == nil {
		return nil
	}
	if h.Disable {
		return &sandbox.Healthcheck{Test: []string{"NONE"}}
	}
	return &sandbox.Healthcheck{
		Test: h.Test, Interval: h.Interval, Timeout: h.Timeout, StartPeriod: h.StartPeriod, StartInterval: h.StartInterval, Retries: h.Retries,
	}
}
