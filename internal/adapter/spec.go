package adapter

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net/url"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/internal/adapter/envelope"
)

type kind string

const (
	pythonFile kind = ".py"
	policyFile kind = ".toml"
	hooksFile  kind = ".json"
	webServer  kind = "http"
	command    kind = "command"
	process    kind = "process"
	socket     kind = "unix"
)

// optionKinds lists the options of a SPEC, each with the kinds that take it; nil means all.
var optionKinds = map[string][]kind{
	"name": nil, "priority": nil, "timeout": nil, "on_failure": nil, "events": nil,
	"agentsam": {webServer, command}, "token_env": {webServer, hooksFile}, "python": {pythonFile},
	"workers": {pythonFile, process},
}

// maxWorkers keeps a slip of the finger from filling the machine with processes.
const maxWorkers = 256

// spec is "[OPTION=VALUE ...] TARGET". The options stand first, as in a shell,
// so that a target can hold anything.
type spec struct {
	kind   kind
	target string // without "command:", "process:" or "unix:"

	name      string
	priority  *int
	timeout   time.Duration
	onFailure interception.FailureMode
	events    []string
	agentsam  []string
	tokenEnv  string
	python    string
	workers   int
}

func parseSpec(text string) (*spec, error) {
	s := &spec{target: strings.TrimSpace(text)}
	var given []string
	for {
		word, rest, _ := strings.Cut(s.target, " ")
		key, value, isOption := strings.Cut(word, "=")
		if !isOption || rest == "" || strings.Trim(key, "abcdefghijklmnopqrstuvwxyz_-") != "" {
			break
		}
		key = strings.ReplaceAll(key, "-", "_")
		if err := s.set(key, value); err != nil {
			return nil, err
		}
		s.target, given = strings.TrimSpace(rest), append(given, key)
	}

	scheme, rest, _ := strings.Cut(s.target, ":")
	switch ext := kind(strings.ToLower(filepath.Ext(s.target))); {
	case strings.EqualFold(scheme, "http") || strings.EqualFold(scheme, "https"):
		s.kind = webServer
	case slices.Contains([]kind{command, process, socket}, kind(scheme)) && strings.TrimSpace(rest) != "":
		s.kind, s.target = kind(scheme), strings.TrimSpace(rest)
	case ext == pythonFile || ext == policyFile || ext == hooksFile:
		s.kind = ext
	default:
		return nil, errors.New("want a .py, .toml or .json file, a URL, command:COMMAND, process:COMMAND or unix:PATH, after any OPTION=VALUE")
	}
	for _, key := range given {
		if kinds := optionKinds[key]; kinds != nil && !slices.Contains(kinds, s.kind) {
			return nil, fmt.Errorf("%s= is only for these kinds: %s", key, strings.Trim(fmt.Sprint(kinds), "[]"))
		}
	}
	return s, nil
}

func (s *spec) set(key, value string) (err error) {
	want := ""
	switch key {
	case "name":
		s.name = value
	case "priority":
		s.priority = new(int)
		if *s.priority, err = strconv.Atoi(value); err != nil {
			want = "a whole number"
		}
	case "timeout":
		if s.timeout, err = time.ParseDuration(value); err != nil || s.timeout <= 0 {
			want = "a duration such as 5s"
		}
	case "on_failure":
		s.onFailure = interception.FailureMode(value)
		if !slices.Contains([]interception.FailureMode{interception.Fail, interception.Block, interception.Ignore}, s.onFailure) {
			want = "fail, block or ignore"
		}
	case "events":
		s.events = strings.Split(value, ",")
		if slices.ContainsFunc(s.events, func(e string) bool { return !slices.Contains(envelope.Events, e) }) {
			want = "some of " + strings.Join(envelope.Events, ",")
		}
	case "agentsam":
		s.agentsam = strings.Split(value, ",")
	case "token_env":
		s.tokenEnv = value
	case "python":
		s.python = value
	case "workers":
		s.workers, err = strconv.Atoi(value)
		if err != nil || s.workers < 1 || s.workers > maxWorkers {
			want = fmt.Sprint("a number from 1 to ", maxWorkers)
		}
	default:
		return fmt.Errorf("unknown option %q; the options are %s", key, strings.Join(slices.Sorted(maps.Keys(optionKinds)), ", "))
	}
	if want != "" || value == "" {
		return fmt.Errorf("%s=%s: want %s", key, value, cmp.Or(want, "a value"))
	}
	return nil
}

func (s *spec) isFile() bool { return strings.HasPrefix(string(s.kind), ".") }

// label is a short name for the target.
func (s *spec) label() string {
	if u, err := url.Parse(s.target); s.kind == webServer && err == nil {
		return cmp.Or(s.name, u.Host+strings.TrimSuffix(u.Path, "/"))
	}
	if s.isFile() || s.kind == socket {
		return cmp.Or(s.name, filepath.Base(s.target))
	}
	return cmp.Or(s.name, fmt.Sprintf("%.40s", s.target))
}

// apply lets the spec's options override what the target said of an interceptor.
func (s *spec) apply(in interception.Interceptor, several bool) interception.Interceptor {
	switch {
	case s.name != "" && several:
		in.Name = s.name + "." + in.Name
	case s.name != "" || in.Name == "":
		in.Name = s.label()
	}
	if s.priority != nil {
		in.Priority = *s.priority
	}
	in.Timeout, in.OnFailure = cmp.Or(s.timeout, in.Timeout), cmp.Or(s.onFailure, in.OnFailure)
	if s.events != nil {
		in = envelope.Only(s.events, in)
	}
	return in
}

// Files returns the files that these SPECs name as their targets.
func Files(specs []string) []string {
	var files []string
	for _, text := range specs {
		if s, err := parseSpec(text); err == nil && (s.isFile() || s.kind == socket) {
			files = append(files, s.target)
		}
	}
	return files
}
