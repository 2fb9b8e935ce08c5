package load

import (
	"bytes"
	"encoding/base64"
	"fmt"
	"math/rand/v2"
	"sync"
)

const (
	layers, expertsPerLayer = 48, 8
	// positionText is the length of one position's routing in base64.
	positionText = layers * expertsPerLayer / 3 * 4
	// routingPlace stands in a reply until its routing is put there.
	routingPlace = "<routing>"
)

// routingPool holds more positions than any reply, each with random experts of 128.
var routingPool = sync.OnceValue(func() []byte {
	experts := make([]byte, 150_000*layers*expertsPerLayer)
	_, _ = rand.NewChaCha8([32]byte{}).Read(experts) // it never fails
	for i := range experts {
		experts[i] &= 127
	}
	return base64.StdEncoding.AppendEncode(nil, experts)
})

func routingOffset(request []byte) (offset int) {
	if _, after, found := bytes.Cut(request, []byte(`"routed_experts_prompt_start":`)); found {
		_, _ = fmt.Fscan(bytes.NewReader(after), &offset) // 0 if it is no number
	}
	return offset
}

// withRouting returns the pieces of a reply that has so many positions, as vLLM's .npy file.
func withRouting(reply []byte, positions int) [][]byte {
	header := fmt.Sprintf("{'descr': '|u1', 'fortran_order': False, 'shape': (%d, %d, %d), }", positions, layers, expertsPerLayer)
	file := fmt.Appendf([]byte("\x93NUMPY\x01\x00\xb6\x00"), "%-181s\n", header)
	// Each reply starts elsewhere, so that a store cannot share one with another.
	pool, size := routingPool(), positions*positionText
	start := 4 * rand.IntN((len(pool)-size)/4)
	before, after, _ := bytes.Cut(reply, []byte(routingPlace))
	return [][]byte{before, base64.StdEncoding.AppendEncode(nil, file), pool[start : start+size], after}
}
