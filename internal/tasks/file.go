package tasks

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"

	"github.com/interpose/interpose/internal/textfile"
)

// The first bytes of each kind of file.
const (
	gzipMagic        = "\x1f\x8b"
	zstdMagic        = "\x28\xb5\x2f\xfd"
	parquetMagic     = "PAR1"
	arrowFileMagic   = "ARROW1"
	arrowStreamMagic = "\xff\xff\xff\xff"
)

// otherFormats names, by their first bytes, files that people bring and that are not read.
var otherFormats = map[string]string{
	"PK\x03\x04":               "a zip archive or an Excel workbook: unpack it, or save it as CSV",
	"BZh91AY":                  "compressed with bzip2: unpack it, or use gzip or zstd",
	"\xfd7zXZ":                 "compressed with xz: unpack it, or use gzip or zstd",
	"version https://git-lfs.": "a Git LFS pointer, and not the data: run 'git lfs pull'",
}

// readFile reads one file of any format. It may be a pipe.
func readFile(path string, yield each) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return err
	}
	inFolder := func(row Row) error {
		row.dir = filepath.Dir(path)
		return yield(row)
	}
	in := bufio.NewReader(file)
	switch {
	case startsWith(in, parquetMagic) && info.Mode().IsRegular():
		return readParquet(file, info.Size(), inFolder)
	case startsWith(in, arrowFileMagic) && info.Mode().IsRegular():
		return readArrowFile(file, inFolder)
	}
	plain, err := decompress(in)
	if err != nil {
		return unreadable(path, err)
	}
	defer plain.Close()
	return readStream(path, bufio.NewReader(plain), inFolder)
}

func startsWith(in *bufio.Reader, magic string) bool {
	head, _ := in.Peek(len(magic)) // an error comes again at the next read
	return string(head) == magic
}

func decompress(in *bufio.Reader) (io.ReadCloser, error) {
	switch {
	case startsWith(in, gzipMagic):
		return gzip.NewReader(in)
	case startsWith(in, zstdMagic):
		decoder, err := zstd.NewReader(in, zstd.WithDecoderConcurrency(1))
		if err != nil {
			return nil, err
		}
		return decoder.IOReadCloser(), nil
	}
	return io.NopCloser(in), nil
}

func readStream(path string, in *bufio.Reader, yield each) error {
	switch {
	case startsWith(in, arrowStreamMagic):
		return readArrowStream(path, in, yield)
	case startsWith(in, parquetMagic), startsWith(in, arrowFileMagic):
		return fmt.Errorf("%s: a Parquet or Arrow file cannot be read from a pipe, or compressed as a whole: save it as it is", path)
	}
	for magic, what := range otherFormats {
		if startsWith(in, magic) {
			return fmt.Errorf("%s is %s", path, what)
		}
	}

	text := bufio.NewReader(textfile.NewReader(in))
	head, _ := text.Peek(text.Size())
	head = bytes.TrimSpace(head)
	format := ""
	if name := shardName.FindStringSubmatch(path); name != nil {
		format = strings.ToLower(name[1])
	}
	looksLikeJSON := len(head) == 0 || head[0] == '{' || head[0] == '['
	if looksLikeJSON || strings.Contains(format, "json") {
		return readJSON(path, text, yield)
	}
	return readTable(path, text, format == "tsv", yield)
}

// maxRow is the size in bytes of the largest row. A file may be of any size.
const maxRow = 256 << 20

var errLongRow = fmt.Errorf("the row is over the limit of %d MiB; is a quote or a bracket left open?", maxRow>>20)

// rowReader keeps what a parser has read and not yet given as a row, to count
// lines by it and to refuse a row that never ends.
type rowReader struct {
	r       io.Reader
	pending bytes.Buffer
	// offset and lines count what has been given as rows.
	offset int64
	lines  int
	// err is the stream's own fault, which a parser may report as one of syntax.
	err error
}

func (r *rowReader) Read(p []byte) (int, error) {
	if r.pending.Len() > maxRow {
		r.err = errLongRow
		return 0, r.err
	}
	n, err := r.r.Read(p)
	if err != nil && !errors.Is(err, io.EOF) {
		r.err = err
	}
	r.pending.Write(p[:n])
	return n, err
}

// nextLine returns the number of the line where the next row starts, once these characters are passed.
func (r *rowReader) nextLine(between string) int {
	text := r.pending.Bytes()
	gap := text[:len(text)-len(bytes.TrimLeft(text, between))]
	return r.lines + bytes.Count(gap, []byte("\n")) + 1
}

// advance returns the text up to the parser's offset. It is valid until the next Read.
func (r *rowReader) advance(offset int64) []byte {
	text := r.pending.Next(int(offset - r.offset))
	r.offset = offset
	r.lines += bytes.Count(text, []byte("\n"))
	return text
}

// unreadable describes a fault below a format's own syntax.
func unreadable(where string, err error) error {
	_, notText := errors.AsType[textfile.NotText](err)
	if notText || errors.Is(err, errLongRow) {
		return fmt.Errorf("%s: %w", where, err)
	}
	return fmt.Errorf("%s: the file is cut short or damaged (%w): get it again", where, err)
}
