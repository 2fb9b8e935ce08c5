package storage_test

import (
	"fmt"
	"math/rand/v2"
	"os"
	"reflect"
	"slices"
	"testing"

	"github.com/interpose/interpose/internal/storetest"
	"github.com/interpose/interpose/storage"
	"github.com/interpose/interpose/trace"
)

// restless records an agent that has a new system prompt each turn, so that every
// message stands again, and no prompt's ids extend another's. It returns the size
// of the file, having checked that all comes back.
func restless(t *testing.T, turns int) int64 {
	rng := rand.New(rand.NewPCG(uint64(turns), 0))
	ids := func(n int) (ids []int32) {
		for range n {
			ids = append(ids, rng.Int32N(150_000))
		}
		return ids
	}
	store := storetest.Open(t)
	rec := begin(t, store, "r")
	var want []trace.Node
	var firsts []int
	var history []int32
	for turn := range turns {
		from := len(want)
		add := func(n trace.Node) int {
			if n.ID = len(want); n.ID > from {
				n.Parent = new(n.ID - 1)
			}
			want = append(want, n)
			return n.ID
		}
		add(trace.Node{Origin: trace.FromHarness, Message: trace.Message{Role: trace.System, Content: trace.Text(fmt.Sprint("Turn ", turn))}})
		for _, first := range firsts {
			add(trace.Node{Origin: want[first].Origin, Message: want[first].Message, CopyOf: &first})
		}
		history = append(history, ids(1000)...)
		tokens := &trace.Tokens{Prompt: slices.Concat(ids(1+turn%7), history), Completion: ids(1), Logprobs: []float64{-1}}
		firsts = append(firsts,
			add(trace.Node{Origin: trace.FromHarness, Message: trace.Message{Role: trace.User, Content: trace.Text(noise(2000))}}),
			add(trace.Node{Origin: trace.FromModel, Sampled: true, Tokens: tokens, Message: trace.Message{Role: trace.Assistant, Content: trace.Text("ok")}}))
		written := slices.Clone(want[from:])
		for i, n := range written {
			if n.CopyOf != nil {
				written[i].Origin, written[i].Message = "", trace.Message{}
			}
		}
		rec.Write(storage.Change{Nodes: written})
		check(t, rec.Flush())
	}
	must(rec.Seal(completed))

	got := must(store.Trace("r")).Nodes
	for i, n := range want {
		n.Branch, n.Fork = got[i].Branch, got[i].Fork
		if !reflect.DeepEqual(got[i], n) {
			t.Fatalf("node %d of %d turns has changed", i, turns)
		}
	}
	check(t, store.Close())
	return must(os.Stat(store.Path())).Size()
}

func TestRepeatedMessagesAndIDsAreStoredOnce(t *testing.T) {
	empty := restless(t, 0)
	if few, many := restless(t, 12)-empty, restless(t, 120)-empty; many > 15*few {
		t.Errorf("%d bytes at 12 turns, and %d at 120", few, many)
	}
}

func TestRoutingOfAnySizeAndWidthComesBack(t *testing.T) {
	for name, data := range map[string][]byte{
		"narrow": slices.Repeat([]byte{7, 0, 255, 0}, 700_000),
		"mixed":  append(slices.Repeat([]byte{7, 0, 9, 0}, 400_000), 1, 2, 255, 255),
	} {
		tr, store := storetest.Eventful(name), storetest.Open(t)
		tr.Nodes[10].Tokens.Experts.Data = data
		check(t, storetest.Put(store, tr))
		if !reflect.DeepEqual(must(store.Trace(name)).Nodes[10].Tokens, tr.Nodes[10].Tokens) {
			t.Errorf("the %s routing has changed", name)
		}
	}
}
