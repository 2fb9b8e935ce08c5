package tasks

import (
	"bufio"
	"bytes"
	"cmp"
	"encoding/csv"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strings"

	"github.com/interpose/interpose/internal/rawjson"
)

// readTable reads CSV or TSV. The first row that is not empty names the columns.
func readTable(path string, text *bufio.Reader, tabs bool, yield each) error {
	head, _ := text.Peek(text.Size())
	in := &rowReader{r: text}
	records := csv.NewReader(in)
	records.Comma, records.FieldsPerRecord = separatorOf(head, tabs), -1

	var names []string
	for {
		cells, err := records.Read()
		origin := fmt.Sprintf("%s:%d", path, in.nextLine("\n"))
		line := strings.Trim(string(in.advance(records.InputOffset())), "\n")
		if err != nil && records.Comma == '\t' && !errors.Is(err, io.EOF) && !strings.Contains(line, "\n") {
			cells, err = strings.Split(line, "\t"), nil // plain TSV has no quoting, so a quote is text
		}
		switch {
		case in.err != nil:
			return unreadable(path, in.err)
		case errors.Is(err, io.EOF):
			return nil
		case err != nil:
			return fmt.Errorf(`%s: %w; put a cell that holds a quote in quotes, and double the quote: "5"" nail"`, origin, errors.Unwrap(err))
		case strings.TrimSpace(strings.Join(cells, "")) == "":
		case names == nil && separatorLine.MatchString(line):
		case names == nil:
			records.TrimLeadingSpace = records.Comma != '\t' && strings.Contains(line, string(records.Comma)+" ")
			names, err = columnNames(cells)
			if err != nil {
				return fmt.Errorf("%s: %w", origin, err)
			}
		default:
			object, err := tableRow(names, cells, records.Comma)
			if err := yield(Row{Origin: origin, Object: object, Err: err}); err != nil {
				return err
			}
		}
	}
}

var (
	// separatorLine is how Excel is told the separator.
	separatorLine = regexp.MustCompile(`^sep=.$`)
	quoted        = regexp.MustCompile(`"[^"]*"`)
)

// separatorOf returns the one that the first line has most of.
func separatorOf(head []byte, tabs bool) rune {
	line, _, _ := bytes.Cut(bytes.TrimLeft(quoted.ReplaceAll(head, []byte("_")), " \n"), []byte("\n"))
	separators := []rune{',', '\t', ';', '|'}
	if tabs {
		separators = []rune{'\t', ',', ';', '|'}
	}
	count := func(r rune) int { return bytes.Count(line, []byte(string(r))) }
	return slices.MaxFunc(separators, func(a, b rune) int { return count(a) - count(b) })
}

func columnNames(header []string) ([]string, error) {
	names := make([]string, len(header))
	taken := map[string]bool{}
	for i, cell := range header {
		names[i] = strings.TrimSpace(cell)
		if taken[names[i]] {
			return nil, fmt.Errorf("two columns are named %.80q: the first row must give each a name of its own", names[i])
		}
		taken[names[i]] = names[i] != ""
	}
	return names, nil
}

func tableRow(names, cells []string, separator rune) (json.RawMessage, error) {
	for len(cells) > len(names) && cells[len(cells)-1] == "" {
		cells = cells[:len(cells)-1]
	}
	if len(cells) != len(names) {
		return nil, fmt.Errorf("the row has %d cells, and the first row names %d columns: put a cell that holds %q or a line break in quotes",
			len(cells), len(names), separator)
	}
	var row rawjson.Object
	for i, cell := range cells {
		if names[i] != "" || cell != "" {
			name := cmp.Or(names[i], fmt.Sprintf("column_%d", i+1))
			row = append(row, rawjson.Member{Key: name, Value: cellValue(name, cell)})
		}
	}
	return json.RawMessage(row.Value()), nil
}

// typedFields are those of a task that are not free text.
var typedFields = []string{"user_turns", "files", "images", "agent_timeout", "check_timeout", "cpus", "pids", "memory", "workdir", "harbor"}

// cellValue leaves a cell as text, so that an answer such as 007 stays as it is.
// Only a list of messages, and a field that cannot be text, are read as JSON.
func cellValue(name, cell string) rawjson.Value {
	typed := slices.Contains(typedFields, name)
	if typed && cell == "" {
		return rawjson.Null
	}
	if !typed && !strings.HasPrefix(cell, "[") {
		return rawjson.String(cell)
	}
	value, err := rawjson.Parse([]byte(cell))
	if err != nil {
		return rawjson.String(cell)
	}
	if typed || isMessages(value) {
		return value
	}
	return rawjson.String(cell)
}
