package replay

import (
	"fmt"
	"hash/crc32"

	"github.com/interpose/interpose/internal/agent"
	"github.com/interpose/interpose/internal/conversation"
	"github.com/interpose/interpose/trace"
)

// Difference is interception.Difference, which documents the fields.
type Difference struct {
	Turn               int
	Call               trace.ToolCall
	Recorded, Replayed string
}

// AdoptResult puts the recorded result of a call in place of the one in mp, if the
// record has one to give. The Difference is nil if the two are alike.
func (p *Player) AdoptResult(sender *agent.Profile, call *conversation.Call, mp *conversation.Mapping) (adopted bool, _ *Difference) {
	reply, replayed := p.source[call.Turn]
	id, recorded := p.record.results[call.ID]
	if !replayed || !recorded || call.Results() > 1 {
		return false, nil
	}
	// A fork takes only a result that the model was shown: any other may be one
	// that no interceptor let pass.
	if p.cfg.Live && !p.wasShown(id) {
		return false, nil
	}
	d := &Difference{
		Turn: p.record.turnOf(reply), Call: call.ToolCall,
		Recorded: comparableText(asSent(p.record.Nodes[id])), Replayed: comparableText(mp.Entry.Message()),
	}
	e := p.entry(id)
	e.Call = call
	p.conv.Adopt(mp, e)

	p.names.Learn(sender, d.Recorded, d.Replayed)
	filesTellAll := p.cfg.Files != nil && !p.cfg.Files.Again[call.ID]
	if filesTellAll || p.names.Alike(sender, d.Recorded, d.Replayed) {
		return true, nil
	}
	return true, d
}

// comparableText returns a result's text, and a line for each part that is not text.
func comparableText(m *trace.Message) string {
	text := m.Text()
	for _, part := range m.Content {
		if !part.IsText() {
			sum := crc32.ChecksumIEEE(append([]byte(part.ImageURL), part.Opaque...))
			text += fmt.Sprintf("\n[an attachment with the checksum %08x]", sum)
		}
	}
	return text
}
