package tasks

import "fmt"

// Unsupported is the error for a task that is well formed, but needs something
// that interpose, or the chosen sandbox or harness, cannot give. A run may pass
// over such a task. It may not pass over one that is merely broken.
type Unsupported struct{ Err error }

func (u *Unsupported) Error() string { return u.Err.Error() }
func (u *Unsupported) Unwrap() error { return u.Err }

// Unsupportedf returns an [*Unsupported]. Its text names the need, and the cure if there is one.
func Unsupportedf(format string, args ...any) error {
	return &Unsupported{Err: fmt.Errorf(format, args...)}
}
