package sandbox

import "testing"

func TestPacketsPassOnlyWithinASegmentAndUnderTheirOwnAddress(t *testing.T) {
	var network Network
	main, api, db := network.Add([]string{"front"}), network.Add([]string{"front", "back"}), network.Add([]string{"back"})
	for name, c := range map[string]struct {
		sender, claimed, to *Peer
		arrives             bool
	}{
		"front":        {main, main, api, true},
		"back":         {api, api, db, true},
		"across":       {main, main, db, false},
		"false sender": {main, db, api, false},
	} {
		packet := append([]byte{0x45, 11: 0}, append(c.claimed.Address.AsSlice(), c.to.Address.AsSlice()...)...)
		c.sender.route(packet[:19])
		c.sender.route(packet)
		if arrived := len(c.to.inbox); arrived != map[bool]int{true: 1}[c.arrives] {
			t.Errorf("%s: %d packets arrived", name, arrived)
		}
		for len(c.to.inbox) > 0 {
			<-c.to.inbox
		}
	}
}
