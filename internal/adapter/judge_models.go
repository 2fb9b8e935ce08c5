package adapter

import (
	"context"
	"fmt"

	"github.com/interpose/interpose/internal/upstream"
)

// judgeClients holds a client for each of [Judge.Named], and under "" for the judge's own URL.
type judgeClients map[string]*upstream.Client

// connectNamed adds the named models. A judge's calls are in no row, so none captures tokens.
func (all judgeClients) connectNamed(ctx context.Context, h Host) error {
	for alias, m := range h.Judge.Named {
		m.Engine, m.Splice, m.Native = "", false, false
		client, err := upstream.ConnectNamed(ctx, alias, upstream.Config(m), h.Log)
		if err != nil {
			return fmt.Errorf("model %q: %w", alias, err)
		}
		all[alias] = client
	}
	return nil
}

// Close closes them all.
func (all judgeClients) Close() {
	for _, client := range all {
		client.Close()
	}
}
