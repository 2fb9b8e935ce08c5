package sandbox

import (
	"context"
	"io"
	"log"
	"net"
	"net/http"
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

// port is a listener for the connections that an init has taken on one of its own.
type port struct {
	arrivals chan net.Conn
	closed   context.Context
	close    context.CancelFunc
}

func newPort() *port {
	closed, cancel := context.WithCancel(context.Background())
	return &port{make(chan net.Conn), closed, cancel}
}

func (p *port) Addr() net.Addr { return &net.UnixAddr{Net: "unix", Name: "sandbox"} }

func (p *port) Close() error {
	p.close()
	return nil
}

func (p *port) Accept() (net.Conn, error) {
	select {
	case conn := <-p.arrivals:
		return conn, nil
	case <-p.closed.Done():
		return nil, net.ErrClosed
	}
}

// dispatch gives each stream that an init opens to the port that its first byte names, until the init is gone.
func dispatch(streams net.Listener, ports map[byte]*port) {
	streams = netutil.LimitListener(streams, len(ports)*maxConnections)
	for {
		conn, err := streams.Accept()
		if err != nil {
			return
		}
		go func() {
			var first [1]byte
			_, err := io.ReadFull(conn, first[:])
			p := ports[first[0]]
			if err != nil || p == nil {
				conn.Close()
				return
			}
			select {
			case p.arrivals <- conn:
			case <-p.closed.Done():
				conn.Close()
			}
		}()
	}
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
