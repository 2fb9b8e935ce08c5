package bashagent

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"time"

	"github.com/interpose/interpose/trace"
)

// Job is one rollout's work. It comes on standard input, which leaves the key
// out of the agent's arguments and environment, where its tools could read it.
type Job struct {
	URL   string `json:"url"`
	Key   string `json:"key"`
	Model string `json:"model"`
	// Hooks says whether to ask /tool.
	Hooks   bool            `json:"hooks"`
	System  string          `json:"system"`
	History []trace.Message `json:"history"`
	Turns   []trace.Content `json:"turns"`
	Limits  Limits          `json:"limits"`
}

// Limits bounds each command.
type Limits struct {
	Timeout time.Duration `json:"timeout"`
	// Output is how many bytes of output are kept, half from each end.
	Output int `json:"output"`
}

// ParseLimits reads the arguments that a user may give the agent.
func ParseLimits(args []string) (Limits, error) {
	var l Limits
	flags := flag.NewFlagSet("bash", flag.ContinueOnError)
	flags.SetOutput(io.Discard)
	flags.DurationVar(&l.Timeout, "command-timeout", 2*time.Minute, "")
	flags.IntVar(&l.Output, "max-output", 16_000, "")
	err := flags.Parse(args)
	switch {
	case err != nil:
	case flags.NArg() > 0:
		err = fmt.Errorf("unknown argument %q", flags.Arg(0))
	case l.Timeout <= 0 || l.Output <= 0:
		err = errors.New("a limit must be above 0")
	default:
		return l, nil
	}
	return l, fmt.Errorf("%w; the bash harness takes --command-timeout=DURATION and --max-output=BYTES", err)
}
