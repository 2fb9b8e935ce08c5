package cli

import (
	"cmp"
	"context"
	"maps"
	"os"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/internal/adapter"
)

// interceptorFlags names the interceptors, and the model that they may ask.
type interceptorFlags struct {
	specs                []string
	environment          string
	judgeURL, judgeModel string
	// judging, if not nil, bounds the calls to the judge.
	judging context.Context
}

func (f *interceptorFlags) register(flags *pflag.FlagSet) {
	flags.StringArrayVar(&f.specs, "interceptor", nil,
		"an interceptor `SPEC`: a .py file, a policy .toml, a hooks .json, a URL, command:CMD or process:CMD,\n"+
			"after any options, as in 'timeout=5s on_failure=block workers=4 guard.py'; may be repeated")
	flags.StringVar(&f.judgeURL, "judge-url", "", "base `URL` of the model that handlers may ask, with its key in INTERPOSE_JUDGE_KEY (default: the rollouts' model)")
	flags.StringVar(&f.judgeModel, "judge-model", "", "`NAME` of that model, or of one of --models")
	registerModels(flags)
}

// host returns what the user's programs get from us. The model's key goes only
// to the model's own URL.
func (f *interceptorFlags) host(cmd *cobra.Command, model interception.Model) (adapter.Host, error) {
	named, err := namedModels(cmd)
	if err != nil {
		return adapter.Host{}, err
	}
	judge := adapter.Judge{URL: f.judgeURL, Model: f.judgeModel, Key: strings.TrimSpace(os.Getenv("INTERPOSE_JUDGE_KEY"))}
	if judge.URL == "" && len(model.URLs) > 0 {
		judge = adapter.Judge{URL: model.URLs[0], Model: cmp.Or(judge.Model, model.Name), Key: model.Key}
	}
	judge.Named = maps.Clone(named)
	if f.judgeURL != "" {
		delete(judge.Named, f.judgeModel) // that name is for the server at the URL
	} else if isNamedModel(cmd, model.Name) {
		judge.Model = cmp.Or(f.judgeModel, model.Name)
	}
	judge.FinishReasons = parseFinishReasons(flagValues(cmd.Flag("finish-reason")))
	judge.Until = f.judging
	return adapter.Host{Log: logger(cmd), Secrets: []string{model.Key}, Judge: judge}, nil
}

// load starts the interceptors and the environment. Close them after the last seal.
func (f *interceptorFlags) load(ctx context.Context, cmd *cobra.Command, model interception.Model) (adapter.Loaded, error) {
	host, err := f.host(cmd, model)
	if err != nil {
		return adapter.Loaded{}, err
	}
	loaded, err := adapter.LoadAll(ctx, f.specs, f.environment, host)
	if err != nil {
		return loaded, usageError{err}
	}
	return loaded, nil
}

// warnGuardOnly names the interceptors that wait for a model's traffic, for a server that has none.
func warnGuardOnly(cmd *cobra.Command, interceptors []interception.Interceptor) {
	log := logger(cmd)
	for _, in := range interceptors {
		if in.OnToolCall == nil && (in.OnRequest != nil || in.OnResponse != nil || in.OnToolResult != nil) {
			log.Warn().Msgf("%s will not guard an agent's hook: with no --model-url, only on_tool_call does", in.Name)
		}
	}
}
