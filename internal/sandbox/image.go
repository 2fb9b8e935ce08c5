package sandbox

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"sync"
)

// image is what the engine says of one.
type image struct {
	ID     string
	Config struct {
		User, WorkingDir     string
		Env, Entrypoint, Cmd []string
		Healthcheck          *Healthcheck
	}
	// Healthcheck is where Podman has it.
	Healthcheck *Healthcheck
}

func (i image) healthcheck() *Healthcheck { return cmp.Or(i.Config.Healthcheck, i.Healthcheck) }

// fetched is an image that is pulled or built once, by the first box that needs it.
type fetched struct {
	mu sync.Mutex
	image
}

// image returns a spec's image. It is pinned to its ID, so that a moved tag does not change a run halfway.
func (e *engine) image(ctx context.Context, spec Spec) (image, error) {
	name := cmp.Or(spec.Image, e.cfg.Image)
	var build []string
	if spec.Image == "" && spec.Build != "" {
		build = append(spec.Recipe.options(), spec.Build)
		name = fmt.Sprintf("localhost/interpose-%.8x", sha256.Sum256(fmt.Appendf(nil, "%q", build)))
	}
	entry, _ := e.images.LoadOrStore(name, &fetched{})
	known := entry.(*fetched)
	known.mu.Lock()
	defer known.mu.Unlock()
	if known.ID != "" {
		return known.image, nil
	}
	img, err := e.fetch(ctx, name, build)
	if err == nil {
		known.image = img
	}
	return img, err
}

func (r *Recipe) options() []string {
	if r == nil {
		return nil
	}
	var options []string
	if r.Dockerfile != "" {
		options = append(options, "--file", r.Dockerfile)
	}
	if r.Target != "" {
		options = append(options, "--target", r.Target)
	}
	for _, pair := range r.Args {
		options = append(options, "--build-arg", pair)
	}
	return options
}

// fetch makes an image present: by a build with these arguments, or else by a pull if it is missing.
func (e *engine) fetch(ctx context.Context, name string, build []string) (image, error) {
	args := append([]string{"build", "--quiet", "--tag", name}, build...)
	if build == nil {
		if img, err := e.inspect(ctx, name); err == nil {
			return img, nil
		}
		args = []string{"pull", "--quiet", "--", name}
	}
	if _, err := e.output(ctx, args...); err != nil {
		return image{}, err
	}
	return e.inspect(ctx, name)
}

func (e *engine) inspect(ctx context.Context, name string) (image, error) {
	described, err := e.output(ctx, "image", "inspect", "--", name)
	if err != nil {
		return image{}, err
	}
	var images []image
	if err := json.Unmarshal([]byte(described), &images); err != nil || len(images) == 0 {
		return image{}, fmt.Errorf("%s describes the image %s as %.200q", e.program, name, described)
	}
	return images[0], nil
}
