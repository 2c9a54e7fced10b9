package relay

import (
	"cmp"
	"context"
	"slices"

	"github.com/mqttkube/bridge/internal/wait"
	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/reason"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

type trackedMessage struct {
	message *mqttkube.Received
	index   uint64 // the position in the order of delivery
}

// Start lets deliveries begin or continue. Call it once the broker has sent CONNACK, and after each SUBACK.
func (c *Client[K]) Start() {
	s := c.session
	s.mu.Lock()
	defer s.mu.Unlock()
	if c.isAttachedLocked() && !s.started {
		s.started = true
		wait.Notify(s.changed)
		if len(s.resendQueue) > 0 {
			go s.deliverMessage(context.Background(), nil)
		}
	}
}

// Track records m as unsettled under key, for Settle. Options.Deliver calls it. It fails if the connection
// has been detached; Deliver must then return the error without sending m. A message that still has
// the same key is Nacked.
func (c *Client[K]) Track(key K, m *mqttkube.Received) error {
	s := c.session
	s.mu.Lock()
	if !c.isAttachedLocked() {
		s.mu.Unlock()
		return errDetached
	}
	replaced := s.unsettled[key].message
	s.trackCount++
	s.unsettled[key] = trackedMessage{message: m, index: s.trackCount}
	s.mu.Unlock()
	if replaced != nil && replaced != m {
		replaced.Nack(0)
	}
	return nil
}

// Settle ends the delivery of the message with key, given the code of the client's PUBACK or PUBREC:
// Ack for success, and Nack for a failure. It reports whether key was tracked.
func (c *Client[K]) Settle(key K, code reason.Code) (tracked bool) {
	s := c.session
	s.mu.Lock()
	m := s.unsettled[key].message
	tracked = m != nil && s.owner == c
	if tracked {
		delete(s.unsettled, key)
		wait.Notify(s.changed)
	}
	s.mu.Unlock()
	if tracked && code.Failed() {
		m.Nack(0)
	} else if tracked {
		m.Ack()
	}
	return tracked
}

// releaseUnsettledLocked removes the messages whose subscriptions end with the connection. With
// resend, it moves the others to the front of resendQueue, in their order of delivery [MQTT-4.6.0-1].
func (s *session[K]) releaseUnsettledLocked(resend bool) {
	var kept []trackedMessage
	for key, tracked := range s.unsettled {
		switch pattern := tracked.message.Pattern; {
		case pattern == topic.Queues || pattern == topic.Commands || pattern == topic.Queries:
			delete(s.unsettled, key)
		case resend:
			delete(s.unsettled, key)
			kept = append(kept, tracked)
		}
	}
	slices.SortFunc(kept, func(a, b trackedMessage) int { return cmp.Compare(a.index, b.index) })
	messages := make([]*mqttkube.Received, len(kept))
	for i, tracked := range kept {
		messages[i] = tracked.message
	}
	s.resendQueue = append(messages, s.resendQueue...)
}

// deliverMessage delivers resendQueue and then m, unless m is nil. It returns early if ctx or the session ends.
func (s *session[K]) deliverMessage(ctx context.Context, m *mqttkube.Received) {
	s.deliverMu.Lock()
	defer s.deliverMu.Unlock()
	for ctx.Err() == nil {
		s.mu.Lock()
		c, next := s.owner, m
		if len(s.resendQueue) > 0 {
			next = s.resendQueue[0]
		}
		if c == nil || next == nil {
			s.mu.Unlock()
			return
		}
		ready := s.started && (next.QoS == 0 || len(s.unsettled) < c.options.ReceiveMaximum)
		if ready && next != m {
			s.resendQueue = s.resendQueue[1:]
			next.Dup = true
		}
		followerCount := len(s.resendQueue)
		s.mu.Unlock()
		switch {
		case !ready:
			select {
			case <-s.changed:
			case <-ctx.Done():
			}
		case c.tryDeliver(next, next != m, followerCount) && next == m:
			return
		}
	}
}

// tryDeliver returns false if m must wait for the next connection. If isResend is set, m then returns to
// resendQueue, before the followerCount messages that were behind it.
func (c *Client[K]) tryDeliver(m *mqttkube.Received, isResend bool, followerCount int) bool {
	if m.Pattern == topic.Queues && !m.InProgress() { // it was requeued while it waited
		m.Nack(0)
		return true
	}
	if c.options.Deliver(c, m) == nil {
		return true
	}
	s := c.session
	s.mu.Lock()
	attached, isKept := c.isAttachedLocked(), slices.Contains(s.resendQueue, m)
	for key, tracked := range s.unsettled {
		if tracked.message == m {
			delete(s.unsettled, key)
		}
	}
	if !attached && !isKept && isResend && s.owner != nil {
		s.resendQueue = slices.Insert(s.resendQueue, len(s.resendQueue)-min(followerCount, len(s.resendQueue)), m)
	}
	s.mu.Unlock()
	if attached {
		m.Nack(0)
	}
	return attached || isKept
}
