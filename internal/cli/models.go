package cli

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"regexp"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/internal/run"
	"github.com/interpose/interpose/internal/upstream"
)

var modelName = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._-]*$`)

// modelTables is the flag --models, which the settings file gives as tables [models.NAME].
type modelTables struct {
	pairs
	// loaded is kept, so that a scripted model is served once.
	loaded map[string]interception.Model
}

func registerModels(flags *pflag.FlagSet) {
	flags.Var(new(modelTables), "models", `a further model, such as 'critic={"url": "http://host:8001"}', or a table [models.NAME] of interpose.toml; may be repeated`)
}

// Set makes the path of a script absolute, so that a stored run finds it from any folder.
func (t *modelTables) Set(arg string) error {
	err := t.pairs.Set(arg)
	for _, value := range t.pairs {
		table, _ := value.(map[string]any)
		for key, item := range table {
			if path, isText := item.(string); isText && modelFlagOf(key) == "model-script" {
				table[key] = run.Absolute(path)
			}
		}
	}
	return err
}

// modelFlagOf returns the flag that a key of a model's table stands for. The key may leave out "model-".
func modelFlagOf(key string) string {
	name := flagName(key)
	switch name {
	case "name":
		return "model"
	case "url", "script", "api", "stream", "retries", "timeout":
		return "model-" + name
	}
	return name
}

// modelTablesOf returns those of --models. A command without that flag has none.
func modelTablesOf(cmd *cobra.Command) *modelTables {
	if flag := cmd.Flag("models"); flag != nil {
		return flag.Value.(*modelTables)
	}
	return new(modelTables)
}

// isNamedModel reports whether --models has this name.
func isNamedModel(cmd *cobra.Command, name string) bool {
	_, found := modelTablesOf(cmd).pairs[name]
	return found
}

// namedModels returns the models of --models.
func namedModels(cmd *cobra.Command) (map[string]interception.Model, error) {
	tables := modelTablesOf(cmd)
	if tables.loaded != nil {
		return tables.loaded, nil
	}
	models := map[string]interception.Model{}
	for _, name := range slices.Sorted(maps.Keys(tables.pairs)) {
		model, err := readModel(cmd, name, tables.pairs[name])
		if err != nil {
			return nil, usagef("models.%s: %w", name, err)
		}
		models[name] = model
	}
	tables.loaded = models
	return models, nil
}

// readModel reads a table as the flags of the one model are read.
func readModel(cmd *cobra.Command, name string, value any) (model interception.Model, _ error) {
	table, isTable := value.(map[string]any)
	if !isTable {
		return model, errors.New(`want a table, such as {"url": "http://host:8001"}`)
	}
	if !modelName.MatchString(name) {
		return model, errors.New(`a model's name has letters, digits, dots, dashes and underscores; put the one that its server knows in "name"`)
	}
	var f modelFlags
	var flags pflag.FlagSet
	f.register(&flags)
	trainable := flags.Bool("trainable", true, "")
	for _, key := range slices.Sorted(maps.Keys(table)) {
		flag := flags.Lookup(modelFlagOf(key))
		if flag == nil {
			return model, fmt.Errorf("unknown key %q; there are url, name, trainable, engine, splice, script, api, stream, retries, timeout, "+
				"finish-reason and overflow-text. The API key comes from %s", key, upstream.KeyVariable(name))
		}
		if err := setFlag(flag, table[key]); err != nil {
			return model, fmt.Errorf("%s: %w", key, err)
		}
	}
	if len(f.given.URLs) == 0 && f.script == "" {
		return model, errors.New("give its url, or a script")
	}
	if cmd.Name() == "replay" { // it needs no server to be up
		f.given.Engine, f.given.Splice = "", false
	}
	if f.given.Name == "" {
		f.given.Name = name
	}
	f.given.Frozen = !*trainable
	model, err := f.model(cmd)
	model.Key = strings.TrimSpace(os.Getenv(upstream.KeyVariable(name)))
	return model, err
}

// warnOfLostRows names each trainable model that captures no tokens, where another does.
func warnOfLostRows(cmd *cobra.Command, cfg interception.Config) {
	captures := func(m interception.Model) bool { return !m.Frozen && m.Engine != "" && m.Engine != "none" }
	if !captures(cfg.Model) && !slices.ContainsFunc(slices.Collect(maps.Values(cfg.Models)), captures) {
		return
	}
	log := logger(cmd)
	for _, name := range slices.Sorted(maps.Keys(cfg.Models)) {
		if m := cfg.Models[name]; !m.Frozen && !captures(m) {
			log.Warn().Msgf(`the turns of model %s will be in no training row: give its table engine = "auto", or trainable = false`, name)
		}
	}
}

// onlyIfNamed clears a choice of model that is no named one. Such a name is for the default model's server.
func onlyIfNamed(cmd *cobra.Command, choice *string) *string {
	if choice != nil && !isNamedModel(cmd, *choice) {
		return new("")
	}
	return choice
}
