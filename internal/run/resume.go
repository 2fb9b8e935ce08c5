package run

import "cmp"

// Resume makes the Spec finish the run with this name and record. What the Spec
// leaves open is as it was in that run.
func (s *Spec) Resume(name string, record Record) error {
	if record.Command == "" {
		return refuse("resume", "run %q has no stored settings", name)
	}
	stored := record.Spec
	s.Name, s.resumed = name, true
	if s.TaskFile == "" && len(s.Tasks) == 0 && s.Replay == nil {
		s.TaskFile = stored.TaskFile
	}
	s.TaskOptions = s.Over(stored.TaskOptions)
	s.N = cmp.Or(s.N, stored.N)
	s.StopAfter = cmp.Or(s.StopAfter, stored.StopAfter)
	s.Harness = cmp.Or(s.Harness, stored.Harness)
	s.Enforce = cmp.Or(s.Enforce, stored.Enforce)
	s.Group = cmp.Or(s.Group, stored.Group)
	if s.Metadata == nil {
		s.Metadata = stored.Metadata
	}
	s.inherited, s.partial = new(stored.over(Settings{Hidden: record.Hidden})), false
	return nil
}
