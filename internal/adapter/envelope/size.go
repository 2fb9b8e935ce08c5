package envelope

import (
	"bytes"
	"errors"
)

const (
	// MaxAnswer limits what an interceptor outside the process may add to an event, in bytes.
	MaxAnswer = 1 << 20
	// MaxOutput limits all that it says at once, whatever that is.
	MaxOutput = 128 << 20
	// escapedSize is how many times longer text can get when JSON's escapes stand for all that is not ASCII.
	escapedSize = 3
)

// ErrTooLong reports output that [CheckSize] refuses.
var ErrTooLong = errors.New("its output is too long: the limit is 1 MiB beyond the event's own text and any images, and 128 MiB in all")

// CheckSize refuses an answer, or the start of one, that is too long for an
// event of this size. A rewrite repeats what it keeps, so the event's own text does
// not count. Nor do images and other files.
func CheckSize(answer []byte, eventSize int) error {
	allowed := MaxAnswer + escapedSize*eventSize
	if len(answer) <= min(allowed, MaxOutput) {
		return nil
	}
	if len(answer) > MaxOutput || len(answer)-dataSize(answer) > allowed {
		return ErrTooLong
	}
	return nil
}

// dataSize sums the payloads of the data: URLs in JSON text.
func dataSize(text []byte) int {
	size := 0
	for len(text) > 0 {
		_, text, _ = bytes.Cut(text, []byte(";base64,"))
		payload, rest, _ := bytes.Cut(text, []byte(`"`))
		size, text = size+len(payload), rest
	}
	return size
}
