package dialect

import (
	"slices"
	"strconv"
	"sync"

	"github.com/interpose/interpose/trace"
)

// In the Gemini API a call and its result need no ID, and many clients drop the one
// that they were given. All else in interpose knows a call by its ID, so a request
// gets them back here.

// givenIDs remembers the IDs of the calls that a rollout's harness was given.
type givenIDs struct {
	mu sync.Mutex
	// byPlace knows a call by all that came before it, and byContent by its name and arguments.
	byPlace   map[Digest]string
	byContent map[Digest][]string
}

func contentOf(c trace.ToolCall) Digest {
	return sum(inputOf(c.Arguments).AppendCanonical(field(nil, c.Name)))
}

// note remembers the calls of a reply to the conversation with this digest.
func (g *givenIDs) note(place Digest, calls []trace.ToolCall) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.byPlace == nil {
		g.byPlace, g.byContent = map[Digest]string{}, map[Digest][]string{}
	}
	for _, c := range calls {
		content := contentOf(c)
		place = fold(place, content)
		g.byPlace[place] = c.ID
		g.byContent[content] = append(g.byContent[content], c.ID)
	}
}

// unnamed is a call of a request that has no ID.
type unnamed struct {
	id             *string
	place, content Digest
}

// restore gives an ID to each call and result of a request that has none.
func (g *givenIDs) restore(r *Request) {
	var calls []unnamed
	var turns []int
	for i := range r.Items {
		item := &r.Items[i]
		if item.Role == trace.Assistant && slices.Contains(item.CallIDs, "") {
			turns = append(turns, i)
			item.CallIDs = slices.Clone(item.CallIDs)
			place := r.place
			for j, c := range r.asSent(i).ToolCalls {
				content := contentOf(c)
				place = fold(place, content)
				if c.ID == "" {
					calls = append(calls, unnamed{&item.CallIDs[j], place, content})
				}
			}
		}
		if !item.system {
			r.place = fold(r.place, item.Key)
		}
	}
	g.name(calls)
	for _, i := range turns {
		r.Items[i].Key = Key(new(r.Message(i)))
	}
	for i, item := range r.Items {
		if item.Role == trace.Assistant {
			r.pairResults(i)
		}
	}
}

// name finds each call by its place. One that has moved, as after a compaction, is
// taken for the latest equal call. One that was never given gets a new ID.
func (g *givenIDs) name(calls []unnamed) {
	g.mu.Lock()
	defer g.mu.Unlock()
	used := map[string]bool{}
	for _, c := range calls {
		if id := g.byPlace[c.place]; !used[id] {
			*c.id = id
			used[id] = true
		}
	}
	passed := map[Digest]int{} // how many of the equal calls, from the last, are taken
	for i, c := range slices.Backward(calls) {
		equal := g.byContent[c.content]
		for *c.id == "" && passed[c.content] < len(equal) {
			passed[c.content]++
			if id := equal[len(equal)-passed[c.content]]; !used[id] {
				*c.id = id
				g.byPlace[c.place] = id
			}
		}
		if *c.id == "" {
			*c.id = "call_unnamed_" + strconv.Itoa(i)
		}
	}
}

// pairResults gives each result after a turn that does not name one of its calls the
// first call of that tool that has no result.
func (r *Request) pairResults(turn int) {
	if len(r.Items[turn].CallIDs) == 0 {
		return
	}
	open := map[string]bool{}
	for _, id := range r.Items[turn].CallIDs {
		open[id] = true
	}
	var strays []int
	for i := turn + 1; i < len(r.Items) && r.Items[i].Role != trace.Assistant; i++ {
		switch item := r.Items[i]; {
		case item.Role != trace.Tool:
		case open[item.CallIDs[0]]:
			open[item.CallIDs[0]] = false
		default:
			strays = append(strays, i)
		}
	}
	if strays == nil {
		return
	}
	waiting := map[string][]string{} // IDs, by tool
	for _, c := range r.Message(turn).ToolCalls {
		if open[c.ID] {
			waiting[c.Name] = append(waiting[c.Name], c.ID)
		}
	}
	for _, i := range strays {
		name := r.asSent(i).Name
		if ids := waiting[name]; len(ids) > 0 {
			r.Items[i].CallIDs, waiting[name] = ids[:1], ids[1:]
		}
	}
}
