package trace

import (
	"encoding/binary"
	"errors"
	"math"
	"slices"
)

// Tokens holds what one sampled turn adds to the token sequence of its path.
type Tokens struct {
	// Shared is how many ids this turn's prompt takes from the start of the
	// prompt and completion of the nearest ancestor that has Tokens. More than
	// these may be equal.
	Shared int `json:"shared"`
	// Prompt is the rest of the prompt.
	Prompt     []int32 `json:"prompt"`
	Completion []int32 `json:"completion"`
	// Logprobs has the engine's value for each id of Completion.
	Logprobs []float64 `json:"logprobs"`
	// Experts is set if the engine reported its routing. The positions before
	// its Start are those of the same ancestor.
	Experts *Experts `json:"routed_experts,omitempty"`
	// Unspliced says why this turn's prompt was rendered afresh although
	// splicing was on.
	Unspliced string `json:"unspliced,omitempty"`
	// Texts has the text of each id of Completion, if the engine gave it. A token
	// that is only a part of a character has whatever the engine wrote for it.
	Texts []string `json:"texts,omitempty"`
	// KeptSets has, for each id of Completion, the ids that top-p or top-k left to
	// draw it from, if the engine gave them. Logprobs are then among those.
	KeptSets [][]int32 `json:"kept_sets,omitempty"`
	// VersionSpans is set if the weights changed while Completion was sampled.
	VersionSpans []VersionSpan `json:"version_spans,omitempty"`
}

// VersionSpan says which weights sampled the tokens from Start up to End.
type VersionSpan struct {
	Start   int    `json:"start"`
	End     int    `json:"end"`
	Version string `json:"version"`
}

// Experts records which experts of a mixture-of-experts model each position was
// routed to. The last token of a sequence has no entry: the model never read it.
type Experts struct {
	// Start is the position of the first entry.
	Start int `json:"start"`
	// Shape is that of one entry: layers and experts per layer, or only their
	// product if the engine does not tell them apart.
	Shape []int `json:"shape"`
	// Data holds the entries as little-endian uint16. In JSON it is base64.
	Data []byte `json:"data"`
}

// entrySize returns the bytes of Data that one position takes.
func (e *Experts) entrySize() int {
	size := 2
	for _, n := range e.Shape {
		size *= n
	}
	return size
}

// The packed form starts with its version, and then a byte of flags.
const (
	packedVersion = 1

	wideLogprobs = 1 << 0 // float64; engines compute in float32, so it is rarely needed
	withExperts  = 1 << 1
	withTexts    = 1 << 2
	withKeptSets = 1 << 3
	withVersions = 1 << 4
)

var errPacked = errors.New("packed tokens are damaged or from a newer interpose")

// MarshalBinary packs t without loss, in about 2 bytes an id and 4 a logprob.
func (t *Tokens) MarshalBinary() ([]byte, error) {
	var flags byte
	if slices.ContainsFunc(t.Logprobs, func(p float64) bool { return float64(float32(p)) != p }) {
		flags |= wideLogprobs
	}
	if t.Experts != nil {
		flags |= withExperts
	}
	b := make([]byte, 0, 32+3*(len(t.Prompt)+len(t.Completion))+4*len(t.Logprobs))
	b = appendCount(append(b, packedVersion, flags), t.Shared)
	b = appendNumbers(appendNumbers(b, t.Prompt), t.Completion)
	b = appendCount(b, len(t.Logprobs))
	for _, p := range t.Logprobs {
		if flags&wideLogprobs != 0 {
			b = binary.LittleEndian.AppendUint64(b, math.Float64bits(p))
		} else {
			b = binary.LittleEndian.AppendUint32(b, math.Float32bits(float32(p)))
		}
	}
	b = appendText(b, t.Unspliced)
	if e := t.Experts; e != nil {
		b = appendNumbers(appendCount(b, e.Start), e.Shape)
		b = append(appendCount(b, len(e.Data)), e.Data...)
	}
	b = appendList(b, withTexts, t.Texts, appendText)
	b = appendList(b, withKeptSets, t.KeptSets, appendNumbers)
	b = appendList(b, withVersions, t.VersionSpans, func(b []byte, span VersionSpan) []byte {
		return appendText(appendCount(appendCount(b, span.Start), span.End), span.Version)
	})
	return b, nil
}

// appendList adds a list that has items, and sets its flag in the packed form b.
func appendList[T any](b []byte, flag byte, items []T, appendItem func([]byte, T) []byte) []byte {
	if len(items) == 0 {
		return b
	}
	b[1] |= flag
	b = appendCount(b, len(items))
	for _, item := range items {
		b = appendItem(b, item)
	}
	return b
}

func appendText(b []byte, text string) []byte { return append(appendCount(b, len(text)), text...) }

func appendCount(b []byte, n int) []byte { return binary.AppendUvarint(b, uint64(uint32(n))) }

func appendNumbers[N int | int32](b []byte, numbers []N) []byte {
	b = appendCount(b, len(numbers))
	for _, n := range numbers {
		b = appendCount(b, int(n))
	}
	return b
}

// UnmarshalBinary reads what MarshalBinary wrote. It keeps no reference to data.
func (t *Tokens) UnmarshalBinary(data []byte) error {
	if len(data) < 2 || data[0] != packedVersion {
		return errPacked
	}
	flags, u := data[1], &unpacker{rest: data[2:]}
	*t = Tokens{Shared: u.count(), Prompt: readNumbers[int32](u), Completion: readNumbers[int32](u)}
	width := 4
	if flags&wideLogprobs != 0 {
		width = 8
	}
	packed := u.list(width)
	t.Logprobs = make([]float64, 0, len(packed)/width)
	for p := range slices.Chunk(packed, width) {
		if width == 8 {
			t.Logprobs = append(t.Logprobs, math.Float64frombits(binary.LittleEndian.Uint64(p)))
		} else {
			t.Logprobs = append(t.Logprobs, float64(math.Float32frombits(binary.LittleEndian.Uint32(p))))
		}
	}
	t.Unspliced = u.text()
	if flags&withExperts != 0 {
		t.Experts = &Experts{Start: u.count(), Shape: readNumbers[int](u), Data: slices.Clone(u.list(1))}
	}
	if flags&withTexts != 0 {
		t.Texts = readList(u, (*unpacker).text)
	}
	if flags&withKeptSets != 0 {
		t.KeptSets = readList(u, readNumbers[int32])
	}
	if flags&withVersions != 0 {
		t.VersionSpans = readList(u, func(u *unpacker) VersionSpan { return VersionSpan{u.count(), u.count(), u.text()} })
	}
	if u.damaged || len(u.rest) > 0 {
		return errPacked
	}
	return nil
}

// unpacker reads zeros and empty lists once it has met damage.
type unpacker struct {
	rest    []byte
	damaged bool
}

func (u *unpacker) count() int {
	n, size := binary.Uvarint(u.rest)
	if size <= 0 || n > math.MaxUint32 {
		u.rest, u.damaged = nil, true
		return 0
	}
	u.rest = u.rest[size:]
	return int(n)
}

// length reads the length of a list whose items take at least width bytes each.
func (u *unpacker) length(width int) int {
	n := u.count()
	if n > len(u.rest)/width {
		u.rest, u.damaged = nil, true
		return 0
	}
	return n
}

// list reads a list whose items take width bytes each.
func (u *unpacker) list(width int) []byte {
	size := u.length(width) * width
	items := u.rest[:size]
	u.rest = u.rest[size:]
	return items
}

func (u *unpacker) text() string { return string(u.list(1)) }

// readList reads what appendList wrote, which is never empty.
func readList[T any](u *unpacker, readItem func(*unpacker) T) []T {
	items := make([]T, u.length(1))
	u.damaged = u.damaged || len(items) == 0
	for i := range items {
		items[i] = readItem(u)
	}
	return items
}

func readNumbers[N int | int32](u *unpacker) []N {
	numbers := make([]N, u.length(1))
	for i := range numbers {
		numbers[i] = N(u.count())
	}
	return numbers
}
