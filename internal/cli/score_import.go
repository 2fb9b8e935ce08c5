package cli

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/interpose/interpose/internal/textfile"
	"github.com/interpose/interpose/storage"
	"github.com/interpose/interpose/trace"
)

// importScores checks every line before it stores any.
func (f *scoreFlags) importScores(cmd *cobra.Command, store *storage.Store) error {
	read := textfile.Read
	if f.source == "-" {
		read = func(string) ([]byte, error) { return textfile.ReadAll(cmd.InOrStdin()) }
	}
	text, err := read(f.source)
	if err != nil {
		return usageError{err}
	}
	var ids []string
	scores := map[string][]trace.Score{}
	for n, line := range textfile.Lines(text) {
		id, score, err := parseImported(store, line)
		if err != nil {
			return usagef("%s:%d: %w; nothing was imported", f.source, n, err)
		}
		if scores[id] == nil {
			ids = append(ids, id)
		}
		scores[id] = append(scores[id], score)
	}
	for _, id := range ids {
		if err := store.AddScores(id, scores[id]...); err != nil {
			return err
		}
		summary, err := store.Summary(id)
		if err == nil {
			err = f.print(cmd, summary)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func parseImported(store *storage.Store, line []byte) (string, trace.Score, error) {
	var in struct {
		ID        string   `json:"id"`
		RolloutID string   `json:"rollout_id"`
		Name      string   `json:"name"`
		Value     *float64 `json:"value"`
		Weight    *float64 `json:"weight"`
		Note      string   `json:"note"`
		Agent     string   `json:"agent"`
	}
	err := json.Unmarshal(line, &in)
	wrong, mistyped := errors.AsType[*json.UnmarshalTypeError](err)
	switch {
	case mistyped && (wrong.Field == "value" || wrong.Field == "weight"):
		err = fmt.Errorf("field %q must be a number", wrong.Field)
	case mistyped && wrong.Field != "":
		err = fmt.Errorf("field %q must be a string", wrong.Field)
	case err != nil:
		err = errors.New("not a JSON object")
	case in.ID == "" && in.RolloutID == "":
		err = errors.New(`field "id" is missing`)
	case in.Name == "":
		err = errors.New(`field "name" is missing`)
	case in.Value == nil:
		err = errors.New(`field "value" is missing`)
	}
	if err != nil {
		return "", trace.Score{}, err
	}
	id, err := store.Resolve(cmp.Or(in.RolloutID, in.ID))
	return id, trace.Score{Name: in.Name, Value: *in.Value, Weight: *cmp.Or(in.Weight, new(1.0)), Note: in.Note, Agent: in.Agent}, err
}
