package upstream

import (
	"cmp"
	"context"
	"net"
	"net/url"
	"slices"
	"strings"
	"sync"

	"github.com/interpose/interpose/internal/timelimit"
)

// State is where a weight update stands.
type State struct {
	Version  string
	Paused   bool
	InFlight int
	Waiting  int
}

// gate holds calls while the model is paused.
type gate struct {
	mu sync.Mutex
	State
	resumed chan struct{} // closed when the current pause ends
	updates int           // counts pauses and new versions
}

// gateKey finds, in a context, the gate of the server at a host and port.
type gateKey string

// SharePause returns a context under which all clients that are connected to any of
// these servers are paused, and counted, as one. A judge that asks the rollouts' own
// servers must not call them while they take new weights.
func SharePause(ctx context.Context, urls []string) context.Context {
	shared := new(gate)
	for _, address := range urls {
		ctx = context.WithValue(ctx, keyOf(address), shared)
	}
	return ctx
}

// namedGateKey finds, in a context, the gate of a named model.
type namedGateKey string

// SharePauseOf is [SharePause] for a named model. Its gate is also found by [ConnectNamed],
// since another model on the same servers may be paused apart from it.
func SharePauseOf(ctx context.Context, name string, urls []string) context.Context {
	ctx = SharePause(ctx, urls)
	return context.WithValue(ctx, namedGateKey(name), gateFor(ctx, urls))
}

// gateFor returns the gate that ctx has for any of these servers, or else a new one.
func gateFor(ctx context.Context, urls []string) *gate {
	for _, address := range urls {
		if shared, ok := ctx.Value(keyOf(address)).(*gate); ok {
			return shared
		}
	}
	return new(gate)
}

func keyOf(address string) gateKey {
	u, err := url.Parse(address)
	if err != nil {
		return gateKey(address)
	}
	host := strings.ToLower(u.Hostname())
	if slices.Contains([]string{"127.0.0.1", "::1", "0.0.0.0"}, host) {
		host = "localhost"
	}
	return gateKey(net.JoinHostPort(host, cmp.Or(u.Port(), u.Scheme)))
}

// Update sets the version and the pause together, each unless it is nil, and
// returns the new state. Once it has returned a paused state, InFlight only falls.
func (c *Client) Update(version *string, paused *bool) State {
	g := c.gate
	g.mu.Lock()
	defer g.mu.Unlock()
	if version != nil && *version != g.Version {
		g.Version = *version
		g.updates++
	}
	if paused != nil && *paused != g.Paused {
		if g.Paused = *paused; g.Paused {
			g.resumed = make(chan struct{})
			g.updates++
		} else {
			close(g.resumed)
		}
	}
	return g.State
}

// ticket is one dispatch that passed the gate.
type ticket struct {
	version string
	updates int
}

// enter waits until the model is not paused, which counts toward no time limit of ctx.
// A nil error must be followed by leave.
func (g *gate) enter(ctx context.Context) (ticket, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	for g.Paused && ctx.Err() == nil {
		resumed := g.resumed
		g.Waiting++
		g.mu.Unlock()
		restartClocks := timelimit.Pause(ctx)
		select {
		case <-resumed:
		case <-ctx.Done():
		}
		restartClocks()
		g.mu.Lock()
		g.Waiting--
	}
	if err := ctx.Err(); err != nil {
		return ticket{}, err
	}
	g.InFlight++
	return ticket{g.Version, g.updates}, nil
}

// updatedSince reports whether a weight update has begun since t was given.
func (g *gate) updatedSince(t ticket) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.updates != t.updates
}

func (g *gate) leave() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.InFlight--
}
