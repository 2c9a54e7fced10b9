package embedded

import (
	"cmp"
	"errors"
	"sync"
	"time"

	"github.com/mqttkube/bridge/internal/wait"
	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/backend/embedded/internal/storage"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

// maxDeleteDelay is how long a delete waits to share a commit with appends before it starts its own.
const maxDeleteDelay = 25 * time.Millisecond

// groupCommitter runs the only goroutine that writes to db. The appends and
// deletes that arrive during one commit form the next.
type groupCommitter struct {
	db         *storage.DB
	channels   *channelTable
	wakeSignal chan struct{}

	mu sync.Mutex
	// next collects the input of the next commit. last is the final commit, or nil before close.
	next, last  *pendingCommit
	deleteTimer *time.Timer
}

// pendingCommit collects the input of one commit, and then has its result.
type pendingCommit struct {
	appends []*storage.Append
	// Each entry has a reference to its channel, so that the state is not reloaded without these deletes.
	deletes map[storage.ChannelKey]storage.RangeSet

	done                 chan struct{}
	appendErr, deleteErr error // valid once done is closed
}

func newPendingCommit() *pendingCommit {
	return &pendingCommit{deletes: map[storage.ChannelKey]storage.RangeSet{}, done: make(chan struct{})}
}

func startGroupCommitter(db *storage.DB, channels *channelTable, storeAge time.Duration) *groupCommitter {
	c := &groupCommitter{db: db, channels: channels, next: newPendingCommit(), wakeSignal: make(chan struct{}, 1)}
	// The timer fires at once, so that the first commit applies the retention limits.
	c.deleteTimer = time.AfterFunc(0, func() { wait.Notify(c.wakeSignal) })
	go c.run(max(min(storeAge/8, time.Second), time.Millisecond))
	return c
}

// appendMessages waits until batch is committed, and returns the result for Publish.
func (c *groupCommitter) appendMessages(pattern topic.Pattern, batch []backend.Message) backend.BatchErrors {
	request := &storage.Append{Pattern: pattern, Messages: batch}
	if err := c.commitAppend(request); err != nil {
		for i := range batch {
			batch[i].Sequence, batch[i].Time = 0, time.Time{}
			if request.Errors.At(i) == nil {
				request.Errors.Set(len(batch), i, err)
			}
		}
	}
	return request.Errors
}

// commitAppend adds request to the next commit, and returns the error of that commit.
func (c *groupCommitter) commitAppend(request *storage.Append) error {
	c.mu.Lock()
	if c.last != nil {
		c.mu.Unlock()
		return ErrClosed
	}
	commit := c.next
	commit.appends = append(commit.appends, request)
	c.mu.Unlock()
	wait.Notify(c.wakeSignal)
	<-commit.done
	return commit.appendErr
}

// flush waits until all earlier deletes are committed, and returns their error. It may be called after close.
func (c *groupCommitter) flush() error {
	c.mu.Lock()
	commit := cmp.Or(c.last, c.next)
	c.mu.Unlock()
	wait.Notify(c.wakeSignal)
	<-commit.done
	return commit.deleteErr
}

// deleteMessages adds a delete to the next commit without waiting. The caller has a reference to the channel.
func (c *groupCommitter) deleteMessages(key storage.ChannelKey, sequences storage.RangeSet) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.last != nil {
		return ErrClosed
	}
	if len(c.next.deletes) == 0 {
		c.deleteTimer.Reset(maxDeleteDelay)
	}
	c.addDeletesLocked(key, sequences)
	return nil
}

func (c *groupCommitter) addDeletesLocked(key storage.ChannelKey, sequences storage.RangeSet) {
	merged, exists := c.next.deletes[key]
	if !exists {
		_, _ = c.channels.acquire(key) // cannot fail, because the caller's reference keeps the state loaded
	}
	merged.AddAll(sequences)
	c.next.deletes[key] = merged
}

// close rejects further appends and deletes, and flushes. It must be called only once.
func (c *groupCommitter) close() error {
	c.mu.Lock()
	c.last = c.next
	c.mu.Unlock()
	return c.flush()
}

// run commits on demand, and every expiryInterval so that an idle bus deletes expired messages.
func (c *groupCommitter) run(expiryInterval time.Duration) {
	expiryTicker := time.NewTicker(expiryInterval)
	defer expiryTicker.Stop()
	for closed := false; !closed; {
		select {
		case <-c.wakeSignal:
		case <-expiryTicker.C:
		}
		c.mu.Lock()
		commit := c.next
		c.next = newPendingCommit()
		closed = commit == c.last
		c.deleteTimer.Stop()
		c.mu.Unlock()
		c.executeCommit(commit)
	}
}

func (c *groupCommitter) executeCommit(commit *pendingCommit) {
	defer close(commit.done)
	result, err := c.db.Commit(commit.appends, commit.deletes)
	commit.appendErr = err
	if errors.Is(err, storage.ErrDiskFull) && len(commit.appends) > 0 {
		result, err = c.db.Commit(nil, commit.deletes) // the deletes free space, so they must not fail with the appends
	}
	commit.deleteErr = err
	c.channels.advance(result.LastSequences)
	if result.MoreExpired {
		wait.Notify(c.wakeSignal)
	}

	c.mu.Lock()
	defer c.mu.Unlock()
	for key, sequences := range commit.deletes {
		if err != nil {
			c.addDeletesLocked(key, sequences) // the next commit retries them
		}
		c.channels.release(key)
	}
}
