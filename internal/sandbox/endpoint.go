package sandbox

import (
	"context"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/net/netutil"
)

// maxConnections keeps one box from using up the host's descriptors.
const maxConnections = 300

// endpoint is an HTTP server that one box can reach.
type endpoint struct {
	listener net.Listener
	server   http.Server
	cancel   context.CancelFunc
}

func newEndpoint(listener net.Listener) *endpoint {
	ctx, cancel := context.WithCancel(context.Background())
	return &endpoint{
		listener: netutil.LimitListener(listener, maxConnections),
		cancel:   cancel,
		server: http.Server{
			BaseContext: func(net.Listener) context.Context { return ctx },
			ErrorLog:    log.New(io.Discard, "", 0),
		},
	}
}

func (e *endpoint) serve(h http.Handler) {
	e.server.Handler = h
	go e.server.Serve(e.listener) //nolint:errcheck // it returns only when closed
}

func (e *endpoint) close() {
	e.cancel()
	e.server.Close()
	e.listener.Close()
}

// listenUnix makes a socket in dir. It names dir by descriptor, because a
// socket's path may have only 107 bytes.
func listenUnix(dir, name string) (net.Listener, error) {
	folder, err := os.Open(dir)
	if err != nil {
		return nil, err
	}
	defer folder.Close()
	_ = os.Remove(filepath.Join(dir, name)) // an earlier box's, if any
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: fmt.Sprintf("/proc/self/fd/%d/%s", folder.Fd(), name)})
	if err != nil {
		return nil, err
	}
	listener.SetUnlinkOnClose(false)
	return listener, nil
}

// splice copies both ways until both have ended, then closes both. What is read
// of a comes from fromA, which may hold buffered bytes.
func splice(a net.Conn, fromA io.Reader, b net.Conn) {
	pipe := func(to net.Conn, from io.Reader) {
		_, err := io.Copy(to, from)
		if half, ok := to.(interface{ CloseWrite() error }); !ok || err != nil || half.CloseWrite() != nil {
			to.Close()
		}
	}
	done := make(chan struct{})
	go func() {
		pipe(b, fromA)
		close(done)
	}()
	pipe(a, b)
	<-done
	a.Close()
	b.Close()
}

// await returns once a TCP address takes connections, or ctx is done.
func await(ctx context.Context, address string) error {
	// The C library's resolver would load the box's own libraries into its init.
	dialer := net.Dialer{Timeout: time.Second, Resolver: &net.Resolver{PreferGo: true}}
	for {
		conn, err := dialer.DialContext(ctx, "tcp", address)
		if err == nil {
			return conn.Close()
		}
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-time.After(50 * time.Millisecond):
		}
	}
}
