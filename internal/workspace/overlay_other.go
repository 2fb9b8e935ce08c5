//go:build !linux

package workspace

import "errors"

func overlay(_, _ string, _ bool) error { return errors.ErrUnsupported }

func unmount(string) {}
