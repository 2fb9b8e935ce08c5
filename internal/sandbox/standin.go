package sandbox

import "context"

type standInKey struct{}

// WithStandIn returns a context under which [Lease.Open] gives the boxes of open.
// It is for tests/simulation, whose fake clock stands still while a real process runs.
func WithStandIn(ctx context.Context, open func(Spec) (Box, error)) context.Context {
	return context.WithValue(ctx, standInKey{}, open)
}

func standIn(ctx context.Context) func(Spec) (Box, error) {
	open, _ := ctx.Value(standInKey{}).(func(Spec) (Box, error))
	return open
}
