package cli

import (
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/internal/approval"
)

// approvalFlags says where a person answers the questions of interceptors.
type approvalFlags struct {
	where   string
	timeout time.Duration
}

func (f *approvalFlags) register(flags *pflag.FlagSet) {
	flags.StringVar(&f.where, "approvals", "", "`WHERE` a person answers when an interceptor asks about a call: terminal or api (default: such a call is denied)")
	flags.DurationVar(&f.timeout, "approval-timeout", interception.DefaultApprovalTimeout, "deny a call that nobody has answered for after this `DURATION`")
}

func (f *approvalFlags) atTerminal() bool { return f.where == "terminal" }

// configure fills in cfg. It returns the queue for the control API, if that is where answers come.
func (f *approvalFlags) configure(cmd *cobra.Command, cfg *interception.Config) (queue *approval.Queue, _ error) {
	cfg.ApprovalTimeout = f.timeout
	switch {
	case f.timeout <= 0:
		return nil, usagef("--approval-timeout must be above 0")
	case f.atTerminal():
		cfg.Approve = approval.NewTerminal(cmd.InOrStdin(), cmd.ErrOrStderr()).Ask
	case f.where == "api" && cmd.Name() != "serve":
		return nil, usagef("--approvals api needs the API of 'interpose serve --allow-runs'; here, use --approvals terminal")
	case f.where == "api":
		queue = new(approval.Queue)
		cfg.Approve = queue.Ask
	case f.where != "":
		return nil, usagef("--approvals must be terminal or api, not %q", f.where)
	}
	return queue, nil
}
