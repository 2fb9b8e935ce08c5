package rollout

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"syscall"

	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/internal/ending"
	"github.com/interpose/interpose/internal/sandbox"
	"github.com/interpose/interpose/trace"
)

// sandboxScores returns a metric for each limit that the rollout has met, and warns of those that nobody chose.
// If the rollout was harmed but had ended first, at a deadline or a limit, a fault among them takes its reward away.
func (s *site) sandboxScores() (scores []trace.Score) {
	if s.lease == nil {
		return nil
	}
	if s.harm != nil {
		scores = append(scores, ending.FailedScore("sandbox", ending.Bystander(s.harm), s.harm.Error(), false))
	}
	fields := map[string]string{sandbox.Disk: "disk_limit", sandbox.Memory: "memory", sandbox.Pids: "pids"}
	for _, met := range s.lease.Met() {
		scores = append(scores, trace.Score{Name: "limit." + met.Resource, Value: 1})
		if met.Default {
			s.warnOnce(fmt.Sprintf("a rollout of task %q met the default limit on %s, and is scored as it is; if the task needs more, give --%[2]s-limit or its field %q",
				s.task.ID, met.Resource, fields[met.Resource]))
		}
	}
	return scores
}

// unlessHarmed returns how the agent's work ended, given that play came to end. A rollout whose
// machine ran short is not scored, and nor is one whose time ran out while its stream was dead.
func (s *site) unlessHarmed(end trace.Ending, session *interception.Session) trace.Ending {
	if s.lease == nil || end.Status == trace.Interrupted {
		return end
	}
	s.harm = s.lease.TakeStarved()
	if session.Ending() != nil {
		s.harm = cmp.Or(s.harm, s.lease.Lost())
	}
	if s.harm == nil {
		return end
	}
	return ending.SandboxBystander.Because(s.harm.Error()).Ending()
}

// harmToTests is [site.unlessHarmed] for the task's check or tests, which gave err.
func (s *site) harmToTests(err error) error {
	harm := s.lease.TakeStarved()
	if err != nil {
		harm = cmp.Or(harm, s.lease.Lost())
	}
	if isFullDisk(err) && !s.metDiskLimit() {
		harm = cmp.Or(harm, err)
	}
	if harm == nil {
		return err
	}
	return ending.Bystander(harm)
}

// isFullDisk goes by the text, since the error may come from another process or machine.
func isFullDisk(err error) bool {
	return err != nil && strings.Contains(strings.ToLower(err.Error()), syscall.ENOSPC.Error())
}

func (s *site) metDiskLimit() bool {
	return slices.ContainsFunc(s.lease.Met(), func(met sandbox.Met) bool { return met.Resource == sandbox.Disk })
}
