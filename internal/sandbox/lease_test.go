package sandbox

import (
	"bytes"
	"net"
	"slices"
	"testing"
)

func TestLeaseTellsItsOwnExcessFromANeighbours(t *testing.T) {
	var l Lease
	l.note(strain{Met: []string{Disk, Pids}}, Machine{Pids: 9})
	l.note(strain{Met: []string{Disk}, Starved: Disk}, Machine{}) // the check finds the disk as the agent left it
	if want := []Met{{Disk, true}, {Pids, false}}; !slices.Equal(l.Met(), want) {
		t.Errorf("got %v", l.Met())
	}
	if err := l.TakeStarved(); err != nil {
		t.Error(err)
	}
	l.note(strain{Starved: Memory}, Machine{})
	if l.TakeStarved() == nil || l.TakeStarved() != nil {
		t.Error("a shortage is to be told once, so that a check can be tried again")
	}
}

func TestWhoFilledTheDisk(t *testing.T) {
	const gb = 1 << 30
	for _, tc := range []struct {
		size, found, used int64
		want              bool
	}{
		{size: 16 << 20, found: 16 << 20, used: 15 << 20, want: true},
		{size: 1000 * gb, found: 20 * gb, used: 19 * gb, want: true},
		{size: 1000 * gb, found: 500 * gb, used: 20 * gb},
		{size: 1000 * gb, found: 10 << 20, used: 10 << 20}, // the last of what others had left
		{size: 1000 * gb},
	} {
		g := gauge{first: space{size: tc.size, bytes: tc.found}, used: tc.used}
		if g.filledByBox() != tc.want {
			t.Errorf("%+v", tc)
		}
	}
}

// said is a stream on which the far side has said this much.
type said struct {
	net.Conn
	*bytes.Reader
}

func (s said) Read(p []byte) (int, error) { return s.Reader.Read(p) }

func FuzzWhatTheFarSideSays(f *testing.F) {
	f.Add([]byte("{\"Code\": 1, \"Strain\": {\"Met\": [\"disk\"]}}\n"))
	f.Fuzz(func(t *testing.T, text []byte) {
		var a answer
		err := newStream(said{Reader: bytes.NewReader(text)}).receive(&a)
		if err == nil && !bytes.Contains(text, []byte("\n")) {
			t.Error("a message that was cut short was taken")
		}
	})
}
