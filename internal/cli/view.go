package cli

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"os"
	"regexp"
	"time"

	"github.com/spf13/cobra"

	"github.com/interpose/interpose/internal/viewer"
)

const (
	viewPort     = 7420
	viewTokenVar = "INTERPOSE_VIEW_TOKEN"
)

func viewCommands() []*cobra.Command {
	var port uint16
	cmd := &cobra.Command{
		Use:   "view [ID]",
		Short: "Read rollouts in a browser",
		Long: `View serves a web page for the trace store, on loopback, and prints its link.
With an ID, or the start of one, the link leads to that rollout. The page follows
a run as it is recorded, and changes nothing in the store.

The link holds a random token. Set ` + viewTokenVar + ` to keep links valid
from one start to the next.`,
		Args: cobra.MaximumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error { return view(cmd, port, args) },
	}
	cmd.Flags().Uint16Var(&port, "port", viewPort, "the viewer's `PORT`; 0 picks one, as happens when the default is taken")
	return []*cobra.Command{cmd}
}

func view(cmd *cobra.Command, port uint16, ids []string) error {
	cfg := viewer.Config{Token: cmp.Or(os.Getenv(viewTokenVar), rand.Text())}
	if !regexp.MustCompile(`^[\w.~-]{16,}$`).MatchString(cfg.Token) {
		return usagef("%s must be at least 16 letters, digits or any of - _ . ~", viewTokenVar)
	}
	store, err := readStore(cmd)
	if err != nil {
		return err
	}
	defer store.Close()
	cfg.Store = store
	place := ""
	if len(ids) > 0 {
		if ids, err = resolveIDs(store, ids); err != nil {
			return usageError{err}
		}
		place = "#/rollout?id=" + url.QueryEscape(ids[0])
	}

	listener, err := net.Listen("tcp", fmt.Sprintf("127.0.0.1:%d", port))
	if err != nil && !cmd.Flags().Changed("port") {
		listener, err = net.Listen("tcp", "127.0.0.1:0")
	}
	if err != nil {
		return fmt.Errorf("%w; choose another --port", err)
	}
	page := viewer.New(cfg)
	defer page.Close()
	server := &http.Server{Handler: page, ReadHeaderTimeout: 10 * time.Second}
	defer context.AfterFunc(cmd.Context(), func() { server.Close() })()
	fmt.Fprintf(cmd.OutOrStdout(), "http://%s/?token=%s%s\n", listener.Addr(), cfg.Token, place)
	if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}
