package compose

import (
	"errors"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/interpose/interpose/internal/sandbox"
)

var variablesOfTests = Lookup(func(string) (string, bool) { return "", false }).orElse(map[string]string{"SET": "set", "EMPTY": ""})

const shortForms = `
x-shared: &shared
  restart: unless-stopped
services:
  api:
    <<: *shared
    build: ./api
    command: serve --greeting "hello there"
    environment: [A=1, SET, UNSET, "B=${FROM_FILE}"]
    env_file: api.env
    volumes: [data:/data, ./seed.sql:/seed.sql:ro, /cache]
    ports: ["127.0.0.1:80:8000", 53/udp]
    depends_on: [db]
    networks: [back]
    extra_hosts: ["peer:10.0.0.1"]
    mem_limit: 1g
    cpus: 0.5
    healthcheck: {test: curl localhost, interval: 1m30s, retries: "${TRIES:-4}"}
  debugger: {image: tools, profiles: [debug]}
networks:
  back: {internal: true}
`

const longForms = `
services:
  api:
    restart: always
    build: {context: api}
    command: [serve, --greeting, hello there]
    environment: {A: 1, SET: , UNSET: , B: $FROM_FILE}
    env_file: [{path: api.env}, {path: absent.env, required: false}]
    volumes:
      - {type: volume, source: data, target: /data}
      - {type: bind, source: seed.sql, target: /seed.sql, read_only: true}
    expose: [8000]
    depends_on: {db: {condition: service_started}}
    networks: {back: }
    extra_hosts: {peer: 10.0.0.1}
    deploy: {resources: {limits: {memory: 1024M, cpus: "0.5"}}}
    healthcheck: {test: [CMD-SHELL, curl localhost], interval: 90s, retries: 4}
    privileged: false
networks:
  back: {internal: true}
`

func TestShortAndLongFormsMeanTheSame(t *testing.T) {
	dir := t.TempDir()
	os.WriteFile(filepath.Join(dir, ".env"), []byte("FROM_FILE=filed # why\r\nSET=loses\r\n"), 0o644)
	os.WriteFile(filepath.Join(dir, "api.env"), []byte("# a=b\nA=loses\nexport C='$SET'\nD=\"$SET\\n\"\n"), 0o644)
	want := []Service{{
		Name:    "api",
		Machine: sandbox.Machine{Build: dir + "/api", Recipe: &sandbox.Recipe{}, MemoryBytes: 1 << 30, CPUs: 0.5},
		Command: []string{"serve", "--greeting", "hello there"},
		Env:     []string{"A=1", "B=filed", "C=$SET", "D=set\n", "SET=set"},
		Volumes: []Volume{{Name: "data", Target: "/data"}, {Path: dir + "/seed.sql", Target: "/seed.sql", ReadOnly: true}},
		Aliases: []string{}, Hosts: map[string]string{"peer": "10.0.0.1"}, Networks: []string{"back"}, Offline: true, Ports: []string{"8000"},
		Healthcheck: &sandbox.Healthcheck{Test: []string{"CMD-SHELL", "curl localhost"}, Interval: 90 * time.Second, Retries: 4},
		Needs:       map[string]Condition{"db": Started}, Restart: "always",
	}}
	for _, text := range []string{shortForms, longForms, "\ufeff" + strings.ReplaceAll(longForms, "\n", "\r\n")} {
		os.WriteFile(filepath.Join(dir, "compose.yaml"), []byte(text), 0o644)
		got, err := Load(filepath.Join(dir, "compose.yaml"), variablesOfTests)
		if err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("got %+v, %v\nwant %+v", got, err, want)
		}
	}
}

func TestWhatReachesOutsideIsRefusedByName(t *testing.T) {
	for want, service := range map[string]string{
		"privileged":          "privileged: true",
		"cap_add: SYS_PTRACE": "cap_add: [CHOWN, SYS_PTRACE]",
		"network_mode: host":  "network_mode: host",
		"pid":                 "pid: host",
		"devices":             "devices: [/dev/kvm]",
		"GPU":                 "deploy: {resources: {reservations: {devices: [{capabilities: [gpu]}]}}}",
		"host-gateway":        `extra_hosts: ["outside:host-gateway"]`,
		"~/.ssh":              `volumes: ["~/.ssh:/keys"]`,
		"the volume bound":    `volumes: ["bound:/data"]`,
		"ipv4_address":        "networks: {a: {ipv4_address: 10.0.0.2}}",
		"ssh":                 "build: {ssh: [default]}",
		"TOKEN (log in)":      `image: "${TOKEN:?log in}"`,
	} {
		_, err := parse([]byte("services: {a: {"+service+"}}\nvolumes: {bound: {driver_opts: {device: /}}}"), "/task", variablesOfTests)
		if !errors.Is(err, errors.ErrUnsupported) || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
}

func TestInterpolate(t *testing.T) {
	for text, want := range map[string]string{
		"$SET ${SET}s $$SET $ $UNSET.":        "set sets $SET $ .",
		"${EMPTY-a}|${EMPTY:-b}|${UNSET-c}":   "|b|c",
		"${EMPTY+a}|${EMPTY:+b}|${UNSET+c}":   "a||",
		"${UNSET:-${EMPTY:-{$SET}}}${EMPTY?}": "{set}",
		"${SET":                               "error",
		"${1}":                                "error",
	} {
		got, err := interpolate(text, variablesOfTests)
		if err != nil {
			got = "error"
		}
		if got != want {
			t.Errorf("%s: got %q, want %q", text, got, want)
		}
	}
}

func TestNeedsMustHaveAnOrder(t *testing.T) {
	for services, valid := range map[string]bool{
		"a: {depends_on: [b]}, b: {depends_on: [c]}, c: ": true,
		"a: {depends_on: [b]}, b: {depends_on: [a]}":      false,
		"a: {depends_on: [missing]}":                      false,
	} {
		list, err := parse([]byte("services: {"+services+"}"), "/task", variablesOfTests)
		if err != nil || (CheckOrder(list) == nil) != valid {
			t.Errorf("%s: got %v, %v", services, err, CheckOrder(list))
		}
	}
}

func FuzzParse(f *testing.F) {
	f.Add(shortForms)
	f.Add(longForms)
	f.Fuzz(func(t *testing.T, text string) {
		_, _ = envValue(text, variablesOfTests)
		services, _ := parse([]byte(strings.ReplaceAll(text, "env_file", "x-file")), "/task", variablesOfTests)
		for _, s := range services {
			for _, volume := range s.Volumes {
				if !filepath.IsAbs(volume.Target) || (volume.Name == "") == (volume.Path == "") {
					t.Errorf("got the volume %+v", volume)
				}
			}
		}
	})
}
