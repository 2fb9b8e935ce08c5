package sandbox

import (
	"io"
	"sync/atomic"
	"time"

	"github.com/hashicorp/yamux"
)

// pulse is a stream between machines, which can stall without ever ending.
type pulse struct {
	io.ReadWriteCloser
	heard, stalled atomic.Bool
}

func (p *pulse) Read(b []byte) (int, error) {
	n, err := p.ReadWriteCloser.Read(b)
	p.heard.Store(true)
	return n, err
}

// watch closes the stream's session when the other end has said nothing for timeout, though it was asked. Any byte
// is a sign of life, so a slow transfer is no stall. It counts ticks, so neither is a pause of this process.
func (p *pulse) watch(session *yamux.Session, timeout time.Duration) {
	const beats = 6
	ticker := time.NewTicker(max(timeout/beats, time.Millisecond))
	defer ticker.Stop()
	for silent := 0; silent < beats; {
		select {
		case <-session.CloseChan():
			return
		case <-ticker.C:
		}
		silent++
		if p.heard.Swap(false) {
			silent = 0
		}
		go session.Ping() //nolint:errcheck // its answer is heard like any other byte
	}
	p.stalled.Store(true)
	session.Close()
}
