package run

import (
	"crypto/sha256"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strconv"

	"github.com/interpose/interpose/interception"
)

// Rollouts that shared a seed would be equal, and every advantage 0. So where one seed
// is given for many rollouts, each gets its own, which is made from that and its place.

// seedNames lists the names under which servers take a seed.
var seedNames = []string{"seed", "sampling_seed"}

// Hosted returns the options of a rollout whose agent the trainer starts, which needs
// no [Plan]. number counts the rollouts that the server has opened.
func (s *Spec) Hosted(defaults Defaults, number int) interception.Options {
	opts := s.Options(defaults)
	if s.givesSeed() {
		return opts
	}
	return s.seeded(s.settle(defaults), 0, number).on(opts)
}

// progress is how far a run has come with one task.
type progress struct {
	// task is its index, and tasks the number of tasks in the run.
	task, tasks int
	// done counts its finished rollouts, which have these seeds.
	done  int
	seeds []string
}

// members returns the settings of each rollout that a task still needs.
func (s *Spec) members(defaults Defaults, at progress) (members []Settings) {
	settings, needed := s.settle(defaults), s.N-at.done
	if s.Position != nil {
		return slices.Repeat([]Settings{s.seeded(settings, s.Position[0], s.Position[1])}, needed)
	}
	inheritsSeed := s.Replay != nil && !s.givesSeed()
	if s.N == 1 && at.tasks == 1 && !inheritsSeed {
		return slices.Repeat([]Settings{settings}, needed)
	}
	for number := 0; len(members) < needed; number++ {
		if member := s.seeded(settings, at.task, number); !slices.Contains(at.seeds, seedOf(member)) {
			members = append(members, member)
		}
	}
	return members
}

func (s *Spec) givesSeed() bool { return seedOf(s.Settings) != "" }

// seeded returns settings with the seed of one rollout of one task.
func (s *Spec) seeded(settings Settings, task, number int) Settings {
	seed := seedOf(settings)
	if seed == "" {
		return settings
	}
	place := fmt.Sprint(seed, " ", task)
	if s.Replay != nil {
		place += fmt.Sprint(" fork ", s.Replay.Turns)
	}
	hash := sha256.Sum256([]byte(place))
	own := (binary.BigEndian.Uint32(hash[:]) + uint32(number)) % (1 << 31) // some servers take no more bits

	settings.Sampling = maps.Clone(settings.Sampling)
	for _, name := range seedNames {
		if settings.Sampling[name] != nil {
			settings.Sampling[name] = json.Number(fmt.Sprint(own))
		}
	}
	return settings
}

// seedOf returns the seed as text, or "" if there is none. A negative one asks for a random seed.
func seedOf(settings Settings) string {
	for _, name := range seedNames {
		text, _ := json.Marshal(settings.Sampling[name])
		if _, err := strconv.ParseUint(string(text), 10, 64); err == nil {
			return string(text)
		}
	}
	return ""
}
