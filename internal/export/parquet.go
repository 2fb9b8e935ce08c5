package export

import (
	"io"
	"maps"
	"slices"

	"github.com/parquet-go/parquet-go"
)

// rowGroupBytes is how much is gathered, uncompressed, before it is written out.
const rowGroupBytes = 32 << 20

// table writes rows to a Parquet file, a row group at a time.
type table[Row any] struct {
	*parquet.GenericWriter[Row]
	gathered int
}

func newTable[Row any](w io.Writer, opts ...parquet.WriterOption) *table[Row] {
	// A page's statistics would repeat its least and greatest value, uncompressed. One may be many megabytes.
	opts = append(opts, parquet.Compression(&parquet.Zstd), parquet.DataPageStatistics(false))
	return &table[Row]{GenericWriter: parquet.NewGenericWriter[Row](w, opts...)}
}

// add takes a row whose lists and texts have this many bytes.
func (t *table[Row]) add(row Row, size int) error {
	if _, err := t.Write([]Row{row}); err != nil {
		return err
	}
	const bytesPerRow = 200
	if t.gathered += bytesPerRow + size; t.gathered < rowGroupBytes {
		return nil
	}
	t.gathered = 0
	return t.Flush()
}

// parquetRow is a sample with the types that its columns have.
type parquetRow struct {
	RolloutID     string          `parquet:"rollout_id"`
	Group         string          `parquet:"group"`
	Row           int32           `parquet:"row"`
	Rows          int32           `parquet:"rows"`
	Branch        string          `parquet:"branch"`
	Status        string          `parquet:"status"`
	Reward        *float64        `parquet:"reward,optional"`
	Advantage     *float64        `parquet:"advantage,optional"`
	TokenIDs      []int32         `parquet:"token_ids,list"`
	LossMask      []int8          `parquet:"loss_mask,list"`
	Logprobs      []float64       `parquet:"logprobs,list"`
	Nodes         []int           `parquet:"nodes,list"`
	ModelVersions []string        `parquet:"model_versions,list"`
	SplitReason   string          `parquet:"split_reason"`
	TurnRewards   []float64       `parquet:"turn_rewards,list"`
	Agent         string          `parquet:"agent"`
	Model         string          `parquet:"model"`
	TaskID        string          `parquet:"task_id"`
	Run           string          `parquet:"run"`
	Scores        []parquetScore  `parquet:"scores,list"`
	Experts       *parquetExperts `parquet:"routed_experts,optional"`
	// TurnAdvantages is empty unless asked for.
	TurnAdvantages []*float64    `parquet:"turn_advantages,list" parquet-element:",optional"`
	VersionSpans   []parquetSpan `parquet:"version_spans,list"`
	KeptSets       [][]int32     `parquet:"kept_sets,list" parquet-element:",list"`
	Images         []string      `parquet:"images,list"`
}

type parquetSpan struct {
	Start   int    `parquet:"start"`
	End     int    `parquet:"end"`
	Version string `parquet:"version"`
}

// parquetScore is an element of a list, because Hugging Face's datasets reads no map.
type parquetScore struct {
	Name  string  `parquet:"name"`
	Value float64 `parquet:"value"`
}

type parquetExperts struct {
	Start int    `parquet:"start"`
	Shape []int  `parquet:"shape,list"`
	Data  []byte `parquet:"data"`
}

type sampleTable struct{ *table[parquetRow] }

func newSampleTable(w io.Writer) sampleTable {
	return sampleTable{newTable[parquetRow](w, parquet.SkipPageBounds("routed_experts", "data"), parquet.SkipPageBounds("images", "list", "element"))}
}

func (t sampleTable) put(record any) error {
	s := record.(sample)
	row := parquetRow{
		RolloutID: s.RolloutID, Group: s.Group, Row: int32(s.Row.Row), Rows: int32(s.Rows),
		Branch: string(s.Branch), Status: string(s.Status), Reward: s.Row.Reward,
		TokenIDs: s.TokenIDs, LossMask: s.LossMask, Logprobs: s.Logprobs,
		Nodes: s.Nodes, ModelVersions: s.ModelVersions, SplitReason: s.SplitReason,
		TurnRewards: s.Row.TurnRewards, Agent: s.Agent, Model: s.Model, TaskID: s.TaskID, Run: s.Run,
		KeptSets: s.KeptSets, Images: s.Images,
	}
	for _, name := range slices.Sorted(maps.Keys(s.Row.Scores)) {
		row.Scores = append(row.Scores, parquetScore{name, s.Row.Scores[name]})
	}
	if s.Advantage != nil {
		row.Advantage = (*float64)(*s.Advantage)
	}
	for _, advantage := range s.TurnAdvantages {
		row.TurnAdvantages = append(row.TurnAdvantages, (*float64)(advantage))
	}
	const bytesPerToken = 4 + 4 + 8
	size := bytesPerToken * len(s.TokenIDs)
	for _, span := range s.VersionSpans {
		row.VersionSpans = append(row.VersionSpans, parquetSpan(span))
	}
	for _, set := range s.KeptSets {
		size += 4 * len(set)
	}
	for _, url := range s.Images {
		size += len(url)
	}
	if s.Experts != nil {
		row.Experts = (*parquetExperts)(s.Experts)
		size += len(s.Experts.Data)
	}
	return t.add(row, size)
}
