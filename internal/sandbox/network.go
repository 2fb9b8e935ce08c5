package sandbox

import (
	"encoding/binary"
	"io"
	"net/netip"
	"slices"
	"sync"
)

// Network joins containers to each other, and to nothing else. Each has a TUN device, whose
// packets its init sends to the host, which only passes them on. So there is no bridge
// through which the host could be reached, and nothing to clear away. The zero value is ready.
type Network struct {
	mu    sync.RWMutex
	peers []*Peer
}

// Peer is one box's place in a Network.
type Peer struct {
	Address  netip.Addr
	network  *Network
	segments []string
	inbox    chan []byte
}

const (
	tunDevice = "/dev/net/tun"
	// mtu is large because each packet costs a trip through the host.
	mtu = 65000
	// subnetBits is the length of the prefix that all peers share.
	subnetBits = 16
)

// firstAddress is private, and outside the ranges that engines give out first.
var firstAddress = netip.MustParseAddr("172.30.0.2")

// Add returns a new place. Two peers can reach each other if they share a segment.
func (n *Network) Add(segments []string) *Peer {
	n.mu.Lock()
	defer n.mu.Unlock()
	peer := &Peer{Address: firstAddress, network: n, segments: segments, inbox: make(chan []byte, 256)}
	if len(n.peers) > 0 {
		peer.Address = n.peers[len(n.peers)-1].Address.Next()
	}
	n.peers = append(n.peers, peer)
	return peer
}

// Reaches reports whether packets pass between the two.
func (p *Peer) Reaches(other *Peer) bool {
	return slices.ContainsFunc(p.segments, func(segment string) bool { return slices.Contains(other.segments, segment) })
}

// connect carries the peer's packets until the stream ends.
func (p *Peer) connect(s stream) {
	ended := make(chan struct{})
	defer close(ended)
	go func() {
		for {
			select {
			case packet := <-p.inbox:
				_ = s.sendPacket(packet) // a broken stream shows below
			case <-ended:
				return
			}
		}
	}()
	for {
		packet, err := s.receivePacket()
		if err != nil {
			return
		}
		p.route(packet)
	}
}

// route passes on an IPv4 packet that truly is the peer's. Like any switch, it drops what it cannot deliver at once.
func (p *Peer) route(packet []byte) {
	const headerSize = 20
	if len(packet) < headerSize || packet[0]>>4 != 4 {
		return
	}
	source, destination := netip.AddrFrom4([4]byte(packet[12:16])), netip.AddrFrom4([4]byte(packet[16:20]))
	if source != p.Address {
		return
	}
	p.network.mu.RLock()
	defer p.network.mu.RUnlock()
	for _, other := range p.network.peers {
		if other.Address == destination && p.Reaches(other) {
			select {
			case other.inbox <- packet:
			default:
			}
		}
	}
}

// sendPacket writes a packet after its length.
func (s stream) sendPacket(packet []byte) error {
	_, err := s.Write(append(binary.BigEndian.AppendUint16(nil, uint16(len(packet))), packet...))
	return err
}

func (s stream) receivePacket() ([]byte, error) {
	var length [2]byte
	if _, err := io.ReadFull(s.in, length[:]); err != nil {
		return nil, err
	}
	packet := make([]byte, binary.BigEndian.Uint16(length[:]))
	_, err := io.ReadFull(s.in, packet)
	return packet, err
}
