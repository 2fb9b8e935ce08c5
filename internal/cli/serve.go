package cli

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/pprof"
	"net/url"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/rs/zerolog"
	"github.com/spf13/cobra"

	"github.com/interpose/interpose/internal/agent"
	"github.com/interpose/interpose/internal/control"
	"github.com/interpose/interpose/internal/sandbox"
	"github.com/interpose/interpose/rollout"
)

type serveFlags struct {
	hostFlags

	listen, publicURL, pprof    string
	sessionHeader               string
	tlsCert, tlsKey             string
	idle, drainLimit, drainIdle time.Duration
	allowRuns, exitWithStdin    bool
}

func serveCommands() []*cobra.Command {
	var f serveFlags
	cmd := &cobra.Command{
		Use:   "serve",
		Short: "Host rollouts for a trainer that starts its own agents",
		Long: `Host rollouts for a trainer that starts its own agents.

POST /api/rollouts opens a rollout and returns the URL and key for its agent;
/openapi.json describes the rest. The admin key is $INTERPOSE_ADMIN_KEY, or else
a random one. When it is ready, serve prints one line of JSON with its "url",
and "admin_key" if it made the key.

With --session-header, all agents share the server's own URL and the key
$INTERPOSE_SESSION_KEY, and each new value of that header opens a rollout. If the
variable is not set, the line has a random "session_key".

--harness FILE.toml describes those agents, and needs no --allow-runs.

Without --model-url it only guards tools: agents ask /tool and use their own model.`,
		Example: `  interpose serve --model-url http://localhost:8000 --interceptor policy.py
  interpose serve --model-url http://localhost:8000 --engine vllm --allow-runs`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return f.serve(cmd) },
	}
	flags := cmd.Flags()
	flags.SortFlags = false
	flags.StringVar(&f.listen, "listen", "127.0.0.1:8787", "`HOST:PORT` to serve on; port 0 picks one")
	flags.StringVar(&f.publicURL, "public-url", "", "the `URL` at which agents reach this server (default: the one that the trainer used)")
	flags.StringVar(&f.sessionHeader, "session-header", "", "also serve the model routes at the root, where each new value of this `HEADER` opens a rollout")
	flags.StringVar(&f.tlsCert, "tls-cert", "", "serve HTTPS with the certificate chain in this PEM `FILE`")
	flags.StringVar(&f.tlsKey, "tls-key", "", "the PEM `FILE` with the key of --tls-cert")
	flags.DurationVar(&f.idle, "idle-timeout", time.Hour, "seal a rollout as timeout after this `DURATION` without a request; 0 means never")
	flags.DurationVar(&f.drainLimit, "drain-timeout", 25*time.Second, "after SIGTERM or Ctrl-C, let open rollouts go on for at most this `DURATION`")
	flags.DurationVar(&f.drainIdle, "drain-idle", 2*time.Second, "while draining, do not wait for a rollout that has made no request for this `DURATION`")
	flags.StringVar(&f.pprof, "pprof", "", "serve Go's profiles, with no key, on this `HOST:PORT`")
	flags.BoolVar(&f.exitWithStdin, "exit-with-stdin", false, "stop when standard input closes, so as not to outlive the parent")
	f.server.register(flags)
	flags.BoolVar(&f.allowRuns, "allow-runs", false, "let the admin key run harnesses, and so any command, on this machine; the flags below are for those runs")
	f.runner.register(flags)
	cmd.MarkFlagsRequiredTogether("tls-cert", "tls-key")
	return []*cobra.Command{cmd}
}

func (f *serveFlags) serve(cmd *cobra.Command) (err error) {
	logs := logger(cmd)
	if err := notNegative(cmd, "idle-timeout", "drain-timeout", "drain-idle"); err != nil {
		return err
	}
	if u, err := url.Parse(f.publicURL); f.publicURL != "" && (err != nil || u.Host == "" || u.Scheme != "http" && u.Scheme != "https") {
		return usagef("--public-url must start with http:// or https:// and name a host")
	}
	if f.exitWithStdin && f.server.approvals.atTerminal() {
		return usagef("--approvals terminal needs standard input, which --exit-with-stdin takes; use --approvals api")
	}
	profile, err := f.profile()
	if err != nil {
		return err
	}
	// Whoever reads the logs may go away first, and open rollouts must still be sealed.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
	listener, address, err := f.openListener(logs)
	if err != nil {
		return err
	}
	defer listener.Close()
	ready := struct {
		URL        string `json:"url"`
		AdminKey   string `json:"admin_key,omitempty"`
		SessionKey string `json:"session_key,omitempty"`
		Pprof      string `json:"pprof,omitempty"`
	}{URL: address}
	adminKey := strings.TrimSpace(os.Getenv("INTERPOSE_ADMIN_KEY"))
	if adminKey == "" {
		ready.AdminKey = rand.Text()
	}
	sessions := control.Sessions{Header: f.sessionHeader, Key: strings.TrimSpace(os.Getenv("INTERPOSE_SESSION_KEY")), ModelName: flagText(cmd, "model")}
	if sessions.Header != "" && sessions.Key == "" {
		sessions.Key = rand.Text()
		ready.SessionKey = sessions.Key
	}
	if err := sessions.Check(adminKey); err != nil {
		return usageError{err}
	}
	if f.pprof != "" {
		profiles, err := net.Listen("tcp", f.pprof)
		if err != nil {
			return usagef("--pprof: %w", err)
		}
		defer profiles.Close()
		ready.Pprof = "http://" + profiles.Addr().String() + "/debug/pprof/"
		go newHTTPServer(profileRoutes(), logs).Serve(profiles) //nolint:errcheck // it ends when the listener is closed
	}

	proxy, err := f.server.open(cmd)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, proxy.close()) }()
	if proxy.server.TracksFiles() && !f.allowRuns {
		return usagef("files can be tracked (--track-files, --watch, or a rule with changed, touched or undo) only for agents that interpose runs: add --allow-runs")
	}
	proxy.metrics.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	cfg := control.Config{
		Store: proxy.store, Server: proxy.server, Defaults: proxy.defaults, Metrics: proxy.metrics, Logger: logs,
		AdminKey: cmp.Or(adminKey, ready.AdminKey), PublicURL: strings.TrimRight(f.publicURL, "/"),
		MaxBody: f.server.config.MaxBody, IdleTimeout: f.idle, Approvals: proxy.approvals, Profile: profile, Sessions: sessions,
	}
	if f.allowRuns {
		var stop func()
		if cfg.Runs, stop, err = f.host(cmd, proxy, control.MaxRunSize); err != nil {
			return err
		}
		defer stop()
	} else if len(f.runner.scoring.specs) > 0 {
		logs.Warn().Msg("--scorer has no effect without --allow-runs: score the rollouts of your own agents through the API, or with interpose score")
	}
	if cfg.Groups, err = f.groupRunner(cmd, cfg); err != nil {
		return err
	}
	api, err := control.New(cfg)
	if err != nil {
		return err
	}

	ctx, stop := context.WithCancelCause(cmd.Context())
	defer stop(nil)
	server := newHTTPServer(api, logs)
	go func() { stop(serveError{server.Serve(listener)}) }()
	if f.exitWithStdin {
		go func() {
			_, _ = io.Copy(io.Discard, cmd.InOrStdin()) // an error means closed, too
			stop(nil)
		}()
	}
	if err := json.NewEncoder(cmd.OutOrStdout()).Encode(ready); err != nil {
		stop(serveError{err})
	}
	logs.Info().Str("url", address).Str("db", proxy.store.Path()).Msg("serving")

	<-ctx.Done()
	logs.Info().Int("open", len(proxy.server.Sessions())).Msg("stopping; a second signal stops at once")
	drain, cancel := context.WithTimeout(context.Background(), f.drainLimit)
	defer cancel()
	api.Drain(drain, f.drainIdle)
	if proxy.server.ModelState().Paused {
		proxy.stopJudging() // or an on_end that asks the judge would wait for ever
	}
	api.Close()
	// Sealing ends every held request, so that all that is left is to send the replies.
	err = proxy.server.Close(context.Background())
	flush, cancel := context.WithTimeout(context.Background(), 2*time.Second)
	defer cancel()
	if server.Shutdown(flush) != nil {
		_ = server.Close() // what remains is a client that does not read
	}
	if failed, ok := errors.AsType[serveError](context.Cause(ctx)); ok {
		return errors.Join(fmt.Errorf("serve: %w", failed), err)
	}
	return err
}

// groupRunner returns the Runner that has the server's group rewards, or nil.
func (f *serveFlags) groupRunner(cmd *cobra.Command, cfg control.Config) (*rollout.Runner, error) {
	if cfg.Runs != nil {
		return cfg.Runs.Runner, nil
	}
	env := cfg.Server.Environment()
	if env == nil || len(env.GroupScorers) == 0 {
		return nil, nil
	}
	scoring := f.runner.scoring
	scoring.sandbox = rollout.Sandbox{Kind: sandbox.None} // nothing will run in it
	return scoring.newRunner(cmd, rollout.Config{Store: cfg.Store, GroupScorers: env.GroupScorers, FaultReward: scorerFaultReward(cmd)})
}

// profile checks --harness, and returns it if it is a file. That also describes the agents that a trainer starts.
func (f *serveFlags) profile() (string, error) {
	if _, err := agent.Require(f.runner.name); err != nil {
		return "", usageError{err}
	}
	if !agent.IsFile(f.runner.name) {
		return "", nil
	}
	return f.runner.name, nil
}

// serveError tells a failure of the server from a request to stop it.
type serveError struct{ error }

// openListener returns the listener and a URL that reaches it from this machine.
func (f *serveFlags) openListener(logs zerolog.Logger) (net.Listener, string, error) {
	var secure *tls.Config
	if f.tlsCert != "" {
		cert, err := tls.LoadX509KeyPair(f.tlsCert, f.tlsKey)
		if err != nil {
			return nil, "", usagef("--tls-cert and --tls-key: %w", err)
		}
		secure = &tls.Config{Certificates: []tls.Certificate{cert}, MinVersion: tls.VersionTLS12}
	}
	listener, err := net.Listen("tcp", f.listen)
	if err != nil {
		return nil, "", usagef("%w; give --listen a free HOST:PORT, or port 0 for any", err)
	}
	addr := *listener.Addr().(*net.TCPAddr)
	if secure == nil && !addr.IP.IsLoopback() {
		logs.Warn().Msgf("listening on %s without TLS: keys and traces cross the network in clear; see --tls-cert", &addr)
	}
	if addr.IP.IsUnspecified() {
		addr.IP = net.IPv4(127, 0, 0, 1)
	}
	if secure != nil {
		return tls.NewListener(listener, secure), "https://" + addr.String(), nil
	}
	return listener, "http://" + addr.String(), nil
}

// newHTTPServer limits the time to send a request, and none of the time to
// answer it: a reply is held for as long as the model is slow or paused.
func newHTTPServer(handler http.Handler, logs zerolog.Logger) *http.Server {
	return &http.Server{
		Handler:           handler,
		ReadHeaderTimeout: 30 * time.Second,
		ReadTimeout:       5 * time.Minute,
		// Longer than clients keep a connection, so that it is they who close it.
		IdleTimeout: 5 * time.Minute,
		ErrorLog:    log.New(logs, "", 0),
	}
}

func profileRoutes() http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("/debug/pprof/", pprof.Index)
	mux.HandleFunc("/debug/pprof/profile", pprof.Profile)
	mux.HandleFunc("/debug/pprof/symbol", pprof.Symbol)
	mux.HandleFunc("/debug/pprof/trace", pprof.Trace)
	return mux
}
