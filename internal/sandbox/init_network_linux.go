package sandbox

import (
	"net"
	"net/netip"
	"os"

	"golang.org/x/sys/unix"
)

// join gives the box a network device with this address, answers, and then carries
// the device's packets over the stream for as long as that lasts.
func join(s stream, address netip.Prefix) error {
	device, err := openDevice(address)
	if err != nil {
		return err
	}
	defer device.Close()
	if err := s.send(answer{}); err != nil {
		return err
	}
	go func() {
		packet := make([]byte, mtu)
		for {
			n, err := device.Read(packet)
			if err != nil || s.sendPacket(packet[:n]) != nil {
				return
			}
		}
	}()
	for {
		packet, err := s.receivePacket()
		if err != nil {
			return err
		}
		_, _ = device.Write(packet) // a packet that the kernel refuses is lost
	}
}

func openDevice(address netip.Prefix) (*os.File, error) {
	fd, err := unix.Open(tunDevice, unix.O_RDWR|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	if err := configureDevice(fd, address); err != nil {
		unix.Close(fd)
		return nil, os.NewSyscallError("ioctl", err)
	}
	return os.NewFile(uintptr(fd), tunDevice), nil
}

func configureDevice(device int, address netip.Prefix) error {
	socket, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(socket)
	for _, step := range []struct {
		fd      int
		request uint
		fill    func(*unix.Ifreq)
	}{
		{device, unix.TUNSETIFF, func(r *unix.Ifreq) { r.SetUint16(unix.IFF_TUN | unix.IFF_NO_PI) }},
		{socket, unix.SIOCSIFMTU, func(r *unix.Ifreq) { r.SetUint32(mtu) }},
		{socket, unix.SIOCSIFADDR, func(r *unix.Ifreq) { _ = r.SetInet4Addr(address.Addr().AsSlice()) }},
		{socket, unix.SIOCSIFNETMASK, func(r *unix.Ifreq) { _ = r.SetInet4Addr(net.CIDRMask(address.Bits(), 32)) }},
		{socket, unix.SIOCSIFFLAGS, func(r *unix.Ifreq) { r.SetUint16(unix.IFF_UP) }},
	} {
		request, _ := unix.NewIfreq("eth0") // fails only for a name that is too long
		step.fill(request)
		if err := unix.IoctlIfreq(step.fd, step.request, request); err != nil {
			return err
		}
	}
	return nil
}
