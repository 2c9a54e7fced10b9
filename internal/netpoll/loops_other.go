//go:build !linux || 386 || s390x

package netpoll

import "net"

// Loops is a set of event loops, which is always empty on this platform.
type Loops struct{}

func (*Loops) Add(net.Conn, Handler) bool { return false }
func (*Loops) DetachHandlers()            {}
func (*Loops) Stop()                      {}
func (*Loops) Wait()                      {}
