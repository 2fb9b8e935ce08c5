package tasks

import (
	"bytes"
	"cmp"
	"encoding/base64"
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/interpose/interpose/internal/rawjson"
	"github.com/interpose/interpose/trace"
)

// pictureMark stands in a prompt's text for the next picture of the task's column, as in verl.
const pictureMark = "<image>"

// pictures deals out a task's column of pictures to the places that its prompt marks.
type pictures struct {
	field  string
	list   []rawjson.Value
	placed int
}

// picturesOf finds the column: "images", or an "image" that is not the name of a container's.
func picturesOf(task rawjson.Object) *pictures {
	if single := task.Get("image"); single.IsObject() && task.Get("images").IsEmpty() {
		return &pictures{field: "image", list: []rawjson.Value{single}}
	}
	return &pictures{field: "images", list: task.Get("images").List()}
}

// placeIn puts a picture at each mark of the text. Without a column, a mark is ordinary text.
func (p *pictures) placeIn(text string) (trace.Content, error) {
	if p == nil || len(p.list) == 0 || !strings.Contains(text, pictureMark) {
		return trace.Text(text), nil
	}
	var content trace.Content
	for i, piece := range strings.Split(text, pictureMark) {
		if i > 0 {
			picture, err := p.next()
			if err != nil {
				return nil, err
			}
			content = append(content, picture)
		}
		if piece != "" {
			content = append(content, trace.Part{Text: piece})
		}
	}
	return content, nil
}

func (p *pictures) next() (trace.Part, error) {
	if p == nil || p.placed == len(p.list) {
		return trace.Part{}, errors.New(`it marks more images than "images" holds`)
	}
	p.placed++
	picture, err := readPicture(p.list[p.placed-1])
	if err != nil {
		return picture, fmt.Errorf("image %d: %w", p.placed, err)
	}
	return picture, nil
}

// checkAllPlaced passes a column of which the prompt marks nothing: that may hold anything.
func (p *pictures) checkAllPlaced() error {
	if p.placed > 0 && p.placed < len(p.list) {
		return fmt.Errorf("holds %d images, and the prompt marks %d: give it one %s for each", len(p.list), p.placed, pictureMark)
	}
	return nil
}

// pictureSource returns a picture's URL, path or base64, under any of the names that data sets use.
func pictureSource(picture rawjson.Value) string {
	if !picture.IsObject() {
		return picture.Text()
	}
	for _, name := range []string{"bytes", "image_url", "url", "image", "path"} {
		if source := pictureSource(picture.Get(name)); source != "" {
			return source
		}
	}
	return ""
}

func readPicture(picture rawjson.Value) (trace.Part, error) {
	url := pictureURL(pictureSource(picture))
	if url == "" {
		return trace.Part{}, errors.New("an image must be a data: or http(s): URL, or the bytes of a PNG, JPEG, GIF, WebP or BMP file")
	}
	detail := cmp.Or(picture.Get("detail").Text(), picture.Get("image_url").Get("detail").Text())
	return trace.Part{ImageURL: url, Detail: detail}, nil
}

// pictureURL returns a URL as it is, and one for a picture in base64. Anything else gives "".
func pictureURL(source string) string {
	for _, scheme := range []string{"data:", "http://", "https://"} {
		if strings.HasPrefix(source, scheme) {
			return source
		}
	}
	data, err := base64.StdEncoding.DecodeString(source)
	mediaType := http.DetectContentType(data)
	if err != nil || !strings.HasPrefix(mediaType, "image/") {
		return ""
	}
	return "data:" + mediaType + ";base64," + source
}

// containsMark reports whether any text of a prompt has the mark, however its JSON escapes that.
func containsMark(prompt rawjson.Value) bool {
	return bytes.Contains(prompt, []byte("image")) && bytes.Contains(prompt.Compact(), []byte(pictureMark))
}

// marksPictures reports whether a prompt has a place for a picture of the column.
func marksPictures(prompt rawjson.Value) bool {
	return containsMark(prompt) || picturePart.Match(prompt)
}

var picturePart = regexp.MustCompile(`"type":\s*"image"`)

// withPictureFiles returns the row with the bytes of each picture that its column
// names by a path, so that the task stands by itself. A relative path starts at dir.
func withPictureFiles(row rawjson.Object, dir string) (rawjson.Object, error) {
	column := picturesOf(row)
	for i, picture := range column.list {
		source := pictureSource(picture)
		if pictureURL(source) != "" || !picture.Get("bytes").IsEmpty() {
			continue
		}
		path := strings.TrimPrefix(source, "file://")
		if !filepath.IsAbs(path) {
			path = filepath.Join(dir, path)
		}
		encoded, err := readPictureFile(path)
		if err != nil {
			return row, &fieldError{column.field, fmt.Errorf("image %d: %w", i+1, err)}
		}
		column.list[i] = rawjson.Build("bytes", encoded, "path", source)
		if column.field == "image" {
			return row.With("image", column.list[i]), nil
		}
		row = row.With("images", column.list)
	}
	return row, nil
}

// readPictureFile returns a picture in base64. A row may name any path, so nothing else is ever returned.
func readPictureFile(path string) (string, error) {
	if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() || info.Size() > maxRow {
		return "", fmt.Errorf("%.200q is not a file of up to %d MiB; a relative path starts at the task file's folder", path, maxRow>>20)
	}
	data, err := os.ReadFile(path)
	if err != nil {
		return "", err
	}
	encoded := base64.StdEncoding.EncodeToString(data)
	if pictureURL(encoded) == "" {
		return "", fmt.Errorf("%s is not a PNG, JPEG, GIF, WebP or BMP file", path)
	}
	return encoded, nil
}
