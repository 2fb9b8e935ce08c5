//go:build static

// The C library's resolver loads the system's plug-ins, which a static program cannot safely do.
//
//go:debug netdns=go

package main
