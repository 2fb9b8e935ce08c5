package run

import (
	"cmp"

	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/internal/files"
	"github.com/interpose/interpose/internal/replay"
	"github.com/interpose/interpose/rollout"
	"github.com/interpose/interpose/trace"
)

// unfinished gathers the rollouts of a resumed run that were cut short, and that none has continued.
type unfinished struct {
	rollouts  []trace.Summary
	continued map[string]bool
}

// note takes in one stored rollout. stands says that it counts as it is.
func (u *unfinished) note(s trace.Summary, stands bool) {
	_, hasAll := s.Metrics[files.InheritedMetric]
	if s.ResumedFrom != "" && !hasAll && s.Status == trace.Interrupted && !replay.Restarts(s.Ending) {
		return // it was cut short while it was still replaying
	}
	if s.ResumedFrom != "" {
		u.continued[s.ResumedFrom] = true
	}
	cutShort := !stands && s.Sealed && s.Tombstone == nil && s.Status != trace.Failed && !replay.Restarts(s.Ending)
	if cutShort && s.Turns > 0 && s.ForkedFrom == nil {
		u.rollouts = append(u.rollouts, s)
	}
}

// findSuccessions gives the unfinished rollouts whose files were tracked the places that their tasks have left.
func (p *Plan) findSuccessions(found *earlier, u unfinished, known []knownTask) error {
	for _, s := range u.rollouts {
		if u.continued[s.ID] {
			continue
		}
		t, err := p.host.Store.Trace(s.ID)
		if err != nil {
			return err
		}
		if len(t.Files) == 0 {
			continue
		}
		for _, task := range candidatesFor(storedWork(s), known) {
			place, usual := int(task.place), p.spec.group(int(task.index), s.TaskID)
			taken := found.count(place) + len(found.unfinished[place])
			if taken == p.spec.N || taken > 0 && s.Group != cmp.Or(found.groups[place], usual) {
				continue
			}
			found.unfinished[place], found.groups[place] = append(found.unfinished[place], s), s.Group
			found.noteSeed(s, place, p.spec.N)
			break
		}
	}
	return nil
}

// successor returns the job that continues a rollout, with the seed that it had. job is that of its task.
func (p *Plan) successor(job rollout.Job, s trace.Summary) (rollout.Job, error) {
	t, err := p.host.Store.Trace(s.ID)
	var had Settings
	_ = decode(s.Settings, &had) // a tracked rollout of a run has them
	job.Options = withSeedOf(had, p.spec.settle(p.host.Defaults)).on(job.Options)
	job.Options.Replay = &interception.Replay{Trace: t, Resume: true}
	return job, err
}

func withSeedOf(had, settings Settings) Settings {
	seeds := interception.Sampling{}
	for _, name := range seedNames {
		if had.Sampling[name] != nil {
			seeds[name] = had.Sampling[name]
		}
	}
	return Settings{Sampling: seeds}.over(settings)
}
