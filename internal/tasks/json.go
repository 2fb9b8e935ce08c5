package tasks

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"regexp"
)

// notFinite matches the decoder's error at NaN, Infinity or -Infinity.
var notFinite = regexp.MustCompile(`^invalid character '[NI]' (looking for beginning of value|in numeric literal)`)

// readJSON reads one array, or objects one after another, which JSON Lines is.
func readJSON(path string, text io.Reader, yield each) error {
	in := &rowReader{r: text}
	dec := json.NewDecoder(in)
	here := func() string { return fmt.Sprintf("%s:%d", path, in.nextLine(", \t\n")) }
	notJSON := func(cause any) error {
		if in.err != nil {
			return unreadable(path, in.err)
		}
		return fmt.Errorf("%s: not JSON: %v; each task must be one JSON object", here(), cause)
	}

	dec.More() // reads up to the first character
	array := bytes.HasPrefix(bytes.TrimSpace(in.pending.Bytes()), []byte("["))
	if array {
		_, _ = dec.Token()
		in.advance(dec.InputOffset())
	}
	for dec.More() {
		var object json.RawMessage
		err := dec.Decode(&object)
		if err != nil && notFinite.MatchString(err.Error()) {
			return fmt.Errorf("%s: not JSON: %w; if that is NaN, Infinity or None, as Python writes them, put null there", here(), err)
		}
		if err != nil {
			return notJSON(err)
		}
		origin := here()
		in.advance(dec.InputOffset())
		if err := yield(Row{Origin: origin, Object: object}); err != nil {
			return err
		}
	}
	if array {
		if _, err := dec.Token(); err != nil {
			return notJSON("the array is not closed")
		}
		in.advance(dec.InputOffset())
	}
	if _, err := dec.Token(); !errors.Is(err, io.EOF) || in.err != nil {
		return notJSON("unexpected text after the last task")
	}
	return nil
}
