package rollout

import (
	"context"
	"sync"

	"github.com/interpose/interpose/internal/workspace"
)

// On a remote sandbox the agent works on the other machine's workspace, and the host's is a
// copy. That is brought up to date whenever an interceptor, a scorer or --keep may look at it.

// hostCopy is what is known of the host's copy.
type hostCopy struct {
	sync.Mutex
	// fingerprint is its state when it was last the same as the other machine's.
	fingerprint string
}

// send gives the other machine the host's workspace, if that has changed.
func (s *site) send(ctx context.Context) error {
	if !s.boxes.IsRemote() {
		return nil
	}
	s.onHost.Lock()
	defer s.onHost.Unlock()
	now, err := workspace.Fingerprint(s.workspace, nil)
	if err != nil || now == s.onHost.fingerprint {
		return err
	}
	s.onHost.fingerprint = now
	return s.lease.Push(ctx, s.workspace)
}

// fetch makes the host's workspace what the other machine has.
func (s *site) fetch(ctx context.Context) error {
	if !s.boxes.IsRemote() || s.lease == nil {
		return nil
	}
	s.onHost.Lock()
	defer s.onHost.Unlock()
	now, _ := workspace.Fingerprint(s.workspace, nil) // what cannot be read has changed
	if s.onHost.fingerprint != "" && now != s.onHost.fingerprint {
		s.warnOnce("an interceptor changed the workspace after the agent had started, and a remote sandbox does not get such changes: " +
			"use a sandbox on this machine, or make them in on_start")
	}
	err := s.lease.Pull(ctx, s.workspace)
	s.onHost.fingerprint, _ = workspace.Fingerprint(s.workspace, nil)
	return err
}

// fetchForInterceptors is fetch if there are any.
func (s *site) fetchForInterceptors(ctx context.Context) error {
	if !s.cfg.Server.Intercepts() {
		return nil
	}
	return s.fetch(ctx)
}
