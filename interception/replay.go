package interception

import (
	"github.com/interpose/interpose/internal/agent"
	"github.com/interpose/interpose/internal/conversation"
	"github.com/interpose/interpose/internal/ending"
	"github.com/interpose/interpose/internal/replay"
	"github.com/interpose/interpose/trace"
)

// Replay starts a rollout from a recorded one. The harness is given the recorded
// replies and really runs their tools, but for those that did not run then. The
// model view of those turns is the record's, whatever the tools return now, and
// is not put to the interceptors again. A fork of a rollout whose files were tracked is
// given those, and runs only the commands that left something else.
type Replay struct {
	Trace *trace.Trace
	// Turns is how many of [trace.Trace.Replies] are replayed.
	Turns int
	// Live makes the rollout a fork: after Turns, the model is sampled. Without
	// it the rollout ends there, and no model is needed.
	Live bool
	// Resume makes the rollout the successor of a tracked one that was cut short, whatever Turns and Live
	// say. It goes on from the last committed turn, and has those before as its own, so that they train. The
	// interceptors are given their events again, for their state, and what they decided then stands. If it
	// cannot go on, it ends as interrupted and says why.
	Resume bool
	// OnDifference, if not nil, is told of each result that is not as recorded.
	// It must not block. The metric "replay_differences" counts them either way.
	OnDifference func(Difference)
}

// Difference is a tool result that came out otherwise in a replay.
type Difference struct {
	// Turn is the turn that made the call, from 1.
	Turn int
	Call trace.ToolCall
	// Recorded and Replayed are the two results as the harness gave them. An
	// image or other attachment stands as a line with its checksum.
	Recorded, Replayed string
}

// fromRecord returns the outcome that a replay gives a request, if it gives one.
func (d *dialogue) fromRecord(placed *conversation.Placement) (out outcome, given bool, _ *ending.Report) {
	if d.player == nil {
		return outcome{}, false, nil
	}
	answer := d.player.Answer(placed)
	if end := d.files.replayed(answer); end != nil {
		return outcome{}, true, end
	}
	if answer.Turn != nil {
		return d.deliver(placed, answer.Turn, answer.Reply), true, nil
	}
	return outcome{err: answer.Err}, answer != replay.Answer{}, answer.Ending
}

// adoptResult reports whether a replay has put the recorded result in place of this one.
func (d *dialogue) adoptResult(sender *agent.Profile, call *conversation.Call, mp *conversation.Mapping) bool {
	if d.player == nil {
		return false
	}
	adopted, difference := d.player.AdoptResult(sender, call, mp)
	if difference != nil {
		d.differences++
		if tell := d.opts.Replay.OnDifference; tell != nil {
			tell(Difference(*difference))
		}
	}
	if adopted {
		d.judge.rollout.Metric("replay_differences", float64(d.differences))
	}
	return adopted
}

// relocate returns a call's arguments as they are to run in this rollout.
func (d *dialogue) relocate(arguments string) string {
	if d.player == nil {
		return arguments
	}
	return d.player.Relocate(arguments)
}
