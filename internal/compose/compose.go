// Package compose reads the part of a Compose file that describes services for one
// rollout. What would reach outside them, such as a privilege or a folder of the host,
// is refused by name with an [errors.ErrUnsupported].
//
// Compose's own Go library is not used: it takes over 10 ms to initialise, and this
// program is started again for every command of an agent.
package compose

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/interpose/interpose/internal/sandbox"
	"github.com/interpose/interpose/internal/textfile"
)

// Service is one container.
type Service struct {
	Name string
	sandbox.Machine
	// Entrypoint and Command are nil where the image's hold.
	Entrypoint, Command []string
	User, Workdir       string
	Env                 []string
	Volumes             []Volume
	// Folders must exist.
	Folders []string

	Hostname string
	// Aliases are further names by which the other services know it, and Hosts are further names that it knows.
	Aliases []string
	Hosts   map[string]string
	// Networks names those that it is on. Offline is set if none of them leads out.
	Networks []string
	Offline  bool
	// Ports are the TCP ports that it says it listens on.
	Ports []string

	// Healthcheck is nil where the image's holds.
	Healthcheck *sandbox.Healthcheck
	// Needs says what each of these services must have come to before this one starts.
	Needs map[string]Condition
	// Restart is "no", "on-failure" or "always".
	Restart string
}

// Condition is what one service waits for in another.
type Condition string

// The conditions.
const (
	Started   Condition = "service_started"
	Healthy   Condition = "service_healthy"
	Completed Condition = "service_completed_successfully"
)

// Volume is a named volume, or a file or folder of the host.
type Volume struct {
	// Either Name or Path is set. Path is absolute.
	Name, Path string
	Target     string
	ReadOnly   bool
}

// DefaultNetwork is the network of a service that names none.
const DefaultNetwork = "default"

// Lookup returns a variable's value, and whether it is set.
type Lookup func(name string) (string, bool)

// Load returns a file's services, in order of name. A variable that lookup lacks is
// looked for in the file .env beside it.
func Load(path string, lookup Lookup) ([]Service, error) {
	text, err := textfile.Read(path)
	if err != nil {
		return nil, err
	}
	dir := filepath.Dir(path)
	defaults, err := readEnvFile(filepath.Join(dir, ".env"), lookup)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	return parse(text, dir, lookup.orElse(defaults))
}

// orElse returns a Lookup that falls back on values.
func (l Lookup) orElse(values map[string]string) Lookup {
	return func(name string) (string, bool) {
		if value, ok := l(name); ok {
			return value, true
		}
		value, ok := values[name]
		return value, ok
	}
}

// project is a file that is being read.
type project struct {
	Services map[string]*service
	Networks map[string]*resource
	Volumes  map[string]*resource
	Rest     map[string]any `yaml:",inline"`

	dir    string
	lookup Lookup
}

// resource is the definition of a network or a volume.
type resource struct {
	Internal, External bool
	Options            map[string]any `yaml:"driver_opts"`
}

func parse(text []byte, dir string, lookup Lookup) ([]Service, error) {
	var document yaml.Node
	if err := yaml.Unmarshal(text, &document); err != nil {
		return nil, err
	}
	if err := interpolateAll(&document, lookup); err != nil {
		return nil, err
	}
	p := project{dir: dir, lookup: lookup}
	if err := document.Decode(&p); err != nil {
		return nil, err
	}
	if err := refuseRest(p.Rest, "version", "name"); err != nil {
		return nil, err
	}
	var services []Service
	for _, name := range slices.Sorted(maps.Keys(p.Services)) {
		written := cmp.Or(p.Services[name], &service{})
		if len(written.Profiles) > 0 { // it starts only when asked for
			continue
		}
		s, err := p.service(name, written)
		if err != nil {
			return nil, fmt.Errorf("service %s: %w", name, err)
		}
		services = append(services, s)
	}
	return services, nil
}

// refuseRest returns an error for the first key that asks for anything, unless it is a harmless one.
func refuseRest(rest map[string]any, harmless ...string) error {
	for _, key := range slices.Sorted(maps.Keys(rest)) {
		empty := slices.Contains([]string{"<nil>", "false", "", "[]", "map[]"}, fmt.Sprint(rest[key]))
		if !empty && !strings.HasPrefix(key, "x-") && !slices.Contains(harmless, key) {
			return unsupported(key)
		}
	}
	return nil
}

// unsupported names what cannot be had.
type unsupported string

func (u unsupported) Error() string { return string(u) + " is not supported" }
func (unsupported) Unwrap() error   { return errors.ErrUnsupported }

// CheckOrder returns an error if a service needs one that is missing, or that needs it in turn.
func CheckOrder(services []Service) error {
	started := map[string]bool{}
	for range services {
		for _, s := range services {
			started[s.Name] = !slices.ContainsFunc(slices.Collect(maps.Keys(s.Needs)), func(need string) bool { return !started[need] })
		}
	}
	for _, s := range services {
		if !started[s.Name] {
			return fmt.Errorf("service %s: depends_on leads to a service that is missing, or round in a circle", s.Name)
		}
	}
	return nil
}
