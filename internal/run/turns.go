package run

import (
	"errors"
	"slices"
	"strconv"
	"strings"

	"github.com/interpose/interpose/storage"
	"github.com/interpose/interpose/trace"
)

// Turns says where to fork a rollout: at every turn, or at those listed.
// It can be the value of a flag, or of a member of a request.
type Turns struct {
	All  bool
	List []int
}

var errTurns = errors.New(`want a turn such as 3, a list such as 0,4,8, or "all"`)

// Set reads "all", or numbers with commas between them, and adds those to the turns.
func (t *Turns) Set(text string) error {
	if text == "all" {
		t.All = true
		return nil
	}
	for word := range strings.SplitSeq(text, ",") {
		turn, err := strconv.Atoi(strings.TrimSpace(word))
		if err != nil {
			return errTurns
		}
		t.List = append(t.List, turn)
	}
	return nil
}

// String returns what Set reads.
func (t *Turns) String() string {
	if t.All {
		return "all"
	}
	var words []string
	for _, turn := range t.List {
		words = append(words, strconv.Itoa(turn))
	}
	return strings.Join(words, ",")
}

// Type names the value in a flag's help.
func (*Turns) Type() string { return "turns" }

// UnmarshalJSON reads a number, a list of numbers or "all".
func (t *Turns) UnmarshalJSON(data []byte) error {
	text := string(data)
	if text == `"all"` {
		return t.Set("all")
	}
	if inner, isList := strings.CutPrefix(text, "["); isList {
		text = strings.TrimSuffix(inner, "]")
	}
	return t.Set(text)
}

// ForkPoints is what a run's record keeps of the rollout that it forks.
type ForkPoints struct {
	ID string `json:"id"`
	// Turns is in rising order. Each takes the place of a task: it has its own index, group and N forks.
	Turns []int `json:"turns"`
}

// ForkAt is like [Spec.Fork] for any number of turns.
func (s *Spec) ForkAt(parent *Parent, at Turns) error {
	turns := slices.Clone(at.List)
	if at.All {
		for turn := range len(parent.Replies()) + 1 {
			turns = append(turns, turn)
		}
	}
	if len(turns) == 0 {
		return refuse("fork.turn", "the turn is missing: %w", errTurns)
	}
	slices.Sort(turns)
	turns = slices.Compact(turns)
	for _, turn := range []int{turns[len(turns)-1], turns[0]} { // the rest lie between these
		if err := s.Fork(parent, turn); err != nil {
			return err
		}
	}
	s.Forks = &ForkPoints{ID: parent.ID, Turns: turns}
	return nil
}

// ForkAgain makes the Spec fork what the run of this record forked, if it did. Call it before [Spec.Resume].
func (s *Spec) ForkAgain(store *storage.Store, record Record) error {
	forks := record.Spec.Forks
	if forks == nil {
		return nil
	}
	parent, err := ReadParent(store, forks.ID)
	if err != nil {
		return err
	}
	return s.ForkAt(parent, Turns{List: forks.Turns})
}

// ForksSeveralTurns reports whether the Spec forks a rollout at more than one turn.
func (s *Spec) ForksSeveralTurns() bool { return s.Forks != nil && len(s.Forks.Turns) > 1 }

// forTask returns the Spec as it is for the task with this index.
func (s *Spec) forTask(index int) *Spec {
	if !s.ForksSeveralTurns() {
		return s
	}
	spec, replay := *s, *s.Replay
	replay.Turns = s.Forks.Turns[index]
	spec.Replay = &replay
	return &spec
}

// forkPoint returns where the rollouts of a task start. It is the zero value if they are no forks.
func (s *Spec) forkPoint(index int) trace.ForkPoint {
	replay := s.forTask(index).Replay
	if replay == nil {
		return trace.ForkPoint{}
	}
	return trace.ForkPoint{ID: replay.Trace.ID, Turn: replay.Turns}
}

// copies returns a task as often as the plan needs it: once, or once for each turn to fork at.
func (s *Spec) copies(task spooled) []spooled {
	if !s.ForksSeveralTurns() {
		return []spooled{task}
	}
	all := slices.Repeat([]spooled{task}, len(s.Forks.Turns))
	for index := range all {
		all[index].Index = index
	}
	return all
}
