package replay

import (
	"slices"
	"strings"

	"github.com/interpose/interpose/internal/conversation"
)

// A fork of a tracked rollout is given the recorded files, so most commands need not run. The harness
// still gets each turn, so that its history is the parent's, but with a stand-in for the command.

// FilesDue says how the files are to be when a recorded turn is delivered.
type FilesDue struct {
	// Turn is that up to whose end they are as recorded.
	Turn int
	// Last says that the record has no more: this turn's calls are the fork's own.
	Last bool
}

// standIn gives stand-ins to those of a recorded turn's calls that need not run.
func (p *Player) standIn(id int, calls []*conversation.Call) FilesDue {
	plan, due := p.cfg.Files, FilesDue{Turn: p.record.turnOf(id) - 1}
	if plan == nil {
		return due
	}
	calls = slices.DeleteFunc(slices.Clone(calls), func(call *conversation.Call) bool { return !call.Released })
	unsettled := func(call *conversation.Call) bool { return !p.isSettled(id, call) }
	if id == p.last && slices.ContainsFunc(calls, unsettled) {
		due.Last = true
		return due
	}
	// A call that runs again may need what those beside it do.
	if slices.ContainsFunc(calls, func(call *conversation.Call) bool { return plan.Again[call.ID] }) {
		return due
	}
	runs := false
	for _, call := range calls {
		if call.Name == p.cfg.Profile.FreshShell && !unsettled(call) {
			call.StandIn, _ = p.cfg.Profile.Tools().WithCommand(call.Name, call.Arguments, goTo(plan.Dirs[call.ID])) // an invalid call runs nothing
		}
		runs = runs || call.StandIn == ""
	}
	if !runs {
		due.Turn++
	}
	return due
}

// isSettled reports whether the replayed turns hold all that a call of this reply did, and a result that the fork will take.
func (p *Player) isSettled(reply int, call *conversation.Call) bool {
	result, hadResult := p.record.results[call.ID]
	switch {
	case p.cfg.Files.Unfinished[call.ID]:
		return false
	case call.InText:
		return p.record.followed(reply)
	}
	return hadResult && p.wasShown(result)
}

// wasShown reports whether the model was shown a recorded node, in a prompt that is still this rollout's.
func (p *Player) wasShown(id int) bool {
	reader := p.record.readBy[id]
	return reader != none && p.holds(reader)
}

// goTo returns the command that does nothing, or that changes to a folder if there is one.
func goTo(dir string) string {
	if dir == "" {
		return "true"
	}
	quoted := "'" + strings.ReplaceAll(dir, "'", `'\''`) + "'"
	return "mkdir -p " + quoted + " && cd " + quoted // another call of the turn may be the one that makes it
}

// Parted reports whether the model has been asked to go on with the task.
func (p *Player) Parted() bool { return p.parted }
