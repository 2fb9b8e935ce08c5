package tasks

import (
	"fmt"
	"slices"
)

// maxNotes is how many different warnings a source gives.
const maxNotes = 100

// notes gathers warnings, so that one which holds for a million rows is one line.
type notes struct{ list []note }

type note struct {
	text string
	// first is the origin of the first of its rows.
	first string
	rows  int
}

func (n *notes) add(origin string, texts ...string) {
	for _, text := range texts {
		i := n.find(text)
		if i < 0 && len(n.list) >= maxNotes {
			text = "skipped or warned of for further reasons"
			i = n.find(text)
		}
		if i < 0 {
			n.list = append(n.list, note{text: text, first: origin, rows: 1})
		} else {
			n.list[i].rows++
		}
	}
}

// addGeneral adds a warning that is about no row.
func (n *notes) addGeneral(text string) { n.add("", text) }

func (n *notes) find(text string) int {
	return slices.IndexFunc(n.list, func(other note) bool { return other.text == text })
}

func (n *notes) lines() []string {
	var lines []string
	for _, note := range n.list {
		switch {
		case note.first == "":
			lines = append(lines, note.text)
		case note.rows == 1:
			lines = append(lines, note.first+": "+note.text)
		default:
			lines = append(lines, fmt.Sprintf("%s and %d more: %s", note.first, note.rows-1, note.text))
		}
	}
	return lines
}
