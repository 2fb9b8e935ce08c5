package tasks

import (
	"cmp"
	"encoding/base64"
	"errors"
	"fmt"
	"net/http"
	"strings"

	"github.com/interpose/interpose/internal/rawjson"
	"github.com/interpose/interpose/trace"
)

// pictureMark stands in a prompt's text for the next picture of the task's column, as in verl.
const pictureMark = "<image>"

// pictures deals out a task's column of pictures to the places that its prompt marks.
type pictures struct {
	list   []rawjson.Value
	placed int
}

// picturesOf finds the column: "images", or an "image" that is not the name of a container's.
func picturesOf(task rawjson.Object) *pictures {
	if single := task.Get("image"); single.IsObject() && task.Get("images").IsEmpty() {
		return &pictures{list: []rawjson.Value{single}}
	}
	return &pictures{list: task.Get("images").List()}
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
