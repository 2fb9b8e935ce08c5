package export

import (
	"bufio"
	"bytes"
	"encoding/base64"
	"encoding/json"
	"io"

	"github.com/interpose/interpose/trace"
)

// WriteRow writes a row as a line of JSON, with turnAdvantages unless that is nil.
func WriteRow(w io.Writer, row trace.Row, turnAdvantages []*float64) error {
	experts := row.Experts
	row.Experts = nil
	line := struct {
		trace.Row
		TurnAdvantages []*float64 `json:"turn_advantages,omitempty"`
	}{row, turnAdvantages}
	return writeWithExperts(w, line, experts)
}

func writeLine(w io.Writer, record any) error {
	s, isSample := record.(sample)
	if !isSample {
		return encode(w, record)
	}
	experts := s.Experts
	s.Experts = nil
	return writeWithExperts(w, s, experts)
}

func encode(w io.Writer, value any) error {
	enc := json.NewEncoder(w)
	enc.SetEscapeHTML(false)
	return enc.Encode(value)
}

// writeWithExperts writes row with experts as its last member. Their data goes out piece
// by piece: encoding/json would hold it three more times, and it is nearly all of the row.
func writeWithExperts(w io.Writer, row any, experts *trace.Experts) error {
	if experts == nil {
		return encode(w, row)
	}
	var head bytes.Buffer
	if err := encode(&head, row); err != nil {
		return err
	}
	head.Truncate(head.Len() - len("}\n"))
	head.WriteString(`,"routed_experts":`)
	if err := encode(&head, trace.Experts{Start: experts.Start, Shape: experts.Shape, Data: []byte{}}); err != nil {
		return err
	}
	head.Truncate(head.Len() - len("\"}\n"))

	// A bufio.Writer keeps its first error, and Flush returns it.
	out := bufio.NewWriterSize(w, 64<<10)
	_, _ = head.WriteTo(out)
	data := base64.NewEncoder(base64.StdEncoding, out)
	_, _ = data.Write(experts.Data)
	_ = data.Close()
	_, _ = out.WriteString("\"}}\n")
	return out.Flush()
}
