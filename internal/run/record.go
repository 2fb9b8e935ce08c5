package run

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/internal/agent"
	"github.com/interpose/interpose/internal/tasks"
	"github.com/interpose/interpose/internal/workspace"
	"github.com/interpose/interpose/storage"
)

// Record is what is stored of a run: its Spec, and how to start a host like the one that ran it.
type Record struct {
	// Command is the one that hosted the run, such as "run" or "serve". It is
	// empty for a run that a Go program made, of which nothing is known.
	Command string `json:"command"`
	Version string `json:"version"`
	// Tasks is the path of the task file.
	Tasks string `json:"tasks,omitempty"`
	// Flags holds those that the command was given, with absolute paths.
	// Withheld names the ones that were left out because they may hold a secret.
	Flags    map[string][]string `json:"flags"`
	Withheld []string            `json:"withheld,omitempty"`
	// Hidden lists the files that the run kept from its agents.
	Hidden []string `json:"hidden,omitempty"`
	// WorkspaceDigest identifies what was in the --workspace folder, less the hidden files.
	WorkspaceDigest string `json:"workspace_digest,omitempty"`
	// Spec has the settings that held, wherever they came from.
	Spec Spec `json:"spec"`
}

// ReadRecord returns the record of the run with this name.
func ReadRecord(store *storage.Store, name string) (Record, error) {
	stored, err := store.Run(name)
	if err != nil {
		return Record{}, err
	}
	var record Record
	if decode(stored.Settings, &record) != nil || record.Command == "" {
		return Record{}, nil //nolint:nilerr // a Go program may store any settings, or none
	}
	if record.Spec.N == 0 {
		record.Spec = record.specFromFlags()
	}
	return record, nil
}

// specFromFlags is for a record of format 1, which has no Spec. Its flags were
// checked when they were given, so one that does not parse is absent.
func (r Record) specFromFlags() Spec {
	text := func(flag string) string { return strings.Join(r.Flags[flag], "") }
	number := func(flag string) *int {
		n, err := strconv.Atoi(text(flag))
		if err != nil {
			return nil
		}
		return &n
	}
	spec := Spec{
		TaskOptions: TaskOptions{PromptField: text("prompt-field"), System: text("system"), Check: text("check")},
		TaskFile:    r.Tasks, N: valueOf(number("rollouts")), StopAfter: number("stop-after"),
		Harness: text("harness"), Enforce: interception.Enforce(text("enforce")),
	}
	spec.MaxTurns, spec.MaxTokensTotal = number("max-turns"), number("max-tokens-total")
	_ = decode([]byte(text("sampling")), &spec.Sampling)
	if timeout, err := time.ParseDuration(text("timeout")); err == nil {
		spec.Timeout = &timeout
	}
	return spec
}

// record stores the run, unless an earlier Spec of this name has done so.
// otherHarness is set if the Spec does not use the host's own.
func (h *Host) record(spec Spec, otherHarness bool) error {
	_, err := h.Store.Run(spec.Name)
	if !errors.Is(err, storage.ErrNotFound) {
		return err
	}

	spec.Harness = agent.FullName(spec.Harness)
	record := h.Record
	record.Flags = maps.Collect(maps.All(record.Flags))
	if otherHarness {
		ofHarness := func(flag string) bool { return slices.Contains(h.HarnessFlags, flag) }
		maps.DeleteFunc(record.Flags, func(flag string, _ []string) bool { return ofHarness(flag) })
		record.Withheld = slices.DeleteFunc(slices.Clone(record.Withheld), ofHarness)
		record.Flags["harness"] = []string{spec.Harness}
	}
	if spec.Enforce != "" {
		record.Flags["enforce"] = []string{string(spec.Enforce)}
	}
	spec.Settings = spec.settle(h.Defaults)
	spec.TaskFile = Absolute(spec.TaskFile)
	if tasks.IsGlob(spec.TaskFile) {
		spec.TaskFile, _ = filepath.Abs(spec.TaskFile) // fails only without a working folder
	}
	record.Spec, record.Tasks = spec, spec.TaskFile

	for _, file := range workspace.Locate(slices.Concat(h.Hidden, spec.Hidden)) {
		if !slices.Contains(record.Hidden, file.Path) {
			record.Hidden = append(record.Hidden, file.Path)
		}
	}
	record.WorkspaceDigest, err = h.workspaceDigest(spec.Hidden)
	if err != nil {
		return err
	}
	settings, err := json.Marshal(record)
	if err != nil {
		return err
	}
	return h.Store.PutRun(storage.Run{ID: spec.Name, Settings: settings})
}

// workspaceDigest reads the folder once for each set of hidden files, since a trainer starts a run at every step.
func (h *Host) workspaceDigest(hidden []string) (string, error) {
	key := strings.Join(hidden, "\x00")
	if digest, ok := h.digests.Load(key); ok {
		return digest.(string), nil
	}
	digest, err := WorkspaceDigest(h.Store, h.Workspace, slices.Concat(h.Hidden, hidden))
	if err == nil {
		h.digests.Store(key, digest)
	}
	return digest, err
}

// WorkspaceDigest identifies what a rollout's copy of dir would hold. It is empty if dir is.
func WorkspaceDigest(store *storage.Store, dir string, hidden []string) (string, error) {
	if dir == "" {
		return "", nil
	}
	digest, err := workspace.Digest(dir, slices.Concat(hidden, workspace.StoreFiles(store.Path()), workspace.Scratches()))
	if err != nil {
		return "", &Refusal{Err: fmt.Errorf("--workspace: %w", err)}
	}
	return digest, nil
}
