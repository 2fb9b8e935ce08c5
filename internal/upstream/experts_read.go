package upstream

import (
	"bufio"
	"bytes"
	"encoding/base64"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math"
	"regexp"
	"slices"
	"strconv"
)

// routing is an engine's report of the experts that each position used: vLLM's .npy file
// or SGLang's bare int32 array, in base64. It can be far larger than the rest of the reply,
// so it is decoded as it arrives, and a start that is not needed is never held.
type routing struct {
	// shape is that of one position, if the engine says.
	shape []int
	// data holds the numbers, less the first skipped of them: as bytes if narrow, and else as uint16.
	data    []byte
	narrow  bool
	skipped int
	err     error
}

// count returns how many numbers the engine sent.
func (r *routing) count() int {
	if r.narrow {
		return r.skipped + len(r.data)
	}
	return r.skipped + len(r.data)/2
}

// without returns data as uint16, less its first unwanted numbers.
func (r *routing) without(unwanted int) []byte {
	switch {
	case r.narrow:
		wide := make([]byte, 2*(len(r.data)-unwanted))
		for i, expert := range r.data[unwanted:] {
			wide[2*i] = expert
		}
		return wide
	case unwanted > 0:
		return slices.Clone(r.data[2*unwanted:])
	}
	return r.data
}

// textBlock is how much base64 is decoded at a time. It holds whole numbers of any width.
const textBlock = 32 << 10

var npyHeader = regexp.MustCompile(`'descr': '[<|][iu]([1248])', 'fortran_order': False, 'shape': \((\d+), (\d{1,4}), (\d{1,4})\)`)

// readRouting reads base64, and passes over the first skip numbers in it.
func readRouting(text io.Reader, skip int) *routing {
	r, width := &routing{}, 4
	block, decoded := make([]byte, textBlock), make([]byte, textBlock/4*3)
	for first := true; r.err == nil; first = false {
		size, err := io.ReadFull(text, block)
		if size == 0 {
			break
		}
		inBlock := len(decoded) / width
		if err == nil && !first && r.skipped+inBlock < skip {
			r.skipped += inBlock
			continue
		}
		if size, err = base64.StdEncoding.Decode(decoded, block[:size]); err != nil {
			return &routing{err: errors.New("it is not base64")}
		}
		array := decoded[:size]
		if first && bytes.HasPrefix(array, []byte("\x93NUMPY\x01")) {
			array, width = r.readHeader(array, skip)
		}
		unwanted := min(skip-r.skipped, len(array)/width)
		r.skipped += unwanted
		r.add(array[unwanted*width:], width)
	}
	return r
}

// readHeader returns what follows the header of a .npy file, and the width of its numbers.
func (r *routing) readHeader(file []byte, skip int) (array []byte, width int) {
	m := npyHeader.FindSubmatch(file[:min(len(file), 256)])
	if m == nil {
		r.err = errors.New("its .npy header is not that of integers by position, layer and expert")
		return nil, 1
	}
	number := func(i int) int { n, _ := strconv.Atoi(string(m[i])); return n }
	r.shape = []int{number(3), number(4)}
	numbers := min(number(2), maxReplyWithTokens) * number(3) * number(4)
	r.narrow = number(1) == 1
	r.data = make([]byte, 0, min(number(1), 2)*max(0, min(numbers-skip, maxReplyWithTokens/4)))
	end := 10 + int(binary.LittleEndian.Uint16(file[8:]))
	return file[min(end, len(file)):], number(1)
}

func (r *routing) add(array []byte, width int) {
	if len(array)%width != 0 {
		r.err = errors.New("it ends in the middle of a number")
		return
	}
	if r.narrow {
		r.data = append(r.data, array...)
		return
	}
	at := len(r.data)
	r.data = slices.Grow(r.data, len(array)/width*2)[:at+len(array)/width*2]
	into := r.data[at:]
	for i := range len(array) / width {
		var wide [8]byte
		copy(wide[:], array[i*width:(i+1)*width])
		expert := binary.LittleEndian.Uint64(wide[:])
		// A layer without experts may be marked -1, which becomes 65535.
		if expert > math.MaxUint16 && expert != 1<<(8*width)-1 {
			r.err = fmt.Errorf("it names expert %d", expert)
			return
		}
		binary.LittleEndian.PutUint16(into[2*i:], uint16(expert))
	}
}

// routingKey cannot occur inside a JSON string, where its quotes would be escaped.
const routingKey = `"routed_experts":`

// siftRouting copies a JSON text to rest, but gives take each string of routing, and leaves it empty there.
func siftRouting(text io.Reader, rest *bytes.Buffer, take func(io.Reader)) error {
	in := bufio.NewReaderSize(text, 2*textBlock)
	move := func(part []byte) {
		rest.Write(part)
		_, _ = in.Discard(len(part)) // it has been read
	}
	for {
		window, err := in.Peek(in.Size())
		isLast := errors.Is(err, io.EOF)
		if err != nil && !isLast {
			return err
		}
		start := routingStart(window)
		switch {
		case start >= 0:
			move(window[:start])
			value := &stringContent{in: in}
			take(value)
			if _, err := io.Copy(io.Discard, value); err != nil {
				return err
			}
		case isLast:
			move(window)
			return nil
		default:
			move(window[:len(window)-2*len(routingKey)]) // the key may be cut in two
		}
	}
}

// routingStart returns the place after the opening quote of the first string of routing, or -1.
func routingStart(text []byte) int {
	for rest := text; ; {
		_, after, found := bytes.Cut(rest, []byte(routingKey))
		if !found {
			return -1
		}
		rest = bytes.TrimLeft(after, " ")
		if bytes.HasPrefix(rest, []byte(`"`)) {
			return len(text) - len(rest) + 1
		}
	}
}

// stringContent reads a JSON string of base64, up to its closing quote. The only escape
// that an encoder makes in such text is \/.
type stringContent struct {
	in  *bufio.Reader
	err error
}

func (s *stringContent) Read(p []byte) (int, error) {
	if s.err == nil {
		_, s.err = s.in.Peek(1)
	}
	if s.err != nil {
		return 0, s.err
	}
	text, _ := s.in.Peek(min(len(p), s.in.Buffered()))
	text, _, closed := bytes.Cut(text, []byte(`"`))
	n := copy(p, text)
	_, _ = s.in.Discard(n) // it has been read
	if closed {
		s.err = io.EOF
	}
	if bytes.IndexByte(p[:n], '\\') >= 0 {
		n = len(slices.DeleteFunc(p[:n], func(c byte) bool { return c == '\\' }))
	}
	return n, nil
}
